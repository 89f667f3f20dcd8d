"""A number for each picture."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from farfield.display.tables import Table
from farfield.metrics.metric import Metric
from farfield.report.sections import task_sections
from farfield.tasks import Task
from farfield.tasks.output import Output


class Error(Metric):
    name, title, sign, perfect = "toy_error", "mean error", -1, 0

    def score(self, results, references):
        return float(np.abs(results - references).mean())

    def guessing(self, references):
        return self.score(np.median(references), references)


@dataclass
class Value:
    path: str
    value: float


class NumberOutput(Output):
    def prediction(self, sample, answer, unfamiliar, decoded=None):
        return Value(sample.name, answer.values.item())


class Number(Task):
    name, metrics, label_column = "toy_number", ("toy_error",), "value"
    output_kind = NumberOutput

    @staticmethod
    def activation(logits):
        return logits

    def target(self, entry, window):
        return np.array([entry.sample.value])

    def make_loss(self, entries, settings):
        return nn.L1Loss()


@task_sections.register(Number)
def largest_errors(task, outcomes, examples):
    rows = [[each.sample.name, f"{each.loss:.2f}"] for each in sorted(outcomes, key=lambda each: -each.loss)[:3]]
    return [Table("errors", "The largest errors", ["File", "Error"], rows)]
