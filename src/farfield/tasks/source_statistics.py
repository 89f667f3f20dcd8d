"""How a classifier answers on data that it knows. A new site's answers are held against that."""

from typing import Self

import numpy as np

from farfield.metrics.metric import Estimate
from farfield.storage.records import Stored

SPREADS = 2


class SourceStatistics(Stored):
    shares: list[float]  # of the answers that each class got
    centre: list[float]  # the mean of the `logits`
    spreads: list[float]  # their `main_spreads`
    accuracy: float | None = None  # on labelled samples that did not teach the model, if there were any
    samples: int = 0  # their number
    threshold: float | None = None  # as many of their answers were less confident as were wrong
    threshold_range: tuple[float, float] | None = None  # its 95% interval

    @classmethod
    def of(cls, probabilities: np.ndarray, accuracy: Estimate | None = None) -> Self:
        """Compute the statistics from (N, classes) probabilities, and their accuracy if it is known."""
        statistics = cls(
            shares=predicted_shares(probabilities).tolist(),
            centre=logits(probabilities).mean(0).tolist(),
            spreads=main_spreads(probabilities).tolist(),
        )
        if accuracy:
            value, confidence = accuracy.value, probabilities.max(1)
            # The count of errors and the quantile are both left to chance, which at most doubles the variance.
            errors = 1 - value - np.sqrt(2) * (np.array([accuracy.high, accuracy.low]) - value)
            low, high = np.quantile(confidence, errors.clip(0, 1), method="weibull").tolist()
            statistics.accuracy, statistics.samples = value, accuracy.n
            statistics.threshold = float(np.quantile(confidence, 1 - value))
            statistics.threshold_range = (low if errors[0] > 1 / accuracy.n else 0, high)
        return statistics


def predicted_shares(probabilities: np.ndarray) -> np.ndarray:
    return np.bincount(probabilities.argmax(1), minlength=probabilities.shape[1]) / len(probabilities)


def logits(probabilities: np.ndarray) -> np.ndarray:
    """Turn probabilities into logits that have a mean of zero over the classes."""
    logarithms = np.log(probabilities.astype(np.float64).clip(np.finfo(np.float32).tiny))
    return logarithms - logarithms.mean(1, keepdims=True)


def main_spreads(probabilities: np.ndarray) -> np.ndarray:
    """Return the logits' deviation in the directions where it is greatest.

    Samples of n classes spread in n - 1 of them.
    """
    values = logits(probabilities)
    return np.linalg.svd(values - values.mean(0), compute_uv=False)[:SPREADS] / np.sqrt(len(values))
