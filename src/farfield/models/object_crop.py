"""A crop around what stands out in a picture, so that its size and place no longer differ between sites."""

import torch
import torch.nn.functional as F
from torch import Tensor

CELLS = 28  # along each side of the grid on which the object is sought
NEAR = 0.5  # the reach from the oddest place, where the picture runs from -1 to 1
WIDER, NARROWEST = 2.6, 0.25  # the crop's side over the object's; its least share of the picture's side


def object_crop(images: Tensor, side: int) -> Tensor:
    """From (N, C, H, W) to (N, C, side, side)."""
    centre, half = object_box(images)
    with torch.autocast(images.device.type, enabled=False):
        grid = centre[:, None, None] + half[:, None, None] * square_grid(side, images.device)
        edge = 1 - 1 / images.shape[-1]  # repeats the border
        return F.grid_sample(images, grid.clamp(-edge, edge), align_corners=False)


def object_box(images: Tensor) -> tuple[Tensor, Tensor]:
    """The (N, 2) centre and (N, 1) half side of a square around the patch whose colour lies farthest from the mean."""
    with torch.autocast(images.device.type, enabled=False):
        colours = F.avg_pool2d(F.interpolate(images, 8 * CELLS, mode="bilinear"), 8)
        oddness = F.avg_pool2d((colours - colours.mean((2, 3), keepdim=True)).square().sum(1, keepdim=True), 3, 1, 1)
        places = square_grid(CELLS, images.device).flatten(0, 1)
        oddest = places[F.avg_pool2d(oddness, 3, 1, 1).flatten(1).argmax(1)]
        near = oddness.flatten(1) * (-(places - oddest[:, None]).square().sum(-1) / (2 * NEAR**2)).exp() + 1e-12
        inside = (4 * near / near.amax(1, keepdim=True) - 1).clamp(0.0, 1.0)
        half = (WIDER * inside.mean(1, keepdim=True).sqrt()).clamp(NARROWEST, 1.0)
        return (inside @ places / inside.sum(1, keepdim=True)).clamp(half - 1, 1 - half), half


def square_grid(side: int, device: torch.device) -> Tensor:
    """(side, side, 2): each cell's centre as (x, y), from -1 to 1."""
    steps = (2 * torch.arange(side, device=device) + 1) / side - 1
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
