"""Probabilities of a whole slice or volume, from those of overlapping windows."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence, Set

import torch
from torch import Tensor

from farfield.geometry.base import chunks
from farfield.geometry.sizes import pad_to
from farfield.models.predictor import Predictor, PredictorOutput

OVERLAP = 0.25
PIXELS_AT_ONCE = 200_000


def blend(predictor: Predictor, image: Tensor, size: Sequence[int]) -> PredictorOutput:
    """`image` is (1, C, H, W). Features and style are the means over its windows."""
    padded = pad_to(image, size)
    total = torch.zeros(1, predictor.first.architecture.outputs, *padded.shape[2:])
    features, style = _add_windows(total, predictor, padded, size)
    return PredictorOutput(_shares(total, image.shape[2:], predictor.first.architecture.classes), features, style)


def blend_slabs(
    predictor: Predictor, read: Callable[[int], Tensor], depth: int, size: Sequence[int], needed: Set[int]
) -> Iterator[tuple[int, PredictorOutput]]:
    """The `needed` of a volume's `depth` slices, in order. `read` gives one as (1, C, H, W).

    Only a slab as thick as a window is held, whatever the depth.
    """
    thickness, total = size[0], torch.empty(0)
    firsts = [first for first in _starts(depth, thickness) if not needed.isdisjoint(range(first, first + thickness))]
    for first, following in itertools.pairwise([*firsts, depth]):
        slab = torch.stack([read(place) for place in range(first, min(depth, first + thickness))], 2)
        extent, slab = slab.shape[3:], pad_to(slab, size)
        if not total.numel():
            total = torch.zeros(1, predictor.first.architecture.classes, *slab.shape[2:])
        features, style = _add_windows(total, predictor, slab, size)
        done = min(following - first, thickness)
        for offset in range(done):
            if first + offset in needed:
                yield first + offset, PredictorOutput(_shares(total[:, :, offset], extent), features, style)
        for offset in range(thickness):  # what the next slab shares with this one moves to the front
            total[:, :, offset] = total[:, :, offset + done] if offset + done < thickness else 0


def _add_windows(total: Tensor, predictor: Predictor, image: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Add each window's weighted probabilities to `total`, and return their mean features and style."""
    # A window knows least at its edges, so they count least.
    weight = torch.ones(())
    for side in size:
        weight = weight[..., None] * torch.minimum(torch.arange(1, side + 1), torch.arange(side, 0, -1))
    axes = zip(image.shape[2:], size, strict=True)
    parts = [[slice(start, start + side) for start in _starts(length, side)] for length, side in axes]
    features, styles = [], []
    for windows in chunks(itertools.product(*parts), max(1, PIXELS_AT_ONCE // math.prod(size))):
        output = predictor.read(torch.cat([image[:, :, *window] for window in windows]))
        for window, probabilities in zip(windows, output.probabilities, strict=True):
            total[:, :, *window] += probabilities * weight
        features.append(output.features)
        styles.append(output.style)
    return torch.cat(features).mean(0), torch.cat(styles).mean(0)


def _shares(total: Tensor, extent: Sequence[int], classes: int | None = None) -> Tensor:
    """The classes' weighted probabilities add up to the weights."""
    total = total[..., : extent[0], : extent[1]]
    return total / total[:, :classes].sum(1, keepdim=True)


def _starts(length: int, size: int) -> list[int]:
    count = math.ceil(max(0, length - size) / (size * (1 - OVERLAP))) + 1
    return [round(index * max(0, length - size) / max(1, count - 1)) for index in range(count)]
