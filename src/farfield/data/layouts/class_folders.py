"""`<domain>/<class>/<file>`, with or without domains, and with folders of splits or patients at any level."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.data.dataset import ONLY_DOMAIN, Dataset, Sample, splits_named
from farfield.data.layouts.layout import Listing
from farfield.data.layouts.patients import folders_of_one_patient
from farfield.data.layouts.words import IMAGE_WORDS, UNLABELLED_WORDS, name_patients

Folders = tuple[str, ...]
AS_CLASSES = "--set data.as_classes=true makes them classes"


@dataclass
class PicturePath:
    """A picture, and those of its folders that nothing has explained yet."""

    image: Path
    folders: Folders
    splits: tuple[str, ...] = ()
    patient: str | None = None
    loose: bool = False  # it has no class, so its folders can only be a domain


def matches(listing: Listing) -> bool:
    return bool(listing.images)


def read(listing: Listing) -> Dataset:
    root, as_classes, labelled = listing.root, listing.settings.as_classes, listing.labelled
    pictures = [PicturePath(image, image.parts[len(root.parts) : -1]) for image in listing.images]
    dataset = Dataset("", [])
    while _usual_depth(pictures) > 2 and len(tops := {p.folders[0] for p in pictures if len(p.folders) > 1}) == 1:
        if splits_named(*tops):
            break
        for picture in pictures:
            picture.folders = picture.folders[1:]
    _take_splits(pictures, as_classes)
    if not as_classes:
        _take_plain_folders(pictures)
        _take_patients(pictures, dataset)

    depth = _usual_depth([picture for picture in pictures if not picture.loose])
    if depth > 2 and labelled:
        example = next(picture.image for picture in pictures if len(picture.folders) == depth)
        raise InputError(
            f"Cannot tell the domain and class of {example}: "
            "lay pictures out as <domain>/<class>/<picture>, or list them in a manifest."
        )
    for picture in pictures:
        folders = picture.folders
        unlabelled = picture.loose or depth not in (1, 2) or len(folders) < depth
        domain = folders[0] if folders and (depth != 1 or (unlabelled and not picture.loose)) else ONLY_DOMAIN
        sample = Sample(
            name="/".join(picture.image.parts[len(root.parts) :]),
            images=(picture.image,),
            domain=domain,
            label=None if unlabelled else folders[depth - 1],
            group=picture.patient and f"{domain}/{picture.patient}",
            splits=picture.splits,
        )
        if unlabelled:
            dataset.unlabelled.append((sample, None))
        else:
            dataset.samples.append(sample)
    dataset.layout = "domain and class folders" if depth == 2 else "class folders" if dataset.samples else "folders"
    dataset.layout += " with splits" if any(picture.splits for picture in pictures) else ""
    dataset.notices += listing.unused()
    if labelled and pictures and not dataset.samples:
        raise InputError(
            f"{pictures[0].image} lies in no class folder and has no mask: lay files out as <domain>/<class>/<picture> "
            f"or <domain>/{{images,masks}}/<file>, or list them in a manifest. {' '.join(dataset.notices)}".strip()
        )
    return dataset


def _usual_depth(pictures: list[PicturePath]) -> int:
    return Counter(len(picture.folders) for picture in pictures).most_common(1)[0][0] if pictures else 0


def _take_splits(pictures: list[PicturePath], as_classes: bool) -> None:
    """A class may be called "train". It is a split where its siblings all are, or where one of them has folders."""
    children: dict[Folders, set[str]] = defaultdict(set)
    for folders in {picture.folders for picture in pictures}:
        for level, name in enumerate(folders):
            children[folders[:level]].add(name)
    depth = _usual_depth(pictures)
    only_splits_last = not as_classes and all(splits_named(p.folders[-1]) for p in pictures if p.folders)
    for picture in pictures:
        folders = picture.folders
        for level, name in enumerate(folders):
            splits = [each for each in children[folders[:level]] if splits_named(each)]
            deeper = any((*folders[:level], each) in children for each in splits)
            inner = level < len(folders) - 1
            alone_on_top = level == 0 and len(splits) == 1 and len(children[()]) > 1 and inner and depth <= 2
            if splits_named(name) and (deeper or only_splits_last) and not alone_on_top:
                picture.splits, picture.folders = splits_named(name), folders[:level] + folders[level + 1 :]
                picture.loose = not inner and (deeper or depth < 3)
                break


def _take_plain_folders(pictures: list[PicturePath]) -> None:
    """`images` or `unlabelled` says nothing of a class."""
    all_plain = all(fold(picture.folders[-1]) in IMAGE_WORDS for picture in pictures if picture.folders)
    all_plain &= len({fold(picture.folders[-1]) for picture in pictures if picture.folders}) == 1
    for picture in pictures:
        if picture.folders and (all_plain or fold(picture.folders[-1]) in UNLABELLED_WORDS):
            picture.folders = picture.folders[:-1]
            picture.loose |= not all_plain or (len(picture.folders) < 2 and not picture.splits)


def _take_patients(pictures: list[PicturePath], dataset: Dataset) -> None:
    """A level holds patients if its names or DICOM's headers say so, or if no numbered name comes back elsewhere."""
    depth = _usual_depth([picture for picture in pictures if not picture.loose])
    usual = {picture.folders for picture in pictures if len(picture.folders) >= depth and not picture.loose}
    images = [picture.image for picture in pictures]
    by_header = {images[0].parts[each - 1] for each in folders_of_one_patient(images) if each < len(images[0].parts)}
    for level in range(depth - 1, -1, -1):
        paths = {folders[: level + 1] for folders in usual}
        names, parents = {path[-1] for path in paths}, {path[:-1] for path in paths}
        numbered = all(any(letter.isdigit() for letter in name) for name in names)
        unique = numbered and len(parents) > 1 and len(names) == len(paths) >= 2 * len(parents)
        if unique or name_patients(names) or (level < depth - 1 and not by_header.isdisjoint(names)):
            for picture in (picture for picture in pictures if len(picture.folders) > level and not picture.loose):
                picture.patient = picture.folders[level]
                picture.folders = picture.folders[:level] + picture.folders[level + 1 :]
            dataset.notices.append(f"Folders such as {min(names)} are taken as patients; {AS_CLASSES}.")
            return
