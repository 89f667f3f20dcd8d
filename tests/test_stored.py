"""What the earlier releases stored, and a program written against the first, keep working."""

import json
import os
import re
import shutil
import socket

import numpy as np
import pytest
import torch
from made_up import ROOT, TINY, blobs, pixels, read_json, read_rows, save, weights, with_settings
from PIL import Image
from safetensors.torch import load_file, save_file
from stored import make_v1, make_v2, make_v3, program_v1
from stored.make_v1 import HELD_OUT, MADE_IN, answers

import farfield
from farfield.storage.files import file_digest

STORED = ROOT / "tests/stored"
RELEASES = {"v1": make_v1, "v2": make_v2}
RUNS = [(release, name) for release, maker in RELEASES.items() for name in maker.calls(STORED)]
REFUSED = {  # the runs of 0.1 whose data is now read otherwise
    ("v1", "deep-classifier"): "holds other work: the data of a was",  # each picture had a scale of its own
    ("v1", "stopped-pictures"): "is not a checkpoint of this run",  # 255 was ignored, and is now a class
}
AUGMENTED_OTHERWISE = ("v1", "stopped-scans")  # 0.1 flipped scans from front to back, and did not jitter them
ADAMS_ROUNDING = 3e-3  # its first steps amplify a processor's rounding; another flip changes 9e-3 or more
ROUNDING = {"ridge-object": 2e-2, "decoder": ADAMS_ROUNDING}  # the object's outline amplifies it too
UNCHANGED = [run for run in RUNS if run not in (*REFUSED, AUGMENTED_OTHERWISE, ("v2", "dicom-classifier"))]


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """Each release's samples beside their data, as they lay when they were made."""
    roots = tmp_path_factory.mktemp("stored")
    for release, maker in (RELEASES | {"v3": make_v3}).items():
        root = shutil.copytree(STORED / release, roots / release)
        maker.draw_data(root)
        for file in root.rglob("*"):
            if file.name in ("run.json", "study.json", "summary.json", "to-label.csv", "samples.csv"):
                file.write_bytes(file.read_bytes().replace(MADE_IN.encode(), root.as_posix().encode()))
    return roots


@pytest.fixture(autouse=True)
def no_network_and_no_downloaded_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(socket.socket, "connect", None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def train(root, name, out, **changes):
    data, options = RELEASES[root.name].calls(root)[name]
    return farfield.train(root / data, out=out, **options | changes)


def assert_reaches(model, release, name):
    """Processors round differently, by far less than another batch, flip or optimizer state would change."""
    ours = load_file(model / "model.safetensors")
    for key, theirs in load_file(STORED / release / "reached" / f"{name}.safetensors").items():
        difference = ours[key].flatten()[: theirs.numel()] - theirs.flatten()
        beyond_float16 = (difference.abs() - theirs.flatten().abs() / 2000).clamp(min=0)
        assert beyond_float16.mean() < (8e-3 if name == "3d-segmenter" else ADAMS_ROUNDING), key  # batches of two


def assert_answers(model, root, name):
    data, _ = RELEASES[root.name].MODELS[name]
    ours, theirs = answers(model, root / HELD_OUT[data]), np.load(root / "predicted.npz")[name]
    if "segmenter" in name:
        assert theirs.any() and (ours != theirs).sum() <= 2
    else:
        np.testing.assert_allclose(ours, theirs, rtol=1e-3)


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in RELEASES for name in RELEASES[release].MODELS]
)
def test_a_model_predicts_and_scores_as_it_did_without_pickle(release, name, roots, monkeypatch):
    monkeypatch.setattr(torch, "load", None)
    model, root, (data, target) = STORED / release / name / "model", roots / release, RELEASES[release].MODELS[name]
    assert_answers(model, root, name)
    ours, theirs = farfield.evaluate(model, root / data, target=target, device="cpu"), read_json(root / "expected.json")
    for metric in ("n", "dice") if "segmenter" in name else ("n", "accuracy", "macro_f1"):
        assert ours[metric] == pytest.approx(theirs[name][metric], abs=0.01)


@pytest.mark.parametrize(("release", "name"), [(release, name) for release, name in UNCHANGED if "stopped" not in name])
def test_a_finished_run_is_taken_as_finished(release, name, roots):
    folder, stored = roots / release / name, STORED / release / name
    assert weights(train(roots / release, name, folder)) == weights(stored / "model")
    assert (folder / "result.json").read_bytes() == (stored / "result.json").read_bytes()


@pytest.mark.parametrize(("release", "name"), [(release, name) for release, name in UNCHANGED if "stopped" in name])
def test_a_stopped_run_resumes_to_the_weights_of_the_release(release, name, roots, capsys):
    model = train(roots / release, name, roots / release / name)
    assert "resuming after step 10" in capsys.readouterr().err
    assert_reaches(model, release, name)


