"""Labelling a new site: the page in a real browser, and the table under it."""

import contextlib
import csv
import functools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from made_up import ROOT, TINY, blobs, pixels, read_json, read_rows, save, save_scan, scan, write_pictures
from PIL import Image
from playwright.sync_api import expect
from serving import FITS, post, served
from stored import make_v3

import farfield
from farfield.server import labelling as labelling_module
from farfield.server import labelling_rounds
from farfield.server.labelling import Labelling

SAVED_BY_LIBREOFFICE = ROOT / "tests/stored/to-label-saved-by-libreoffice.csv"
SLOW = 30_000


@pytest.fixture(scope="module")
def model(classifier):
    return farfield.load(classifier)


@pytest.fixture(scope="module")
def oddly_named(tmp_path_factory):
    """Its classes are what a table's reader and a spreadsheet like to change."""
    root = tmp_path_factory.mktemp("odd")
    data = write_pictures(root / "data", "ab", ("007", "NA"), count=4)
    return farfield.load(farfield.train(data, out=root / "run", **TINY))


@pytest.fixture(autouse=True)
def brief_rounds(monkeypatch):
    monkeypatch.setattr(labelling_rounds, "adapt", functools.partial(farfield.adapt, minutes=0.005))


def write_site(folder, kinds, start=0, suffix="png"):
    """Each picture's number tells its kind, which its name does not give away."""
    for number, kind in enumerate(kinds, start):
        save(folder / f"{number}.{suffix}", pixels(folder.name, kind, number))
    return folder


def write_blobs(folder, count):
    for number in range(count):
        save(folder / f"{number}.png", blobs(folder.name, number)[0])
    return folder


def number_of(path):
    return int(re.findall(r"\d+", path)[-1])


def labels_in(out, column="label"):
    return {Path(row["path"]).name: row[column] for row in read_rows(out / "to-label.csv") if row[column]}


def rewrite(file, rows, encoding="utf-8", **options):
    with file.open("w", newline="", encoding=encoding) as opened:
        writer = csv.DictWriter(opened, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)


def give(labelling, label, count=1, tab="a", **options):
    """Answer the next samples without a browser. `label` is a function of the picture's number."""
    paths = []
    for _ in range(count):
        paths.append(path := labelling.deal(tab)[0])
        labelling.answer(tab, path, labelling.card(path)["version"], label(number_of(path)), **options)
    return paths


def truly(model):
    return lambda number: [model.classes[number % 2]]


def accuracy(model, site, labels):
    names = sorted(labels)
    answers = model.predict([site / name for name in names])
    return np.mean([each.label == labels[name] for name, each in zip(names, answers, strict=True)])


@contextlib.contextmanager
def opened(page, model, site, out, **options):
    labelling = Labelling(model, site, out)
    with contextlib.closing(labelling), served(model, labelling, **options) as client:
        page.goto(str(client.base_url))
        yield client


def wait_for(page, expression):
    """The page's security policy forbids the way in which Playwright's own `wait_for_function` polls."""
    return page.evaluate(f"""async () => {{
        for (const end = Date.now() + 20000; Date.now() < end; await new Promise(go => setTimeout(go, 5))) {{
            const value = {expression};
            if (value) return value;
        }}
        throw new Error("It never came true.");
    }}""")


def on_show(page):
    """The name of the picture on show, once the service has every answer."""
    return Path(wait_for(page, "state && !unsent.length && shown?.sample")).name


def press(page, key):
    """Press a key for the picture on show, and return that picture's name."""
    name = on_show(page)
    page.keyboard.press(key)
    wait_for(page, "!unsent.length")
    return name


def label_truly(page, model, count):
    given = {}
    for _ in range(count):
        kind = number_of(on_show(page)) % 2
        given[press(page, "12"[kind])] = model.classes[kind]
    return given


def group(page, heading):
    return page.locator("#groups section", has=page.get_by_role("heading", name=heading)).get_by_role("button")


