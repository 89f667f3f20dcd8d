"""A sample's files to the arrays that a model sees. It is the one preprocessing of training and prediction."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from scipy import ndimage

from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.core.settings import PictureScale
from farfield.data.cleaning import Cleaning
from farfield.data.dataset import Sample
from farfield.formats import hounsfield, mask_files, objects, pictures, scan_files, scans
from farfield.formats.annotations import annotations_in
from farfield.formats.annotations.base import painted
from farfield.formats.files import is_scan
from farfield.formats.hounsfield import Range
from farfield.formats.intensity import Levels, Scale
from farfield.formats.mask_files import MaskSurvey
from farfield.formats.mask_values import MaskCoding, value_name
from farfield.formats.objects import Drawn, LabelledObjects
from farfield.formats.pixel_size import PixelSize, pixel_size
from farfield.formats.rasters import Source

ANCHORS = 500
UNKNOWN = 1 << 16  # added to the value of a name that a model lacks


@dataclass(frozen=True)
class Decoding:
    size: int | None  # None keeps the sample's own size, for segmentation
    scale: Scale | None = None  # None until the sources have defined it
    bands: tuple[int, ...] | None = None
    channels: int | None = None  # that a model takes
    classes: tuple[tuple[str, int], ...] = ()  # a model's value for each name, where masks name their classes
    ct_windows: tuple[Range | None, ...] = ()  # a model's, for each channel; without one it becomes z-scores
    measure: bool = False  # also find what only `inspect` shows
    # See `Preprocessing`.
    own_scale: bool = False
    clips_air: bool = True
    raw_values: bool = False
    cleaning: Cleaning | None = field(default=None, repr=False)  # the cache's key has it only where it is set
    numbering: MaskCoding | None = None  # a model's, where the values of its masks number the objects


class Census(BaseModel):
    """Of the objects in labels that tell them apart."""

    count: int
    touching: int  # so many border on another of their value
    boxes: int


class SampleInfo(BaseModel):
    """What is known of a sample without its pixels."""

    digest: str  # of the pixels, so equal for the same picture in another format
    shape: tuple[int, int, int, int]  # slices, channels, rows, columns
    levels: tuple[Levels, ...] = ()  # of each modality that is not 8-bit
    spacing: tuple[float, float, float] | None = None
    sagittal: bool = False  # a scan whose slices lie across its left-right axis
    mask_digest: str = ""
    mask_values: tuple[int, ...] = ()
    survey: MaskSurvey | None = None
    notes: tuple[str, ...] = ()
    intensities: tuple[Range, ...] = ()  # the extremes of each of a scan's channels, in the file's units
    ct: tuple[bool, ...] = ()  # whether each of them is CT, by its header or values
    bulks: tuple[tuple[Range, ...], ...] = ()  # the bulk of each of them under each mask value
    objects: tuple[tuple[int, ...], ...] = ()  # the pixels of each connected part, or object, of each mask value
    census: Census | None = None
    pixel_size: PixelSize | None = None  # of a picture that keeps its own size
    scale: PictureScale = "auto"


@dataclass(frozen=True)
class Decoded:
    info: SampleInfo
    # image: (slices, rows, columns, channels), uint8 for a picture and float16 for a scan: see `_from_scan`.
    # mask: (slices, rows, columns) indices into `info.mask_values`.
    # anchors: (values, ANCHORS, 3) places of each mask value, for windows on the foreground.
    # With a census, depth: (1, rows, columns), see `objects.depths`; and object_<field>: those of `LabelledObjects`.
    arrays: dict[str, np.ndarray]
    grid: scans.Grid | None = None


def decode(sample: Sample, decoding: Decoding) -> Decoded:
    sources = [Source(path, sample.content, decoding.raw_values) for path in sample.images]
    scan = None
    if is_scan(sample.images[0]):
        scan = scans.read_scan(sources, sample.mask, clips_air=decoding.clips_air)
        image, info = _from_scan(sample.images[0], scan, decoding.ct_windows)
    else:
        image, info = _read_pictures(sources, decoding)
        if not decoding.size:
            given, info.scale = sample.pixel_size, sample.scale
            info.pixel_size = (given, given) if given else pixel_size(sources[0])
    check_channels(sample, info, decoding.channels)
    arrays, notes, grid = {"image": np.ascontiguousarray(image)}, list(info.notes), scan.grid if scan else None
    if sample.mask:
        mask, drawn = _read_masks(sample, decoding, info, grid, notes)
        if drawn is not None:
            arrays |= _of_objects(drawn, mask[0], info)
        values = mask_files.distinct(mask)
        places = np.stack([np.searchsorted(values, plane).astype(np.uint8) for plane in mask])
        anchors = np.stack([_anchors(places == index) for index in range(len(values))])
        arrays |= {"mask": np.ascontiguousarray(places), "anchors": anchors}
        info.mask_digest, info.mask_values = _digest(mask), tuple(values.tolist())
        del mask
        info.survey = mask_files.survey(places, info.mask_values)
        info.bulks = tuple(_bulks(stack, anchors) for stack in scan.stacks) if scan else ()
        if decoding.measure and drawn is not None:
            sizes = [(each.value, int(each.patch[1].sum())) for each in drawn if not each.crowd]
            info.objects = tuple(tuple(size for own, size in sizes if own == value) for value in values)
        elif decoding.measure:  # a scan's 0 is large, and never an object
            info.objects = tuple(_objects(places == i) if value or not scan else () for i, value in enumerate(values))
    info.notes = tuple(dict.fromkeys(notes))
    return Decoded(info, arrays, grid)


def _from_scan(path: Path, scan: scans.Scan, windows: tuple[Range | None, ...]) -> tuple[np.ndarray, SampleInfo]:
    """Z-scores, or Hounsfield units through a window. The digest is the same for every window."""
    slices, rows, columns = scan.stacks[0].shape
    image = np.empty((slices, rows, columns, len(scan.stacks)), np.float16)
    for channel, stack in enumerate(scan.stacks):
        scans.standardize(stack, out=image[..., channel])
    info = SampleInfo(
        digest=_digest(image),
        shape=(slices, len(scan.stacks), rows, columns),
        spacing=scan.grid.spacing,
        sagittal=scan.grid.axes[0] == 0,
        notes=tuple(scan.notes),
        intensities=tuple((float(stack.min()), float(stack.max())) for stack in scan.stacks),
        ct=scan.ct,
    )
    for channel, (window, stack) in enumerate(zip(windows, scan.stacks, strict=False)):
        if window:
            least, most = info.intensities[channel]
            if not scan.ct[channel] and least >= 0 and most > max(255, window[1]):
                # Without its intercept, a CT's tissue lies near 1000, far above a window of true units.
                if stack[stack >= min(stack.mean(), most)].mean() > window[1] + 500:
                    raise InputError(
                        f"{path} has no negative values and lies far above the model's CT window, so it is not in "
                        "Hounsfield units: convert it again with its rescale intercept, which is usually -1024."
                    )
                info.notes += ("has no negative values, so it does not look like CT in Hounsfield units",)
            for index, pixels in enumerate(stack):
                image[index, ..., channel] = hounsfield.through(window, pixels)
    return image, info


def check_channels(sample: Sample, info: SampleInfo, channels: int | None) -> None:
    if channels and info.shape[1] != channels:
        raise InputError(
            f"{sample.name} has {info.shape[1]} channels where {channels} are needed: give the same modalities for all."
        )


def _read_pictures(sources: list[Source], decoding: Decoding) -> tuple[np.ndarray, SampleInfo]:
    scale, read = decoding.scale or Scale(), [pictures.read_picture(source, decoding.bands) for source in sources]
    rgbs = [each.on_own_scale(scale.white) if decoding.own_scale else each.to_rgb(scale) for each in read]
    identities = [each.identity() if each.levels else rgb for each, rgb in zip(read, rgbs, strict=True)]
    levels = [each.levels for each in read if each.levels]
    notes = [note for each in read for note in each.notes]
    if decoding.scale and not decoding.own_scale:
        notes += [remark for each in levels for remark in scale.remarks(each)]
    for source, rgb in zip(sources, rgbs, strict=True):
        if rgb.shape != rgbs[0].shape:
            raise InputError(f"{source.path} and {sources[0].path} differ in size: register the modalities first.")
    digest = _digest(np.concatenate([np.resize(each, rgbs[0].shape) for each in identities]))
    rgbs = [decoding.cleaning.apply(rgb) for rgb in rgbs] if decoding.cleaning else rgbs
    image = np.concatenate([pictures.resize(rgb, decoding.size) if decoding.size else rgb for rgb in rgbs], axis=2)
    shape = (1, image.shape[2], image.shape[0], image.shape[1])
    info = SampleInfo(digest=digest, shape=shape, levels=tuple(levels), notes=tuple(notes))
    if decoding.measure:
        extremes = [(each.least, each.most) for each in levels]
        info.intensities = tuple(extremes or [(float(rgb.min()), float(rgb.max())) for rgb in rgbs])
    return image[None], info


def _read_masks(
    sample: Sample, decoding: Decoding, info: SampleInfo, grid: scans.Grid | None, notes: list[str]
) -> tuple[np.ndarray, list[Drawn] | None]:
    """Return the mask, and a picture's objects if its labels tell them apart."""
    image, size, values = sample.images[0], info.shape[2:], _values(sample, decoding.classes)
    drawn = None

    def read(path: Path) -> np.ndarray:
        nonlocal drawn
        if not grid and (kind := annotations_in(path)):
            drawing = kind.read(path, image)
            _check_size(path, drawing.size or size, image, size)
            mask, drawn = painted(path, drawing.with_boxes() if sample.boxed else drawing, size, values)
            return mask[None]
        if grid:
            return scans.read_scan_mask(path, image, grid, values, notes)
        mask, mended = scan_files.load_flat_mask(path, values) if is_scan(path) else mask_files.read_mask(Source(path))
        notes.extend(mended)
        _check_size(path, mask.shape, image, size)
        return mask[None]

    assert sample.mask is not None
    if sample.class_masks:
        return mask_files.merged((values[fold(name)], path, read(path)) for name, _, path in sample.class_masks), None
    mask = sample.recoded(read(sample.mask))
    limited = mask_files.within_limit(sample.mask, mask, notes)
    if drawn is not None:
        return limited, [each._replace(value=sample.recoded(np.array([each.value])).item()) for each in drawn]
    if grid or not decoding.numbering:
        return limited, None
    if limited is not mask:  # its many numbers have all become 1
        return limited, [
            each._replace(value=1) for each in objects.by_value(mask[0], np.unique(mask[limited > 0]).tolist())
        ]
    numbers = mask_files.distinct(mask)
    return mask, objects.by_value(mask[0], numbers[decoding.numbering.classes_of(numbers.tolist()) > 0].tolist())


