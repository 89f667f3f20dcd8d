"""A whole scan as one input: a bag of slices, whose features the network pools."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from farfield.data.cache import CachedSample
from farfield.geometry.base import Image, as_input
from farfield.geometry.sizes import resize
from farfield.geometry.stored import StoredFeatures
from farfield.geometry.whole import WholePictures
from farfield.models.network import Network, pool_slices
from farfield.models.predictor import Predictor, PredictorOutput


class Bags(WholePictures):
    def slabs(self, count: int) -> list[slice]:
        """Equal parts of a scan that leave out none of its slices. A short scan repeats some."""
        wanted = self.preprocessing.windows.slices
        ends = np.arange(wanted + 1) * count // wanted
        return [slice(start, max(start + 1, stop)) for start, stop in pairwise(ends)]

    def bag(self, pixels: np.ndarray) -> np.ndarray:
        """(slices, rows, columns, channels), at the model's size."""
        means = np.stack([pixels[slab].mean(0, dtype=np.float32) for slab in self.slabs(len(pixels))])
        return resize(as_input(means), list(self.preprocessing.window[1:])).movedim(1, -1).half().numpy()

    def _input(self, entry: CachedSample) -> np.ndarray:
        return self.bag(entry.read())

    def input_of(self, pixels: np.ndarray) -> Tensor:
        return as_input(self.bag(pixels)[None])

    def apply(self, predictor: Predictor, images: Iterable[Image]) -> Iterator[Iterable[PredictorOutput]]:
        """An output's `slices` are the indices of the scan's own, from the one that mattered most."""
        for image in images:
            output = predictor.read(self.input_of(image.pixels))
            assert output.slices is not None
            middles = torch.tensor([(slab.start + slab.stop) // 2 for slab in self.slabs(len(image.pixels))])
            order = _by_effect(predictor.first, output.slices[0].to(predictor.device), middles)
            yield [PredictorOutput(output.probabilities[0], output.features[0], output.style[0], order)]

    def steps_in_words(self) -> tuple[list[str], list[str]]:
        count, *sides = self.preprocessing.window
        slabs = f"Of n slices, average those from i*n//{count} up to (i+1)*n//{count}, or take the first of them alone"
        sizing = f"Resize each to {sides[0]}x{sides[1]} bilinearly with antialiasing, and stack them as NCDHW."
        return [f"{slabs}, for each i below {count}.", sizing], []


class StoredBags(StoredFeatures, Bags):
    def pictures(self, entries: Sequence[CachedSample]) -> Tensor:
        return as_input(np.stack([self.bag(entry.read()) for entry in entries]))


@torch.no_grad()
def _by_effect(network: Network, features: Tensor, places: Tensor) -> Tensor:
    """The distinct `places` of (slices, width) features, by how far the logits move when each is left out."""
    distinct = places.unique()
    if len(distinct) < 2:
        return distinct
    bags = [features, *(features[places != each] for each in distinct)]
    logits = F.linear(network.neck(torch.cat([pool_slices(each[None]) for each in bags])), network.head.weight)
    return distinct[(logits[1:] - logits[0]).norm(dim=1).argsort(descending=True, stable=True).cpu()]
