"""Confidence intervals of a score, and of the difference between two methods."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

LEVEL = 0.95


def wilson_interval(share: float | np.ndarray, count: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Wilson's 95% interval of a share that was seen in `count` trials."""
    pull = special.ndtri((1 + LEVEL) / 2) ** 2 / count
    centre, margin = share + pull / 2, np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return np.clip((centre - margin) / (1 + pull), 0, share), np.clip((centre + margin) / (1 + pull), share, 1)


def effective_share(terms: np.ndarray, patients: np.ndarray | None) -> float:
    """The share of the samples that count as independent ones, given that a patient's samples are alike.

    `terms` are the samples' deviations from their mean. This follows Korn and Graubard (1998).
    """
    places = np.arange(len(terms)) if patients is None else np.unique(patients, return_inverse=True)[1]
    sizes, between = np.bincount(places), np.square(np.bincount(places, terms)).sum()
    least = len(terms) / np.square(sizes).sum()  # if a patient's samples all said the same
    if len(sizes) < 2 or between < 1e-12:
        return least
    return float(np.clip(few_patients(len(sizes)) * np.square(terms).sum() / between, least, 1))


def few_patients(count: int) -> float:
    """The factor by which a sample size shrinks because its variance was measured on only so many patients."""
    return (special.ndtri((1 + LEVEL) / 2) / special.stdtrit(count - 1, (1 + LEVEL) / 2)) ** 2 * (1 - 1 / count)


def score_interval(
    correct: np.ndarray, classes: np.ndarray | None = None, patients: np.ndarray | None = None
) -> tuple[float, float, float]:
    """The share of right answers, and the ends of its 95% interval. All arrays are (N,), and N may be 0.

    With `classes`, it is the mean over their shares: balanced accuracy.
    """
    if not len(correct):
        return float("nan"), 0.0, 1.0
    classes = np.zeros(len(correct), int) if classes is None else np.unique(classes, return_inverse=True)[1]
    counts = np.bincount(classes)
    recalls = np.bincount(classes, correct) / counts
    sizes = counts * effective_share((correct - recalls[classes]) / counts[classes], patients)
    score, count = float(recalls.mean()), len(sizes)
    # Each way is too narrow somewhere, so the wider end is kept. The classes' own intervals, added in squares,
    # fail for many tiny classes; one interval at the effective sample size fails for one small, hard class.
    lows, highs = wilson_interval(recalls, sizes)
    low, high = wilson_interval(score, count**2 / (1 / sizes).sum())
    below, above = (float(np.linalg.norm(ends - recalls)) / count for ends in (lows, highs))
    return score, max(0.0, min(float(low), score - below)), min(1.0, max(float(high), score + above))


def mean_interval(shares: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval of the mean of scores between 0 and 1. One patient's scores could mean anything."""
    mean, margin = float(np.mean(shares)), mean_margin(shares, patients)
    return max(0.0, mean - margin), min(1.0, mean + margin)


def mean_margin(values: np.ndarray, patients: np.ndarray) -> float:
    totals = np.bincount(np.unique(patients, return_inverse=True)[1], values - np.mean(values))
    if len(totals) < 2:
        return np.inf
    error = np.sqrt(np.square(totals).sum() / (1 - 1 / len(totals))) / len(values)
    return float(special.stdtrit(len(totals) - 1, (1 + LEVEL) / 2) * error)


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float] | None  # None with one seed
    seeds: int


def paired_difference(
    ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]], level: float = LEVEL
) -> Difference:
    """Scores are (seeds, domains). Student's interval over the seeds' mean differences.

    The domains are fixed and only seeds are repeated, so the interval speaks of these domains, not of the next.
    """
    by_seed = np.subtract(ours, theirs).mean(1)
    mean, seeds = float(by_seed.mean()), len(by_seed)
    if seeds < 2:
        return Difference(mean, None, seeds)
    margin = float(special.stdtrit(seeds - 1, (1 + level) / 2) * by_seed.std(ddof=1) / np.sqrt(seeds))
    return Difference(mean, (mean - margin, mean + margin), seeds)
