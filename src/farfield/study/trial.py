"""One run as a unit of work: resolved settings, its seeds and data, and the folder that records it."""

import functools
from dataclasses import dataclass
from pathlib import Path

from farfield.core.errors import InputError
from farfield.core.settings import Settings
from farfield.data.cache import CachedSample
from farfield.data.entries import Data
from farfield.data.splits import (
    Sources,
    held_out,
    marks_of,
    shift_categories,
    source_samples,
    split_at_random,
    split_sources,
    unseen,
)
from farfield.methods.registry import Combination
from farfield.models.backbones import Builder
from farfield.pipeline.card import is_whole
from farfield.pipeline.run_files import VIEWS_FILE
from farfield.storage.outputs import Guard
from farfield.study.records import CHECKPOINT_FILE, FAILURE_FILE, RESULT_FILE, RUN_FILE, RunRecord, RunResult, RunSpec
from farfield.tasks import Task, task_named
from farfield.training.assembly import Assembly

FILES = (
    RUN_FILE,
    RESULT_FILE,
    CHECKPOINT_FILE,
    FAILURE_FILE,
    VIEWS_FILE,
    "predictions-val.csv",
    "predictions-test.csv",
)


@dataclass(frozen=True)
class Trial:
    record: RunRecord
    combination: Combination
    data: Data
    folder: Path
    model: Path | None  # where its model goes; a trial that only serves a choice keeps none
    builder: Builder | None = None
    reuses: Path | None = None  # the folder of the run whose weights it scores again
    published_splits: bool = False  # a recipe's: they stay even where they share a picture

    @property
    def spec(self) -> RunSpec:
        return self.record.spec

    @functools.cached_property
    def settings(self) -> Settings:
        return self.record.provenance.settings.settings()

    @property
    def task_kind(self) -> type[Task]:
        return task_named(self.data.dataset.task)

    @property
    def assembly(self) -> Assembly:
        return Assembly(self.settings, self.combination, self.builder)

    @property
    def is_recorded(self) -> bool:
        return RunRecord.is_at(self.folder / RUN_FILE)

    @property
    def result(self) -> RunResult:
        return RunResult.read(self.folder / RESULT_FILE)

    @property
    def finished(self) -> bool:
        if not (self.is_recorded and (self.folder / RESULT_FILE).exists()):
            return False
        return self.model is None or is_whole(self.model, self.result.model_digest)

    def claim(self, guard: Guard) -> None:
        if self.finished:  # nothing will be written
            return
        files = [self.folder / name for name in (*FILES, *self.task_kind.output_kind.run_files)]
        folders = [self.folder / "model", *([self.folder / "tensorboard"] if self.settings.run.tensorboard else [])]
        guard.claim(files, folders=folders, ours=lambda path: self.is_recorded)

    def refuse_other_work(self) -> None:
        if not (stored := RunRecord.find(self.folder / RUN_FILE)):
            return
        for name in ("method", "target", "sources", "seed", "initial_seed"):
            before, now = getattr(stored.spec, name), getattr(self.spec, name)
            if before != now:
                before, now = (",".join(each) or "none" if isinstance(each, tuple) else each for each in (before, now))
                raise InputError(
                    f"{self.folder} holds other work: the {name} was {before} and is now {now}; choose a new --out."
                )
        stored.provenance.refuse_changes(self.record.provenance, self.folder)

    def split(self) -> tuple[Task, Sources]:
        """The sources' samples, and the task that they define. No held-out sample gets past this."""
        spec, settings, dataset = self.spec, self.settings, self.data.dataset
        self.combination.check(
            self.task_kind.name,
            sources=len(spec.sources),
            frozen=settings.model.frozen,
            dimensions=settings.model.dimensions,
        )
        split = split_at_random if settings.data.splitting == "domainbed" else split_sources
        sources = split(self.data.entries, spec.sources, settings.data.val_share, spec.seed)
        if not self.published_splits:
            sources = Sources(sources.train, unseen(sources.val, marks_of(sources.train)))
        sources = shift_categories(sources, settings.data.shifted_classes, spec.seed)
        if empty := set(spec.sources) - {entry.sample.domain for entry in sources.train}:
            raise InputError(f"The source {min(empty)} has no samples left to train on: leave it out with --sources.")
        return self.task_kind.from_sources(sources.train + sources.val, dataset, settings), sources

    def scored(self) -> tuple[list[CachedSample], list[CachedSample], int]:
        """The samples that score it, those that are kept aside for the oracle, and how many more are left out.

        Left out are the pictures and patients that the sources have too.
        """
        test, aside = self._held_out()
        if self.published_splits or not test:
            return test, aside, 0
        learned = marks_of(source_samples(self.data.entries, self.spec.sources))
        if not (fair := unseen(test, learned)):
            raise InputError(
                f"Every picture or patient of {test[0].sample.domain} is among the sources too, so it cannot score the "
                "model: hold out another site, or give --set data.group=none if the patients are not the same."
            )
        return fair, unseen(aside, learned), len(test) - len(fair)

    def _held_out(self) -> tuple[list[CachedSample], list[CachedSample]]:
        spec, data, entries = self.spec, self.settings.data, self.data.entries
        if data.splitting == "domainbed":
            domains = [spec.left_out] if spec.left_out else spec.target
            parts = split_at_random(entries, domains, data.val_share, spec.seed)
            return parts.train, [] if spec.left_out else parts.val
        if spec.left_out:  # what it would have trained and validated on
            return source_samples(entries, [spec.left_out]), []
        return held_out(entries, spec.target), []
