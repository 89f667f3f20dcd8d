"""The list of layouts, and reading a data set by the one that fits."""

import os
from dataclasses import replace
from pathlib import Path

from farfield.core.errors import InputError, raise_problems
from farfield.core.names import match_name, usual_spellings
from farfield.core.settings import DataSettings
from farfield.data.audit import without_negatives
from farfield.data.dataset import Dataset, Sample
from farfield.data.layouts import annotations, class_folders, manifest, mask_folders, nnunet, parquet, split_lists, wmh
from farfield.data.layouts.image_files import gather
from farfield.data.layouts.layout import Layout, Listing
from farfield.data.layouts.mask_places import Place
from farfield.data.layouts.patients import identify_patients
from farfield.data.layouts.rows import Source, path_of
from farfield.data.layouts.segments import name_segments
from farfield.data.layouts.words import names_images, names_masks
from farfield.data.recoding import add_recodings
from farfield.formats.dicom_headers import header_of
from farfield.formats.files import FOREIGN_FORMATS, is_picture, is_scan, readable, refuse_foreign_format, walk
from farfield.storage.files import read_ledger

__all__ = ["LAYOUTS", "Layout", "Listing", "read_dataset"]

CLASS_FOLDERS = Layout("classes", class_folders.matches, class_folders.read)
MASKS = Layout("masks", mask_folders.matches, mask_folders.read)
ANNOTATIONS = Layout("annotations", annotations.matches, annotations.read)
LAYOUTS = [
    CLASS_FOLDERS,
    MASKS,
    ANNOTATIONS,
    Layout("manifest", manifest.matches, manifest.read),
    Layout("parquet", parquet.matches, parquet.read),
    Layout("split-lists", split_lists.matches, split_lists.read),
    Layout("wmh", wmh.matches, wmh.read),
]


def read_dataset(data: Source, settings: DataSettings, *, labelled: bool = True, masks: Path | None = None) -> Dataset:
    """Read a folder, a file, or a manifest's rows in memory.

    Unless `labelled`, samples without a label or mask are kept, and are no problem.
    With `masks`, that folder holds the masks of the images in `data`.
    """
    path = path_of(data)
    if isinstance(data, str | os.PathLike):
        dataset = _read_path(path, settings, labelled, masks)
    elif masks:
        raise InputError("A table names its own masks: give it a column 'mask', and leave out the argument masks.")
    else:
        dataset = manifest.read_table(data, settings, labelled=labelled)
    if labelled:
        problems, notices = dataset.without_labels()
        dataset.problems += problems
        dataset.notices += notices
    else:
        dataset.samples += [sample for sample, _ in dataset.unlabelled]
    dataset.problems, dataset.notices = list(map(readable, dataset.problems)), list(map(readable, dataset.notices))
    if not dataset.samples:
        raise_problems(dataset.problems)
        raise InputError(f"{path} holds no samples in the layout '{dataset.layout}': check the path and data.layout.")
    _check_kinds(path, dataset)
    if labelled and not settings.classes:  # a model that has its labels can still be scored on them
        raise_problems(without_negatives(dataset.samples))
    samples = [_with_readable_names(sample).sized_by(settings) for sample in dataset.samples]
    spelling = usual_spellings(sample.domain for sample in samples)
    dataset.samples = [replace(sample, domain=spelling[sample.domain]) for sample in samples]
    identify_patients(dataset, settings)
    name_segments(dataset, settings)
    add_recodings(dataset, settings)
    return dataset


def _read_path(path: Path, settings: DataSettings, labelled: bool, masks: Path | None) -> Dataset:
    if not path.exists():
        raise InputError(f"{path} does not exist: give a folder of <domain>/<class>/<picture>, or a manifest.")
    if (shown := readable(str(path.absolute()))) != str(path.absolute()):
        raise InputError(f"The path {shown} is not UTF-8, so it cannot be recorded: rename it.")
    if masks:
        return _read_two_folders(path, masks, settings)
    listing = _list(path.parent if path.name == nnunet.CARD else path, settings, labelled)
    layout, empty = _choose(path, listing), annotations.empty_exports(listing)
    if labelled and layout is CLASS_FOLDERS and not (settings.layout or settings.as_classes):
        raise_problems(empty)  # or the sites' folders would be taken for classes
    dataset = layout.read(listing)
    dataset.notices += empty
    return dataset


