"""A table's column of numbers to predict."""

import math
import re
from collections.abc import Callable, Sequence

from farfield.core.errors import InputError
from farfield.core.settings import DataSettings
from farfield.data.layouts.cells import StoredNumber, Table
from farfield.data.layouts.labels import NUMBER, is_missing

EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # in the thousands, or with three decimals
WITH_THOUSANDS = {  # by decimal mark
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([,'’\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([.'’\s]\d{3})+(,\d*)?"),
}
OUTLYING_GAP = 10  # times the range of the other values
LEAST_USUAL_VALUES = 5  # different ones; fewer show a range only if nearly all rows have them
MOST_OUTLIERS = 30  # different ones


def value_reader(table: Table, cells: Sequence[str], settings: DataSettings) -> Callable[[str], float | None]:
    """What reads one of these cells. It raises for one that is no number, or lies far from the others."""
    mark = {"point": ".", "comma": ","}[settings.decimal] if settings.decimal else _decimal_mark(table, cells)
    low, high = usual_range([number for cell in cells if (number := _number(cell, mark)) is not None])

    def read(cell: str) -> float | None:
        if is_missing(cell):
            return None
        if (number := _number(cell, mark)) is None:
            raise InputError(f"the value is '{cell}'; write a plain number, with no unit.")
        if not low <= number <= high and not settings.keep_outliers:
            raise InputError(
                f"the value {cell} is far from the others ({low:g} to {high:g}), like a slip or a code for a missing "
                "value; correct it or remove the row, or if it is true, --set data.keep_outliers=true."
            )
        return number

    return read


def usual_range(numbers: Sequence[float]) -> tuple[float, float]:
    """The range without the few values, at either end, that a very wide gap parts from all others."""
    values = sorted(set(numbers))
    few = min(max(2, len(values) // 10), MOST_OUTLIERS, len(values) - 3)
    for left_out in range(few, 0, -1):
        for below in range(left_out + 1):
            stop = len(values) - left_out + below
            low, high = values[below], values[stop - 1]
            gap_below = low - values[below - 1] if below else math.inf
            gap_above = values[stop] - high if stop < len(values) else math.inf
            if min(gap_below, gap_above) <= OUTLYING_GAP * (high - low):
                continue
            if stop - below >= LEAST_USUAL_VALUES or sum(low <= each <= high for each in numbers) >= 0.9 * len(numbers):
                return low, high
    return -math.inf, math.inf


def _number(cell: str, mark: str) -> float | None:
    text = cell.replace("−", "-")
    if WITH_THOUSANDS[mark].fullmatch(text) and not isinstance(cell, StoredNumber):
        text = re.sub(rf"[^\d+{mark}-]", "", text)
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else None


def _decimal_mark(table: Table, cells: Sequence[str]) -> str:
    """The mark that the numbers show. Where one such as 2.750 could be read in two ways, the user is asked."""
    written = {cell.replace("−", "-"): row for row, cell in enumerate(cells) if not isinstance(cell, StoredNumber)}
    either = [cell for cell in written if EITHER.fullmatch(cell)]
    plain = [cell for cell in written if not EITHER.fullmatch(cell)]
    for mark, other in (".,", ",."):
        if any(other in cell and WITH_THOUSANDS[mark].fullmatch(cell) for cell in plain):  # as in 1,234.5
            return mark
    shown = {mark for mark in ".," for cell in plain if mark in cell and NUMBER.fullmatch(cell)}
    larger_whole = any(re.fullmatch(r"[+-]?\d\d+", cell) for cell in cells)
    mark = "," if "," in shown else "."
    is_sure = bool(shown) or not (table.separator == ";" or larger_whole)
    if doubtful := next((cell for cell in either if mark not in cell or not is_sure), None):
        decimal, thousands = ("point", "comma") if "." in doubtful else ("comma", "point")
        raise InputError(
            f"{table.file}, {table.rows[written[doubtful]][0]}: the value "
            f"'{doubtful}' may be {re.sub('[.,]', '', doubtful)} or {float(doubtful.replace(',', '.')):g}. If the mark "
            f"parts thousands, --set data.decimal={thousands}; if it begins decimals, --set data.decimal={decimal}."
        )
    return mark
