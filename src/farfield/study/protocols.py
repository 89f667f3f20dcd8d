"""Another project's way to run a benchmark. Each is a preset, and a TOML file in `recipes/protocols/`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from farfield.core.assignments import flatten
from farfield.core.errors import InputError
from farfield.core.search import Choice, LogUniform, SearchRange
from farfield.core.settings import SECTIONS, Settings, TaskName
from farfield.data.dataset import Dataset
from farfield.storage.records import Stored
from farfield.study.layers import layer, merge, values_of
from farfield.study.planner import Fold
from farfield.study.recipes import PublicDataset, PublishedScores, changed_settings
from farfield.study.records import Protocol, Published
from farfield.study.request import Request
from farfield.study.resolution import Resolved, packaged_table, packaged_tables

BATCH = "train.batch_size"


@dataclass(frozen=True)
class BatchRange(LogUniform):
    """A batch with the same whole number of samples from each source."""

    sources: int = 1

    def draw(self, random: np.random.Generator, usual: Any) -> int:
        return int(super().draw(random, usual)) * self.sources


class SearchSpace(Stored):
    batch_per_source: tuple[float, float]
    log_uniform: dict[str, tuple[float, float]]
    choice: dict[str, list[Any]]


class ProtocolPreset(Protocol):
    source: str
    task: TaskName
    preset: str
    batch_per_source: int
    search: SearchSpace
    published: dict[str, list[PublishedScores]]  # by the data set's file in `recipes/data/`
    departures: list[str]

    @classmethod
    def named(cls, name: str) -> Self:
        return cls.model_validate(packaged_table("recipes/protocols", "protocol", name) | {"key": name})

    def values(self, folds: Sequence[Fold]) -> dict[str, Any]:
        sources = max(len(fold.sources) for fold in folds)
        return self._preset(self.preset) | {BATCH: self.batch_per_source * sources}

    def _overridden(self, asked: Request) -> dict[str, Any]:
        return {} if asked.preset in (None, self.preset) else self._preset(asked.preset)

    def request(self, asked: Request, task: TaskName, folds: Sequence[Fold]) -> Request:
        """The protocol lies under another preset, as under every other flag."""
        if task != self.task:
            raise InputError(f"{self.name}'s protocol is for {self.task}: leave out --protocol.")
        preset = asked.preset or self.preset
        wanted = merge(layer("the protocol", self.values(folds)), layer("the preset", self._overridden(asked)))
        there = self._preset(preset)
        recipe = {key: value for key, value in values_of(wanted).items() if there.get(key) != value}
        return replace(asked, preset=preset, recipe=recipe)

    def for_sources(self, request: Request, sources: int) -> tuple[dict[str, Any], dict[str, SearchRange]]:
        """The settings of a run with so many sources, and its search ranges."""
        space, over = self.search, self._overridden(request) | request.given
        ranges: dict[str, SearchRange] = {BATCH: BatchRange(*space.batch_per_source, sources=sources)}
        ranges |= {key: LogUniform(*ends) for key, ends in space.log_uniform.items()}
        ranges |= {key: Choice(*values) for key, values in space.choice.items()}
        settings = {} if BATCH in over else {BATCH: self.batch_per_source * sources}
        return settings, {key: within for key, within in ranges.items() if key not in over}

    def beside(self, dataset: Dataset, request: Request, ours: Resolved, folds: Sequence[Fold]) -> Published:
        own = self.values(folds)
        theirs = Settings().dotted() | own | {"train.precision": "float32"}
        # Columns and rules of reading are no part of a protocol.
        theirs = {key: value for key, value in theirs.items() if not key.startswith("data.") or key in own}
        del theirs["train.epochs"]
        differences = changed_settings(ours.values, theirs, self.name)
        own_ranges = self.for_sources(request, 1)[1]
        if fixed := [key for key in self.for_sources(Request(), 1)[1] if key not in own_ranges]:
            differences.append(f"{self.name}'s search ranges are not used for {', '.join(fixed)}.")
        of_methods = [key for key in ours.given if key.partition(".")[0] not in SECTIONS]
        differences += [f"{key} is set to {ours.values[key]}." for key in of_methods]
        for name, figures in self.published.items():
            data = PublicDataset.model_validate(packaged_tables("recipes/data")[name])
            if data.is_in(dataset):
                return data.beside(dataset, self.source, list(data.domains), figures, differences + self.departures)
        differences.insert(0, "Farfield has no published figures for this data.")
        return Published(source=self.source, targets=[], rows=[], differences=differences + self.departures)

    def record(self) -> Protocol:
        return Protocol(key=self.key, name=self.name, seeds=self.seeds, trials=self.trials)

    def _preset(self, name: str | None) -> dict[str, Any]:
        return flatten(packaged_table("presets", "preset", str(name)).get(self.task, {}))
