"""The answers in another tool's table, for each task that gives one answer a sample."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import singledispatch
from pathlib import Path
from typing import Any

import numpy as np

from farfield.core.errors import InputError, abridge
from farfield.core.names import fold, natural_order, squeeze, usual_spellings
from farfield.core.settings import DataSettings
from farfield.data.layouts import labels
from farfield.data.layouts.asides import warn_of_asides, without_asides
from farfield.data.layouts.cells import Table, read_cells
from farfield.data.layouts.columns import image_columns
from farfield.data.layouts.values import value_reader
from farfield.tasks import Classification, MultiLabel, Regression, Task
from farfield.tasks.output import OWN_COLUMNS

PROBABILITY = "(p|prob|proba|probability|score)"
PREDICTED = "pred(icted|iction)?"  # it comes before `label`, which beside it is the truth


@dataclass(frozen=True)
class Answers:
    task: Task  # with any class that only the table has
    values: np.ndarray  # (N, outputs), as a network of that task would give them
    said: Sequence[Any] | None = None  # the tool's own decisions


class AnswerTable:
    def __init__(self, file: Path, settings: DataSettings) -> None:
        self.file, self.settings = file, DataSettings(decimal=settings.decimal, keep_outliers=True)
        self.table: Table = read_cells(file, self.settings)
        paths = image_columns(self.table.header, self.settings, "path") or image_columns(
            self.table.header, settings, "path"
        )
        if not paths:
            raise self.lacks("'path'", "name each sample's file in it")
        self.table = without_asides(self.table, paths)
        warn_of_asides(self.table.notices)
        self.names = self.cells(paths[0])

    def lacks(self, column: str, remedy: str) -> InputError:
        return InputError(
            f"{self.file} has no column {column} (its columns are {abridge(self.table.header, 12)}): {remedy}."
        )

    def column(self, *patterns: str) -> str | None:
        """The first pattern that a column's name fits wins."""
        return next(
            (name for each in patterns for name in self.table.header if re.fullmatch(each, squeeze(name))), None
        )

    def column_of(self, label: str) -> str | None:
        """That of a class's or label's probability."""
        name = re.escape(squeeze(label))
        return self.column(f"{PROBABILITY}+{name}", f"{name}{PROBABILITY}", *([] if label in OWN_COLUMNS else [name]))

    def cells(self, column: str) -> list[str]:
        place = self.table.header.index(column)
        return [row[place] if place < len(row) else "" for _, row in self.table.rows]

    def fault(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.file}, {self.table.rows[row][0]}: {cause}")

    def numbers(self, column: str) -> np.ndarray:
        cells, numbers = self.cells(column), list[float]()
        read = value_reader(self.table, cells, self.settings)
        for row, cell in enumerate(cells):
            try:
                number = read(cell)
            except InputError as error:
                raise self.fault(row, f"in '{column}', {error}") from error
            if number is None:
                raise self.fault(row, f"'{column}' holds no number; fill it in, or remove the row.")
            numbers.append(number)
        return np.array(numbers)

    def probabilities(self, column: str) -> np.ndarray:
        numbers = self.numbers(column)
        for row in np.flatnonzero((numbers < 0) | (numbers > 1)).tolist():
            raise self.fault(
                row, f"'{column}' is {numbers[row]:g}; give a probability from 0 to 1, such as 0.85 for 85%."
            )
        return numbers


@singledispatch
def answers_in(task: Task, table: AnswerTable) -> Answers:
    raise InputError(f"{table.file} is a table, and the data is for {task.name}: give a folder of masks or a model.")


@answers_in.register
def _numbers(task: Regression, table: AnswerTable) -> Answers:
    if not (column := table.column(f"{PREDICTED}(value)?", "value")):
        raise table.lacks("'value'", "give each sample's predicted number in it")
    return Answers(task, table.numbers(column)[:, None])


