"""The size, place and shape of each object in a mask, and their sums for each class."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farfield.formats.objects import FoundObjects

Row = dict[str, Any]


def measure_objects(
    found: FoundObjects, names: Sequence[str], image: np.ndarray, spacing: Sequence[float] = ()
) -> list[Row]:
    """Return a row for each object.

    `image` has the axes of `found` and then channels, and `spacing` is in millimetres.

    A picture's x runs along its columns. A scan's x, y and z are its own three axes.
    """
    rows = []
    for index, confidence, (box, pixels) in zip(found.classes, found.confidences, found.patches(), strict=True):
        count, middle, spread = _moments(pixels)
        order = slice(None, None, -1 if pixels.ndim == 2 else 1)
        places, spans = (middle + [span.start for span in box])[order], list(box)[order]
        row: Row = {"class": names[index], "confidence": round(float(confidence), 3)}
        row |= dict(zip("xyz", places.round(3).tolist(), strict=False))
        row |= {"left": spans[0].start, "top": spans[1].start, "right": spans[0].stop, "bottom": spans[1].stop}
        row |= {"pixels": count} | dict(zip(("length", "width"), _axes(spread), strict=True))
        row["intensity"] = _rounded(image[box].mean(where=pixels[..., None], dtype=float))
        if spacing:
            row |= _real_size(count, spacing)
            row |= dict(zip(("length_mm", "width_mm"), _axes(spread * np.outer(spacing, spacing)), strict=True))
        rows.append(row)
    return rows


def measure(mask: np.ndarray, objects: Sequence[Row], names: Sequence[str], spacing: Sequence[float] = ()) -> list[Row]:
    """Return a row for each class but the background: `class`, `objects`, `pixels` and, given a spacing, `mm2` or `ml`.

    `mask` holds indices into `names`, and `objects` are the rows of `measure_objects`.
    """
    rows = []
    for index, name in enumerate(names[1:], 1):
        count, pixels = sum(row["class"] == name for row in objects), int(np.count_nonzero(mask == index))
        rows.append(
            {"class": name, "objects": count, "pixels": pixels} | (_real_size(pixels, spacing) if spacing else {})
        )
    return rows


def _real_size(pixels: int, spacing: Sequence[float]) -> Row:
    unit, per_unit = ("ml", 1000) if len(spacing) == 3 else ("mm2", 1)
    return {unit: float(f"{pixels * math.prod(spacing) / per_unit:.9g}")}


def _moments(pixels: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """Return the count, the mean place and its covariance.

    They are summed in place, as one object may fill a huge picture.
    """
    count, axes = int(np.count_nonzero(pixels)), list(range(pixels.ndim))
    places = [np.arange(length, dtype=float) for length in pixels.shape]
    middle = np.array([np.einsum(pixels, axes, places[axis], [axis], []) for axis in axes]) / count
    spread = np.empty((len(axes), len(axes)))
    for i, j in itertools.combinations_with_replacement(axes, 2):
        spread[i, j] = spread[j, i] = np.einsum(
            pixels, axes, places[i] - middle[i], [i], places[j] - middle[j], [j], []
        )
    return count, middle, spread / count


def _axes(spread: np.ndarray) -> list[float]:
    """Return the longest and the shortest axis of the ellipse or ellipsoid that has this covariance."""
    variances = np.linalg.eigvalsh(spread).clip(0)[[-1, 0]]
    return [_rounded(2 * math.sqrt((len(spread) + 2) * each)) for each in variances]


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")