def expect_score(page, value, count):
    expect(page.locator("#score")).to_contain_text(f"on {count} randomly drawn")
    assert float(page.locator("#score strong").first.inner_text().rstrip("%")) == pytest.approx(
        value, abs=0.51 if value > 1 else 0.006
    )


# In the browser


@pytest.mark.slow
def test_two_tabs_get_their_own_pictures_and_undo_only_their_own(page, browser, model, tmp_path):
    site, out, given = write_site(tmp_path / "site", [0, 1] * 8), tmp_path / "out", [{}, {}]
    with opened(page, model, site, out) as client, browser.new_page() as other:
        other.goto(str(client.base_url))
        other.fill("#labeller", "Uma")
        other.keyboard.press("Enter")
        assert "confidence" not in page.inner_text("main")
        for turn in range(10):
            given[turn % 2] |= label_truly([page, other][turn % 2], model, 1)
        assert len(labels_in(out)) == 10 and labels_in(out) == given[0] | given[1]
        assert {name for name, who in labels_in(out, "labeller").items() if who == "Uma"} == set(given[1])
        expect(page.locator("#previous")).to_contain_text("The model said")
        press(page, "u")
        assert on_show(page) == given[0].popitem()[0] and labels_in(out) == given[0] | given[1]


def test_any_label_or_skip_is_changed_in_the_gallery(page, model, tmp_path):
    site, out = write_site(tmp_path / "site", [0, 1] * 5), tmp_path / "out"
    with opened(page, model, site, out):
        skipped, slip, *later = (press(page, key) for key in "s11222")
        following = on_show(page)
        expect(group(page, "dog")).to_have_count(3)
        for heading, name, was in (("cat", slip, "labelled cat by tab"), ("Skipped", skipped, "was skipped")):
            group(page, heading).filter(has=page.get_by_text(name, exact=True)).click()
            expect(page.locator("#correcting")).to_contain_text(was)
            assert press(page, "2") == name and on_show(page) == following
        assert labels_in(out) == dict.fromkeys([skipped, slip, *later], "dog") | {later[0]: "cat"}
        expect(group(page, "dog")).to_have_count(5)
        press(page, "u")
        expect(group(page, "Skipped")).to_have_text([skipped])
        assert page.evaluate(FITS)


def test_of_two_who_correct_one_label_the_second_is_told(page, browser, model, tmp_path):
    site, out = write_site(tmp_path / "site", [0, 1] * 4), tmp_path / "out"
    with opened(page, model, site, out) as client, browser.new_page() as other:
        name = press(page, "s")
        other.goto(str(client.base_url))
        for each in (page, other):
            group(each, "Skipped").click()
            expect(each.locator("#correcting")).to_contain_text("was skipped")
        press(page, "1")
        expect(other.locator("#correcting")).to_contain_text("labelled cat")
        press(other, "2")
        assert "not saved" in other.inner_text("#problem") and labels_in(out) == {name: "cat"}
        press(other, "2")
        assert labels_in(out) == {name: "dog"}


def test_the_score_of_two_classes_has_the_sensitivity_and_specificity(model, tmp_path):
    site, out = write_site(tmp_path / "site", [0, 1] * 5), tmp_path / "out"
    give(labelling := Labelling(model, site, out), lambda number: [model.classes[number % 3 > 0]], 10)
    ((positive, shares),) = labelling.score().shares.items()
    for share, is_positive in zip(shares, (True, False), strict=True):
        labels = {name: label for name, label in labels_in(out).items() if (label == positive) == is_positive}
        assert (share.value, share.n) == (pytest.approx(accuracy(model, site, labels)), len(labels))


