"""The single objects in a picture: those that its labels hold, and those that a model found."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from farfield.formats.outlines import Box, Patch

DEEPEST = 100  # the depth of an object's innermost pixel; its edge is near 0


class Drawn(NamedTuple):
    """One object as its file gives it."""

    value: int  # in the mask
    patch: Patch
    box: np.ndarray | None = None  # left, top, right and bottom, if it is only a box
    crowd: bool = False  # it stands for many objects that nobody told apart


class LabelledObjects(NamedTuple):
    """Each is whole, also where another covers it. All arrays but `pixels` have a row for each object."""

    pixels: np.ndarray  # the flat places of the first object's pixels, then the second's, and so on
    sizes: np.ndarray
    values: np.ndarray
    boxes: np.ndarray  # NaN for an object that has an outline
    crowds: np.ndarray

    @classmethod
    def of(cls, drawn: Sequence[Drawn], columns: int) -> Self:
        places = [_flat_places(each.patch, columns) for each in drawn]
        return cls(
            np.concatenate([np.zeros(0, np.int32), *places]),
            np.array([len(each) for each in places], np.int32),
            np.array([each.value for each in drawn], np.int64),
            np.array([[np.nan] * 4 if each.box is None else each.box for each in drawn], float).reshape(-1, 4),
            np.array([each.crowd for each in drawn], bool),
        )

    @property
    def owners(self) -> np.ndarray:
        """The row of the object that each of `pixels` belongs to."""
        return np.repeat(np.arange(len(self.sizes), dtype=np.int32), self.sizes)

    def numbered(self, shape: Sequence[int]) -> np.ndarray:
        """Each pixel's object, counted from 1. Later ones cover earlier ones."""
        numbered = np.zeros(shape, np.int32)
        numbered.flat[self.pixels] = self.owners + 1
        return numbered


@dataclass(frozen=True)
class FoundObjects:
    """They do not overlap. The first has the number 1, and row 0 of the other arrays."""

    numbered: np.ndarray  # each pixel's object, or 0
    classes: np.ndarray
    confidences: np.ndarray

    @classmethod
    def regions_of(cls, mask: np.ndarray) -> Self:
        """Each connected part of each class above 0. Corners connect."""
        numbered, classes = np.zeros(mask.shape, np.int32), list[int]()
        for index, box in enumerate(ndimage.find_objects(mask.clip(0)), 1):
            if box:
                parts, count = ndimage.label(region := mask[box] == index, np.ones((3,) * mask.ndim))
                np.add(parts, len(classes), out=numbered[box], where=region)
                classes += [index] * count
        return cls(numbered, np.array(classes, int), np.ones(len(classes)))

    def patches(self) -> Iterator[Patch]:
        for number, box in enumerate(ndimage.find_objects(self.numbered), 1):
            yield box, self.numbered[box] == number

    @property
    def boxes(self) -> np.ndarray:
        """(objects, 4): left, top, right and bottom, along the pixels' edges."""
        spans = ndimage.find_objects(self.numbered)
        return np.array([(x.start, y.start, x.stop, y.stop) for *_, y, x in spans]).reshape(-1, 4)


def _flat_places(patch: Patch, columns: int) -> np.ndarray:
    (down, across), (y, x) = patch[0], np.nonzero(patch[1])
    return ((y + down.start) * columns + x + across.start).astype(np.int32)


def by_value(mask: np.ndarray, values: Sequence[int]) -> list[Drawn]:
    """The objects of a mask that numbers them with these values. A lone value numbers nothing, so its parts count."""
    if len(values) < 2:
        return [Drawn(values[0], patch) for patch in FoundObjects.regions_of(np.isin(mask, values) * 1).patches()]
    numbered = np.where(np.isin(mask, values), np.searchsorted(values, mask) + 1, 0)
    boxes = enumerate(ndimage.find_objects(numbered))
    return [Drawn(values[place], (box, numbered[box] == place + 1)) for place, box in boxes]


def joined(patches: Sequence[Patch]) -> Patch:
    """One object from its parts."""
    rows, columns = (
        slice(min(each.start for each in spans), max(each.stop for each in spans))
        for spans in zip(*(box for box, _ in patches), strict=True)
    )
    whole = np.zeros((rows.stop - rows.start, columns.stop - columns.start), bool)
    for (down, across), pixels in patches:
        whole[down.start - rows.start :, across.start - columns.start :][: len(pixels), : pixels.shape[1]] |= pixels
    return (rows, columns), whole


def shared_out(drawn: Iterable[Drawn], mask: np.ndarray) -> np.ndarray:
    """Each pixel's object, counted from 1. Of several with its value, that is the one it lies deepest in."""
    numbered, deepest = np.zeros(mask.shape, np.int32), np.zeros(mask.shape, np.uint8)
    for number, (value, (box, pixels), _, crowd) in enumerate(drawn, 1):
        if not crowd:
            depth = _depth(box, pixels, mask.shape)
            won = (depth > deepest[box]) & (mask[box] == value)
            numbered[box][won], deepest[box][won] = number, depth[won]
    return numbered


def depths(numbered: np.ndarray) -> np.ndarray:
    """How far each pixel lies inside its object, from 1 to `DEEPEST`, and 0 outside all objects."""
    found = np.zeros(numbered.shape, np.uint8)
    for number, box in enumerate(ndimage.find_objects(numbered), 1):
        if box:
            found[box] += _depth(box, numbered[box] == number, numbered.shape)
    return found


def _depth(box: Box, pixels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """The picture's border is no edge, since the object goes on beyond it."""
    margins = [(int(span.start > 0), int(span.stop < length)) for span, length in zip(box, size, strict=True)]
    padded = np.pad(pixels, margins)
    if padded.all():
        return np.full(pixels.shape, DEEPEST, np.uint8)
    distances = ndimage.distance_transform_edt(padded)[margins[0][0] :, margins[1][0] :]
    distances = distances[: pixels.shape[0], : pixels.shape[1]]
    return np.ceil(distances / max(1, distances.max()) * DEEPEST).astype(np.uint8)


def count_touching(numbered: np.ndarray, mask: np.ndarray) -> int:
    """How many objects border on another of their value, so that connected regions would merge them."""
    touching = []
    for first, second in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
        ours, theirs = numbered[first], numbered[second]
        meet = (ours != theirs) & (ours > 0) & (theirs > 0) & (mask[first] == mask[second])
        touching += [ours[meet], theirs[meet]]
    return len(np.unique(np.concatenate(touching)))
