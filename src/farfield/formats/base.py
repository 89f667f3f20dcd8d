"""What a format of files provides. `registry.FORMATS` lists them all."""

from pathlib import Path
from typing import Any

import numpy as np

from farfield.core.errors import InputError
from farfield.formats.rasters import Raster, Source
from farfield.formats.volumes import Segment, Volume


class Format:
    """A format of pictures needs `suffixes` and `read_picture`; one of scans `suffixes`, `scans` and `read_scan`.

    Example:
        class Npy(Format):
            suffixes = (".npy",)

            def read_picture(self, source):
                return np.load(source.path)

        FORMATS.append(Npy())
    """

    suffixes: tuple[str, ...] = ()  # in lower case
    scans: bool | None = False  # whether its files are scans or pictures; None if `is_scan` must look at each

    def recognises(self, path: Path) -> bool:
        """Asked only about a path that has no format's suffix."""
        return False

    def is_image(self, path: Path) -> bool:
        return True

    def is_scan(self, path: Path) -> bool:
        return bool(self.scans)

    def files(self, path: Path) -> list[Path]:
        """All that are read for one image."""
        return [path]

    def count_pixels(self, path: Path) -> int:
        """The pixels or voxels that the header states, without decoding them; or 0 if the format cannot tell."""
        return 0

    def read_picture(self, source: Source) -> Raster | np.ndarray:
        """An array is (H, W) or (H, W, C)."""
        raise InputError(f"{source.path} is a scan, where a picture is needed: save it as PNG.")

    def read_scan(self, source: Source, most_volumes: int) -> Volume:
        raise InputError(f"{source.path} is a picture, where a scan is needed: give NIfTI, NRRD, MetaImage or DICOM.")

    def segment_names(self, path: Path) -> list[tuple[str, int]]:
        """With their numbers, if the file is a mask that names its structures."""
        return []

    def read_segments(self, path: Path, onto: Any) -> tuple[Any, list[Segment]]:
        """The geometry and the structures of such a mask. `onto` is the geometry of its scan, or None."""
        raise NotImplementedError

    def mask_suffix(self, path: Path) -> str:
        """Of the mask that is predicted for an image."""
        return ".nii.gz" if self.is_scan(path) else ".png"

    def write_mask(self, path: Path, labels: np.ndarray, scan: Any) -> None:
        """`labels` has the shape and axis order of the geometry `scan`."""
        raise InputError(f"A scan's mask cannot be saved as {path.suffix}: end its name in .nii.gz, .nrrd or .mha.")
