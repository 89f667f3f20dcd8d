"""Scores of several labels a sample. Arrays are (N, labels), with NaN where a label or its probability is unknown."""

import numpy as np

from farfield.metrics.classification import areas_under_roc
from farfield.metrics.intervals import wilson_interval
from farfield.metrics.metric import Metric, mean_of_known


def known_parts(results: np.ndarray, references: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each label: which samples have it known, their probabilities, and whether it applies to them."""
    known = ~np.isnan(results + references).T
    return [(rows, results[rows, at], references[rows, at] > 0) for at, rows in enumerate(known)]


class MeanAuc(Metric):
    name, title = "auc", "AUC"
    ranks = True
    meaning = "AUC is the chance that a sample with a label is ranked above one without it, as a mean over the labels."

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        """Over the labels that some samples have and some lack. Without any, nothing beyond guessing is shown."""
        return float(self.weighted(results, references, np.ones((1, len(results))))[0])

    def weighted(self, results: np.ndarray, references: np.ndarray, weights: np.ndarray) -> np.ndarray:
        known, by_sample = np.where(np.isnan(references), np.nan, results), np.ascontiguousarray(weights.T)
        areas = [areas_under_roc(said, true > 0, by_sample) for said, true in zip(known.T, references.T, strict=True)]
        return np.nan_to_num(mean_of_known(np.transpose(areas)), nan=0.5)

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
