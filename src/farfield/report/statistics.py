"""Paired differences and their confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

LEVEL = 0.95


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
    margin = float(stats.t.ppf((1 + level) / 2, seeds - 1) * by_seed.std(ddof=1) / np.sqrt(seeds))
    return Difference(mean, (mean - margin, mean + margin), seeds)
