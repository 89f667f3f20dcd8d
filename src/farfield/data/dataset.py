"""The one description of a data set, whatever its layout on disk."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from farfield.core.errors import abridge
from farfield.core.names import natural_order
from farfield.core.settings import DataSettings, PictureScale, TaskName
from farfield.formats.files import files_of, is_scan
from farfield.formats.mask_values import index_of, plain
from farfield.formats.rasters import Content

ONLY_DOMAIN = "all"  # the domain of data that names none
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "crossval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def sites_in_words(domains: Sequence[str]) -> str:
    """Name the sites for a sentence. `ONLY_DOMAIN` is our own word, which would mean nothing to the reader."""
    return "data that names no site" if list(domains) == [ONLY_DOMAIN] else abridge(domains, 30)


@dataclass(frozen=True, slots=True)
class Labels:
    """Which of several labels apply to a sample."""

    present: tuple[str, ...]
    absent: tuple[str, ...] | None = None  # None for all others; or else a label in neither is unknown

    def __str__(self) -> str:
        return ";".join(self.present)


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    images: tuple[Path, ...]  # one for each modality
    domain: str = ONLY_DOMAIN
    label: str | None = None
    mask: Path | None = None
    group: str | None = None
    splits: tuple[str, ...] = ()  # PACS lists a picture under train and under test
    class_masks: tuple[tuple[str, int, Path], ...] = ()  # name, value and file, where each class has its own
    content: Content | None = field(default=None, compare=False, repr=False)  # `images` then only names it
    segments: tuple[tuple[str, int], ...] = ()  # name and value, where the mask's file names its segments
    recoding: tuple[tuple[int, int], ...] = ()  # each old and new value of the mask, from `data.recode`
    patient: str = field(default="", repr=False)  # a hash of DICOM's identifier: never store or show it
    labels: Labels | None = None  # in place of one `label`
    value: float | None = None  # likewise
    is_draft: bool = field(default=False, compare=False, repr=False)  # a model drew or learned it, so it may only teach
    boxed: bool = False  # the rectangles of its annotation are boxes around objects
    pixel_size: float | None = None  # from `data.pixel_size`
    scale: PictureScale = field(default="auto", compare=False)  # from `data.scale`

    @property
    def files(self) -> list[Path]:
        masks = [path for _, _, path in self.class_masks] or ([self.mask] if self.mask else [])
        return [file for path in (*self.images, *masks) for file in files_of(path)]

    @property
    def named_values(self) -> list[tuple[str, int]]:
        return [*self.segments, *(part[:2] for part in self.class_masks)]

    @property
    def is_labelled(self) -> bool:
        return bool(self.label or self.mask or self.labels) or self.value is not None

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.labels.present if self.labels else (self.label,) if self.label else ()

    def without_answers(self, but: str = "") -> "Sample":
        """`but` names a field that stays."""
        cleared: dict[str, Any] = {name: None for name in ("label", "mask", "labels", "value") if name != but}
        return replace(self, **cleared)

    def sized_by(self, settings: DataSettings) -> "Sample":
        """Return it with what the settings say of its pixels' size."""
        return replace(self, pixel_size=settings.pixel_size, scale=settings.scale)

    def recoded(self, mask: np.ndarray) -> np.ndarray:
        if not self.recoding:
            return mask
        values, changes = np.unique(mask), dict(self.recoding)
        new = np.array([changes.get(plain(index_of(value)), value) for value in values.tolist()], mask.dtype)
        return new[np.searchsorted(values, mask)]


@dataclass
class Dataset:
    layout: str
    samples: list[Sample]
    problems: list[str] = field(default_factory=list)  # samples that cannot be used; --skip-bad goes on without them
    notices: list[str] = field(default_factory=list)
    modalities: tuple[str, ...] = ()
    ignore: int | None = None  # a mask value that the layout itself says to ignore
    class_names: dict[int, str] = field(default_factory=dict)  # of mask values, where the layout names them
    channel_names: tuple[str, ...] = ()  # where the layout names them, also those within one file
    named_task: TaskName | None = None  # where the targets are neither classes nor masks
    # Samples without a label or mask. Each has the problem that it is for training, or None if it is just left out.
    unlabelled: list[tuple[Sample, str | None]] = field(default_factory=list)
    cells: dict[str, dict[str, str]] = field(
        default_factory=dict, repr=False
    )  # each sample's manifest row, by its name

    @property
    def is_dense(self) -> bool:
        """Whether each pixel gets an answer, so that samples keep their own size."""
        scans = any(is_scan(each.images[0]) and not each.is_labelled for each in self.samples[:1])
        return scans or any(each.mask for each in self.samples)

    @property
    def task(self) -> TaskName:
        return self.named_task or ("segmentation" if self.is_dense else "classification")

    @property
    def domains(self) -> list[str]:
        return natural_order(sample.domain for sample in self.samples)

    def without_labels(self) -> tuple[list[str], list[str]]:
        """The problems and the notices that the unlabelled samples are for training."""
        left_out = [sample.name for sample, problem in self.unlabelled if problem is None]
        notice = f"{len(left_out)} samples have no label, class folder or mask, so training leaves them out"
        return [problem for _, problem in self.unlabelled if problem], [f"{notice}: {each}." for each in left_out[:1]]

    def ignored(self, settings: DataSettings) -> int | Literal["auto"] | None:
        return self.ignore if settings.ignore == "auto" and self.ignore else settings.ignore


def splits_named(word: str) -> tuple[str, ...]:
    split = SPLIT_WORDS.get(word.strip().lower())
    return (split,) if split else ()
