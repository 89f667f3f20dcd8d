"""What training and prediction may ask of a geometry. It knows nothing of what is predicted."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from farfield.core.settings import AugmentSettings
from farfield.data.cache import CachedSample
from farfield.data.decoder import SampleInfo
from farfield.data.preprocessing import Preprocessing
from farfield.functional.random import to_device
from farfield.geometry.augmentation import DRAWS, augment
from farfield.geometry.batches import Batch
from farfield.geometry.sizes import padding
from farfield.models.predictor import Predictor, PredictorOutput

SCORING_BATCH = 32
Item = TypeVar("Item")
Distance = Callable[[np.ndarray], np.ndarray]  # from (N, k) styles to their distances from the sources'
Focus = Callable[[], np.ndarray | None]  # draws a place (slice, row, column) that a window should show, or none


@dataclass(frozen=True)
class Image:
    """A decoded sample."""

    name: str
    info: SampleInfo
    pixels: np.ndarray  # (slices, rows, columns, channels)
    wanted: slice = field(default_factory=lambda: slice(None))  # the slices to predict; the others are their context


@dataclass(frozen=True)
class Window:
    """The part of a sample that a training input shows."""

    region: tuple[slice, ...]  # of the sample
    shape: list[int]  # of that region at the model's scale
    size: tuple[int, ...]  # of the input, which is padded if the region is smaller

    def fitted(self, values: np.ndarray, *, outside: int) -> Tensor:
        """Whole numbers, one for each pixel of the region, on the input's grid."""
        fitted = torch.from_numpy(values if len(self.shape) == 3 else values[0])
        if list(fitted.shape) != self.shape:
            fitted = F.interpolate(fitted[None, None].float(), self.shape, mode="nearest-exact")[0, 0]
        amounts = padding(self.shape, self.size)
        return (F.pad(fitted, amounts, value=outside) if any(amounts) else fitted).short()


class Geometry(ABC):
    augments = True

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing

    def prepare(self, entries: Sequence[CachedSample]) -> list[CachedSample]:
        return self.preprocessing.prepare(entries)

    def settled(
        self,
        predictor: Predictor,
        name: str,
        info: SampleInfo,
        read: Callable[[], np.ndarray],
        distance: Distance | None = None,
    ) -> SampleInfo:
        """Return the info with the sample's scale decided, where that is open. `read` gives its pixels."""
        return info

    def at_settled_scales(
        self, predictor: Predictor, entries: Sequence[CachedSample], distance: Distance | None = None
    ) -> list[CachedSample]:
        return [replace(e, info=self.settled(predictor, e.sample.name, e.info, e.read, distance)) for e in entries]

    def seconds_to_prepare(self, entries: Sequence[CachedSample]) -> float:
        """An estimate, where `prepare` computes much."""
        return 0

    def count_inputs(self, entries: Sequence[CachedSample], *, slices: int | None = None) -> int:
        """How many inputs of the network cover the entries once."""
        return len(entries)

    @abstractmethod
    def cut(
        self, entry: CachedSample, random: np.random.Generator, focus: Focus
    ) -> tuple[np.ndarray | Tensor, Window | None]:
        """One training input, channels last, and its window unless it shows the whole sample."""

    def all_inputs(self, entries: Sequence[CachedSample], where: torch.device, room: float) -> Tensor | None:
        """Every entry's training input on the device, if `cut` always gives the same and they fit in `room` bytes."""
        return None

    def draws(self, entry: CachedSample, random: np.random.Generator) -> np.ndarray:
        """The random numbers that augment one input."""
        return random.random(DRAWS, dtype=np.float32)

    def augment(self, batch: Batch, draws: Tensor, settings: AugmentSettings) -> Batch:
        if not self.augments:
            return batch
        scans = self.preprocessing.takes_scans
        return augment(batch, draws, settings, colour=self.preprocessing.channels == 3 and not scans, scans=scans)

    @abstractmethod
    def apply(self, predictor: Predictor, images: Iterable[Image]) -> Iterator[Iterable[PredictorOutput]]:
        """For each image, the output for each wanted slice, with no batch axis and on the slice's own grid.

        A picture that is too large for one output gives several: bands of its rows, from the top down.
        """

    def steps_in_words(self) -> tuple[list[str], list[str]]:
        """What `apply` does to a scan before and after the network, for those who deploy without Farfield."""
        return [], []

    def apply_to_cached(
        self, predictor: Predictor, entries: Sequence[CachedSample], *, slices: int | None = None
    ) -> Iterator[Iterable[PredictorOutput]]:
        images = (Image(each.sample.name, each.info, each.read(), some_slices(each.info, slices)) for each in entries)
        return self.apply(predictor, images)


def some_slices(info: SampleInfo, most: int | None) -> slice:
    stride = math.ceil(info.shape[0] / most) if most else 1
    return slice(stride // 2, None, stride)


def as_input(arrays: np.ndarray | Tensor, device: torch.device | str = "cpu") -> Tensor:
    """Cached samples, channels last, to the network's float input. Bytes travel to the device before they grow."""
    tensor = to_device(torch.as_tensor(arrays), device).movedim(-1, 1)
    return tensor / 255 if tensor.dtype == torch.uint8 else tensor.float()


def stacked(inputs: Iterable[np.ndarray | Tensor]) -> Tensor:
    """What `cut` gave, as one batch for `as_input`. Bytes stay bytes, unless some of the inputs were resampled."""
    tensors = [torch.as_tensor(each) for each in inputs]
    if len({each.dtype for each in tensors}) > 1:
        tensors = [each / 255 if each.dtype == torch.uint8 else each for each in tensors]
    return torch.stack(tensors)


def chunks(items: Iterable[Item], size: int = SCORING_BATCH) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk
