"""The size of a picture's pixels, where a scanner or a microscope has declared it."""

import html
import math
import re
from contextlib import suppress
from typing import Any, BinaryIO

import tifffile

from farfield.core.settings import MILLIMETRES
from farfield.formats.dicom_headers import has_signature, numbers, read_elements
from farfield.formats.picture_files import TIFF_STARTS
from farfield.formats.rasters import Source

PixelSize = tuple[float, float]  # millimetres down and across


def pixel_size(source: Source) -> PixelSize | None:
    """From DICOM, OME-TIFF or ImageJ's TIFF. What other pictures state is a printer's resolution."""
    sides: tuple[float, ...] = ()
    if isinstance(source.content, bytes | None):
        with suppress(OSError, LookupError, ValueError, TypeError, ZeroDivisionError), source.open() as file:
            start = file.read(132)
            file.seek(0)
            if has_signature(start):
                sides = numbers(read_elements(file, pixels=False).get("PixelSpacing"))
            elif start.startswith(TIFF_STARTS):
                sides = _of_tiff(file)
    return (sides[0], sides[1]) if len(sides) == 2 and all(0 < each < math.inf for each in sides) else None


def _of_tiff(file: BinaryIO) -> tuple[float, ...]:
    with tifffile.TiffFile(file, _multifile=False) as tiff:
        page: Any = tiff.pages.first
        if tiff.ome_metadata:
            stated = dict(re.findall(r"""PhysicalSize(\w+)=["']([^"']*)""", html.unescape(tiff.ome_metadata))[::-1])
            sides = [float(stated[axis]) * MILLIMETRES[stated.get(f"{axis}Unit", "um")] for axis in "YX"]
        else:
            unit = MILLIMETRES[(tiff.imagej_metadata or {})["unit"].replace(r"\u00B5", "u")]
            sides = [unit * per / count for count, per in (page.tags[f"{axis}Resolution"].value for axis in "YX")]
        return tuple(sides[:: -1 if page.tags.valueof("Orientation", 1) > 4 else 1])
