"""A sample at a size to judge it by, for the service's pages."""

import io
from collections.abc import Iterable, Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from farfield.display.outlines import Outlines, legend, outlined
from farfield.display.pictures import as_shown, grey_window

SIDES = (448, 1024)  # the least and the most, of the longer one
MOST_SLICES = 8
HEAT = np.array(
    [(0, 120, 20, 140, 0), (0.15, 120, 20, 140, 0), (0.5, 235, 60, 30, 0.5), (1, 255, 235, 60, 0.7)]
)  # RGBA
IN_A_ROW = 3


def previews(stack: np.ndarray, weights: np.ndarray | None = None, mask: Outlines | None = None) -> dict[str, bytes]:
    """JPEGs of (slices, rows, columns, channels) by caption: the slices of most weight, or else evenly spaced ones."""
    count = len(stack)
    if weights is None or not weights.any():
        places = np.linspace(0, count, MOST_SLICES + 2)[1:-1].astype(int) if count > MOST_SLICES else np.arange(count)
    else:
        places = np.sort([at for at in np.argsort(-weights, kind="stable")[:MOST_SLICES] if weights[at]])
    captions = [f"Slice {at + 1} of {count}" if count > 1 else "" for at in places]
    return dict(zip(captions, jpegs(stack, places, mask), strict=True))


def jpegs(stack: np.ndarray, places: Iterable[int], mask: Outlines | None = None) -> list[bytes]:
    """The slices at these places. All have the whole scan's grey scale, so that they can be compared."""
    window = None if stack.dtype == np.uint8 else grey_window(stack)
    return [_jpeg(stack, at, mask, window) for at in places]


def heat_preview(image: np.ndarray, heat: np.ndarray, window: tuple[float, float] | None = None) -> bytes:
    """A JPEG of a channels-last slice in grey, so that all colour is heat: none at 0, then purple, red and yellow."""
    rgb, heat = as_shown(image, heat, window=window)
    grey = _enlarged(rgb).convert("L")
    heat = np.asarray(Image.fromarray(heat).resize(grey.size, Image.Resampling.BILINEAR))
    *colour, opacity = (np.interp(heat, HEAT[:, 0], column) for column in HEAT.T[1:])
    return _encoded(np.dstack([opacity * each + (1 - opacity) * np.asarray(grey) for each in colour]).astype(np.uint8))


def side_by_side(previews: Mapping[str, bytes]) -> bytes:
    """One PNG of previews of one size, each with its caption in a corner."""
    pictures = [Image.open(io.BytesIO(each)) for each in previews.values()]
    (width, height), columns = pictures[0].size, min(len(pictures), IN_A_ROW)
    sheet, content = Image.new("RGB", (columns * width, -(-len(pictures) // columns) * height)), io.BytesIO()
    for number, (caption, picture) in enumerate(zip(previews, pictures, strict=True)):
        font = ImageFont.load_default(15)
        ImageDraw.Draw(picture).text((5, 3), caption, "white", font, stroke_width=2, stroke_fill="black")
        sheet.paste(picture, (number % columns * width, number // columns * height))
    sheet.save(content, "PNG", compress_level=1)
    return content.getvalue()


def _jpeg(stack: np.ndarray, at: int, mask: Outlines | None, window: tuple[float, float] | None) -> bytes:
    rgb, *upright = as_shown(stack[at], *(mask.of_slice(at) if mask else ()), window=window)
    shown = np.array(_enlarged(rgb))
    if mask:
        shown = outlined(shown, upright[0], upright[1], 2)
        if len(mask.names) > 2:
            shown = np.concatenate([shown, legend(mask.legend(at), shown.shape[1])])
    return _encoded(shown)


def _enlarged(rgb: np.ndarray) -> Image.Image:
    longer = max(rgb.shape[:2])
    height, width = (max(1, round(np.clip(longer, *SIDES) * side / longer)) for side in rgb.shape[:2])
    return Image.fromarray(rgb).resize((width, height), Image.Resampling.BILINEAR)


def _encoded(rgb: np.ndarray) -> bytes:
    content = io.BytesIO()
    Image.fromarray(rgb).save(content, "JPEG", quality=90, subsampling=0)
    return content.getvalue()