@answers_in.register
def _labels(task: MultiLabel, table: AnswerTable) -> Answers:
    columns, listed = (
        [table.column_of(name) for name in task.classes],
        table.column(f"{PREDICTED}(labels?)?", "labels?"),
    )
    if not listed:
        if not all(columns):
            raise table.lacks("'label'", f"give it, or a column of probabilities for each of {abridge(task.classes)}")
        return Answers(task, np.transpose([table.probabilities(each) for each in columns if each]))
    cells = (labels.listed(cell, task.classes) for cell in table.cells(listed))
    named, keys = [set(map(fold, each.present if each else ())) for each in cells], list(map(fold, task.classes))
    said = np.array([[key in names for key in keys] for names in named])
    if any(named) and not said.any():
        raise _other_names(table, sorted(set().union(*named)), task)
    values = [table.probabilities(each) if each else own for each, own in zip(columns, said.T, strict=True)]
    return Answers(task, np.transpose(values).astype(float), list(said))


@answers_in.register
def _classes(task: Classification, table: AnswerTable) -> Answers:
    said = None
    if column := table.column(f"{PREDICTED}(label|class)?", "label"):
        names = _class_names(task, table, column)
        if others := natural_order(usual_spellings(name for name in names if fold(name) not in task.indices).values()):
            task = Classification([*task.classes, *others], task.preprocessing)
        said = np.array([task.indices[fold(name)] for name in names])
    values = _class_probabilities(task, table, said)
    if said is not None:
        return Answers(task, np.eye(len(task.classes))[said] if values is None else values, said.tolist())
    if values is None:
        raise table.lacks("'label'", f"give it, or a column of probabilities for each of {abridge(task.classes)}")
    return Answers(task, values)


def _class_names(task: Classification, table: AnswerTable, column: str) -> list[str]:
    """Where the data has names, 1 and 0 stand for the class to find and the other."""
    names = [labels.whole(cell) for cell in table.cells(column)]
    if "" in names:
        raise table.fault(names.index(""), f"'{column}' is empty; fill it in, or remove the row.")
    if any(fold(name) in task.indices for name in names):
        return names
    flags = [labels.flag(name) for name in names]
    if None in flags or len(task.classes) > 2 or not task.named_positive:
        raise _other_names(table, natural_order(names), task)
    return [task.classes[task.positive if flag else 1 - task.positive] for flag in flags]


def _other_names(table: AnswerTable, names: Sequence[str], task: Task) -> InputError:
    return InputError(
        f"{table.file} answers {abridge(names)}, and the data has {abridge(task.classes)}: use the data's names."
    )


def _class_probabilities(task: Classification, table: AnswerTable, said: np.ndarray | None) -> np.ndarray | None:
    columns = [table.column_of(name) for name in task.classes]
    if all(columns):
        return np.transpose([table.probabilities(each) for each in columns if each])
    if len(task.classes) > 2:
        return None
    if column := columns[0] or columns[1]:
        chances, whose = table.probabilities(column), np.array(columns.index(column))
    elif column := table.column(PROBABILITY, *([] if said is None else ["confidence"])):
        chances = table.probabilities(column)
        whose = _whose(task, table, column, chances, said)
    else:
        return None
    return np.where(whose[..., None] == [0, 1], chances[:, None], 1 - chances[:, None])


def _whose(
    task: Classification, table: AnswerTable, column: str, chances: np.ndarray, said: np.ndarray | None
) -> np.ndarray:
    """Return the class of which a lone column gives the probability: always the same one, or each row's answer."""
    if said is not None and squeeze(column) == "confidence":
        return said
    if said is not None and said.min() < said.max():
        for place in (0, 1):
            if chances[said == place].min() >= chances[said != place].max() and chances.min() < chances.max():
                return np.array(place)
        if chances.min() >= 0.5:
            return said
    if not task.named_positive:
        raise InputError(
            f"'{column}' in {table.file} could be that of either of {abridge(task.classes)}: "
            "name the column after its class, or --set train.positive=CLASS."
        )
    return np.array(task.positive)
