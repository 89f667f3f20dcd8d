"""Which task a manifest's cells call for, and what each row's answer is."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.core.settings import DataSettings, TaskName
from farfield.data.dataset import Labels
from farfield.data.layouts import labels
from farfield.data.layouts.cells import Row, Table
from farfield.data.layouts.columns import ASKED, DIGEST, Columns
from farfield.data.layouts.values import value_reader

CHOOSE_BLANKS = (
    "If a blank means that the label does not apply, --set data.blanks=negative; "
    "if nobody has looked, --set data.blanks=unknown."
)


@dataclass
class Answers:
    task: TaskName | None
    of_row: Callable[[Row], dict[str, Any]]  # the fields of a sample
    notices: list[str] = field(default_factory=list)
    blanks_are_meant: bool = False  # so a row without an answer is left out, and is no problem


def read_answers(table: Table, columns: Columns, settings: DataSettings, labelled: bool) -> Answers:
    records = table.records
    if columns.flags:
        return _from_flags(table, records, columns, settings)
    if not (column := columns.roles.get("value") or columns.roles.get("label")):
        return Answers(None, lambda row: {})
    cells = [row[column] for row in records]
    if "value" in columns.roles:
        value_of = value_reader(table, cells, settings)
        answers = Answers("regression", lambda row: {"value": value_of(row[column])})
    elif _has_several_labels(records, column, columns, settings):
        answers = _from_lists(table, records, column, columns, settings, labelled)
    else:
        answers = _from_classes(table, cells, column, settings)
    answers.blanks_are_meant |= settings.blanks == "unknown" or _is_for_labelling(table)
    return answers


def one_hot_columns(records: Sequence[Row], names: Sequence[str]) -> list[str]:
    """Those of the columns that hold only 0 and 1, if each row has exactly one 1 among them."""
    flags = [name for name in names if all(labels.flag(row[name]) is not None for row in records)]
    is_one_hot = len(flags) > 1 and all(sum(bool(labels.flag(row[name])) for name in flags) == 1 for row in records)
    return flags if records and is_one_hot else []


def _is_for_labelling(table: Table) -> bool:
    """Whether `check` or `serve` wrote it, for a person to fill in some of its rows."""
    return fold(table.file.name).startswith("to-label") or not {DIGEST, ASKED}.isdisjoint(table.header)


def _are_slips(count: int, among: int) -> bool:
    return count <= among / 50 or (count == 1 and among >= 5)


def _has_several_labels(records: Sequence[Row], column: str, columns: Columns, settings: DataSettings) -> bool:
    """Whether more than a stray sample has several, in one cell or in one reader's rows."""
    if settings.multilabel is not None:
        return settings.multilabel
    if settings.labels or settings.as_classes:
        return bool(settings.labels)
    given = defaultdict(list)
    for row in records:
        if not labels.is_missing(row[column]):
            given[row[columns.images[0]], row.get(columns.reader, "")].append(fold(labels.whole(row[column])))
    # Unnamed readers leave as many rows for each picture, and often agree.
    by_readers = len(set(map(len, given.values()))) == 1 and any(len(set(own)) < len(own) for own in given.values())
    several = sum(
        any(map(labels.JOINED.search, own)) or (len(set(own)) > 1 and not by_readers) for own in given.values()
    )
    return not _are_slips(several, len(given))


def _from_classes(table: Table, cells: Sequence[str], column: str, settings: DataSettings) -> Answers:
    known = {fold(name): name for name in settings.classes or ()}
    others = [cell for cell in cells if fold(cell) not in known]
    joined = set() if settings.as_classes else set(filter(labels.JOINED.search, others))
    plain = [cell for cell in cells if cell not in joined]
    classes = labels.classes(table.file, plain, as_classes=settings.as_classes, known=settings.classes or ())

    def of_row(row: Row) -> dict[str, Any]:
        if row[column] in joined:
            raise InputError(
                f"'{row[column]}' is a likely slip, as each sample is to have one class; keep one, "
                "or to learn several labels a sample, --set data.multilabel=true."
            )
        return {"label": classes[row[column]]}

    return Answers(None, of_row)


