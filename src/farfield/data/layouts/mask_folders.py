"""Images and masks: in folders side by side, as nnU-Net and the Decathlon have them too, or beside each other."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from farfield.core.errors import InputError, abridge
from farfield.core.names import fold, match_name, natural_order
from farfield.core.settings import DataSettings
from farfield.data.dataset import ONLY_DOMAIN, Dataset, Sample, splits_named
from farfield.data.layouts import mask_places, nnunet, wmh
from farfield.data.layouts.layout import Listing
from farfield.data.layouts.mask_pairs import Pairing, pair
from farfield.data.layouts.mask_places import Folders, Place
from farfield.data.layouts.patients import folders_of_one_patient
from farfield.data.layouts.words import Words, names_masks, names_patient, splits_in, subject
from farfield.formats.files import is_picture, is_scan, stem

LEFT_OR_RIGHT = re.compile(r"(.*\d)[ _-]?(l|r|left|right|od|os)", re.IGNORECASE)  # one person's eyes, say
NOT_A_CLASS = re.compile(r"rater|reader|observer|expert|annotator|^(r|v|copy)?_?\d*$|\d_(st|nd|rd|th)")
MOST_CLASS_FILES = 200
LEAST_CASE_FOLDERS = 4  # of one picture each; for scans two are enough
STACK_SLICES = "stack each scan's masks into one NIfTI or NRRD file on its grid, as nothing places them in the scan."


def matches(listing: Listing) -> bool:
    if listing.settings.as_classes or wmh.recognises(listing.images):
        return False
    try:
        return bool(mask_places.find(listing.root, listing.images, listing.settings))
    except InputError:  # there are masks, and reading will ask whose they are
        return True


def read(listing: Listing) -> Dataset:
    places = mask_places.find(listing.root, listing.images, listing.settings)
    dataset = read_places(listing.root, places, listing.settings)
    if stray := sorted(set(listing.images).difference(*((*place.images, *place.masks) for place in places))):
        dataset.notices.append(f"{len(stray)} files lie outside the images and masks and are not used: {stray[0]}.")
    if unnamed := next((place for place in places if place.mask_folder and not names_masks(place.mask_folder)), None):
        dataset.notices.append(
            f"{unnamed.folder / unnamed.mask_folder} is taken as masks; --set data.layout=classes makes it a class."
        )
    dataset.notices += listing.unused(file for file in listing.others if file.name == nnunet.CARD)
    return dataset


def read_places(root: Path, places: list[Place], settings: DataSettings) -> Dataset:
    dataset = Dataset("images and masks", [])
    for place in places:
        if place.masks and all(map(is_picture, place.masks)) and place.images and all(map(is_scan, place.images)):
            raise InputError(f"{place.masks[0]} is one slice's mask for {place.images[0]}: {STACK_SLICES}")
    cases = [(place, case) for place in places for case in _cases(place, settings, dataset.problems)]
    all_paired = not dataset.problems
    card = nnunet.read_cards([place.folder for place in places if place.image_folder], dataset)
    modalities = _modalities([case for _, case in cases], card, settings, dataset)
    dataset.channel_names = dataset.modalities or tuple(name for _, name in sorted(card.items()))
    if dataset.modalities:
        cases = _with_unlabelled_joined(cases, modalities)
    classes = _classes([case for _, case in cases], dataset)

    samples = []
    for place, case in cases:
        first = next(iter(case.images.values()))
        if missing := [name for name in modalities if name not in case.images]:
            wanted = card.get(missing[0], missing[0]) or "single image"
            dataset.problems.append(f"{first} lacks its {wanted}: give every case the same modalities.")
            continue
        images = tuple(case.images[name] for name in modalities)
        folders = (*place.folder.relative_to(root).parts, place.image_folder, *_below(place, first))
        splits = next(filter(None, (*map(splits_named, folders), splits_in(place.image_folder))), ())
        sample = Sample(images[0].relative_to(root).as_posix(), images, splits=splits)
        if len(case.masks) > 1 and (not classes or len(dict(case.masks)) < len(case.masks)):
            dataset.problems.append(
                f"{first} has several masks ({case.masks[0][1]}, {case.masks[1][1]}): merge them into one with a value "
                "for each class, or choose by a word in their names with --set data.mask=WORD."
            )
            continue
        if case.masks:
            parts = tuple((name, classes[name], path) for name, path in case.masks if classes)
            sample = replace(sample, mask=case.masks[0][1], class_masks=parts)
        samples.append((place, sample))
    placed = _with_sites(root, samples, dataset)
    # Where some pictures have a mask, the others are yet to be outlined, unless a stray mask may be theirs.
    begun = {(each.domain, each.splits) for each in placed if each.mask and not is_scan(each.images[0])}
    for (place, _), sample in zip(samples, placed, strict=True):
        if sample.mask:
            dataset.samples.append(sample)
        elif (all_paired and (sample.domain, sample.splits) in begun) or (
            sample.splits == ("test",) and not place.masks
        ):
            dataset.unlabelled.append((sample, None))
        else:
            image = sample.images[0]
            folder = place.folder.joinpath(place.mask_folder or "masks", *_below(place, image))
            expected = folder / stem(image) if place.image_folder else place.folder / f"{stem(image)}_mask"
            dataset.unlabelled.append((sample, f"{image} has no mask: add {expected}.* or remove the image."))
    return dataset


def _below(place: Place, file: Path) -> Folders:
    return file.parts[len((place.folder / place.image_folder).parts) : -1]


def _cases(place: Place, settings: DataSettings, problems: list[str]) -> Iterator[Pairing]:
    """Masks are sought in the same subfolder as their image; or in a subfolder named for the class or the image."""
    word = fold(settings.mask or "")
    chosen = [mask for mask in place.masks if word in fold(Path(os.path.relpath(mask, place.folder)).as_posix())]
    if place.paired:
        yield Pairing({"": place.images[0]}, [("", mask) for mask in chosen or place.masks])
        return
    images: dict[Folders, list[Path]] = defaultdict(list)
    masks: dict[Folders, dict[Path, str]] = defaultdict(dict)
    inside: dict[tuple[Folders, Words], list[Path]] = defaultdict(list)  # a folder for each case, as exports have
    for image in place.images:
        images[below := _below(place, image)].append(image)
        for depth, name in enumerate(below):
            inside[below[:depth], subject(name)].append(image)
    names = {fold(stem(image)) for image in place.images}
    for mask in chosen or place.masks:
        below, name = mask.relative_to(place.folder / place.mask_folder).parts[:-1], stem(mask)
        if len(place.images) == 1 and not fold(name).startswith(tuple(names)) and len(place.masks) > 1:
            below, name = next(iter(images)), f"{stem(place.images[0])}_{name}"
        elif below not in images and below and below[:-1] in images:
            below, name = below[:-1], f"{below[-1]}_{name}" if fold(below[-1]) in names else f"{name}_{below[-1]}"
        elif len(own := inside[below, subject(name)]) == 1 and fold(name) not in names:
            below, name = _below(place, own[0]), stem(own[0])
        masks[below][mask] = name
    for below in dict.fromkeys([*images, *masks]):
        yield from pair(images[below], masks[below], problems)


def _modalities(cases: list[Pairing], card: dict[str, str], settings: DataSettings, dataset: Dataset) -> list[str]:
    """What most cases have, as their files' names say it."""
    kinds = Counter(tuple(natural_order(case.images)) for case in cases if case.masks)
    usual = kinds.most_common(1)[0][0] if kinds else ("",)
    if len(usual) == 1:
        return list(usual)
    names = {card.get(each, each): each for each in usual}
    dataset.modalities = tuple(match_name("modality", name, list(names)) for name in settings.modalities or names)
    return [names[name] for name in dataset.modalities]


