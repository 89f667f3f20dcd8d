"""DICOM RTSTRUCT: named regions, as contours in the patient's space."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import shapely

from farfield.core.errors import InputError
from farfield.formats.outlines import inside
from farfield.formats.volumes import LPS, Segment, millimetres

OFF_SLICE = 0.25  # of the slices' distance


def segments(path: Path, elements: Any, onto: Any) -> list[Segment]:
    """On the grid `onto`. A contour within another is a hole, and points and open lines have no voxels."""
    if onto is None:
        raise InputError(f"{path} is an RTSTRUCT, which needs a scan to lie in: give the whole series as its image.")
    to_voxels = np.linalg.inv(onto.affine) @ np.diag([*[1 / millimetres(onto)] * 3, 1]) @ LPS
    names = {each.ROINumber: str(each.get("ROIName") or each.ROINumber) for each in elements.StructureSetROISequence}
    if len(names) < len(elements.StructureSetROISequence):
        raise InputError(f"{path} gives one ROINumber to two regions: export it again.")
    found, drawn = [], False
    for region in elements.ROIContourSequence:
        name = names[region.ReferencedROINumber]
        voxels = np.zeros((*onto.shape, 1)[:3], bool, order="F")
        outside = False
        for (axis, index), rings in _rings(f"{path}, region '{name}'", region, to_voxels).items():
            drawn = True
            if not 0 <= index < voxels.shape[axis]:
                outside = True
                continue
            plane = np.moveaxis(voxels, axis, 0)[index].T
            for ring in dict.fromkeys(shapely.normalize(rings)):  # one stored twice would be its own hole
                box, pixels = inside(ring, plane.shape)
                plane[box] ^= pixels
                outside |= not pixels.size
        found.append(Segment(name, 0, np.flatnonzero(voxels.T), outside))
    if drawn and not any(len(each.places) for each in found):
        raise InputError(f"{path} has all its contours outside its scan: give the series that they were drawn on.")
    return found


def _rings(item: str, region: Any, to_voxels: np.ndarray) -> dict[tuple[int, int], list[shapely.Polygon]]:
    """By the axis and the index of their slice."""
    rings = defaultdict(list)
    for number, contour in enumerate(region.get("ContourSequence") or (), 1):
        data = np.array(contour.get("ContourData") or (), float)
        if data.size % 3:
            raise InputError(f"{item}, contour {number} has {data.size} numbers, not three a point: export it again.")
        if "CLOSED" not in contour.ContourGeometricType or data.size < 9:
            continue
        points = nib.affines.apply_affine(to_voxels, data.reshape(-1, 3)).round(2)
        axis = 2 - int(np.ptp(points, axis=0)[::-1].argmin())
        index = round(points[0, axis])
        if not abs(points[:, axis] - index).max() <= OFF_SLICE:
            raise InputError(f"{item}, contour {number} lies on no slice: give the series that it was drawn on.")
        rings[axis, index].append(shapely.Polygon(np.delete(points, axis, 1) + 0.5))
    return rings
