"""NRRD and MetaImage, by SimpleITK."""

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from farfield.core.errors import InputError
from farfield.formats.base import Format
from farfield.formats.rasters import Source, naming_faults
from farfield.formats.volumes import LPS, MICROMETRE, Segment, Volume, check_geometry, millimetres, placed, unit_of

KIND = "NRRD or MetaImage"
MOST_LAYERS = 200
HEADER_BYTES = 2**16
# A pattern for the spellings of each unit in NRRD, and its millimetres.
UNITS = {"nm|nanomet.*": 1e-6, "[uµμ]m|micro.*": 1e-3, "cm|centimet.*": 10, "m|met(er|re)s?": 1000}


class ItkFormat(Format):
    """Its first suffix is that of a single file, and its second that of a header that names a file of voxels."""

    scans = True
    image_io: str

    def files(self, path: Path) -> list[Path]:
        voxels = self._voxel_file(path)
        return [path, voxels] if voxels and voxels.is_file() else [path]

    def count_pixels(self, path: Path) -> int:
        reader = self._reader(path)
        return math.prod(reader.GetSize()) * reader.GetNumberOfComponents()

    def read_scan(self, source: Source, most_volumes: int) -> Volume:
        import SimpleITK

        path = source.path
        if (named := self._voxel_file(path)) and not named.is_file():
            raise InputError(f"{path} keeps its voxels in {named.name}, which is missing: put that file beside it.")
        with naming_faults(path, KIND):
            reader = self._reader(path)
            size, space = reader.GetSize(), min(3, reader.GetDimension())
            affine = np.eye(4)
            steps = np.reshape(reader.GetDirection(), (len(size), len(size))) * reader.GetSpacing()
            affine[:space, :space], affine[:space, 3] = steps[:space, :space], reader.GetOrigin()[:space]
            shape, components = (*size, 1, 1)[:3], reader.GetNumberOfComponents()
            check_geometry(path, (*shape, *size[3:], components), affine, most_volumes)
            voxels = SimpleITK.GetArrayFromImage(reader.Execute()).reshape(-1, *shape[::-1], components)
        scan = placed(path, size[:3], affine, [1.0] if source.raw else _units(path))
        return Volume(scan, np.moveaxis(voxels, 4, 0).reshape(-1, *shape[::-1]).transpose(0, 3, 2, 1))

    def mask_suffix(self, path: Path) -> str:
        return self.suffixes[0]

    def write_mask(self, path: Path, labels: np.ndarray, scan: Any) -> None:
        self._write(path, labels, scan.affine * millimetres(scan))

    def _write(self, path: Path, labels: np.ndarray, affine: np.ndarray) -> None:
        import SimpleITK

        if path.suffix.lower() != self.suffixes[0]:
            raise InputError(f"A mask is saved as one file: end its name in {self.suffixes[0]}.")
        space, in_lps = labels.ndim, LPS @ affine
        spacing = np.linalg.norm(in_lps[:space, :space], axis=0)
        image = SimpleITK.GetImageFromArray(labels.T, isVector=False)
        image.SetSpacing(spacing.tolist())
        image.SetOrigin(in_lps[:space, 3].tolist())
        image.SetDirection((in_lps[:space, :space] / spacing).ravel().tolist())
        SimpleITK.WriteImage(image, str(path), useCompression=True)

    def _voxel_file(self, path: Path) -> Path | None:
        if path.suffix.lower() != self.suffixes[1]:
            return None
        named = re.search(rb"(?im)^(?:ElementDataFile\s*=|data ?file:)(.+)$", _header(path))
        return path.parent / os.fsdecode(named[1].strip()) if named else None

    def _reader(self, path: Path) -> Any:
        import SimpleITK

        reader = SimpleITK.ImageFileReader()
        reader.SetImageIO(self.image_io)
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        return reader


class MetaImage(ItkFormat):
    suffixes = (".mha", ".mhd")
    image_io = "MetaImageIO"


class Nrrd(ItkFormat):
    suffixes = (".nrrd", ".nhdr")
    image_io = "NrrdImageIO"

    def segment_names(self, path: Path) -> list[tuple[str, int]]:
        return [row[:2] for row in self._segment_table(path)]

    def read_segments(self, path: Path, onto: Any) -> tuple[Any, list[Segment]]:
        volume, segments = self.read_scan(Source(path), MOST_LAYERS), []
        for name, number, layer, value in self._segment_table(path):
            if not 0 <= layer < len(volume.voxels):
                raise InputError(f"{path} lists a segment in a layer that it does not have: save it again.")
            segments.append(Segment(name, number, np.flatnonzero(value == volume.voxels[layer].T)))
        return volume.scan, segments

    def write_mask(self, path: Path, labels: np.ndarray, scan: Any) -> None:
        """Micrometres stay micrometres, so that the mask lies on its scan also in viewers that ignore units."""
        if unit_of(scan) != MICROMETRE:
            super().write_mask(path, labels, scan)
            return
        self._write(path, labels, scan.affine)
        units = b"\nspace units: " + b" ".join([b'"microns"'] * labels.ndim)
        path.write_bytes(path.read_bytes().replace(b"\nspace origin:", units + b"\nspace origin:", 1))

    def _segment_table(self, path: Path) -> list[tuple[str, int, int, int]]:
        """Name, number, layer and value there of each segment that 3D Slicer declares. Layers reuse values."""
        with naming_faults(path, KIND):
            reader = self._reader(path)
            fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
            indices = sorted({int(match[1]) for key in fields if (match := re.match(r"Segment(\d+)_", key))})
            names = [fields.get(f"Segment{index}_Name") or str(index + 1) for index in indices]
            # Older files give each segment a layer of its own, and say neither.
            own_layers = reader.GetNumberOfComponents() > 1
            layers = [int(fields.get(f"Segment{index}_Layer", index if own_layers else 0)) for index in indices]
            values = [int(fields.get(f"Segment{index}_LabelValue", 1)) for index in indices]
        numbers = values if len(set(values)) == len(values) else range(1, len(values) + 1)
        return list(zip(names, numbers, layers, values, strict=True))


def _header(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(HEADER_BYTES)
    except OSError:  # reading in full will name it
        return b""


def _units(path: Path) -> list[float]:
    """The millimetres of each axis' unit, which ITK does not read. An unknown unit is a millimetre."""
    line = re.search(r"(?m)^(?:space )?units:(.*)$", _header(path).decode(errors="replace"))
    names = [name for name in re.findall(r'"([^"]*)"', line[1].lower() if line else "") if name]
    return [next((size for unit, size in UNITS.items() if re.fullmatch(unit, name)), 1) for name in names] or [1]
