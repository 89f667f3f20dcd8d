"""Several labels, a number, and one answer for a scan: from a manifest to a deployed model, on drawn data."""

import csv

import numpy as np
import onnxruntime
import pytest
import torch
from made_up import TINY, random_for, read_json, read_rows, save, save_scan, with_settings
from sklearn import metrics as sk

import farfield
from farfield.automl import portfolio
from farfield.automl.portfolio import Candidate
from farfield.data.preprocessing import Preprocessing
from farfield.metrics.metric import METRICS
from farfield.tasks import Regression
from farfield.tasks.multilabel import KnownCrossEntropy
from farfield.tasks.steps import Thresholds
from farfield.tasks.thresholds import fit_thresholds

OPTIONS = with_settings(TINY | {"steps": 60, "batch_size": 16, "target": "c"}, {"data.val_share": 0.3})


def write(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def column(path, name):
    return np.array([float(row[name]) for row in read_rows(path)])


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    """Rows of a path, a site, and whether there is a red square, a blue bar, and how long a white line is."""
    root, rows = tmp_path_factory.mktemp("drawn"), []
    for site in "abc":
        for number in range(40):
            random = random_for(site, number)
            image = random.normal(random_for(site).uniform(70, 90), 5, (32, 32, 3))
            red, blue, length = number % 2, number // 2 % 2, random.integers(4, 30)
            image[2:10, 2:10, 0] += 120 * red
            image[12:16, 4:28, 2] += 120 * blue
            image[22:28, :length] = 250
            save(root / f"{site}{number}.png", image.astype(np.uint8))
            rows.append((f"{site}{number}.png", site, red, blue, 1000 + 50 * length))
    return root, rows


def test_several_labels_are_learned_where_sites_labelled_different_ones(drawn, tmp_path):
    root, rows = drawn
    gaps = [(path, site, "" if site == "a" else red, "" if site == "b" else blue) for path, site, red, blue, _ in rows]
    flags = write(root / "flags.csv", [("path", "domain", "red", "blue"), *gaps])
    model = farfield.train(flags, out=tmp_path / "run", **with_settings(OPTIONS, {"data.labels": "red,blue"}))
    assert read_json(tmp_path / "run/run.json")["provenance"]["settings"]["values"]["augment.flip"] == 0

    lists = [(path, site, ";".join(["blue"] * blue + ["red"] * red)) for path, site, red, blue, _ in rows]
    data = write(root / "lists.csv", [("path", "domain", "label"), *lists])
    scores = farfield.evaluate(model, data, target="c", out=tmp_path / "scores")
    assert scores["auc"] > 0.98 and scores["auc"] == farfield.evaluate(model, flags, target="c")["auc"]
    found = ["blue" in row["label"].split(";") for row in read_rows(tmp_path / "scores/samples.csv")]
    assert scores["sensitivity/blue"] == sk.recall_score([row[3] for row in rows[80:]], found) == 1
    assert "Precision and recall" in (tmp_path / "scores/report.html").read_text("utf-8")

    some = [(path, (label or "none") if place < 8 else "") for place, (path, _, label) in enumerate(lists[80:])]
    adapted = farfield.adapt(model, write(root / "some.csv", [("path", "label"), *some]), out=tmp_path / "adapted")
    assert adapted["estimates"]["correct"]["n"] == 8
    with pytest.raises(farfield.InputError, match="cfnn cannot do multilabel"):
        farfield.train(data, out=tmp_path / "refused", method="cfnn", **TINY)


def test_a_number_gets_an_interval_and_a_few_labels_correct_its_bias(drawn, tmp_path):
    root, rows = drawn
    data = write(root / "values.csv", [("path", "domain", "value"), *((path, site, v) for path, site, *_, v in rows)])
    model, true = farfield.train(data, out=tmp_path / "run", **OPTIONS), np.array([row[-1] for row in rows[80:]])
    farfield.predict(model, [root / row[0] for row in rows[80:]], out=tmp_path / "said.csv")
    said, low, high = (column(tmp_path / "said.csv", name) for name in ("value", "low", "high"))
    scores = farfield.evaluate(model, data, target="c", out=tmp_path / "scores")
    assert scores["mae"] == pytest.approx(sk.mean_absolute_error(true, said), rel=1e-4)
    assert scores["r2"] == pytest.approx(sk.r2_score(true, said), rel=1e-4) and scores["r2"] > 0.9
    assert scores["coverage"] == np.mean((low <= true) & (true <= high))
    assert "Bland-Altman" in (tmp_path / "scores/report.html").read_text("utf-8")

    higher = [("path", "value"), *((row[0], row[-1] + 400) for row in rows[80:])]
    adapted = farfield.adapt(model, write(root / "few.csv", higher[:11]), out=tmp_path / "adapted")["model"]
    after = farfield.evaluate(adapted, write(root / "higher.csv", higher))
    assert after["n"] == 30 and abs(after["bias"]) < 60


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    """Rows of a path, a site, whether there is a lesion, and the one slice that it lies in."""
    root, rows = tmp_path_factory.mktemp("volumes"), []
    for site in "abc":
        for number in range(16):
            random, name = random_for(site, number), f"{site}{number}.nii"
            volume = np.zeros((16, 16, 5 + number % 3), np.float32)
            volume[2:-2, 2:-2] = random.normal(100, 6, volume[2:-2, 2:-2].shape)
            place = random.integers(5)
            volume[5:10, 6:11, place] += 90 * (number % 2)
            save_scan(root / name, volume)
            rows.append((name, site, number % 2, place))
    return root, rows


@pytest.mark.slow
def test_a_scan_gets_one_answer_from_the_slice_that_shows_it(volumes, tmp_path):
    root, rows = volumes
    options = with_settings(OPTIONS | {"size": 16, "batch_size": 8}, {"model.slices": 6, "train.sensitivity": 0.9})
    data = write(
        root / "scans.csv", [("path", "domain", "label"), *((p, s, ["healthy", "ill"][ill]) for p, s, ill, _ in rows)]
    )
    model = farfield.load(farfield.train(data, out=tmp_path / "run", method="tafcal", **options))
    scores = farfield.evaluate(model, data, target="c", out=tmp_path / "scores")
    assert scores["auroc"] == 1 and "90% cannot be promised for ill" in " ".join(scores["verdict"])
    assert "Which slices mattered?" in (tmp_path / "scores/report.html").read_text("utf-8")
    predictions = model.predict([root / row[0] for row in rows[33::2]])
    assert [each.slices[0] for each in predictions] == [row[3] + 1 for row in rows[33::2]]
    assert all(each.flagged for each in predictions)

    farfield.export(model, out=tmp_path / "model.onnx")
    bags = torch.randn(2, 1, 6, 16, 16)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["positive"], float(metadata["threshold"])) == ("ill", model.task.threshold)
    (exported,) = session.run(None, {"images": bags.numpy()})
    np.testing.assert_allclose(exported, model.module(bags).detach(), atol=1e-4)


