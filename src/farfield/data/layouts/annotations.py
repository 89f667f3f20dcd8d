"""Pictures with the files of a labelling tool: one for many pictures, or one for each under the picture's name."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.data.dataset import Dataset, splits_named
from farfield.data.layouts import mask_folders, mask_places
from farfield.data.layouts.layout import Listing
from farfield.data.layouts.mask_places import Place
from farfield.data.layouts.words import names_images, names_masks, splits_in, words
from farfield.formats.annotations import annotations_in
from farfield.formats.annotations.base import Annotations, Endings
from farfield.formats.annotations.coco import is_empty_export
from farfield.formats.files import is_scan, stem

TOOL_FOLDERS = {"json", "jsons", "geojson", "labelme", "qupath", "coco"}


def matches(listing: Listing) -> bool:
    """Where every annotated picture has a mask too, as in many exports, the masks count."""
    if listing.settings.as_classes or not (files := _files(listing)):
        return False
    masked = {image for place in _masked(listing) for image in place.images}
    try:
        return any(picture not in masked for picture, _ in _pairs(listing, files, []))
    except InputError:  # reading will name it
        return not masked


def read(listing: Listing) -> Dataset:
    files, problems, masked = _files(listing), list[str](), _masked(listing)
    found: dict[Path, Path] = {}
    for picture, file in _pairs(listing, files, problems):
        if found.setdefault(picture, file) != file:
            raise InputError(
                f"{picture} is annotated in both {found[picture]} and {file}: "
                "remove one, or choose by a word in their names with --set data.mask=WORD."
            )
    masks = {mask for place in masked for mask in place.masks}
    masked = [place for place in masked if found.keys().isdisjoint(place.images)]
    pictures = sorted(set(listing.images).difference(masks, *(place.images for place in masked)))
    rest = (picture for picture in pictures if picture not in found)
    kinds = {file: kind for file in set(found.values()) if (kind := annotations_in(file))}
    used = set(kinds.values())
    blank = {picture: card for picture in rest for kind in used if (card := kind.blank(picture))}
    places = [_place(listing.root, picture, found.get(picture) or blank.get(picture)) for picture in pictures]

    dataset = mask_folders.read_places(listing.root, places + masked, listing.settings)
    dataset.layout = f"annotations ({', '.join(sorted(kind.name for kind in used))})"
    splits: dict[Path | None, tuple[str, ...]]  # of a file for many pictures, such as train.json
    splits = {file: splits_in(file.stem) for file, kind in kinds.items() if kind.pictures(file)}
    dataset.samples = [replace(each, splits=each.splits or splits.get(each.mask, ())) for each in dataset.samples]
    dataset.unlabelled = [(sample, None) for sample, _ in dataset.unlabelled]
    dataset.problems += problems
    dataset.notices += listing.unused(files)
    if blank:
        dataset.notices.append(f"{len(blank)} pictures have no labels file, which means background: {min(blank)}.")
    return dataset


def empty_exports(listing: Listing) -> list[str]:
    """A message for each file that was meant to hold annotations, and holds none."""
    return [
        f"{file} lists no pictures, so it labels nothing: export it again, or remove it."
        for file in listing.others
        if not annotations_in(file) and is_empty_export(file)
    ]


def _files(listing: Listing) -> list[Path]:
    word = fold(listing.settings.mask or "")
    return [file for file in listing.others if word in _written(file, listing.root) and annotations_in(file)]


def _masked(listing: Listing) -> list[Place]:
    with contextlib.suppress(InputError):
        return [place for place in mask_places.find(listing.root, listing.images, listing.settings) if place.masks]
    return []


def _pairs(listing: Listing, files: list[Path], problems: list[str]) -> Iterator[tuple[Path, Path]]:
    """Each annotated picture with its file."""
    root, named, below = listing.root, defaultdict(list), defaultdict(list)
    for picture in (image for image in listing.images if not is_scan(image)):
        for name in {stem(picture), picture.name}:
            named[_key(picture, root, name)].append(picture)
        for folder in picture.parents:
            below[folder].append(picture)
    present = set(below[root])
    for file in files:
        if not (kind := annotations_in(file)):
            continue
        if (listed := kind.pictures(file)) is None:
            found = {file.stem: named.get(_key(file, root, file.stem), [])}
        else:
            near = Endings(next((below[folder] for folder in file.parents if folder in below), []) if listed else [])
            exact = {name: [each / name for each in kind.folders(file) if each / name in present] for name in listed}
            found = {name: exact[name][:1] or near.find(name) for name in listed}
        for name, pictures in found.items():
            pictures = _likeliest(pictures, file, kind, root) if len(pictures) > 1 else pictures
            if len(pictures) == 1:
                yield pictures[0], file
            elif pictures:
                problems.append(f"{file}: '{name}' fits both {pictures[0]} and {pictures[1]}; rename one of them.")
            else:
                problems.append(f"{file}: its picture '{name}' is missing; add it, or remove what annotates it.")


def _likeliest(pictures: list[Path], file: Path, kind: Annotations, root: Path) -> list[Path]:
    """Of namesakes, those whose folders the file's path mentions, as `instances_val.json` does `val/`."""
    pictures = [picture for picture in pictures if kind.file(picture) == file] or pictures  # where the tool puts it
    own = set(words(_written(file, root)))
    fits = [sum(own.issuperset(words(name)) for name in picture.relative_to(root).parts[:-1]) for picture in pictures]
    best = [picture for picture, fit in zip(pictures, fits, strict=True) if fit == max(fits)]
    return [picture for picture in best if picture.suffix.lower() != ".png"] or best  # a.png is the mask of a.jpg


def _written(file: Path, root: Path) -> str:
    return fold(file.relative_to(root).as_posix())


def _key(file: Path, root: Path, name: str) -> tuple[str, ...]:
    """Equal for `images/val/a` and `labels/val/a`."""
    folders = file.relative_to(root).parts[:-1]
    kept = (each for each in folders if not (names_images(each) or names_masks(each) or fold(each) in TOOL_FOLDERS))
    return tuple(map(fold, (*kept, name)))


def _place(root: Path, picture: Path, file: Path | None) -> Place:
    """A folder such as `images` or `train2017` is no site."""
    folders = [folder for folder in picture.parents if root in folder.parents]
    split = (each for each in folders if splits_named(each.name.rstrip("0123456789_-")))
    own = next((each for each in folders if names_images(each.name)), None) or next(split, None)
    folder, name = (own.parent, own.name) if own else (picture.parent, "")
    return Place(folder, name, "", [picture], [file] if file else [], paired=True)
