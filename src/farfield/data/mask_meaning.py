"""What the values in a data set's masks stand for, decided once from all the masks that training may see."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations

from farfield.core.errors import InputError, abridge
from farfield.core.names import fold
from farfield.core.settings import COLOUR, IGNORED, DataSettings
from farfield.data.dataset import Dataset
from farfield.data.decoder import SampleInfo
from farfield.formats.annotations.base import BACKGROUND
from farfield.formats.edges import NEAR
from farfield.formats.mask_files import MAX_MASK_VALUES, NUMBERED, SHARPENED
from farfield.formats.mask_values import (
    MARKS,
    PALETTE,
    MaskCoding,
    colour_of,
    distance,
    index_of,
    is_binary,
    plain,
    value_name,
)

MOST_OF_THE_BORDER = 0.75
MANY_CLASSES = 8
SMALL_LABELS = 64
NAMED_VALUE = re.compile(r"(\d{1,9}|#[0-9a-fA-F]{6}) *= *(\S.*)")
Mask = dict[int, tuple[float, float]]  # each value's share of the pixels, and of the border


def decide(infos: Sequence[SampleInfo], dataset: Dataset, settings: DataSettings) -> MaskCoding:
    infos = [info for info in infos if info.mask_values]
    reasons: list[str] = []
    by_colour = _palettes_by_colour(infos, settings, reasons)
    masks = _without_near_misses(_comparable(infos, by_colour), infos)
    declared, given = bool(dataset.class_names), dict(reversed(given_names(settings)))
    background = _background(masks, settings, reasons, free=not declared and not infos[0].spacing)
    ignored = _ignored(masks, infos, background, dataset, settings, reasons)
    objects = [sorted(mask.keys() - {background, IGNORED, *ignored}) for mask in masks]
    instances = _are_instances(objects, infos, settings, reasons, free=not declared and len(given) < 2)
    values = [background, *sorted({value for each in objects for value in each})]
    if instances and background >= COLOUR:
        values = [background, colour_of(0 if plain(background) == 255 else 255)]
    elif instances:
        values = [background, int(background != 1)]
    elif len(values) < 2:
        raise InputError(
            f"The sources' masks hold only {value_name(background)}: mark some foreground, or set data.ignore."
        )
    elif is_binary([(background, *each) for each in objects]) and background == 0:
        counts = Counter(value for each in objects for value in each)
        values = [0, max(1, 255, key=counts.__getitem__)]  # sites differ in writing the foreground as 1 or as 255
        given = {values[1] if value in (1, 255) else value: name for value, name in given.items()}
    if not ignored and dataset.ignored(settings) == "auto" and len(values) > 2 and max(values) < 255:
        ignored = [255]
    apart = min(distance(*pair) for pair in combinations(values, 2))
    names = ({plain(background): BACKGROUND} if given else {}) | dataset.class_names | given
    labels = [names.get(plain(value), value_name(value)) for value in values]
    if given and len(set(map(fold, labels))) < len(labels):
        raise InputError(f"data.names gives two classes one name ({', '.join(labels)}): merge them with data.recode.")
    if unused := [f"{value_name(value)}={given[value]}" for value in given.keys() - set(map(plain, values))]:
        reasons.append(f"No mask of the sources holds {abridge(sorted(unused))}, from data.names.")
    return MaskCoding(
        values=tuple(values),
        ignore=next(iter(ignored), None),
        also_ignored=tuple(ignored[1:]),
        labels=tuple(labels) if (given or (declared and not instances)) and len(set(labels)) == len(labels) else (),
        given_names=tuple(settings.names or ()),
        palette=() if by_colour or instances else _colours(infos, values),
        by_colour=by_colour,
        instances=instances,
        tolerance=_near(background) if apart > 2 * _near(background) and not infos[0].spacing else 0,
        reasons=tuple(reasons),
    )


def given_names(settings: DataSettings) -> list[tuple[int, str]]:
    """The values and names of `data.names`. Of several names for one value, the first is the class's."""
    pairs = []
    for rule in settings.names or ():
        if not (match := NAMED_VALUE.fullmatch(rule)):
            raise InputError(f"data.names cannot be '{rule}': write VALUE=NAME, as in 128=cytoplasm,255=nucleus.")
        pairs.append((plain(COLOUR + int(match[1][1:], 16)) if rule[0] == "#" else int(match[1]), match[2]))
    return pairs


