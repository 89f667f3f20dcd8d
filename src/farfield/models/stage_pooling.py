"""Features for things that fill little of a picture, which a backbone's own pooling averages away."""

import torch
from torch import Tensor

from farfield.models.object_crop import square_grid

STAGES = slice(-3, None)
CENTRE = 0.4  # the deviation of the weights, where the picture runs from -1 to 1


def pool_stages(pyramid: list[Tensor]) -> Tensor:
    """Of each late stage, the extremes and a mean that favours the centre; of the last, where things lie."""
    parts = []
    with torch.autocast(pyramid[0].device.type, enabled=False):
        for maps in pyramid[STAGES]:
            places = square_grid(maps.shape[-1], maps.device).flatten(0, 1)
            cells = maps.float().flatten(2)
            cells = cells - cells.mean(1, keepdim=True)
            lengths = torch.linalg.vector_norm(cells, dim=1, keepdim=True)  # torch's own `std` is many times slower
            cells = cells / (lengths / (cells.shape[1] - 1) ** 0.5 + 1e-5)
            weights = (-places.square().sum(1) / (2 * CENTRE**2)).softmax(0)
            parts += [cells @ weights, cells.amax(2), cells.amin(2)]
        return torch.cat([*parts, (cells @ places).flatten(1) / len(places)], 1)


def pooled_width(stage_widths: tuple[int, ...]) -> int:
    return 3 * sum(stage_widths[STAGES]) + 2 * stage_widths[-1]