def _of_objects(drawn: list[Drawn], mask: np.ndarray, info: SampleInfo) -> dict[str, np.ndarray]:
    """Return their arrays, and add their census to `info`."""
    labelled, numbered = LabelledObjects.of(drawn, mask.shape[1]), objects.shared_out(drawn, mask)
    single = [each for each in drawn if not each.crowd]
    boxes = sum(each.box is not None for each in single)
    info.census = Census(count=len(single), touching=objects.count_touching(numbered, mask), boxes=boxes)
    return {"depth": objects.depths(numbered)[None]} | {f"object_{k}": v for k, v in labelled._asdict().items()}


def _values(sample: Sample, classes: tuple[tuple[str, int], ...]) -> dict[str, int]:
    """The value in a model's `classes` for each name in the sample's masks, or else the data set's own."""
    known, own = {fold(name): value for name, value in classes}, dict(sample.named_values)
    named = any(name != value_name(value) for name, value in classes)
    # The background is the model's whatever its value, and so is a lone class that has no name.
    same = {place: value for place, (_, value) in enumerate(classes[: 2 if len(classes) == 2 and not named else 1])}
    others = {name: same.get(value, value + UNKNOWN if named and value > 0 else value) for name, value in own.items()}
    return {fold(name): known.get(fold(name), value) for name, value in others.items()}


