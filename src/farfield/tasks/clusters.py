"""Where a model's scores lie for each true class, on samples that did not teach it.

A contest is a set of answers of which one is right: all the classes, or one label's "no" and "yes". Its scores are
the answers' logits, less their mean. Each class is taken to lie along its own axis, equally far out.
"""

from typing import Self

import numpy as np

from farfield.storage.records import Stored

LEAST_OF_A_CLASS = 2


class Clusters(Stored):
    """Where the scores of one contest lie for each true answer."""

    centre: list[float]  # the mean of the classes' mean scores
    lead: float  # of a sample's own class over the others, on average
    noise: float  # the variance of a score within a class
    shares: list[float]  # of the classes among the samples

    @classmethod
    def of(cls, scores: np.ndarray, winners: np.ndarray) -> Self | None:
        """Measure the clusters from (N, classes) scores and each sample's right class.

        Return None if the right class does not lead.
        """
        classes = scores.shape[1]
        counted = (winners >= 0) & (winners < classes) & np.isfinite(scores).all(1)
        scores, counts = centred(scores[counted]), np.bincount(winners[counted], minlength=classes)
        winners, present = winners[counted], np.flatnonzero(counts >= LEAST_OF_A_CLASS)
        if len(present) < 2:
            return None
        means, axes = np.stack([scores[winners == each].mean(0) for each in present]), centred(np.eye(classes))
        apart = axes[present] - axes[present].mean(0)
        if (lead := (apart * means).sum() / np.square(apart).sum()) <= 0:
            return None
        centre = (means - lead * axes[present]).mean(0)
        noise = np.square(scores - centre - lead * axes[winners]).sum(1).mean() / (classes - 1)
        return cls(centre=centre.tolist(), lead=lead, noise=noise, shares=(counts / counts.sum()).tolist())

    @classmethod
    def guessed(cls, scores: np.ndarray) -> Self:
        """Guess the clusters from a site's own (N, classes) scores, for a model that stores none.

        Half of their spread is taken for noise.
        """
        classes, spread = scores.shape[1], centred(scores).var(0).sum() + 1e-12
        lead, noise = np.sqrt(spread * classes / (classes - 1)), spread / 2 / (classes - 1)
        return cls(centre=[0] * classes, lead=lead, noise=noise, shares=[1 / classes] * classes)


def centred(scores: np.ndarray) -> np.ndarray:
    return scores - scores.mean(-1, keepdims=True, dtype=np.float64)
