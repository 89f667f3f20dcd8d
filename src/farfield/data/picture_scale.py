"""The scale at which a segmenter learned, and what follows for a picture of another size."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from PIL import Image

from farfield.core.errors import InputError
from farfield.data.cache import CachedSample
from farfield.data.decoder import SampleInfo
from farfield.storage.records import Stored

# Times the sources' longest side: beyond these, a whole picture may be a wider field, and one in windows may be finer.
WIDER, FINER = 1.6, 3
SAME_SIZE, FAR_SIZE = 1.1, 8  # ratios of pixel sizes; a wrong unit is a factor of ten or more
PROBED_PICTURES, NEAREST = 40, 3
OCTAVES, PROBED_ROWS = 6, 256


class SourceScale(Stored):
    sides: tuple[float, float]  # the usual rows and columns
    longest: float  # side of nine pictures in ten
    pixel_size: float | None = None  # the usual one in millimetres, if most declare theirs
    textures: list[list[float]]  # of some of the pictures: see `texture`

    @classmethod
    def of(cls, entries: Sequence[CachedSample]) -> Self:
        shapes = np.array([entry.info.shape[2:] for entry in entries])
        declared = [_mean_side(each.info.pixel_size) for each in entries if each.info.pixel_size]
        probed = sorted(entries, key=lambda each: each.info.digest)[:PROBED_PICTURES]
        return cls(
            sides=tuple(np.median(shapes, axis=0).tolist()),
            longest=float(np.quantile(shapes.max(1), 0.9, method="higher")),
            pixel_size=float(np.median(declared)) if 2 * len(declared) > len(entries) else None,
            textures=[texture(roughness(each.read()[0])).round(3).tolist() for each in probed],
        )

    def by_size(self, info: SampleInfo) -> float:
        """How much finer a picture is if it shows the sources' field."""
        return _mean_side(info.shape[2:]) / _mean_side(self.sides)

    def by_pixel_size(self, info: SampleInfo) -> float | None:
        """How much finer a picture is, if both it and the sources declare a plausible pixel size."""
        ratio = self.pixel_size / _mean_side(info.pixel_size) if self.pixel_size and info.pixel_size else 0
        return ratio if 1 / FAR_SIZE < ratio < FAR_SIZE**2 else None

    def is_in_doubt(self, info: SampleInfo, whole: bool) -> bool:
        """Whether only its looks can tell a wider field from a finer photograph."""
        return max(info.shape[2:]) > (WIDER if whole else FINER) * self.longest and not self.by_pixel_size(info)

    def unlikeness(self, pixels: np.ndarray, finenesses: Sequence[float]) -> np.ndarray:
        """How far a picture's texture is from the nearest sources', were it so many times finer than they are."""
        levels = roughness(pixels)
        own = np.array([texture(levels, fineness) for fineness in finenesses])
        distances = np.linalg.norm(own[:, None] - self.textures, axis=2)
        return np.sort(distances)[:, :NEAREST].mean(1) + 1e-3


def fineness(info: SampleInfo, name: str, sources: SourceScale | None, whole: bool) -> float | None:
    """How many of a picture's pixels span one of the sources'. None if the model takes it as it took those.

    A model that shows pictures `whole` takes any that is no wider than the sources' field that way.
    """
    if info.scale == "wider":
        return 1 if whole else None
    if info.scale == "finer":
        if not (whole or sources):
            raise InputError(
                f"This older model does not know its sources' size, so say how much finer {name} is, "
                "as with --set data.scale=4."
            )
        return sources.by_size(info) if sources and not whole else None
    if info.scale != "auto":
        return float(info.scale)
    if not sources or not (ratio := sources.by_pixel_size(info)):
        return None
    usual = max(info.shape[2:]) / ratio <= WIDER * sources.longest if whole else 1 / SAME_SIZE < ratio < SAME_SIZE
    return None if usual else ratio


def roughness(pixels: np.ndarray) -> np.ndarray:
    """(2, levels): the logarithms of the mean and the root mean square step between pixels, at each halving."""
    grey, levels = Image.fromarray(pixels[..., :3]).convert("L").convert("F"), list[list[float]]()
    while not levels or min(grey.size) >= 4:
        values, stride = np.asarray(grey), max(1, grey.height // PROBED_ROWS)
        steps = np.r_[0, np.diff(values[::stride]).ravel(), (values[1::stride] - values[:-1:stride]).ravel()]
        levels.append([np.abs(steps).mean(), np.sqrt(np.square(steps).mean())])
        grey = grey.reduce(2)
    return np.log(np.transpose(levels) + 0.05)


def texture(levels: np.ndarray, fineness: float = 1) -> np.ndarray:
    """How `roughness` grows from one halving to the next. Contrast and stain hardly change it, and scale does."""
    places = math.log2(fineness) + np.arange(OCTAVES)
    return np.concatenate([np.diff(np.interp(places, np.arange(len(each)), each)) for each in levels])


def _mean_side(sides: Sequence[float]) -> float:
    return math.sqrt(math.prod(sides))
