"""From a request to the full settings of a run, with the origin of each."""

import json
import tomllib
from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Any, Protocol, Self

from farfield.core.assignments import assignment, by_section, flatten, setting_names, validated
from farfield.core.errors import InputError, unknown
from farfield.core.settings import SECTIONS, Section, Settings, TaskName
from farfield.methods import registry
from farfield.methods.base import Method
from farfield.models.weights import resolve_weights
from farfield.storage.records import Stored
from farfield.study.layers import Layer, Setting, layer, merge, origins_of, values_of
from farfield.study.request import Request

# timm's "a1" weights hardly move at the papers' SGD rates.
FOR_A1_WEIGHTS = {"optimizer.name": "adamw", "optimizer.lr": 5e-4, "optimizer.head_lr_factor": 1}

# A stored value holds only as long as the settings that it may have been derived from stay as they were.
DERIVED_FROM = {
    "model.weights": {"model.backbone"},
    "train.epochs": {"train.steps"},
    "train.precision": {"model.size", "model.frozen"},
} | {key: {"model.backbone", "model.weights"} for key in FOR_A1_WEIGHTS}
DEFAULT = "the default"


class Hardware(Protocol):
    """Where the runs will compute, which on a cluster is not where they are planned."""

    @property
    def kind(self) -> str: ...

    def best_precision(self, size: int, /) -> str: ...

    def gpu_memory(self) -> int: ...


class Resolved(Stored):
    """Settings as they are stored: every value, and what of that was asked for."""

    preset: str
    asked_preset: str | None
    recipe: dict[str, Any] = {}
    given: dict[str, Any]
    values: dict[str, Any]
    origins: dict[str, str] = {}  # where each value came from; releases before 0.4 did not note it
    plan: dict[str, Any] = {}  # those of the values that were drawn from a run's sources
    flips_any_masks: bool = False  # even where classes keep to their sides, so that a benchmark's rows stay paired

    def describe(self) -> str:
        """The network and the length of its training."""
        model, train = (by_section(self.values)[name] for name in ("model", "train"))
        network = f"{model['backbone']} (weights: {model['weights']}), {model['size']} pixels"
        length = f"{train['steps']} steps" if train["steps"] else f"{train['epochs']} epochs"
        return f"{network}, {length} of {train['batch_size']}"

    def describe_plan(self) -> str:
        return " ".join(assignment(key, value) for key, value in self.plan.items())

    def settings(self) -> Settings:
        sections = by_section(self.values)
        return Settings(**{name: sections.pop(name) for name in SECTIONS}, methods=sections)

    def as_layer(self, given: Mapping[str, Any], plan: Mapping[str, Any]) -> Layer:
        """Those of the stored values that still hold when a later call has this request and plan."""
        later = _as_stored({**plan, **given})
        changed = {key for key, value in later.items() if value not in (self.values.get(key), self.given.get(key))}
        lapsed = {key for key, causes in DERIVED_FROM.items() if causes & changed}
        lapsed |= changed | plan.keys() | (self.given.keys() - given.keys())
        return {
            key: Setting(value, self.origins.get(key, "an earlier release"))
            for key, value in self.values.items()
            if key not in lapsed and not key.startswith("run.")
        }

    def predates(self, key: str) -> bool:
        """Whether the setting was added to its section after this work was stored."""
        return key not in self.values and key.partition(".")[0] in by_section(self.values)

    def joined(self, other: Self) -> Self:
        both = {name: getattr(self, name) | getattr(other, name) for name in ("given", "values", "origins")}
        return other.model_copy(update=both)


def packaged_tables(folder: str) -> dict[str, dict[str, Any]]:
    tables = (each for each in (files("farfield") / folder).iterdir() if each.name.endswith(".toml"))
    return dict(sorted((each.name.removesuffix(".toml"), tomllib.loads(each.read_text("utf-8"))) for each in tables))


def packaged_table(folder: str, kind: str, name: str) -> dict[str, Any]:
    tables = packaged_tables(folder)
    if name not in tables:
        raise unknown(kind, name, tables)
    return tables[name]


