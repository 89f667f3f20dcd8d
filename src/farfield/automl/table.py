"""The table of outcomes at left-out sites. The choice and each site's score are pure functions of it."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from farfield.automl.plan import Members
from farfield.metrics.metric import METRICS, Estimate, site_weights
from farfield.tasks import Task
from farfield.tasks.outcomes import Outcome, by_domain

CLEARLY = 2  # standard errors
BEHIND = 0.1  # of the best member's lead over guessing
LEAST_GAIN = 0.03  # of the way from guessing to a perfect score


@dataclass(frozen=True, eq=False)
class LeftOutTable:
    task: Task
    metric: str
    columns: Mapping[Members, Sequence[Outcome]]  # each has the same samples in the same order, or a start of them
    usual: Members  # the choice, unless one of the `options` is clearly better
    options: Sequence[Members] = ()
    head_start: float = 0  # of the usual choice, whose folds were far shorter than its final training
    drops_members: bool = False  # of the usual choice that fall behind

    @functools.cache  # noqa: B019 (a search makes few tables)
    def parts(self, members: Members) -> dict[str, list[Outcome]]:
        """Return the outcomes of each site at which the metric is defined."""
        column = self.columns.get(members) or self.task.calibrator.averaged([self.columns[(each,)] for each in members])
        parts = by_domain(column)
        return {
            site: part for site, part in parts.items() if METRICS[self.metric].is_defined(self.task.references(part))
        }

    def values(self, members: Members) -> dict[str, float]:
        return {site: self.task.score(part, self.metric) for site, part in self.parts(members).items()}

    def mean(self, members: Members) -> float:
        return float(site_weights(map(len, self.parts(members).values())) @ list(self.values(members).values()))

    def is_clearly_better(self, ours: Members, theirs: Members, sites: Collection[str], lead: float = 0) -> bool:
        """Say whether ours beats theirs by more than `lead`, on the same samples of these sites.

        However many samples they have, sites that disagree leave the gain at the next one in doubt.
        """
        if not (sites := [site for site in sites if site in self.parts(ours) and site in self.parts(theirs)]):
            return False
        metric, parts = METRICS[self.metric], [self.parts(ours)[site] for site in sites]
        weights, gains = site_weights(map(len, parts)), np.array([self._gain(ours, theirs, site) for site in sites])
        room = abs(metric.perfect - weights @ [metric.guessing(self.task.references(each)) for each in parts])
        between = np.sqrt(weights @ (gains - weights @ gains) ** 2 / max(1, len(gains) - 1))
        if (gain := weights @ gains - lead) <= max(LEAST_GAIN * room, CLEARLY * between):
            return False
        return bool(gain > CLEARLY * np.linalg.norm(weights * [self._error(ours, theirs, site) for site in sites]))

    @functools.cache  # noqa: B019
    def _gain(self, ours: Members, theirs: Members, site: str) -> float:
        first, second = (self.task.score(self.parts(each)[site], self.metric) for each in (ours, theirs))
        return METRICS[self.metric].sign * (first - second)

    @functools.cache  # noqa: B019
    def _error(self, ours: Members, theirs: Members, site: str) -> float:
        first, second = (self.task.scored(self.parts(each)[site], self.metric) for each in (ours, theirs))
        return float(np.nanstd(METRICS[self.metric].resampled(*first) - METRICS[self.metric].resampled(*second)))

    def choose(self, sites: Collection[str]) -> Members:
        """Choose the model's members from their scores at these sites.

        A few sites are too few to choose among many, so the usual choice stays unless another is clearly better.
        """
        team = self._keeping_up(list(sites))
        better = [each for each in self.options if self.is_clearly_better(each, team, sites, self.head_start)]
        gains = {each: sum(self._gain(each, team, site) for site in sites) for each in better}
        return max(gains, key=gains.__getitem__, default=team)

    def _keeping_up(self, sites: Sequence[str]) -> Members:
        """Return the usual members, less those that are well behind the best one here, and by more than noise."""
        if not (self.drops_members and sites and self.usual[1:]):
            return self.usual
        metric, parts = METRICS[self.metric], [self.parts(self.usual)[site] for site in sites]
        weights = site_weights(map(len, parts))
        guessing = weights @ [metric.guessing(self.task.references(each)) for each in parts]
        values = {name: self.values((name,)) for name in self.usual}
        leads = {
            name: metric.sign * (weights @ [each[site] for site in sites] - guessing) for name, each in values.items()
        }
        best = max(leads, key=leads.__getitem__)
        allowed = max(BEHIND * leads[best], LEAST_GAIN * abs(metric.perfect - guessing))

        def is_behind(name: str) -> bool:
            noise = (self._error((best,), (name,), site) for site in sites)
            gap = leads[best] - leads[name]
            return bool(gap > allowed and gap > np.linalg.norm(weights * [*noise]))

        return tuple(name for name in self.usual if not is_behind(name))

    @property
    def sites(self) -> list[str]:
        return list(self.parts(self.usual))

    @functools.cached_property
    def choice(self) -> Members:
        return self.choose(self.sites)

    def estimates(self, calibrated: Callable[[Members], tuple[Task, Sequence[Outcome]]]) -> dict[str, Estimate]:
        """Score each site with a model that was chosen from the other sites' scores alone.

        A model that won by luck at a site can then not flatter that site's score.

        `calibrated` gives a choice's task, with its temperature and thresholds, and its outcomes under that.
        """
        found, calibrated = {}, functools.cache(calibrated)
        for site in self.sites:
            task, outcomes = calibrated(self.choose(set(self.sites) - {site}))
            found[site] = task.estimate(by_domain(outcomes)[site], self.metric)
        return found
