"""A second pass over the part of a picture that holds what the first found, for objects that are small in it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
from scipy import ndimage

from farfield.geometry.base import Image
from farfield.geometry.windows import Windows
from farfield.models.predictor import Predictor, PredictorOutput

MAIN = 0.25  # an object counts from this share of the largest one's area
MARGIN, NARROWEST = 2, 0.2  # the crop's side over the objects' extent; the least extent, as a share of the picture


def around_objects(found: np.ndarray) -> tuple[slice, slice] | None:
    """A square around the main objects of a boolean mask, or None if it would show nothing more closely."""
    objects, count = ndimage.label(found)
    if not count:
        return None
    areas = np.bincount(objects.ravel())[1:]
    places = np.argwhere(np.isin(objects, 1 + np.flatnonzero(areas >= MAIN * areas.max())))
    side = int(MARGIN * max(np.ptp(places, axis=0).max(), NARROWEST * min(found.shape), 1))
    top, left = np.clip((places.min(0) + places.max(0) - side) // 2, 0, np.subtract(found.shape, side).clip(0))
    return (slice(top, top + side), slice(left, left + side)) if side < max(found.shape) else None


class CloserWindows(Windows):
    def _slices(self, predictor: Predictor, image: Image) -> Iterator[PredictorOutput]:
        outputs = super()._slices(predictor, image)
        first = next(outputs)
        in_bands = first.probabilities.shape[1] < image.pixels.shape[1]
        if in_bands or not self.shows_whole(image.info, image.name):
            yield from chain([first], outputs)
            return
        if place := around_objects(first.probabilities.numpy().argmax(0) > 0):
            pixels = image.pixels[:, *place]
            info = image.info.model_copy(update={"shape": (*image.info.shape[:2], *pixels.shape[1:3])})
            (closer,) = super()._slices(predictor, replace(image, info=info, pixels=pixels))
            first.probabilities[:, *place].lerp_(closer.probabilities, 0.5)
        yield first