def resolve(
    request: Request,
    task: TaskName,
    methods: Iterable[type[Method]],
    hardware: Hardware,
    stored: Resolved | None = None,
    *,
    task_defaults: Mapping[str, Any] | None = None,
    plan: Mapping[str, Any] | None = None,
    row: Mapping[str, Any] | None = None,
) -> Resolved:
    """Merge all that has a say in a run's settings, check the result, and fill in what was left to `auto`.

    Later wins: each setting's default, the preset, the `plan` that was drawn from the sources, the recipe, the
    `task_defaults`, the work that is `stored` in the folder, what the user gave, and the `row` of a benchmark.
    """
    if stored and request.preset not in (stored.asked_preset, stored.preset):
        stored = None
    preset = stored.preset if stored else request.preset or ("quick" if hardware.kind == "cpu" else "standard")
    asked, plan = merge(request.given_layer(), layer("the run's row", row or {})), dict(plan or {})
    kinds = _sections(methods, asked)

    usual = merge(
        layer(f"the preset {preset}", _preset_values(preset, task)),
        layer("the plan", plan),
        layer("the recipe", request.recipe),
        layer("the task", task_defaults or {}),
    )
    if stored:
        # A setting that is newer than the work keeps its default, which computes what was computed then.
        known = {key: setting for key, setting in usual.items() if key in plan or not stored.predates(key)}
        usual = merge(known, stored.as_layer(values_of(asked), plan))
    weights = _weights(merge(usual, asked))
    is_new = not stored or stored.values["model.weights"] != weights.value
    by_sgd = values_of(usual).get("optimizer.name") == "sgd" and request.given.keys().isdisjoint(FOR_A1_WEIGHTS)
    for_weights = layer("the weights", FOR_A1_WEIGHTS if is_new and by_sgd and ".a1_in1k" in weights.value else {})

    settings = _completed(merge(usual, for_weights, asked) | {"model.weights": weights}, kinds, hardware)
    return Resolved(
        preset=preset,
        asked_preset=request.preset,
        recipe=request.recipe,
        given=_as_stored(values_of(asked)),
        values=values_of(settings),
        origins=origins_of(settings),
        plan=plan or (stored.plan if stored else {}),
        flips_any_masks=bool(stored and stored.flips_any_masks),
    )


def _sections(methods: Iterable[type[Method]], asked: Iterable[str]) -> dict[str, type[Section]]:
    """The sections that the run has, and those of any other method for which a setting is given."""
    kinds = SECTIONS | {method.name: method.Settings for method in methods}
    for key in asked:
        section = key.partition(".")[0]
        if section not in kinds and section in registry.known_names():
            kinds[section] = registry.find(section).Settings
        if section not in kinds or "." not in key:
            raise unknown("setting", key, setting_names(kinds))
    return kinds


def _weights(merged: Layer) -> Setting:
    """The full name of the weights."""
    named = merged.get("model.weights", Setting("auto", "the backbone"))
    return named._replace(value=resolve_weights(str(merged["model.backbone"].value), str(named.value or "auto")))


def _completed(merged: Layer, kinds: Mapping[str, type[Section]], hardware: Hardware) -> Layer:
    """Every setting of these sections, checked, with one length and a precision."""
    sections, origins = by_section(values_of(merged)), origins_of(merged)
    checked = {name: validated(kind, name, sections[name]).model_dump(mode="json") for name, kind in kinds.items()}
    settings = {key: Setting(value, origins.get(key, DEFAULT)) for key, value in flatten(checked).items()}
    train, model = checked["train"], checked["model"]
    if train["steps"]:
        settings["train.epochs"] = Setting(None, settings["train.steps"].origin)
    elif not train["epochs"]:
        raise InputError("Neither train.epochs nor train.steps is set: give one of --epochs and --steps.")
    if train["precision"] == "auto":
        # A frozen backbone's features are computed once, in the precision in which the model will predict.
        best = "float32" if model["frozen"] else hardware.best_precision(model["size"])
        settings["train.precision"] = Setting(best, "the hardware")
    return settings


def _as_stored(values: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(values, default=str)))


def _preset_values(name: str, task: TaskName) -> dict[str, Any]:
    preset = packaged_table("presets", "preset", name)
    if task not in preset:
        fitting = ", ".join(each for each, other in packaged_tables("presets").items() if task in other)
        raise InputError(f"The preset '{name}' is not for {task}: choose from {fitting}.")
    return flatten(preset[task])
