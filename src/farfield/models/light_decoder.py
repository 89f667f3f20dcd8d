"""A small decoder of masks for a frozen backbone. Its maps say what is where, and the pixels give the edges."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from farfield.functional.depth import probabilities_and_depth

ENCODER_SIDE = 224  # the backbone sees the picture at this size at most
STAGES = slice(-3, None)
WIDE, MIDDLE, FINE, FULL = 64, 32, 16, 8  # channels on the backbone's grid, and at a quarter, half and all of the side
SUBCELLS = 4  # the backbone's maps alone give a mask with so many cells along each of theirs


def joined_stages(pyramid: list[Tensor]) -> Tensor:
    """The late stages on one grid, each normalized: (N, rows, columns, channels)."""
    stages, grid = pyramid[STAGES], pyramid[-2:][0].shape[2:]
    maps = (F.interpolate(each.float(), grid, mode="bilinear").movedim(1, -1) for each in stages)
    return torch.cat([F.layer_norm(each, each.shape[-1:]) for each in maps], -1)


def colour_statistics(images: Tensor) -> tuple[Tensor, Tensor]:
    spread, mean = torch.std_mean(images[..., ::4, ::4], (2, 3), keepdim=True)
    return mean, spread + 0.016


def local_contrast(pixels: Tensor) -> Tensor:
    """Each pixel standardized by the 20 × 20 around it, so that a faint line shows as well as a bold one."""
    detail = pixels - _surroundings(pixels)
    return detail / (_surroundings(detail.square()).sqrt() + 0.05)


def _surroundings(pixels: Tensor) -> Tensor:
    means = F.avg_pool2d(F.avg_pool2d(pixels, 4), 5, 1, 2, count_include_pad=False)
    return F.interpolate(means, scale_factor=4, mode="bilinear")


def _block(before: int, after: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(before, after, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after), nn.ReLU(inplace=True))


class LightDecoder(nn.Module):
    prior: Tensor  # the logarithm of each class's share of the pixels, which it predicts before it has learned

    def __init__(self, stage_widths: tuple[int, ...], channels: int, outputs: int, depth: bool = False) -> None:
        super().__init__()
        self.depth = depth
        self.project = nn.Linear(sum(stage_widths[STAGES]), WIDE)
        self.context = nn.Sequential(nn.BatchNorm2d(WIDE), nn.ReLU(), nn.Dropout2d(0.1), _block(WIDE, MIDDLE))
        self.coarse = nn.Sequential(nn.Conv2d(MIDDLE, outputs * SUBCELLS**2, 3, padding=1), nn.PixelShuffle(SUBCELLS))
        self.first = _block(2 * channels, FULL)
        self.stem, self.down = _block(FULL, FINE, 4, 2), _block(FINE, MIDDLE, 4, 2)
        self.hint = nn.Conv2d(outputs, MIDDLE, 1)
        self.fuse = nn.Sequential(_block(MIDDLE, MIDDLE), _block(MIDDLE, MIDDLE), nn.Conv2d(MIDDLE, FINE, 1))
        self.up = nn.Sequential(_block(FINE, FINE), nn.Conv2d(FINE, FULL * 4, 1), nn.PixelShuffle(2))
        self.out = nn.Sequential(nn.ReLU(), nn.Conv2d(FULL, outputs, 3, padding=1))
        self.register_buffer("prior", torch.zeros(outputs, 1, 1))

    def meaning(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """From `joined_stages`: features on their grid, and coarse logits."""
        features = self.context(self.project(maps.float()).permute(0, 3, 1, 2))
        return features, self.coarse(features).contiguous() + self.prior

    def detail(self, pixels: Tensor, features: Tensor, coarse: Tensor) -> Tensor:
        """Logits for standardized pixels, from `meaning` for the same place at a quarter of their side."""
        full = self.first(torch.cat([pixels, local_contrast(pixels)], 1))
        half, hints = self.stem(full), probabilities_and_depth(coarse) if self.depth else coarse.softmax(1)
        quarter = self.fuse(self.down(half) + features + self.hint(hints))
        half = half + F.interpolate(quarter, scale_factor=2, mode="bilinear")
        return self.out(self.up(half) + full).contiguous() + self.prior

    def forward(self, images: Tensor, maps: Tensor) -> Tensor:
        mean, spread = colour_statistics(images)
        quarter = [side // 4 for side in images.shape[2:]]
        meaning = (F.interpolate(each, quarter, mode="bilinear") for each in self.meaning(maps))
        return self.detail((images - mean) / spread, *meaning)
