"""DICOM, by pydicom: a picture, a series, a file of many frames, or a segmentation."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farfield.core.errors import InputError, abridge
from farfield.formats import rtstruct
from farfield.formats.base import Format
from farfield.formats.dicom_headers import (
    DICOM_SUFFIXES,
    Series,
    header_of,
    headers_in,
    left_out,
    numbers,
    read_elements,
    series_at,
)
from farfield.formats.dicom_pixels import frame_count, frames_of, in_units, of_frame, shown
from farfield.formats.rasters import Raster, Source, check_size, naming_faults
from farfield.formats.volumes import LPS, Segment, Volume, check_geometry, placed

KIND = "a DICOM image"
OUT_OF_PLACE = 0.2  # voxels by which a slice may miss an even, upright stack


class Dicom(Format):
    """One frame is a picture. A series, or a file of several frames or of segments, is a scan."""

    suffixes = DICOM_SUFFIXES
    scans = None

    def recognises(self, path: Path) -> bool:
        return bool(header_of(path) or series_at(path))

    def is_image(self, path: Path) -> bool:
        return self.recognises(path)

    def is_scan(self, path: Path) -> bool:
        header = header_of(path)
        return header.kind in ("volume", "segmentation") if header else bool(series_at(path))

    def files(self, path: Path) -> list[Path]:
        return [header.path for series in series_at(path).values() for header in series] or [path]

    def count_pixels(self, path: Path) -> int:
        if slices := [header for series in series_at(path).values() for header in series]:
            return sum(rows * columns for rows, columns in (header.size for header in slices))
        elements = read_elements(path, pixels=False)
        return elements.Rows * elements.Columns * int(elements.get("NumberOfFrames") or 1)

    def read_picture(self, source: Source) -> Raster | np.ndarray:
        from pydicom.pixels import apply_color_lut

        path = source.path
        with naming_faults(path, KIND), source.open() as file:
            elements = read_elements(file)
            if (count := frame_count(path, elements)) > 1:
                raise InputError(f"{path} has {count} frames, so it is no picture: give a single frame.")
            check_size(path, elements.Rows * elements.Columns)
            (stored,) = frames_of(path, elements)
            if elements.PhotometricInterpretation == "PALETTE COLOR":
                return apply_color_lut(stored, elements)
            if stored.ndim == 2 and not source.raw and (raster := shown(stored, elements)):
                return raster
            values = in_units(stored, elements, 0, raw=source.raw or stored.ndim == 3)
            return values.astype(np.int32) if values.dtype.kind == "f" and (values % 1 == 0).all() else values

    def read_scan(self, source: Source, most_volumes: int) -> Volume:
        """A folder gives its first series."""
        if series := next(iter(series_at(source.path).values()), None):
            return read_series(source, series)
        if not self.is_scan(source.path):
            raise InputError(f"{source.path} is no readable scan: give the folder of its series.")
        if self.segment_names(source.path):
            raise InputError(f"{source.path} is a DICOM segmentation, not a scan: give it as a mask.")
        return _read_frames(source)

    def segment_names(self, path: Path) -> list[tuple[str, int]]:
        header = header_of(path)
        return list(header.segments) if header else []

    def read_segments(self, path: Path, onto: Any) -> tuple[Any, list[Segment]]:
        with naming_faults(path, KIND):
            elements = read_elements(path)
            if "StructureSetROISequence" in elements:
                return onto, rtstruct.segments(path, elements, onto)
            affine, slices = _segment_slices(path, elements, onto)
            scan = placed(path, (elements.Columns, elements.Rows, int(slices.max()) + 1), affine)
            threshold = int(elements.get("MaximumFractionalValue") or 0) / 2
            places: dict[int, list[np.ndarray]] = defaultdict(lambda: [np.zeros(0, int)])
            for index, (place, frame) in enumerate(zip(slices, frames_of(path, elements), strict=True)):
                number = of_frame(elements, index, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
                labels = np.where(frame > threshold, number, 0) if number else frame  # a label map holds the numbers
                for each in np.unique(labels[labels > 0]).tolist():
                    places[each].append(np.flatnonzero(labels == each) + place * frame.size)
        return scan, [
            Segment(name, number, np.concatenate(places[number])) for name, number in self.segment_names(path)
        ]


def series_geometry(path: Path, series: Series) -> tuple[Any, np.ndarray]:
    """The geometry, and the slices' order in it."""
    first = series[0]
    if len(first.spacing) != 2 or not all(np.allclose(each.spacing or 0, first.spacing, rtol=1e-3) for each in series):
        raise InputError(f"{path} has slices without one PixelSpacing: export the series again.")
    affine, order = _stacked(path, [each.position for each in series], first.orientation, first.spacing)
    return placed(path, (*first.size[::-1], len(series)), affine), order


def read_series(source: Source, series: Series) -> Volume:
    folder = series[0].path.parent
    if damaged := [each.path for each in headers_in(folder) if each.kind == "damaged"]:
        raise InputError(f"{damaged[0]} is cut off or damaged, and may be a slice of its series: copy it again.")
    scan, order = series_geometry(source.path, series)
    voxels = np.empty(scan.shape[::-1], np.float32)
    for place, header in enumerate(series[index] for index in order):
        with naming_faults(header.path, KIND):
            elements = _grey(header.path)
            voxels[place] = in_units(next(frames_of(header.path, elements)), elements, 0, raw=source.raw)
    dropped = abridge([header.path.name for header in left_out(folder)], 3)
    notes = (f"has a localizer or lone slice beside its series, which was left out: {dropped}",) if dropped else ()
    return Volume(scan, voxels.T[None], _is_ct(series[0].modality), notes)


