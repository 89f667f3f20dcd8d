"""What `evaluate` tells a reviewer, against scikit-learn, SciPy and cases worked by hand."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
from made_up import TINY, read_rows, save, with_settings, write_pictures
from PIL import Image
from scipy import stats
from sklearn import metrics as sk

import farfield
from farfield.data.dataset import Dataset, Sample
from farfield.evidence.columns import groups_by
from farfield.evidence.comparison import paired
from farfield.evidence.groups import compare_groups
from farfield.evidence.matching import match
from farfield.evidence.operating_point import promise
from farfield.evidence.patients import _with_equal_votes
from farfield.metrics.metric import METRICS

COUNT = 120


def write(path, rows, **options):
    with path.open("w", newline="") as file:
        csv.writer(file, **options).writerows(rows)
    return path


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """Two sites, two pictures a patient, and a tool that ranks at random among the men."""
    root, random = tmp_path_factory.mktemp("clinic"), np.random.default_rng(0)
    names, places = [f"{'ab'[n // 60]}/{n}.png" for n in range(COUNT)], np.arange(COUNT)
    for name in names:
        save(root / name, random.integers(256, size=(4, 4, 3), dtype=np.uint8))
    ill, male, ages = random.random(COUNT) < 0.4, places // 2 % 2 == 1, 20 + places // 2
    chances = np.where(male, random.random(COUNT), 0.55 * ill + 0.45 * random.random(COUNT)).round(3)

    def manifest(name, column, answers):
        rows = zip(names, (n[0] for n in names), answers, places // 2, np.where(male, "M", "F"), ages, strict=True)
        return write(root / name, [("path", "domain", column, "patient", "Sex", "age"), *rows])

    data = manifest("data.csv", "label", np.where(ill, "ill", "none"))
    table = write(root / "tool.csv", [("path", "p_ill"), *zip(names, chances, strict=True)])
    return SimpleNamespace(**locals())


@pytest.mark.parametrize("name", ["accuracy", "balanced_accuracy", "macro_f1", "auroc", "auc", "mae"])
def test_weighted_scores_agree_with_scikit_learn(name):
    random = np.random.default_rng(1)
    said, true = random.dirichlet([1, 1, 1], 60).round(1), random.integers(3, size=60)
    labels, weights = (
        random.integers(2, size=(60, 3)).astype(float),
        random.random((4, 60)) * (random.random((4, 60)) > 0.2),
    )
    labels[:9, 0] = np.nan

    def mean_area(columns, each):
        known = ~np.isnan(columns.T)
        return np.mean(
            [sk.roc_auc_score(columns[k, at], said[k, at], sample_weight=each[k]) for at, k in enumerate(known)]
        )

    references, oracle = {
        "accuracy": (true, lambda each: sk.accuracy_score(true, said.argmax(1), sample_weight=each)),
        "balanced_accuracy": (true, lambda each: sk.balanced_accuracy_score(true, said.argmax(1), sample_weight=each)),
        "macro_f1": (true, lambda each: sk.f1_score(true, said.argmax(1), average="macro", sample_weight=each)),
        "auroc": (true, lambda each: mean_area(np.eye(3)[true], each)),
        "auc": (labels, lambda each: mean_area(labels, each)),
        "mae": (said[::-1], lambda each: sk.mean_absolute_error(said[::-1], said, sample_weight=each)),
    }[name]
    np.testing.assert_allclose(METRICS[name].weighted(said, references, weights), list(map(oracle, weights)))


def test_a_tables_figures_agree_with_scikit_learn_at_a_threshold(clinic, tmp_path, cli):
    at = clinic.chances[5]  # a sample at the threshold is found
    arguments = ["evaluate", clinic.table, clinic.data, "--threshold", at, "--by", "sex,age"]
    scores = json.loads(cli(*arguments, "--json", "--out", tmp_path).out, parse_constant=pytest.fail)
    true, found = clinic.ill, clinic.chances >= at
    expected = {
        "accuracy": sk.accuracy_score(true, found),
        "macro_f1": sk.f1_score(true, found, average="macro"),
        "auroc": sk.roc_auc_score(true, clinic.chances),
        "sensitivity": sk.recall_score(true, found),
        "specificity": sk.recall_score(~true, ~found),
        "ppv": sk.precision_score(true, found),
        "npv": sk.precision_score(~true, ~found),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["domains"]["b"]["sensitivity"] == pytest.approx(sk.recall_score(true[60:], found[60:]))
    votes = 1 / np.bincount(clinic.places // 2, true)[clinic.places // 2].clip(1)
    by_patient = scores["by_patient"]["scores"]["sensitivity"]["value"]
    assert by_patient == pytest.approx(sk.recall_score(true, found, sample_weight=votes))

    samples, groups = read_rows(tmp_path / "samples.csv"), read_rows(tmp_path / "groups.csv")
    assert [(row["label"] == "ill", row["patient"]) for row in samples] == [
        (f, str(n // 2)) for n, f in enumerate(found)
    ]
    assert list(groups[0])[:7] == ["by", "group", "metric", "value", "low", "high", "n"]
    rows = {row["group"]: row for row in groups if row["metric"] == "accuracy"}
    assert list(rows) == ["F", "M", "under 35", "35 to under 50", "50 to under 65", "65 and over"]
    assert float(rows["M"]["value"]) == pytest.approx((true == found)[clinic.male].mean()) and rows["M"]["n"] == "60"
    page = (tmp_path / "report.html").read_text("utf-8")
    assert scores["digests"]["data"] in page and "Does any group stand out?" in page and "not tested" in page


@pytest.mark.parametrize("most", [4, 30])
def test_intervals_by_patient_hold_the_truth(most):
    """Each patient has a rate of their own, and those rates average 0.85."""
    random, held, widths = np.random.default_rng(0), [], []
    task = SimpleNamespace(
        scored=lambda arrays, _: arrays, estimate=lambda arrays, name: METRICS[name].estimate(*arrays)
    )
    for _ in range(300):
        patients = np.repeat(np.arange(15), random.integers(most, size=15) + 1)
        found = random.random(len(patients)) < random.beta(0.85, 0.15, 15)[patients]
        score = _with_equal_votes(task, (found, np.ones_like(found), patients), "sensitivity")
        assert found.all() or score.high < 1
        held.append(score.low <= 0.85 <= score.high)
        widths.append(score.high - score.low)
    assert np.mean(held) >= 0.95 and np.mean(widths) < 0.4  # Wilson's interval of 13 in 15 is 0.34 wide


def test_a_true_gap_is_named(clinic, cli):
    shown = " ".join(cli("evaluate", clinic.table, clinic.data, "--by", "sex", "--by", "site").out.split())
    assert "its accuracy is worse where Sex is M" in shown and "where site is" not in shown
    assert "did you mean 'age'" in cli("evaluate", clinic.table, clinic.data, "--by", "ages").err
    assert "does not apply here" in cli("evaluate", clinic.table, clinic.data, "--set", "train.sensitivity=0.9").err


def test_intervals_are_wilsons_where_each_sample_is_a_patient():
    found, true = np.arange(50) % 5 > 0, np.arange(50) < 30
    ours, theirs = METRICS["sensitivity"].estimate(found, true, np.arange(50)), stats.binomtest(24, 30)
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs.proportion_ci(method="wilson"))) and ours.n == 30
    states = [promise(ours, aim) for aim in (0.6, 0.8, 0.85, 0.95)]  # it runs from 63% to 90%
    assert states == ["held", "reached", "missed", "broken"]


@pytest.mark.parametrize("metric", ["accuracy", "mae"])
def test_equal_groups_are_seldom_told_apart(metric):
    """Patients differ and have one to five samples, errors are skewed, and one group is small."""
    random, called = np.random.default_rng(2), []
    for _ in range(100):
        patients = np.arange(40).repeat(random.integers(1, 6, 40))
        errors = (random.lognormal(size=40)[patients] * random.lognormal(0, 0.3, len(patients)))[:, None]
        arrays = (errors, 0 * errors) if metric == "mae" else (np.hstack([errors * 0 + 2, errors]), 0 * patients)
        kinds = {"sex": random.integers(2, size=40), "device": random.permutation(np.repeat([0, 1, 2], [4, 12, 24]))}
        columns = {name: {str(k): of[patients] == k for k in set(of)} for name, of in kinds.items()}
        called.append(any(each.gap for each in compare_groups({metric: (*arrays, patients)}, columns)))
    assert np.mean(called) < 0.05


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "2.0", "2", "", "NA", "f", "F", "F"], {"1": 1, "2": 2, "F": 3, "unknown": 2}),
        (
            [*(f"{n:03}Y" for n in range(40, 51)), "90+", "?"],
            {"under 43": 3, "43 to under 46": 3, "46 to under 48": 2, "48 and over": 4, "unknown": 1},
        ),
        (["0"] * 60 + [f"{n},5" for n in range(11)], {"under 0.5": 60, "0.5 and over": 11}),
        (["F", "f", "Female", "M", "MALE", "male", "male", "O"], {"Female": 3, "male": 4, "O": 1}),
        (
            [*(f"2020-{n:02}-15" for n in range(1, 11)), "20201115", "2020-12-15 08:30:00", "2020-13-01", ""],
            {f"2020-{n:02}-15 to 2020-{n + 2:02}-15": 3 for n in (1, 4, 7, 10)} | {"2020-13-01": 1, "unknown": 1},
        ),
    ],
)
def test_cells_become_groups(cells, expected):
    samples = [Sample(str(n), ()) for n in range(len(cells))]
    dataset = Dataset("manifest", samples, cells={str(n): {"x": cell} for n, cell in enumerate(cells)})
    assert {name: rows.sum() for name, rows in groups_by("x", dataset, samples).items()} == expected


def test_a_difference_agrees_with_scipys_paired_bootstrap():
    random = np.random.default_rng(3)
    true = random.normal(size=(200, 1))
    first = true + random.normal(size=(200, 1))
    second = first + random.normal(0.3, 0.3, (200, 1))
    ours = paired("mae", (first, true, np.arange(200)), (second, true, np.arange(200)))
    gains = (abs(first - true) - abs(second - true)).ravel()
    theirs = stats.bootstrap([gains], np.mean, method="percentile", random_state=0).confidence_interval
    assert (ours.value, ours.low, ours.high) == pytest.approx((gains.mean(), *theirs), abs=0.005)
    right, patients = np.ones(100, bool), np.arange(100)
    shown = [paired("sensitivity", (patients >= n, right, patients), (right, right, patients)).shown for n in (5, 6)]
    assert shown == ["", "worse"]  # as for McNemar's exact test


def test_a_verdict_tells_what_an_equal_accuracy_hides(clinic, tmp_path, cli):
    def against(missed, false_alarms):
        tables = []
        for name, wrong in ("ours", missed), ("theirs", false_alarms):
            said = np.where(clinic.ill ^ np.isin(clinic.places, wrong), "ill", "none")
            tables.append(write(tmp_path / f"{name}.csv", [("path", "label"), *zip(clinic.names, said, strict=True)]))
        return " ".join(cli("evaluate", tables[0], clinic.data, "--against", tables[1]).out.split())

    ill, well = (np.flatnonzero(each & (clinic.places % 2 == 0)) for each in (clinic.ill, ~clinic.ill))
    shown, found = against(ill[:12], well[:12]), 1 - 12 / clinic.ill.sum()
    assert "Its accuracy is not shown to differ" in shown and "too few cases" not in shown
    assert f"Its sensitivity is worse ({found:.0%} against 100%), and its specificity is better" in shown
    shown = against(ill[:5], [])
    assert "too few patients to trust that interval" in shown and "the two differ on under 6 patients" in shown


def test_empty_masks_do_not_hide_poor_outlines(tmp_path):
    random = np.random.default_rng(0)
    for n in range(8):
        true, drawn = np.zeros((2, 16, 16), np.uint8)
        true[:4], drawn[2:6] = 255 * (n < 4), 255 * (n < 5)
        save(tmp_path / f"data/images/{n}.png", random.integers(256, size=(16, 16, 3), dtype=np.uint8))
        save(tmp_path / f"data/masks/{n}.png", true)
        save(tmp_path / f"drawn/{n}.png", drawn)
    scores = farfield.evaluate(tmp_path / "drawn", tmp_path / "data")
    assert scores["dice"] == (4 * 0.5 + 3) / 8
    assert all(each in scores["verdict"][1] for each in ("in 4 of the 8", "nothing in 3 of", "its Dice is 0.50"))


@pytest.mark.parametrize(
    "form",
    [
        lambda name, chance: {"Path": "D:\\export\\" + name.replace("/", "\\"), "score": str(chance).replace(".", ",")},
        lambda name, chance: {"path": name[2:-4], "label": int(chance >= 0.5), "probability": chance},
        lambda name, chance: {
            "path": name,
            "label": "ILL" if chance >= 0.5 else "None",
            "confidence": max(chance, 1 - chance),
        },
        lambda name, chance: {
            "path": name,
            "label": "none",
            "prediction": "ill" if chance >= 0.5 else "none",
            "none": 1 - chance,
        },
    ],
)
def test_a_table_may_be_written_in_many_ways(form, clinic, tmp_path):
    rows = list(map(form, clinic.names, clinic.chances))[::-1]
    table = write(tmp_path / "other.csv", [rows[0], *(row.values() for row in rows)], delimiter=";")
    scores = farfield.evaluate(table, clinic.data, against=clinic.table)
    assert scores["differences"]["auroc"]["value"] == pytest.approx(0, abs=1e-3)
    assert scores["difference"]["low"] == scores["difference"]["high"] == 0 and scores["disagreements"] == []


def test_bare_labels_are_compared_on_the_samples_that_both_have(clinic, tmp_path, cli):
    said = clinic.ill ^ (clinic.places % 10 == 0)
    rows = [("path", "label"), *zip(clinic.names, np.where(said, "ill", "none"), strict=True)]
    reader = write(tmp_path / "reader.csv", rows[:61])
    scores = farfield.evaluate(clinic.table, clinic.data, against=reader, out=tmp_path / "out")
    found, true = clinic.chances[:60] >= 0.5, clinic.ill[:60]
    assert scores["difference"]["value"] == pytest.approx((found == true).mean() - 0.9) and scores["n"] == COUNT
    assert "no answers for b" in scores["cautions"][0] and "auroc" not in scores["differences"]
    farthest = clinic.names[abs(clinic.chances - said)[:60].argmax()]
    assert scores["disagreements"][0]["path"] == read_rows(tmp_path / "out/disagreements.csv")[0]["path"] == farthest

    alone = farfield.evaluate(reader, clinic.data, out=tmp_path / "out")
    assert alone["auroc"] is None and alone["accuracy"] == 0.9 and read_rows(tmp_path / "out/disagreements.csv") == []
    for table, flags, words in [
        (rows[:61], ["--threshold", 0.3], "needs the probabilities"),
        (rows[:50], [], "no answer for 11 of the samples"),
        (rows + rows[1:2], [], "several answers for a/0.png"),
        ([rows[0], *((name, "sick") for name in clinic.names)], [], "use the data's names"),
        ([("path", "ill"), *((name, 30) for name in clinic.names)], [], "row 2: 'ill' is 30"),
        ([rows[0], ("x.png", "ill")], [], "none of the samples"),
    ]:
        done = cli("evaluate", write(tmp_path / "bad.csv", table), clinic.data, *flags)
        assert done.status == 2 and words in " ".join(done.err.split())


def test_numbers_and_several_labels_come_from_tables_too(clinic, tmp_path):
    guesses = clinic.ages + 10 * clinic.chances - 5
    table = write(tmp_path / "ages.csv", [("path", "value"), *zip(clinic.names, guesses, strict=True)])
    scores = farfield.evaluate(table, clinic.manifest("ages.csv", "value", clinic.ages), by=["sex"])
    assert scores["mae"] == pytest.approx(sk.mean_absolute_error(clinic.ages, guesses))
    means = guesses.reshape(-1, 2).mean(1)
    assert scores["by_patient"]["scores"]["mae"]["value"] == pytest.approx(abs(means - clinic.ages[::2]).mean())

    lists = [
        ";".join(["ill"] * int(ill) + ["male"] * int(male)) or "none"
        for ill, male in zip(clinic.ill, clinic.male, strict=True)
    ]
    rows = zip(clinic.names, ["male"] * COUNT, clinic.chances, strict=True)
    table = write(tmp_path / "labels.csv", [("path", "label", "ill"), *rows])
    scores = farfield.evaluate(table, clinic.manifest("labels.csv", "label", lists), by="age", out=tmp_path / "out")
    assert scores["auc"] == pytest.approx((sk.roc_auc_score(clinic.ill, clinic.chances) + 0.5) / 2)
    assert (scores["sensitivity/ill"], scores["operating_point"]["male"]["ppv"]["value"]) == (0, 0.5)


def test_a_name_is_never_given_to_the_wrong_sample(tmp_path):
    samples = [Sample(name, (tmp_path / "c" / name,)) for name in ("cat/0.png", "dog/0.png")]
    names = [str(tmp_path / site / name) for site in "ac" for name in ("dog/0.png", "cat/0.png")]
    assert match(tmp_path, names, samples) == {0: 3, 1: 2}
    assert match(tmp_path, ["dog/masks/0_pred.png", "cat/1.png"], samples) == {1: 0}
    with pytest.raises(farfield.InputError, match="fits each of"):
        match(tmp_path, ["0.png"], samples)


def test_a_folder_of_masks_is_scored_and_compared(masked_pictures, tmp_path):
    dices = []
    for file in sorted(masked_pictures.glob("*/masks/*")):
        true = np.asarray(Image.open(file)) > 0
        moved = np.roll(true, 1 + int(file.stem), 0)
        save(tmp_path / "moved" / file.parts[-3] / f"{file.stem}_pred.png", moved.astype(np.uint8))
        save(tmp_path / "true" / file.relative_to(masked_pictures), 255 * true.astype(np.uint8))
        dices.append(sk.f1_score(true.ravel(), moved.ravel()))
    scores = farfield.evaluate(
        tmp_path / "moved", masked_pictures, against=tmp_path / "true", by="site", out=tmp_path / "out"
    )
    assert scores["dice"] == pytest.approx(np.mean(dices)) == scores["difference"]["value"] + 1
    assert scores["difference"]["shown"] == "worse" and scores["disagreements"][0]["path"].endswith("3.png")
    assert "tool" in scores["verdict"][0] and "model" not in scores["verdict"][0]


def test_a_segmenters_own_masks_score_as_it_does(scan_segmenter, scans, tmp_path):
    farfield.predict(scan_segmenter, scans, out=tmp_path / "masks")
    scores = farfield.evaluate(tmp_path / "masks", scans, target="Utrecht", against=scan_segmenter)
    assert scores["dice"] > 0 and scores["difference"]["value"] == 0


def test_one_threshold_decides_everywhere(pictures, tmp_path):
    options = with_settings(TINY, {"train.sensitivity": 0.9, "train.positive": "cat", "data.val_share": 0.5})
    model = farfield.load(farfield.train(pictures, out=tmp_path / "run", target="c", **options))
    at, answers = model.task.threshold, model.predict(pictures / "c")
    true, chances = np.array([("cat" in each.path[-10:], each.probabilities["cat"]) for each in answers]).T
    assert [each.label == "cat" for each in answers] == list(chances >= at)
    counted = [[int(row[name]) for name in ("dog", "cat")] for row in read_rows(tmp_path / "run/confusion.csv")[::-1]]
    assert counted == sk.confusion_matrix(true, chances >= at).tolist()

    farfield.predict(model, pictures / "c", out=tmp_path / "own.csv")
    scores = farfield.evaluate(model, pictures, target="c", against=tmp_path / "own.csv")
    assert scores["accuracy"] == scores["difference"]["theirs"] == sk.accuracy_score(true, chances >= at)
    assert any(each.startswith("Here, the wanted sensitivity of 90% for cat") for each in scores["verdict"])

    middle = float(np.sort(chances)[2:4].mean())
    moved = farfield.evaluate(model, pictures, target="c", threshold=middle, against=model)
    assert moved["sensitivity"] == sk.recall_score(true, chances >= middle)
    assert moved["difference"]["theirs"] == scores["accuracy"] and not moved["operating_point"]["cat"]["promised"]
    assert sum(each.label == "cat" for each in model.at_threshold(middle).predict(pictures / "c")) == 13
    assert model.at_threshold(middle).task.output.metadata() == {"positive": "cat", "threshold": str(middle)}


def test_an_adapted_models_verdict_is_at_its_threshold(classifier, tmp_path):
    model = farfield.load(classifier).at_threshold(1e-30, positive="cat")  # so every picture is a cat
    done = farfield.adapt(model, write_pictures(tmp_path / "site", "z", count=11), out=tmp_path / "out", method="head")
    assert farfield.load(done["model"]).card.verdict.score.value == 0.5


def test_a_threshold_needs_a_class_to_find(classifier, scan_segmenter, pictures):
    for model, at, words in [(classifier, 0.3, "train.positive"), (scan_segmenter, 0.3, "for two classes")]:
        with pytest.raises(farfield.InputError, match=words):
            farfield.load(model).at_threshold(at)
    with pytest.raises(farfield.InputError, match="no probability"):
        farfield.evaluate(classifier, pictures, threshold=30, settings={"train.positive": "dog"})
