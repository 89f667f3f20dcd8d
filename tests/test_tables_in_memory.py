"""A pandas table or a list of rows is read as the manifest with the same cells."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from made_up import TINY, pixels, read_json, weights
from PIL import Image

import farfield
from farfield import InputError
from farfield.core.settings import DataSettings
from farfield.data.dataset import Labels
from farfield.data.layouts import read_dataset

AUTO = {"minutes": 0.01, "device": "cpu", "settings": {"auto.candidates": "tiny-from-scratch", "model.size": 16}}


@pytest.fixture
def rows(pictures, monkeypatch):
    monkeypatch.chdir(pictures)
    files = sorted(Path().glob("*/*/*.png"))
    return [
        {"path": file, "label": file.parts[1], "site": file.parts[0], "patient": number // 2}
        for number, file in enumerate(files)
    ]


def read(data):
    return read_dataset(data, DataSettings())


def test_a_table_trains_and_scores_as_its_manifest(rows, tmp_path):
    with (tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *((row | {"path": row["path"].absolute()}).values() for row in rows)])
    table = pd.DataFrame(rows).sample(frac=1, random_state=0).set_index("patient")
    by_file, by_table = (
        farfield.train(data, target="c", out=tmp_path / name, **TINY)
        for name, data in {"file": tmp_path / "data.csv", "table": table}.items()
    )
    assert weights(by_table) == weights(by_file)
    record = read_json(by_table.parent / "run.json")
    assert record == read_json(by_file.parent / "run.json") and record["provenance"]["data"]["a"].startswith("16 samp")
    with pytest.raises(InputError, match=r"data of a was \(16 samples"):
        farfield.train(rows[1:], target="c", out=by_table.parent, **TINY)
    scores = farfield.evaluate(by_table, table[table.site == "c"], out=tmp_path / "scores")
    assert scores == farfield.evaluate(by_file, tmp_path / "data.csv", target="c") and scores["n"] == 16

    model, new = farfield.load(by_table), table[table.site == "c"]
    answers = [[each.probabilities for each in model.predict(data)] for data in (new, new.to_dict("records"), new.path)]
    assert len(answers[0]) == 16 and answers[0] == answers[1] == answers[2]
    assert farfield.check(model, new, out=tmp_path / "check")["samples"] == 16
    adapted = farfield.adapt(model, new, method="head", out=tmp_path / "adapted")
    assert adapted["scores"]["parent"] == pytest.approx(scores["accuracy"])
    with pytest.raises(InputError, match="check reads files"):
        farfield.check(model, np.zeros((8, 8, 3), np.uint8))


def test_a_site_without_a_name_may_be_new(rows, tmp_path):
    old, new = ([{"path": e["path"], "label": e["label"]} for e in rows if e["site"] == site] for site in "ac")
    model = farfield.train(old, out=tmp_path, **TINY)
    scores = farfield.evaluate(model, new, against=model)
    assert [each[:25] for each in scores["cautions"]] == ["Of both: If these samples"]
    assert "another site" not in scores["verdict"][-1] and "a difference of +0.0 points." in " ".join(scores["verdict"])


def test_auto_and_inspect_take_rows(rows, tmp_path):
    assert farfield.inspect(iter(rows))["domains"] == dict.fromkeys("abc", 16)
    result = farfield.auto(rows[:32], out=tmp_path, **AUTO)
    assert read_json(result.model / "model.json")["source_domains"] == ["a", "b"]


@pytest.mark.parametrize("convert", [list, pd.DataFrame, lambda rows: pd.DataFrame(rows).convert_dtypes()])
def test_cells_keep_their_meaning(convert, rows, pictures):
    def with_column(name, cells):
        pairs = zip(rows, cells, strict=False)
        return read(convert([{"path": row["path"], "label": "a", name: cell} for row, cell in pairs]))

    found = with_column("patient", [7, np.int64(7), None, pd.NA, np.nan])
    assert [each.group for each in found.samples] == ["7", "7", None, None, None]
    assert found.samples[0].images == (pictures / "a/cat/0.png",)
    found = with_column("label", [["red", "blurry"], np.array(["red", "dark"]), [], ("dark",)])
    assert [each.labels for each in found.samples] == [
        Labels(names) for names in [("blurry", "red"), ("dark", "red"), (), ("dark",)]
    ]
    assert len(with_column("embedding", [np.zeros(3), np.ones(3)]).samples) == 2
    values = [1.125, np.float32(2.75), 3]  # as text, the first could be in the thousands
    found = read(convert([{"path": row["path"], "value": each} for row, each in zip(rows, values, strict=False)]))
    assert [each.value for each in found.samples] == values


def test_a_fault_names_its_row(rows):
    rows[3]["path"], rows[5]["label"] = "gone.png", None
    missing, blank = read(pd.DataFrame(rows)).problems
    assert (
        missing.startswith("the table, row 3 (counted from 0): gone.png does not exist") and str(Path.cwd()) in missing
    )
    assert blank.startswith("the table, row 5 (counted from 0): 'label' is empty")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([pixels("a", 0, 0)] * 2, r"row 0 .* type ndarray: .* Save arrays as picture files"),
        (np.zeros((2, 8, 8, 3)), "type ndarray"),
        (["a.png"], "type str"),
        ({"path": ["a.png"]}, "type dict"),
        (None, "type NoneType"),
        ([], "no rows"),
        ([{"image": "a.png"}], "has no column 'path'"),
        ([{"path": pixels("a", 0, 0), "label": "a"}], "row 0 .* 'path' holds an object of type ndarray"),
        ([{"path": Image.new("L", (2, 2)), "label": "a"}], "'path' holds an object of type Image"),
        ([{"path": "a.png", "label": [0, 1, 0]}], "'label' holds an object of type list"),
        (pd.DataFrame([["a.png", "a", "b"]], columns=["path", "label", "label"]), "two columns called 'label'"),
    ],
)
def test_other_objects_are_refused_before_anything_is_written(data, message, tmp_path):
    with pytest.raises(InputError, match=message):
        farfield.train(data, out=tmp_path / "out", **TINY)
    assert not (tmp_path / "out").exists()


def test_a_benchmark_asks_for_a_file(rows, tmp_path):
    with pytest.raises(InputError, match="to_csv"):
        farfield.benchmark(rows, out=tmp_path)
    with pytest.raises(InputError, match="to_csv"):
        farfield.reproduce("tafcal-pacs-resnet18", data=pd.DataFrame(rows), out=tmp_path)