def test_a_stopped_run_of_the_first_release_goes_on_under_todays_augmentation(roots, capsys):
    release, name = AUGMENTED_OTHERWISE
    model = train(roots / release, name, roots / release / name)
    assert "resuming after step 10" in capsys.readouterr().err
    assert read_json(model.parent / "result.json")["chosen_step"] == 20
    assert answers(model, roots / release / HELD_OUT["scans"]).shape == (1, 20, 24, 4)


@pytest.mark.parametrize(("release", "name"), REFUSED)
def test_a_run_whose_data_is_now_read_otherwise_is_refused_and_kept(release, name, roots):
    folder = roots / release / name
    before = {file: file.read_bytes() for file in folder.rglob("*.*")}
    if "stopped" in name:  # it is refused at its checkpoint, once its record is in the format of today
        del before[folder / "run.json"]
    with pytest.raises(farfield.InputError, match=REFUSED[release, name]):
        train(roots / release, name, folder)
    assert before and {file: file.read_bytes() for file in before} == before


@pytest.mark.parametrize("name", make_v2.FRESH)
def test_a_fresh_run_reaches_the_weights_of_the_last_release(name, roots, tmp_path):
    # The two classes of its masked pictures keep to their sides, and are now flipped only on request.
    flips = {"augment.flip": 0.5} if make_v2.calls(roots)[name][0] == "masked" else {}
    options = with_settings(make_v2.calls(roots / "v2")[name][1] | make_v2.SHORT, flips)
    assert_reaches(train(roots / "v2", name, tmp_path / "run", **options), "v2", name)


@pytest.mark.parametrize("release", RELEASES)
def test_a_finished_benchmark_is_reported_and_extended_over_its_own_files(release, roots):
    (data, options), folder = RELEASES[release].BENCHMARK, roots / release / "benchmark"
    assert {row["method"] for row in farfield.write_report(folder).results} == {"erm", "tafcal"}
    report = farfield.benchmark(roots / release / data, out=folder, targets="b", **options | {"methods": "erm"})
    assert_reaches(folder / "runs/erm/b/seed0/model", release, "extended-benchmark")
    earlier = [row for row in read_rows(folder / "results.csv") if row["target"] == "c"]
    assert earlier == read_rows(STORED / release / "benchmark/results.csv")
    assert {(row["method"], row["target"]) for row in report.results} == {("erm", "c"), ("tafcal", "c"), ("erm", "b")}
    assert data != "pictures" or "Confusion matrices" in report.path.read_text("utf-8")


@pytest.mark.parametrize("release", RELEASES)
def test_a_table_of_predictions_is_kept_until_overwrite_and_then_has_the_same_answers(release, roots, monkeypatch):
    monkeypatch.chdir(roots / release)
    with pytest.raises(farfield.InputError, match="--overwrite"):  # nothing tells whether someone has edited it
        farfield.predict("tafcal/model", "pictures/c", out="predictions.csv", device="cpu")
    assert read_rows("predictions.csv") == read_rows(STORED / release / "predictions.csv")
    farfield.predict("tafcal/model", "pictures/c", out="predictions.csv", device="cpu", overwrite=True)
    for ours, theirs in zip(read_rows("predictions.csv"), read_rows(STORED / release / "predictions.csv"), strict=True):
        assert list(ours) == list(theirs) and ours["label"] == theirs["label"]
        assert float(ours["confidence"]) == pytest.approx(float(theirs["confidence"]), abs=1e-4)


@pytest.mark.parametrize(("release", "out"), [("v1", "new-masks"), ("v2", "masks")])  # 0.1 left no record of its masks
def test_masks_are_written_under_the_releases_names_and_values(release, out, roots):
    root = roots / release
    farfield.predict(root / "picture-segmenter/model", root / "masked/c/images", out=root / out, device="cpu")
    for name in (f"{number}.png" for number in range(4)):
        ours, theirs = (np.array(Image.open(folder / name)) for folder in (root / out, STORED / release / "masks"))
        assert (ours != theirs).sum() <= 2


@pytest.mark.parametrize("release", RELEASES)
def test_an_export_replaces_the_releases_and_computes_the_same(release, roots):
    from onnxruntime import InferenceSession

    farfield.export(roots / release / "picture-segmenter/model", out=roots / release / "picture-segmenter.onnx")
    ours, theirs = (InferenceSession(folder / release / "picture-segmenter.onnx") for folder in (roots, STORED))
    given = {theirs.get_inputs()[0].name: torch.rand(2, 3, 16, 16).numpy()}
    np.testing.assert_allclose(ours.run(None, given)[0], theirs.run(None, given)[0], atol=1e-4)
    assert ours.get_modelmeta().custom_metadata_map.keys() >= theirs.get_modelmeta().custom_metadata_map.keys()