@pytest.mark.slow
def test_another_class_counts_as_an_error_and_adapting_adds_it(page, model, tmp_path):
    site, out, name = write_site(tmp_path / "site", [0, 1, 2] * 3), tmp_path / "out", "<b>usual</b>"
    with opened(page, model, site, out):
        for _ in range(9):
            if (kind := number_of(on_show(page)) % 3) == 2 and name not in labels_in(out).values():
                page.keyboard.type("on/a")
                press(page, "Enter")
                assert "missing value" in page.inner_text("#problem")
                page.fill("#typed", "")
                page.keyboard.type(name)
                press(page, "Enter")
            else:
                press(page, "123"[kind])  # the new class has got a key
        truth = {f"{number}.png": [*model.classes, name][number % 3] for number in range(9)}
        assert labels_in(out) == truth and accuracy(model, site, truth) <= 2 / 3
        expect_score(page, 100 * accuracy(model, site, truth), 9)
        page.get_by_text("Adapt the model").click()
        expect(page.locator("#round-1")).to_contain_text(f"lacked {name}", timeout=SLOW)
        assert page.evaluate(FITS) and not page.locator("b").count()
    assert farfield.load(out / "adapted").classes == [*model.classes, name]


def test_labels_belong_to_a_site_and_to_a_pictures_content(page, model, tmp_path):
    site, out = write_site(tmp_path / "site", [0, 1] * 3), tmp_path / "out"
    replaced, renamed, *_ = (out / path for path in give(Labelling(model, site, out), truly(model), 6))
    labels, table, content = labels_in(out), (out / "to-label.csv").read_bytes(), replaced.read_bytes()
    with pytest.raises(farfield.InputError, match="of another site"):
        Labelling(model, write_site(tmp_path / "elsewhere", [1, 0] * 3), out)
    assert (out / "to-label.csv").read_bytes() == table
    shutil.copy(tmp_path / "elsewhere" / replaced.name, replaced)
    assert (
        farfield.adapt(model, out / "to-label.csv", out=tmp_path / "new", method="head")["estimates"]["parent"]["n"]
        == 5
    )
    labels["99.png"] = labels.pop(renamed.name)
    renamed.rename(site / "99.png")
    with opened(page, model, site, out):
        assert on_show(page) == replaced.name and "set-aside.csv" in page.inner_text("#notices")
        assert page.inner_text("#count") == "5 labelled" and labels_in(out).items() < labels.items()
    replaced.write_bytes(content)
    Labelling(model, site.rename(tmp_path / "moved"), out)
    assert labels_in(out) == labels and not (out / "set-aside.csv").exists()


def test_a_picture_of_the_same_name_gets_an_outline_of_its_own(page, picture_segmenter, tmp_path):
    for name in ("first", "second"):
        with opened(page, picture_segmenter, site := write_blobs(tmp_path / name, 1), tmp_path / "out"):
            (expected,) = picture_segmenter.predict(site / on_show(page))
            assert expected.mask.any() and np.array_equal(Image.open(page.inner_text("#outline")), expected.mask)


def test_a_random_draw_stays_one_when_pictures_are_added_and_the_table_is_sorted(page, model, tmp_path):
    site, out = write_site(tmp_path / "site", [0, 1] * 20), tmp_path / "out"
    give(Labelling(model, site, out), lambda number: [model.classes[number % 3 % 2]], 31)
    labels, drawn = labels_in(out), labels_in(out, "drawn_at_random")
    labels = {name: label for name, label in labels.items() if drawn[name] == "yes"}
    rewrite(out / "to-label.csv", sorted(read_rows(out / "to-label.csv"), key=lambda row: row["label"]))
    with opened(page, model, write_site(site, [0, 1] * 10, start=40), out):
        count = len(labels)  # a few of the 31 were sought out
        assert count > 25 and 0.3 < accuracy(model, site, labels) < 0.8
        expect_score(page, 100 * accuracy(model, site, labels), count)
        assert number_of(on_show(page)) >= 40  # the new ones catch up
        labels |= label_truly(page, model, 1)
        expect_score(page, 100 * accuracy(model, site, labels), count + 1)


def test_it_starts_without_a_picture_and_says_so(page, model, tmp_path, capsys):
    site, out = write_site(tmp_path / "site", [0, 1] * 2), tmp_path / "out"
    labelling = Labelling(model, site, out)
    give(labelling, truly(model))
    removed, damaged, _ = (out / path for path in labelling.deal("a"))
    removed.unlink(), damaged.write_bytes(b"damaged")
    with opened(page, model, site, out):
        assert on_show(page) == damaged.name and "cannot be read" in page.inner_text("#unusable")
        assert re.search(f"No longer at the site.*/{removed.name}", page.inner_text("#notices"))
        assert [press(page, key) for key in "1s"] == [damaged.name] * 2
        press(page, "1")
        expect(page.locator("#none-left")).to_have_text("No sample is left to label.")
    assert len(labels_in(out)) == 2 and "No longer at the site" in capsys.readouterr().err


