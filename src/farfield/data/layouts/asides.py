"""The rows of a table that are no samples: totals, units and footnotes."""

import os
import re
from dataclasses import replace
from pathlib import Path

from farfield.core.console import warn
from farfield.core.errors import abridge
from farfield.data.layouts.cells import Row, Table

TOTAL_WORDS = "totals?|totale|sum|summe|suma|somme|gesamt|mean|average|median|count"
TOTAL = re.compile(rf"(?i)([^/\\]* )?(sub)?({TOTAL_WORDS})(:[^/\\]*| \(n ?=[^/\\]*\))?")
BRACKETED = re.compile(r"\([^()]*\)|\[[^][]*\]")
FILE = re.compile(r".+\.[a-z][a-z\d]{1,4}", re.I)
LEFT_OUT = "as totals, units or notes that name no picture."


def without_asides(table: Table, images: list[str]) -> Table:
    """Leave out, with a notice, the rows that name no file and are plainly not samples that lost their path.

    Such a row calls itself a total. Or it stands above or below all samples, and has no value in common with them.
    """
    records = table.records
    has_suffixes = any(FILE.fullmatch(row[images[0]]) for row in records)  # or else `mean` may be a file's id
    pathless = {
        at: row
        for at, row in enumerate(records)
        if not any(_may_name_a_file(row[each]) for each in images) or (has_suffixes and _is_note(row, table.folder))
    }
    samples = [at for at in range(len(records)) if at not in pathless]
    if not pathless or not samples:
        return table
    known = {cell for at in samples for cell in records[at].items() if cell[1]}

    def is_aside(at: int, row: Row) -> bool:
        if any(map(FILE.fullmatch, row.values())):
            return False
        if any(TOTAL.fullmatch(cell) for _, cell in row.items() - known) and (has_suffixes or not row[images[0]]):
            return True
        return not samples[0] < at < samples[-1] and known.isdisjoint(row.items())

    asides = {at: table.rows[at][0] for at, row in pathless.items() if is_aside(at, row)}
    if not asides:
        return table
    notice = f"{table.file}: left out {abridge(list(asides.values()))}, {LEFT_OUT}"
    rows = [row for at, row in enumerate(table.rows) if at not in asides]
    return replace(table, rows=rows, notices=[*table.notices, notice])


def warn_of_asides(notices: list[str]) -> None:
    """For a command that prints none of a table's other notices."""
    for notice in notices:
        if notice.endswith(LEFT_OUT):
            warn(notice)


def _may_name_a_file(cell: str) -> bool:
    return bool(cell) and not TOTAL.fullmatch(cell) and not BRACKETED.fullmatch(cell)


def _is_note(row: Row, folder: Path) -> bool:
    """Some words alone in their row, or merged across it, that name no file or folder."""
    text, *others = set(filter(None, row.values())) or {""}
    if others or " " not in text or FILE.fullmatch(text):
        return False
    return not os.path.isdir(folder / text.replace("\\", "/"))  # noqa: PTH112 (no error for a name that is too long)
