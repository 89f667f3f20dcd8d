"""Writing DICOM SEG, by highdicom. `formats.dicom` reads it."""

import colorsys
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from farfield.core.errors import InputError, import_extra
from farfield.formats import dicom
from farfield.formats.annotations.base import Annotations, Predicted
from farfield.formats.dicom_headers import header_of, read_elements, series_at
from farfield.formats.dicom_pixels import of_frame
from farfield.formats.files import stem
from farfield.formats.volumes import millimetres

# Anonymizers remove these, and a segmentation must hold them, if only empty.
REQUIRED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "SliceThickness"),
)
MOST_LETTERS = 64
HUE_STEP = 0.382  # the golden angle, which keeps any number of colours apart


class DicomSeg(Annotations):
    """It joins its scan's study, so it names the same patient."""

    name = "dicom-seg"
    copies_pictures = False

    def refuse(self, source: Path) -> None:
        if not (header_of(source) or series_at(source)):
            raise InputError(f"{source} is not DICOM, so a DICOM SEG cannot refer to it: leave out --format.")
        import_extra("highdicom", "dicom-seg")  # a plain install on Python 3.14 lacks it

    def file(self, picture: Path) -> Path:
        return picture.with_name(f"{stem(picture)}.seg.dcm")

    def write(self, predictions: Iterable[Predicted], names: Sequence[str]) -> Iterator[tuple[Path, bytes]]:
        for source, picture, mask, *_ in predictions:
            content = io.BytesIO()
            try:  # highdicom's warnings and errors quote the header, such as the patient's name
                with warnings.catch_warnings(action="ignore"):
                    _segmentation(*_frames(source, mask), names[1:]).save_as(content)
            except (AttributeError, ValueError, TypeError) as error:
                cause = f"no {error.name}" if isinstance(error, AttributeError) and error.name else "an invalid value"
                raise InputError(
                    f"{source} has {cause} in its header, so a DICOM SEG cannot refer to it: "
                    "export it again, or leave out --format."
                ) from None
            yield self.file(picture), content.getvalue()


def _frames(source: Path, mask: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The files' headers, and the mask's frames in their order."""
    if series := next(iter(series_at(source).values()), None):
        scan, order = dicom.series_geometry(source, series)
        images = [read_elements(series[index].path, pixels=False) for index in order]
        for image in images:  # a scan need not state it, and a segmentation must
            image.SliceThickness = image.get("SliceThickness") or f"{scan.header.get_zooms()[2] * millimetres(scan):g}"
        return images, mask.T
    elements = read_elements(source, pixels=False)
    if mask.ndim == 2:
        return [elements], mask[None]
    across = np.cross(*np.reshape(of_frame(elements, 0, "PlaneOrientationSequence", "ImageOrientationPatient"), (2, 3)))
    positions = [
        of_frame(elements, index, "PlanePositionSequence", "ImagePositionPatient") for index in range(len(mask.T))
    ]
    return [elements], mask.T[np.argsort(np.argsort(np.array(positions) @ across))]


def _segmentation(images: list[Any], frames: np.ndarray, names: Sequence[str]) -> Any:
    import highdicom  # slow to import
    from pydicom.sr.codedict import codes

    for image in images:
        image.update({name: image.get(name) for name in REQUIRED})
    release = version("farfield")
    algorithm = highdicom.AlgorithmIdentificationSequence("Farfield", codes.DCM.ArtificialIntelligence, release)
    segments = [
        highdicom.seg.SegmentDescription(
            number,
            name[:MOST_LETTERS],
            codes.SCT.Tissue,
            codes.SCT.Tissue,
            "AUTOMATIC",
            algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(
                *colorsys.hsv_to_rgb((number - 1) * HUE_STEP % 1, 0.75, 240)
            ),
        )
        for number, name in enumerate(names, 1)
    ]
    return highdicom.seg.Segmentation(
        images,
        frames.astype(np.uint8 if len(names) < 256 else np.uint16),
        "BINARY",
        segments,
        series_instance_uid=highdicom.UID(),
        series_number=900,
        series_description="Farfield segmentation",
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="Farfield",
        manufacturer_model_name="Farfield",
        software_versions=release,
        device_serial_number="none",
        omit_empty_frames=bool(frames.any()),
        specific_character_set="ISO_IR 192",
    )
