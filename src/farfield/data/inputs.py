"""From the paths, pictures and arrays that a user gives to the samples to predict."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from farfield.core.console import warn
from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.core.settings import DataSettings
from farfield.data.dataset import Sample
from farfield.data.layouts import manifest, mask_places, nnunet, wmh
from farfield.data.layouts.asides import warn_of_asides
from farfield.data.layouts.image_files import gather
from farfield.data.layouts.rows import Rows, is_table, path_of
from farfield.data.preprocessing import Preprocessing
from farfield.formats.dicom_headers import ALL_SERIES, header_of, series_at
from farfield.formats.files import (
    MANIFEST_SUFFIXES,
    is_image,
    is_picture,
    is_scan,
    readable,
    refuse_foreign_format,
    stem,
    walk,
)
from farfield.formats.rasters import Content

OVERSHOOT = 0.2  # by which bicubic resizing may leave the range from 0 to 1


@runtime_checkable
class Tensor(Protocol):
    """torch's, which this package does not import."""

    def numpy(self) -> Any: ...


Input = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor | BinaryIO | Rows
Inputs = Input | Iterable[Input]


def as_list(inputs: Inputs) -> list[Any]:
    """Each input by itself, and so each picture of a batch."""
    if isinstance(inputs, np.ndarray | Tensor):
        batch: Any = inputs
        return list(batch) if batch.ndim == 4 else [inputs]
    if (
        is_table(inputs)
        or isinstance(inputs, str | bytes)
        or hasattr(inputs, "read")
        or not isinstance(inputs, Iterable)
    ):
        return [inputs]
    return [one for each in inputs for one in (as_list(each) if isinstance(each, np.ndarray | Tensor) else [each])]


def find_samples(inputs: Inputs, preprocessing: Preprocessing) -> tuple[list[Sample], list[str]]:
    """The samples, and a message for each input that gives none. One in memory is named by its place: "image 1"."""
    samples: dict[object, Sample] = {}
    problems: list[str] = []
    for number, given in enumerate(as_list(inputs), 1):
        try:
            if isinstance(given, str | os.PathLike):
                found = _samples_at(Path(given), preprocessing, problems)
            elif is_table(given):
                found = _listed_in(given, preprocessing, problems)
            else:
                samples[number] = _in_memory(f"image {number}", given, preprocessing)
                continue
            for sample in found:
                samples.setdefault(sample.images, sample)
        except InputError as error:
            problems.append(str(error))
    return list(samples.values()), list(dict.fromkeys(map(readable, problems)))


def _in_memory(name: str, given: Any, preprocessing: Preprocessing) -> Sample:
    content = _from_tensor(name, given, preprocessing) if isinstance(given, Tensor) else _content(name, given)
    if len(preprocessing.modalities) > 1:
        raise InputError(
            f"{name} is one image, and this model needs {', '.join(preprocessing.modalities)}: give paths."
        )
    if preprocessing.takes_scans and not isinstance(content, bytes):
        raise InputError(f"{name} has no geometry, and this model takes scans: give its path, or an open NIfTI file.")
    return Sample(name, (Path(f"{name}.nii" if preprocessing.takes_scans else name),), content=content)


def _from_tensor(name: str, tensor: Any, preprocessing: Preprocessing) -> np.ndarray:
    tensor = tensor.detach().cpu()
    array: np.ndarray = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if not array.size or array.ndim not in (2, 3) or (array.ndim == 3 and len(array) > 4 and not preprocessing.bands):
        raise InputError(f"{name} has the shape {array.shape}: give a tensor as (C, H, W) or (N, C, H, W).")
    if (
        array.dtype.kind == "f"
        and not preprocessing.floats
        and (array.min() < -OVERSHOOT or array.max() > 1 + OVERSHOOT)
    ):
        raise InputError(
            f"{name} runs from {array.min():.3g} to {array.max():.3g}: "
            "give floats from 0 to 1 or uint8, and do not normalize them, as the model does that itself."
        )
    if array.dtype.kind == "f" and not preprocessing.floats:
        array = array.clip(0, 1)
    return np.moveaxis(array, 0, -1) if array.ndim == 3 else array


def _content(name: str, given: Any) -> Content:
    if isinstance(given, Image.Image):
        # Pillow would lose the depth or the bands of a file that it has not decoded yet.
        file: Any = getattr(given, "fp", None)
        if given.format not in ("PNG", "TIFF") or not getattr(given, "tile", None) or file is None or given.tell():
            return given
        given = file
        given.seek(0)
    if isinstance(given, np.ndarray):
        return given
    try:
        content = given.read() if hasattr(given, "read") else given
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be read ({error}): open it with mode 'rb', and keep it open.") from error
    if not isinstance(content, bytes):
        raise InputError(
            f"{name} is a {type(given).__name__}: give a path, a Pillow image, an array, a tensor or a binary file."
        )
    return content


