"""What is scored and deployed: one network, or the mean of several."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from farfield.functional.fourier import Blend, apply_blend
from farfield.models.network import Network, Output
from farfield.models.precision import FastPass, precision_of

STYLE_STAGE = 2


@dataclass(frozen=True)
class PredictorOutput:
    probabilities: Tensor
    features: Tensor  # (N, width), of the first network
    style: Tensor  # (N, 3 × channels): see `amplitude_bands`
    slices: Tensor | None = None  # see `Output`


def softmax(logits: Tensor) -> Tensor:
    return logits.softmax(1)


class Predictor(nn.Module):
    """The mean of the networks' answers, which `activation` makes of their logits over the temperature.

    With a `mirror_axis`, the mean also takes in each network's answer to the input flipped along that axis.
    """

    def __init__(
        self,
        networks: Sequence[Network],
        *,
        activation: Callable[[Tensor], Tensor] = softmax,
        temperature: float = 1.0,
        mirror_axis: int | None = None,
    ) -> None:
        super().__init__()
        self.networks, self.temperature, self.mirror_axis = nn.ModuleList(networks), temperature, mirror_axis
        self.activation = activation

    @property
    def members(self) -> list[Network]:
        return cast(list[Network], list(self.networks))

    @property
    def first(self) -> Network:
        return self.members[0]

    @property
    def device(self) -> torch.device:
        return self.first.mean.device

    def forward(self, images: Tensor) -> Tensor:
        outputs = self._probabilities(images, [network(images) for network in self.networks])
        return outputs[:, :-1] if self.first.architecture.depth else outputs

    @torch.no_grad()
    def read(self, images: Tensor) -> PredictorOutput:
        """Probabilities with what reports and warnings need besides, on the CPU, in each backbone's own precision."""
        if len(images) > 1 and rounds(self.members):
            fields = zip(*(vars(self.read(each)).values() for each in images.split(1)), strict=True)
            return PredictorOutput(*(torch.cat(each) for each in fields if each[0] is not None))
        images, architecture = images.to(self.device), self.first.architecture
        with FastPass(self.members) if architecture.transformers_config or architecture.frozen else nullcontext():
            output, early = self.look(images)
            probabilities = self._probabilities(images, [output, *(each(images) for each in self.members[1:])])
        style = style_of(early, len(images)) if early.ndim >= 4 else early[:, :0]
        parts = (probabilities, output.features, style, output.slices)
        return PredictorOutput(*(each.float().cpu() for each in parts if each is not None))

    @torch.no_grad()
    def read_stored(self, stored: Sequence[Tensor], style: Tensor, images: Tensor | None = None) -> PredictorOutput:
        """As `read`, from each backbone's stored features. A decoder needs the images beside its maps."""
        given = [] if images is None else [images.to(self.device)]
        outputs = [network(*given, each.to(self.device)) for network, each in zip(self.networks, stored, strict=True)]
        probabilities = self._mean([output.logits for output in outputs])
        return PredictorOutput(probabilities.cpu(), outputs[0].features.float().cpu(), style)

    def look(self, images: Tensor) -> tuple[Output, Tensor]:
        """The first network's output and its early maps, for which the input stands in if there are none."""
        with self.first.backbone.watching(style_stage(self.first)) as stages:
            output = self.first(images)
        return output, next(iter(stages.values()), images)

    def _probabilities(self, images: Tensor, outputs: list[Output]) -> Tensor:
        logits = [output.logits for output in outputs]
        if (axis := self.mirror_axis) is not None:
            logits += [network(images.flip(axis)).logits.flip(axis) for network in self.networks]
        return self._mean(logits)

    def _mean(self, logits: list[Tensor]) -> Tensor:
        return torch.stack([self.activation(each.float().contiguous() / self.temperature) for each in logits]).mean(0)


def rounds(networks: Sequence[Network]) -> bool:
    """Whether a backbone computes in a lower precision. It must then see one sample at a time.

    A batch changes the order of sums, and rounding would make that small difference a visible one.
    """
    return any(precision_of(network) != "float32" for network in networks)


def style_stage(network: Network) -> range:
    """The one stage whose maps give the style, or none in a network that has no stages."""
    return network.stage_numbers[: STYLE_STAGE + 1][-1:]


def style_of(maps: Tensor, samples: int) -> Tensor:
    """A bag has maps for each of its slices."""
    return amplitude_bands(maps).unflatten(0, (samples, -1)).mean(1)


def amplitude_bands(maps: Tensor) -> Tensor:
    """Each channel's mean amplitude at zero, low and high frequencies, on a root scale."""
    sides = tuple(maps.shape[2:])
    amplitude = apply_blend(maps, Blend())[1].permute(0, 2, 3, 1).flatten(1, 2)
    with torch.autocast(maps.device.type, enabled=False):
        return (_bands(sides, maps.device) @ amplitude / math.prod(sides)).sqrt().flatten(1)


@functools.lru_cache(16)
def _bands(sides: tuple[int, ...], device: torch.device) -> Tensor:
    radius = torch.fft.rfftfreq(sides[-1])
    for side in reversed(sides[:-1]):
        radius = torch.hypot(torch.fft.fftfreq(side)[:, None], radius.flatten())
    bands = torch.stack([radius == 0, (radius > 0) & (radius <= 0.25), radius > 0.25]).flatten(1).float()
    return (bands / bands.sum(1, keepdim=True).clamp_min(1)).to(device)