def test_numbers_are_typed_as_people_write_them(page, tmp_path):
    model, out, given = farfield.load(make_v3.V3 / "regression"), tmp_path / "out", {}
    with opened(page, model, write_site(tmp_path / "site", [0, 1] * 4), out):
        cases = {"2,5": 2.5, "-1": -1, "2.125": 2.125, "0,125": 0.125, "12 um": "unit", "1,250": "1250"}
        for typed, meant in cases.items():
            on_show(page)
            page.keyboard.type(typed)
            name = press(page, "Enter")
            if isinstance(meant, str):
                assert meant in page.inner_text("#problem") and page.input_value("#typed") == typed
                page.fill("#typed", "")
            else:
                given[name] = meant
            assert {name: float(cell) for name, cell in labels_in(out, "value").items()} == given
        expect(page.locator("#score")).to_contain_text("on 4 randomly drawn")
        press(page, "Escape")
        press(page, "u")
        assert len(labels_in(out, "value")) == 3 and page.evaluate(FITS)


def test_several_labels_are_ticked(page, tmp_path):
    model, out = farfield.load(make_v3.V3 / "multilabel"), tmp_path / "out"
    with opened(page, model, write_site(tmp_path / "site", [0, 1] * 3), out):
        names = []
        for keys in ("12", "1", "", "2", "121"):
            on_show(page)
            page.keyboard.type(keys)
            names.append(press(page, "Enter"))
        assert labels_in(out) == dict(zip(names, ["large;red", "large", "none", "red", "red"], strict=True))
        expect(page.locator("#score")).to_contain_text("on 5 randomly drawn")
        expect(page.locator("#groups h3")).to_have_text(["large (2)", "red (3)", "No label applies (1)"])


def test_a_class_called_na_counts(page, oddly_named, tmp_path):
    site, out = write_site(tmp_path / "site", [0, 1] * 3), tmp_path / "out"
    with opened(page, oddly_named, site, out):
        given = label_truly(page, oddly_named, 6)
        expect_score(page, 100 * accuracy(oddly_named, site, given), 6)
        expect(group(page, "NA")).to_have_count(3)


def corrected(file, number, site):
    """Save a true outline that differs from the model's, and return the model's Dice against it."""
    found, true = np.array(Image.open(file)) > 0, np.roll(blobs(site.name, number)[1], 2, 0)
    save(file, true.astype(np.uint8) * 255)
    return 2 * (found & true).sum() / (found.sum() + true.sum())


def test_outlines_that_the_model_drew_do_not_score_it(page, picture_segmenter, tmp_path):
    site, out, dices = write_blobs(tmp_path / "site", 5), tmp_path / "out", []
    with opened(page, picture_segmenter, site, out):
        for turn in range(5):
            name, file = on_show(page), Path(page.inner_text("#outline"))
            version = page.evaluate("shown.version")
            if turn == 2:  # a tool only saves it again, in its own way
                save(file, np.array(Image.open(file)) > 0)
            elif turn > 2:
                dices.append(corrected(file, number_of(name), site))
            if turn >= 2:
                wait_for(page, f"send() && shown.version !== '{version}'")
            press(page, "Enter")
        assert 0.3 < np.mean(dices) < 0.9
        expect_score(page, np.mean(dices), 2)
        expect(group(page, "Accepted as the model drew it")).to_have_count(3)
        page.get_by_text("Adapt the model").click()
        expect(page.locator("#round-1")).to_contain_text("on 2 corrected outlines", timeout=SLOW)
    assert read_json(out / "adapted/round.json")["before"]["value"] == pytest.approx(np.mean(dices), abs=1e-4)


