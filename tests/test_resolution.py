"""From a request, and what a folder has stored, to the settings of a run."""

from types import SimpleNamespace

from farfield.methods.registry import find
from farfield.study.request import Request
from farfield.study.resolution import resolve

CARD = SimpleNamespace(kind="cuda", best_precision=lambda size: "bfloat16")


def resolved(preset, *methods, stored=None, given=None):
    request = Request(preset=preset, given={"model.backbone": "tiny"} | (given or {}))
    return resolve(request, "classification", map(find, methods), CARD, stored)


def test_a_frozen_backbone_computes_in_the_precision_that_it_predicts_in():
    def precision(*arguments, **options):
        return resolved(*arguments, **options).values["train.precision"]

    assert (precision("quick"), precision("frozen")) == ("bfloat16", "float32")
    assert precision("quick", stored=resolved("quick"), given={"model.frozen": True}) == "float32"
    assert precision("frozen", given={"train.precision": "bfloat16"}) == "bfloat16"


def test_domainbeds_preset_has_the_published_values():
    published = {"irm.weight": 100, "irm.start": 0.1, "vrex.weight": 10, "vrex.start": 0.1, "sma.start": 100}
    assert published.items() <= resolved("domainbed", "irm", "vrex", "sma").values.items()


def test_stored_work_keeps_its_values_and_a_newer_setting_of_its_preset_stays_off():
    stored = resolved("tafcal-released", "tafcal", "irm")
    del stored.values["tafcal.p_skip"]
    stored.values["irm.weight"] = 100
    again = resolved("tafcal-released", "tafcal", "irm", "aaf", stored=stored).values
    assert (again["irm.weight"], again["tafcal.p_skip"], again["aaf.p_skip"]) == (100, 0, 0.5)