def _list(path: Path, settings: DataSettings, labelled: bool) -> Listing:
    if not path.is_dir():
        return Listing(path.parent, [], [path], settings, labelled)
    images, others = gather(
        path, [file for file in walk(path) if not _is_aside(file, path)], series=not settings.as_classes
    )
    foreign = [file for file in others if file.suffix.lower() in FOREIGN_FORMATS]
    if len(foreign) >= len(images):
        refuse_foreign_format(foreign)
    return Listing(path, images, others, settings, labelled)


def _is_aside(file: Path, root: Path) -> bool:
    """A table that `predict` wrote, or an RTSTRUCT among the images where the masks have a folder of their own."""
    if is_picture(file) or not (header := header_of(file)) or header.modality != "RTSTRUCT":
        return file.name in ("measurements.csv", "objects.csv", "volumes.csv") and file.name in read_ledger(file.parent)
    folders = (folder for folder in file.parents if root in folder.parents and names_images(folder.name))
    return any(each.is_dir() and names_masks(each.name) for folder in folders for each in folder.parent.iterdir())


def _choose(path: Path, listing: Listing) -> Layout:
    if listing.settings.layout:
        by_name = {layout.name: layout for layout in LAYOUTS}
        return by_name[match_name("layout", listing.settings.layout, list(by_name))]
    fitting = [layout for layout in LAYOUTS if layout.matches(listing)]
    fitting = [layout for layout in fitting if layout is not CLASS_FOLDERS] or fitting  # any pictures would fit that
    if ANNOTATIONS in fitting and MASKS in fitting:  # it also reads the sites that have masks
        fitting.remove(MASKS)
    if len(fitting) > 1:
        choices = " or ".join(f"--set data.layout={layout.name}" for layout in fitting)
        raise InputError(f"{path} can be read in {len(fitting)} layouts: choose with {choices}.")
    if not fitting and path.is_dir():
        raise InputError(f"{path} holds no pictures or scans: lay them out as <domain>/<class>/<picture>.")
    if not fitting:
        raise InputError(f"{path} is not a data set: give a folder, a Parquet file, or a manifest saved as CSV.")
    return fitting[0]


def _read_two_folders(images: Path, masks: Path, settings: DataSettings) -> Dataset:
    for folder in (images, masks):
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder: with --masks, give a folder of images and a folder of masks.")
    images, masks = (Path(os.path.abspath(folder)) for folder in (images, masks))  # noqa: PTH100 (keeps links)
    if images.is_relative_to(masks):
        raise InputError(f"The masks' folder {masks} holds the images too: leave out --masks, or give their own.")
    found, marked = (gather(folder, list(walk(folder)))[0] for folder in (images, masks))
    found = [image for image in found if not image.is_relative_to(masks)]
    place = Place(images.parent, images.name, str(masks), found, marked, paired=len(found) == len(marked) == 1)
    return mask_folders.read_places(images.parent, [place], settings)


def _check_kinds(path: Path, dataset: Dataset) -> None:
    classes = {sample.label for sample in dataset.samples if sample.label}
    # Beside a single class, what was left out is no stray file.
    left_out = [sample for sample, _ in dataset.unlabelled] if len(classes) == 1 else []
    images = {is_scan(image): image for sample in dataset.samples + left_out for image in sample.images}
    if len(images) > 1:
        raise InputError(
            f"{path} mixes scans ({images[True]}) and pictures ({images[False]}): keep one kind. "
            f"If the pictures are a mask for each slice, {mask_folders.STACK_SLICES}"
        )


def _with_readable_names(sample: Sample) -> Sample:
    label, group = (each and readable(each) for each in (sample.label, sample.group))
    return replace(sample, name=readable(sample.name), domain=readable(sample.domain), label=label, group=group)
