"""`check` and `adapt`, as a user meets them."""

import copy
import csv
import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from made_up import ROOT, TINY, TINY_UNET, blobs, random_for, read_json, read_rows, save, weights, write_masked_pictures
from PIL import Image
from pretend_cuda import pretend_cuda

import farfield
from farfield.adaptation import batch_norm, choice, cross_validation, decoder, finetune, uda
from farfield.adaptation.mix import read_mix
from farfield.adaptation.samples import read_samples
from farfield.adaptation.site import SiteModel
from farfield.core.settings import DataSettings
from farfield.data.layouts import read_dataset
from farfield.models.network import Network
from farfield.pipeline.card import write_model
from farfield.storage.files import locked

CLASSES = ("blue", "green", "grey", "red")
COLOURS = np.array([[0, 0, 45], [0, 45, 0], [0, 0, 0], [45, 0, 0]])
TINTS = {"a": (0, 0, 0), "b": (6, 6, 6), "new": (24, 0, 0), "mild": (8, -8, 0)}


def write_site(folder, site, count=12, classes=CLASSES):
    """The colour tells the class, so a site's tint misleads a model."""
    for name in classes:
        for number in range(count):
            random = random_for(folder.name, site, name, number)
            colour = 100 + COLOURS[CLASSES.index(name)] + TINTS[site] + random.normal(0, 4, 3)
            save(
                folder / name / f"{number}.png",
                (colour + random.normal(0, 20 if site == "new" else 8, (32, 32, 3))).clip(0, 255).astype(np.uint8),
            )
    return folder


def without_labels(folder, to):
    to.mkdir()
    for file in folder.rglob("*.png"):
        shutil.copy(file, to / f"{random_for(file.parent.name, file.name).integers(10**9)}.png")
    return to


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sites")
    for site in ("a", "b", "new"):
        write_site(root / "data" / site, site, 12 if site == "new" else 36)
    without_labels(root / "data/new", root / "unlabelled")
    return root


def training(**settings):
    return TINY | {"steps": 60, "batch_size": 16, "settings": settings | {"data.val_share": 0.3, "augment.jitter": 0}}


def train(root, name, **settings):
    options = training(**settings)
    return farfield.train(root / "data", out=root / name, method="erm", target="new", **options)


@pytest.fixture(scope="module")
def model(root):
    return train(root, "erm")


@pytest.fixture(scope="module")
def frozen(root, model):
    return train(root, "frozen", **{"model.frozen": True, "model.weights": str(model), "optimizer.lr": 0.05})


@pytest.fixture(scope="module")
def segmenter(root):
    write_masked_pictures(root / "masked", "ab", count=6)
    for number in range(8):  # here the squares are dark
        image, mask = blobs("new", number)
        save(root / f"masked/new/images/{number}.png", 255 - image)
        save(root / f"masked/new/masks/{number}.png", mask.astype(np.uint8) * 255)
    return farfield.train(root / "masked", out=root / "unet", method="erm", target="new", **TINY_UNET | {"steps": 40})


@pytest.fixture(scope="module")
def light(root, segmenter):
    options = {"preset": "frozen", "backbone": "tiny", "weights": "none", "size": 32, "settings": {"decoder.steps": 40}}
    return farfield.train(root / "masked", out=root / "light", method="decoder", target="new", device="cpu", **options)


@pytest.fixture(autouse=True)
def brief_tuning(monkeypatch):
    monkeypatch.setattr(finetune, "PICTURE_STEPS", 4)
    monkeypatch.setattr(finetune, "WINDOW_STEPS", 30)
    monkeypatch.setattr(finetune, "WINDOW_RATE", 0.05)
    monkeypatch.setattr(uda, "STEPS", 3)
    monkeypatch.setattr(decoder, "STEPS", 40)


def accuracy(model, data):
    return farfield.evaluate(model, data)["accuracy"]


def edited(model, to, **fields):
    shutil.copytree(model, to)
    (to / "model.json").write_text(json.dumps(read_json(to / "model.json") | fields))
    return to


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def opened(model, data):
    model = farfield.load(model, device="cpu")
    return model, read_samples(read_dataset(data, DataSettings()).samples, model.task, [], False)


