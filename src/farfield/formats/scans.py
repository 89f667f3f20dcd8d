"""Scans of any format as stacks of slices in one orientation, and masks back on the scan's own grid."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.orientations import apply_orientation, io_orientation, ornt_transform
from nibabel.processing import resample_from_to

from farfield.core.errors import InputError
from farfield.formats import dicom, hounsfield, scan_files
from farfield.formats.base import Format
from farfield.formats.dicom_headers import Series, header_of, series_at
from farfield.formats.nifti import Nifti
from farfield.formats.rasters import Source
from farfield.formats.registry import format_named
from farfield.formats.volumes import MICROMETRE, Volume, millimetres, unit_of

GRID_TOLERANCE = 0.25  # voxels at the far corner
ROUNDING = 1e-3  # of an affine's numbers, in voxels; over a large grid it adds up to more
PLAUSIBLE_MILLIMETRES = (0.002, 50)
LEAST_OVERLAP = 0.5
RAS = np.array([[0, 1], [1, 1], [2, 1]])
Region = tuple[slice, ...]


@dataclass(frozen=True)
class Grid:
    """A scan's geometry. Stacks are (slices, rows, columns), whatever the file's axis order."""

    scan: Any  # a nibabel image, kept for its header
    axes: tuple[int, int, int]  # the axis of RAS space behind each axis of the stack
    spacing: tuple[float, float, float]  # millimetres along the stack's axes

    @property
    def own_spacing(self) -> list[float]:
        """Millimetres along the file's axes."""
        return [self.spacing[self.axes.index(axis)] for axis in io_orientation(self.scan.affine)[:, 0]]

    def as_stack(self, volume: np.ndarray) -> np.ndarray:
        """A view, which can be written to."""
        return apply_orientation(volume, io_orientation(self.scan.affine)).transpose(self.axes)

    def from_stack(self, stack: np.ndarray) -> np.ndarray:
        back = ornt_transform(RAS, io_orientation(self.scan.affine))
        return apply_orientation(stack.transpose(np.argsort(self.axes)), back).reshape(self.scan.shape[:3])

    def write_mask(self, path: Path, volume: np.ndarray) -> None:
        """In the format that the path's suffix names."""
        volume = volume.astype(np.uint8 if volume.min() >= 0 and volume.max() < 256 else np.int32)
        (format_named(path) or Format()).write_mask(path, volume, self.scan)


@dataclass(frozen=True)
class Scan:
    stacks: list[np.ndarray]  # float32 in the files' units, one for each channel, on the first one's grid
    ct: tuple[bool, ...]  # of each channel, by its header or else by its values
    grid: Grid
    notes: list[str]  # on what was mended


def read_scan(sources: Sequence[Source], mask: Path | None, *, clips_air: bool) -> Scan:
    """The mask chooses among several series in one folder."""
    files, first = [_load(source, mask) for source in sources], sources[0].path
    stacks, ct, notes = [], [], [note for file in files for note in file.notes]
    grid = _grid(files[0].scan)
    _check_spacing(first, grid)
    for source, file in zip(sources, files, strict=True):
        for stored in file.voxels:
            volume = stored.astype(np.float32, copy=False)
            if not np.isfinite(volume).all():
                notes.append("has NaN or infinite voxels, which were set to the scan's lowest value")
                finite = np.isfinite(volume)
                volume = np.where(finite, volume, volume[finite].min() if finite.any() else 0)
            on_grid, region = _region(file.scan.affine, volume, grid.scan.affine, _shape(grid.scan))
            if region is None or on_grid.shape != _shape(grid.scan):
                notes.append("has modalities on different grids, so they were resampled to the first")
                on_grid = _resample(source.path, file.scan, volume, first, grid)
            stack = np.array(grid.as_stack(on_grid), order="C")
            ct.append(hounsfield.shows_air(stack) if file.ct is None else file.ct)
            stacks.append(np.maximum(stack, hounsfield.AIR, out=stack) if ct[-1] and clips_air else stack)
    return Scan(stacks, tuple(ct), grid, notes)


def read_scan_mask(path: Path, image: Path, grid: Grid, values: Mapping[str, int], notes: list[str]) -> np.ndarray:
    """`values` gives those of named segments."""
    scan, volume = scan_files.load_mask(path, grid.scan, values, notes)
    volume, region = _mask_region(scan, volume, grid.scan)
    # NIfTI of another size at the same corner was more likely resized than cropped.
    doubtful = isinstance(format_named(path), Nifti) and region and not any(part.start for part in region)
    if region is None or (doubtful and volume.shape != _shape(grid.scan)):
        cause = ""
        if _shape(scan) == _shape(grid.scan):
            cause = ", as happens when a mask is saved from an array without its scan's header"
        elif _shape(scan) == _shape(grid.scan)[::-1]:
            cause = ", and its axes are reversed, as happens when a SimpleITK array is saved with nibabel"
        raise InputError(
            f"{path} {_shape(scan)} does not lie on the grid of {image} {grid.scan.shape[:3]}{cause}: "
            "resample the mask to its scan, or correct its affine."
        )
    mask = np.zeros(grid.as_stack(np.broadcast_to(0, _shape(grid.scan))).shape, np.int32)
    part = grid.from_stack(mask).reshape(_shape(grid.scan))[region]  # a view
    for index in range(volume.shape[2]):  # by slices, to spare memory
        part[..., index] = np.rint(np.nan_to_num(volume[..., index], posinf=0, neginf=0))
    return mask


