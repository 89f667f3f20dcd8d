"""Decoding pictures and their masks. Training, validation and prediction all come through here."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from farfield.core.errors import InputError
from farfield.data.files import DICOM_REMEDY, is_dicom

MAX_PIXELS = 80_000_000
FULL_16_BIT = 65535
COLOUR = 1 << 24  # added to the 0xRRGGBB of a colour mask, to keep it apart from plain numbers


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Image.Image, str | None]]:
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels: scale it down or cut it into tiles."
    try:
        with Image.open(path) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise InputError(too_large)
            picture.load()  # only full decoding finds a file that is cut short
            yield ImageOps.exif_transpose(picture), picture.format
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        if isinstance(error, Image.UnidentifiedImageError) and is_dicom(path):
            raise InputError(f"{path} is DICOM, which Farfield does not read: {DICOM_REMEDY}.") from error
        cause = "empty or not a picture" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{path} cannot be read ({cause}): replace or remove it.") from error


def read_picture(path: Path) -> np.ndarray:
    """Upright pixels: (H, W, 3) uint8, or (H, W) float32 for grey of more than 8 bits."""
    with _opened(path) as (picture, _):
        if picture.mode.startswith(("I", "F")):
            grey = np.nan_to_num(np.asarray(picture, dtype=np.float32), posinf=0, neginf=0)
            grey -= min(grey.min(), 0)
            return grey * FULL_16_BIT if picture.mode == "F" and grey.max() <= 1 else grey
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return np.asarray(picture.convert("RGB"))


def white_level(pixels: np.ndarray) -> int:
    """White at the least bit depth that holds a deep picture, such as 4095; 0 for an 8-bit one."""
    return 0 if pixels.ndim == 3 else 2 ** max(8, int(np.ceil(pixels.max())).bit_length()) - 1


def to_rgb(pixels: np.ndarray, white: int) -> np.ndarray:
    """(H, W, 3) uint8. A picture brighter than `white` is scaled by its own bit depth, never clipped."""
    if pixels.ndim == 3:
        return pixels
    grey = np.rint(pixels * (255 / max(white, white_level(pixels)))).astype(np.uint8)
    return np.repeat(grey[..., None], 3, axis=2)


def resize(rgb: np.ndarray, size: int) -> np.ndarray:
    return np.asarray(Image.fromarray(rgb).resize((size, size), Image.Resampling.BILINEAR))


def read_mask(path: Path) -> tuple[np.ndarray, list[str]]:
    """(H, W) int32 label values, and notes on what had to be mended."""
    with _opened(path) as (picture, file_format):
        if file_format == "JPEG":
            note = "is a JPEG mask, so it was thresholded at the middle; PNG would keep it exact"
            return np.where(np.asarray(picture.convert("L")) > 127, 255, 0).astype(np.int32), [note]
        if picture.mode.startswith(("I", "F", "1")):
            return np.rint(np.nan_to_num(np.asarray(picture))).astype(np.int32), []
        rgb = np.asarray(picture.convert("RGB"), dtype=np.int32)
        is_grey = (rgb == rgb[..., :1]).all()
        # A grey GIF has a palette only because the format must, and its indices differ from file to file.
        if picture.mode == "P" and not (file_format == "GIF" and is_grey):
            return np.asarray(picture, dtype=np.int32), []
        return (rgb[..., 0] if is_grey else COLOUR + (rgb[..., 0] << 16) + (rgb[..., 1] << 8) + rgb[..., 2]), []


def write_mask(path: Path, values: np.ndarray) -> None:
    if values.max() >= COLOUR:
        pixels = np.stack([values >> 16, values >> 8, values], axis=-1).astype(np.uint8)
    else:
        pixels = values.astype(np.uint8 if values.max() < 256 else np.uint16)
    Image.fromarray(pixels).save(path)
