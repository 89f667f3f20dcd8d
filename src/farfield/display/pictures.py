"""Samples as pictures for a page: alone, or with the outlines of masks."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from farfield.display.outlines import LINE, Outlines, legend, outlined

REFERENCE, PREDICTION = (86, 180, 233), (240, 228, 66)  # blue and yellow, which colour blindness keeps apart
SIDE, THUMBNAIL = 448, 192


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


def overlay(image: np.ndarray, prediction: Outlines, reference: Outlines, title: list[str]) -> bytes:
    """A PNG of a channels-last slice with the outlines of one slice each.

    Those of a single class share a picture. Several classes, or single objects, get the reference above the answer.
    """
    rgb, *masks = as_shown(image, *reference.of_slice(0), *prediction.of_slice(0))
    columns, rows = (max(1, round(SIDE * length / max(rgb.shape[:2]))) for length in rgb.shape[1::-1])
    shown = np.array(Image.fromarray(rgb).resize((columns, rows), Image.Resampling.BILINEAR))
    if len(prediction.names) <= 2 and prediction.numbered is None:
        both = outlined(outlined(shown, masks[0], masks[1], 2, REFERENCE), masks[2], masks[3], 1, PREDICTION)
        parts = [legend([("reference", REFERENCE), ("prediction", PREDICTION)], SIDE), both]
    else:
        parts = [legend(list(dict(reference.legend(0) + prediction.legend(0)).items()), SIDE)]
        for name, (classes, numbered) in (("Reference", masks[:2]), ("Prediction", masks[2:])):
            parts += [_text(name), outlined(shown, classes, numbered, 2)]
    gaps = [SIDE - part.shape[1] for part in parts]
    parts = [np.pad(part, ((0, 0), (gap // 2, gap - gap // 2), (0, 0))) for part, gap in zip(parts, gaps, strict=True)]
    content = io.BytesIO()
    Image.fromarray(np.concatenate([*map(_text, title), *parts])).save(content, "PNG")
    return content.getvalue()


def _text(line: str) -> np.ndarray:
    strip, font = Image.new("RGB", (SIDE, LINE)), ImageFont.load_default(15)
    draw = ImageDraw.Draw(strip)
    while draw.textlength(line, font) > SIDE - 8:  # a path's end says most
        line = "..." + line[4:]
    draw.text((4, 1), line, "white", font)
    return np.asarray(strip)
