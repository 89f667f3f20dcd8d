"""All that differs between classification and segmentation: examples, loss, scoring and outputs."""

from farfield.core.settings import TaskName
from farfield.tasks.base import Task
from farfield.tasks.classification import Classification
from farfield.tasks.segmentation import Segmentation

TASKS: dict[TaskName, type[Task]] = {"classification": Classification, "segmentation": Segmentation}
