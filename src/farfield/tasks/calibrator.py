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
    """Fits a task's temperature, thresholds and intervals. The defaults suit a task that has nothing to fit."""

    def __init__(self, task: "Task") -> None:
        self.task = task

    def optional_steps(self) -> list[Step]:
        """Return the steps that `auto` tries at left-out sites, and keeps if they gain."""
        return []

    def averaged(self, columns: Sequence[Sequence[Outcome]]) -> list[Outcome]:
        """Combine each member's uncalibrated outcomes for the same samples into those of the whole model."""
        results = (
            self.mean_result(np.array([[each.result for each in column] for column in columns])) if columns[0] else ()
        )
        return [replace(outcome, result=result) for outcome, result in zip(columns[0], results, strict=True)]

    def mean_result(self, results: np.ndarray) -> np.ndarray:
        return results.mean(0)

    def fit(
        self, columns: Sequence[Sequence[Outcome]], accuracy: float, *, one_site: bool
    ) -> tuple[list[Step], Review | None]:
        """Fit the steps and the threshold for review to the members' outcomes on left-out samples.

        `accuracy` is the aim for what is not reviewed. Outcomes from the model's `one_site` are better than another
        site's will be, so the steps leave room for that.
        """
        return [], None

    def cutoffs(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> list[Step]:
        """Return the steps, with thresholds and intervals fitted anew to samples that did not teach the model."""
        return self.task.steps

    def ranking(self, outcomes: Sequence[Outcome]) -> Estimate | None:
        """Measure how well the scores order each site's samples, if the answer also depends on where they lie."""
        return None

    def remarks(self, outcomes: Sequence[Outcome]) -> list[str]:
        """Return sentences to follow a verdict, on what its one score leaves out."""
        return []

    def source_statistics(self, outcomes: Sequence[Outcome]) -> SourceStatistics | None:
        """Return the statistics with which `check` and `adapt` compare a new site's answers."""
        return None

    def clusters(self, columns: Sequence[Sequence[Outcome]]) -> list[Clusters | None]:
        """Return, for each contest, where the mean of the members' scores lies.

        Their outcomes are without a temperature.
        """
        return []


class ContestCalibrator(Calibrator, ABC):
    """The calibrator of a task that picks winners.

    A *contest* is one choice among answers: a classifier has one among its classes, and a model of several labels has
    one of yes or no for each label.
    """

    @abstractmethod
    def logits(self, results: np.ndarray) -> np.ndarray:
        """Turn the model's probabilities into (N, outputs) logits."""

    @abstractmethod
    def contests(self, logits: np.ndarray) -> np.ndarray:
        """Split (N, outputs) logits into (contests, N, answers) scores."""

    @abstractmethod
    def winners(self, targets: np.ndarray) -> np.ndarray:
        """Return (contests, N): the right answer in each contest, or -1 where it is not known."""

    @abstractmethod
    def of_outputs(self, offsets: Sequence[np.ndarray]) -> np.ndarray:
        """Return the (outputs,) change of the logits that moves each contest's scores by its offset."""

    @abstractmethod
    def place_of(self, name: str) -> tuple[int, int]:
        """Return the contest of a class or label, and the answer that stands for it there."""

    @abstractmethod
    def shares_in(self, contest: int, mix: Mapping[str, float]) -> np.ndarray | None:
        """Return how often each answer is the right one, if the `mix` tells."""

    @abstractmethod
    def usual_shares(self, sources: Clusters) -> np.ndarray:
        """Return how often to expect each answer at a new site of which nothing is known."""

    def clusters(self, columns: Sequence[Sequence[Outcome]]) -> list[Clusters | None]:
        results = np.array([[each.result for each in column] for column in columns], float)
        with np.errstate(divide="ignore", invalid="ignore"):  # a fold that lacked a class gives it no score
            contests = self.contests(self.logits(results).mean(0) / self.task.temperature)
        winners = self.winners(self.task.references(columns[0]))
        return [Clusters.of(*each) for each in zip(contests, winners, strict=True)]
