"""Whole pictures as inputs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from farfield.data.cache import CachedSample
from farfield.geometry.base import Focus, Geometry, Image, as_input, chunks
from farfield.models.predictor import Predictor, PredictorOutput


class WholePictures(Geometry):
    def cut(self, entry: CachedSample, random: np.random.Generator, focus: Focus) -> tuple[np.ndarray, None]:
        return self._input(entry), None

    def _input(self, entry: CachedSample) -> np.ndarray:
        return entry.read()[0]

    def input_of(self, pixels: np.ndarray) -> Tensor:
        """The network's input for one decoded sample, as a batch of one."""
        return as_input(pixels)

    def slabs(self, count: int) -> list[slice]:
        """The sample's slices that make up each slice of the input."""
        return [slice(0, 1)]

    def all_inputs(self, entries: Sequence[CachedSample], where: torch.device, room: float) -> Tensor | None:
        if len(entries) * self._input(entries[0]).nbytes > room:
            return None
        parts = (np.stack([self._input(replace(each, held=None)) for each in chunk]) for chunk in chunks(entries, 256))
        return torch.cat([torch.from_numpy(part).to(where) for part in parts])

    def apply(self, predictor: Predictor, images: Iterable[Image]) -> Iterator[Iterable[PredictorOutput]]:
        for chunk in chunks(images):
            pixels = np.concatenate([image.pixels for image in chunk])
            yield from by_sample(predictor.read(as_input(pixels, predictor.device)))


def by_sample(batch: PredictorOutput) -> Iterator[list[PredictorOutput]]:
    return ([PredictorOutput(*each)] for each in zip(batch.probabilities, batch.features, batch.style, strict=True))
