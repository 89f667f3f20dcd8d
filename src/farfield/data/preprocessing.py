"""How files become a model's input."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from farfield.core.console import progress, warn
from farfield.core.errors import InputError, by_note
from farfield.core.names import fold
from farfield.core.settings import DataSettings
from farfield.core.threads import map_ahead
from farfield.data import mask_meaning
from farfield.data.cache import CachedSample, cached, reading_threads
from farfield.data.cleaning import Cleaning
from farfield.data.dataset import Dataset
from farfield.data.decoder import Decoding, SampleInfo, check_channels
from farfield.data.picture_scale import SourceScale, fineness
from farfield.data.value_scale import ValueScale
from farfield.data.window_shape import Windowing
from farfield.formats import hounsfield
from farfield.formats.files import is_picture
from farfield.formats.hounsfield import Range
from farfield.formats.intensity import FULL_16_BIT, Scale
from farfield.formats.mask_values import MaskCoding
from farfield.formats.rasters import MAX_PIXELS
from farfield.storage.records import Stored

SAME_SPACING = 0.02
FAR_SPACING = 8  # times; a wrong unit is a factor of ten or more


class Counting(Stored):
    """A segmenter that has this tells objects apart: it also predicts how deep each pixel lies in its object."""

    boxes: bool = False  # it learned from boxes, so it answers with boxes and only estimates areas


class Preprocessing(Stored):
    """How files become a model's input. All of it is derived from the sources alone."""

    size: int
    channels: int = 3
    # The intensity scale of pictures that are not 8-bit: see `Scale`.
    white: int | float = FULL_16_BIT
    black: int | float = 0
    floats: bool = False
    bands: tuple[int, ...] | None = None
    modalities: tuple[str, ...] = ()
    spacing: tuple[float, float] | None = None  # millimetres within a slice; None for pictures
    ct_windows: tuple[Range | None, ...] = ()  # in Hounsfield units, for each channel; None where it is not CT
    masks: MaskCoding | None = None
    objects: Counting | None = None
    sources: SourceScale | None = None  # of a segmenter of pictures
    values: ValueScale | None = None
    windows: Windowing = Windowing()
    own_scale: bool = False  # each deep picture is shifted and scaled by its own range, and not by `scale`
    clips_air: bool = True  # padding far below air counts as air in a CT scan
    raw_values: bool = False  # DICOM's window, bit depth, tables and padding, and NRRD's units, are not applied
    cleaning: Cleaning | None = None

    @classmethod
    def from_sources(cls, entries: Sequence[CachedSample], dataset: Dataset, settings: DataSettings, size: int) -> Self:
        infos = [entry.info for entry in entries]
        scale = Scale.of([levels for info in infos for levels in info.levels])
        pictures = cls(size=size, white=scale.white, black=scale.black, floats=scale.floats, bands=settings.bands)
        pictures.cleaning = Cleaning.of(settings)
        if pictures.cleaning and infos[0].spacing:
            raise InputError(f"{min(pictures.cleaning.settings)} is for pictures: leave it out for scans.")
        if settings.detail and infos[0].mask_values:
            raise InputError("data.detail is for one answer a picture: for masks, use model.scale.")
        if not any(info.mask_values for info in infos):
            return pictures
        spacings = [info.spacing[1:] for info in infos if info.spacing]
        coding = mask_meaning.decide(infos, dataset, settings)
        return pictures.model_copy(
            update={
                "channels": infos[0].shape[1],
                "modalities": dataset.modalities,
                "spacing": tuple(np.median(spacings, axis=0).tolist()) if spacings else None,
                "ct_windows": ct_windows(infos, coding, dataset, settings),
                "masks": coding,
            }
        )

    @property
    def scale(self) -> Scale:
        return Scale(self.black, self.white, self.floats)

    @property
    def decoding(self) -> Decoding:
        classes = tuple(zip(self.masks.names, self.masks.values, strict=True)) if self.masks else ()
        size = None if self.masks else self.size
        rules: dict[str, Any] = {
            "own_scale": self.own_scale,
            "clips_air": self.clips_air,
            "raw_values": self.raw_values,
        }
        rules["numbering"] = self.masks if self.masks and self.masks.instances and not self.takes_scans else None
        return Decoding(
            size, self.scale, self.bands, self.channels, classes, self.ct_windows, cleaning=self.cleaning, **rules
        )

    @property
    def data_settings(self) -> dict[str, Any]:
        """The settings under which other data is to be read for this model."""
        return {"data.modalities": self.modalities or None, "data.bands": self.bands}

    def prepare(self, entries: Sequence[CachedSample]) -> list[CachedSample]:
        """The entries as this model decodes them. Most are in the cache already."""
        wanted = self.decoding
        for entry in entries:
            check_channels(entry.sample, entry.info, self.channels)
        stale = [place for place, entry in enumerate(entries) if not _is_ready(entry, wanted)]
        threads = reading_threads([entry.sample for entry in entries[:1]])
        fresh = map_ahead(lambda place: cached(entries[place].sample, wanted), stale, threads)
        prepared, noted = list(entries), []
        for entry, place in zip(progress(fresh, "Reading", len(stale)), stale, strict=True):
            noted += [(entry.sample.name, note) for note in entry.info.notes if note not in entries[place].info.notes]
            prepared[place] = entry
        for message in by_note(noted):
            warn(message)
        for entry in prepared:
            self.zoom(entry.info, entry.sample.name)
        return prepared

    def pixels_key(self, entry: CachedSample) -> str:
        """Equal for two entries if this preprocessing gives them the same pixels."""
        return repr((entry.info.digest, self.size, _rules_for(entry, self.decoding)))

    def describe_pixels(self) -> str:
        """The rule for pictures, for those who must follow it without Farfield."""
        text = "Upright RGB with transparency laid on white, as float32 NCHW from 0 to 1."
        if not self.raw_values:
            text += " Grey DICOM, other than CT and PET, runs from 0 to 1 over its display window or its bit depth."
        if self.bands:
            text += f" The colours are the file's bands {', '.join(map(str, self.bands))}, counted from 1."
        text += (
            f" Pictures that are not 8-bit are first rounded to 8 bits, with {self.black} black and {self.white} white"
        )
        return text + ("." if self.floats else "; floating-point ones run from 0 to 1.")

    def describe_voxels(self) -> str:
        """The same for scans."""
        scores = "z-scores over the scan's voxels above its mean"
        rules = [hounsfield.describe(window) if window else scores for window in self.ct_windows] or [scores]
        if len(rules) > 1:
            rules = [f"channel {number}: {rule}" for number, rule in enumerate(rules, 1)]
        return f"Slices in RAS order, as float32 NCHW {'; '.join(rules)}."

    @property
    def takes_scans(self) -> bool:
        return self.spacing is not None

    @property
    def cuts_windows(self) -> bool:
        return bool(self.masks) and not self.windows.whole

    @property
    def window(self) -> tuple[int, ...]:
        """The sides of the network's input."""
        return (self.windows.slices, self.size, self.windows.columns or self.size)[-self.windows.dimensions :]

    def fineness(self, info: SampleInfo, name: str) -> float | None:
        """How much finer a picture is than the sources, unless the model takes it as it took those."""
        return fineness(info, name, self.sources, self.windows.whole) if self.masks else None

    def zoom(self, info: SampleInfo, name: str) -> np.ndarray:
        """The factors that bring a sample's rows and columns to the model's scale or voxel size."""
        if info.spacing is None or self.spacing is None:
            finer = self.fineness(info, name)
            if not self.windows.whole:
                return np.full(2, self.windows.scale / (finer or 1))
            field = np.multiply(self.sources.sides if self.sources else self.window, finer) if finer else info.shape[2:]
            return np.divide(self.window, field)
        zoom = np.divide(info.spacing[1:], self.spacing)
        far = not np.all((zoom > 1 / FAR_SPACING) & (zoom < FAR_SPACING))
        if far or np.prod(zoom * info.shape[2:]) > MAX_PIXELS:
            given, usual = ("×".join(f"{size:g}" for size in sizes) for sizes in (info.spacing[1:], self.spacing))
            raise InputError(
                f"{name} has a voxel size of {given} mm, far from the sources' {usual} mm: "
                "correct the spacing or its unit in the header."
            )
        return np.where(abs(zoom - 1) < SAME_SPACING, 1, zoom)

    def order_of(self, modalities: Sequence[str]) -> list[int] | None:
        """Where each of the model's modalities stands among the given ones, or None if one is not there."""
        if len(self.modalities) < 2 and len(modalities) < 2:
            return [0]
        given, wanted = [fold(name) for name in modalities], [fold(name) for name in self.modalities]
        return [given.index(name) for name in wanted] if wanted and set(wanted) <= set(given) else None


