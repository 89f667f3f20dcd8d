"""From a mask and each pixel's depth in its object to single objects, by a watershed."""

import numpy as np
from scipy import ndimage, sparse
from skimage.morphology import local_maxima, reconstruction
from skimage.segmentation import watershed

from farfield.formats.objects import DEEPEST, FoundObjects

LEAST_DIP = 0.08 * DEEPEST  # between two objects' middles
LEAST_PEAK = 0.25 * DEEPEST  # a region that is nowhere as deep is a speck, and no object
# A decoder leaves a ripple that would split flat objects, and the wider an object is, the flatter is its depth.
SMOOTHING, MOST_SMOOTHING, SMOOTHED_SHARE = (
    1,
    16,
    0.15,
)  # pixels, pixels, and a share of the radius of the objects' cores
AROUND = 8  # pixels beside a class, in which a slope may rise on into another
CORNERS = np.ones((3, 3))
PIXELS_AT_ONCE, MARGIN = 4_000_000, 128


def separated(mask: np.ndarray, depth: np.ndarray) -> FoundObjects:
    """Split a mask into objects by their depth.

    Both are (rows, columns). A large picture is done in bands, and what crosses a seam is joined.
    """
    rows = max(2 * MARGIN, PIXELS_AT_ONCE // mask.shape[1])
    numbered, classes, links = np.zeros(mask.shape, np.int32), [0], [np.zeros((2, 0), int)]
    for top in range(0, len(mask), rows):
        start, above = max(0, top - MARGIN), numbered[top - 1].copy()
        band = np.s_[start : top + rows + MARGIN]
        own = _flooded(mask[band], depth[band], classes)
        if top:  # both bands have seen the row above the seam
            links.append(_same_objects(above, own[top - 1 - start]))
        numbered[top : top + rows] = own[top - start :][:rows]
    first, second = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(len(first)), (first, second)), (len(classes),) * 2)
    groups = sparse.csgraph.connected_components(graph, directed=False)[1]
    present = np.zeros(len(classes), bool)
    present[0] = present[numbered] = True
    _, leaders, numbers = np.unique(np.where(present, groups, 0), return_index=True, return_inverse=True)
    return FoundObjects(numbers.astype(np.int32)[numbered], np.array(classes)[leaders[1:]], np.ones(len(leaders) - 1))


def _flooded(mask: np.ndarray, depth: np.ndarray, classes: list[int]) -> np.ndarray:
    """Number the objects on from those in `classes`, to which theirs are added."""
    numbered = np.zeros(mask.shape, np.int32)
    for index, spans in enumerate(ndimage.find_objects(mask.clip(0)), 1):
        if spans:
            box = tuple(slice(max(0, span.start - AROUND), span.stop + AROUND) for span in spans)
            region = mask[box] == index
            cores = region & (depth[box] > depth[box].mean(where=region))  # these lie apart also where objects touch
            smoothing = np.clip(SMOOTHED_SHARE * _radius(cores), SMOOTHING, MOST_SMOOTHING)
            height = ndimage.gaussian_filter(depth[box], smoothing, output=np.float32) * (mask[box] > 0)
            middles = _middles(height, region)
            own = watershed(-height, middles, connectivity=2, mask=region)
            np.add(own, len(classes) - 1, out=numbered[box], where=own > 0)
            classes += [index] * middles.max()
    return numbered


def _radius(region: np.ndarray) -> float:
    """That of discs with as much area for their edge."""
    return 8 / np.pi * region.sum() / max(1, np.diff(region, axis=0).sum() + np.diff(region, axis=1).sum())


def _middles(height: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Number the peaks that lie mostly in the region. So a patch of one class on another's object is no object."""
    padded = np.pad(height, 1)
    levelled = reconstruction(padded - LEAST_DIP, padded)  # shallow dips are filled
    peaks, count = ndimage.label((local_maxima(levelled) & (levelled >= LEAST_PEAK - LEAST_DIP))[1:-1, 1:-1], CORNERS)
    kept = 2 * np.bincount(peaks[region], minlength=count + 1) > np.bincount(peaks.ravel())
    kept[0] = False
    return (kept.cumsum(dtype=np.int32) * kept)[peaks]


def _same_objects(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Match two numberings of one row, and return (2, pairs): the numbers that share most of one of the two objects."""
    pairs, shared = np.unique(np.stack([above, below])[:, (above > 0) & (below > 0)], axis=1, return_counts=True)
    return pairs[:, 2 * shared > np.minimum(np.bincount(above)[pairs[0]], np.bincount(below)[pairs[1]])]
