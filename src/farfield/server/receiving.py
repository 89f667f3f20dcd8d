"""A request's body as files in a private folder, which goes when the request is answered."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException
from starlette.requests import Request

from farfield.core.errors import InputError
from farfield.formats.files import readable
from farfield.storage.files import locked

PREFIX = "farfield-upload-"
HOW_TO_SEND = "Send the files themselves, as multipart form data under the name 'files'."


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """Its lock tells other services that it is in use. The files go into a folder within, once the lock is held."""
    with tempfile.TemporaryDirectory(prefix=PREFIX) as outer, locked(Path(outer)):
        (folder := Path(outer, "files")).mkdir()
        yield folder


def remove_orphans() -> None:
    """Remove the uploads that a killed service left behind."""
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with contextlib.suppress(InputError, OSError):  # it is in use, or another user's
            if not folder.is_symlink() and (folder / "files").is_dir():
                with locked(folder):
                    shutil.rmtree(folder / "files")
                shutil.rmtree(folder)


async def receive(request: Request, folder: Path, most: int) -> list[tuple[str, Path]]:
    """Each uploaded file's name, and where it lies."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise HTTPException(400, HOW_TO_SEND)
    try:
        with contextlib.closing(Parts(options[b"boundary"], folder, most)) as parts:
            async for chunk in request.stream():
                parts.parser.write(chunk)
    except FormParserError as error:
        raise HTTPException(400, HOW_TO_SEND) from error
    except OSError as error:
        remedy = "make room in its temporary folder, or set TMPDIR"
        raise HTTPException(507, f"The service cannot store the upload ({error.strerror}): {remedy}.") from error
    if not parts.complete:
        raise HTTPException(400, "The upload was cut short: send it again.")
    if not parts.files:
        raise HTTPException(400, HOW_TO_SEND)
    return parts.files


class Parts:
    """Writes one file at a time. Starlette's parser keeps them all open, and takes a body that is cut short."""

    def __init__(self, boundary: bytes, folder: Path, most: int) -> None:
        self.folder, self.most, self.complete = folder, most, False
        self.files: list[tuple[str, Path]] = []
        self.file: BinaryIO | None = None
        self.header, self.value, self.disposition = bytearray(), bytearray(), b""
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self.header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self.value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._open,
                "on_part_data": self._write,
                "on_part_end": self.close,
                "on_end": self._end,
            },
        )

    def _end_header(self) -> None:
        if self.header.lower() == b"content-disposition":
            self.disposition = bytes(self.value)
        self.header, self.value = bytearray(), bytearray()

    def _open(self) -> None:
        options, self.disposition = parse_options_header(self.disposition)[1], b""
        if options.get(b"name") != b"files" or b"filename" not in options:
            return
        if len(self.files) == self.most:
            raise HTTPException(413, f"A request may hold {self.most} files: send fewer, or set serve.files.")
        path = self.folder / f"part-{len(self.files)}"
        self.files.append((readable(options[b"filename"].decode(errors="surrogateescape")), path))
        self.file = path.open("xb")

    def _write(self, data: bytes, start: int, end: int) -> None:
        if self.file:
            self.file.write(data[start:end])

    def _end(self) -> None:
        self.complete = True

    def close(self) -> None:
        if self.file:
            self.file.close()
        self.file = None
