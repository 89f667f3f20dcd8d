"""From a request, and what a folder has stored, to the settings of a run."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from farfield import InputError
from farfield.methods.registry import combine, find
from farfield.study.planner import Planner
from farfield.study.request import Request
from farfield.study.resolution import resolve

CARD = SimpleNamespace(kind="cuda", best_precision=lambda size: "bfloat16", gpu_memory=lambda: 0)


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


def test_each_value_is_that_of_the_last_layer_that_has_it_and_names_that_layer(tmp_path):
    keys = [f"augment.{name}" for name in ("hue", "flip", "grey", "jitter", "rotate", "scale", "shear")]

    def from_place(place):  # each layer covers one key fewer than the one before it
        return dict.fromkeys(keys[place:], place / 100)

    (tmp_path / "a.toml").write_text("".join(f"{key} = {value}\n" for key, value in from_place(4).items()))
    request = Request.of({"preset": "demo", "config": tmp_path / "a.toml", "settings": from_place(5), "batch_size": 6})
    layers = {"plan": from_place(1), "task_defaults": from_place(3), "row": from_place(6)}
    found = resolve(replace(request, recipe=from_place(2)), "classification", [], CARD, **layers)
    assert [found.values[key] for key in keys] == [0, 0.01, 0.02, 0.03, 0.04, 0.05, 0.06]
    origins = ["the preset demo", "the plan", "the recipe", "the task", "--config", "--set", "the run's row"]
    assert [found.origins[key] for key in keys] == origins
    assert (found.origins["train.batch_size"], found.origins["augment.gamma"]) == ("--batch-size", "the default")
    assert found.origins.keys() == found.values.keys()
    assert resolve(replace(request, recipe=from_place(2)), "classification", [], CARD, found, **layers) == found


def test_a_length_or_a_backbone_takes_away_what_contradicts_it():
    values = resolved("fnn-paper", given={"train.steps": 7}).values
    assert (values["train.steps"], values["train.epochs"], values["model.weights"]) == (7, None, "none")
    values = resolved("demo", given={"train.epochs": 7}).values
    assert (values["train.steps"], values["train.epochs"]) == (None, 7)
    assert resolved("demo", given={"train.steps": "none"}).values["train.epochs"] == 30
    with pytest.raises(InputError, match="Neither"):
        resolved("standard", given={"train.epochs": "none"})


def test_stored_work_keeps_the_weights_that_its_backbone_had_then():
    stored = resolved("quick", given={"model.backbone": "resnet34"})
    stored.values["model.weights"] = "timm/resnet34.older"
    assert resolved("quick", stored=stored, given=stored.given).values["model.weights"] == "timm/resnet34.older"


@pytest.mark.parametrize("later_call", [False, True])
def test_the_optimizer_for_a1_weights_follows_each_rows_own_weights(later_call):
    request = Request(preset="tafcal-paper", given={"model.backbone": "resnet34.a1_in1k"})
    stored = resolve(request, "classification", [], CARD) if later_call else None

    def optimizer(row):
        values = resolve(request, "classification", [], CARD, stored, row=row).values
        return values["optimizer.name"], values["optimizer.lr"]

    assert (optimizer({}), optimizer({"optimizer.lr": 0.1})) == (("adamw", 5e-4), ("adamw", 0.1))
    assert optimizer({"model.backbone": "resnet18"}) == ("sgd", 1e-3)


def test_the_settings_of_a_run_can_be_had_without_a_trial(masked_pictures):
    planner = Planner(masked_pictures, Request(given={"model.size": 48}), CARD)
    planner = planner.with_recipe("planned", {"model.size": 32, "model.weights": "none", "optimizer.lr": 0.5})
    settings = planner.settings_for("erm", planner.read([combine("erm")])[0].entries)
    assert (settings.model.size, settings.model.weights, settings.optimizer.lr) == (48, "none", 0.5)
    assert (settings.train.batch_size, planner.settings_for("erm").train.batch_size) == (8, 32)  # planned, and not