def _palettes_by_colour(infos: Sequence[SampleInfo], settings: DataSettings, reasons: list[str]) -> bool:
    entries = Counter(value for info in infos for value in info.mask_values if value >= PALETTE)
    if not entries or settings.palette != "auto":
        return settings.palette == "colour"
    indices = {index_of(value) for value in entries}
    others = {value for info in infos for value in info.mask_values if value < PALETTE}
    colours: Counter[int] = Counter()
    for value, count in entries.items():
        colours[colour_of(value)] += count
    random_colours = len(colours) > MANY_CLASSES and sum(count == 1 for count in colours.values()) > len(colours) / 2
    differ = len(entries) > len(indices) and not random_colours
    as_the_others = any(colour_of(value) in colours or value >= COLOUR for value in others - indices)
    if differ:
        reasons.append("Palettes differ between files, so their colours count; --set data.palette=index takes indices.")
    return differ or as_the_others


def _comparable(infos: Sequence[SampleInfo], by_colour: bool) -> list[Mask]:
    """Plain numbers, or colours throughout if any mask has one."""
    read = {
        value: plain(colour_of(value) if by_colour else index_of(value)) for info in infos for value in info.mask_values
    }
    if max(read.values()) >= COLOUR:
        read = {value: colour_of(number) for value, number in read.items()}
    return [renamed(shares_of(info), read) for info in infos]


def shares_of(info: SampleInfo) -> Mask:
    assert info.survey is not None
    return dict(zip(info.mask_values, zip(info.survey.shares, info.survey.borders, strict=True), strict=True))


def renamed(mask: Mask, names: dict[int, int]) -> Mask:
    result: Mask = {}
    for value, (share, border) in mask.items():
        before = result.get(names.get(value, value), (0, 0))
        result[names.get(value, value)] = before[0] + share, before[1] + border
    return result


def _without_near_misses(masks: list[Mask], infos: Sequence[SampleInfo]) -> list[Mask]:
    """Compression leaves 127 in one file and 129 in the next."""
    blurred = {value for mask, info in zip(masks, infos, strict=True) if SHARPENED in info.notes for value in mask}
    if not blurred:
        return masks
    totals: dict[int, float] = defaultdict(float)
    for mask in masks:
        for value, (share, _) in mask.items():
            totals[value] += share
    levels: list[int] = []
    names = {}
    for value in sorted(totals, key=lambda value: (-totals[value], value)):
        near = (level for level in levels if distance(value, level) <= _near(value) and value in blurred)
        names[value] = next(near, value)
        if names[value] == value:
            levels.append(value)
    return [renamed(mask, names) for mask in masks]


def _near(value: int) -> int:
    """JPEG keeps colours less exactly than greys."""
    return 2 * NEAR if value >= COLOUR else NEAR


def surrounding(masks: Sequence[Mask]) -> int | None:
    """The value that covers most of the masks and nearly all of their borders, if one does."""
    shares: dict[int, float] = defaultdict(float)
    borders: dict[int, float] = defaultdict(float)
    for mask in masks:
        for value, (share, border) in mask.items():
            shares[value] += share / len(masks)
            borders[value] += border / len(masks)
    value = max(shares, key=shares.__getitem__)
    return value if shares[value] > 0.5 and borders[value] > MOST_OF_THE_BORDER else None


def _background(masks: list[Mask], settings: DataSettings, reasons: list[str], *, free: bool) -> int:
    values = sorted({value for mask in masks for value in mask})
    if settings.background is not None:
        chosen = colour_of(settings.background) if values[-1] >= COLOUR else plain(settings.background)
        if chosen not in values:
            raise InputError(f"No mask holds the value {value_name(chosen)}: correct data.background.")
        return chosen
    if len(values) == 2 and IGNORED != values[0] < 0:
        return values[0]
    lowest = next((value for value in values if value >= 0 and value != settings.ignore), values[0])
    around = surrounding(masks)
    if around is None or around in (lowest, settings.ignore) or around < 0 or len(values) < 2:
        return lowest
    # Among label numbers 0 is the background even where it is small, and 255 around them marks what nobody labelled.
    numbers = lowest == 0 and len(values) > 2 and values[-2] < SMALL_LABELS
    taken, other = (around, lowest) if free and not numbers else (lowest, around)
    reasons.append(
        f"{value_name(around)} covers most of the masks and their borders, as if they were inverted. "
        f"{value_name(taken)} is taken as the background; --set data.background={value_name(other)} takes the other."
    )
    return taken


