"""Fitting a model's temperature, thresholds and intervals to answers on samples that did not teach it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from farfield.metrics.metric import Estimate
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
