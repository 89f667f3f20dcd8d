"""The classes of masks whose files name their segments or shapes."""

import contextlib
import itertools
from dataclasses import replace

from farfield.core.errors import InputError, abridge
from farfield.core.names import fold, natural_order, usual_spellings
from farfield.core.settings import IGNORED, DataSettings
from farfield.data.dataset import Dataset, Sample
from farfield.data.mask_meaning import given_names
from farfield.formats.annotations import annotations_in
from farfield.formats.annotations.base import BACKGROUND, UNCLASSIFIED
from farfield.formats.files import is_image, readable
from farfield.formats.outlines import LEFT_OUT
from farfield.formats.scan_files import segment_names

NO_CLASSES = {BACKGROUND: 0, "_background_": 0, "__ignore__": IGNORED, "ignore*": IGNORED}  # LabelMe's and QuPath's
DOUBLE_BYTE_ENCODINGS = ("GBK", "Big5", "Shift_JIS", "EUC-KR")


def name_segments(dataset: Dataset, settings: DataSettings) -> None:
    """Programs number segments in the order in which they were drawn, so it is the name that tells the class."""
    found, classless, boxed = _segments(dataset.samples)
    dataset.samples = [replace(each, boxed=True) if each.domain in boxed else each for each in dataset.samples]
    _refuse_misread_names(dataset.samples, found)
    spelling = usual_spellings(name for segments in found for name, _ in segments)
    pairs = {(spelling[name], number) for segments in found for name, number in segments}
    fixed = {name: NO_CLASSES[fold(name)] for name, number in pairs if not number and fold(name) in NO_CLASSES}
    wanted = {fold(name) for _, name in (*given_names(settings), *dataset.class_names.items())}
    if others := natural_order(name for name, _ in pairs if fold(name) in classless - wanted - NO_CLASSES.keys()):
        fixed |= dict.fromkeys(others, LEFT_OUT)
        dataset.notices.append(
            f"Objects without a class, or with one that ends in *, are not drawn: {abridge(others)}. "
            "To learn them, classify them in QuPath, or list all classes in data.names."
        )
    unnamed = (each.mask for each, own in zip(dataset.samples, found, strict=True) if each.mask and not own)
    plain = None if all(number for _, number in pairs) else next(filter(is_image, unnamed), None)
    if plain and not (settings.names or dataset.class_names):
        raise InputError(
            f"{plain} holds numbers, and other masks name their classes: "
            "say which is which, as with --set data.names=128=cytoplasm,255=nucleus."
        )
    values = _values({pair for pair in pairs if pair[0] not in fixed}, dataset, settings) if pairs else None
    if values is None:
        return
    named = {value: name for name, value in reversed(values.items()) if value > 0}
    dataset.class_names = dataset.class_names or {0: BACKGROUND} | named
    values |= fixed
    dataset.samples = [
        replace(sample, segments=tuple((spelling[name], values[spelling[name]]) for name, _ in segments))
        for sample, segments in zip(dataset.samples, found, strict=True)
    ]


def _segments(samples: list[Sample]) -> tuple[list[list[tuple[str, int]]], set[str], set[str]]:
    """Return each sample's names, the folded names of no class, and the sites whose shapes are all rectangles.

    A name comes with its number, or with 0 in a format that has none.
    """
    found, boxed, outlined, classified = [], set(), set(), set[tuple[str, bool, bool]]()
    for file in {sample.mask for sample in samples if sample.mask}:
        if kind := annotations_in(file):
            kind.pictures(file)  # a fault of a file for many pictures is named once
    for sample in samples:
        segments, mask = [], None if sample.class_masks else sample.mask
        if mask and (kind := annotations_in(mask)):
            segments.append((BACKGROUND, 0))
            with contextlib.suppress(InputError):  # reading in full will name it
                shapes = kind.read(mask, sample.images[0]).shapes
                segments += dict.fromkeys((shape.name, 0) for shape in shapes)
                classified |= {(fold(shape.name), shape.classified, shape.helper) for shape in shapes}
                boxed |= {sample.domain for shape in shapes if shape.corners}
                outlined |= {sample.domain for shape in shapes if not shape.corners}
        elif mask:
            with contextlib.suppress(InputError):
                segments = [(readable(name), number) for name, number in segment_names(mask)]
        found.append(segments)
    return found, _classless(classified), boxed - outlined


def _refuse_misread_names(samples: list[Sample], found: list[list[tuple[str, int]]]) -> None:
    """A short name in an East Asian encoding can be valid UTF-8 by chance. Its twin in another file shows that."""
    files = {name: sample.mask for sample, own in zip(samples, found, strict=True) for name, _ in own}
    for name, encoding in itertools.product(files, DOUBLE_BYTE_ENCODINGS):
        if (meant := name.encode(errors="replace").decode(encoding, "replace")) != name and meant in files:
            raise InputError(
                f"{files[name]} is not in UTF-8 but in {encoding}, which turns '{meant}' into '{name}': "
                f"open it as {encoding} in a text editor, and save it with the encoding UTF-8."
            )


def _classless(names: set[tuple[str, bool, bool]]) -> set[str]:
    """Of names, each with whether it is a classification and whether a helper's, those that make no class.

    What objects are called counts only if none has a class, and objects that have neither count only if there are
    no others.
    """
    plain = {(name, classified) for name, classified, helper in names if not helper and name not in NO_CLASSES}
    classes, called = {name for name, classified in plain if classified}, {name for name, _ in plain}
    return {name for name, *_ in names} - (classes or called - {UNCLASSIFIED} or called)


def _values(pairs: set[tuple[str, int]], dataset: Dataset, settings: DataSettings) -> dict[str, int] | None:
    """For each name, or None if the files' own numbers count."""
    numbers, numbered = dict(pairs), all(number for _, number in pairs)
    names, given = natural_order(numbers), {fold(name): value for value, name in given_names(settings)}
    declared = {fold(name): value for value, name in dataset.class_names.items()}
    if others := [name for name in names if fold(name) not in given] if given else []:
        if others != names:
            dataset.notices.append(f"These are not among data.names, so they count as background: {abridge(others)}.")
        elif not numbered:
            raise InputError(
                f"The annotations' classes ({abridge(names)}) are none of {abridge(list(given))}: "
                f"give each its mask value, as with --set data.names={max(given.values())}={names[0]}."
            )
    if given and others != names:
        return {name: given.get(fold(name), LEFT_OUT) for name in names}
    if declared and all(fold(name) in declared for name in names):
        return {name: declared[fold(name)] for name in names}
    if numbered and declared:
        return None
    if not numbered or len(numbers) < len(pairs):
        if numbered:
            dataset.notices.append(f"The masks number their segments differently, so names count: {abridge(names)}.")
        return {name: value for value, name in enumerate(names, 1)}
    if len(set(numbers.values())) < len(numbers):
        dataset.notices.append(
            f"The masks name the same segment numbers differently ({abridge(names)}), and the numbers count. "
            "If these are different classes, give each a number of its own."
        )
        return None
    return numbers
