"""Choosing a frozen backbone's precision by trying each on a few of the user's own pictures."""

import time

import torch
from torch import Tensor

from farfield.models.architecture import Precision
from farfield.models.bank import embed
from farfield.models.network import Network
from farfield.models.precision import forget_rounded_weights, lower_precisions

CHECKED_PICTURES, TIMED_PICTURES = 5, 2
LEAST_LIKENESS = 0.95  # see `likeness`
LEAST_SPEEDUP = 1.25  # over float32; less is not worth any rounding, and could be the timer's noise


def fastest_faithful(network: Network, images: Tensor) -> Precision:
    """The fastest precision whose features tell these pictures apart as those in float32 do."""
    if len(images) < CHECKED_PICTURES or not (precisions := lower_precisions(images.device)):
        return "float32"
    exact, usual = _timed(network, "float32", images)
    passed: dict[Precision, float] = {"float32": usual / LEAST_SPEEDUP}
    for precision in precisions:
        first, seconds = _timed(network, precision, images[:TIMED_PICTURES])
        if seconds < usual * LEAST_SPEEDUP:  # one timing only rules out what is clearly slower
            rest, later = _timed(network, precision, images[TIMED_PICTURES:])
            if likeness(torch.cat([first, rest]), exact) >= LEAST_LIKENESS:
                passed[precision] = min(seconds, later)
    forget_rounded_weights(network)
    return min(passed, key=passed.__getitem__)


def likeness(features: Tensor, exact: Tensor) -> float:
    """The mean cosine between two sets of features, once what all the pictures share is taken away."""
    ours, theirs = ((each - each.mean(0)).flatten(1) for each in (features.float(), exact.float()))
    return float(torch.cosine_similarity(ours, theirs).mean())


def in_precision(network: Network, precision: Precision) -> Network:
    """A network with a new head on the same backbone."""
    return Network(network.architecture.model_copy(update={"precision": precision}), backbone=network.backbone)


def _timed(network: Network, precision: Precision, images: Tensor) -> tuple[Tensor, float]:
    """The features, and the seconds of the quickest picture: the first also rounds the weights."""
    network, features, seconds = in_precision(network, precision), [], []
    for image in images.split(1):
        start = time.perf_counter()
        features.append(embed(network, image)[0])
        seconds.append(time.perf_counter() - start)
    return torch.cat(features), min(seconds)
