"""A manifest that a program holds in memory: a pandas table, or a dictionary for each row."""

import math
import os
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any, Protocol

from farfield.core.errors import InputError
from farfield.storage.files import PathLike


class DataFrame(Protocol):
    """Stands for pandas' class, as pandas is no dependency."""

    def itertuples(self) -> Any: ...


Rows = DataFrame | Iterable[Mapping[str, Any]]
Source = PathLike | Rows
IN_MEMORY = Path("the table")  # what messages call it, where they would name a manifest's file
PANDAS_BLANKS = ("NAType", "NaTType")
GIVE_ROWS = (
    'give a folder, a manifest, a pandas table, or a list of rows such as {"path": "a.png", "label": "cat"}. '
    "Save arrays as picture files first."
)


def path_of(data: Source) -> Path:
    return Path(data) if isinstance(data, str | os.PathLike) else IN_MEMORY


def is_table(given: object) -> bool:
    return hasattr(given, "itertuples") or (
        isinstance(given, list | tuple) and bool(given) and all(isinstance(row, Mapping) for row in given)
    )


def header_and_cells(rows: Any) -> tuple[list[str], list[tuple[str, list[Any]]]]:
    """The names of the columns, and each row's place and cells."""
    if hasattr(rows, "itertuples"):
        if named := [name for name in rows.index.names if name is not None and name not in rows.columns]:
            rows = rows.reset_index(named)
        names, body = list(rows.columns), list(map(list, rows.itertuples(index=False, name=None)))
    else:
        records = _dictionaries(rows)
        names = list(dict.fromkeys(name for record in records for name in record))
        body = [[record.get(name) for name in names] for record in records]
    if not body:
        raise InputError("The table has no rows: give one row for each picture.")
    return [str(name).strip() for name in names], [(_place(number), cells) for number, cells in enumerate(body)]


def _dictionaries(rows: Any) -> list[Mapping[Any, Any]]:
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise InputError(f"The data is an object of type {type(rows).__name__}: {GIVE_ROWS}")
    records = []
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"The data's {_place(number)} is an object of type {type(row).__name__}: {GIVE_ROWS}")
        records.append(row)
    return records


def _place(number: int) -> str:
    return f"row {number} (counted from 0)"


def plain_cell(cell: Any) -> str | float | None:
    """What a spreadsheet would hold for this value, or None for one that no cell could hold, such as a picture."""
    if getattr(cell, "ndim", None) in (0, 1):  # a number or a list, of NumPy or PyTorch
        cell = cell.tolist()
    if cell is None or type(cell).__name__ in PANDAS_BLANKS or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, str | float):
        return cell
    if isinstance(cell, list | tuple | set | frozenset) and all(isinstance(name, str) for name in cell):
        return ";".join(sorted(cell)) or "none"
    if isinstance(cell, Sized) or hasattr(cell, "getpixel"):
        return None
    return os.fspath(cell) if isinstance(cell, os.PathLike) else str(cell)
