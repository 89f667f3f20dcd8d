"""The order in which `auto` takes samples."""

from collections import Counter

from made_up import write_pictures

from farfield.automl.pool import Pool, places_in_line
from farfield.data.dataset import Sample
from farfield.study.planner import Planner
from farfield.study.request import Request
from farfield.training.device import choose_device


def test_any_start_of_the_line_is_even_over_sites_and_classes(tmp_path):
    write_pictures(tmp_path, "ab", count=6)
    write_pictures(tmp_path, "a", classes=["cat"], count=30)
    pool = Pool(Planner(tmp_path, Request.of({}), choose_device("cpu")), ("a", "b"), 0, seconds=60)
    first = Counter((each.sample.domain, each.sample.label) for each in pool.entries[: pool.count(8)])
    assert set(first.values()) == {4} and len(first) == 4 and pool.pictures_within(17) == 8
    assert [pool.entries[place].sample.domain for place in pool.site_folds(16)[0].score] == ["a"] * 8
    assert sorted(place for fold in pool.patient_folds(48) for place in fold.score) == list(range(48))


def test_every_patient_has_a_turn_before_any_has_two():
    patients = ["many"] * 20 + ["few"] * 2 + ["one"]
    samples = [Sample(str(n), (), "a", "u", group=patient) for n, patient in enumerate(patients)]
    places = places_in_line(samples, {"u"}, lambda each: int(each.name))
    assert [patients[places.index(place)] for place in range(6)] == ["many", "few", "one", "many", "few", "many"]