def standardize(stack: np.ndarray, out: np.ndarray) -> None:
    """Z-scores within the body, taken as the voxels brighter than the mean, so that air does not count."""
    body = stack[stack >= min(stack.mean(), stack.max())]
    mean, deviation = body.mean(), body.std() or stack.std() or 1
    for index, pixels in enumerate(stack):
        out[index] = ((pixels - mean) / deviation).clip(-100, 100)


def _load(source: Source, mask: Path | None) -> Volume:
    path = source.path
    found = series_at(path) if source.content is None else {}
    if mask and len(found) > 1:
        header = header_of(mask)
        named = {name: each for name, each in found.items() if header and header.outlined == each[0].series}
        found = named if len(named) == 1 else {n: s for n, s in found.items() if _holds(path, s, mask)} or found
    if len(found) > 1:
        listed = ", ".join(f"{name} ({len(each)} slices, as {each[0].path.name})" for name, each in found.items())
        folder = next(iter(found.values()))[0].path.parent
        raise InputError(
            f"{folder} holds several series{f', and {mask} does not single one out' if mask else ''}: {listed}. "
            f"Keep one in the folder, or name it in a manifest, as {folder.name}/{next(iter(found))}."
        )
    return dicom.read_series(source, *found.values()) if found else scan_files.load(source)


def _holds(path: Path, series: Series, mask: Path) -> bool:
    try:
        scan = dicom.series_geometry(path, series)[0]
        return _mask_region(*scan_files.load_mask(mask, scan, {}, []), scan)[1] is not None
    except InputError:
        return False


def _check_spacing(path: Path, grid: Grid) -> None:
    """Microscopes do give tiny voxels, but then the header says that they are not millimetres."""
    least, most = PLAUSIBLE_MILLIMETRES
    within = grid.spacing[1:]
    if max(within) > most or min(within) <= 0 or (max(within) < least and unit_of(grid.scan) != MICROMETRE):
        raise InputError(
            f"{path} has a voxel size of {within[0]:g}×{within[1]:g} mm, which no scanner gives: "
            "if that is micrometres or metres, set the unit in its header."
        )


def _grid(scan: Any) -> Grid:
    order = np.argsort(io_orientation(scan.affine)[:, 0])
    sizes = nib.affines.voxel_sizes(scan.affine)[order] * millimetres(scan)
    extents = np.array(_shape(scan))[order]
    # Slices lie across a flat axis, or else the coarsest one. Where none stands out they are axial.
    across = int(extents.argmin() if extents.min() == 1 else sizes.argmax() if sizes.max() > 1.3 * sizes[2] else 2)
    rows, columns = (axis for axis in range(3) if axis != across)
    first, second, third = (
        round(float(sizes[axis]), 4 if sizes[axis] >= 0.01 else 9) for axis in (across, rows, columns)
    )
    return Grid(scan, (across, rows, columns), (first, second, third))


def _mask_region(scan: Any, volume: np.ndarray, onto: Any) -> tuple[np.ndarray, Region | None]:
    """A mask may count in the scan's unit without saying so, or in its own.

    It may also lie on the scan's qform: registration moves only the sform, and ITK's tools draw on the qform.
    """
    affines = [onto.affine, np.diag([*[millimetres(onto) / millimetres(scan)] * 3, 1]) @ onto.affine]
    with contextlib.suppress(ValueError):  # an invalid quaternion
        if onto.header["qform_code"] and np.isfinite(onto.get_qform()).all():
            affines.append(onto.get_qform())
    found = [_region(scan.affine, volume, affine, _shape(onto)) for affine in affines]
    return next((each for each in found if each[1]), found[0])


def _region(
    affine: np.ndarray, volume: np.ndarray, onto: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray, Region | None]:
    """The volume in the axis order of the grid `onto`, and its place there: None if its voxels are not that grid's."""
    turn = io_orientation(np.linalg.inv(onto) @ affine)
    relative = np.linalg.inv(onto) @ affine @ nib.orientations.inv_ornt_aff(turn, volume.shape)
    volume, start = apply_orientation(volume, turn), np.rint(relative[:3, 3]).astype(int)
    relative[:3, 3] -= start
    corners = np.array(list(np.ndindex(2, 2, 2))) * volume.shape
    shift = np.abs(nib.affines.apply_affine(relative, corners) - corners).max()
    rounded = np.allclose(relative, np.eye(4), rtol=0, atol=ROUNDING)
    inside = (start >= 0).all() and (start + volume.shape <= shape).all()
    fits = inside and (shift < GRID_TOLERANCE or rounded)
    return volume, tuple(map(slice, start, start + volume.shape)) if fits else None


def _resample(path: Path, scan: Any, volume: np.ndarray, first: Path, grid: Grid) -> np.ndarray:
    target = (_shape(grid.scan), grid.scan.affine)
    resampled = np.asarray(resample_from_to(nib.Nifti1Image(volume, scan.affine), target, order=1, cval=np.nan).dataobj)
    placed = all(each.header["sform_code"] or each.header["qform_code"] for each in (scan, grid.scan))
    if not placed or np.isfinite(resampled).mean() < LEAST_OVERLAP:
        raise InputError(f"The headers of {path} and {first} do not place them in one space: register them first.")
    return np.nan_to_num(resampled, copy=False, nan=volume.min())


def _shape(scan: Any) -> tuple[int, ...]:
    return (*scan.shape, 1, 1)[:3]