def test_the_page_shows_the_outline_that_will_be_learned_and_checks_it(page, picture_segmenter, tmp_path):
    site, out = write_blobs(tmp_path / "site", 1), tmp_path / "out"
    with opened(page, picture_segmenter, site, out) as client:
        on_show(page)
        file = Path(page.inner_text("#outline"))
        save(file, np.zeros((5, 5), np.uint8))
        press(page, "Enter")  # at once, so the page may not have noticed yet
        expect(page.locator("#unusable")).to_contain_text("is 5×5")
        action = {"kind": "label", "sample": "../site/0.png", "version": page.evaluate("shown.version")}
        assert "is 5×5" in client.post("/labels/turn", json={"tab": "b", "action": action}).json()["problem"]
        assert not labels_in(out, "mask")
        save(file, np.pad(np.full((12, 14), 255, np.uint8), [(12, 0), (14, 0)]))  # the lower right quarter
        page.reload()  # which must not write over the correction
        expect(page.locator("#outline-state")).to_have_text("It has been corrected.")
        page.locator("#pictures img").screenshot(path=tmp_path / "shown.png")
        shown = np.array(Image.open(tmp_path / "shown.png").convert("RGB"), int)
        corner = np.argwhere(shown[..., 0] - shown[..., 2] > 100).min(0) / shown.shape[:2]
        assert corner == pytest.approx([0.5, 0.5], abs=0.03)
        press(page, "Enter")
    assert (out / labels_in(out, "mask")["0.png"]).samefile(file)


@pytest.mark.slow
def test_each_round_is_kept_and_one_button_makes_it_answer(page, model, tmp_path):
    site, out = write_site(tmp_path / "site", [0, 1] * 6), tmp_path / "out"
    with opened(page, model, site, out) as client:
        for number in (1, 2):
            for _ in range(5):
                press(page, "21"[number_of(on_show(page)) % 2])  # the wrong way round, so that there is much to learn
            page.get_by_text("Adapt the model").click()
            expect(page.locator(f"#round-{number}")).to_contain_text(re.compile("Before.*After", re.S), timeout=SLOW)
        press(page, "s")
        assert "with 5 labels" in page.inner_text("#round-1") and page.inner_text("#model") == str(model)
        assert "than before" in page.inner_text("#round-2") or "left as it was" in page.inner_text("#round-2")
        page.locator("#round-2").get_by_text("Use this model").click()
        expect(page.locator("#round-2 .in-use")).to_be_visible()
        first, second = (farfield.load(out / name) for name in ("adapted", "adapted-2"))
        assert page.inner_text("#model") == str(second) and first.card.digest != second.card.digest
        (answer,), (ours,) = post(client, site / "0.png").json(), second.predict(site / "0.png")
        assert answer["cat"] == pytest.approx(ours.probabilities["cat"], abs=1e-5)
        assert answer["cat"] != pytest.approx(model.predict(site / "0.png")[0].probabilities["cat"], abs=1e-3)
        assert page.evaluate(FITS)
        assert "<html" in client.get("/" + page.locator("#round-1 a").get_attribute("href")).text
        page.get_by_text("Try it on other files").click()
        expect(page.locator("#model")).to_have_text(str(second))
    again = Labelling(model, site, out).rounds
    assert str(again.model) == str(second) and [each.labels for each in again.finished().values()] == [10, 5]
    from_round = Labelling(first, site, out)
    assert from_round.rounds.model is first
    with pytest.raises(farfield.InputError, match="was adapted to these labels"):
        from_round.start_round()


def test_every_slice_of_a_scan_can_be_seen(page, tmp_path):
    save_scan(tmp_path / "site/0.nii", np.tile(scan("tall")[0], 5))
    with opened(page, farfield.load(make_v3.V3 / "scan-classifier"), tmp_path / "site", tmp_path / "out"):
        on_show(page)
        assert page.locator("#pictures img").count() < 20
        page.get_by_label("Go through all 20 slices").press("End")
        expect(page.locator("#pictures figcaption")).to_have_text(["Slice 20 of 20"])
        assert page.evaluate(FITS) and press(page, "1") in labels_in(tmp_path / "out")