def _with_unlabelled_joined(cases: list[tuple[Place, Pairing]], modalities: list[str]) -> list[tuple[Place, Pairing]]:
    """No mask has brought their modalities together."""
    joined: dict[tuple[Path, str], tuple[Place, Pairing]] = {}
    for place, image in ((place, case.images[""]) for place, case in cases if not case.masks):
        name = "".join(subject(stem(image)))
        if modality := max((each for each in modalities if name.endswith(each)), key=len, default=""):
            _, pairing = joined.setdefault((image.parent, name.removesuffix(modality)), (place, Pairing({})))
            pairing.images[modality] = image
    return [*((place, case) for place, case in cases if case.masks), *joined.values()]


def _classes(cases: list[Pairing], dataset: Dataset) -> dict[str, int]:
    """A value for each name, if each class has a file of its own."""
    counts = Counter(name for case in cases for name, _ in case.masks)
    several = sum(len(case.masks) > 1 for case in cases)
    recurring = several and len(counts) <= MOST_CLASS_FILES and (len(cases) == 1 or counts.total() >= 2 * len(counts))
    if not recurring or any(NOT_A_CLASS.search(name) for name in counts):
        return {}
    dataset.class_names = dict(enumerate(["background", *natural_order(counts)]))
    dataset.notices.append(f"Each class has a file of its own ({abridge(natural_order(counts))}), so they are merged.")
    return {name: value for value, name in dataset.class_names.items()}


def _with_sites(root: Path, samples: list[tuple[Place, Sample]], dataset: Dataset) -> list[Sample]:
    """The site is the last folder above the images, or else the first below. A patient's folder is never one."""
    sizes = Counter(folder for _, sample in samples for folder in sample.images[0].parents)
    by_depth = defaultdict(list)
    for folder, size in sizes.items():
        by_depth[len(folder.parts)].append(size)
    images = [sample.images[0] for _, sample in samples]
    least = 2 if any(map(is_scan, images[:1])) else LEAST_CASE_FOLDERS
    of_patients = {depth for depth, each in by_depth.items() if len(each) >= least and max(each) == 1}
    of_patients |= folders_of_one_patient(images)

    def sorted_out(folders: Folders, above: Path) -> tuple[list[str], list[str]]:
        named = [(depth, name) for depth, name in enumerate(folders, len(above.parts) + 1) if not splits_named(name)]
        patients = [name for depth, name in named if depth in of_patients or names_patient(name)]
        return [name for _, name in named if name not in patients], patients

    above = [sorted_out(place.folder.relative_to(root).parts, root) for place, _ in samples]
    below = [sorted_out(_below(p, sample.images[0]), p.folder / p.image_folder) for p, sample in samples]
    sites = [names[-1] if names else ONLY_DOMAIN for names, _ in above]
    if len(set(sites)) == 1 and below and all(names for names, _ in below):
        sites = [names[0] for names, _ in below]
        dataset.notices.append(f"The folders among the images are taken as the sites: {abridge(natural_order(sites))}.")
    if unnamed := natural_order(name for _, names in above + below for name in names[:1] if not names_patient(name)):
        dataset.notices.append(
            f"Folders such as {unnamed[0]} hold one patient each, so they are no sites; a manifest can say otherwise."
        )
    placed = []
    for (_, sample), site, (_, upper), (_, lower) in zip(samples, sites, above, below, strict=True):
        side = LEFT_OR_RIGHT.fullmatch(stem(sample.images[0]))
        patient = next(iter(upper + lower), side[1] if side else None)
        placed.append(replace(sample, domain=site, group=patient and f"{site}/{patient}"))
    return placed
