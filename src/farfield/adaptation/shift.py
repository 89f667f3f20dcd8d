"""How far a new site has moved a model's scores, told from another mix of classes.

At a new site the order of the scores mostly survives, but they move. So the site's scores are taken to be the sources'
clusters, moved by an unknown offset, drawn closer by an unknown factor, and filled in an unknown mix. An offset moves
all samples alike, while a mix only fills some clusters more than others. Where the clusters lie apart, the data tells
the two apart. Where they merge, the priors share the difference out. A known mix and any labels are further evidence.

The posterior is sampled by Gibbs's method, in several short chains.
"""

from dataclasses import dataclass

import numpy as np

from farfield.core.random import stream
from farfield.tasks.clusters import Clusters, centred

CHAINS, ROUNDS, DISCARDED = 24, 90, 30
MOST_SAMPLES = 150  # that one chain sees: real clusters are not quite Gaussian, so more must not make it surer
# The offset's prior is Student's, in the sources' lead: most sites move little, and a few very far.
USUAL_OFFSET, OFFSET_FREEDOM = 0.25, 3
USUAL_SCALE, SCALE_DOUBT = 0.6, 0.3
NOISE_SAMPLES = 4  # the sources' noise counts as much as so many of the site's samples
UNKNOWN = -1


@dataclass(frozen=True)
class Shift:
    """The estimated shift of one contest's scores, as posterior means."""

    offset: np.ndarray  # (classes,) to take from the scores
    scale: float  # the classes' lead here over that at the sources
    spread: float  # likewise for the deviation within a class
    mix: np.ndarray  # (classes,)


def find_shift(scores: np.ndarray, sources: Clusters, prior: np.ndarray, winners: np.ndarray | None = None) -> Shift:
    """Estimate the shift from (N, classes) scores, the Dirichlet `prior` of the mix, and any known right classes.

    A label shows where its class lies. It says nothing of the mix, as people often label a few of each class.
    """
    random, classes = stream("shift"), scores.shape[1]
    winners = np.full(len(scores), UNKNOWN) if winners is None else winners
    labelled, free = np.flatnonzero(winners != UNKNOWN), np.flatnonzero(winners == UNKNOWN)
    rows = np.stack(
        [np.r_[labelled, random.permutation(free)[: max(MOST_SAMPLES, 5 * classes)]] for _ in range(CHAINS)]
    )
    # From here on the sources' lead is 1, and the first axis runs over the chains.
    seen, usual_noise = (centred(scores)[rows] - sources.centre) / sources.lead, sources.noise / sources.lead**2 + 1e-6
    count, mean, axes = rows.shape[1], seen.mean(1), centred(np.eye(classes))
    offset, mix = mean * random.random((CHAINS, 1)), np.tile(prior / prior.sum(), (CHAINS, 1))
    scale, noise, doubt = (np.full((CHAINS, 1), each) for each in (USUAL_SCALE, usual_noise, USUAL_OFFSET**2))
    draws = []
    for _ in range(ROUNDS):
        odds = (seen - offset[:, None]) * (scale / noise)[:, None] + np.log(mix + 1e-30)[:, None]
        drawn = (odds + random.gumbel(size=odds.shape)).argmax(2)
        drawn[:, : len(labelled)] = winners[labelled]
        places = axes[drawn]
        mix = random.gamma(prior + (places[:, len(labelled) :] + 1 / classes).sum(1).clip(0))
        mix /= mix.sum(1, keepdims=True)

        # The scale with the offset integrated out, and then the offset: both are normal, given the classes.
        middle, of_mean = places.mean(1), noise / count + doubt
        apart = places - middle[:, None]
        precision = _total(apart**2) / noise + _total(middle**2) / of_mean + 1 / SCALE_DOUBT**2
        pull = _total(apart * seen) / noise + _total(middle * mean) / of_mean + USUAL_SCALE / SCALE_DOUBT**2
        scale = abs(random.normal(pull / precision, precision**-0.5))
        wobble = centred(random.normal(size=mean.shape)) * np.sqrt(doubt * noise / count / of_mean)
        offset = (mean - scale * middle) * doubt / of_mean + wobble

        missed = _total((seen - offset[:, None] - scale[:, None] * places) ** 2)
        freedom = (count + NOISE_SAMPLES) * (classes - 1)
        noise = (missed + NOISE_SAMPLES * (classes - 1) * usual_noise) / random.chisquare(freedom, (CHAINS, 1))
        squares = OFFSET_FREEDOM * USUAL_OFFSET**2 + _total(offset**2)
        doubt = squares / random.chisquare(OFFSET_FREEDOM + classes - 1, (CHAINS, 1))
        draws.append((offset, scale, np.sqrt(noise / usual_noise), mix))
    offset, scale, spread, mix = (np.mean(each, (0, 1)) for each in zip(*draws[DISCARDED:], strict=True))
    return Shift(sources.lead * offset, scale.item(), spread.item(), mix)


def _total(values: np.ndarray) -> np.ndarray:
    """For each chain, as a column."""
    return values.reshape(CHAINS, -1).sum(1, keepdims=True)
