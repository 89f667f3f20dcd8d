"""What the reader of each format of scans gives: voxels, and where they lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np

from farfield.core.errors import InputError

MAX_VOXELS = 300_000_000
LPS = np.diag([-1.0, -1, 1, 1])  # between NIfTI's space and that of DICOM and ITK, in either direction
METRE, MILLIMETRE, MICROMETRE = 1, 2, 3  # NIfTI's codes
MILLIMETRES = {METRE: 1000.0, MILLIMETRE: 1.0, MICROMETRE: 0.001}


@dataclass(frozen=True)
class Volume:
    scan: Any  # a nibabel image, for its shape, affine and header
    voxels: np.ndarray  # (volumes, x, y, z)
    ct: bool | None = None  # None where the file does not say
    notes: tuple[str, ...] = ()  # on what was left out


class Segment(NamedTuple):
    """One named structure of a mask, which may overlap others."""

    name: str
    number: int
    places: np.ndarray  # of its voxels, counted with x running fastest
    outside: bool = False  # some of it was drawn beyond the scan


def check_geometry(path: Path, shape: Sequence[int], affine: np.ndarray, most_volumes: int = 1) -> None:
    if min(shape, default=0) < 1:
        raise InputError(f"{path} has the impossible shape {tuple(shape)} in its header: convert it again.")
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(f"{path} has more than {MAX_VOXELS:,} voxels: crop it or scale it down.")
    if math.prod(shape[3:]) > most_volumes:
        raise InputError(f"{path} has the shape {tuple(shape)}: save each 3D volume as a file of its own.")
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine) < 4:
        raise InputError(f"{path} has an affine that places it nowhere: convert it again from the original.")


def placed(path: Path, shape: Sequence[int], in_lps: np.ndarray, units: Sequence[float] = (1,)) -> Any:
    """A nibabel image that holds a geometry, and neither voxels nor anything else of the file.

    `units` are the millimetres in which `in_lps` counts: one for all axes, or one for each.
    """
    unit = MICROMETRE if min(units) <= MILLIMETRES[MICROMETRE] else MILLIMETRE
    affine = np.diag([*np.resize(units, 3) / MILLIMETRES[unit], 1]) @ LPS @ in_lps
    check_geometry(path, shape, affine)
    scan = nib.Nifti1Image(np.broadcast_to(np.uint8(0), tuple(shape)), affine)
    scan.header.set_sform(affine, "scanner")
    scan.header.set_qform(affine, "scanner")
    scan.header["xyzt_units"] = unit
    return scan


def unit_of(scan: Any) -> int:
    """NIfTI's code, or 0 where the header has no valid one."""
    code = int(scan.header["xyzt_units"]) % 8
    return code if code in MILLIMETRES else 0


def millimetres(scan: Any) -> float:
    """Of one unit of the scan's affine."""
    return MILLIMETRES.get(unit_of(scan), 1)
