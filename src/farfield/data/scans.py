"""NIfTI scans as stacks of slices in one orientation, and masks back on the scan's own grid."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.orientations import apply_orientation, io_orientation, ornt_transform
from nibabel.processing import resample_from_to

from farfield.core.errors import InputError

MAX_VOXELS = 300_000_000
GRID_TOLERANCE = 0.1  # voxels
LEAST_OVERLAP = 0.5
RAS = np.array([[0, 1], [1, 1], [2, 1]])
MILLIMETRES = {"meter": 1000.0, "micron": 0.001}


@dataclass(frozen=True)
class Grid:
    """A scan's geometry. Stacks are (slices, rows, columns), whatever the file's axis order."""

    scan: Any  # a nibabel image, kept for its header
    axes: tuple[int, int, int]  # the axis of RAS space behind each axis of the stack
    spacing: tuple[float, float, float]  # millimetres along the stack's axes

    def to_stack(self, volume: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(apply_orientation(volume, io_orientation(self.scan.affine)).transpose(self.axes))

    def from_stack(self, stack: np.ndarray) -> np.ndarray:
        back = ornt_transform(RAS, io_orientation(self.scan.affine))
        return apply_orientation(stack.transpose(np.argsort(self.axes)), back).reshape(self.scan.shape[:3])

    def write_mask(self, path: Path, volume: np.ndarray) -> None:
        dtype = np.uint8 if volume.min() >= 0 and volume.max() < 256 else np.int32
        mask = type(self.scan)(volume.astype(dtype), None)
        header = self.scan.header
        mask.header.set_zooms(header.get_zooms()[:3])
        mask.header.set_xyzt_units(header.get_xyzt_units()[0])
        mask.set_qform(header.get_qform(), int(header["qform_code"]))
        mask.set_sform(header.get_sform(), int(header["sform_code"]))
        nib.save(mask, path)


def read_scan(paths: Sequence[Path]) -> tuple[np.ndarray, Grid, list[str]]:
    """(slices, modalities, rows, columns) z-scores on the first modality's grid, and notes on what was mended."""
    stacks, notes = [], []
    scans = [_load(path) for path in paths]
    grid = _grid(scans[0][0])
    for path, (scan, volume) in zip(paths, scans, strict=True):
        finite = np.isfinite(volume)
        if not finite.all():
            notes.append("has NaN or infinite voxels, which were set to the scan's lowest value")
            volume = np.where(finite, volume, volume[finite].min() if finite.any() else 0)
        on_grid = _reorient(scan, volume, grid)
        if on_grid is None:
            notes.append("has modalities on different grids, so they were resampled to the first")
            on_grid = _resample(path, scan, volume, paths[0], grid)
        stacks.append(_standardize(grid.to_stack(on_grid)))
    return np.stack(stacks, axis=1), grid, notes


def read_scan_mask(path: Path, image: Path, grid: Grid) -> np.ndarray:
    scan, volume = _load(path)
    on_grid = _reorient(scan, volume, grid)
    if on_grid is None:
        raise InputError(
            f"{path} {volume.shape} does not lie on the grid of {image} {grid.scan.shape[:3]}: "
            "resample the mask to its scan, or correct its affine."
        )
    return np.rint(np.nan_to_num(grid.to_stack(on_grid), posinf=0, neginf=0)).astype(np.int32)


def _load(path: Path) -> tuple[Any, np.ndarray]:
    try:
        scan: Any = nib.load(path)
        if math.prod(scan.shape) > MAX_VOXELS:
            raise InputError(f"{path} has more than {MAX_VOXELS:,} voxels: crop it or scale it down.")
        if math.prod(scan.shape[3:]) != 1:
            raise InputError(f"{path} has the shape {scan.shape}: save each 3D volume as a file of its own.")
        if not np.isfinite(scan.affine).all() or np.linalg.matrix_rank(scan.affine) < 4:
            raise InputError(f"{path} has an affine that places it nowhere: convert it again from the original.")
        return scan, scan.get_fdata(dtype=np.float32, caching="unchanged").reshape((*scan.shape, 1, 1)[:3])
    except InputError:
        raise
    except (OSError, EOFError, ValueError, TypeError, zlib.error, nib.filebasedimages.ImageFileError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} is cut off or not NIfTI ({cause}): copy or convert it again.") from error
    except nib.spatialimages.HeaderDataError as error:
        raise InputError(f"{path} has a damaged header ({error}): convert it again.") from error


def _grid(scan: Any) -> Grid:
    order = np.argsort(io_orientation(scan.affine)[:, 0])
    sizes = nib.affines.voxel_sizes(scan.affine)[order] * MILLIMETRES.get(scan.header.get_xyzt_units()[0], 1)
    extents = np.array((*scan.shape, 1, 1)[:3])[order]
    # Slices lie across a flat axis, or else the coarsest one. Where none stands out they are axial.
    across = int(extents.argmin() if extents.min() == 1 else sizes.argmax() if sizes.max() > 1.3 * sizes[2] else 2)
    rows, columns = (axis for axis in range(3) if axis != across)
    first, second, third = (round(float(sizes[axis]), 4) for axis in (across, rows, columns))
    return Grid(scan, (across, rows, columns), (first, second, third))


def _reorient(scan: Any, volume: np.ndarray, grid: Grid) -> np.ndarray | None:
    """The volume in the grid's axis order, or None if its voxels are not the grid's."""
    turn = ornt_transform(io_orientation(scan.affine), io_orientation(grid.scan.affine))
    affine = scan.affine @ nib.orientations.inv_ornt_aff(turn, volume.shape)
    volume = apply_orientation(volume, turn)
    corners = np.array(list(np.ndindex(2, 2, 2))) * volume.shape
    shift = nib.affines.apply_affine(np.linalg.inv(grid.scan.affine) @ affine, corners) - corners
    return volume if volume.shape == _shape(grid) and np.abs(shift).max() < GRID_TOLERANCE else None


def _resample(path: Path, scan: Any, volume: np.ndarray, first: Path, grid: Grid) -> np.ndarray:
    target = (_shape(grid), grid.scan.affine)
    resampled = resample_from_to(nib.Nifti1Image(volume, scan.affine), target, order=1, cval=np.nan).get_fdata()
    placed = all(each.header["sform_code"] or each.header["qform_code"] for each in (scan, grid.scan))
    if not placed or np.isfinite(resampled).mean() < LEAST_OVERLAP:
        raise InputError(f"The headers of {path} and {first} do not place them in one space: register them first.")
    return np.nan_to_num(resampled, nan=volume.min()).astype(np.float32)


def _shape(grid: Grid) -> tuple[int, ...]:
    return (*grid.scan.shape, 1, 1)[:3]


def _standardize(stack: np.ndarray) -> np.ndarray:
    """Z-scores within the body, taken as the voxels brighter than the mean, so that air does not count."""
    body = stack[stack >= min(stack.mean(), stack.max())]
    return ((stack - body.mean()) / (body.std() or stack.std() or 1)).clip(-100, 100).astype(np.float16)
