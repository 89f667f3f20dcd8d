"""A new task, format and layout each take one file, and no edit elsewhere."""

import runpy

import numpy as np
import pytest
from made_up import ROOT, TINY, random_for, read_json, read_rows, with_settings

import farfield
from farfield.data.layouts import LAYOUTS
from farfield.formats.registry import FORMATS


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Arrays whose brightness is the number to predict."""
    for part in ("task", "format", "layout"):
        runpy.run_path(str(ROOT / f"tests/toys/{part}.py"))
    root, lines = tmp_path_factory.mktemp("toy"), []
    for site in "abc":
        for number in range(30):
            noise = random_for(site, number).normal(0, 5, (32, 32, 3))
            np.save(root / f"{site}{number}.npy", (30 + 6 * number + noise).astype(np.uint8))
            lines.append(f"{site}{number}.npy {site} {number / 10}")
    (root / "values.toy").write_text("\n".join(lines))
    yield root
    LAYOUTS.pop(), FORMATS.pop()


OPTIONS = with_settings(TINY | {"steps": 80, "batch_size": 16}, {"augment.jitter": 0, "data.val_share": 0.4})


def test_it_trains_predicts_and_reports(data, tmp_path):
    model = farfield.load(farfield.train(data, out=tmp_path / "run", target="c", **OPTIONS))
    result = read_json(tmp_path / "run/result.json")
    assert result["chosen_step"] == min(result["history"], key=lambda each: each["score"])["step"]
    farfield.predict(model, sorted(data.glob("c*.npy")), out=tmp_path / "values.csv")
    errors = [
        abs(float(row["value"]) - int(row["path"].rpartition("c")[2][:-4]) / 10)
        for row in read_rows(tmp_path / "values.csv")
    ]
    scores = farfield.evaluate(model, data, target="c", out=tmp_path / "scores")
    assert scores["toy_error"] == pytest.approx(np.mean(errors), abs=1e-4) and scores["toy_error"] < 0.4
    assert scores["estimate"]["guessing"] == pytest.approx(0.75) and "beats guessing" in scores["verdict"][0]
    assert "The largest errors" in (tmp_path / "scores/report.html").read_text("utf-8")
    assert farfield.export(model, out=tmp_path / "model.onnx") < 1e-3


def test_a_benchmark_prefers_the_lower_error(data, tmp_path):
    sweep = {"optimizer.lr": [1e-9, 3e-3]}
    report = farfield.benchmark(data, out=tmp_path, methods="erm", targets="c", sweep=sweep, **OPTIONS)
    assert "optimizer.lr=0.003" in str(report).rpartition("farfield train")[2]