def _from_lists(
    table: Table, records: Sequence[Row], column: str, columns: Columns, settings: DataSettings, labelled: bool
) -> Answers:
    cells, known = [row[column] for row in records], settings.classes or ()
    if not (known or settings.as_classes):  # some cells may join their labels in another way
        labels.refuse_lists(table.file, [part for cell in cells for part in labels.JOINED.split(cell) if part])
    blanks, notices = settings.blanks, []
    if _is_for_labelling(table) or (settings.classes and not labelled):  # a model is to be adapted
        blanks = blanks or "unknown"
    if blanks is None and (count := cells.count("")):
        empty = f"{table.file}: '{column}' is empty in {count} of {len(cells)} rows"
        if any(cell and labels.listed(cell, known) == Labels(()) for cell in cells):
            blanks = "unknown"
            notices.append(f"{empty}. Others say that no label applies, so these are unlabelled. {CHOOSE_BLANKS}")
        elif _looks_unfinished(cells) or _blank_sites(records, column, columns):
            raise InputError(f"{empty}, among them the last rows or a whole site. {CHOOSE_BLANKS}")
        else:
            blanks = "negative"
            notices.append(f"{empty}, so no label applies there. If they are unlabelled, --set data.blanks=unknown.")

    def of_row(row: Row) -> dict[str, Any]:
        is_negative = not row[column] and blanks == "negative"
        return {"label": None, "labels": Labels(()) if is_negative else labels.listed(row[column], known)}

    return Answers("multilabel", of_row, notices, blanks == "unknown")


def _looks_unfinished(cells: Sequence[str]) -> bool:
    """Whether it ends in far more blanks than follow each other anywhere else."""
    *earlier, last = [0 if filled else len(list(run)) for filled, run in groupby(cells, bool)]
    return last > 2 * max([1, *earlier])


def _blank_sites(records: Sequence[Row], column: str, columns: Columns) -> set[str]:
    site = columns.roles.get("domain", "")
    return {row.get(site, "") for row in records} - {row.get(site, "") for row in records if row[column]}


def _from_flags(table: Table, records: Sequence[Row], columns: Columns, settings: DataSettings) -> Answers:
    flags, site = columns.flags, columns.roles.get("domain", "")
    filled = [row for row in records if any(row[column] for column in flags.values())]
    blanks, notices = settings.blanks, []
    if blanks is None:
        # A row or a site's column with nothing in it was not labelled, where the other cells are all filled in.
        unasked = {column: _blank_sites(records, column, columns) for column in flags.values()}
        gaps = sum(not row[at] and row.get(site, "") not in unasked[at] for row in filled for at in flags.values())
        has_zeros = any(labels.flag(row[column]) is False for row in filled for column in flags.values())
        if gaps and (has_zeros or any(unasked.values())):
            raise InputError(f"{table.file} has {gaps} blank cells in its columns of 0 and 1. {CHOOSE_BLANKS}")
        if gaps:
            blanks = "negative"
            notices.append(f"{table.file} has no 0 in its labels' columns, so a blank there is read as 0.")

    def of_row(row: Row) -> dict[str, Any]:
        blank = "0" if blanks == "negative" else ""
        return {"labels": labels.flagged({name: row[column] or blank for name, column in flags.items()})}

    def class_of(row: Row) -> dict[str, Any]:
        found = of_row(row)["labels"]
        if found and len(found.present) != 1:
            raise InputError("a sample has one class, so write 1 in exactly one of the classes' columns.")
        return {"label": found and found.present[0]}

    is_one_hot = len(flags) > 1 and one_hot_columns(filled, list(flags.values())) == list(flags.values())
    if settings.multilabel or (settings.multilabel is None and not is_one_hot):
        return Answers("multilabel", of_row, notices, blanks_are_meant=True)
    if settings.multilabel is None:
        notices.append(
            f"{table.file}: each row has one 1 among {', '.join(flags)}, so these are classes. "
            "For several labels a sample, --set data.multilabel=true."
        )
    return Answers(None, class_of, notices, blanks_are_meant=True)
