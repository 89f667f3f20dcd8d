"""Marks at a fixed place: sharp edges that the pictures of one label have at the same pixels, and the others lack.

What a picture shows moves a little from one to the next, so its edges hardly ever meet. Those of a stamp always do.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from farfield.automl.shortcuts.comparison import Clue, Comparison
from farfield.data.cleaning import Box
from farfield.geometry.base import chunks

LEAST_STEP, STANDS_OUT = 12, 2  # an edge is a step of so many levels, and so many times the picture's mean step
MARGIN = 0.2  # of the side; the subject is expected within
# The gap between the labels' shares of marked pictures: for a mark that the others hardly ever have, for any other,
# for one within the margin, and what is added where it holds at one site alone.
LEAST_GAP_IF_PURE, LEAST_GAP, LEAST_GAP_WITHIN, AT_ONE_SITE = 0.35, 0.55, 0.75, 0.15
PURE = 0.05
MOST_WITHOUT = 0.3  # the share of the unmarked pictures that have an edge at the same pixel
ERRORS = 3.5  # by which a pixel's gap must stand out to be a part of a mark
REACH = 3  # pixels; edges that are twice as far apart still belong to one mark
LARGEST_AREA = 0.15
BRIGHTER, AROUND = 30, 25  # a pixel stands out by so many levels, from the mean of a square of this side
ROAMING = 9  # pixels within which the edges of a mark may move


@dataclass(frozen=True, eq=False)
class Mark:
    clue: Clue
    box: Box
    depth: float  # how far it reaches into the picture from the nearest side

    @property
    def is_frame(self) -> bool:
        """Whether it runs along the picture's sides."""
        width, height = np.subtract(self.box[2:], self.box[:2])
        return self.depth < MARGIN and width * height > LARGEST_AREA


def find_marks(thumbnails: np.ndarray, comparisons: Sequence[Comparison]) -> list[Mark]:
    """Search (samples, side, side, 3) pictures. A place is reported once, for the label that it tells best."""
    edges = np.stack([_edges(each) for each in thumbnails]).astype(np.float32)
    tried = len(comparisons) * edges[0].size
    marks = []
    for some in chunks(comparisons, 32):  # one product for many, as reading the edges is what takes the time
        shares = np.tensordot(np.stack([each.weights for each in some]), edges, 1)
        marks += [mark for each, own in zip(some, shares, strict=True) for mark in _marks(edges, each, own, tried)]
    kept: list[Mark] = []
    for mark in sorted(marks, key=lambda each: -each.clue.rank - 0.1 * each.is_frame):
        if not any(_meet(mark, each) for each in kept):
            kept.append(mark)
    return kept


def _edges(picture: np.ndarray) -> np.ndarray:
    """Find a picture's edges, as (4, side, side): whether a pixel has one below it, to its right, or anywhere near, and
    whether it stands out.

    The last two are for marks that move a little, or that are blurred because the picture was small.
    """
    colours = np.moveaxis(picture, 2, 0).astype(np.int16, order="C")
    steps = np.zeros((2, *picture.shape[:2]), np.int16)
    steps[0, :-1], steps[1, :, :-1] = (abs(np.diff(colours, axis=axis)).max(0) for axis in (1, 2))
    least = max(LEAST_STEP, STANDS_OUT * steps.mean())
    near = ndimage.maximum_filter(steps.max(0) > 3 * least, ROAMING)
    return np.stack(
        [*(steps > least), near, (colours - ndimage.uniform_filter(colours, (1, AROUND, AROUND))).max(0) > BRIGHTER]
    )


def depths_of(side: int) -> np.ndarray:
    """Return (side, side): how many pixels lie between each one and the picture's nearest side."""
    from_end = np.minimum(np.arange(side), np.arange(side)[::-1])
    return np.minimum.outer(from_end, from_end)


def _marks(edges: np.ndarray, comparison: Comparison, shares: np.ndarray, tried: int) -> Iterator[Mark]:
    depths, errors = depths_of(edges.shape[-1]) / edges.shape[-1], comparison.error(shares)
    near_sharp = ndimage.maximum_filter(abs(shares[0, :2] - shares[1, :2]).max(0) >= 0.9, AROUND + 2)
    for marked, unmarked in (shares, shares[::-1]):
        gaps = (marked - unmarked) * (unmarked <= MOST_WITHOUT)
        parts = (gaps >= ERRORS * errors) & (gaps >= 0.25)
        sure = parts & (gaps >= np.where(depths < MARGIN, LEAST_GAP_IF_PURE, LEAST_GAP_WITHIN))
        sure[2] &= (depths < MARGIN / 2) & (gaps[2] >= LEAST_GAP)
        # A sharp mark changes what stands out around it, so a blurred one is looked for only where there is none.
        sure[3] &= (depths < MARGIN) & (gaps[3] >= LEAST_GAP_WITHIN) & ~near_sharp
        parts[3] &= ~near_sharp
        if not sure.any():
            continue
        places = ndimage.label(ndimage.maximum_filter(parts.any(0), 2 * REACH + 1))[0]
        for number in np.unique(places[sure.any(0)]):
            peak = np.where(sure & (places == number), gaps, 0).argmax()
            # The more often the others have the same edge, the further a mark must stand out from the rest.
            alike = np.maximum((0.9 - 2 * unmarked.flat[peak]) * gaps.flat[peak], ERRORS * errors)
            elsewhere = (abs(marked - unmarked) >= alike)[[0, 1, 3]].any(0) & (places != number)
            if ndimage.maximum_filter(elsewhere, 2 * REACH + 1)[depths >= MARGIN / 2].mean() > LARGEST_AREA:
                continue  # the labels differ as much all over the picture, so this is the subject's own pattern
            p_value = tried * comparison.p_value(edges.reshape(len(edges), -1)[:, peak])
            own = parts & (places == number) & (gaps >= gaps.flat[peak] / 2)
            own[2] &= not own[[0, 1, 3]][sure[[0, 1, 3]]].any()
            own[3] &= own[3][sure[3]].any() and not own[:2][sure[:2]].any()
            clue = Clue(comparison, comparison.best_split(edges[:, own].mean(1))[0], p_value)
            least = LEAST_GAP_IF_PURE if comparison.shares(clue.cue).min() <= PURE else LEAST_GAP
            least += AT_ONE_SITE * bool(comparison.site)
            if clue.holds(least) and gaps.flat[peak] >= 0.9 * least and (mark := _outlined(clue, own.any(0), depths)):
                yield mark


def _outlined(clue: Clue, pixels: np.ndarray, depths: np.ndarray) -> Mark | None:
    """Return the mark that these pixels form, or None if it is too large to be anything but the subject."""
    places, side = np.argwhere(pixels)[:, ::-1], len(pixels)
    start = (np.floor(100 * (places.min(0) - 1) / side) / 100).clip(0, 1)
    end = (np.ceil(100 * (places.max(0) + 3) / side) / 100).clip(0, 1)
    depth = np.ceil(100 * (np.quantile(depths[pixels], 0.9) + 2 / side)) / 100
    mark = Mark(clue, (*start.tolist(), *end.tolist()), float(depth))
    return mark if mark.is_frame or np.prod(end - start) <= LARGEST_AREA else None


def _meet(mark: Mark, kept: Mark) -> bool:
    if kept.is_frame:
        return mark.is_frame or mark.depth <= kept.depth + 0.02
    return not mark.is_frame and all(
        mark.box[at] < kept.box[at + 2] and kept.box[at] < mark.box[at + 2] for at in (0, 1)
    )
