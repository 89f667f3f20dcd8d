"""Samples as pictures for a page: alone, or with the outlines of masks."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

REFERENCE, PREDICTION = (86, 180, 233), (240, 228, 66)  # blue and yellow, which colour blindness keeps apart
SIDE, LINE, THUMBNAIL = 448, 20, 192


def grey_window(voxels: np.ndarray) -> tuple[float, float]:
    """The values of a channels-last scan or slice that are shown as black and as white."""
    values = voxels[..., 0]
    black, white = np.percentile(values.flat[:: 1 + 2 * (values.size // 2_000_000)].astype(np.float32), [1, 99.8])
    if white == black:  # it is empty, or nearly
        black, white = values.min(), values.max()
    return float(black), float(white if white > black else black + 1)


def as_shown(image: np.ndarray, *masks: np.ndarray, window: tuple[float, float] | None = None) -> list[np.ndarray]:
    """A channels-last slice as RGB, and its masks to match. A scan is shown with its front at the top."""
    if image.dtype == np.uint8:
        return [image[..., :3], *masks]
    grey = np.interp(image[..., 0], window or grey_window(image), [0, 255]).astype(np.uint8)
    return [np.rot90(each) for each in (np.dstack([grey] * 3), *masks)]


def thumbnail(stack: np.ndarray) -> bytes:
    """A JPEG of the middle one of (slices, rows, columns, channels)."""
    content = io.BytesIO()
    Image.fromarray(as_shown(stack[len(stack) // 2])[0]).resize((THUMBNAIL, THUMBNAIL)).save(
        content, "JPEG", quality=85
    )
    return content.getvalue()


def overlay(image: np.ndarray, prediction: np.ndarray, reference: np.ndarray, title: list[str]) -> bytes:
    """A PNG. `image` is channels last, and the masks hold class indices."""
    rgb, prediction, reference = as_shown(image, prediction, reference)
    size = tuple(max(1, round(SIDE * length / max(rgb.shape[:2]))) for length in rgb.shape[1::-1])
    shown = np.array(Image.fromarray(rgb).resize((size[0], size[1]), Image.Resampling.BILINEAR))
    for mask, colour, width in ((reference, REFERENCE, 2), (prediction, PREDICTION, 1)):
        classes = np.asarray(
            Image.fromarray(mask.clip(0).astype(np.int32)).resize((size[0], size[1]), Image.Resampling.NEAREST)
        )
        span = 2 * width + 1
        shown[(classes > 0) & (ndimage.minimum_filter(classes, span) != classes)] = colour

    top = LINE * (len(title) + 1) + 4
    page, font = Image.new("RGB", (SIDE, top + size[1])), ImageFont.load_default(15)
    page.paste(Image.fromarray(shown), ((SIDE - size[0]) // 2, top))
    draw = ImageDraw.Draw(page)
    for number, line in enumerate(title):
        while draw.textlength(line, font) > SIDE - 8:  # a path's end says most
            line = "..." + line[4:]
        draw.text((4, 2 + LINE * number), line, "white", font)
    draw.text((4, 2 + LINE * len(title)), "reference", REFERENCE, font)
    draw.text((90, 2 + LINE * len(title)), "prediction", PREDICTION, font)
    content = io.BytesIO()
    page.save(content, "PNG")
    return content.getvalue()
