"""Fitting a model's temperature, thresholds and intervals to answers on samples that did not teach it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from farfield.metrics.metric import Estimate
from farfield.tasks.clusters import Clusters
from farfield.tasks.outcomes import Outcome
from farfield.tasks.source_statistics import SourceStatistics
from farfield.tasks.steps import Review, Step

if TYPE_CHECKING:
    from farfield.tasks.base import Task


class Calibrator:
    """A task's `calibrator`. The defaults suit a task that has nothing to fit."""

    def __init__(self, task: "Task") -> None:
        self.task = task

    def optional_steps(self) -> list[Step]:
        """Those that `auto` tries at left-out sites, and keeps if they gain."""
        return []

    def averaged(self, columns: Sequence[Sequence[Outcome]]) -> list[Outcome]:
        """From each member's uncalibrated outcomes for the same samples, those of the whole model."""
        results = (
            self.mean_result(np.array([[each.result for each in column] for column in columns])) if columns[0] else ()
        )
        return [replace(outcome, result=result) for outcome, result in zip(columns[0], results, strict=True)]

    def mean_result(self, results: np.ndarray) -> np.ndarray:
        return results.mean(0)

    def fit(self, columns: Sequence[Sequence[Outcome]], accuracy: float) -> tuple[list[Step], Review | None]:
        """Fitted to the members' outcomes at left-out sites. `accuracy` is the aim for what is not reviewed."""
        return [], None

    def for_unknown_sites(self, steps: list[Step]) -> list[Step]:
        """These steps, which were fitted within the model's only site, with room for what another site costs."""
        return steps

    def cutoffs(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> list[Step]:
        """Its steps, with those that change no result fitted anew to samples that did not teach the model."""
        return self.task.steps

    def ranking(self, outcomes: Sequence[Outcome]) -> Estimate | None:
        """How well the scores order one site's samples, for a task whose answer also depends on where they lie."""
        return None

    def remarks(self, outcomes: Sequence[Outcome]) -> list[str]:
        """Sentences to follow a verdict, on what its one score leaves out."""
        return []

    def source_statistics(self, outcomes: Sequence[Outcome]) -> SourceStatistics | None:
        """What `check` and `adapt` hold a new site's answers against."""
        return None

    def clusters(self, columns: Sequence[Sequence[Outcome]]) -> list[Clusters | None]:
        """For each contest, where the mean of the members' scores lies. Their outcomes are without a temperature."""
        return []


class ContestCalibrator(Calibrator, ABC):
    """For a task whose answer is the winner of one contest or of several: see `clusters`."""

    @abstractmethod
    def logits(self, results: np.ndarray) -> np.ndarray:
        """(N, outputs), from the model's probabilities."""

    @abstractmethod
    def contests(self, logits: np.ndarray) -> np.ndarray:
        """The (contests, N, answers) scores in (N, outputs) logits."""

    @abstractmethod
    def winners(self, targets: np.ndarray) -> np.ndarray:
        """(contests, N): the right answer in each, or -1 where it is not known."""

    @abstractmethod
    def of_outputs(self, offsets: Sequence[np.ndarray]) -> np.ndarray:
        """The (outputs,) change of the logits that moves each contest's scores by its offset."""

    @abstractmethod
    def place_of(self, name: str) -> tuple[int, int]:
        """The contest of a class or label, and the answer that stands for it there."""

    @abstractmethod
    def shares_in(self, contest: int, mix: Mapping[str, float]) -> np.ndarray | None:
        """How often each answer is the right one, if the `mix` tells."""

    @abstractmethod
    def usual_shares(self, sources: Clusters) -> np.ndarray:
        """What to expect of that at a new site, where nothing is known of it."""

    def clusters(self, columns: Sequence[Sequence[Outcome]]) -> list[Clusters | None]:
        results = np.array([[each.result for each in column] for column in columns], float)
        with np.errstate(divide="ignore", invalid="ignore"):  # a fold that lacked a class gives it no score
            contests = self.contests(self.logits(results).mean(0) / self.task.temperature)
        winners = self.winners(self.task.references(columns[0]))
        return [Clusters.of(*each) for each in zip(contests, winners, strict=True)]
