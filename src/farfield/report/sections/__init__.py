"""Each task's part of a model's page. A new task registers a function with `task_sections`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import singledispatch
from typing import Any

from farfield.display.html import render
from farfield.report.sections import classes, curves, masks, numbers
from farfield.tasks import Classification, MultiLabel, Regression, Segmentation, Task
from farfield.tasks.outcomes import Outcome, have_probabilities

Examples = Mapping[str, bytes]  # from `task.output.examples`


@singledispatch
def task_sections(task: Task, outcomes: Sequence[Outcome], examples: Examples) -> list[Any]:
    """Return the tables, figures or rendered HTML that show how this task's model did."""
    return _slices(task, outcomes, examples)


@task_sections.register
def _of_classes(task: Classification, outcomes: Sequence[Outcome], examples: Examples) -> list[Any]:
    detections, graded = task.detections(outcomes), have_probabilities(outcomes)
    found = curves.sections(detections, graded=graded) if detections else []
    counted = classes.sections(task.counts(outcomes), task.review, task.thresholds, examples, graded=graded)
    return [*found, *counted, *_slices(task, outcomes, examples)]


@task_sections.register
def _of_labels(task: MultiLabel, outcomes: Sequence[Outcome], examples: Examples) -> list[Any]:
    found = curves.sections(task.detections(outcomes), graded=have_probabilities(outcomes))
    return [*found, *_slices(task, outcomes, examples)]


@task_sections.register
def _of_numbers(task: Regression, outcomes: Sequence[Outcome], examples: Examples) -> list[Any]:
    return [*numbers.sections(outcomes, task.margin), *_slices(task, outcomes, examples)]


@task_sections.register
def _of_masks(task: Segmentation, outcomes: Sequence[Outcome], examples: Examples) -> list[Any]:
    return masks.sections(task.classes[1:], outcomes, list(examples.values()), task.preprocessing.objects)


def _slices(task: Task, outcomes: Sequence[Outcome], examples: Examples) -> list[str]:
    """Show the slices that mattered, where a model gives one answer for a scan."""
    slices = defaultdict(list)
    for key in (key for key in examples if "\n" in key):
        name, _, title = key.rpartition("\n")
        slices[name].append((title, examples[key]))
    scans = [(task.output.outcome_row(e), slices[e.sample.name]) for e in outcomes if e.sample.name in slices]
    return [render("report/sections/slices.html", scans=scans, column=task.label_column)] if scans else []
