"""The losses of FNN, CFNN and the U-Net."""

import torch
import torch.nn.functional as F
from torch import Tensor

from farfield.core.settings import IGNORED


def feature_norm_loss(features: Tensor, *, gamma: float = 0.05, delta_r: float = 1.0) -> Tensor:
    """Pull each sample's feature norm towards itself plus `delta_r`. `features` is (N, ...).

    The value is always `gamma * delta_r ** 2`, since the goal moves with the norm. The gradient is not zero.

    Example:
        loss = cross_entropy(classifier(features), labels) + feature_norm_loss(features)
    """
    norm = at_least_float32(features).flatten(1).norm(dim=1)
    return gamma * (norm - norm.detach() - delta_r).square().mean()


def mimicry_loss(logits: Tensor, peer_logits: Tensor) -> Tensor:
    """Return KL(peer ‖ own), summed over the classes (axis 1) and averaged over the rest. The peer gets no gradient.

    Both are (N, classes) or (N, classes, H, W).

    Example:
        loss = cross_entropy(first(images), labels) + mimicry_loss(first(images), second(images))
    """
    own = at_least_float32(logits).log_softmax(1)
    peer = at_least_float32(peer_logits).detach().log_softmax(1)
    return F.kl_div(own, peer, log_target=True, reduction="none").sum(1).mean()


def dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """One minus the soft Dice of the foreground classes, over the whole batch: most windows hold no lesion."""
    classes = torch.arange(1, logits.shape[1], device=logits.device).view(1, -1, *[1] * (logits.ndim - 2))
    reference = labels[:, None] == classes
    predicted = at_least_float32(logits).contiguous().softmax(1)[:, 1:] * (labels != IGNORED)[:, None]
    axes = (0, *range(2, logits.ndim))
    return 1 - ((2 * (predicted * reference).sum(axes) + 1) / (predicted.sum(axes) + reference.sum(axes) + 1)).mean()


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
