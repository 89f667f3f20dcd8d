"""Finding the files of a data set, and telling their kind."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from bs4 import UnicodeDammit

from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.formats.dicom_headers import series_at
from farfield.formats.registry import format_named, format_of

MANIFEST_SUFFIXES = {".csv", ".tsv", ".xlsx"}
CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir"}
FOREIGN_FORMATS = dict.fromkeys([".heic", ".heif"], ("HEIF", "convert it to PNG or JPEG"))


def is_picture(path: Path) -> bool:
    """By its name, so not DICOM."""
    found = format_named(path)
    return found is not None and found.scans is False


def is_scan(path: Path) -> bool:
    found = format_of(path)
    return found is not None and found.is_scan(path)


def is_image(path: Path) -> bool:
    found = format_of(path)
    return found is not None and found.is_image(path)


def files_of(image: Path) -> list[Path]:
    """All that are read for an image or a mask."""
    found = format_of(image)
    return found.files(image) if found else [image]


def mask_suffix(image: Path) -> str:
    found = format_of(image)
    return found.mask_suffix(image) if found else ".png"


def refuse_foreign_format(paths: Iterable[Path]) -> None:
    for path in paths:
        if found := FOREIGN_FORMATS.get(path.suffix.lower()):
            raise InputError(f"{path} is {found[0]}, which Farfield does not read: {found[1]}.")


def readable(name: str) -> str:
    """Text that can be printed and stored: the bytes of a file's name that are not UTF-8 are taken as Windows-1252."""
    return re.sub("[\udc80-\udcff]", lambda odd: bytes([ord(odd[0]) % 256]).decode("cp1252", "replace"), name)


def stem(path: Path) -> str:
    """The dots in the name of a series, or of DICOM without a suffix, begin no suffix."""
    found = format_named(path)
    endings = [len(suffix) for suffix in found.suffixes if path.name.lower().endswith(suffix)] if found else []
    return path.name[: -max(endings)] if endings else path.name


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in CLUTTER or name.lower().split(".")[0] == "readme"


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file at any depth, without clutter. Links are followed, except back to a folder above."""
    real = folder.resolve()
    if real in ancestors or any(above.is_relative_to(real) for above in ancestors):
        return
    try:
        children = sorted(os.scandir(folder), key=lambda child: child.name)
    except OSError as error:
        raise InputError(f"Cannot list {folder} ({error.strerror}): check its permissions.") from error
    for child in children:
        if is_clutter(child.name):
            continue
        if os.path.isdir(child.path):  # noqa: PTH112 (three times as fast, which counts at 100,000 files)
            yield from walk(folder / child.name, ancestors | {real})
        else:
            yield folder / child.name


def read_text(path: Path) -> str:
    """By its byte-order mark, or else as UTF-8, or else as Windows-1252."""
    if not (content := path.read_bytes()):  # the decoder would log a complaint
        return ""
    return UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


class Locator:
    """Finds files that a list names as Windows or macOS would: with backslashes, or in another letter case."""

    def __init__(self, base: Path) -> None:
        self.base = base
        self._listings: dict[Path, dict[str, Path]] = {}

    def find(self, written: str) -> Path | None:
        relative = Path(written.replace("\\", "/"))
        try:
            if (self.base / relative).is_file() or series_at(self.base / relative):
                return self.base / relative
            path = self.base
            for part in relative.parts:
                path = path / part if (path / part).exists() else self._listing(path)[fold(part)]
            return path if path.is_file() or series_at(path) else None
        except (KeyError, OSError, ValueError):
            return None

    def _listing(self, folder: Path) -> dict[str, Path]:
        if folder not in self._listings:
            self._listings[folder] = {fold(child.name): child for child in folder.iterdir()}
        return self._listings[folder]


def output_places(images: list[Path], home: Path | None = None) -> dict[Path, Path]:
    """Names for the inputs' results, without suffixes. They mirror the inputs' folders, as scans often share one name.

    Inputs that all lie in `home` keep their places there.
    """
    whole = {image: Path(os.path.abspath(image)) for image in images}  # noqa: PTH100 (keeps links)
    common = Path(os.path.commonpath([image.parent for image in whole.values()]))
    common = next((each for each in common.parents if home and home.exists() and each.samefile(home)), common)
    namesakes = Counter((image.parent, fold(stem(image))) for image in whole.values())
    places, taken = {}, set()
    for key, image in sorted(whole.items()):
        base = stem(image) if namesakes[image.parent, fold(stem(image))] == 1 else image.name
        while (image.parent, fold(base)) in taken:
            base += "_"
        taken.add((image.parent, fold(base)))
        places[key] = image.parent.relative_to(common) / base
    return places
