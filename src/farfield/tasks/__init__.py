"""What is predicted. Each task has a `Task`, a `Calibrator` for its thresholds and an `Output` for its files."""

from farfield.core.errors import unknown
from farfield.tasks.base import TASKS, Task
from farfield.tasks.classification.task import Classification
from farfield.tasks.multilabel import MultiLabel
from farfield.tasks.regression import Regression
from farfield.tasks.segmentation.task import Segmentation

__all__ = ["Classification", "MultiLabel", "Regression", "Segmentation", "Task", "task_named"]


def task_named(name: str) -> type[Task]:
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    return TASKS[name]
