"""Whether a cue, which a sample has or lacks, goes with a label by more than chance explains."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import special

LEAST_PATIENTS = 5  # on each side of a comparison
LEVEL = 0.002  # the chance of a false finding in each search


@dataclass(frozen=True, eq=False)
class Comparison:
    """The samples that have a label against those that lack it, with one sample of a patient on each side.

    Samples are compared only within their stratum, so a cue that only tells the site apart shows no gap.
    """

    label: str
    site: str | None  # the only one that it is about
    strata: list[tuple[np.ndarray, np.ndarray]]  # the places of the samples with and without the label
    count: int  # of all samples
    rest: str | None = None  # the other label, where there are two

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """Mantel and Haenszel's weights of the two sides, as (2, samples). Each row adds up to one."""
        weights = np.zeros((2, self.count), np.float32)
        for sides in self.strata:
            for row, places in zip(weights, sides, strict=True):
                row[places] = 1 / (1 / len(sides[0]) + 1 / len(sides[1])) / len(places)
        return weights / weights.sum(1, keepdims=True)

    def shares(self, cues: np.ndarray) -> np.ndarray:
        """Return the share that has each of (samples, ...) cues, among those with the label and among the others."""
        return (self.weights @ cues.reshape(self.count, -1)).reshape(2, *cues.shape[1:])

    def gap(self, cues: np.ndarray) -> np.ndarray:
        return np.subtract(*self.shares(cues))

    def error(self, shares: np.ndarray) -> np.ndarray:
        """Return roughly the standard error of the gap between these shares, if the label has no part in it."""
        spreads = (self.weights**2).sum(1)
        pooled = (spreads[1] * shares[0] + spreads[0] * shares[1]) / spreads.sum()
        return np.sqrt((pooled * (1 - pooled)).clip(0.01) * spreads.sum())

    def p_value(self, cue: np.ndarray) -> float:
        """Return the exact chance of so uneven a cue if labels were dealt out at random within each stratum.

        It is Fisher's test for one stratum, with the smaller tail doubled.
        """
        chances, seen = np.ones(1), 0
        for ours, others in self.strata:
            own, total = int(cue[ours].sum()), int(cue[ours].sum() + cue[others].sum())
            counts = np.arange(total + 1)
            ways = _log_choose(len(ours), counts) + _log_choose(len(others), total - counts)
            chances, seen = np.convolve(chances, special.softmax(ways)), seen + own
        return float(min(1, 2 * min(chances[seen:].sum(), chances[: seen + 1].sum())))

    def best_split(self, values: np.ndarray) -> tuple[np.ndarray, float, int]:
        """Return the cue "above a threshold" with the widest gap, that threshold, and how many were tried."""
        thresholds, ranks = np.unique(values := np.nan_to_num(values), return_inverse=True)
        best = thresholds[abs(np.bincount(ranks, np.subtract(*self.weights)).cumsum()).argmax()]
        return values > best, float(best), len(thresholds)

    def mirrored(self) -> "Comparison":
        """Return the same comparison of two classes, from the second one's side."""
        strata = [(others, ours) for ours, others in self.strata]
        return Comparison(self.rest or "", self.site, strata, self.count, self.label)


def _log_choose(total: int, chosen: np.ndarray) -> np.ndarray:
    return special.gammaln(total + 1) - special.gammaln(chosen + 1) - special.gammaln(total - chosen + 1)


def comparisons(labels: Mapping[str, np.ndarray], sites: np.ndarray, patients: np.ndarray) -> list[Comparison]:
    """Compare each label within all sites at once, and then at each site alone.

    A label is 1 for the samples that have it, 0 for those that lack it, and NaN where that is unknown.
    """
    names, found = list(labels), []
    rest = names.pop() if len(names) == 2 and np.all(np.add(*labels.values()) == 1) else None
    for label in names:
        ours, others = (_one_a_patient(np.flatnonzero(labels[label] == side), patients) for side in (1, 0))
        strata = {
            site: (ours[sites[ours] == site], others[sites[others] == site]) for site in np.unique(sites).tolist()
        }
        strata = {site: pair for site, pair in strata.items() if min(map(len, pair))}
        scopes = {None: list(strata.values())} | {site: [pair] for site, pair in strata.items() if len(strata) > 1}
        for site, pairs in scopes.items():
            if sum(min(map(len, pair)) for pair in pairs) >= LEAST_PATIENTS:
                found.append(Comparison(label, site, pairs, len(sites), rest))
    return found


def _one_a_patient(places: np.ndarray, patients: np.ndarray) -> np.ndarray:
    return np.sort(places[np.unique(patients[places], return_index=True)[1]])


@dataclass(frozen=True, eq=False)
class Clue:
    """A cue that goes with a label."""

    comparison: Comparison
    cue: np.ndarray  # for each sample
    p_value: float  # multiplied by the number of things that were tried

    @property
    def gap(self) -> float:
        return abs(float(self.comparison.gap(self.cue)))

    def holds(self, least_gap: float) -> bool:
        return self.p_value <= LEVEL and self.gap >= least_gap

    @property
    def rank(self) -> float:
        """A number that orders the clues.

        What holds at all sites comes before the same at one, unless it is clearly weaker.
        """
        return self.gap + 0.15 * (self.comparison.site is None)