def test_check_tells_a_new_site_from_a_source(model, root, tmp_path, cli):
    new = json.loads(cli("check", model, root / "unlabelled", "--json").out)
    known = farfield.check(model, write_site(tmp_path / "more", "a"))
    assert (new["unfamiliar_site"], known["unfamiliar_site"]) == (True, False), (new, known)
    low, high = known["expected_range"]
    assert low <= accuracy(model, tmp_path / "more") <= high and "validation samples" in known["verdict"][-2]
    assert known["model_works"] and known["verdict"][2].endswith("That beats guessing, which reaches 25%.")
    assert "differs" in cli("check", model, root / "unlabelled").out


def test_a_model_that_does_not_work_is_called_so_first_and_gets_no_estimate(model, root, tmp_path):
    verdict = read_json(model / "model.json")["verdict"]
    verdict["score"] |= {"value": 0.25, "low": 0.1, "high": 0.4}
    failing = edited(model, tmp_path / "failing", verdict=verdict)
    found = farfield.check(failing, root / "data/a")
    assert found["verdict"][0].startswith("This model does not work") and found["expected_accuracy"] is None
    done = farfield.adapt(failing, root / "unlabelled", out=tmp_path / "out")
    assert "does not work" in " ".join(done["verdict"]) and farfield.load(done["model"]).card.verdict is None


def test_an_adapted_model_has_its_own_verdict_temperature_and_threshold(frozen, root, tmp_path):
    claims = {"steps": [{"kind": "temperature", "value": 20}], "review": {"below": 1.01, "accuracy": 0.95}}
    parent, fresh = edited(frozen, tmp_path / "parent", **claims), write_site(tmp_path / "fresh", "new")
    done = farfield.adapt(parent, root / "data/new", out=tmp_path / "all")
    adapted = farfield.load(done["model"])
    score, predictions = adapted.card.verdict.score, adapted.predict(fresh)
    right = np.array([each.label == Path(each.path).parent.name for each in predictions])
    kept = np.array([not each.review for each in predictions])
    assert (score.n, score.value) == (48, done["scores"]["head"]) and score.low <= right.mean() <= score.high
    assert np.mean([each.confidence for each in predictions]) == pytest.approx(right.mean(), abs=0.1)
    assert kept.mean() > 0.5 and right[kept].mean() >= adapted.card.review.accuracy > 0.5

    files = sorted((root / "data/new").rglob("*.png"))[::12]
    four = write_rows(tmp_path / "four.csv", [{"path": file, "label": file.parent.name} for file in files])
    done = farfield.adapt(parent, four, out=tmp_path / "four", method="head")
    found = farfield.check(done["model"], fresh)
    assert found["model_works"] is found["source_accuracy"] is found["expected_accuracy"] is None
    assert "n = 4" in done["verdict"][1] and "cannot show" in done["verdict"][3]
    card = farfield.load(farfield.adapt(parent, root / "unlabelled", out=tmp_path / "none")["model"]).card
    assert card.adaptation.method and card.verdict is None and card.steps[0].value == 20


