"""The header and rows of a CSV, TSV or Excel file, or of a table in memory, as text."""

import csv
import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from farfield.core.errors import InputError, abridge
from farfield.core.names import squeeze
from farfield.core.settings import DataSettings
from farfield.data.layouts import wilds
from farfield.data.layouts.columns import assign_columns, image_columns
from farfield.data.layouts.rows import IN_MEMORY, Rows, header_and_cells, plain_cell
from farfield.formats.files import read_text
from farfield.storage.files import FORMULA_START

SEPARATORS = ",;\t|"
Row = dict[str, str]


class StoredNumber(str):
    """A number that a workbook holds as one, so that its point is surely a decimal point."""


@dataclass
class Table:
    file: Path
    header: list[str]
    rows: list[tuple[str, list[str]]]  # each with its place, such as "row 7"
    header_row: int = 1
    separator: str = ""
    notices: list[str] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        """Where its relative paths start."""
        return Path.cwd() if self.file == IN_MEMORY else self.file.parent

    @property
    def records(self) -> list[Row]:
        return [dict.fromkeys(self.header, "") | dict(zip(self.header, row, strict=False)) for _, row in self.rows]


def read_cells(source: Path | Rows, settings: DataSettings) -> Table:
    if isinstance(source, Path):
        table = _read_workbook(source, settings) if source.suffix.lower() == ".xlsx" else _read_text(source, settings)
    else:
        table = _read_rows(source, settings)
    if not table.header:
        raise InputError(f"{table.file} is empty: write a header such as path,label,domain and one row a picture.")
    table.rows = [(place, cells) for place, cells in table.rows if cells != table.header]  # tables pasted together
    if wilds.recognises(table.header):
        places = (place for place, _ in table.rows)
        table.rows = list(zip(places, map(wilds.as_manifest, table.records), strict=True))
        table.header = wilds.HEADER
    return table


def _read_rows(rows: Rows, settings: DataSettings) -> Table:
    """A column that is not used may hold anything."""
    header, body = header_and_cells(rows)
    unused = {"", *assign_columns(IN_MEMORY, header, settings, "path").unused}
    table = Table(IN_MEMORY, header, [])
    for place, cells in body:
        plain = list(map(plain_cell, cells))
        for column, cell, value in zip(header, cells, plain, strict=True):
            if value is None and column not in unused:
                raise InputError(
                    f"{IN_MEMORY}, {place}: '{column}' holds an object of type {type(cell).__name__}; "
                    "give a file's path, a name, a number or a list of names."
                )
        if any(texts := ["" if value is None else _text(value) for value in plain]):
            table.rows.append((place, texts))
    return table


def _read_text(file: Path, settings: DataSettings) -> Table:
    """The header is the first line that names an image column, or else the first with a separator."""
    text = read_text(file)
    lines = {line: re.split(f"[{SEPARATORS}]", line.replace('"', "")) for line in text.splitlines()}
    headers = (line for line, cells in lines.items() if image_columns([c.strip() for c in cells], settings, "path"))
    first = next(headers, None) or next((line for line, cells in lines.items() if sum(map(bool, cells)) > 1), "")
    separator = max(SEPARATORS, key=first.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    above = text.splitlines().index(first) if first else 0
    try:
        rows = [(number, list(map(_unescaped, row))) for number, row in enumerate(reader, 1) if reader.line_num > above]
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num} is not CSV ({error}): look for an unclosed quote.") from error
    (start, header), *body = [(number, cells) for number, cells in rows if any(cells)] or [(1, [])]
    return Table(file, header, [(f"row {number}", cells) for number, cells in body], start, separator)


def _read_workbook(file: Path, settings: DataSettings) -> Table:
    """The first visible sheet that names an image column, joined with the others that have its columns."""
    try:
        with CalamineWorkbook.from_path(file) as book:
            sheets = {
                each.name: _filled_rows(book.get_sheet_by_name(each.name, load_merged_cells=True))
                for each in book.sheets_metadata
                if each.visible == SheetVisibleEnum.Visible and each.typ == SheetTypeEnum.WorkSheet
            }
    except (CalamineError, OSError) as error:
        raise InputError(f"{file} is not a readable workbook ({error}): save it again, with no password.") from error
    tables = {name: _sheet_table(file, rows, settings) for name, rows in sheets.items() if rows}
    named = (each for each in tables.values() if image_columns(each.header, settings, "path"))
    first = next(named, None) or next(iter(tables.values()), Table(file, [], []))
    keys = list(map(squeeze, first.header))
    alike = [name for name, each in tables.items() if {"", *map(squeeze, each.header)} == {"", *keys}]
    if others := [name for name in tables if name not in alike]:
        first.notices.append(f"{file}: the sheets {abridge(others)} have other columns, and are not read.")
    if len(alike) > 1:
        first.notices.append(f"{file}: the sheets {abridge(alike)} are read as one table.")
        rows = []
        for name in alike:
            own = list(map(squeeze, tables[name].header))
            for place, cells in tables[name].rows:
                rows.append((f"{place} of sheet {name}", [cells[own.index(key)] if key else "" for key in keys]))
        first.rows = rows
    return first


def _sheet_table(file: Path, rows: list[tuple[int, list[str]]], settings: DataSettings) -> Table:
    named = (row for row in rows if image_columns(row[1], settings, "path"))
    start, header = next(named, None) or next((row for row in rows if len({"", *row[1]}) > 2), rows[0])
    return Table(file, header, [(f"row {number}", cells) for number, cells in rows if number > start], start)


def _filled_rows(sheet: CalamineSheet) -> list[tuple[int, list[str]]]:
    """With their numbers. Each cell of a merged range has the range's value, and a formula its last result."""
    grid: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        for row in grid[top : bottom + 1]:
            if left < len(row):
                row[left : right + 1] = [grid[top][left]] * len(row[left : right + 1])
    rows = ((number, list(map(_text, row))) for number, row in enumerate(grid, 1) if row.count("") < len(row))
    return [(number, cells) for number, cells in rows if any(cells)]


def _text(cell: object) -> str:
    if isinstance(cell, float):
        return StoredNumber(int(cell) if cell.is_integer() else cell)
    return cell.value if isinstance(cell, CellError) else _unescaped(str(cell))


def _unescaped(cell: str) -> str:
    """Our own tables put an apostrophe before a name that a spreadsheet would run as a formula."""
    return (cell.removeprefix("'") if FORMULA_START.match(cell) else cell).strip()
