"""`to-label.csv`, which is all that labelling remembers."""

import os
from collections.abc import Iterable
from pathlib import Path

from farfield.core.errors import InputError, abridge
from farfield.core.settings import DataSettings
from farfield.data.dataset import Sample
from farfield.data.layouts.cells import read_cells
from farfield.data.layouts.columns import ASKED
from farfield.formats.files import Locator
from farfield.storage.files import write_csv
from farfield.tasks import Task

Row = dict[str, str]


class LabelTable:
    """It is read for each change, so a person may also edit it. Their rows and columns stay."""

    def __init__(self, file: Path, task: Task) -> None:
        modalities = task.preprocessing.modalities
        self.images = [f"path_{name}" for name in modalities] if len(modalities) > 1 else ["path"]
        self.file, self.label, self.rows = file, task.label_column, list[Row]()
        if file.is_file() and file.stat().st_size:
            table = read_cells(file, DataSettings())
            first, header, body = table.header_row, table.header, table.rows
            tidy = (
                first == 1 and len(set(header)) == len(header) and not any(any(row[len(header) :]) for _, row in body)
            )
            if not tidy or not {*self.images, self.label} <= set(header):
                raise InputError(
                    f"{file} is not a plain table with the columns {abridge([*self.images, self.label])}, "
                    "and is kept: correct it, or choose another --out."
                )
            self.rows = table.records

    def relative(self, path: Path) -> str:
        """So that the table works wherever it is moved together with the pictures."""
        try:
            return Path(os.path.relpath(path.parent.resolve() / path.name, self.file.parent.resolve())).as_posix()
        except ValueError:  # on another drive
            return path.absolute().as_posix()

    def include(self, samples: Iterable[Sample]) -> None:
        """Make each path relative, and add a row for each sample that has none."""
        locator = Locator(self.file.parent)
        for row in self.rows:
            for column in self.images:
                if not (found := locator.find(row[column])):
                    raise InputError(
                        f"{self.file} names {row[column]}, which is not there: put the site's files back where its "
                        "paths lead, or choose another --out."
                    )
                row[column] = self.relative(found)
        known = self.by_path()
        for sample in samples:
            row = dict(zip(self.images, map(self.relative, sample.images), strict=True))
            if row[self.images[0]] not in known:
                self.rows.append(row | ({"patient": sample.group} if sample.group else {}) | {self.label: ""})

    def by_path(self) -> dict[str, Row]:
        return {row[self.images[0]]: row for row in self.rows}

    def is_done(self, row: Row) -> bool:
        return bool(row[self.label] or row.get(ASKED))

    def latest(self) -> Row | None:
        return max((row for row in self.rows if row.get(ASKED, "").isdecimal()), key=_turn, default=None)

    def answer(self, row: Row, label: str) -> None:
        latest = self.latest()
        row |= {ASKED: str(_turn(latest) + 1 if latest else 1), self.label: label}

    def undo(self) -> None:
        if latest := self.latest():
            latest |= {ASKED: "", self.label: ""}

    def save(self) -> None:
        given = dict.fromkeys(name for row in self.rows for name in row if name not in (ASKED, self.label))
        columns = [*given, ASKED, self.label]
        write_csv(self.file, columns, ([row.get(name, "") for name in columns] for row in self.rows))


def _turn(row: Row) -> int:
    return int(row[ASKED])
