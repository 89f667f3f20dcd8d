"""A candidate that is ready to learn from the pool."""

import functools
import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from farfield.automl.plan import Pace
from farfield.automl.pool import Pool
from farfield.automl.portfolio import Candidate
from farfield.data.audit import fingerprints
from farfield.data.cache import CachedSample
from farfield.methods.registry import combine
from farfield.models.architecture import Precision
from farfield.models.network import Network
from farfield.pipeline.card import MemberCard
from farfield.storage.records import Stored
from farfield.study.runner import Runner
from farfield.tasks import Task
from farfield.training.assembly import Assembly

TRIALS_FOLDER = "trials"
TRIED_SAMPLES = 12  # over all folds, on which each step after the network is tried
# Validation within the sites says little of the next, and so does their mix of classes.
RECIPE = {"train.select": "last", "train.class_weights": "balanced"}


class Effort(Stored):
    """How much a candidate was given to learn from, and for how long.

    With the settings and the seed, it decides the model.
    """

    pictures: int  # the most samples of each site
    views: int | None = None  # augmented ones, over all samples; None for as many as its settings ask for
    steps: int | None = None
    precision: Precision = "float32"

    def __str__(self) -> str:
        views, steps = (f"{each or 0:,}" for each in (self.views, self.steps))
        parts = {
            f"{views} views": self.views,
            f"{steps} steps": self.steps,
            self.precision: self.precision != "float32",
        }
        return ", ".join([f"up to {self.pictures:,} samples a site", *(text for text in parts if parts[text])])


@dataclass(frozen=True)
class Member:
    card: MemberCard
    network: Network


class Entrant(ABC):
    precision: Precision = "float32"

    def __init__(self, candidate: Candidate, pool: Pool, runner: Runner, out: Path, task: Task | None = None) -> None:
        """Get a candidate ready to learn from the pool. Candidates that are averaged share one `task`."""
        self.candidate, self.pool, self.runner, self.out = candidate, pool, runner, out
        planner = pool.planner.with_recipe(candidate.preset, RECIPE | candidate.settings)
        self.settings = planner.settings_for(candidate.method, pool.entries)
        self.assembly = Assembly(self.settings, combine(candidate.method))
        self.task = task or planner.task.from_sources(pool.entries, planner.dataset, self.settings)
        self.kept: set[Path] = set()  # the folders of the fits that this call has used

    @functools.cached_property
    def entries(self) -> list[CachedSample]:
        return self.task.geometry.prepare(self.pool.entries)

    @abstractmethod
    def open(self, precision: Precision | None = None) -> Pace:
        """Load it, and measure its pace on the first samples. Without a `precision`, it chooses one."""

    @abstractmethod
    def fit(self, effort: Effort, parts: Sequence[Sequence[int]]) -> list[Member]:
        """Fit a network for each of these parts of the line."""

    def effort(self, pictures: int, steps: int | None) -> Effort:
        return Effort(pictures=pictures, steps=steps)

    def _folder(self, effort: Effort, part: Sequence[int]) -> Path:
        """Return the folder that keeps a fit for a later call. Its name tells all that the fit depends on."""
        taught = fingerprints([self.entries[place] for place in part])
        settings = self.settings.model_dump(exclude={"run"})
        name = hashlib.sha256(repr((effort, taught, settings, self.task.preprocessing)).encode()).hexdigest()[:12]
        self.kept.add(folder := self.out / TRIALS_FOLDER / self.candidate.name / name)
        return folder

    def _seconds_of_trying(self, sample: float) -> float:
        """Estimate the time that trying the optional steps takes.

        A step that looks again takes up to two passes. The others take one, or none on the bank.
        """
        steps = self.task.calibrator.optional_steps()
        passes = sum(2 if step.looks_again else not self.candidate.frozen for step in steps)
        return passes * sample * min(TRIED_SAMPLES, len(self.entries))


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def megabytes_of(network: Network) -> float:
    return sum(each.nbytes for each in network.state_dict().values()) / 1e6