def _read_frames(source: Source) -> Volume:
    path = source.path
    with naming_faults(path, KIND):
        elements = _grey(path)
        check_geometry(path, (elements.Columns, elements.Rows, frame_count(path, elements)), np.eye(4))
        affine, order = _stacked(path, *_placement(path, elements))
        scan = placed(path, (elements.Columns, elements.Rows, len(order)), affine)
        voxels = np.empty(scan.shape[::-1], np.float32)
        for index, (place, stored) in enumerate(zip(np.argsort(order), frames_of(path, elements), strict=True)):
            voxels[place] = in_units(stored, elements, index, raw=source.raw)
        return Volume(scan, voxels.T[None], _is_ct(elements.get("Modality")))


def _segment_slices(path: Path, elements: Any, onto: Any) -> tuple[np.ndarray, np.ndarray]:
    """The affine, and each frame's slice. Empty frames are left out, so only the scan tells the slices' distance."""
    if not onto and not of_frame(elements, 0, "PlanePositionSequence", "ImagePositionPatient"):  # on a radiograph
        return np.eye(4), np.zeros(frame_count(path, elements), int)
    positions, orientation, spacing = _placement(path, elements)
    affine = _plane(orientation, spacing)
    heights = np.array(positions) @ affine[:3, 2]
    gaps = np.diff(np.unique(heights.round(2)))
    steps = abs(affine[:3, 2] @ (LPS @ onto.affine)[:3, :3]) if onto else [min(gaps, default=1)]
    affine[:3, 2] *= max(steps)
    affine[:3, 3] = positions[heights.argmin()]
    corners = (positions - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T
    slices = np.rint(corners[:, 2]).astype(int)
    if onto and abs(corners - np.outer(slices, (0, 0, 1))).max() > OUT_OF_PLACE:
        raise InputError(f"{path} has frames that lie between its scan's slices: export it on the scan's grid.")
    return affine, slices


def _grey(path: Path) -> Any:
    elements = read_elements(path)
    if not elements.PhotometricInterpretation.startswith("MONOCHROME"):
        raise InputError(f"{path} is in colour, and a scan must be grey: save its frames as pictures.")
    return elements


def _is_ct(modality: str | None) -> bool | None:
    return None if modality in (None, "", "OT") else modality == "CT"


def _placement(path: Path, elements: Any) -> tuple[np.ndarray, tuple[float, ...], tuple[float, ...]]:
    """Each frame's position, and the orientation and pixel spacing of all."""
    frames = range(frame_count(path, elements))
    turns = [numbers(of_frame(elements, i, "PlaneOrientationSequence", "ImageOrientationPatient")) for i in frames]
    orientation = turns[0] or (1, 0, 0, 0, 1, 0)
    spacing = numbers(of_frame(elements, 0, "PixelMeasuresSequence", "PixelSpacing"))
    positions = [numbers(of_frame(elements, i, "PlanePositionSequence", "ImagePositionPatient")) for i in frames]
    gap = elements.get("SpacingBetweenSlices") or elements.get("SliceThickness")
    if spacing and np.allclose(turns, turns[0], atol=0.01):
        if all(positions) and (elements.get("PerFrameFunctionalGroupsSequence") or len(frames) == 1):
            return np.array(positions), orientation, spacing
        if gap and "FrameTime" not in elements:
            along = np.outer(frames, float(gap) * _plane(orientation, spacing)[:3, 2])
            return along + (positions[0] or 0), orientation, spacing
    raise InputError(f"{path} does not place its frames as parallel slices, as a film does not: save them as pictures.")


def _plane(orientation: Sequence[float], spacing: Sequence[float]) -> np.ndarray:
    """The affine of one slice at the origin, a millimetre thick."""
    along_row, along_column = np.reshape(orientation, (2, 3))
    affine = np.eye(4)
    affine[:3, :3] = np.stack([along_row * spacing[1], along_column * spacing[0], np.cross(along_row, along_column)], 1)
    return affine


def _stacked(
    path: Path, positions: Any, orientation: Sequence[float], spacing: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """The affine that the slices' positions give, and their order in it."""
    affine = _plane(orientation, spacing)
    check_geometry(path, (1,), affine)
    corners = np.array(positions) @ np.linalg.inv(affine[:3, :3]).T  # in pixels, pixels and millimetres
    order = np.argsort(corners[:, 2])
    corners = corners[order] - corners[order[0]]
    heights, gaps = corners[:, 2], np.diff(corners[:, 2])
    resample = "resample it to an even grid, as with dcm2niix or 3D Slicer"
    if gaps.min() <= 0.01 * gaps.max():
        raise InputError(f"{path} has several slices at one position, such as echoes, times or copies: keep one set.")
    if abs(heights / gaps.mean() - np.arange(len(order))).max() > OUT_OF_PLACE:
        raise InputError(
            f"{path} has a missing slice or uneven gaps, from {gaps.min():.3g} to {gaps.max():.3g} mm: "
            f"add what is missing, or {resample}."
        )
    if abs(corners[:, :2]).max() > OUT_OF_PLACE:
        raise InputError(f"{path} has slices that are shifted against each other, as by a gantry tilt: {resample}.")
    affine[:3, 2] *= gaps.mean()
    affine[:3, 3] = positions[order[0]]
    return affine, order
