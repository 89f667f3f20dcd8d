"""Recognising how a data set is laid out. Each layout's reader is a module here."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from farfield.core.errors import InputError, abridge, raise_problems
from farfield.core.names import usual_spellings
from farfield.core.settings import DataSettings
from farfield.data.dataset import Dataset, Sample
from farfield.data.files import DICOM_REMEDY, MANIFEST_SUFFIXES, is_dicom, is_image, is_scan, walk
from farfield.data.layouts import class_folders, manifest, mask_folders, parquet, split_lists, wmh


def read_dataset(path: Path, settings: DataSettings) -> Dataset:
    if not path.exists():
        raise InputError(f"{path} does not exist: give a folder of <domain>/<class>/<picture>, or a manifest.")
    dataset = _read_folder(path, settings) if path.is_dir() else _read_file(path, settings)
    if not dataset.samples:
        raise_problems(dataset.problems)
        raise InputError(f"{path} holds no samples: check that it is the right {dataset.layout}.")
    _check_kinds(path, dataset)
    spelling = usual_spellings(sample.domain for sample in dataset.samples)
    dataset.samples = [
        replace(sample, domain=spelling[sample.domain], group=_group(sample, settings.group_pattern))
        for sample in dataset.samples
    ]
    return dataset


def _read_file(path: Path, settings: DataSettings) -> Dataset:
    if path.suffix.lower() == ".parquet":
        return parquet.read([path], settings)
    if path.suffix.lower() in {*MANIFEST_SUFFIXES, ".txt"}:
        return manifest.read(path, settings)
    raise InputError(f"{path} is not a data set: give a folder, a Parquet file, or a manifest saved as CSV.")


def _read_folder(root: Path, settings: DataSettings) -> Dataset:
    files = list(walk(root))
    images = [file for file in files if is_image(file)]
    others = [file for file in files if not is_image(file)]
    lists = [file for file in others if split_lists.NAME.fullmatch(file.name)]
    tables = [file for file in others if file.suffix.lower() == ".parquet"]
    manifests = [file for file in others if file.suffix.lower() in MANIFEST_SUFFIXES and file.parent == root]
    unsorted = len({image.parent for image in images}) < 2
    under_one_folder = len({image.parts[len(root.parts)] for image in images}) < 2
    if tables and unsorted:
        return parquet.read(tables, settings)
    if len(manifests) == 1 and (unsorted or (under_one_folder and manifest.recognises(manifests[0], settings))):
        return manifest.read(manifests[0], settings)
    if not images:
        if dicom := next((file for file in others[:100] if file.is_file() and is_dicom(file)), None):
            raise InputError(f"{dicom} is DICOM, which Farfield does not read: {DICOM_REMEDY}.")
        raise InputError(f"{root} holds no pictures or scans: lay them out as <domain>/<class>/<picture>.")

    if wmh.recognises(images):
        dataset = wmh.read(root, images, settings)
    elif mask_folders.recognises(root, images):
        dataset = mask_folders.read(root, images)
    elif lists:
        dataset = split_lists.read(lists)
        others = [file for file in others if file not in lists]
    else:
        dataset = class_folders.read(root, images)
    if others:
        kinds = [f"{count} {suffix or 'without suffix'}" for suffix, count in Counter(f.suffix for f in others).items()]
        hint = f" If {manifests[0].name} is a manifest, give it as the data." if manifests else ""
        dataset.notices.append(f"Other files are not used ({abridge(kinds)}), such as {others[0]}.{hint}")
    return dataset


def _check_kinds(path: Path, dataset: Dataset) -> None:
    images = {is_scan(image): image for sample in dataset.samples for image in sample.images}
    if True in images and dataset.task == "classification":
        raise InputError(
            f"{images[True]} is a volume with one label, and Farfield classifies only pictures: "
            "add a mask for each scan to segment it, or save slices as PNG."
        )
    if len(images) > 1:
        raise InputError(f"{path} mixes scans ({images[True]}) and pictures ({images[False]}): keep one kind.")


def _group(sample: Sample, pattern: str | None) -> str | None:
    if pattern is None:
        return sample.group
    try:
        match = re.search(pattern, sample.name)
    except re.error as error:
        raise InputError(f"data.group_pattern is not a regular expression ({error}): try 'patient\\d+'.") from error
    return match[0] if match else sample.group
