"""From defaults, a preset and a request to the full settings of a run."""

import json
import tomllib
from collections.abc import Iterable
from importlib.resources import files
from typing import Any, Protocol, Self

from farfield.core.assignments import assignment, by_section, flatten, setting_names, validated
from farfield.core.errors import InputError, unknown
from farfield.core.settings import SECTIONS, Settings, TaskName
from farfield.methods import registry
from farfield.methods.base import Method
from farfield.models.weights import resolve_weights
from farfield.storage.records import Stored
from farfield.study.request import Request, overlay

# timm's "a1" weights hardly move at the papers' SGD rates.
FOR_A1_WEIGHTS = {"optimizer.name": "adamw", "optimizer.lr": 5e-4, "optimizer.head_lr_factor": 1}

# A stored `auto` value holds only while the settings that it was derived from stay.
DERIVED_FROM = {"model.size": "train.precision", "model.frozen": "train.precision", "model.backbone": "model.weights"}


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

    def laid_over(self, today: dict[str, Any], given: dict[str, Any], plan: dict[str, Any]) -> dict[str, Any]:
        """Today's defaults, with these values in place of all that were neither given then nor planned now."""
        # A setting that is newer than this work keeps its field's default, which computes what was computed then.
        ran = by_section(self.values)
        today = {key: value for key, value in today.items() if key in self.values or key.partition(".")[0] not in ran}
        kept = {key: value for key, value in self.values.items() if key not in self.given | plan}
        wanted = today | kept | given
        outdated = [key for origin, key in DERIVED_FROM.items() if wanted.get(origin) != self.values.get(origin)]
        return today | {key: value for key, value in kept.items() if key not in outdated and not key.startswith("run.")}

    def joined(self, other: Self) -> Self:
        return other.model_copy(update={"given": self.given | other.given, "values": self.values | other.values})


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
    plan: dict[str, Any] | None = None,
) -> Resolved:
    """Where `stored` was resolved from the same preset, its values stand in for today's defaults.

    A new `plan` lies over both the preset and the stored values.
    """
    kinds = SECTIONS | {method.name: method.Settings for method in methods}
    for key in request.given:
        section = key.partition(".")[0]
        if section not in kinds and section in registry.known_names():
            kinds[section] = registry.find(section).Settings
        if section not in kinds or "." not in key:
            raise unknown("setting", key, setting_names(kinds))

    if stored and request.preset not in (stored.asked_preset, stored.preset):
        stored = None
    usual = "quick" if hardware.kind == "cpu" else "standard"
    preset = stored.preset if stored else request.preset or usual
    fresh = plan or {}
    plan = fresh or (stored.plan if stored else {})
    base = overlay(_preset_values(preset, task) | plan, request.recipe | request.task_defaults)
    values = overlay(stored.laid_over(base, request.given, fresh) if stored else base, request.given)

    values["model.weights"] = resolve_weights(str(values["model.backbone"]), str(values.get("model.weights") or "auto"))
    chose_optimizer = not request.given.keys().isdisjoint(FOR_A1_WEIGHTS)
    if ".a1_in1k" in values["model.weights"] and values.get("optimizer.name") == "sgd" and not chose_optimizer:
        values |= FOR_A1_WEIGHTS
    if values.get("train.steps"):
        values["train.epochs"] = None

    sections = by_section(values)
    checked = {
        name: validated(kind, name, sections.get(name, {})).model_dump(mode="json") for name, kind in kinds.items()
    }
    if checked["train"]["precision"] == "auto":
        # A frozen backbone's features are computed once, in the precision in which the model will predict.
        model = checked["model"]
        checked["train"]["precision"] = "float32" if model["frozen"] else hardware.best_precision(model["size"])
    given = json.loads(json.dumps(request.given, default=str))
    return Resolved(
        preset=preset,
        asked_preset=request.preset,
        recipe=request.recipe,
        given=given,
        values=flatten(checked),
        plan=plan,
        flips_any_masks=bool(stored and stored.flips_any_masks),
    )


def _preset_values(name: str, task: TaskName) -> dict[str, Any]:
    preset = packaged_table("presets", "preset", name)
    if task not in preset:
        fitting = ", ".join(each for each, other in packaged_tables("presets").items() if task in other)
        raise InputError(f"The preset '{name}' is not for {task}: choose from {fitting}.")
    return flatten(preset[task])
