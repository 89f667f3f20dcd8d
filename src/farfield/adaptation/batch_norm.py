"""Batch-norm statistics, blended with the new site's (Schneider et al., NeurIPS 2020)."""

from collections import deque
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from farfield.adaptation.site import MOST_SLICES, SiteModel
from farfield.models.predictor import Predictor

SITE_SHARE = 0.5  # the site's statistics alone would also carry its mix of classes
LEAST_SAMPLES, MOST_SAMPLES = 32, 256


def layers(predictor: Predictor) -> list[nn.BatchNorm2d | nn.BatchNorm3d]:
    """Return the batch-norm layers that may change. Those of a frozen backbone may not, as other models share it."""
    return [
        layer
        for network in predictor.networks
        if not network.architecture.frozen  # type: ignore[union-attr]
        for layer in network.modules()
        if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d) and layer.track_running_stats
    ]


def blend_batch_norm(model: SiteModel) -> None:
    """Blend each batch-norm layer's statistics with the site's.

    Each layer is blended before it acts, so the deeper ones measure the input that they will get.
    """
    entries = model.entries
    entries = entries[: min(MOST_SAMPLES, max(LEAST_SAMPLES, len(entries) // 3))]
    with ExitStack() as hooks:
        for layer in layers(model.predictor):
            hooks.enter_context(layer.register_forward_pre_hook(_Blend(layer)))
        for slices in model.task.geometry.apply_to_cached(model.predictor, entries, slices=MOST_SLICES):
            deque(slices, maxlen=0)
    model.forget_features()


class _Blend:
    def __init__(self, layer: nn.BatchNorm2d | nn.BatchNorm3d) -> None:
        assert layer.running_mean is not None and layer.running_var is not None
        self.live = layer.running_mean, layer.running_var
        self.sources = [each.clone() for each in self.live]
        self.mean, self.variance = (torch.zeros_like(each) for each in self.live)
        self.count = 0

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        maps = inputs[0].float().flatten(2, -2)  # the slices of 3D maps become further rows
        mean = maps.mean((0, 2, 3))
        variance = (maps - mean[:, None, None]).square_().mean((0, 2, 3))
        self.count += len(maps)
        share, gap = len(maps) / self.count, mean - self.mean
        self.variance = self.variance.lerp(variance, share) + share * (1 - share) * gap**2
        self.mean = self.mean + share * gap
        for live, theirs, ours in zip(self.live, self.sources, (self.mean, self.variance), strict=True):
            live.copy_(theirs.lerp(ours, SITE_SHARE))