@pytest.mark.parametrize("column", ["label", "value"])
@pytest.mark.slow
def test_auto_fits_thresholds_or_intervals_to_left_out_scans(column, volumes, tmp_path, monkeypatch):
    root, rows = volumes
    frozen = {"model.backbone": "tiny", "model.weights": "none"}
    heads = [Candidate(name="head", about="a head", method="ridge", settings=frozen)]
    monkeypatch.setattr(portfolio, "all_candidates", lambda: heads)
    cells = {"label": ["", "lesion;bright"], "value": [20, 70]}[column]
    data = write(root / f"{column}.csv", [("path", "domain", column), *((p, s, cells[ill]) for p, s, ill, _ in rows)])
    result = farfield.auto(data, out=tmp_path, target="c", device="cpu", settings={"model.size": 16, "model.slices": 6})
    assert result.works and "Which slices mattered?" in result.path.read_text("utf-8")
    predictions = farfield.load(result.model).predict([root / row[0] for row in rows[32:]])
    right = [
        cells[ill] - 12 < each.low < each.high < cells[ill] + 12 if column == "value" else len(each.labels) == 2 * ill
        for each, (_, _, ill, _) in zip(predictions, rows[32:], strict=True)
    ]
    assert np.mean(right) >= 0.9
    assert farfield.check(result.model, [root / row[0] for row in rows[32:]], out=tmp_path / "check")["model_works"]
    assert list(read_rows(tmp_path / "check/to-label.csv")[0])[-1] == column
    assert farfield.export(result.model, out=tmp_path / "model.onnx") < 1e-3


def test_unknown_labels_count_in_neither_the_loss_nor_the_score():
    random = np.random.default_rng(0)
    logits, true = random.normal(size=(50, 3)), random.integers(2, size=(50, 3)).astype(float)
    true[:20, 0], true[:, 2] = np.nan, 0
    areas = sk.roc_auc_score(true[20:, 0], logits[20:, 0]), sk.roc_auc_score(true[:, 1], logits[:, 1])
    assert METRICS["auc"].score(logits, true) == pytest.approx(np.mean(areas))
    outputs = torch.tensor(logits, requires_grad=True)
    KnownCrossEntropy()(outputs, torch.tensor(true).float()).backward()
    assert ((outputs.grad == 0).numpy() == np.isnan(true)).all()


def threshold_of(positives, negatives, aim=None):
    said, true = np.r_[positives, negatives][:, None], np.r_[0 * positives + 1, 0 * negatives][:, None]
    return fit_thresholds(Thresholds(values={"x": 0.5}, sensitivity=aim), said, true, np.arange(len(said)))


def test_the_usual_threshold_has_the_best_sensitivity_plus_specificity():
    random = np.random.default_rng(0)
    positives, negatives = random.beta(3, 2, 30), random.beta(2, 4, 90)
    false, found, _ = sk.roc_curve([1] * 30 + [0] * 90, np.r_[positives, negatives])
    at = threshold_of(positives, negatives).values["x"]
    assert (positives >= at).mean() - (negatives >= at).mean() == pytest.approx((found - false).max())


@pytest.mark.parametrize("count", [40, 200])
def test_a_threshold_keeps_the_sensitivity_that_it_promises(count):
    random = np.random.default_rng(count)
    fitted = [threshold_of(random.random(count), random.random(count) / 2, 0.9) for _ in range(60)]
    sensitivities = np.array([1 - each.values["x"] for each in fitted])  # the positives are uniform
    assert not any(each.unbacked for each in fitted)
    assert np.mean(sensitivities >= 0.9) >= 0.9 and sensitivities.mean() < 0.99


@pytest.mark.parametrize("patients", [10, 30, 200])
def test_an_interval_holds_its_share_of_new_values(patients):
    random, task, held = np.random.default_rng(patients), Regression(["value"], Preprocessing(size=32)), []
    for _ in range(200):
        errors = np.repeat(random.uniform(-1, 1, patients), 3)[:, None]  # a patient's three pictures err alike
        (margin,) = task.calibrator.cutoffs(errors, 0 * errors, np.repeat(np.arange(patients), 3))
        held.append(margin.width)  # of uniform errors, that is the share within it
    assert margin.share == 0.9 and 0.89 < np.mean(held) < 0.93
