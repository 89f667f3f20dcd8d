"""`to-label.csv`: a row for each sample, with its label, who gave it and when."""

import functools
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from farfield.adaptation.to_label import path_columns
from farfield.core.errors import InputError, abridge
from farfield.core.settings import DataSettings
from farfield.data.layouts.cells import Row, read_cells
from farfield.data.layouts.columns import LABELLER, NOTED, TIME
from farfield.storage.files import csv_content, write_bytes
from farfield.tasks import Task

YES, NO = "yes", "no"


class Mark(NamedTuple):
    """What a person said of a sample. One with a time and no label is a skip."""

    label: str = ""
    labeller: str = ""
    time: str = ""

    @property
    def is_given(self) -> bool:
        return bool(self.label or self.time)

    @property
    def order(self) -> str:
        """It sorts the marks from old to new, beginning with those whose time is unknown."""
        return self.time if self.time[:1].isdecimal() else ""


def now() -> str:
    """With the zone at its end, a spreadsheet leaves it as text."""
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


class LabelTable:
    """A person may edit the file too. Their columns stay, and the order of the rows means nothing."""

    def __init__(self, file: Path, task: Task) -> None:
        self.file, self.images, self.label = file, path_columns(task), task.label_column
        self.stamp = self.stamp_on_disk()
        self.header, self.rows = self._read() if self.stamp and file.stat().st_size else ([], [])
        self._folder = functools.cache(self._relative_folder)

    def _read(self) -> tuple[list[str], list[Row]]:
        table, needed = read_cells(self.file, DataSettings()), [*self.images, self.label]
        names = list(filter(None, table.header))
        stray = any(cell and not any(table.header[at : at + 1]) for _, row in table.rows for at, cell in enumerate(row))
        if stray or table.header_row > 1 or len(set(names)) < len(names) or not set(needed) <= set(names):
            raise InputError(
                f"{self.file} is not a plain table with the columns {abridge(needed)} and a name for each other "
                "column. It is kept as it is: correct it, or choose another --out."
            )
        return names, [{name: row[name] for name in names} for row in table.records]

    def stamp_on_disk(self) -> tuple[int, ...] | None:
        """It differs from `stamp` once someone else has written the file."""
        status = self.file.stat() if self.file.is_file() else None
        return status and (status.st_size, status.st_mtime_ns, status.st_ino)

    def relative(self, path: Path) -> str:
        """The path from the table's folder, so that the table can be moved together with the pictures."""
        return (self._folder(path.parent) / path.name).as_posix()

    def _relative_folder(self, folder: Path) -> Path:
        try:
            return Path(os.path.relpath(folder.resolve(), self.file.parent.resolve()))
        except ValueError:  # on another drive
            return folder.absolute()

    def path(self, row: Row) -> str:
        return row[self.images[0]]

    def mark(self, row: Row) -> Mark:
        return Mark(row.get(self.label, ""), row.get(LABELLER, ""), row.get(TIME, ""))

    def cells(self, mark: Mark) -> Row:
        return {self.label: mark.label, LABELLER: mark.labeller, TIME: mark.time}

    def is_filled_in(self, row: Row) -> bool:
        """Whether it holds anything that a person gave: a label, a skip or a remark of their own."""
        return any(cell for name, cell in row.items() if name not in (*self.images, "patient"))

    def save(self) -> None:
        last = [*NOTED, self.label]
        others = dict.fromkeys(name for row in self.rows for name in row if name not in (*self.images, *last))
        columns = [*self.images, *others, *last]
        write_bytes(self.file, csv_content(columns, ([row.get(name, "") for name in columns] for row in self.rows)))
        self.stamp = self.stamp_on_disk()
