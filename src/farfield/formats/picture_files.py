"""The usual formats of pictures, upright and as the file declares them: TIFF by tifffile, the rest by Pillow."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from farfield.core.errors import InputError
from farfield.formats.base import Format
from farfield.formats.dicom import Dicom
from farfield.formats.dicom_headers import has_signature
from farfield.formats.rasters import Raster, Source, as_alpha, check_size, is_grey

MAX_BANDS_AT_MOST_PIXELS = 4
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PLAIN_NUMBERS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
TIFF_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG)


class Pictures(Format):
    """These are told apart by their content, since a picture's suffix is often wrong."""

    suffixes = (".jpg", ".jpeg", ".jfif", ".png", ".gif", ".tif", ".tiff", ".webp", ".bmp", ".ppm", ".pgm", ".avif")

    def count_pixels(self, path: Path) -> int:
        with path.open("rb") as file:
            start = file.read(132)
        if has_signature(start):
            return Dicom().count_pixels(path)
        if start.startswith(TIFF_STARTS):
            with tifffile.TiffFile(path, _multifile=False) as tiff:
                return sum(each.size // each.keyframe.samplesperpixel for each in tiff.series)
        with Image.open(path) as picture:
            return picture.width * picture.height

    def read_picture(self, source: Source) -> Raster | np.ndarray:
        try:
            if isinstance(source.content, Image.Image):
                return _from_pillow(source.content)
            with source.open() as file:
                return _from_file(source, file)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # decoders raise every kind on damaged bytes
            if isinstance(error, Image.DecompressionBombError):
                check_size(source.path, math.inf)
            cause = "empty or not a picture" if isinstance(error, Image.UnidentifiedImageError) else error
            raise InputError(f"{source.path} cannot be read ({cause}): replace or remove it.") from error


def _from_file(source: Source, file: BinaryIO) -> Raster | np.ndarray:
    start = file.read(132)
    file.seek(0)
    if has_signature(start):
        return Dicom().read_picture(source)
    if start.startswith(TIFF_STARTS) and (raster := _from_tiff(source.path, file)):
        return raster
    with Image.open(source.path if source.content is None else source.open()) as picture:
        check_size(source.path, picture.width * picture.height)
        picture.load()  # which alone finds a file that is cut short
        if picture.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(picture, "is_animated", False):
            raise InputError(f"{source.path} has several frames: save each as a picture of its own.")
        if picture.format == "PNG" and start[24] == 16 and start[25]:  # Pillow keeps only 8 bits of deep colour
            file.seek(0)
            return _upright(imagecodecs.png_decode(file.read()), picture.getexif().get(ExifTags.Base.Orientation, 1))
        raster = _from_pillow(picture)
        return replace(raster, lossy=raster.lossy or start[8:16] == b"WEBPVP8 ")


def _from_pillow(stored: Image.Image) -> Raster:
    picture = ImageOps.exif_transpose(stored)
    if picture.mode.startswith(("I", "F")) or (picture.mode in ("1", "L") and not picture.has_transparency_data):
        raster = Raster(np.asarray(picture)[..., None])
    elif picture.has_transparency_data:
        rgba = np.asarray(picture.convert("RGBA"))
        raster = Raster(rgba[..., :3], rgba[..., 3])
    else:
        raster = Raster(np.asarray(picture.convert("RGB")))
    # A grey GIF has a palette only because the format must, and its indices differ from file to file.
    if picture.mode == "P" and not (stored.format == "GIF" and is_grey(raster.values)):
        raster = replace(raster, indices=np.asarray(picture))
    return replace(raster, lossy=stored.format in ("JPEG", "MPO"))


def _from_tiff(path: Path, file: BinaryIO) -> Raster | None:
    """None for a single page with a colour model or a palette, which Pillow converts."""
    with tifffile.TiffFile(file, _multifile=False) as tiff:  # or it would open any file that OME metadata names
        page: Any = tiff.series[0].keyframe
        area = page.imagewidth * page.imagelength
        # Much smaller pages are thumbnails or the levels of a pyramid.
        stack = [each for each in tiff.series if 2 * each.keyframe.imagewidth * each.keyframe.imagelength > area]
        numbers = sum(each.size for each in stack)
        check_size(path, max(area, numbers / MAX_BANDS_AT_MOST_PIXELS))
        channels = page.samplesperpixel * stack[0].sizes.get("channel", 1)
        pages = math.ceil(numbers / (area * channels))
        converted = page.photometric not in PLAIN_NUMBERS or (page.compression in TIFF_JPEG and page.bitspersample == 8)
        if converted and pages == 1:
            return None
        if converted or any(each.size % area for each in stack):
            raise InputError(f"{path} is a stack of {pages} pages: save each as a picture of its own.")
        if page.dtype is None or page.dtype.kind not in "buif":
            raise InputError(f"{path} holds {page.dtype or 'unknown'} numbers: save it as integers or floats.")
        if max(np.add(page.dataoffsets, page.databytecounts)) > tiff.filehandle.size:
            raise EOFError("it is cut short")
        layers = [np.moveaxis(each.asarray(), [each.axes.index(axis) for axis in "YX"], [0, 1]) for each in stack]
        values = np.concatenate([layer.reshape(*layer.shape[:2], -1) for layer in layers], axis=2)
        values, alpha = _without_alpha(_upright(values, page.tags.valueof("Orientation", 1)), page)
        return Raster(
            values,
            alpha,
            bits=page.bitspersample if isinstance(page.bitspersample, int) else 8,
            inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
            rgb=page.photometric == PHOTOMETRIC.RGB,
            pages=pages,
            no_data=page.nodata if "GDAL_NODATA" in page.tags else None,
        )


def _without_alpha(values: np.ndarray, page: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Writers tag any fourth band as alpha, but true alpha is mostly clear or opaque."""
    if tuple(page.extrasamples) not in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)):
        return values, None
    alpha, colours = as_alpha(values[..., -1]), values[..., :-1]
    clear_or_opaque = np.isin(alpha, (0, 255)).mean() >= 0.5 and (alpha.max() == 255 or not values[..., -1].any())
    if values.shape[2] != page.samplesperpixel or not clear_or_opaque:
        return values, None
    if page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA:  # the colours were multiplied by it
        colours = (colours * 255.0 / alpha.clip(1)[..., None]).clip(max=values.max()).astype(values.dtype)
    return colours, alpha


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
