"""The one description of a data set, whatever its layout on disk."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from farfield.core.names import natural_order
from farfield.core.settings import DataSettings, TaskName

ONLY_DOMAIN = "all"  # the domain of data that names none
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "crossval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    images: tuple[Path, ...]  # one for each modality
    domain: str = ONLY_DOMAIN
    label: str | None = None
    mask: Path | None = None
    group: str | None = None
    splits: tuple[str, ...] = ()  # PACS lists a picture under train and under test


@dataclass
class Dataset:
    layout: str
    samples: list[Sample]
    problems: list[str] = field(default_factory=list)  # samples that cannot be used; --skip-bad goes on without them
    notices: list[str] = field(default_factory=list)
    modalities: tuple[str, ...] = ()
    ignore: int | None = None  # a mask value that the layout itself says to ignore

    @property
    def task(self) -> TaskName:
        return "segmentation" if any(sample.mask for sample in self.samples) else "classification"

    @property
    def domains(self) -> list[str]:
        return natural_order(sample.domain for sample in self.samples)

    def ignored(self, settings: DataSettings) -> int | Literal["auto"] | None:
        return self.ignore if settings.ignore == "auto" and self.ignore else settings.ignore


def splits_named(word: str) -> tuple[str, ...]:
    split = SPLIT_WORDS.get(word.strip().lower())
    return (split,) if split else ()
