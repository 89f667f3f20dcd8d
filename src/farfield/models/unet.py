"""A 2D U-Net (Ronneberger, Fischer and Brox, 2015) with batch norm, for windows of any size."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from farfield.models.backbones import Backbone, conv_block


def unet(channels: int, widths: Sequence[int]) -> Backbone:
    """Stage k is the block after the k-th downsampling."""
    return Backbone(UNet(channels, widths), [f"down.{level}" for level in range(len(widths))])


class UNet(nn.Module):
    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList(_double_conv(before, after) for before, after in pairwise([channels, *widths]))
        self.up = nn.ModuleList(_double_conv(fine + coarse, fine) for coarse, fine in pairwise(reversed(widths)))

    def forward(self, maps: Tensor) -> Tensor:
        skips = []
        for level, block in enumerate(self.down):
            maps = block(F.max_pool2d(maps, 2) if level else maps)
            skips.append(maps)
        for block, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            maps = block(torch.cat([skip, F.interpolate(maps, size=skip.shape[2:])], dim=1))
        return maps


def _double_conv(channels_in: int, channels_out: int) -> nn.Sequential:
    return nn.Sequential(*conv_block(channels_in, channels_out), *conv_block(channels_out, channels_out))