def _ignored(
    masks: list[Mask],
    infos: Sequence[SampleInfo],
    background: int,
    dataset: Dataset,
    settings: DataSettings,
    reasons: list[str],
) -> list[int]:
    given = dataset.ignored(settings)
    if given != "auto":
        return [] if given is None else [colour_of(given) if background >= COLOUR else plain(given)]
    named = {*dataset.class_names, *dict(given_names(settings))}
    values = sorted({value for mask in masks for value in mask if plain(value) not in named} - {background})
    ignored = [value for value in values if value < 0]
    mark = next((value for value in values if plain(value) in MARKS), None)
    others = [plain(value) for value in values if value >= 0 and value != mark]
    if (
        mark is None
        or not (others or dataset.class_names)
        or is_binary([list(mask.keys() - ignored) for mask in masks])
    ):
        return ignored
    if mark - 1 in others:  # one of a run of numbers
        return ignored
    surveys = [info.survey for mask, info in zip(masks, infos, strict=True) if mark in mask and info.survey]
    among_numbers = max(others, default=0) < SMALL_LABELS
    if dataset.class_names:
        return [mark, *ignored]
    if sum(each.rim or (each.thin and among_numbers) for each in surveys) >= len(surveys) / 2:
        reasons.append(
            f"Mask value {value_name(mark)} only forms thin outlines, so its pixels are ignored. "
            "If it is a class, add --set data.ignore=none."
        )
        return [mark, *ignored]
    if mark == 65535 and max(others) < 255:
        return [mark, *ignored]
    name = value_name(mark)
    reasons.append(
        f"Mask value {name} is treated as a class. If it marks unlabelled pixels, add --set data.ignore={name}."
    )
    return ignored


def _are_instances(
    objects: list[list[int]], infos: Sequence[SampleInfo], settings: DataSettings, reasons: list[str], *, free: bool
) -> bool:
    too_many = next((info for info in infos if NUMBERED in info.notes), None)
    if settings.instances is False and too_many:
        raise InputError(f"A mask has more than {MAX_MASK_VALUES} values, too many for classes: unset data.instances.")
    if settings.instances is not None or not (free or too_many):
        return bool(settings.instances)
    objects = [each for each in objects if each]
    files = Counter(value for each in objects for value in each)
    sizes = Counter(map(len, objects))
    # Each file counts from 1 to a number of its own; or else no value comes back in another file.
    counted = (
        sum(each == list(range(1, len(each) + 1)) for each in objects) >= 0.9 * len(objects)
        and len(sizes) >= 3
        and max(sizes) >= 5
        and max(sizes.values()) <= len(objects) / 2
    )
    unique = len(objects) > 2 and len(files) > MANY_CLASSES and list(files.values()).count(1) >= 0.8 * len(files)
    if too_many or counted or unique or len(files) > MAX_MASK_VALUES:
        reasons.append(
            "The values look like a number for each object (instances), so they are one class; "
            "--set data.instances=false makes each a class."
        )
        return True
    if len(files) > MANY_CLASSES or (len(sizes) > 2 and all(each[-1] == len(each) for each in objects)):
        reasons.append("Each value is a class. If they number the objects (instances), add --set data.instances=true.")
    return False


def _colours(infos: Sequence[SampleInfo], values: list[int]) -> tuple[int, ...]:
    """The palette's colour for each value, if they tell the values apart."""
    pairs = {(index_of(v), colour_of(v)) for info in infos for v in info.mask_values if v >= PALETTE}
    pairs = {pair for pair in pairs if pair[0] in values}
    colours = dict(pairs)
    distinct = len(pairs) == len(colours) == len(set(colours.values())) == len(values)
    return tuple(colours[value] for value in values) if distinct else ()
