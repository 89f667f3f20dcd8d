"""What to expect at the next site: from the scores at left-out sites or, with one site, from other data sets."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from farfield.metrics.metric import METRICS, Estimate, mean_of_sites, site_weights

LEVEL = 0.8
# Sites differ by about this much, on the root of a score's distance from perfect where guessing is at 1.
# It counts as much as the spread among so many more sites.
USUAL_SPREAD, USUAL_SITES = 0.1, 4
# The share of its lead over guessing that a model of one site kept at another: the least, usual and most.
KEPT_SKILL = (0.0, 0.6, 1.05)


def next_site(sites: Sequence[Estimate], usual_spread: float = USUAL_SPREAD) -> tuple[float, float]:
    """Return an interval that holds the score at one more site four times in five.

    It is Student's interval, with a prior on the spread between sites.
    """
    mean, metric, weights = mean_of_sites(sites), METRICS[sites[0].metric], site_weights(each.n for each in sites)
    unit = (mean.guessing - metric.perfect) or -metric.sign
    # A few samples without an error prove little, so the worse end counts a site as the middle of its interval.
    errors = [[(value - metric.perfect) / unit for value in (e.value, (e.low + e.high) / 2)] for e in sites]
    roots, count = np.sqrt(np.max(errors, 1)), 1 / np.square(weights).sum()
    centre, freedom = weights @ roots, USUAL_SITES + count - 1
    variance = (USUAL_SITES * usual_spread**2 + count * weights @ (roots - centre) ** 2) / freedom
    margin = special.stdtrit(freedom, (1 + LEVEL) / 2) * np.sqrt(variance * (1 + 1 / count))
    best = weights @ np.sqrt(np.array(errors)[:, 0]) - margin
    ends = [max(0.0, float(metric.perfect + unit * max(0, each) ** 2)) for each in (best, centre + margin)]
    return min(*ends, mean.value), max(*ends, mean.value)


def borrowed(within: Estimate, kept: Sequence[float] = KEPT_SKILL) -> tuple[float, tuple[float, float]]:
    """Return the score to expect at a new site and its interval, from the score within the one source."""
    metric = METRICS[within.metric]
    skill = metric.skill(within.value, within.guessing)
    low, usual, high = (within.guessing + min(1, share * skill) * (metric.perfect - within.guessing) for share in kept)
    return usual, (min(low, high), max(low, high))
