"""The service's pages in a real browser, and what labelling asks for and counts."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
from made_up import TINY, blobs, pixels, read_rows, save
from PIL import Image
from playwright.sync_api import expect
from serving import served

import farfield
from farfield.server.labelling import Labelling

FITS = "document.documentElement.scrollWidth <= innerWidth && [...document.images].every(i => i.naturalWidth)"


@pytest.fixture(scope="module")
def model(classifier):
    return farfield.load(classifier)


@pytest.fixture(scope="module")
def segmenter(picture_segmenter):
    return picture_segmenter


def write_site(folder, kinds):
    """Each picture's number tells its kind, which its name does not give away."""
    for number, kind in enumerate(kinds):
        save(folder / f"{number}.png", pixels("new", kind, number))
    return folder


def press(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def labels_in(out, column="label"):
    return {Path(row["path"]).name: row[column] for row in read_rows(out / "to-label.csv") if row[column]}


def test_label_ten_move_restart_and_adapt(page, model, tmp_path):
    site, out, given = write_site(tmp_path / "here/site", [0, 1] * 12), tmp_path / "here/out", {}
    with served(model, Labelling(model, site, out)) as client:
        page.goto(str(client.base_url))
        first = page.inner_text("#sample")
        assert "confidence" not in page.content()
        press(page, "2")
        assert "The model said" in page.inner_text("#previous") and page.inner_text("#sample") != first
        press(page, "u")
        assert page.inner_text("#sample") == first and not labels_in(out)
        press(page, "s")
        for _ in range(10):
            name = Path(page.inner_text("#sample"))
            press(page, "12"[int(name.stem) % 2])
            given[name.name] = model.classes[int(name.stem) % 2]
            assert labels_in(out) == given
        following = page.inner_text("#sample")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    with served(model, Labelling(model, moved / "site", moved / "out")) as client:
        page.goto(str(client.base_url))
        assert (page.inner_text("#count"), page.inner_text("#sample")) == ("10 labelled", following)
        assert Path(first).name not in given and "on 10 randomly drawn" in page.inner_text("#score")
        page.get_by_text("Adapt the model").click()
        expect(page.locator("#adapted")).to_contain_text(re.compile(r"Before.*%.*After.*%", re.S), timeout=60_000)
        assert page.evaluate(FITS) and 'data-page="adapt"' in client.get("/report").text
    assert farfield.load(moved / "out/adapted").card.parent.digest == model.card.digest


def test_a_rare_class_is_sought_and_only_random_labels_count(model, tmp_path):
    kinds = [1] * 5 + [0] * 95
    labelling, asked = Labelling(model, write_site(tmp_path / "site", kinds), tmp_path / "out"), []
    for turn in range(15):
        asked.append(labelling.next(labelling.table()))
        kind = kinds[int(Path(asked[-1]).stem)]
        labelling.answer(asked[-1], [model.classes[1 if turn < 1 else kind]])  # one that the model gets wrong
    table = labelling.table()
    assert labelling.counts(table)["dog"] >= 5 and asked[:10] == list(labelling.drawn)[:10]
    counted = labelling.at_random(table)
    assert counted == list(labelling.drawn)[: len(counted)] and 10 <= len(counted) < 15
    answers = model.predict([tmp_path / "out" / path for path in counted])
    right = [answer.label == table.by_path()[path]["label"] for answer, path in zip(answers, counted, strict=True)]
    assert (labelling.score(table).value, labelling.score(table).n) == (pytest.approx(np.mean(right)), len(counted))


def test_the_table_of_check_is_taken_up_as_a_spreadsheet_saved_it(model, tmp_path):
    site, out = write_site(tmp_path / "site", [0, 1] * 4), tmp_path / "out"
    rows = read_rows(farfield.check(model, site, out=out)["to_label"])
    with (out / "to-label.csv").open("w", encoding="utf-8-sig", newline="") as file:
        body = [[row["path"], "Cat" * (place == 0), "my note"] for place, row in enumerate(rows)]
        csv.writer(file, delimiter=";").writerows([["path", "label", "notes"], *body])
    labelling = Labelling(model, site, out)
    assert labelling.counts(labelling.table()) == {"cat": 1, "dog": 0}
    assert [row["notes"] for row in read_rows(out / "to-label.csv")] == ["my note"] * 8
    (out / "to-label.csv").write_text("my,own\nprecious,table\n")
    with pytest.raises(farfield.InputError, match="is kept"):
        Labelling(model, site, out)
    assert "precious" in (out / "to-label.csv").read_text()


def test_a_damaged_picture_can_be_skipped_and_a_wrong_label_is_refused(model, tmp_path):
    site = write_site(tmp_path / "site", [0, 1])
    labelling = Labelling(model, site, tmp_path)
    first, second = labelling.drawn
    (tmp_path / first).write_bytes(b"damaged")
    with served(model, labelling) as client:
        assert "cannot be read" in client.get("/").text
        assert client.post("/", data={"action": "skip", "sample": first}).status_code == 303
        assert "Unknown label" in client.post("/", data={"sample": second, "label": "cow"}).text
        for sample in (second, second, "../elsewhere.png"):
            client.post("/", data={"sample": sample, "label": "dog"})
        assert "No sample is left" in client.get("/").text
    assert sorted((row["asked"], row["label"]) for row in read_rows(tmp_path / "to-label.csv")) == [
        ("1", ""),
        ("2", "dog"),
    ]


def test_corrected_outlines_score_the_model(page, segmenter, tmp_path):
    truths = {f"{number}.png": blobs("new", number) for number in range(3)}
    for name, (image, _) in truths.items():
        save(tmp_path / "site" / name, image)
    labelling, dices = Labelling(segmenter, tmp_path / "site", tmp_path / "out"), []
    with served(segmenter, labelling) as client:
        page.goto(str(client.base_url))
        for _ in range(2):
            file, true = Path(page.inner_text("#outline")), truths[Path(page.inner_text("#sample")).name][1]
            found, true = np.array(Image.open(file)) > 0, np.roll(true, 2, 0)
            dices.append(2 * (found & true).sum() / (found.sum() + true.sum()))
            save(file, true.astype(np.uint8) * 255)
            page.reload()  # which must not write over the correction
            press(page, "Enter")
        assert page.evaluate(FITS) and "on 2 randomly drawn" in page.inner_text("#score")
    assert 0.3 < np.mean(dices) < 0.9 and labelling.score(labelling.table()).value == pytest.approx(np.mean(dices))


@pytest.mark.parametrize("name", ["labelme", "coco", "yolo", "geojson"])
def test_outlines_go_out_and_come_back_in_a_tools_format(name, segmenter, tmp_path):
    for number in range(2):
        save(tmp_path / f"site/{number}.png", blobs("new", number)[0])
    labelling = Labelling(segmenter, tmp_path / "site", tmp_path / "site", name)
    for path in labelling.drawn:
        labelling.answer(path, [])
    labelling = Labelling(segmenter, tmp_path / "site", tmp_path / "site", name)  # the copies are no new samples
    assert {Path(cell).suffix for cell in labels_in(tmp_path / "site", "mask").values()} <= {
        ".json",
        ".txt",
        ".geojson",
    }
    assert len(labelling.drawn) == 2 and labelling.score(labelling.table()).value > 0.97


@pytest.mark.parametrize(
    ("column", "cells", "keys", "saved"),
    [("label", ["round;red", "red", "round", ""], ["1", "2"], "red;round"), ("value", "0123", "2.5", "2.5")],
)
def test_several_labels_and_numbers_are_typed(column, cells, keys, saved, page, pictures, tmp_path):
    rows = [f"{file},{file.parts[-3]},{cells[n % 4]}" for n, file in enumerate(sorted(pictures.rglob("*.png")))]
    (tmp_path / "data.csv").write_text("\n".join([f"path,domain,{column}", *rows]))
    model = farfield.load(farfield.train(tmp_path / "data.csv", out=tmp_path / "run", **TINY))
    labelling = Labelling(model, write_site(tmp_path / "site", [0, 1] * 4), tmp_path / "out")
    with served(model, labelling) as client:
        page.goto(str(client.base_url))
        for typed in (keys, keys[:1], keys[-1:], keys, keys[-1:]):
            page.keyboard.type("".join(typed))
            press(page, "Enter")
        assert saved in labels_in(tmp_path / "out", column).values() and not page.locator(".alert").count()
        assert "on 5 randomly drawn" in page.inner_text("#score")
        page.get_by_text("Try it on other files").click()
        page.set_input_files("#files", tmp_path / "site/0.png")
        expect(page.locator(".tile strong")).to_have_text(
            model.task.output.in_words(*model.predict(tmp_path / "site/0.png"))
        )
