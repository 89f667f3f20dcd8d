"""Which trials a study is made of: variants × held-out sets × seeds, each with its own settings."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from farfield.core.assignments import data_settings
from farfield.core.console import warn
from farfield.core.errors import InputError, abridge
from farfield.core.names import match_name, squeeze
from farfield.core.settings import Settings
from farfield.data.audit import fingerprints
from farfield.data.cache import CachedSample
from farfield.data.dataset import Dataset, sites_in_words
from farfield.data.entries import Data, read_data
from farfield.data.layouts import read_dataset
from farfield.data.layouts.rows import Source, path_of
from farfield.data.splits import source_samples
from farfield.methods.registry import Combination, combine
from farfield.models.frozen import builder_digest
from farfield.models.weights import weights_file
from farfield.storage.files import file_digest
from farfield.storage.outputs import Guard
from farfield.study.records import RUN_FILE, SHIFT, STUDY_FILE, Provenance, RunRecord, RunSpec, StudyRecord
from farfield.study.request import Names, Request, split_names
from farfield.study.resolution import Hardware, Resolved, resolve
from farfield.study.trial import Trial
from farfield.tasks import task_named

SWEEPABLE_DATA = ("data.val_share", "data.shifted_classes", "data.ignore")
WEIGHTS_FILE, OWN_NETWORK = "the weights", "the network"  # their names among a run's fingerprints


@dataclass(frozen=True)
class Variant:
    """A row of the table: a method under some conditions."""

    combination: Combination
    conditions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    swept: tuple[str, ...] = ()  # the conditions that sweeps vary
    reuses: dict[str, str] | None = None  # the conditions of the run whose weights it scores again, untrained

    def under(self, conditions: Mapping[str, str], settings: Mapping[str, Any]) -> "Variant":
        reuses = None if self.reuses is None else {**self.reuses, **conditions}
        conditions, settings = {**self.conditions, **conditions}, {**self.settings, **settings}
        return replace(self, conditions=conditions, settings=settings, reuses=reuses)


@dataclass(frozen=True)
class Fold:
    target: tuple[str, ...]
    sources: tuple[str, ...]

    def spec(self, variant: Variant, seed: int) -> RunSpec:
        swept = ",".join(variant.swept) or None
        name, conditions = variant.combination.name, variant.conditions
        return RunSpec(method=name, conditions=conditions, swept=swept, seed=seed, **vars(self))


def with_sweep(variants: Sequence[Variant], sweep: Mapping[str, Sequence[Any]]) -> list[Variant]:
    """Several sweeps are crossed, and `{"tfcal.eta+tfcal.tau": [0.1, 0.5]}` ties two settings.

    A method that has none of a sweep's settings is not repeated for it.
    """
    keys = [key for name in sweep for key in name.split("+")]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise InputError(f"{twice} is swept twice: give all its values in one --sweep.")
    for name, values in sweep.items():
        variants = _swept(variants, name, values)
    return list(variants)


def _swept(variants: Sequence[Variant], name: str, values: Sequence[Any]) -> list[Variant]:
    keys = name.split("+")
    if isinstance(values, str) or not values:
        raise InputError(f"The sweep of {name} has no values: write it as --sweep tafcal.tau=0.3,0.5.")
    if any(key.startswith(("data.", "run.")) and key not in SWEEPABLE_DATA for key in keys):
        raise InputError(f"{name} cannot be swept, as it holds for the whole benchmark: give it with --set.")
    swept = []
    for variant in variants:
        own = [key for key in keys if key.partition(".")[0] in variant.combination.sections]
        if not own:
            swept.append(variant)
            continue
        varied = replace(variant, swept=(*variant.swept, name))
        points = {str(value): dict.fromkeys(own, value) for value in values}
        swept += [varied.under({name: text}, point) for text, point in points.items()]
    if not any(name in variant.swept for variant in swept):
        raise InputError(f"No method here has the setting {name}: correct it, or add its method to --methods.")
    return swept


def with_category_shift(variants: Sequence[Variant], classes: int) -> list[Variant]:
    """Each variant with and without the shift, since degraded accuracy is their difference."""
    shifted = [each.under({SHIFT: str(classes)}, {"data.shifted_classes": classes}) for each in variants if classes]
    return [*variants, *shifted]


def find_domains(names: Names | None, dataset: Dataset) -> tuple[str, ...]:
    """In the data's own spelling and order."""
    whole = isinstance(names, str) and squeeze(names) in map(squeeze, dataset.domains)  # a name may hold a comma
    found = {match_name("domain", name, dataset.domains) for name in ([str(names)] if whole else split_names(names))}
    return tuple(domain for domain in dataset.domains if domain in found)


def make_fold(dataset: Dataset, target: tuple[str, ...], chosen_sources: tuple[str, ...]) -> Fold:
    if both := set(target) & set(chosen_sources):
        raise InputError(
            f"{abridge(sorted(both))} is both a source and a target: take it out of --sources or --target."
        )
    trainable = {sample.domain for sample in dataset.samples if sample.splits != ("test",)}
    sources = tuple(
        domain for domain in chosen_sources or dataset.domains if domain not in target and domain in trainable
    )
    if not sources:
        raise InputError(
            f"No domain is left to train on in {sites_in_words(dataset.domains)}: hold out fewer, or add one."
        )
    return Fold(target, sources)


