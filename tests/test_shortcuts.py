"""The search for shortcuts, its remedies, and the labels that look wrong."""

import itertools
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from made_up import TINY, TINY_UNET, random_for, save
from PIL import Image
from scipy import ndimage, stats
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import farfield
from farfield import InputError
from farfield.automl.shortcuts.balance import balanced
from farfield.automl.shortcuts.comparison import comparisons
from farfield.automl.shortcuts.facts import FileFacts, file_facts
from farfield.automl.shortcuts.search import SIDE, Looks, in_pictures, in_table, thumbnail
from farfield.automl.suspects import PENALTY, ranked, without_each_patient
from farfield.data.cache import cached
from farfield.data.cleaning import Cleaning
from farfield.data.dataset import Dataset, Labels, Sample
from farfield.data.decoder import Decoding
from farfield.data.preprocessing import Preprocessing
from farfield.tasks import TASKS
from farfield.tasks.outcomes import Outcome

COUNT = 60
SICK, SITES, EACH_ALONE = np.arange(COUNT) % 2 == 0, np.arange(COUNT) // 30, np.arange(COUNT)
LABELS = {"sick": 1.0 * SICK, "well": 1.0 * ~SICK}
ROWS, COLUMNS = np.indices((SIDE, SIDE))


def scenes():
    """Smooth patches of colour that fill the frame."""
    coarse = random_for("scenes").integers(60, 160, (COUNT, 10, 10, 3), np.uint8)
    return np.stack([np.asarray(Image.fromarray(each).resize((SIDE, SIDE))) for each in coarse])


def subjects():
    """A disc on black, which for the sick holds a bright spot at about the same place."""
    pictures = scenes() * (np.hypot(ROWS - 56, COLUMNS - 56) < 45)[..., None]
    for picture, (row, column) in zip(pictures[::2], random_for("spots").normal(50, 3, (COUNT, 2)), strict=False):
        picture[np.hypot(ROWS - row, COLUMNS - column) < 9] = 240
    return pictures


def search(pictures, cleaning=None, *, patients=EACH_ALONE, widths=(SIDE,) * COUNT):
    cleaning, files = cleaning or Cleaning(), [FileFacts({"width": each, "height": each}, "PNG") for each in widths]
    thumbnails = np.stack([thumbnail(each, cleaning) for each in pictures])
    return [each.shortcut for each in in_pictures(Looks(LABELS, SITES, patients, files, thumbnails), cleaning)]


def stamped(pictures, which):
    pictures[which, 6:14, 90:100] = 255
    return pictures


def framed(pictures, which):
    pictures[
        which[:, None, None] & ndimage.maximum_filter(np.minimum(ROWS, COLUMNS) < 0, 9, mode="constant", cval=1)
    ] = 220
    return pictures


def tinted(pictures, which):
    pictures[which[:, None, None] & (np.hypot(ROWS - 56, COLUMNS - 56) > 45), 2] += 10
    return pictures


@pytest.mark.parametrize(("plant", "kind"), [(stamped, "mark"), (framed, "frame"), (tinted, "background")])
def test_a_mark_is_found_in_one_class_but_not_in_all_and_its_remedy_ends_it(plant, kind):
    (found,) = search(marked := plant(subjects(), SICK))
    assert (found.kind, found.label, found.site, found.with_label, found.without_label) == (kind, "sick", None, 1, 0)
    cleaning = Cleaning(**{name.removeprefix("data."): value for name, value in found.remedy.items()})
    assert not search(marked, cleaning) and not search(plant(subjects(), SICK | ~SICK))
    assert all((cleaning.apply(a) == cleaning.apply(b)).all() for a, b in zip(marked, subjects(), strict=True))


def test_what_rightly_shows_a_class_is_not_reported():
    forests = scenes()
    forests[SICK, ..., 1] += 60
    assert not search(subjects()) and not search(forests)


