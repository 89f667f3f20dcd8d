"""From polygons to pixels, and back. Points are (x, y), and the first pixel's centre is (0.5, 0.5)."""

from collections.abc import Callable, Sequence

import numpy as np
import shapely
from scipy import ndimage

Box = tuple[slice, slice]
Patch = tuple[Box, np.ndarray]  # the rows and columns around a shape, and its pixels there
LEFT_OUT = -1  # the value of a named shape or segment that is not drawn
TOLERANCES = (4, 2, 1)  # pixels by which a ring may cut corners
LEAST_DICE = 0.99


def box_around(points: np.ndarray, size: Sequence[int], margin: float = 0) -> Box:
    """Within a picture of `size` rows and columns."""
    low, high = (
        np.clip(each, 0, size[::-1]).astype(int) for each in (points.min(0) - margin, points.max(0) + margin + 1)
    )
    return slice(low[1], high[1]), slice(low[0], high[0])


def inside(area: shapely.Geometry, size: Sequence[int]) -> Patch:
    """The pixels whose centres it covers."""
    box = box_around(shapely.get_coordinates(area), size)
    rows, columns = np.ogrid[box]
    shapely.prepare(area)
    return box, shapely.intersects_xy(area, columns + 0.5, rows + 0.5)


def ellipse_in(corners: np.ndarray, size: Sequence[int]) -> Patch:
    """The ellipse that fills the box between two (x, y) corners. However small the box, it gets a pixel."""
    box, centre, radii = box_around(corners, size), corners.mean(0), np.ptp(corners, axis=0).clip(1.5) / 2
    rows, columns = np.ogrid[box]
    return box, np.hypot((columns + 0.5 - centre[0]) / radii[0], (rows + 0.5 - centre[1]) / radii[1]) <= 1


def traced(patch: Patch) -> shapely.Geometry:
    """Along the pixels' edges, with holes."""
    (rows, columns), pixels = patch
    y, x = np.nonzero(np.diff(pixels, prepend=False, append=False))
    y, x = y[::2] + rows.start, x + columns.start
    return shapely.union_all(shapely.box(x[::2], y, x[1::2], y + 1)).simplify(0)


def simple_ring(patch: Patch, fill: Callable[[np.ndarray, Sequence[int]], Patch], size: Sequence[int]) -> np.ndarray:
    """An object's points, for formats without holes. `fill` is how the format draws a ring."""
    return _with_few_points(ring_around(patch), fill, size).round(2)


def ring_around(patch: Patch) -> shapely.Polygon:
    """One polygon without holes that covers the centres of just this object's pixels."""
    # A quarter of a pixel inwards, tools that fill by centres and tools that include the outline draw the same.
    area = traced(patch).buffer(-0.25, join_style="mitre")
    return shapely.union_all([area, *_bridges(patch)]).difference(_slits(patch))


def _bridges(patch: Patch) -> np.ndarray:
    """Thin strips between pixels that touch only at a corner."""
    (rows, columns), pixels = patch
    first, right, below, across = pixels[:-1, :-1], pixels[:-1, 1:], pixels[1:, :-1], pixels[1:, 1:]
    y, x = np.nonzero((first == across) & (right == below) & (first != right))
    corners = np.c_[x + columns.start + 1, y + rows.start + 1]
    slopes = np.c_[np.ones(len(y)), np.where(first[y, x], 1, -1)]
    strip = np.array([(-0.3, -0.25), (-0.25, -0.3), (0.3, 0.25), (0.25, 0.3)]) * 1.25
    return shapely.polygons(corners[:, None] + strip * slopes[:, None])


def _slits(patch: Patch) -> shapely.Geometry:
    """From each hole up to the next gap, past the pixels' centres."""
    (rows, columns), gaps = patch[0], np.pad(~patch[1], 1, constant_values=True)
    numbered = ndimage.label(gaps)[0]
    slits = []
    for y, x in zip(*np.divmod(np.unique(numbered, return_index=True)[1][2:], gaps.shape[1]), strict=True):
        top, left = rows.start - 0.5, columns.start + x - 1
        slits.append(shapely.box(left + 0.3, top + np.flatnonzero(gaps[:y, x])[-1], left + 0.4, top + y))
    return shapely.union_all(slits)


def _with_few_points(
    part: shapely.Polygon, fill: Callable[[np.ndarray, Sequence[int]], Patch], size: Sequence[int]
) -> np.ndarray:
    """Nobody can correct a point for each pixel."""
    exact = shapely.get_coordinates(part)[:-1]
    box, wanted = fill(exact, size)
    corner = np.array([box[1].start, box[0].start])
    for tolerance in TOLERANCES if len(exact) > 4 else ():
        points = shapely.get_coordinates(part.simplify(tolerance).exterior)[:-1].round(2)
        within, pixels = fill(points - corner, wanted.shape)
        if 2 * (wanted[within] & pixels).sum() >= LEAST_DICE * (wanted.sum() + pixels.sum()):
            return points
    return exact
