"""No picture or patient is on both sides of a score."""

import re
import shutil

import pytest
from made_up import TINY, pixels, read_json, read_rows, save

import farfield
from farfield.data.dataset import Sample
from farfield.data.splits import mark_of, patient_marks
from farfield.pipeline.card import ModelCard
from farfield.pipeline.learned import known_patients


def manifest(folder, rows, name="list.csv"):
    """Rows of site, number and patient. A picture depends on its number alone."""
    lines = ["path,domain,label,patient"]
    for site, number, patient in rows:
        save(folder / site / f"{number}.png", pixels("x", number % 2, number))
        lines.append(f"{site}/{number}.png,{site},{['cat', 'dog'][number % 2]},{patient}")
    (folder / name).write_text("\n".join(lines))
    return folder / name


@pytest.fixture
def overlapping(tmp_path):
    """Site c has a copy of a source's picture, another picture of that copy's patient, and a source's patient."""
    rows = [("ab"[number // 8], number, f"patient-{number}") for number in range(16)]
    rows += [("c", 0, "copied"), ("c", 20, "copied"), ("c", 21, "patient-3")]
    return manifest(tmp_path, rows + [("c", number, f"patient-{number}") for number in range(22, 26)])


def numbers(table):
    return sorted(int(row["path"][-6:-4]) for row in read_rows(table))


def test_a_held_out_site_is_scored_without_what_the_sources_have(overlapping, tmp_path, capsys):
    model = farfield.train(overlapping, out=tmp_path / "run", target="c", **TINY)
    assert numbers(tmp_path / "run/predictions-test.csv") == [22, 23, 24, 25]
    assert read_json(tmp_path / "run/result.json")["overlap"] == 3
    assert "3 samples of c are not scored" in capsys.readouterr().err
    scores = farfield.evaluate(model, overlapping, target="c", out=tmp_path / "scores")
    assert (scores["n"], scores["left_out"]) == (4, 3) and numbers(tmp_path / "scores/samples.csv") == [22, 23, 24, 25]


def test_a_given_validation_split_loses_the_patients_that_train(tmp_path):
    table = manifest(tmp_path, [("a", 10 + number, f"p{number % 7}") for number in range(9)])
    splits = ["split", *["train"] * 5, *["val"] * 4]
    table.write_text("\n".join(map(",".join, zip(table.read_text().splitlines(), splits, strict=True))))
    farfield.train(table, out=tmp_path / "run", **TINY)
    assert numbers(tmp_path / "run/predictions-val.csv") == [15, 16]


def test_a_copy_of_a_training_site_cannot_score_the_model(pictures, classifier, tmp_path):
    shutil.copytree(pictures / "a", tmp_path / "data/a")
    shutil.copytree(pictures / "a", tmp_path / "data/again")
    with pytest.raises(farfield.InputError, match="learned from all 16 samples"):
        farfield.evaluate(classifier, tmp_path / "data", target="again")
    with pytest.raises(farfield.InputError, match="Every picture or patient of again"):
        farfield.train(tmp_path / "data", out=tmp_path / "run", target="again", **TINY)
    assert "no estimate for a new site" in farfield.evaluate(classifier, tmp_path / "data", target="a")["verdict"][1]


def test_an_adapted_model_is_not_scored_on_its_patients_other_pictures(classifier, tmp_path):
    taught = manifest(tmp_path, [("new", number, f"p{number}") for number in range(6)], "taught.csv")
    others = manifest(tmp_path, [("new", number, f"p{number - 10}") for number in range(10, 20)], "others.csv")
    adapted = farfield.adapt(classifier, taught, out=tmp_path / "adapted", method="head", device="cpu")["model"]
    assert farfield.evaluate(adapted, others, out=tmp_path / "scores")["left_out"] == 6
    assert numbers(tmp_path / "scores/samples.csv") == [16, 17, 18, 19]


@pytest.fixture(scope="module")
def of_patients(tmp_path_factory):
    """A model that learned from the patients mrn-0 to mrn-7 at site a."""
    folder = tmp_path_factory.mktemp("patients")
    return farfield.train(manifest(folder, [("a", n, f"mrn-{n}") for n in range(8)]), out=folder / "run", **TINY)


@pytest.mark.parametrize("site", ["a", "new"])
def test_a_training_patient_is_noticed_in_a_separate_manifest(site, of_patients, tmp_path):
    later = manifest(tmp_path, [(site, 10 + number, f"MRN-{6 + number}") for number in range(6)])
    scores = farfield.evaluate(of_patients, later, out=tmp_path / "scores")
    assert scores["left_out"] == 2 and numbers(tmp_path / "scores/samples.csv") == [12, 13, 14, 15]
    assert "data.global_ids=false" in scores["cautions"][-1]
    assert farfield.evaluate(of_patients, later, settings={"data.global_ids": False})["left_out"] == 0
    assert "mrn" not in (of_patients / "model.json").read_text().lower()


def test_other_patients_of_a_training_site_are_not_said_to_have_taught_the_model(of_patients, tmp_path):
    scores = farfield.evaluate(of_patients, manifest(tmp_path, [("a", n, f"mrn-{n}") for n in range(10, 14)]))
    assert scores["cautions"] == ["It was trained on other samples of a, so this is no estimate for a new site."]


def test_a_model_that_started_from_another_knows_its_patients(of_patients, tmp_path):
    more = manifest(tmp_path, [("b", n, f"mrn-{n}") for n in range(10, 18)])
    tuned = farfield.train(more, out=tmp_path / "run", weights=str(of_patients / "model.safetensors"), **TINY)
    later = manifest(tmp_path, [("c", 20 + n, f"mrn-{7 + n}") for n in range(3)], "later.csv")
    assert farfield.evaluate(tuned, later)["left_out"] == 1


def test_new_pictures_of_training_patients_alone_cannot_score_the_model(of_patients, tmp_path):
    with pytest.raises(farfield.InputError, match="learned from all 4 samples or from their patients"):
        farfield.evaluate(of_patients, manifest(tmp_path, [("a", 10 + n, f"mrn-{n}") for n in range(4)]))


@pytest.mark.parametrize(
    ("taught", "site", "group", "global_ids", "known"),
    [
        ("a/p1", "A", "p1", None, True),  # a folder in training, and a column now
        ("p1", "b", "b/p1", None, True),
        ("a/p1", "b", "b/p1", None, False),  # each site has its own folders
        ("a/p1", "b", "b/p1", True, True),
        ("a/p1", "all", "p1", None, True),
        ("a/p1", "A", "A/p1", False, True),
        ("all/p1", "all", "all/p1", False, False),
    ],
)
def test_a_patient_is_known_in_another_layout(taught, site, group, global_ids, known):
    card = ModelCard.model_construct(learned=mark_of(taught), source_domains=["all" if "all" in taught else "A"])
    sample = Sample("x.png", (), site, group=group)
    assert known_patients(card, [sample], global_ids) == set(patient_marks(sample) if known else ())


def test_no_sentence_names_a_site_where_the_data_names_none(pictures, tmp_path):
    model = farfield.train(pictures / "a", out=tmp_path / "run", **TINY)
    own = farfield.evaluate(model, pictures / "a")
    assert own["cautions"] == ["These very samples taught it, so their score flatters it."]
    assert farfield.evaluate(model, pictures / "b", out=tmp_path / "scores")["cautions"][0].startswith("If these")
    assert not re.search(r"(on|at) all\b|>all<", (tmp_path / "scores/report.html").read_text("utf-8"))