def test_check_and_evaluate_write_again_in_place(roots):
    root = roots / "v2"
    for page in (root / "check/report.html", root / "evaluate/report.html"):
        os.utime(page, (0, 0))
    make_v2.check(root)
    assert make_v2.evaluate(root)["accuracy"] == read_json(root / "expected.json")["tafcal"]["accuracy"]
    assert all((root / folder / "report.html").stat().st_mtime > 0 for folder in ("check", "evaluate"))
    assert len(read_rows(root / "check/to-label.csv")) == len(read_rows(root / "evaluate/samples.csv")) == 16


@pytest.mark.parametrize("name", make_v2.ADAPTED)
def test_adapt_writes_again_in_place_a_model_with_the_same_labels(name, roots):
    root, (data, _) = roots / "v2", make_v2.MODELS[name]
    adapted = make_v2.adapt(root, name)
    ours, theirs = answers(adapted["model"], root / HELD_OUT[data]), np.load(root / "predicted.npz")[name]
    if "segmenter" not in name:  # the confidence may be calibrated otherwise
        ours, theirs = ours.argmax(1), theirs.argmax(1)
    assert adapted["method"] == make_v2.ADAPTED[name][2] and (ours == theirs).mean() > 0.999


@pytest.mark.parametrize("name", make_v2.AUTO)
@pytest.mark.slow
def test_auto_runs_again_on_its_folder_and_ends_with_a_model_that_works(name, roots):
    root, (data, target) = roots / "v2", make_v2.MODELS[name]
    found = make_v2.auto(root, name, minutes=0.05)
    scores = farfield.evaluate(found.model, root / data, target=target, device="cpu")
    assert scores["dice"] > 0.3 if "segmenter" in name else scores["accuracy"] > 0.7


def assert_answers_of_v3(model, root, name):
    ours, decided = make_v3.answers(model, root, make_v3.MODELS[name])
    theirs = np.load(root / "predicted.npz")[name]
    if make_v3.MODELS[name] == "masked":
        assert theirs.any() and (ours != theirs).sum() <= 2
    else:
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)
    assert decided == read_json(root / "expected.json")[name]["decided"]


def rounded(settings):
    return {key: f"{value:.9g}" if isinstance(value, float) else value for key, value in settings.items()}


def assert_same_weights(model, name):
    """Processors round differently, by far less than another batch, view or penalty would change."""
    ours = load_file(model / "model.safetensors")
    for key, theirs in load_file(STORED / "v3/reached" / f"{name}.safetensors").items():
        difference = ours[key].flatten()[: theirs.numel()] - theirs
        assert difference.abs().mean() < ROUNDING.get(name, 3e-4), key


@pytest.mark.parametrize("name", make_v3.MODELS)
def test_a_model_of_the_third_release_predicts_and_scores_as_it_did(name, roots, monkeypatch):
    monkeypatch.setattr(torch, "load", None)
    model, root = STORED / "v3" / name / "model", roots / "v3"
    assert_answers_of_v3(model, root, name)
    ours = farfield.evaluate(model, root / make_v3.MODELS[name], target="c", device="cpu")
    theirs = read_json(root / "expected.json")[name]["scores"]
    assert {metric: ours[metric] for metric in theirs} == pytest.approx(theirs, abs=0.01)


@pytest.mark.parametrize("name", ["regression", "auto-classifier"])
def test_a_model_that_was_saved_with_an_earlier_transformers_answers_as_it_did(name, roots, tmp_path):
    model = shutil.copytree(STORED / "v3" / name / "model", tmp_path / "model")
    earlier = {"q_proj": "attention.query", "k_proj": "attention.key", "v_proj": "attention.value"}
    earlier["o_proj"] = "output.dense"
    state = load_file(model / "model.safetensors")
    renamed = {re.sub(r"\w_proj", lambda found: earlier[found[0]], key): value for key, value in state.items()}
    assert renamed.keys() != state.keys()
    save_file(renamed, model / "model.safetensors")
    card = read_json(model / "model.json") | {"digest": file_digest(model / "model.safetensors")}
    (model / "model.json").write_text(json.dumps(card), "utf-8")
    assert_answers_of_v3(model, roots / "v3", name)


@pytest.mark.parametrize("name", make_v3.TRAINED)
def test_a_finished_run_of_the_third_release_is_taken_as_finished(name, roots):
    root, (data, options) = roots / "v3", make_v3.calls(roots / "v3")[name]
    assert weights(farfield.train(root / data, out=root / name, **options)) == weights(STORED / "v3" / name / "model")
    assert (root / name / "result.json").read_bytes() == (STORED / "v3" / name / "result.json").read_bytes()


