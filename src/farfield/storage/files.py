"""Files that are written whole or not at all, and the lock on a folder."""

import csv
import errno
import hashlib
import io
import itertools
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote, unquote_to_bytes

import filelock

from farfield.core.errors import InputError
from farfield.storage.migrations import listed_masks

PathLike = str | os.PathLike[str]
FORMULA_START = re.compile(r"'*[=+\-@\t\r]")
PLAIN_NUMBER = re.compile(r"-\d+(\.\d+)?")
LEASE_SECONDS = 30
LEDGER = ".farfield-written"  # a line of digest and name for each output that was written into its folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`, and rename the file or folder made there if all went well."""
    with _partial(path) as partial:
        yield partial
        partial.replace(path)


@contextmanager
def _partial(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`, and remove what is left there. An error names `path` in its place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
    except OSError as error:
        if error.errno and (not error.filename or partial.name in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        _remove(partial)


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """As `replacing`, for a file that a person may go on to change. The ledger tells later whether they have.

    Windows cannot replace a file that a program has open. The new content is then saved under another name.
    """
    with _partial(path) as partial:
        yield partial
        line = f"{file_digest(partial)} {quote(os.fsencode(path.name))}\n"
        with path.with_name(LEDGER).open("a", encoding="ascii") as ledger:  # appending needs no lock
            ledger.write(line)
        try:
            partial.replace(path)
        except PermissionError as error:
            names = (path.with_name(f"new{number or ''}-{path.name}") for number in itertools.count())
            spare = partial.rename(next(name for name in names if not name.exists()))
            raise InputError(
                f"{path} cannot be replaced, probably because a program such as Excel has it open. It is unchanged, "
                f"and the new version is saved as {spare}. Close the file, and run the same command again."
            ) from error


def is_held_open(path: Path) -> bool:
    """Whether another program keeps others from writing this file, as Excel does on Windows."""
    try:
        path.open("r+b").close()
    except PermissionError:
        return os.access(path, os.W_OK)  # a file that is only read-only is another matter
    return False


def read_ledger(folder: Path) -> dict[str, set[str]]:
    """For each name, the digests of what Farfield has written under it."""
    ledger = defaultdict(set, {name: {digest} for name, digest in listed_masks(folder).items()})
    lines = (folder / LEDGER).read_bytes().splitlines() if (folder / LEDGER).is_file() else []
    for digest, _, name in (line.partition(b" ") for line in lines):
        ledger[os.fsdecode(unquote_to_bytes(name))].add(digest.decode(errors="replace"))
    return dict(ledger)


def remove_partial_files(folder: Path) -> None:
    """Clear what a killed writer left behind. Call it only while holding the folder's lock."""
    for path in folder.glob(f".partial-{'[0-9a-f]' * 8}-*"):
        _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_output(path: Path, content: bytes) -> None:
    with output_file(path) as partial:
        partial.write_bytes(content)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with output_file(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="replace") as file:
        _write_rows(file, header, rows)


def csv_content(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """For a table of people's own work, which no command may take for an output that it can replace."""
    _write_rows(text := io.StringIO(newline=""), header, rows)
    return text.getvalue().encode(errors="replace")


def _write_rows(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(file)
    writer.writerow(map(_as_text, header))
    writer.writerows(map(_as_text, row) for row in rows)


def read_csv(path: Path) -> list[list[str]]:
    """A table that `write_csv` wrote, with its names as they were."""
    with path.open(newline="", encoding="utf-8") as file:
        return [
            [cell.removeprefix("'") if FORMULA_START.match(cell) else cell for cell in row] for row in csv.reader(file)
        ]


def _as_text(cell: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running a name as a formula."""
    if isinstance(cell, str) and FORMULA_START.match(cell) and not PLAIN_NUMBER.fullmatch(cell):
        return "'" + cell
    return cell


def make_output_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot make the folder {folder} ({error.strerror}): choose another --out.") from error


@contextmanager
def locked(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Be the only writer of a folder. The lock of a process that died is freed, on whichever machine it ran."""
    make_output_folder(folder)
    try:
        lock = _acquire(folder, wait)
    except filelock.Timeout as error:
        raise InputError(f"Another process is writing {folder}: wait for it or choose another --out.") from error
    with lock:
        yield


def _acquire(folder: Path, wait: bool) -> AbstractContextManager[Any]:
    try:
        return filelock.FileLock(folder / ".farfield-lock", fallback_to_soft=False).acquire(blocking=wait)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    # Some cluster file systems cannot lock. A lease there runs out when its holder stops renewing it.
    lease = filelock.SoftFileLease(folder / ".farfield-lease", lease_duration=LEASE_SECONDS)
    return lease.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def content_digest(content: bytes) -> str:
    """Equal to `file_digest` of a file with this content."""
    return hashlib.sha256(content).hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("FARFIELD_CACHE") or Path.home() / ".cache" / "farfield")
