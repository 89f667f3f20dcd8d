"""Which of a site's samples `auto` draws first."""

from collections import Counter

import pytest
from made_up import write_pictures

from farfield.automl.pool import Pool
from farfield.study.planner import Planner
from farfield.study.request import Request
from farfield.training.device import choose_device


@pytest.mark.parametrize(("metric", "rare"), [("accuracy", 4), ("balanced_accuracy", 8)])
def test_a_draw_holds_the_classes_as_the_metric_weighs_them(metric, rare, tmp_path):
    write_pictures(tmp_path, "a", count=10)
    write_pictures(tmp_path, "a", classes=["cat"], count=30)
    planner = Planner(tmp_path, Request.of({"settings": {"train.metric": metric}}), choose_device("cpu"))
    drawn = Pool(planner, ("a",), 0, seconds=60, at_least=40).data(16).entries
    assert Counter(each.sample.label for each in drawn) == {"cat": 16 - rare, "dog": rare}
