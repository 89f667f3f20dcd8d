"""The one rule for what a command may write: never an input, and a stranger's file only when told to."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from farfield.core.errors import InputError, abridge
from farfield.storage.files import file_digest, is_held_open, read_ledger

Identity = tuple[int, int]


@dataclass(frozen=True)
class Guard:
    """What a command reads, and whether the user lets it replace foreign files."""

    inputs: Sequence[Path]
    overwrite: bool = False

    def claim(
        self, files: Iterable[Path] = (), *, folders: Iterable[Path] = (), ours: Callable[[Path], bool] | None = None
    ) -> None:
        """Refuse, before any work, to write where something else is.

        A file in its folder's ledger is Farfield's as long as it is unchanged. `ours` recognises any other output.
        """
        wants_folder = dict.fromkeys(files, False) | dict.fromkeys(folders, True)
        for parent in {parent for path in wants_folder for parent in path.parents}:
            if parent.exists() and not parent.is_dir():
                raise InputError(f"{parent} is a file where a folder is needed: choose another --out.")
        taken = [path for path in wants_folder if path.exists()]
        occupied = self._occupied if taken else {}
        for path in taken:
            if source := occupied.get(_identity(path)):
                raise InputError(f"Writing {path} would overwrite the input {source}: choose another --out.")
            if path.is_dir() != wants_folder[path]:
                found, wanted = ("folder", "file") if path.is_dir() else ("file", "folder")
                raise InputError(f"{path} is a {found} where a {wanted} is needed: move it, or choose another --out.")
            if path.is_file() and is_held_open(path):
                raise InputError(
                    f"{path} is open in another program, such as Excel: close it, or choose another --out."
                )
        if self.overwrite:
            return
        digests = {path: file_digest(path) for path in taken if path.is_file()}  # first, as writers list a file first
        ledgers = {folder: read_ledger(folder) for folder in {path.parent for path in digests}}

        def is_ours(path: Path) -> bool:
            if path in digests and path.name in ledgers[path.parent]:
                return digests[path] in ledgers[path.parent][path.name]
            return bool(ours and ours(path))

        if foreign := [str(path) for path in taken if not _is_empty(path) and not is_ours(path)]:
            raise InputError(
                f"In the way, and changed or not known as Farfield's own output: {abridge(foreign, 5)}. "
                "Choose another --out, or give --overwrite to write there."
            )

    @functools.cached_property
    def _occupied(self) -> dict[Identity, Path]:
        """Each input and each folder above it, known by the file system's numbers, since names can be aliases."""
        places: dict[Path, Path] = {}
        for source in self.inputs:
            for path in (source.absolute(), source.resolve()):
                while path not in places:
                    places[path], path = source, path.parent
        occupied = {}
        for place, source in places.items():
            with contextlib.suppress(OSError):  # a missing input is reported where it is read
                occupied[_identity(place)] = source
        return occupied


def _identity(path: Path) -> Identity:
    status = path.stat()
    return status.st_dev, status.st_ino


def _is_empty(path: Path) -> bool:
    return not any(path.iterdir()) if path.is_dir() else path.stat().st_size == 0