def test_patients_go_from_a_manifest_through_the_labels_into_the_model(frozen, root, tmp_path):
    files = sorted((root / "data/new").rglob("*.png"))
    rows = [{"path": file, "label": file.parent.name, "patient": f"p{at // 3}"} for at, file in enumerate(files)]
    site = write_rows(tmp_path / "site.csv", rows)
    for _ in range(2):
        listed = read_rows(farfield.check(frozen, site, out=tmp_path / "check")["to_label"])
    for row in listed[:8]:
        row["label"] = Path(row["path"]).parent.name
    done = farfield.adapt(frozen, write_rows(tmp_path / "some.csv", listed), out=tmp_path / "out", method="head")
    taught = {files.index(Path(row["path"])) // 3 for row in listed[:8]}
    assert farfield.evaluate(done["model"], site)["left_out"] == 3 * len(taught) > 8


def test_labels_that_have_taught_the_model_do_not_score_it_again(frozen, root, tmp_path):
    files = sorted((root / "data/new").rglob("*.png"))
    rows = [{"path": file, "label": file.parent.name} for file in files]
    first = farfield.adapt(frozen, write_rows(tmp_path / "some.csv", rows[::2]), out=tmp_path / "first")
    second = farfield.adapt(first["model"], write_rows(tmp_path / "all.csv", rows), out=tmp_path / "second")
    assert second["estimates"]["parent"]["n"] == 24 and "leave out 24" in " ".join(second["verdict"])


def test_a_loaded_model_is_checked_and_adapted_and_stays_as_it_is(model, root, tmp_path):
    loaded, site = farfield.load(model), root / "unlabelled"
    card, state = loaded.card.model_dump(), copy.deepcopy(loaded.module.state_dict())
    assert farfield.check(loaded, site) == farfield.check(model, site)
    ours, theirs = (
        farfield.adapt(each, site, out=tmp_path / f"{at}")["model"] for at, each in enumerate([loaded, model])
    )
    assert read_json(Path(ours, "model.json")) == read_json(Path(theirs, "model.json"))
    assert loaded.card.model_dump() == card
    torch.testing.assert_close(loaded.module.state_dict(), state, rtol=0, atol=0)


def test_adapt_holds_its_folder_and_spares_a_model_that_came_meanwhile(frozen, root, tmp_path, monkeypatch):
    def meanwhile(*arguments):
        with pytest.raises(farfield.InputError, match="Another process"), locked(tmp_path):
            pass
        shutil.copytree(frozen, tmp_path / "model")
        return choice.choose(*arguments)

    monkeypatch.setattr("farfield.api.site.choose", meanwhile)
    with pytest.raises(farfield.InputError, match="In the way"):
        farfield.adapt(frozen, root / "unlabelled", out=tmp_path)
    assert weights(tmp_path / "model") == weights(frozen)


@pytest.mark.parametrize("killed_before", ["model.json", "model.safetensors", "report.html"])
def test_adapt_takes_up_the_folder_of_a_run_that_was_killed(killed_before, frozen, root, tmp_path, monkeypatch):
    def rename(path, to, rename=Path.replace):
        if to.name == killed_before:
            shutil.copytree(tmp_path / "whole", tmp_path / "killed")
        return rename(path, to)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", rename)
        whole = farfield.adapt(frozen, root / "unlabelled", out=tmp_path / "whole")["model"]
    assert weights(farfield.adapt(frozen, root / "unlabelled", out=tmp_path / "killed")["model"]) == weights(whole)
    assert len(list((tmp_path / "killed/model").iterdir())) == 2


def test_a_released_model_does_what_it_can(root, tmp_path):
    older = ROOT / "tests/stored/v1/classifier/model"
    found = farfield.check(older, root / "unlabelled", out=tmp_path / "check")
    assert found["unfamiliar_site"] is True and found["expected_accuracy"] is None
    done = farfield.adapt(older, root / "unlabelled", out=tmp_path / "adapted")
    assert farfield.load(done["model"]).predict(root / "unlabelled")[0].review is not None


def test_from_check_through_a_few_labels_to_a_better_model(model, root, tmp_path, cli):
    site, manifest = root / "data/new", tmp_path / "check/to-label.csv"
    for _ in range(2):  # its own blank manifest may be replaced
        assert cli("check", model, site, "--out", manifest.parent).status == 0
    assert (tmp_path / "check/report.html").read_text("utf-8").count("data:image/jpeg") == 12
    rows = read_rows(manifest)
    for row in rows[:12]:
        row["label"] = row["path"].replace("\\", "/").split("/")[-2]
    filled = write_rows(manifest, rows).read_bytes()
    assert cli("check", model, site, "--out", manifest.parent, "--overwrite").status == 2
    assert manifest.read_bytes() == filled

    done = farfield.adapt(model, manifest, out=tmp_path / "adapted")
    after = farfield.evaluate(done["model"], site, out=tmp_path / "scores")
    assert done["method"] == "finetune" and after["n"] == 48 - 12
    assert after["accuracy"] > accuracy(model, site) + 0.1


@pytest.mark.parametrize("parent", ["model", "frozen"])
def test_labels_add_a_class_that_the_model_lacks(parent, tmp_path, request):
    parent, site = farfield.load(request.getfixturevalue(parent)), write_site(tmp_path / "site", "a", 10)
    for number in range(10):
        save(site / f"yellow/{number}.png", random_for(number).normal([150, 150, 60], 8, (32, 32, 3)).astype(np.uint8))
    files = sorted(site.rglob("*.png"))

    def adapted(count=5, spelling=str, **options):
        rows = [{"path": file, "label": spelling(file.parent.name) * (int(file.stem) < count)} for file in files]
        return farfield.adapt(parent, write_rows(tmp_path / "to-label.csv", rows), out=tmp_path / "out", **options)

    done, labelled = adapted(), [file for file in files if int(file.stem) < 5]
    before = np.mean([each.label == Path(each.path).parent.name for each in parent.predict(labelled)])
    assert done["scores"]["parent"] == pytest.approx(before) and before <= 0.8 and parent.classes == list(CLASSES)
    new = farfield.load(done["model"])
    assert new.classes == [*CLASSES, "yellow"] and "The model lacked yellow" in " ".join(done["verdict"])
    assert farfield.evaluate(new, site)["accuracy"] >= 0.9  # of the other pictures; without yellow it is 0.8 at most
    for words, options in {
        "takes 3 labels": {"count": 2},
        "looks like 'green'": {"spelling": lambda name: name.replace("green", "greens")},
        "learns from no label": {"method": "centre"},
    }.items():
        with pytest.raises(farfield.InputError, match=words):
            adapted(**options)


@pytest.mark.parametrize(("parent", "method"), [("model", "batch-norm+prototypes"), ("frozen", "centre")])
def test_adapting_without_labels_gains(parent, method, root, tmp_path, request):
    parent = request.getfixturevalue(parent)
    before, done = weights(parent), farfield.adapt(parent, root / "unlabelled", out=tmp_path)
    assert done["method"] == method and weights(parent) == before
    assert accuracy(done["model"], root / "data/new") > accuracy(parent, root / "data/new") + 0.03
    assert read_json(tmp_path / "model/model.json")["parent"]["digest"] == read_json(parent / "model.json")["digest"]
    farfield.predict(done["model"], root / "unlabelled", out=tmp_path / "predictions.csv")
    assert list(read_rows(tmp_path / "predictions.csv")[0])[-2:] == ["unfamiliar", "review"]
    assert not farfield.check(done["model"], root / "unlabelled")["unfamiliar_site"]


def test_a_frozen_model_changes_only_its_head(frozen, root, tmp_path):
    done = farfield.adapt(frozen, root / "data/new", out=tmp_path)
    changed = {name for name, value in weights(done["model"]).items() if value != weights(frozen)[name]}
    assert done["method"] == "head" and changed == {"networks.0.head.weight", "networks.0.head.bias"}


@pytest.mark.parametrize("classes", [["red"], ["grey"], ["green", "red"], ["blue", "grey"]])
@pytest.mark.parametrize("parent", ["model", "frozen"])
def test_a_site_with_few_of_the_classes_is_not_pushed_to_the_others(parent, classes, tmp_path, request):
    parent, site = request.getfixturevalue(parent), write_site(tmp_path / "site", "mild", 24, classes)
    pictures = without_labels(site, tmp_path / "unlabelled")
    done = farfield.adapt(parent, pictures, out=tmp_path / "out", method="prototypes")
    assert "of the classes" in done["verdict"][1] and weights(done["model"]) == weights(parent)
    done = farfield.adapt(parent, pictures, out=tmp_path / "out", method="centre")
    right = [
        [each.label == Path(each.path).parent.name for each in farfield.load(e).predict(site)]
        for e in (parent, done["model"])
    ]
    assert np.mean(right[1]) >= np.mean(right[0]) - 0.1


def test_the_mix_is_read_as_people_write_it_and_the_verdict_says_what_was_assumed(frozen, root, tmp_path, cli):
    task = farfield.load(frozen).task
    assert read_mix("Red=40%, blue=0.2", task) == pytest.approx({"red": 0.4, "blue": 0.2, "green": 0.2, "grey": 0.2})
    for words, mix in {
        "cannot be": "red",
        "pink": "pink=0.1",
        "from 0 to 1": "red=20",
        "add up": "red=.8,blue=.8",
    }.items():
        with pytest.raises(farfield.InputError, match=words):
            read_mix(mix, task)
    assert "would change about" in cli("check", frozen, root / "unlabelled").out.replace("\n", " ")
    done = cli("adapt", frozen, root / "unlabelled", "--out", tmp_path, "--mix", "red=0.25")
    assert "From your --mix and the pictures, it took the site to hold about 2" in " ".join(done.out.split())


def test_the_parent_is_kept_with_a_reason(model, segmenter, root, tmp_path):
    few = without_labels(write_site(tmp_path / "few", "new", 2), tmp_path / "few-unlabelled")
    known = without_labels(write_site(tmp_path / "more", "a"), tmp_path / "known")
    cases = {
        "too few": (model, few),
        "looks like": (model, known),
        "much harm": (segmenter, root / "masked/new/images"),
        "no evidence": (model, tmp_path / "wrong.csv"),
    }
    files = sorted((tmp_path / "more").rglob("*.png"))[::12]  # one of each class, so no fold can learn the one left out
    write_rows(tmp_path / "wrong.csv", [{"path": file, "label": file.parent.name} for file in files])
    for reason, (parent, data) in cases.items():
        done = farfield.adapt(parent, data, out=tmp_path / "out")
        assert done["method"] is None and weights(done["model"]) == weights(parent), reason
        assert reason in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.parametrize("truthful", [True, False])
def test_labels_too_few_to_teach_still_judge_the_default(truthful, frozen, root, tmp_path, monkeypatch):
    def head_fails(model, method=None, score=cross_validation.score):
        scored = score(model)
        return replace(scored, results=-scored.results) if method else scored

    monkeypatch.setattr(cross_validation, "score", head_fails)
    files = sorted((root / "data/new").rglob("*.png"))
    labels = (
        [file.parent.name for file in files]
        if truthful
        else [each.label for each in farfield.load(frozen).predict(files)]
    )
    rows = [{"path": file, "label": label} for file, label in zip(files, labels, strict=True)]
    done = farfield.adapt(frozen, write_rows(tmp_path / "labels.csv", rows), out=tmp_path / "out")
    assert done["method"] == ("centre" if truthful else None)
    assert done["scores"]["centre"] != done["scores"]["parent"]
    assert done["scores"][done["method"] or "parent"] == pytest.approx(max(done["scores"].values()))


def test_the_heads_of_an_ensemble_are_calibrated_to_one_mean(frozen, root, tmp_path):
    settings = {"model.frozen": True, "model.weights": "none", "model.dropout": 0.1}
    parts = [frozen, farfield.train(root / "data", out=tmp_path / "other", method="linear", **training(**settings))]
    first, second = map(farfield.load, parts)
    card = first.card.model_copy(update={"members": first.card.members + second.card.members})
    write_model(tmp_path / "both", card, first.task.predictor([first.module.first, second.module.first]))
    assert farfield.check(tmp_path / "both", root / "unlabelled")["unfamiliar_site"]
    adapted = farfield.load(farfield.adapt(tmp_path / "both", root / "unlabelled", out=tmp_path / "out")["model"])
    images = torch.stack([torch.from_numpy(np.array(Image.open(each))) for each in (root / "unlabelled").iterdir()])
    means = [network(images.movedim(-1, 1) / 255).logits.mean(0) for network in adapted.module.members]
    torch.testing.assert_close(*means, atol=1e-2, rtol=0)


@pytest.mark.parametrize("steps", [[], [{"kind": "closer-look"}, {"kind": "mirror"}]])
@pytest.mark.slow
def test_a_few_masks_mend_the_decoder_of_a_frozen_backbone(steps, light, root, tmp_path):
    site, parent = root / "masked/new", edited(light, tmp_path / "parent", steps=steps)
    assert farfield.check(parent, site / "images")["unfamiliar_site"]
    rows = [{"path": site / f"images/{at}.png", "mask": site / f"masks/{at}.png" if at < 2 else ""} for at in range(8)]
    done = farfield.adapt(parent, write_rows(tmp_path / "some.csv", rows), out=tmp_path / "out")
    assert farfield.evaluate(done["model"], site)["dice"] > farfield.evaluate(parent, site)["dice"] + 0.2
    assert all(".head." in name for name, value in weights(done["model"]).items() if value != weights(parent)[name])
    assert Path(done["report"]).read_text("utf-8").count("data:image/jpeg") == 12
    with pytest.raises(farfield.InputError, match="uda cannot be used here, as the backbone is frozen"):
        farfield.adapt(parent, site / "images", out=tmp_path / "out", method="uda", source_data=root / "masked")


def test_adapt_keeps_to_its_minutes_on_a_clock_that_each_input_moves(model, root, tmp_path, monkeypatch):
    def forward(network, images, forward=Network.forward):
        clock.append(0.1 * len(images))
        return forward(network, images)

    clock = []
    monkeypatch.setattr(finetune, "PICTURE_STEPS", 500)
    monkeypatch.setattr(Network, "forward", forward)
    monkeypatch.setattr("time.monotonic", lambda: sum(clock))
    site = write_site(tmp_path / "more", "a", 36)
    done = farfield.adapt(model, site, out=tmp_path / "out", method="finetune", minutes=3)
    assert 120 < sum(clock) <= 180 and "of the 144 labels" in done["verdict"][1]


def test_batch_norm_meets_the_site_half_way(model, root, monkeypatch):
    monkeypatch.setattr(batch_norm, "LEAST_SAMPLES", 48)  # two batches
    site = SiteModel.of(*opened(model, root / "data/new"))
    first, seen = batch_norm.layers(site.predictor)[0], []
    before = copy.deepcopy(first)
    first.register_forward_pre_hook(lambda _, given: seen.append(given[0].clone()))
    batch_norm.blend_batch_norm(site)
    variance, mean = torch.var_mean(torch.cat(seen), (0, 2, 3), correction=0)
    assert len(seen) == 2
    torch.testing.assert_close(first.running_mean, (before.running_mean + mean) / 2)
    torch.testing.assert_close(first.running_var, (before.running_var + variance) / 2)


def test_cross_validation_cannot_learn_random_labels(frozen, root, tmp_path):
    files = sorted((root / "unlabelled").iterdir())
    rows = [{"path": file, "label": CLASSES[place % 4], "group": place // 3} for place, file in enumerate(files)]
    manifest = write_rows(tmp_path / "random.csv", rows)
    assert farfield.adapt(frozen, manifest, out=tmp_path / "out", method="head")["scores"]["head"] < 0.45
    entries = opened(frozen, manifest)[1]
    assert sum(len({entries[index].sample.group for index in fold}) for fold in cross_validation.folds(entries)) == 16


def test_a_few_masks_mend_a_segmenter(segmenter, root, tmp_path):
    site = root / "masked/new"
    farfield.check(segmenter, site / "images", out=tmp_path / "check")
    rows = read_rows(tmp_path / "check/to-label.csv")
    for row in rows[:3]:
        row["mask"] = row["path"].replace("images", "masks")
    done = farfield.adapt(segmenter, write_rows(tmp_path / "some.csv", rows), out=tmp_path / "out")
    after = farfield.evaluate(done["model"], site)
    assert after["n"] == 5 and after["dice"] > farfield.evaluate(segmenter, site)["dice"] + 0.2


def test_uda_trains_on_the_sources_and_learns_from_the_site(segmenter, root, tmp_path, monkeypatch):
    def adapted():
        options = {"method": "uda", "source_data": root / "masked", "out": tmp_path}
        return weights(farfield.adapt(segmenter, root / "masked/new/images", **options)["model"])

    fooling = adapted()
    assert fooling == adapted()
    monkeypatch.setattr(uda, "FOOLING_WEIGHT", 0)
    assert fooling != adapted() != weights(segmenter)
    step = 99 * (torch.arange(6) > 2).float().expand(1, 4, 6)
    edges = uda.with_edges(torch.stack([99 - step, step], 1))[0, 3]
    torch.testing.assert_close(edges, torch.tensor([0.0, 0, 1, 1, 0, 0]).expand(4, 6), atol=1e-3, rtol=0)


def test_scans_are_checked_and_adapted(scan_segmenter, scans, tmp_path):
    farfield.check(scan_segmenter, scans / "training/Utrecht", out=tmp_path / "check")
    assert (tmp_path / "check/report.html").read_text("utf-8").count("data:image/jpeg") == 3
    done = farfield.adapt(scan_segmenter, tmp_path / "check/to-label.csv", out=tmp_path / "out", method="batch-norm")
    assert weights(done["model"]) != weights(scan_segmenter)


def test_bad_requests_are_refused_and_nothing_is_lost(model, frozen, segmenter, root, tmp_path, cli):
    site, out, before = root / "unlabelled", tmp_path / "out", weights(model)
    foreign = tmp_path / "foreign"
    foreign.mkdir()
    (foreign / "report.html").write_text("mine")
    unknown = write_rows(tmp_path / "unknown.csv", [{"path": next(site.iterdir()), "label": "pink"}])
    broken = shutil.copytree(site, tmp_path / "broken")
    (broken / "bad.png").write_text("no picture")
    farfield.adapt(frozen, site, out=tmp_path / "adapted")
    refusals = {
        "would overwrite the input": ["adapt", model, site, "--out", model.parent, "--overwrite"],
        "lies in the folder of the model": ["adapt", model, site, "--out", model, "--overwrite"],
        "--overwrite": ["adapt", model, site, "--out", foreign],
        "In the way": ["check", model, site, "--out", foreign],
        "page of another command": ["check", model, site, "--out", tmp_path / "adapted"],
        "pink": ["adapt", model, unknown, "--out", out],
        "bad.png": ["adapt", model, broken, "--out", out],
        "--skip-bad": ["check", model, broken],
        "prototypes": ["adapt", model, site, "--out", out, "--method", "prototype"],
        "above 0": ["adapt", model, site, "--out", out, "--minutes", "0"],
        "needs labels": ["adapt", model, site, "--out", out, "--method", "head"],
        "frozen": ["adapt", frozen, site, "--out", out, "--method", "batch-norm"],
        "--source-data": ["adapt", segmenter, root / "masked/new/images", "--out", out, "--method", "uda"],
    }
    for words, arguments in refusals.items():
        done = cli(*arguments)
        assert done.status == 2 and words in done.err, (words, done.err)
    assert weights(model) == before and (foreign / "report.html").read_text() == "mine" and not out.exists()
    assert cli("adapt", model, broken, "--out", foreign, "--overwrite", "--skip-bad").status == 0


@pytest.mark.slow
def test_every_method_keeps_its_tensors_on_the_device(model, frozen, segmenter, light, root, tmp_path, monkeypatch):
    for steps in ("PICTURE_STEPS", "WINDOW_STEPS", "LEAST_PASSES"):
        monkeypatch.setattr(finetune, steps, 1)
    monkeypatch.setattr(uda, "STEPS", 1)
    monkeypatch.setattr(decoder, "STEPS", 1)
    monkeypatch.setattr(cross_validation, "FOLDS", 2)
    cases = [
        (model, "data/new", "centre+prototypes+finetune", None),
        (frozen, "data/new", "head", None),
        (light, "masked/new", "finetune", None),
        (segmenter, "masked/new", "uda+finetune", root / "masked"),
    ]
    with pretend_cuda(monkeypatch):
        for parent, data, method, sources in cases:
            done = farfield.adapt(parent, root / data, out=tmp_path, method=method, source_data=sources, device="cuda")
            assert done["method"] == method
        assert farfield.check(model, root / "unlabelled", device="cuda")["unfamiliar_site"]


def test_a_benchmark_adapts_in_rows_of_their_own(root, tmp_path):
    options = training() | {"methods": "erm", "targets": "new"}
    report = farfield.benchmark(root / "data", out=tmp_path / "study", adapt=True, **options)
    rows = [
        row
        for row in read_rows(tmp_path / "study/results.csv")
        if (row["split"], row["metric"]) == ("test", "accuracy")
    ]
    scores = {row["variant"]: float(row["value"]) for row in rows}
    alone = farfield.adapt(tmp_path / "study/runs/erm/new/seed0", root / "unlabelled", out=tmp_path / "alone")
    assert scores[""] < scores["adapted"] == pytest.approx(accuracy(alone["model"], root / "data/new"))
    assert "erm (adapted)" in str(report) and "Recommended: erm (adapted)" not in str(report)


@pytest.mark.parametrize(("data", "preset"), [("data", "demo"), ("masked", "quick")])
@pytest.mark.slow
def test_the_measuring_script_runs(data, preset, root, segmenter, tmp_path, monkeypatch):
    monkeypatch.setattr(finetune, "WINDOW_STEPS", 1)
    monkeypatch.setattr(finetune, "PICTURE_STEPS", 1)
    script = runpy.run_path(str(ROOT / "benchmarks/new_site.py"))
    flags = [f"--preset={preset}", "--steps=2", "--target=new", f"--out={tmp_path}"]
    parts = ",".join(script["USUAL_PARTS"] + script["FURTHER_PARTS"])
    assert script["main"]([str(root / data), *flags, f"--parts={parts}"]) == 0
    figures = {row["figure"]: row["new"] for row in read_rows(tmp_path / "new-site.csv")}
    assert all(figures[name] for name in ("false alarms", "gain, default", "gain, five labels", "adapt over predict"))
