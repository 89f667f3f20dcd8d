"""Windows in two or three dimensions: drawn at random for training, and blended for prediction."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from farfield.core.random import stream
from farfield.data.cache import CachedSample
from farfield.data.decoder import SampleInfo
from farfield.data.preprocessing import SAME_SPACING, Preprocessing
from farfield.geometry import field
from farfield.geometry.augmentation import FLIP_DRAW
from farfield.geometry.base import Distance, Focus, Geometry, Image, Window, as_input
from farfield.geometry.sizes import pad_to, resize, taps
from farfield.geometry.sliding_window import OVERLAP, blend, blend_slabs
from farfield.models.predictor import Predictor, PredictorOutput

VALUES_AT_ONCE = 2**25  # of a picture's output; a larger one is predicted in bands
MOST_TILES = 600


class Windows(Geometry):
    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing)
        self.size, self.dimensions = preprocessing.window, preprocessing.windows.dimensions

    def _zoom(self, info: SampleInfo, name: str) -> np.ndarray:
        """Across the slices, and along their rows and columns."""
        thickness = self.preprocessing.windows.thickness
        across = info.spacing[0] / thickness if info.spacing and thickness else 1
        return np.array([1 if abs(across - 1) < SAME_SPACING else across, *self.preprocessing.zoom(info, name)])

    def settled(
        self,
        predictor: Predictor,
        name: str,
        info: SampleInfo,
        read: Callable[[], np.ndarray],
        distance: Distance | None = None,
    ) -> SampleInfo:
        return field.settled(self.preprocessing, predictor, name, info, read, distance)

    def shows_whole(self, info: SampleInfo, name: str) -> bool:
        """Whether a picture is resized to one window."""
        return self.preprocessing.windows.whole and not self.preprocessing.fineness(info, name)

    def tiles(self, entries: Sequence[CachedSample]) -> Iterator[tuple[int, CachedSample]]:
        """Labelled pictures in parts that each fill one window, with their picture's place among the entries.

        Where there would be very many, each picture gives an even share of them.
        """
        for place, entry in enumerate(entries):
            if self.shows_whole(entry.info, entry.sample.name):
                yield place, entry
                continue
            extent = entry.info.shape[2:]
            span = np.clip(np.rint(self.size / self._zoom(entry.info, entry.sample.name)[1:]), 1, extent).astype(int)
            starts = (np.linspace(0, a - b, math.ceil(a / b)).astype(int) for a, b in zip(extent, span, strict=True))
            corners = stream("tiles", entry.info.digest).permutation(list(itertools.product(*starts)))
            for top, left in corners[: math.ceil(MOST_TILES / len(entries))].tolist():
                yield place, entry.part(slice(top, top + int(span[0])), slice(left, left + int(span[1])))

    def count_inputs(self, entries: Sequence[CachedSample], *, slices: int | None = None) -> int:
        def windows(entry: CachedSample) -> int:
            count, _, *extent = entry.info.shape
            depth, *area = self._zoom(entry.info, entry.sample.name) * [count, *extent]
            layers = math.ceil(depth / self.size[0]) if self.dimensions == 3 else min(count, slices or count)
            return layers * math.ceil(np.prod(area) / math.prod(self.size[-2:]))

        return sum(map(windows, entries))

    def cut(self, entry: CachedSample, random: np.random.Generator, focus: Focus) -> tuple[Tensor, Window]:
        size, zoom = np.array((1, *self.size)[-3:]), self._zoom(entry.info, entry.sample.name)
        extent, own = np.delete(entry.info.shape, 1), slice(-self.dimensions, None)
        span = np.clip(np.rint(size / zoom), 1, extent).astype(int)
        centre = random.integers(extent)
        if (place := focus()) is not None:
            centre[:] = place
            centre[own] += random.integers(-span[own] // 3, span[own] // 3 + 1)
        corner = np.clip(centre - span // 2, 0, extent - span).tolist()
        region = tuple(slice(start, start + length) for start, length in zip(corner, span.tolist(), strict=True))
        shape = np.where(span < extent, size, np.clip(np.rint(span * zoom), 1, size)).astype(int).tolist()[own]
        if self.dimensions == 3:
            pixels = entry.read("image", region)
            image = torch.stack([_mixed(pixels, each, shape[1:]) for each in taps(len(pixels), shape[0])], 2)
        else:
            places = self._with_neighbours(corner[0], entry.info.shape[0])
            pixels = entry.read("image", (slice(places[0], places[-1] + 1), *region[1:]))
            if pixels.dtype == np.uint8 and len(places) == 1 and pixels.shape[1:3] == tuple(shape) == self.size:
                return torch.from_numpy(pixels[0]), Window(region, shape, self.size)
            image = resize(_as_channels(pixels[np.subtract(places, places[0])]), shape)
        return pad_to(image, self.size)[0].movedim(0, -1), Window(region, shape, self.size)

    def _with_neighbours(self, index: int, count: int) -> list[int]:
        """The first and the last slice stand in for those beyond them."""
        reach = self.preprocessing.windows.slices // 2
        return [min(max(place, 0), count - 1) for place in range(index - reach, index + reach + 1)]

    def draws(self, entry: CachedSample, random: np.random.Generator) -> np.ndarray:
        draws = super().draws(entry, random)
        if entry.info.sagittal:  # such a slice has no left and right to swap
            draws[FLIP_DRAW] = 1
        return draws

    def apply(self, predictor: Predictor, images: Iterable[Image]) -> Iterator[Iterable[PredictorOutput]]:
        return (self._slices(predictor, image) for image in images)

    def steps_in_words(self) -> tuple[list[str], list[str]]:
        windows, spacing = self.preprocessing.windows, self.preprocessing.spacing
        after = ["Resample the probabilities linearly to the input's own grid, and undo any change of its orientation."]
        before = [f"Resample slices to {spacing} mm."]
        if windows.dimensions == 3:
            before.append(f"Resample across the slices to {windows.thickness} mm, and stack them as NCDHW.")
        elif windows.slices > 1:
            before.append(
                f"Stack each slice amid its {windows.slices - 1} neighbours as channels, slice after slice; "
                "the first and the last stand in for those beyond them."
            )
        before.append(f"Cut {'x'.join(map(str, self.size))} windows that overlap by {OVERLAP:.0%}.")
        before.append("Pad what is smaller than a window at its far ends, by repeating the edge.")
        blending = "Average the windows with weights that fall linearly from their middle, and cut off any padding."
        return before, [blending, *after]

    def _slices(self, predictor: Predictor, image: Image) -> Iterator[PredictorOutput]:
        count, *extent = image.pixels.shape[:3]
        depth, *shape = np.rint(self._zoom(image.info, image.name) * [count, *extent]).clip(1).astype(int).tolist()
        values = max(math.prod(extent), math.prod(shape)) * predictor.first.architecture.outputs
        bands = 1 if image.info.spacing else math.ceil(values / VALUES_AT_ONCE)
        if bands > 1 and shape[0] > 2 * self.size[0]:
            yield from self._by_bands(predictor, image.pixels, shape, bands)
            return
        if self.dimensions == 3:
            outputs = self._by_slabs(predictor, image, depth, shape)
        else:
            inputs = (image.pixels[self._with_neighbours(index, count)] for index in range(count)[image.wanted])
            outputs = (blend(predictor, resize(_as_channels(each), shape), self.size) for each in inputs)
        for output in outputs:
            if bands == 1:
                yield replace(output, probabilities=resize(output.probabilities, extent)[0])
            else:
                yield from _enlarged_in_bands(output, extent, bands)

    def _by_bands(
        self, predictor: Predictor, pixels: np.ndarray, shape: list[int], count: int
    ) -> Iterator[PredictorOutput]:
        """Each band is predicted with a margin, so that none of its rows lies at the edge of what the model sees."""
        rows, columns = pixels.shape[1:3]
        margin = math.ceil(OVERLAP * self.size[0] * rows / shape[0])
        for top, bottom in itertools.pairwise(np.unique(np.linspace(0, rows, count + 1).astype(int)).tolist()):
            start = max(0, top - margin)
            part = pixels[:, start : bottom + margin]
            scaled = [max(1, round(part.shape[1] * shape[0] / rows)), shape[1]]
            output = blend(predictor, resize(as_input(part), scaled), self.size)
            probabilities = resize(output.probabilities, [part.shape[1], columns])[0, :, top - start : bottom - start]
            yield replace(output, probabilities=probabilities)

    def _by_slabs(self, predictor: Predictor, image: Image, depth: int, shape: list[int]) -> Iterator[PredictorOutput]:
        """The model sees `depth` slices. Each of the scan's own is mixed from the nearest of those, as they finish."""
        there, back = taps(len(image.pixels), depth), taps(depth, len(image.pixels))[image.wanted]
        needed = {place for each in back for place in each}
        finished = blend_slabs(predictor, lambda at: _mixed(image.pixels, there[at], shape), depth, self.size, needed)
        held: dict[int, PredictorOutput] = {}
        for weights in back:
            held = {place: output for place, output in held.items() if place >= min(weights)}
            while max(weights) not in held:
                place, output = next(finished)
                held[place] = output
            mixed = torch.stack([weight * held[place].probabilities for place, weight in weights.items()]).sum(0)
            yield replace(held[max(weights)], probabilities=mixed)


def _enlarged_in_bands(output: PredictorOutput, extent: list[int], count: int) -> Iterator[PredictorOutput]:
    tall = resize(output.probabilities, [extent[0], output.probabilities.shape[-1]])
    for band in tall.chunk(count, 2):
        yield replace(output, probabilities=resize(band, [band.shape[2], extent[1]])[0])


def _as_channels(slices: np.ndarray) -> Tensor:
    """(1, slices × channels, rows, columns)."""
    return as_input(np.concatenate(list(slices), axis=-1)[None])


def _mixed(pixels: np.ndarray, weights: dict[int, float], shape: list[int]) -> Tensor:
    """A weighted sum of slices, as (1, channels, *shape)."""
    parts = [weight * as_input(pixels[place : place + 1].copy()) for place, weight in weights.items()]
    return resize(sum(parts[1:], parts[0]), shape)
