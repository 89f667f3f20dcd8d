"""Where in an input the evidence for an answer lies.

A cell of a late feature map counts by how far the answer's logit would fall, to first order, if the cell were like the
input's average one. For a last map that is pooled by its mean, that is the class activation map less its mean.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from farfield.models.backbones import Joined
from farfield.models.network import Network
from farfield.models.object_crop import object_box, square_grid
from farfield.models.stage_pooling import STAGES, pool_stages

CELLS, BLUR = 64, 2.0  # along each side of a heat map; the deviation of its smoothing, in cells
Slopes = list[tuple[Tensor, Tensor]]  # (slices, C, H, W) maps, each with a logit's gradient


@torch.enable_grad()
def evidence(networks: Sequence[Network], image: Tensor, directions: Tensor) -> Tensor:
    """Return (directions, slices, CELLS, CELLS) for one input with its batch axis. Positive values speak for an answer.

    Each of the (directions, outputs) weighs the logits into the answer to explain. A picture has one slice.
    """
    heat = torch.stack([_of_network(network, image, directions) for network in networks]).mean(0)
    return gaussian_blur(heat, [13, 13], [BLUR, BLUR])


def _of_network(network: Network, image: Tensor, directions: Tensor) -> Tensor:
    if not network.backbone.stages:
        return torch.stack([_summed(each) for each in _at_input(network, image, directions)])
    slopes = _at_pooled_stages if network.architecture.pooling == "stages" else _at_last_stages
    return _placed(torch.stack([_summed(each) for each in slopes(network, image, directions)]), network, image)


def _gradients(logits: Tensor, directions: Tensor, tensors: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
    return [
        torch.autograd.grad(logits[0] @ each, tensors, retain_graph=True, materialize_grads=True) for each in directions
    ]


def _at_pooled_stages(network: Network, image: Tensor, directions: Tensor) -> list[Slopes]:
    """Only the pooling and the head are differentiated, so the backbone runs once, and forward only."""
    with torch.no_grad(), network.backbone.watching(network.stage_numbers[STAGES], after_layers=True) as stages:
        network(image)
    maps = [stages[number].detach().requires_grad_() for number in sorted(stages)]
    logits = network.classify(pool_stages(maps)).logits
    return [list(zip(maps, each, strict=True)) for each in _gradients(logits, directions, maps)]


def _at_last_stages(network: Network, image: Tensor, directions: Tensor) -> list[Slopes]:
    """The last stage alone is too coarse, and a transformer's class token has read the patches before it ends."""
    backbone = network.backbone
    with ExitStack() as stack:
        parts = backbone.body if isinstance(backbone, Joined) else [backbone]
        traces = [stack.enter_context(part.tracing(part.stages[-2:])) for part in parts]
        logits = network(image).logits
    outputs, arrangements = zip(*(each for trace in traces for each in trace.values()), strict=True)
    return [
        [
            (each.read(output), each.read(slope))
            for each, output, slope in zip(arrangements, outputs, slopes, strict=True)
        ]
        for slopes in _gradients(logits, directions, outputs)
    ]


def _at_input(network: Network, image: Tensor, directions: Tensor) -> list[Slopes]:
    """The pixels stand in for the maps of a network that shows none."""

    def by_slice(tensor: Tensor) -> Tensor:
        return tensor[0].transpose(0, 1) if network.architecture.bag else tensor

    image = image.detach().requires_grad_()
    return [[(by_slice(image), by_slice(each))] for (each,) in _gradients(network(image).logits, directions, [image])]


@torch.no_grad()
def _summed(slopes: Slopes) -> Tensor:
    """Each stage counts by its total effect, however many cells it has."""
    effects = [(slope * (maps - maps.mean((0, 2, 3), keepdim=True))).sum(1, keepdim=True) for maps, slope in slopes]
    sized = [F.interpolate(each * each[0].numel(), CELLS, mode="bilinear") for each in effects]
    return torch.stack(sized).sum(0)[:, 0]


def _placed(heat: Tensor, network: Network, image: Tensor) -> Tensor:
    """Move the heat from the crop that the backbone saw onto the whole input."""
    architecture = network.architecture
    if architecture.crop == "none":
        return heat
    if architecture.crop == "object":
        images = network.normalized(image)
        centre, half = object_box(images[0].transpose(0, 1) if architecture.bag else images)
    else:
        centre = heat.new_zeros(heat.shape[1], 2)
        half = centre[:, :1] + 1 - 2 * (architecture.size // 16) / architecture.size
    grid = (square_grid(CELLS, heat.device) - centre[:, None, None]) / half[:, None, None]
    return F.grid_sample(heat.transpose(0, 1), grid, align_corners=False).transpose(0, 1)
