"""Scores of several labels a sample. Arrays are (N, labels), with NaN where a label or its probability is unknown."""

import numpy as np

from farfield.metrics.classification import area_under_roc
from farfield.metrics.intervals import wilson_interval
from farfield.metrics.metric import Metric


def known_parts(results: np.ndarray, references: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each label: which samples have it known, their probabilities, and whether it applies to them."""
    known = ~np.isnan(results + references).T
    return [(rows, results[rows, at], references[rows, at] > 0) for at, rows in enumerate(known)]


class MeanAuc(Metric):
    name, title = "auc", "AUC"
    meaning = "AUC is the chance that a sample with a label is ranked above one without it, as a mean over the labels."

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        """Over the labels that some samples have and some lack. Without any, nothing beyond guessing is shown."""
        parts = known_parts(results, references)
        return float(np.mean([area_under_roc(said, true) for _, said, true in parts if _rarer(true)] or [0.5]))

    def guessing(self, references: np.ndarray) -> float:
        return 0.5

    def is_defined(self, references: np.ndarray) -> bool:
        return bool(((references > 0).any(0) & (references == 0).any(0)).any())

    def interval(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
        """A few samples that are ranked without fault leave the bootstrap no spread, so Wilson's interval bounds it."""
        count = 2 * sum(_rarer(true) for *_, true in known_parts(results, references))
        if not count:
            return 0, 1
        low, high = super().interval(results, references, patients)
        least, most = wilson_interval(self.score(results, references), count)
        return min(low, float(least)), max(high, float(most))


def _rarer(true: np.ndarray) -> int:
    return int(min(true.sum(), (~true).sum()))