def test_a_stopped_run_of_the_third_release_resumes_to_its_weights(roots, capsys):
    root, (data, options) = roots / "v3", make_v3.STOPPED
    assert_reaches(farfield.train(root / data, out=root / "stopped-masks", **options), "v3", "stopped-masks")
    assert "resuming after step 10" in capsys.readouterr().err


@pytest.mark.parametrize("name", make_v3.short_runs(STORED))
def test_train_reaches_the_weights_of_the_third_release(name, roots, tmp_path):
    assert_same_weights(make_v3.train_briefly(roots / "v3", name, tmp_path), name)


def test_benchmark_and_reproduce_reach_the_settings_and_weights_of_the_third_release(roots, tmp_path):
    for name, model in make_v3.studies(roots / "v3", tmp_path).items():
        assert_same_weights(model, name)
    ours, theirs = make_v3.settings_of_runs(tmp_path), read_json(STORED / "v3/expected.json")["settings"]
    assert ours.keys() == theirs.keys()
    for run, values in theirs.items():
        assert rounded({key: ours[run][key] for key in values}) == rounded(values), run


def test_a_search_of_the_third_release_is_reported_as_it_was(roots):
    farfield.write_report(roots / "v3/search")
    assert read_rows(roots / "v3/search/results.csv") == read_rows(STORED / "v3/search/results.csv")


def test_a_half_filled_list_of_pictures_to_label_is_kept(roots):
    before = (roots / "v3/check/to-label.csv").read_bytes()
    with pytest.raises(farfield.InputError, match="filled in"):
        make_v3.check(roots / "v3")
    assert (roots / "v3/check/to-label.csv").read_bytes() == before


@pytest.mark.parametrize("name", make_v3.ADAPTED)
def test_adapt_writes_again_over_a_model_of_the_third_release(name, roots):
    root = roots / "v3"
    adapted = make_v3.adapt(root, name)
    ours, theirs = (
        make_v3.answers(adapted["model"], root, make_v3.MODELS[name])[0],
        np.load(root / "predicted.npz")[name],
    )
    assert adapted["method"] == make_v3.ADAPTED[name][2]
    if "regression" in name:
        assert np.abs(ours - theirs)[:, 0].mean() < 0.3  # of widths from 12 to 21, which the new site gives as 2 more
    else:  # the confidence may be calibrated otherwise
        assert (ours.argmax(1) == theirs.argmax(1)).mean() > 0.9
    if name == "adapted-with-labels":
        assert adapted["estimates"]["parent"]["n"] == make_v3.ASKED


def test_auto_runs_again_on_a_folder_of_the_third_release(roots, tmp_path):
    for name in ("auto-classifier", "spots"):  # other tests adapt the stored model
        shutil.copytree(roots / "v3" / name, tmp_path / name)
    found = make_v3.auto(tmp_path, "auto-classifier", minutes=0.05)
    assert farfield.evaluate(found.model, tmp_path / "spots", target="c", device="cpu")["accuracy"] > 0.7


@pytest.mark.parametrize("part", program_v1.PARTS, ids=lambda part: part.__name__)
@pytest.mark.slow
def test_a_program_written_against_the_release(part, tmp_path):
    part(tmp_path)


def test_stored_models_of_format_1_keep_opening_without_pickle_or_network(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "load", None)
    monkeypatch.setattr(socket, "socket", None)
    expected, picture = read_json(STORED / "expected.json"), save(tmp_path / "a.png", pixels("c", 0, 0))
    (prediction,) = farfield.load(STORED / "benchmark/runs/tafcal/c/seed0/model").predict(picture)
    assert prediction.probabilities == pytest.approx(expected["probabilities"], abs=1e-4)
    (prediction,) = farfield.load(STORED / "segmenter").predict(save(tmp_path / "b.png", blobs("new")[0]))
    assert farfield.metrics.dice(prediction.mask > 0, blobs("new")[1]) == pytest.approx(expected["dice"], abs=0.02)


def test_a_stored_benchmark_of_format_1_reports_and_resumes_its_checkpoint(pictures, tmp_path, capsys):
    folder = shutil.copytree(STORED / "benchmark", tmp_path / "benchmark")
    assert {row["method"] for row in farfield.write_report(folder).results} == {"tafcal"}
    options = with_settings(TINY | {"steps": 40}, {"model.backbone": "tiny"})
    report = farfield.benchmark(pictures, out=folder, methods="tafcal", targets=["c", "b"], **options)
    assert "resuming after step 32" in capsys.readouterr().err and {row["target"] for row in report.results} == {
        "b",
        "c",
    }