def make_folds(dataset: Dataset, targets: Sequence[Names], chosen_sources: tuple[str, ...]) -> list[Fold]:
    if len(dataset.domains) < 2:
        raise InputError(
            "A benchmark holds out each domain in turn, and this data has only one domain: lay it out as "
            "<domain>/<class>/<picture>, give a manifest a domain column, or use `farfield train`."
        )
    held_out = [find_domains(target, dataset) for target in targets]
    held_out = held_out or [(domain,) for domain in dataset.domains if domain not in chosen_sources]
    if not held_out or () in held_out:
        raise InputError("No domain is held out: name one with --target, and leave it out of --sources.")
    return [make_fold(dataset, target, chosen_sources) for target in dict.fromkeys(held_out)]


class Planner:
    """Turns one request on one data set into trials. `stored` is what the folder's earlier work was resolved to."""

    def __init__(self, data: Source, request: Request, hardware: Hardware, stored: Resolved | None = None) -> None:
        self.path, self.request, self.hardware, self.stored = path_of(data).absolute(), request, hardware, stored
        self.data_settings = data_settings(request.given)
        self.dataset = read_dataset(self.path if isinstance(data, str | os.PathLike) else data, self.data_settings)
        self.task = task_named(self.dataset.task)
        self.task_defaults = self.task.default_settings(self.dataset)
        self.chosen_sources = find_domains(request.sources, self.dataset)

    def with_recipe(self, preset: str, recipe: Mapping[str, Any]) -> Self:
        """A planner on the same data, with this preset and these settings under what the user gave."""
        planner = copy.copy(self)
        planner.request = replace(self.request, preset=preset, recipe=dict(recipe))
        return planner

    def settings_for(self, method: str, sources: Sequence[CachedSample] = ()) -> Settings:
        """The settings that a run of this method would have. Segmentation plans some of them from the `sources`."""
        return self._resolve_run(Variant(combine(method)), self.stored, sources).settings()

    def resolve(self, combinations: Sequence[Combination]) -> Resolved:
        """The settings that the runs of these methods share, before any row or plan changes them."""
        methods = [method for combination in combinations for method in combination.methods]
        family, defaults = self.task.family, self.task_defaults
        return resolve(self.request, family, methods, self.hardware, self.stored, task_defaults=defaults)

    def guard(self, combinations: Sequence[Combination] = ()) -> Guard:
        """Over all that the trials will read."""
        named = [self.path, self.request.config, *(part for each in combinations for part in each.text.split("+"))]
        named += [self.request.given.get(key) for key in ("model.weights", "model.backbone")]
        files = (file for sample in self.dataset.samples for file in sample.files)
        return Guard([Path(str(each)) for each in (*named, *files) if each], self.request.overwrite)

    def read(self, combinations: Sequence[Combination]) -> tuple[Data, Provenance]:
        """The whole data set, and what all its trials share."""
        resolved = self.resolve(combinations)
        for key in self.request.given:
            if not any(key.partition(".")[0] in each.sections for each in combinations):
                warn(f"{key} has no effect, as its method is not run here.")
        settings = resolved.settings()
        data = read_data(self.path, self.dataset, settings.data, settings.model.size)
        return data, self.provenance(combinations, resolved, data)

    def provenance(self, combinations: Sequence[Combination], resolved: Resolved, data: Data) -> Provenance:
        files = {name: digest for combination in combinations for name, digest in combination.files.items()}
        if file := weights_file(resolved.values["model.weights"]):
            files[WEIGHTS_FILE] = file_digest(file)
        if self.request.builder:
            files[OWN_NETWORK] = builder_digest(self.request.builder)
        return Provenance(settings=resolved, data=fingerprints(data.entries), files=files)

    def trial(self, variant: Variant, spec: RunSpec, folder: Path, data: Data, shared: Provenance) -> Trial:
        own, begun = variant.combination.sections, stored_settings(folder)
        sources = [] if begun else source_samples(data.entries, spec.sources)  # a run keeps the plan that it began with
        resolved = self._resolve_run(variant, begun or self.stored, sources)
        files = {name: digest for name, digest in shared.files.items() if name in {*own, WEIGHTS_FILE, OWN_NETWORK}}
        provenance = Provenance(settings=resolved, data=shared.data, files=files)
        record = RunRecord(spec=spec, provenance=provenance, skipped=data.skipped)
        trial = Trial(record, variant.combination, data, folder, folder / "model", self.request.builder)
        trial.refuse_other_work()
        return trial

    def _resolve_run(self, variant: Variant, stored: Resolved | None, sources: Sequence[CachedSample]) -> Resolved:
        def own(values: Mapping[str, Any]) -> dict[str, Any]:
            return {key: each for key, each in values.items() if key.partition(".")[0] in variant.combination.sections}

        def with_plan(plan: Mapping[str, Any]) -> Resolved:
            request, methods = replace(self.request, given=own(self.request.given)), variant.combination.methods
            layers = {"task_defaults": self.task_defaults, "plan": plan, "row": own(variant.settings)}
            return resolve(request, self.task.family, methods, self.hardware, stored, **layers)

        # The plan follows from the other settings: whether one is wanted, and what it must leave as it is.
        unplanned = with_plan({})
        plan = self._plan(unplanned, sources) if sources else {}
        return with_plan(plan) if plan else unplanned

    def _plan(self, resolved: Resolved, sources: Sequence[CachedSample]) -> dict[str, Any]:
        asked = [*resolved.recipe, *resolved.given, *(["augment.flip"] if resolved.flips_any_masks else [])]
        fixed = {key: value for key, value in resolved.values.items() if key in asked}
        return self.task.planned_settings(sources, self.dataset, resolved.settings(), fixed, self.hardware.gpu_memory())


def stored_settings(folder: Path) -> Resolved | None:
    """Those of the run or the benchmark that a folder holds."""
    record = StudyRecord.find(folder / STUDY_FILE) or RunRecord.find(folder / RUN_FILE)
    return record.provenance.settings if record else None
