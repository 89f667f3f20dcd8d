"""Finding the files that a table's column names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from farfield.core.errors import InputError, abridge
from farfield.core.names import fold
from farfield.data.layouts import labels
from farfield.data.layouts.cells import Table
from farfield.data.layouts.image_files import gather
from farfield.data.layouts.words import names_images, names_masks
from farfield.formats.dicom_headers import header_of, series_at
from farfield.formats.files import Locator, is_clutter, is_scan, stem, walk
from farfield.formats.scan_files import segment_names

Finder = Callable[[str], Path | None]
LEVELS_ABOVE = 3
FITTING_SHARE = 0.9  # the other rows are then named as missing


def finder(table: Table, cells: Sequence[str], notices: list[str], *, masks: bool) -> Finder:
    """The cells are paths from the table's folder; or ids, without a folder or a suffix; or paths from elsewhere."""
    base, locator = table.folder, Locator(table.folder)
    if any(map(locator.find, cells)):
        return lambda written: locator.find(written) or _series_below(base, written, masks)
    files: dict[str, set[Path]] = defaultdict(set)
    for file in gather(base, list(walk(base)))[0]:
        relative = file.relative_to(base)
        for name in (file.name, stem(file), relative.with_name(stem(file)).as_posix()):
            files[_id(name)].add(file)
    if files.keys().isdisjoint(map(_id, cells)) and (elsewhere := _from_another_folder(table, cells, notices, masks)):
        return elsewhere

    def find(written: str) -> Path | None:
        found = sorted(files.get(_id(written), ()))
        found = [file for file in found if names_masks(str(file.relative_to(base))) == masks] or found
        if len(found) > 1:
            raise InputError(f"{written} fits both {found[0]} and {found[1]}; write its path with its suffix.")
        return found[0] if found else _series_below(base, written, masks)

    return find


def _from_another_folder(table: Table, cells: Sequence[str], notices: list[str], masks: bool) -> Finder | None:
    """Paths may hold from a folder near the table, or begin with folders that only their author had."""
    paths = list(dict.fromkeys(cell.replace("\\", "/") for cell in cells if not labels.is_missing(cell)))
    base = Path(os.path.abspath(table.folder))  # noqa: PTH100 (keeps links)
    beside = [each for each in _folders_in(base.parent) if (names_masks if masks else names_images)(each.name)]
    below = _folders_in(base)
    below = [each for each in below if names_masks(each.name) == masks] or below
    common = os.path.commonprefix(paths)  # noqa: RUF071 (it is cut at slashes below)
    starts = [(folder, "") for folder in dict.fromkeys([*base.parents[:LEVELS_ABOVE], *below, *beside])]
    starts += [(base, common[: slash.end()]) for slash in re.finditer("/", common)]

    fitting: dict[Path, tuple[Path, Finder]] = {}  # by a file that it finds, since two starts may lead to the same
    for folder, prefix in starts:
        find = _without_prefix(Locator(folder), prefix)
        first = next(filter(None, map(find, paths[:10])), None)
        if first and sum(bool(find(path)) for path in paths) >= FITTING_SHARE * len(paths):
            fitting.setdefault(first.resolve(), (first, find))
    if len(fitting) > 1:
        raise InputError(
            f"The paths of {table.file} fit several folders ({abridge([str(file) for file in fitting])}): "
            f"write them from {base}."
        )
    for first, find in fitting.values():
        notices.append(f"The paths of {table.file} do not hold from {base}. They lead to files such as {first}.")
        return find
    return None


def _without_prefix(locator: Locator, prefix: str) -> Finder:
    return lambda written: locator.find(written[len(prefix) :])


def _folders_in(folder: Path) -> list[Path]:
    return sorted(each for each in folder.glob("*/") if not is_clutter(each.name))


def _series_below(base: Path, written: str, masks: bool) -> Path | None:
    """A CD or an archive's export keeps its DICOM some folders down, beside an index and a viewer."""
    folder = base / written.replace("\\", "/")
    if not os.path.isdir(folder):  # noqa: PTH112 (false, and no error, for a name that is too long)
        return None
    dicom = [image for image in gather(folder, list(walk(folder)))[0] if header_of(image) or series_at(image)]
    found = [image for image in dicom if bool(segment_names(image)) == masks] or dicom
    found = [image for image in found if is_scan(image)] or found  # a scan's localizers and reports are pictures
    if len(found) > 1:
        paths = abridge([os.path.relpath(image, base) for image in found])
        raise InputError(f"{written} holds several DICOM series or pictures ({paths}); write the path of one.")
    return next(iter(found), None)


def _id(name: str) -> str:
    """A spreadsheet makes 7 or 7.0 of 007."""
    return re.sub(r"^0+(?=\d+$)", "", labels.whole(fold(name).replace("\\", "/").removeprefix("./")))
