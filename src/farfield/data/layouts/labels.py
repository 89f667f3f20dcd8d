"""A table's cells as classes or several labels, however a spreadsheet spelt them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.data.dataset import Labels

MISSING = re.compile(r"n/?a|n\.a\.|<na>|nan|null|-?inf(inity)?|\\n|\?|--?|\.|#n/?a|#[a-z/0]+[!?]")  # last: #DIV/0!
NUMBER = re.compile(r"[+-]?(\d{1,15}([.,]\d*)?|\.\d+)(e[+-]?\d{1,2})?", re.IGNORECASE)
TRUTHS = {"false": "0", "true": "1"}
FLAGS = dict.fromkeys(["1", "true", "yes", "y"], True) | dict.fromkeys(["0", "false", "no", "n"], False)
JOINED = re.compile(r"[;|]")
NOTHING = re.compile(r"none|no[ _-]?findings?|")
MANY_NUMBERS = 10
AS_CLASSES = "If they are classes, --set data.as_classes=true."


def is_missing(cell: str) -> bool:
    return not cell or bool(MISSING.fullmatch(fold(cell)))


def whole(cell: str) -> str:
    """A spreadsheet makes 1.0 of 1 in a column with a gap, and may write spaces that do not break."""
    return re.sub(r"^([+-]?\d+)([.,]0+|([.,]0+)?[eE]\+00)$", r"\1", cell.replace("\xa0", " "))


def classes(file: Path, cells: Sequence[str], *, as_classes: bool, known: Sequence[str] = ()) -> dict[str, str | None]:
    """The class of each spelling, or None for one that says that the label is missing, unless it is `known`."""
    if as_classes:
        return {cell: cell or None for cell in cells}
    own = {str(int(name)): name for name in known if name.isdecimal()}  # a spreadsheet makes 7 of 007
    own |= {fold(name): name for name in known}
    named = {cell: own[fold(whole(cell))] for cell in set(cells) if fold(whole(cell)) in own}
    signs = {"-"} if "+" in cells else set()  # as for a test's result
    given = [cell for cell in cells if cell in signs or not is_missing(cell)]
    numbers = {cell: float(cell.replace(",", ".")) for cell in given if NUMBER.fullmatch(cell)}
    words = {fold(cell) for cell in given if cell not in numbers}
    missing = {cell for cell in given if fold(cell) == "none" and numbers and words == {"none"}}
    if words - {"none"} or set(numbers.values()) != {-1, 1}:  # only beside 1 alone is -1 a class
        others = [value for value in numbers.values() if value != -1]
        missing |= {cell for cell, value in numbers.items() if value == -1 and min(others, default=0) >= 0}
    given = [cell for cell in given if cell not in missing]
    refuse_lists(file, [cell for cell in given if cell not in named])
    if words <= {"none"}:
        _refuse_measurements(file, [numbers[cell] for cell in given if cell in numbers and cell not in named])

    shortest = {numbers[cell]: whole(cell) for cell in sorted(numbers, key=lambda cell: (len(whole(cell)), cell))[::-1]}
    names: dict[str, str | None] = {cell: shortest[numbers[cell]] if cell in numbers else whole(cell) for cell in given}
    if (
        words
        and words <= TRUTHS.keys()
        and {names[cell] for cell in given if cell in numbers} in ({"0"}, {"1"}, {"0", "1"})
    ):
        names |= {cell: TRUTHS[fold(cell)] for cell in given if cell not in numbers}
    return dict.fromkeys(cells) | names | named


def listed(cell: str, known: Sequence[str] = ()) -> Labels | None:
    """The labels between semicolons or bars. One that is `known` is a label whatever else it looks like."""
    own = set(map(fold, known))
    if is_missing(cell) and fold(cell) not in own:
        return None
    parts = {fold(part): whole(part.strip()) for part in JOINED.split(cell)}
    return Labels(tuple(sorted(name for key, name in parts.items() if key in own or not NOTHING.fullmatch(key))))


def flag(cell: str) -> bool | None:
    return FLAGS.get(fold(whole(cell)))


def flagged(cells: Mapping[str, str]) -> Labels | None:
    """From each label's own cell, in which -1 is unknown too."""
    known = {name: flag(cell) for name, cell in cells.items() if not is_missing(cell)}
    for name in known:
        if known[name] is None and whole(cells[name]) != "-1":
            raise InputError(f"'{name}' is '{cells[name]}'; write 1 or 0, or -1 if it is unknown.")
    present, absent = (tuple(name for name in known if known[name] is state) for state in (True, False))
    return Labels(present, absent) if present or absent else None


def _refuse_measurements(file: Path, numbers: list[float]) -> None:
    values = sorted(set(numbers))
    many, hardly_repeated = len(values) > MANY_NUMBERS, len(values) > max(4, len(numbers) / 2)
    if all(value.is_integer() for value in values):
        measured = many and hardly_repeated and values[-1] >= len(values) + 1
    else:
        measured = many or hardly_repeated
    if measured:
        raise InputError(
            f"The labels of {file} look like measurements, from {values[0]:g} to {values[-1]:g}: to predict them as "
            f"numbers, call the manifest's column 'value', or --set data.value=COLUMN. {AS_CLASSES}"
        )


def refuse_lists(file: Path, cells: list[str]) -> None:
    """A separator may be part of a name, so the parts must also occur in other cells."""
    labels = {fold(whole(cell)).strip("[]()'\""): cell for cell in cells}
    for separator in "|;,+/& ":
        split = {label: [part.strip("'\" ") for part in label.split(separator)] for label in labels}
        uses = Counter(part for parts in split.values() for part in set(parts))
        for label, parts in split.items():
            if separator in "|;" or labels[label].startswith("["):
                is_list = any(uses[part] > 1 for part in parts)
            else:
                alone = sum(part in labels for part in parts)
                is_list = all(uses[part] > 1 for part in parts) and alone >= (1 if separator == "," else 2)
            if len(parts) > 1 and all(parts) and is_list:
                raise InputError(
                    f"{file} has several labels in one cell, as in '{labels[label]}': "
                    f"join them with ';' in a manifest. {AS_CLASSES}"
                )
