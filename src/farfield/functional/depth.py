"""A segmenter's further target, which tells touching objects apart: how deep each pixel lies in its object.

A label holds the depth beside the class in one whole number, so whatever cuts, turns or stores labels keeps both.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from farfield.formats.objects import DEEPEST

STEP = 256  # more than any number of classes
WEIGHT = 2


def packed(classes: Tensor, depths: Tensor) -> Tensor:
    """`depths` run from 1 to `DEEPEST` in an object, and are 0 where the labels do not tell."""
    return torch.where(classes > 0, classes + STEP * depths, classes)


def unpacked(labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the classes, the depths from 0 to 1, and a map that is 1 where the depth is known."""
    depths = labels.clamp_min(0) // STEP
    return labels - STEP * depths, depths / DEEPEST, ((labels == 0) | (depths > 0)).float()


def probabilities_and_depth(logits: Tensor) -> Tensor:
    """From (N, classes + 1, ...) logits. Means of the results stay valid."""
    return torch.cat([logits[:, :-1].softmax(1), logits[:, -1:].sigmoid()], 1)


def depth_loss(logits: Tensor, depths: Tensor, known: Tensor) -> Tensor:
    """Binary cross-entropy with the depths as soft labels, scaled so that few objects count as much as many."""
    total = (known * F.softplus(logits.float()) - depths * logits).sum()
    return WEIGHT * total / ((depths > 0).sum() + 0.1 * depths.numel())
