"""What a score is: which way is better, what guessing reaches, and how sure a measurement of it is."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

import numpy as np

from farfield.core.random import stream
from farfield.metrics.intervals import LEVEL
from farfield.storage.records import Figure, Stored

METRICS: dict[str, "Metric"] = {}
LEAST_SKILL = 0.1  # of the way from guessing to a perfect score
FULL_SITE = 30  # samples; a smaller site counts less in a mean over sites
RESAMPLES, AT_ONCE = 400, 100


def percent(share: float) -> str:
    """Whole percent, and tenths near the ends. Never 0% or 100% for a share that is not."""
    near_an_end = 0 < min(share, 1 - share) < 0.02
    return f"{min(max(share, 0.001), 0.999):.1%}" if near_an_end else f"{share:.0%}"


class Estimate(Stored):
    """A measured score with its 95% interval. Printing it gives the one form in which scores are shown."""

    metric: str
    value: Figure
    low: Figure
    high: Figure
    guessing: Figure  # the best score of a model that does not look at the samples
    n: int
    patients: int  # a sample whose patient is unknown counts as one

    @property
    def works(self) -> bool:
        """Whether the whole interval is better than guessing, and the score by enough to matter."""
        metric = METRICS[self.metric]
        worst = min(metric.sign * self.low, metric.sign * self.high)
        return worst > metric.sign * self.guessing and metric.skill(self.value, self.guessing) >= LEAST_SKILL

    def __str__(self) -> str:
        value, low, high = map(METRICS[self.metric].text, (self.value, self.low, self.high))
        patients = f" from {self.patients:,} patients" if self.patients < self.n else ""
        return f"{value} ({low} to {high}, n = {self.n:,}{patients})"

    @property
    def brief(self) -> str:
        """Without the count, for a table that gives it elsewhere."""
        return "–" if math.isnan(self.value) else METRICS[self.metric].with_interval(self.value, self.low, self.high)

    @property
    def against_guessing(self) -> str:
        """A sentence on what `works` has shown, which is far less than that the model is good enough to use."""
        guessing = METRICS[self.metric].text(self.guessing)
        if self.works:
            return f"That beats guessing, which reaches {guessing}."
        return f"That is not shown to beat guessing, which reaches {guessing}."

    @property
    def title(self) -> str:
        return METRICS[self.metric].title


class Metric(ABC):
    """A subclass is found by its `name`. Arrays have one row a sample, and `patients` has any key for each."""

    name: ClassVar[str]
    title: ClassVar[str]  # within a sentence
    meaning: ClassVar[str] = ""  # a sentence for those who do not know it
    sign: ClassVar[int] = 1  # -1 where lower is better
    perfect: ClassVar[float] = 1
    in_percent: ClassVar[bool] = False
    ranks: ClassVar[bool] = False  # it scores the order of the probabilities, whatever the threshold

    def __init_subclass__(cls) -> None:
        METRICS[cls.name] = cls()

    @abstractmethod
    def score(self, results: np.ndarray, references: np.ndarray) -> float: ...

    @abstractmethod
    def guessing(self, references: np.ndarray) -> float: ...

    def is_defined(self, references: np.ndarray) -> bool:
        """Whether samples with these references can have a score at all."""
        return True

    def among(self, results: np.ndarray, references: np.ndarray) -> np.ndarray:
        """Return which samples bear on the score."""
        return np.ones(len(results), bool)

    def weighted(self, results: np.ndarray, references: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return a score for each row of (rows, N) `weights`, which say how often each sample counts.

        This general form repeats the samples, to a tenth of a weight. A metric overrides it to score all rows at once.
        """
        weights = weights if np.array_equal(weights, weights.round()) else 10 * weights
        repeated = (np.repeat(np.arange(len(results)), np.rint(each).astype(int)) for each in weights)
        return np.array([self.score(results[rows], references[rows]) if len(rows) else np.nan for rows in repeated])

    def resampled(
        self, results: np.ndarray, references: np.ndarray, patients: np.ndarray, count: int = RESAMPLES
    ) -> np.ndarray:
        """Return the bootstrap's scores. The same patients get the same draws, so two models' scores are paired."""
        return np.concatenate([self.weighted(results, references, each) for each in bootstrap(patients, count)])

    def interval(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
        scores = self.resampled(results, references, patients)
        if np.isnan(scores).all():
            return math.nan, math.nan
        low, high = np.nanquantile(scores, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
        return float(low), float(high)

    def estimate(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> Estimate:
        count = len(set(patients.tolist()))
        low, high = self.interval(results, references, patients)
        value, guessing = self.score(results, references), self.guessing(references)
        return Estimate(
            metric=self.name, value=value, low=low, high=high, guessing=guessing, n=len(results), patients=count
        )

    def skill(self, value: float, guessing: float) -> float:
        """The share of the way from guessing to a perfect score."""
        return (value - guessing) / (self.perfect - guessing) if guessing != self.perfect else 0

    def text(self, value: float) -> str:
        if math.isnan(value):
            return "–"
        return percent(value) if self.in_percent else f"{value:.2f}"

    def with_interval(self, value: float, low: float, high: float) -> str:
        return f"{self.text(value)} ({self.text(low)} to {self.text(high)})"

    @property
    def in_points(self) -> bool:
        return self.in_percent or self.perfect == 1

    def points(self, difference: float, sign: str = "") -> str:
        """A difference between two scores, in hundredths unless the score has a unit."""
        return f"{100 * difference:{sign}.1f}" if self.in_points else f"{difference:{sign}.3g}"


def bootstrap(patients: np.ndarray, count: int = RESAMPLES) -> Iterator[np.ndarray]:
    """Yield (draws, N) in parts: how often each sample is taken when patients are drawn with replacement."""
    places = np.unique(patients, return_inverse=True)[1]
    return (part[:, places].astype(float) for part in _draws(places.max() + 1, count))


@functools.lru_cache(4)
def _draws(patients: int, count: int) -> list[np.ndarray]:
    random, chances = stream("bootstrap"), np.full(patients, 1 / patients)
    return [random.multinomial(patients, chances, AT_ONCE).astype(np.uint8) for _ in range(count // AT_ONCE)]


def resampled(statistic: Callable[[np.ndarray], float], patients: np.ndarray) -> np.ndarray:
    """Any statistic of the rows of each draw of the `bootstrap`. For a score, `Metric.resampled` is far faster."""
    rows = np.arange(len(patients))
    return np.array([statistic(np.repeat(rows, times.astype(int))) for part in bootstrap(patients) for times in part])


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return above / np.where(below > 0, below, np.nan)


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return ratio(weights @ values, weights.sum(1))


def mean_of_known(columns: np.ndarray) -> np.ndarray:
    """Of each row, without its NaNs."""
    return ratio(np.nansum(columns, 1), (~np.isnan(columns)).sum(1))


def site_weights(sizes: Iterable[int]) -> np.ndarray:
    """Sites count alike, but for one so small that its score is mostly chance."""
    weights = np.minimum(list(sizes), FULL_SITE)
    return weights / weights.sum()


def mean_of_sites(sites: Iterable[Estimate]) -> Estimate:
    """The sites' margins add in squares. The interval speaks of these sites, not of the next."""
    sites = list(sites)
    weights = site_weights(each.n for each in sites)
    values, lows, highs, guessing = np.array([(e.value, e.low, e.high, e.guessing) for e in sites]).T
    value, patients = float(weights @ values), np.array([each.patients for each in sites])
    # A small site's interval is drawn in toward the middle, which must not add up over many of them.
    spread = weights * np.sqrt(1 + 4 / patients - 4 / patients.sum())
    return Estimate(
        metric=sites[0].metric,
        value=value,
        low=max(lows.min(), value - np.linalg.norm(spread * (values - lows))),
        high=min(highs.max(), value + np.linalg.norm(spread * (highs - values))),
        guessing=float(weights @ guessing),
        n=sum(each.n for each in sites),
        patients=int(patients.sum()),
    )
