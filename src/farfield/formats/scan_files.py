"""The voxels and labels in a scan's file or folder, whatever its format."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.formats.base import Format
from farfield.formats.outlines import LEFT_OUT
from farfield.formats.rasters import Source
from farfield.formats.registry import format_of
from farfield.formats.volumes import Volume

MAX_CHANNELS = 8  # more volumes in one file are a series in time
MAX_ONE_HOT = 200
OVERLAPPING = "has segments that overlap, where the smaller was kept"


def load(source: Source, most_volumes: int = MAX_CHANNELS) -> Volume:
    return _format(source.path).read_scan(source, most_volumes)


def segment_names(path: Path) -> list[tuple[str, int]]:
    """With their numbers, in a DICOM SEG or a segmentation of 3D Slicer. Empty for other masks."""
    found = format_of(path)
    return found.segment_names(path) if found else []


def load_mask(path: Path, onto: Any, values: Mapping[str, int], notes: list[str]) -> tuple[Any, np.ndarray]:
    """The geometry and the (x, y, z) labels. A segment has its name's value, or else the file's number for it."""
    if not segment_names(path):
        volume = load(Source(path), MAX_ONE_HOT)
        return volume.scan, volume.voxels[0] if len(volume.voxels) == 1 else _from_one_hot(path, volume.voxels)
    scan, segments = _format(path).read_segments(path, onto)
    labels = np.zeros(math.prod(scan.shape), np.int32)
    for name, number, places, outside in sorted(segments, key=lambda segment: -len(segment.places)):
        if values.get(fold(name)) == LEFT_OUT:
            continue
        if outside:
            notes.append(
                f"has contours of '{name}' outside its scan, which were left out: check that no slices are missing"
            )
        if labels[places].any():
            notes.append(OVERLAPPING)
        labels[places] = values.get(fold(name), number)
    return scan, labels.reshape((*scan.shape, 1)[:3], order="F")


def load_flat_mask(path: Path, values: Mapping[str, int]) -> tuple[np.ndarray, list[str]]:
    """(H, W) for a picture, which has no geometry to compare; and notes."""
    notes: list[str] = []
    labels = load_mask(path, None, values, notes)[1]
    if labels.shape[2] > 1:
        raise InputError(f"{path} has {labels.shape[2]} slices, and its image is one picture: give the whole series.")
    return np.rint(np.nan_to_num(labels[..., 0].T, posinf=0, neginf=0)).astype(np.int32, order="C"), notes


def read_volume(path: Path) -> np.ndarray:
    """The first volume of a file that may be a scan or a mask."""
    return load_mask(path, None, {}, [])[1] if segment_names(path) else load(Source(path)).voxels[0]


def _format(path: Path) -> Format:
    if found := format_of(path):
        return found
    raise InputError(f"{path} is no readable scan: give NIfTI, NRRD, MetaImage, a DICOM series or DICOM SEG.")


def _from_one_hot(path: Path, volumes: np.ndarray) -> np.ndarray:
    if (np.count_nonzero(volumes, axis=0) != 1).any():
        raise InputError(
            f"{path} has {len(volumes)} volumes that are not one-hot, with one for the background: "
            "merge them into one, with a value for each class."
        )
    return (volumes != 0).argmax(0).astype(np.uint8)
