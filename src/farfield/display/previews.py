"""A sample at a size to judge it by, for the service's pages."""

import io
from collections.abc import Iterable

import numpy as np
from PIL import Image
from scipy import ndimage

from farfield.display.pictures import as_shown, grey_window

SIDES = (448, 1024)  # the least and the most, of the longer one
MOST_SLICES = 8
OUTLINES = np.array([(240, 228, 66), (86, 180, 233), (213, 94, 0), (0, 158, 115), (204, 121, 167)], np.uint8)


def previews(stack: np.ndarray, weights: np.ndarray | None = None, mask: np.ndarray | None = None) -> dict[str, bytes]:
    """JPEGs of (slices, rows, columns, channels) by caption: the slices of most weight, or else evenly spaced ones.

    `mask` has the stack's class indices, which are outlined.
    """
    count = len(stack)
    if weights is None or not weights.any():
        places = np.linspace(0, count, MOST_SLICES + 2)[1:-1].astype(int) if count > MOST_SLICES else np.arange(count)
    else:
        places = np.sort([at for at in np.argsort(-weights, kind="stable")[:MOST_SLICES] if weights[at]])
    captions = [f"Slice {at + 1} of {count}" if count > 1 else "" for at in places]
    return dict(zip(captions, jpegs(stack, places, mask), strict=True))


def jpegs(stack: np.ndarray, places: Iterable[int], mask: np.ndarray | None = None) -> list[bytes]:
    """The slices at these places. All have the whole scan's grey scale, so that they can be compared."""
    window = None if stack.dtype == np.uint8 else grey_window(stack)
    return [_jpeg(*as_shown(stack[at], *([] if mask is None else [mask[at]]), window=window)) for at in places]


def _jpeg(rgb: np.ndarray, *upright: np.ndarray) -> bytes:
    longer = max(rgb.shape[:2])
    height, width = (max(1, round(np.clip(longer, *SIDES) * side / longer)) for side in rgb.shape[:2])
    shown = np.array(Image.fromarray(rgb).resize((width, height), Image.Resampling.BILINEAR))
    for mask in upright:
        classes = np.asarray(Image.fromarray(mask.astype(np.int32)).resize((width, height), Image.Resampling.NEAREST))
        edge = (classes > 0) & (ndimage.minimum_filter(classes, 5) != classes)
        shown[edge] = OUTLINES[(classes[edge] - 1) % len(OUTLINES)]
    content = io.BytesIO()
    Image.fromarray(shown).save(content, "JPEG", quality=90, subsampling=0)
    return content.getvalue()