def _check_size(path: Path, found: tuple[int, ...], image: Path, size: tuple[int, ...]) -> None:
    if found == size:
        return
    remedy = "save both at one size"
    if found == size[::-1]:
        remedy = (
            "their sides are swapped, as happens when a tool passes over a photograph's EXIF rotation, "
            "or gives the width as the height. Turn one of them, or annotate the upright picture"
        )
    elif abs(found[0] * size[1] - found[1] * size[0]) <= max(*found, *size):  # the same shape, but for rounding
        remedy += ", since one of them seems to have been resized after the picture was annotated"
    raise InputError(f"{path} is {found[1]}×{found[0]} but {image} is {size[1]}×{size[0]} when upright: {remedy}.")


def _anchors(region: np.ndarray) -> np.ndarray:
    """The places are listed one slice at a time, since all of a large scan's would fill the memory."""
    starts = np.cumsum([0, *map(np.count_nonzero, region)])
    ranks = np.random.default_rng(0).integers(starts[-1], size=ANCHORS)
    slices, anchors = np.searchsorted(starts, ranks, side="right") - 1, np.empty((ANCHORS, 3), np.int32)
    for index in np.unique(slices):
        chosen = np.flatnonzero(region[index])[ranks[slices == index] - starts[index]]
        anchors[slices == index, 1:] = np.stack(np.unravel_index(chosen, region.shape[1:]), axis=1)
    anchors[:, 0] = slices
    return anchors


def _bulks(stack: np.ndarray, anchors: np.ndarray) -> tuple[Range, ...]:
    values = stack[anchors[..., 0], anchors[..., 1], anchors[..., 2]]
    return tuple((low, high) for low, high in np.percentile(values, hounsfield.BULK, axis=1).T.tolist())


def _objects(region: np.ndarray) -> tuple[int, ...]:
    (box,) = ndimage.find_objects(region.view(np.uint8))
    parts, count = ndimage.label(region[box], np.ones((3, 3, 3)))
    return tuple(np.sum([np.bincount(plane.ravel(), minlength=count + 1) for plane in parts], axis=0)[1:].tolist())


def _digest(array: np.ndarray) -> str:
    digest = hashlib.sha256(repr(array.shape).encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:20]