def test_answers_wait_while_the_service_is_away(page, model, tmp_path):
    site, out = write_site(tmp_path / "site", [0, 1] * 3), tmp_path / "out"
    with opened(page, model, site, out) as client:
        first = on_show(page)
        wait_for(page, "hand.every(sample => cards.get(sample)?.card)")
    page.keyboard.press("1")
    second = Path(page.inner_text("#sample")).name
    page.keyboard.press("2")
    expect(page.locator("#unsaved")).to_contain_text("not saved yet")
    with served(model, Labelling(model, site, out), port=client.base_url.port):
        on_show(page)
        assert labels_in(out) == {first: "cat", second: "dog"} and page.is_hidden("#unsaved")


# Without it


@pytest.mark.parametrize("seed", range(3))
def test_the_table_equals_a_simple_model_of_it(seed, model, tmp_path):
    site, out, random = write_site(tmp_path / "site", [0, 1] * 7), tmp_path / "out", np.random.default_rng(seed)
    labelling, done = Labelling(model, site, out), dict.fromkeys(["answered", "undone", "refused", "restarted"], 0)
    said, undos, hands, looked_at = {}, {}, {}, {}  # `said` has each path's label and labeller; a skip's label is empty
    for step in range(300):
        tab, label = str(random.choice(list("abc"))), str(random.choice(["cat", "dog", "bird", ""]))
        hands[tab] = labelling.deal(tab, hands.get(tab, []))
        held = [path for each in labelling.tabs.values() for path in each.hand]
        assert len(held) == len(set(held)) and said.keys().isdisjoint(hands[tab])
        action = random.choice(["look", "correct", "answer", "undo", "restart"], p=[0.2, 0.2, 0.4, 0.18, 0.02])
        if action in ("look", "correct") and (paths := hands[tab][:1] if action == "look" else sorted(said)[:3]):
            path = str(random.choice(paths))
            looked_at[tab] = path, labelling.version(path), said.get(path)
        elif action == "answer" and tab in looked_at:
            path, version, then = looked_at.pop(tab)
            given, options = [label] if label else None, {"other": True, "labeller": f"{tab} at {step}"}
            if said.get(path) == then:
                labelling.answer(tab, path, version, given, **options)
                said[path] = label, options["labeller"]
                undos.setdefault(tab, []).append((path, then, said[path]))
                done["answered"] += 1
            else:
                with pytest.raises(farfield.InputError, match="not saved"):
                    labelling.answer(tab, path, version, given, **options)
                done["refused"] += 1
        elif action == "undo" and undos.get(tab):
            path, before, after = undos[tab].pop()
            if said.get(path) == after:
                labelling.undo(tab, path)
                said = {each: own for each, own in (said | {path: before}).items() if own}
                done["undone"] += 1
            else:
                with pytest.raises(farfield.InputError, match="not undone"):
                    labelling.undo(tab, path)
                done["refused"] += 1
        elif action == "restart":
            rewrite(out / "to-label.csv", list(random.permutation(read_rows(out / "to-label.csv"))))
            labelling, undos = Labelling(model, site, out), {}
            done["restarted"] += 1
        rows = read_rows(out / "to-label.csv")
        assert len(rows) == 14
        assert {row["path"]: (row["label"], row["labeller"]) for row in rows if row["labelled_at"]} == said
    assert all(done.values()), done


def test_a_rare_class_is_sought_and_only_random_labels_count(model, tmp_path):
    kinds, out = [1] * 5 + [0] * 95, tmp_path / "out"
    labelling = Labelling(model, site := write_site(tmp_path / "site", kinds), out)
    asked = give(labelling, lambda _: ["dog"]) + give(labelling, lambda number: [model.classes[kinds[number]]], 14)
    order, counted = list(labelling.labels.samples), labelling.labels.at_random()
    assert labelling.counts()["dog"] >= 5 and asked[:10] == order[:10]
    assert counted == set(order[: len(counted)]) and 10 <= len(counted) < 15
    score, labels = labelling.score().estimate, labels_in(out)
    expected = accuracy(model, site, {Path(path).name: labels[Path(path).name] for path in counted})
    assert (score.value, score.n) == (pytest.approx(expected), len(counted))
    give(labelling, lambda number: [model.classes[kinds[number]]], 85)
    assert labelling.score().estimate.n == 100  # the draw has come to those that were sought


