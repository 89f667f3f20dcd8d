"""`auto` on small stand-ins for its backbones, and its judgement on cases worked by hand."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from made_up import pixels, random_for, read_json, read_rows, save, weights, with_settings, write_pictures
from scipy import special
from sklearn.linear_model import LogisticRegression

import farfield
from farfield.automl import portfolio
from farfield.automl.entrant import Effort
from farfield.automl.portfolio import Candidate
from farfield.automl.summary import AutoSummary, Tried
from farfield.data.decoder import SampleInfo
from farfield.data.preprocessing import Preprocessing
from farfield.formats.mask_files import MaskSurvey
from farfield.formats.mask_values import MaskCoding
from farfield.metrics.metric import METRICS
from farfield.report.auto_page import likely_cause
from farfield.tasks import Segmentation
from farfield.tasks.classification.confidence import fit_temperature

OPTIONS = {"device": "cpu", "settings": {"model.size": 32, "train.precision": "float32"}}
TRAINED = {"model.backbone": "tiny", "train.batch_size": 8, "optimizer.lr": 5e-3}


def head(name, backbone, **settings):
    return Candidate(name=name, about="a head", method="ridge", settings={"model.backbone": backbone} | settings)


def network(name, on=None, **settings):
    return Candidate(name=name, about="a network", preset="quick", steps=(20, 20), on=on, settings=TRAINED | settings)


@pytest.fixture(scope="module", autouse=True)
def stand_ins(tmp_path_factory):
    import transformers

    folders = []
    for width in (8, 16):
        torch.manual_seed(width)
        folders.append(str(tmp_path_factory.mktemp("backbone")))
        config = transformers.Dinov2Config(
            hidden_size=width, num_hidden_layers=3, num_attention_heads=2, image_size=32, patch_size=8
        )
        transformers.Dinov2Model(config).save_pretrained(folders[-1])
    listed = [head("small", folders[0], **{"train.views": 1}), head("large", folders[1]), network("trained")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portfolio, "all_candidates", lambda: listed)
        yield listed


def only(*names):
    return OPTIONS | {"settings": OPTIONS["settings"] | {"auto.candidates": list(names)}}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("sites"), "abcd", count=12)


@pytest.fixture(scope="module")
def result(sites, tmp_path_factory):
    return farfield.auto(sites, out=tmp_path_factory.mktemp("auto"), target="d", **OPTIONS)


def test_it_hands_over_a_model_an_estimate_and_a_page(result, sites, tmp_path):
    summary = read_json(result.model.parent / "summary.json")
    assert {each["name"] for each in summary["tried"]} == {"small", "large", "trained"}
    scores = [each["value"] for each in summary["sites"].values()]
    assert list(summary["sites"]) == list("abc") == read_json(result.model / "model.json")["source_domains"]
    assert summary["expected"] == result.expected == pytest.approx(np.mean(scores)) and result.expected > 0.8
    assert summary["range"] == [min(scores), max(scores)] and summary["chosen"] == result.chosen and result.works
    assert result.chosen == "small+large" and summary["samples_used"] == summary["samples_given"] == 72
    assert str(result).startswith("Expect about") and "Expect about" in result.path.read_text("utf-8")
    scored = farfield.evaluate(result.model, sites, target="d", out=tmp_path)
    assert summary["target_score"]["value"] == scored["accuracy"] and len(read_rows(tmp_path / "samples.csv")) == 24
    assert "n = 24" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_predictions_and_the_exported_model_carry_the_temperature_and_the_review(result, sites, tmp_path):
    card = read_json(result.model / "model.json")
    farfield.predict(result.model, sites / "d", out=tmp_path / "out.csv")
    rows = read_rows(tmp_path / "out.csv")
    assert list(rows[0]) == ["path", "label", "confidence", "cat", "dog", "unfamiliar", "review"]
    assert [row["review"] for row in rows] == [
        str(float(row["confidence"]) < card["review"]["below"]).lower() for row in rows
    ]
    farfield.export(result.model, out=tmp_path / "model.onnx")
    images = pixels("d", 0, 0).transpose(2, 0, 1)[None] / np.float32(255)
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})[0][0]
    members = farfield.load(result.model).module.members
    logits = torch.cat([each(torch.from_numpy(images)).logits.detach() for each in members])
    assert card["steps"][0]["value"] != 1
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map["works"] == "true"
    assert exported == pytest.approx(special.softmax(logits.numpy() / card["steps"][0]["value"], 1).mean(0), abs=1e-4)
    assert float(rows[0]["cat"]) == pytest.approx(exported[0], abs=1e-4)


def test_noise_at_the_held_out_site_changes_nothing_and_more_minutes_reuse_all(result, sites, tmp_path):
    data, out = shutil.copytree(sites, tmp_path / "data"), shutil.copytree(result.model.parent, tmp_path / "out")
    shutil.rmtree(data / "d")
    for number in range(6):
        save(data / f"d/aardvark/{number}.png", random_for(number).integers(4096, size=(20, 20), dtype=np.uint16))
    shutil.rmtree(out / "model")
    stamps = {file: file.stat().st_mtime_ns for file in out.glob("trials/*/*/model.json")}
    again = farfield.auto(data, out=out, target="d", minutes=60, **OPTIONS)
    assert (again.chosen, again.expected, weights(again.model)) == (
        result.chosen,
        result.expected,
        weights(result.model),
    )
    assert stamps and stamps == {file: file.stat().st_mtime_ns for file in out.glob("trials/*/*/model.json")}
    with pytest.raises(farfield.InputError, match="holds other work"):
        farfield.auto(data, out=out, target="a", **OPTIONS)
    with pytest.raises(farfield.InputError, match=r"holds other work, with another ridge\.penalty"):
        farfield.auto(data, out=out, target="d", **with_settings(OPTIONS, {"ridge.penalty": 3}))
    next(data.glob("a/cat/*")).rename(data / "a/dog/relabelled.png")
    with pytest.raises(farfield.InputError, match="on other samples or labels"):
        farfield.auto(data, out=out, target="d", **OPTIONS)


@pytest.mark.slow
def test_the_plan_keeps_to_a_clock_on_which_features_and_steps_are_dear(tmp_path, monkeypatch):
    """Time passes only as work is done, so the test does not depend on the machine."""
    from farfield.models.transformers import Transformers
    from farfield.training.loop import Trainer

    now, embed, take_step = [0.0], Transformers.encode, Trainer.take_step

    def dear(work, seconds):
        def slow(*arguments):
            now[0] += seconds(*arguments)
            return work(*arguments)

        return slow

    data = write_pictures(tmp_path / "data", "pqr", count=40)
    for name in ("time", "monotonic", "perf_counter"):
        monkeypatch.setattr(f"time.{name}", lambda: now[0])
    monkeypatch.setattr(Transformers, "encode", dear(embed, lambda backbone, images: 0.5 * len(images)))
    monkeypatch.setattr(Trainer, "take_step", dear(take_step, lambda *arguments: 2.0))
    found = farfield.auto(data, out=tmp_path / "out", minutes=3, **OPTIONS)
    summary = read_json(tmp_path / "out/summary.json")
    assert 2.8 < found.minutes <= 3.1 and summary["skipped"]["trained"] == "too little time"
    assert summary["samples_used"] == 240 and 0 < summary["members"]["small"]["views"] < 240


def test_two_sites_give_an_interval_and_one_site_a_borrowed_one(sites, tmp_path):
    two = farfield.auto(sites, out=tmp_path / "two", target="c,d", **only("large"))
    assert two.interval[0] < two.expected <= two.interval[1] <= 1
    one = farfield.auto(sites / "a", out=tmp_path / "one", **only("large"))
    summary = read_json(tmp_path / "one/summary.json")
    within = read_json(one.model / "model.json")["verdict"]["score"]["value"]
    assert 0.5 <= one.interval[0] < one.expected < within and len(summary["sites"]) == 3 and summary["borrowed"]
    assert "borrowed from other data sets" in " ".join(str(one).split())


def test_a_model_that_only_guesses_is_called_that_first_and_sends_all_to_review(tmp_path):
    for site in "abc":
        for number in range(80):
            picture = pixels(site, 0, number // 2)  # each class gets a near copy, so no luck can beat guessing
            picture[0, 0, 0] ^= (number // 2 + number) % 2
            save(tmp_path / f"data/{site}/{number % 2}/{number}.png", picture)
    found = farfield.auto(tmp_path / "data", out=tmp_path / "out", **only("small"))
    assert str(found).startswith("This model does not work") and not found.works
    assert "every picture is marked for review" in " ".join(str(found).split())
    assert all(each.review for each in farfield.load(found.model).predict(tmp_path / "data/a"))


def test_sites_that_differ_in_magnification_are_named_as_the_likely_cause():
    def sample(side, width):
        survey = MaskSurvey.model_construct(widths=(side, width))
        return SimpleNamespace(info=SampleInfo(digest="", shape=(1, 3, side, side), mask_values=(0, 1), survey=survey))

    task = Segmentation(["0", "1"], Preprocessing(size=32, masks=MaskCoding(values=(0, 1))))
    within = METRICS["accuracy"].estimate(np.eye(2)[[0, 1] * 20], np.array([0, 1] * 20), np.arange(40))

    def cause(far):
        sizes = {"near": task.object_size([sample(100, 30)]), "far": task.object_size([far])}
        return likely_cause(AutoSummary(sources=[], seed=0, metric="dice", within_sites=within, object_sizes=sizes))

    assert "3.0 times as large at near as at far" in cause(sample(200, 20))
    assert "the change of site" in cause(sample(50, 15))


def test_folds_far_shorter_than_the_models_training_are_named_as_the_likely_cause():
    score = METRICS["accuracy"].estimate(np.eye(2)[[0, 0] * 20], np.array([0, 1] * 20), np.arange(40))
    tried = Tried.model_construct(name="net", effort=Effort(pictures=5, steps=300), scores={"a": score})

    def cause(steps):
        members = {"net": Effort(pictures=5, steps=steps)}
        return likely_cause(AutoSummary(sources=[], seed=0, metric="dice", tried=[tried], members=members, minutes=15))

    assert "only 300 steps and the model had 3,620" in cause(3620) and "45 minutes" in cause(3620)
    assert "Check the labels" in cause(400)


@pytest.mark.slow
def test_with_no_backbone_to_be_had_it_still_gives_a_model(sites, tmp_path, monkeypatch, capsys):
    listed = [head("gone", "nobody/nothing"), network("scratch", on="offline")]
    monkeypatch.setattr(portfolio, "all_candidates", lambda: listed)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert farfield.auto(sites, out=tmp_path, target="c,d", **OPTIONS).chosen == "scratch"
    assert "Going on without nobody/nothing" in capsys.readouterr().err


def test_a_network_that_is_clearly_behind_is_dropped_after_one_site(sites, tmp_path, monkeypatch, stand_ins):
    idle = network("idle", **{"optimizer.lr": 1e-12})
    monkeypatch.setattr(portfolio, "all_candidates", lambda: [stand_ins[-1], idle])
    assert farfield.auto(sites, out=tmp_path, target="d", **OPTIONS).chosen == "trained"
    dropped = read_json(tmp_path / "summary.json")["tried"][1]
    assert dropped["remark"].startswith("dropped") and len(dropped["scores"]) == 1


@pytest.mark.parametrize(("rate", "chosen"), [(0.02, "u-net"), (1e-12, "decoder")])
@pytest.mark.slow
def test_a_preferred_u_net_stays_unless_the_decoder_is_far_ahead(rate, chosen, masked_pictures, tmp_path, monkeypatch):
    light = {"model.backbone": "tiny", "train.views": 0}
    trained = {"model.widths": [4, 8, 8], "optimizer.lr": rate, "train.batch_size": 4}
    masks = {"about": "", "task": "segmentation"}
    listed = [
        Candidate(name="decoder", method="decoder", steps=(30, 30), settings=light, **masks),
        Candidate(name="u-net", preset="quick", steps=(40, 40), preferred_with="unet", settings=trained, **masks),
    ]
    monkeypatch.setattr(portfolio, "all_candidates", lambda: listed)
    found = farfield.auto(masked_pictures, out=tmp_path, target="c", **OPTIONS)
    assert found.chosen == chosen and read_json(tmp_path / "summary.json")["target_score"]["value"] > 0.6


@pytest.mark.slow
def test_decoders_are_averaged_and_scored_as_they_predict_and_fewer_minutes_undo_nothing(
    masked_pictures, tmp_path, monkeypatch
):
    light = {"about": "", "task": "segmentation", "method": "decoder", "steps": (4, 30), "fold_steps": 4}
    listed = [Candidate(name=name, settings={"model.backbone": "tiny", "train.views": 1}, **light) for name in "xy"]
    monkeypatch.setattr(portfolio, "all_candidates", lambda: listed)
    found = farfield.auto(masked_pictures, out=tmp_path, target="c", **OPTIONS)
    summary, before = read_json(tmp_path / "summary.json"), weights(found.model)
    assert found.chosen == "x+y" and summary["members"]["y"]["steps"] == 30
    scored = farfield.evaluate(found.model, masked_pictures, target="c")["dice"]
    assert summary["target_score"]["value"] == pytest.approx(scored, abs=0.01)
    assert weights(farfield.auto(masked_pictures, out=tmp_path, target="c", minutes=1e-6, **OPTIONS).model) == before


def test_a_replay_follows_the_plan_and_the_settings_whatever_the_minutes(sites, tmp_path):
    options = with_settings(only("small", "large"), {"train.sensitivity": 0.8, "train.positive": "dog"})
    first = farfield.auto(sites, out=tmp_path / "first", target="d", **options)
    again = farfield.auto(
        sites, out=tmp_path / "again", target="d", minutes=1e-6, replay=tmp_path / "first/summary.json", device="cpu"
    )
    assert (again.chosen, again.interval, weights(again.model)) == (first.chosen, first.interval, weights(first.model))
    assert read_json(again.model / "model.json")["steps"] == read_json(first.model / "model.json")["steps"]
    said, threshold = " ".join(str(first).split()), farfield.load(first.model).task.threshold
    assert f"For a sensitivity of 80%, the threshold was set to {threshold:.3g}," in said
    assert "before the threshold was set" in said and ("No shortcut was found" in said) != ("Possible shortcut" in said)


def test_a_candidate_that_runs_out_of_memory_is_skipped(sites, tmp_path, monkeypatch):
    def too_large(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("farfield.training.optimization.Optimizers.take_step", too_large)
    assert farfield.auto(sites, out=tmp_path, target="c,d", **only("large", "trained")).chosen == "large"
    assert "out of memory" in read_json(tmp_path / "summary.json")["skipped"]["trained"]


def test_a_limit_on_the_time_for_a_picture_rules_candidates_out(sites, tmp_path):
    with pytest.raises(farfield.RunError, match=r"small: slower than auto\.milliseconds"):
        farfield.auto(sites, out=tmp_path, **with_settings(only("small"), {"auto.milliseconds": 1e-6}))


def test_no_patient_is_on_both_sides_of_a_fold_or_of_the_target(sites, tmp_path):
    """Pictures 0 and 1 of each class show the same two patients at every site."""
    files = sorted(sites.glob("*/*/*.png"))
    patients = [file.stem if int(file.stem) < 2 else f"{file.parts[-3]}-{file.stem}" for file in files]
    rows = (
        f"{file},{file.parts[-3]},{file.parent.name},Jo-{patient}"
        for file, patient in zip(files, patients, strict=True)
    )
    (tmp_path / "list.csv").write_text("\n".join(["path,site,label,patient", *rows]))
    found = farfield.auto(tmp_path / "list.csv", out=tmp_path / "out", target="d", **only("large"))
    summary = read_json(tmp_path / "out/summary.json")
    assert {(each["n"], each["patients"]) for each in (*summary["sites"].values(), summary["target_score"])} == {
        (20, 10)
    }
    assert summary["target_overlap"] == 4 and "leaves out 4 samples" in " ".join(str(found).split())


def test_the_temperature_undoes_overconfidence_and_stays_finite_without_errors():
    random = random_for("temperature")
    logits = random.normal(0, 1, (5000, 4))
    references = (logits + random.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(special.softmax(2.5 * logits, 1), references) == pytest.approx(2.5, rel=0.07)
    assert fit_temperature(np.tile([0.9, 0.1], (98, 1)), np.zeros(98, int)) == pytest.approx(
        np.log(9) / np.log(199), rel=0.01
    )


@pytest.mark.parametrize("classes", [("u", "v"), ("u", "v", "w")])
def test_the_linear_head_is_logistic_regression_on_standardized_features(classes, stand_ins, tmp_path):
    data = write_pictures(tmp_path / "data", "a", classes, count=10)
    settings = {"data.val_share": 0, "train.precision": "float32"}
    options = {
        "preset": "frozen",
        "backbone": stand_ins[1].settings["model.backbone"],
        "size": 32,
        "settings": settings,
        "device": "cpu",
    }
    model = farfield.load(farfield.train(data, out=tmp_path / "run", method="linear", **options), device="cpu")
    features = model.embed(data).astype(float)
    features = (features - features.mean(0)) / (features.std(0) + 0.1 * features.std(0).mean()) / np.sqrt(32)
    expected = LogisticRegression(C=10).fit(features, np.repeat(classes, 10)).predict_proba(features)
    assert [list(each.probabilities.values()) for each in model.predict(data)] == pytest.approx(expected, abs=5e-3)


def test_it_reports_a_shortcut_and_a_wrong_label_and_its_remedy_runs(result, tmp_path, capsys):
    assert read_json(result.model.parent / "summary.json")["shortcuts"] == []
    for site, number, kind in np.ndindex(2, 20, 2):
        picture = np.roll(pixels(site, kind, number) // 2 + 40, number, (0, 1))
        picture[..., 0] += 80 * kind  # so that even these backbones know the class
        picture[1:5, 1:5] |= np.uint8(255 * kind)
        label = ["cat", "dog"][kind ^ (site == number == kind == 0)]
        save(tmp_path / "data" / f"site{site}" / label / f"{kind}-{number}.png", picture)
    marked = farfield.auto(tmp_path / "data", out=tmp_path / "a", **only("small"))
    (found,) = read_json(tmp_path / "a/summary.json")["shortcuts"]
    assert (found["kind"], found["label"], found["without_label"]) == ("mark", "dog", 0)
    printed = " ".join("".join(capsys.readouterr()).split())
    assert printed.index(found["description"]) < printed.index("Computing the features")
    assert found["description"] in " ".join(
        str(marked).split()
    ) and "Possible shortcut: a mark" in marked.path.read_text("utf-8")
    assert str(marked).index("Its AUC") < str(marked).index("\nPossible shortcut")  # or it reads as the shortcut's
    first = read_rows(tmp_path / "a/suspect-labels.csv")[0]
    assert first["path"].endswith("site0/dog/0-0.png") and (first["label"], first["suggested"]) == ("dog", "cat")
    options = only("small")
    farfield.auto(
        tmp_path / "data",
        out=tmp_path / "b",
        **options | {"settings": options["settings"] | found["remedy"] | {"auto.balance": "site"}},
    )
    summary = read_json(tmp_path / "b/summary.json")
    assert summary["shortcuts"] == [] and summary["samples_given"] == 79  # site0 has two dogs more than cats
