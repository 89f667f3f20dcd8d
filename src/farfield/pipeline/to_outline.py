"""Which of a data set's unlabelled pictures would teach a segmenter most, if someone outlined them."""

import time
from collections.abc import Sequence

import numpy as np

from farfield.core.random import stream
from farfield.data.dataset import Sample
from farfield.pipeline.model import Model
from farfield.tasks.outcomes import Answer, Outcome

LEAST_LOOKED_AT = 8
UNSURE = 0.9 * 255  # a pixel of the background with less confidence than this might belong to an object


def worth_outlining(
    model: Model, unlabelled: Sequence[Sample], known: Sequence[Outcome], seconds: float
) -> list[Sample]:
    """Return those that there was time to look at, the most useful first. `known` are of outlined pictures.

    Each in turn is the one that the model doubts most and that is least like any outlined or ranked before it.
    """
    deadline, seen = time.monotonic() + seconds, []
    shuffled = [unlabelled[place] for place in stream("outlining").permutation(len(unlabelled))]
    for sample, _, answer in model.run(shuffled[: model.task.ranked_unlabelled], lambda sample, problem: None):
        seen.append((sample, answer.features, doubt_of(answer)))
        if len(seen) >= LEAST_LOOKED_AT and time.monotonic() > deadline:
            break
    if not seen:
        return []
    samples, features, doubts = zip(*seen, strict=True)
    order = farthest_first(np.array(features), np.array([each.features for each in known]), np.array(doubts))
    return [samples[place] for place in order]


def doubt_of(answer: Answer) -> float:
    """The mean chance that a pixel's class is wrong, over what was found or nearly found."""
    assert answer.confidence is not None
    open_pixels = (answer.values > 0) | (answer.confidence < UNSURE)
    return float(1 - answer.confidence[open_pixels].mean() / 255) if open_pixels.any() else 0


def farthest_first(features: np.ndarray, known: np.ndarray, doubts: np.ndarray) -> list[int]:
    """The rows of `features` in order. One that is not doubted at all can still come early by being unlike the rest."""
    gaps = np.min([np.linalg.norm(features - each, axis=1) for each in known], axis=0)
    weights, order = doubts + doubts.mean() + 1e-6, list[int]()
    for _ in features:
        worth = gaps * weights
        worth[order] = -1
        order.append(int(worth.argmax()))
        gaps = np.minimum(gaps, np.linalg.norm(features - features[order[-1]], axis=1))
    return order