def test_labelling_goes_on_beyond_the_first_rows_and_past_a_silent_tab(model, tmp_path, monkeypatch):
    monkeypatch.setattr("farfield.server.site_labels.MOST_ROWS", 2)
    labelling = Labelling(model, write_site(tmp_path / "site", [0, 1] * 3), tmp_path / "out")
    (kept, *_) = labelling.deal("silent")
    assert kept not in give(labelling, truly(model), 5) and not labelling.deal("a")
    labelling.tabs["silent"].last_seen -= labelling_module.ABSENT_SECONDS
    assert give(labelling, truly(model)) == [kept] and len(labels_in(tmp_path / "out")) == 6


def test_a_spreadsheet_that_was_left_open_loses_no_label(model, tmp_path):
    labelling, file = Labelling(model, write_site(tmp_path / "site", [0, 1] * 3), tmp_path), tmp_path / "to-label.csv"
    give(labelling, lambda _: ["cat"])
    older = [row | {"notes": "my note"} for row in read_rows(file)]
    give(labelling, lambda _: ["cat"], 2)
    older[0]["label"] = older[5]["label"] = "Dog"
    rewrite(file, older, "utf-8-sig", delimiter=";")
    labelling.deal("a")
    assert [(row["label"], row["notes"]) for row in read_rows(file)] == [
        (label, "my note") for label in ("Dog", "cat", "cat", "", "", "Dog")
    ]
    assert labelling.counts() == {"cat": 2, "dog": 2} and "older copy" in labelling.labels.notices[0]
    file.write_text("my,own\nprecious,table\n")
    for attempt in (lambda: give(labelling, truly(model)), lambda: Labelling(model, tmp_path / "site", tmp_path)):
        with pytest.raises(farfield.InputError, match="is kept"):
            attempt()
    assert file.read_text() == "my,own\nprecious,table\n"


def test_a_label_that_cannot_be_saved_is_not_taken_for_saved(model, tmp_path, monkeypatch):
    labelling = Labelling(model, write_site(tmp_path / "site", [0, 1]), tmp_path / "out")
    (path, _), locked = labelling.deal("a"), PermissionError(13, "Permission denied")
    turn = {
        "tab": "a",
        "action": {"kind": "label", "sample": path, "version": labelling.version(path), "given": ["cat"]},
    }

    def refuse(*_):
        raise locked

    with served(model, labelling) as client:
        with monkeypatch.context() as patch:
            patch.setattr("farfield.server.label_table.write_bytes", refuse)
            assert client.post("/labels/turn", json=turn).status_code == 503 and not labelling.labels.marks()
        for _ in range(2):  # as when the first reply was lost
            assert client.post("/labels/turn", json=turn).json()["problem"] is None
        assert client.get("/labels/card", params={"sample": "../elsewhere.png"}).status_code == 404
    assert list(labels_in(tmp_path / "out").values()) == ["cat"] and len(labelling.tabs["a"].changes) == 1


def test_a_table_that_libreoffice_saved_is_read_back_whole(oddly_named, tmp_path):
    """The page's table was opened in Calc 7.4 as German, and saved with semicolons in Windows-1252."""
    site, out = write_site(tmp_path / "site", [0, 1] * 4, suffix="bmp"), tmp_path / "out"
    out.mkdir()
    assert b";7\n" in Path(shutil.copy(SAVED_BY_LIBREOFFICE, out / "to-label.csv")).read_bytes()
    labelling = Labelling(oddly_named, site, out)
    gallery = {name: sorted(number_of(path) for path, _ in own) for name, own in labelling.gallery().items()}
    assert gallery == {"007": [0, 2, 4], "NA": [1, 3], "Übergang, spät": [5], "": [6]}
    assert {(mark.labeller, mark.time[-4:]) for mark in labelling.labels.marks().values()} == {("=Zoë", " UTC")}
    assert give(labelling, lambda _: ["NA"]) == ["../site/7.bmp"] and not labelling.labels.notices
    truth = {f"{number}.bmp": name for name, own in gallery.items() for number in own if name} | {"7.bmp": "NA"}
    score = labelling.score().estimate
    assert (score.value, score.n) == (pytest.approx(accuracy(oddly_named, site, truth)), 7)


