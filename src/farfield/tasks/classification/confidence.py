"""Making a classifier's confidence mean something, from its predictions where it was not trained."""

import numpy as np
from scipy import optimize, special

from farfield.metrics.intervals import score_interval
from farfield.tasks.steps import Review

LEAST_PROBABILITY = 1e-30
TEMPERATURES = (0.1, 20)
THRESHOLDS = 20  # that are tried; with more, one would pass by luck
ALL = 1.01  # above any confidence


def tempered(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    """Apply a temperature, and return (N, classes) probabilities.

    They come from one network, or from (networks, N, classes), which are averaged.
    """
    each = special.softmax(np.log(probabilities.astype(float).clip(LEAST_PROBABILITY)) / temperature, axis=-1)
    return each.reshape(-1, *each.shape[-2:]).mean(0)


def fit_temperature(probabilities: np.ndarray, references: np.ndarray) -> float:
    """Return the temperature with the least cross-entropy (Guo et al. 2017).

    The probabilities are as `tempered` takes them, and the references are (N,) indices.
    """
    count, classes = probabilities.shape[-2:]
    # As in Platt's scaling, the targets allow for one error, or else a flawless sample would ask for certainty.
    doubt = 1 / (count + 2)
    targets = (1 - doubt) * np.eye(classes)[references] + doubt / classes

    def loss(log_temperature: float) -> float:
        return -special.xlogy(targets, tempered(probabilities, np.exp(log_temperature))).sum()

    return round(float(np.exp(optimize.minimize_scalar(loss, bounds=np.log(TEMPERATURES), method="bounded").x)), 4)


def fit_review(
    probabilities: np.ndarray,
    references: np.ndarray,
    patients: np.ndarray,
    accuracy: float,
    said: np.ndarray | None = None,
) -> Review:
    """Find the lowest confidence above which the whole 95% interval of the share of right answers reaches `accuracy`.

    The answers are the likeliest classes, unless they are `said`.
    """
    said = probabilities.argmax(1) if said is None else said
    confidence, right = probabilities[np.arange(len(said)), said], said == references
    for below in np.quantile(confidence, np.arange(THRESHOLDS) / THRESHOLDS, method="lower"):
        kept = confidence >= below
        if score_interval(right[kept], None, patients[kept])[1] >= accuracy:
            return Review(below=float(below), accuracy=accuracy)
    return Review(below=ALL, accuracy=accuracy)