def test_a_mark_counts_once_for_each_patient_and_within_its_site():
    assert not search(stamped(scenes(), SICK), patients=SITES * 10 + SICK * 5 + np.arange(COUNT) // 2 % 3)
    assert not search(stamped(scenes(), SITES == 0))
    (found,) = search(stamped(scenes(), ~SICK))
    assert found.label == "well" and "upper right" in found.description


def test_another_size_is_found_until_all_are_shrunk(tmp_path):
    (found,) = search(scenes(), widths=np.where(SICK, 80, 200))
    assert (found.kind, found.label, found.remedy) == ("size", "sick", {"data.detail": "60"})
    assert not search(scenes(), Cleaning(detail=60), widths=np.where(SICK, 80, 200))
    file = save(tmp_path / "a.png", scenes()[0, :50], format="JPEG", quality=60)
    facts = file_facts(cached(Sample("a", (file,)), Decoding(16)))
    assert (facts.sizes["width"], facts.sizes["height"], facts.encoding) == (SIDE, 50, "JPEG of quality 60")


def test_the_p_value_is_fishers_at_one_site_and_that_of_all_shuffles_at_two():
    cue = random_for("cue").random(COUNT) < 0.3 + 0.4 * SICK
    (one,) = comparisons(LABELS, 0 * SITES, EACH_ALONE)
    table = [[(cue & side).sum(), (~cue & side).sum()] for side in (SICK, ~SICK)]
    assert one.p_value(cue) == pytest.approx(2 * stats.fisher_exact(table, alternative="greater").pvalue)
    cue = np.array([1, 1, 0, 0, 0, 1, 1, 1, 1, 0, 1, 0], bool)
    two = comparisons({"sick": np.tile([1, 1, 1, 0, 0, 0], 2)}, np.repeat([0, 1], 6), np.arange(12))[0]
    deals = [[sum(each) for each in itertools.combinations(part, 3)] for part in (cue[:6], cue[6:])]
    assert two.p_value(cue) == pytest.approx(2 * np.mean(np.add.outer(*deals) >= 5))


def table_of(sites, **columns):
    samples = [Sample(str(n), (), f"s{sites[n]}", "sick" if SICK[n] else "well") for n in range(COUNT)]
    cells = {str(n): {name: str(values[n]) for name, values in columns.items()} for n in range(COUNT)}
    return Dataset("manifest", samples, cells=cells)


def in_rows(dataset, samples=None):
    samples = samples or dataset.samples
    labels = {name: np.array([float(each.label == name) for each in samples]) for name in LABELS}
    return [each.shortcut for each in in_table(dataset, samples, [], labels, np.arange(len(samples)))]


def test_a_column_or_the_site_is_found_and_balancing_ends_it():
    mostly = SICK ^ (np.arange(COUNT) % 30 < 4)
    dataset = table_of(SITES, scanner=np.where(mostly, "old", "new"), class_id=SICK, age=20 + EACH_ALONE)
    (found,) = in_rows(dataset)
    assert found.remedy == {"auto.balance": "scanner"} and found.balanced_accuracy == pytest.approx(26 / 30, abs=1e-3)
    assert len(kept := balanced(dataset.samples, dataset, "Scanner", 0)) == 16 and not in_rows(dataset, kept)
    (found,) = in_rows(table_of(1 * mostly, scanner=mostly))
    assert (found.kind, found.remedy) == ("site", {"auto.balance": "site"})
    apart = table_of(1 * SICK)
    assert [each.remedy for each in in_rows(apart)] == [{}]
    with pytest.raises(InputError, match="would leave nothing of s0"):
        balanced(apart.samples, apart, "site", 0)


def test_many_columns_of_chance_are_not_reported():
    random = random_for("columns")
    assert not in_rows(table_of(SITES, **{f"c{n}": random.integers(2 + n % 20, size=COUNT) for n in range(200)}))


def test_cleaning_is_in_the_keys_only_where_it_is_set(tmp_path):
    sample = Sample("a", (save(tmp_path / "a.png", scenes()[0]),))
    plain, hiding = Preprocessing(size=16), Preprocessing(size=16, cleaning=Cleaning(hide="0,0,0.5,1"))
    entry = cached(sample, plain.decoding)
    assert plain.pixels_key(entry) == repr((entry.info.digest, 16, (None, False, False))) != hiding.pixels_key(entry)
    (hidden,) = hiding.prepare([entry])
    assert not hidden.read()[:, :, :7].any() and entry.read().all() and plain.prepare([hidden])[0].read().all()


def answers_of(file, rgb):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return session.run(None, {"images": rgb.transpose(2, 0, 1)[None] / np.float32(255)})[0][0]


@pytest.mark.slow
def test_a_model_cleans_alike_in_prediction_and_export(pictures, tmp_path):
    cleaning = Cleaning(
        hide="0.6,0,1,0.3", hide_border=0.04, hide_background=True, grey=True, even_colours=True, detail=20
    )
    farfield.train(pictures, out=tmp_path, **TINY, settings=cleaning.settings)
    model, rgb = farfield.load(tmp_path / "model"), subjects()[:1, :100]
    changed = tinted(stamped(subjects(), SICK), SICK)[:1, :100]
    ours, same, other = (list(model.predict(each)[0].probabilities.values()) for each in (rgb, changed, rgb[:, ::-1]))
    assert model.card.preprocessing.cleaning == cleaning and ours == same != other
    farfield.export(tmp_path / "model", out=tmp_path / "a.onnx")
    assert answers_of(tmp_path / "a.onnx", changed[0]) == pytest.approx(ours, abs=1e-4)
    with pytest.raises(InputError, match="part of a model"):
        farfield.evaluate(tmp_path / "model", pictures, settings={"data.grey": True})


@pytest.mark.parametrize(
    ("data", "setting", "message"),
    [
        ("scans", {"data.grey": True}, "is for pictures"),
        ("masked_pictures", {"data.detail": 16}, "use model.scale"),
        ("masked_pictures", {"data.hide": "0.5,0,0.2,1"}, "left, top, right and bottom"),
    ],
)
def test_cleaning_that_cannot_be_done_is_refused(data, setting, message, request, tmp_path):
    with pytest.raises(InputError, match=message):
        farfield.train(request.getfixturevalue(data), out=tmp_path, **TINY_UNET | {"settings": setting})


def test_each_patient_is_judged_by_a_fit_to_the_others():
    random, patients = random_for("ridge"), np.arange(20) // 3
    features, targets = random.normal(size=(20, 5)), random.normal(size=(20, 2))
    ridge = Ridge(PENALTY, fit_intercept=False)
    theirs = cross_val_predict(ridge, features, targets, groups=patients, cv=LeaveOneGroupOut())
    assert without_each_patient(features @ features.T, targets, patients) == pytest.approx(theirs)


def outcome(name, result, reference=None, **fields):
    return Outcome(Sample(name, (), **fields), name, None, None, 0, np.array(result), reference)


def suspects(task, classes, outcomes):
    doubts = ranked(TASKS[task](classes, Preprocessing(size=16)), outcomes)
    return [(each.sample.name, each.label, each.suggested, round(each.score, 2)) for each in doubts]


def test_suspect_labels_are_ranked_for_every_task():
    classes = [outcome("a", [0.9, 0.1, 0], label="x"), outcome("b", [0.2, 0.2, 0.6], label="x")]
    classes.append(outcome("c", [0.9, 0.1, 0], label="y"))
    assert suspects("classification", "xyz", classes) == [
        ("c", "y", "x", 0.9),
        ("b", "x", "z", 0.75),
    ]
    several = [outcome("a", [0.9, 0.8], labels=Labels(("x",))), outcome("b", [0.9, 0.9], labels=Labels(("x",), ()))]
    assert suspects("multilabel", "xy", several) == [("a", "x", "x;y", 0.8)]
    values = [outcome(str(n), [5.0], [value], value=value) for n, value in enumerate([5, 5, 50])]
    assert suspects("regression", ["value"], values) == [("2", "50", "5", 0.5)]
    dices = {"easy": [0.9, 0.8, 0.2], "hard": [0.1, 0.1, 0.05]}
    masks = [outcome(f"{site}{d}", d, domain=site, mask=Path("m")) for site, own in dices.items() for d in own]
    assert suspects("segmentation", "01", masks) == [("easy0.2", "m", "", 0.75)]
