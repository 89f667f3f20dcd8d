"""A CSV or TSV table with one row a sample."""

import csv
import io
import re
from pathlib import Path

from farfield.core.errors import InputError
from farfield.core.settings import DataSettings
from farfield.data.dataset import ONLY_DOMAIN, Dataset, Sample, splits_named
from farfield.data.files import Locator, read_text
from farfield.data.layouts.columns import Columns, assign_columns, image_columns

SEPARATORS = ",;\t|"
HEADER_WITHIN = 30
Rows = list[tuple[int, list[str]]]


def recognises(file: Path, settings: DataSettings) -> bool:
    try:
        return bool(image_columns(_table(file, settings)[0][1], settings, "path"))
    except InputError:
        return False


def read(file: Path, settings: DataSettings, *, labelled: bool = True) -> Dataset:
    (_, header), *rows = _table(file, settings)
    columns = assign_columns(file, header, settings, "path")
    if labelled and not {"label", "mask"} & columns.roles.keys():
        raise InputError(
            f"{file} has no column 'label' or 'mask' (its columns are {', '.join(header)}): "
            "name it with --set data.label=COLUMN or --set data.mask=COLUMN."
        )
    if len(columns.images) > 1 and "label" in columns.roles:
        raise InputError(f"{file} has several image columns, which only segmentation takes: --set data.path=COLUMN.")
    if not labelled:
        columns = Columns(columns.images, {}, [])
    dataset = Dataset("manifest", [], notices=columns.notices)
    if len(columns.images) > 1:
        dataset.modalities = tuple(re.sub(r"(?i)^path[ _-]", "", name) for name in columns.images)
    locator = Locator(file.parent)
    for number, cells in rows:
        if cells == header:  # two tables pasted together
            continue
        try:
            if any(cells[len(header) :]):
                raise InputError("it has more cells than the header; put quotes around a cell that holds a separator.")
            dataset.samples.append(_sample(dict(zip(header, cells, strict=False)), columns, locator))
        except InputError as error:
            dataset.problems.append(f"{file}, row {number}: {error}")
    return dataset


def _table(file: Path, settings: DataSettings) -> Rows:
    """The rows from the header on, under the separator that gives the widest header with an image column."""
    text = read_text(file)
    tables = [_rows(file, text, separator) for separator in SEPARATORS]
    if not any(tables):
        raise InputError(f"{file} is empty: write a header such as path,label,domain and one row a picture.")

    def merit(start: tuple[Rows, int]) -> tuple[bool, int]:
        cells = start[0][start[1]][1]
        return bool(image_columns(cells, settings, "path")), sum(map(bool, cells))

    rows, start = max(((rows, start) for rows in tables for start in range(len(rows[:HEADER_WITHIN]))), key=merit)
    return rows[start:]


def _rows(file: Path, text: str, separator: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(number, [cell.strip() for cell in cells]) for number, cells in enumerate(reader, 1)]
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num} is not CSV ({error}): look for an unclosed quote.") from error
    return [(number, cells) for number, cells in rows if any(cells)]


def _sample(row: dict[str, str], columns: Columns, locator: Locator) -> Sample:
    def required(column: str) -> str:
        if not row.get(column):
            raise InputError(f"'{column}' is empty; fill it in or remove the row.")
        if re.search(r"[\x00-\x1f]", row[column]):
            raise InputError(f"'{column}' holds a line break or control character; remove it, or close the quote.")
        return row[column]

    def existing(column: str) -> Path:
        path = locator.find(required(column))
        if path is None:
            raise InputError(f"{row[column]} does not exist; write its path from the manifest's folder.")
        return path

    roles = columns.roles
    group, split = (row.get(roles[role], "") if role in roles else "" for role in ("group", "split"))
    if split and not splits_named(split):
        raise InputError(f"the split is '{split}'; write train, val or test, or leave it empty.")
    return Sample(
        name=required(columns.images[0]).replace("\\", "/"),
        images=tuple(map(existing, columns.images)),
        domain=required(roles["domain"]) if "domain" in roles else ONLY_DOMAIN,
        label=required(roles["label"]) if "label" in roles else None,
        mask=existing(roles["mask"]) if "mask" in roles else None,
        group=group or None,
        splits=splits_named(split),
    )