def ct_windows(
    infos: Sequence[SampleInfo], coding: MaskCoding | None, dataset: Dataset, settings: DataSettings
) -> tuple[Range | None, ...]:
    """Each channel's window: around the masks' classes, or without masks a wide one. Empty if no channel is CT."""
    infos = [info for info in infos if (info.bulks if coding else info.spacing)]
    if not infos or settings.ct is False:
        return ()
    named = [place for place, name in enumerate(dataset.channel_names or dataset.modalities) if fold(name) == "ct"]
    votes = np.mean([info.ct for info in infos], axis=0)
    found = [place in named or vote >= 0.5 for place, vote in enumerate(votes)]
    if not any(found) and not (settings.ct or settings.ct_window):
        return ()

    def window(channel: int) -> Range:
        if not coding:
            return hounsfield.WHOLE_BODY
        classes = defaultdict(list)
        for info in infos:
            for index, bulk in zip(coding.classes_of(info.mask_values), info.bulks[channel], strict=True):
                if index > 0:
                    classes[index].append(bulk)
        extremes = [info.intensities[channel] for info in infos]
        return hounsfield.window_around(classes or {0: extremes}, float(np.median(np.diff(extremes))))

    return tuple((settings.ct_window or window(i)) if ct or not any(found) else None for i, ct in enumerate(found))


def _rules_for(entry: CachedSample, decoding: Decoding) -> tuple[object, ...]:
    """Those that bear on this entry's values, so that it is not decoded again for the others."""
    return (
        (entry.info.levels, decoding.scale, decoding.own_scale) if entry.info.levels else None,
        any(entry.info.ct) and decoding.clips_air,
        decoding.raw_values and not all(map(is_picture, entry.sample.images)),
        *([decoding.cleaning] if decoding.cleaning else []),
    )


def _is_ready(entry: CachedSample, wanted: Decoding) -> bool:
    had = entry.decoding
    if had is None or (had.size, had.bands, had.ct_windows) != (wanted.size, wanted.bands, wanted.ct_windows):
        return False
    if _rules_for(entry, had) != _rules_for(entry, wanted) or (entry.sample.mask and had.numbering != wanted.numbering):
        return False
    if had.classes != wanted.classes and any(each not in wanted.classes for each in entry.sample.named_values):
        return False
    return Path(entry.file).exists()  # another machine of a cluster has its own cache
