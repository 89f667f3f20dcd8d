"""The outlines of masks and objects on a picture, and their legend."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

Colour = tuple[int, ...]
# Colour blindness keeps these apart.
COLOURS = [(240, 228, 66), (86, 180, 233), (213, 94, 0), (0, 158, 115), (204, 121, 167), (0, 114, 178)]
SHADES = np.array([1, 0.72, 0.86])  # of a class's colour, so that neighbouring objects differ
LINE = 20  # pixels of a line of text


def colour_of(index: int) -> Colour:
    """Of a class, where 1 is the first after the background."""
    if index <= len(COLOURS):
        return COLOURS[index - 1]
    return tuple(round(each) for each in colorsys.hsv_to_rgb(index * 0.382 % 1, 0.7, 255))


@dataclass(frozen=True)
class Outlines:
    """Both arrays are (slices, rows, columns)."""

    classes: np.ndarray
    names: Sequence[str]  # of the classes, the background first
    numbered: np.ndarray | None = None  # each pixel's object; without it, a class is outlined as a whole

    def of_slice(self, place: int) -> list[np.ndarray]:
        return [self.classes[place], (self.classes if self.numbered is None else self.numbered)[place]]

    def legend(self, place: int) -> list[tuple[str, Colour]]:
        present = np.unique(self.classes[place]).tolist()
        return [(name, colour_of(index)) for index, name in enumerate(self.names) if index and index in present]


def outlined(
    rgb: np.ndarray, classes: np.ndarray, parts: np.ndarray, width: int, colour: Colour | None = None
) -> np.ndarray:
    """Return the picture with each part's edge in its class's colour, or in `colour`. The masks are scaled to it."""
    classes, parts = (_scaled(each, rgb.shape[:2]) for each in (classes, parts))
    span = 2 * width + 1
    edge = (parts > 0) & (classes > 0) & (ndimage.minimum_filter(parts, span) != ndimage.maximum_filter(parts, span))
    colours = np.array([colour or colour_of(index) for index in range(max(classes.max(), 0) + 1)])
    shown = rgb.copy()
    shown[edge] = colours[classes[edge]] * SHADES[(parts - classes)[edge] % len(SHADES), None]
    return shown


def _scaled(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    places = (((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(mask.shape, size, strict=True))
    return mask[np.ix_(*places)]


def legend(entries: Sequence[tuple[str, Colour]], width: int) -> np.ndarray:
    """A black strip of this width, with each name in its colour."""
    strip, font = Image.new("RGB", (width, LINE * (len(entries) + 1))), ImageFont.load_default(15)
    draw, left, top = ImageDraw.Draw(strip), 4.0, 0
    for name, colour in entries:
        length = draw.textlength(name, font) + 30
        if left > 4 and left + length > width:
            left, top = 4, top + LINE
        draw.rectangle((left, top + 6, left + 10, top + 16), colour)
        draw.text((left + 15, top + 2), name, colour, font)
        left += length
    return np.asarray(strip)[: top + LINE + 4 if entries else 0]
