"""The table of every candidate's outcomes at left-out sites. The choice and the estimate are pure functions of it."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from farfield.metrics.metric import METRICS, Estimate, mean_of_sites, resampled, site_weights
from farfield.tasks import Task
from farfield.tasks.outcomes import Outcome, by_domain

Members = tuple[str, ...]  # the names of candidates whose answers are averaged
LEVEL = 0.8  # of the interval for the next site
# Sites differ by about this much, on the root of a score's distance from perfect where guessing is at 1.
# It counts as much as the spread among so many more sites.
USUAL_SPREAD, USUAL_SITES = 0.1, 4


@dataclass(frozen=True, eq=False)
class LeftOutTable:
    task: Task
    metric: str
    columns: Mapping[str, Sequence[Outcome]]  # by candidate, in the portfolio's order
    can_join: Callable[[Members], bool] = lambda members: False
    head_start: float = 0  # of the first column, which others must gain besides their error

    def aligned(self, members: Members) -> list[list[Outcome]]:
        """Each member's outcomes, for the samples that all of them have."""
        by_name = [{each.sample.name: each for each in self.columns[member]} for member in members]
        common = [name for name in by_name[0] if all(name in column for column in by_name)]
        return [[column[name] for name in common] for column in by_name]

    def outcomes(self, members: Members) -> list[Outcome]:
        return self.task.calibrator.averaged(self.aligned(members))

    def scores(self, members: Members) -> dict[str, Estimate]:
        return {site: self.task.estimate(part, self.metric) for site, part in by_domain(self.outcomes(members)).items()}

    def gain(self, ours: Members, theirs: Members, sites: Collection[str]) -> tuple[float, float]:
        """How much better `ours` is on the same samples of these sites, and the standard error of that.

        However many samples they have, sites that disagree leave the gain at the next one in doubt.
        """
        found = [each for site, each in self._differences(ours, theirs).items() if site in sites]
        if not found:
            return 0, 0
        gains, errors, sizes = np.array(found).T
        weights = site_weights(sizes)
        between = np.sqrt(weights @ (gains - weights @ gains) ** 2 / max(1, len(gains) - 1))
        return float(weights @ gains), float(max(between, np.linalg.norm(weights * errors)))

    @functools.cache  # noqa: B019 (a search makes few tables)
    def _differences(self, ours: Members, theirs: Members) -> dict[str, tuple[float, float, int]]:
        columns = self.aligned(ours + theirs)
        first, second = (
            by_domain(self.task.calibrator.averaged(each)) for each in (columns[: len(ours)], columns[len(ours) :])
        )
        return {site: self._difference(first[site], second[site]) for site in first}

    def _difference(self, ours: Sequence[Outcome], theirs: Sequence[Outcome]) -> tuple[float, float, int]:
        metric, references = METRICS[self.metric], self.task.references(ours)
        first, second = (np.array([each.result for each in outcomes]) for outcomes in (ours, theirs))

        def gain(rows: np.ndarray) -> float:
            return metric.sign * (
                metric.score(first[rows], references[rows]) - metric.score(second[rows], references[rows])
            )

        patients = np.array([each.patient for each in ours])
        return gain(np.arange(len(ours))), float(resampled(gain, patients).std()), len(ours)

    def choose(self, sites: Collection[str]) -> Members:
        """Each candidate in turn replaces the choice or joins it, if that gains more than its standard error.

        A few sites are too few to choose among many, so the portfolio's order decides what they cannot.
        """
        first, *others = self.columns
        choice: Members = (first,)
        for name in others:
            options = [(name,), (*choice, name)] if self.can_join((*choice, name)) else [(name,)]
            leads = {choice: self.head_start if choice == (first,) else 0}
            leads |= {each: np.subtract(*self.gain(each, choice, sites)) for each in options}
            choice = max(leads, key=leads.__getitem__)
        return choice

    @functools.cached_property
    def sites(self) -> list[str]:
        return list(by_domain(next(iter(self.columns.values()))))

    @functools.cached_property
    def choice(self) -> Members:
        return self.choose(self.sites)

    def estimate(self) -> dict[str, Estimate]:
        """For each site, the score of what the other sites would choose, so that no luck in choosing flatters it."""
        return {site: self.scores(self.choose(set(self.sites) - {site}))[site] for site in self.sites}

    def score(self) -> Estimate:
        """Of all sites. Where they chose for one another, their luck is shared, which may double the variance."""
        sites, wider = self.estimate().values(), np.sqrt(min(2, len(self.columns)))
        mean = mean_of_sites(sites)
        low = max(min(each.low for each in sites), mean.value - wider * (mean.value - mean.low))
        high = min(max(each.high for each in sites), mean.value + wider * (mean.high - mean.value))
        return mean.model_copy(update={"low": float(low), "high": float(high)})


def next_site(sites: Sequence[Estimate], usual_spread: float = USUAL_SPREAD) -> tuple[float, float]:
    """An interval that holds the score at one more site four times in five: Student's, with a prior on the spread."""
    mean, metric, weights = mean_of_sites(sites), METRICS[sites[0].metric], site_weights(each.n for each in sites)
    unit = (mean.guessing - metric.perfect) or -metric.sign
    roots, count = np.sqrt([(each.value - metric.perfect) / unit for each in sites]), 1 / np.square(weights).sum()
    centre, freedom = weights @ roots, USUAL_SITES + count - 1
    variance = (USUAL_SITES * usual_spread**2 + count * weights @ (roots - centre) ** 2) / freedom
    margin = special.stdtrit(freedom, (1 + LEVEL) / 2) * np.sqrt(variance * (1 + 1 / count))
    low, high = sorted(
        max(0.0, float(metric.perfect + unit * max(0, centre + each) ** 2)) for each in (-margin, margin)
    )
    return low, high