def test_the_half_filled_table_of_the_third_release_goes_on(tmp_path):
    make_v3.draw_data(tmp_path)
    stored, out = make_v3.V3 / "check/to-label.csv", tmp_path / "check"
    out.mkdir()
    (out / "to-label.csv").write_text(stored.read_text().replace("/made-up", tmp_path.as_posix()))
    model, labels = farfield.load(make_v3.V3 / "auto-classifier"), labels_in(stored.parent)
    labelling = Labelling(model, tmp_path / "new-site", out)
    score = labelling.score().estimate
    assert labels_in(out) == labels and len(labels) == score.n == make_v3.ASKED
    assert score.value == pytest.approx(accuracy(model, tmp_path / "new-site", labels))
    assert {Path(path).name for path in labelling.deal("a")}.isdisjoint(labels)


def test_the_table_of_the_third_releases_page_goes_on(model, tmp_path):
    """The rows are in the order in which it drew them. It skipped 0, and 5 was sought out."""
    rows = ["1.png,1,cat", "0.png,2,", "7.png,3,dog", "6.png,,", "4.png,,", "3.png,,", "5.png,4,dog", "2.png,,"]
    (tmp_path / "to-label.csv").write_text("\nsite/".join(["path,asked,label", *rows]))
    labelling = Labelling(model, write_site(tmp_path / "site", [0, 1] * 4), tmp_path)
    assert labels_in(tmp_path) == {"1.png": "cat", "7.png": "dog", "5.png": "dog"}
    assert set(map(number_of, labelling.labels.at_random())) == {1, 7}
    assert list(map(number_of, labelling.deal("a"))) == [6, 4, 3]


@pytest.mark.parametrize("name", ["labelme", "coco", "yolo", "geojson"])
def test_outlines_go_out_and_come_back_in_a_tools_format(name, picture_segmenter, tmp_path):
    site = write_blobs(tmp_path / "site", 2)
    paths = give(Labelling(picture_segmenter, site, site, name), lambda _: [], 2)
    labelling = Labelling(picture_segmenter, site, site, name)  # the copies are no new samples
    assert list(labelling.labels.samples) == paths and list(labelling.gallery()) == ["Accepted as the model drew it"]
    assert (labelling.score().estimate, labelling.score().problems) == (None, [])
    for path, cell in labels_in(site, "mask").items():
        learned = picture_segmenter.task.reference(labelling.outlines.read(labelling.labels.samples[path], site / cell))
        assert Path(cell).suffix != ".png"
        assert np.mean((learned[0] > 0) != (picture_segmenter.predict(site / path)[0].mask > 0)) < 0.005


def test_scans_of_one_name_and_several_modalities_each_get_their_outline(scan_segmenter, scans, tmp_path):
    model, site = farfield.load(scan_segmenter), scans / "training/Utrecht"
    labelling = Labelling(model, site, tmp_path)
    for path in labelling.deal("a"):
        lesion = scan("Utrecht", number_of(path))[1] == 1
        save_scan(Path(labelling.card(path)["outline"]), np.roll(lesion, 1, 0).astype(np.uint8))
    give(labelling, lambda _: [], 3)
    expected = farfield.evaluate(model, tmp_path / "to-label.csv")
    score = Labelling(model, site, tmp_path).score().estimate
    assert len({row["mask"] for row in read_rows(tmp_path / "to-label.csv")}) == score.n == 3
    assert 0 < score.value < 0.9 and score.value == pytest.approx(expected["dice"])