def _samples_at(path: Path, preprocessing: Preprocessing, problems: list[str]) -> Iterator[Sample]:
    if not path.exists() and not series_at(path):
        raise InputError(f"{path} does not exist: check the path.")
    if path.suffix.lower() in MANIFEST_SUFFIXES:
        return _listed_in(path, preprocessing, problems)
    return samples_of(_search(path, preprocessing) if path.is_dir() else [path], preprocessing, problems)


def _listed_in(table: Path | Rows, preprocessing: Preprocessing, problems: list[str]) -> Iterator[Sample]:
    listed = manifest.read_images(table)
    places = preprocessing.order_of(listed.modalities)
    if places is None:
        columns = ", ".join(f"path_{name}" for name in preprocessing.modalities) or "path"
        raise InputError(f"{path_of(table)} needs the columns {columns}.")
    problems += listed.problems
    warn_of_asides(listed.notices)
    return (replace(each, images=tuple(each.images[place] for place in places)) for each in listed.samples)


def samples_of(files: list[Path], preprocessing: Preprocessing, problems: list[str]) -> Iterator[Sample]:
    """Each is an image or a DICOM series. None is searched, or read as a manifest."""
    modalities, wants_scans = preprocessing.modalities, preprocessing.takes_scans
    for file in _each_series(files):
        if not is_image(file):
            refuse_foreign_format([file])
        if is_scan(file) != wants_scans:
            wanted = "NIfTI scans, NRRD, MetaImage or a DICOM series' folder" if wants_scans else "pictures"
            problems.append(f"{file} is not what this model takes: give {wanted}.")
        elif len(modalities) < 2:
            yield Sample(readable(str(file)), (file,))
        elif images := _with_other_modalities(file, modalities):
            yield Sample(readable(str(images[0])), images)
        else:
            problems.append(
                f"{file} needs all of {', '.join(modalities)}: put them in one folder under names that differ only "
                "in those words, or give a manifest with a path_<modality> column for each."
            )


def _each_series(images: list[Path]) -> Iterator[Path]:
    """A folder's only series goes by the folder's name, and each of several by its number."""
    for image in images:
        if (image.is_dir() or image.name == ALL_SERIES) and (found := series_at(image)):
            folder = image if image.is_dir() else image.parent
            yield from (folder / name if len(found) > 1 else folder for name in found)
        else:
            yield image


def _search(folder: Path, preprocessing: Preprocessing) -> list[Path]:
    """The images under a folder, without the masks and other scans that a data set keeps beside them."""
    files = [file for file in walk(folder) if file.name != nnunet.CARD]
    images, others = gather(folder, files, series=preprocessing.takes_scans)
    if not images:
        refuse_foreign_format(files[:100])
        raise InputError(f"{folder} holds no pictures or scans: check the path.")
    if others:
        warn(readable(f"{len(others)} files under {folder} are not pictures or scans, such as {others[0]}."))
    if wmh.recognises(images):
        wanted = preprocessing.modalities or wmh.MODALITIES
        return [
            file for file in images if wmh.is_modality(file) and stem(file).upper() in map(str.upper, wanted)
        ] or images
    places = mask_places.find(folder, images, DataSettings()) if preprocessing.masks else []
    masks = {mask for place in places for mask in place.masks}
    return [file for file in images if file not in masks and (is_picture(file) or not _is_segmentation(file))]


def _is_segmentation(file: Path) -> bool:
    header = header_of(file)
    return bool(header and header.segments)


def _with_other_modalities(file: Path, modalities: Sequence[str]) -> tuple[Path, ...] | None:
    """The files whose names differ from this one's only in the modality, or in nnU-Net's number for it."""
    if re.search(r"_\d{4}$", stem(file)):
        numbers = {fold(name): number for number, name in nnunet.channels_beside(file).items()}
        modalities = [
            name if name.isdigit() else numbers.get(fold(name), f"{place:04}") for place, name in enumerate(modalities)
        ]
    any_modality = re.compile("|".join(map(re.escape, sorted(modalities, key=len, reverse=True))), re.IGNORECASE)
    matches = list(any_modality.finditer(stem(file)))
    if not matches:
        return None
    before, after = stem(file)[: matches[-1].start()], stem(file)[matches[-1].end() :]
    siblings = {fold(stem(each)): each for each in file.parent.iterdir() if is_image(each)}
    names = [fold(before + modality + after) for modality in modalities]
    return tuple(siblings[name] for name in names) if all(name in siblings for name in names) else None
