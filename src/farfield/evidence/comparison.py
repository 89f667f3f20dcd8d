"""Two models' answers for the same samples: the paired difference of their scores, and where they disagree."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from farfield.core.names import fold
from farfield.metrics.intervals import LEVEL
from farfield.metrics.metric import METRICS
from farfield.storage.records import Figure, Stored
from farfield.tasks import Task
from farfield.tasks.outcomes import Outcome, have_probabilities

RESAMPLES = 2000
LEAST_PATIENTS = 6  # who must tell the two apart: five who all favour one do so by chance once in 16 times


class Difference(Stored):
    """Our score less theirs, with its 95% interval."""

    metric: str
    value: Figure
    low: Figure
    high: Figure
    ours: Figure
    theirs: Figure
    n: int
    patients: int
    shown: str  # "better" or "worse", or empty if the difference may be chance

    @property
    def rests_on_few(self) -> bool:
        """Whether the interval is clear of zero, but too few patients tell the two apart for that to count."""
        return not self.shown and (self.low > 0 or self.high < 0)


def paired(name: str, ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Difference:
    """Each has the results, references and patients of the same samples."""
    metric, rows = METRICS[name], METRICS[name].among(*ours[:2])
    first, second = metric.score(*ours[:2]), metric.score(*theirs[:2])
    if not metric.is_defined(ours[1]):
        first = second = math.nan
    patients, low, high, shown = len(set(ours[2][rows].tolist())), math.nan, math.nan, ""
    if patients > 1 and not math.isnan(first - second):
        drawn = [metric.resampled(each[0], each[1], each[2], RESAMPLES) for each in (ours, theirs)]
        # The bootstrap is too narrow for few patients, so its ends move out as Student's would (Hesterberg 2015).
        tail = special.ndtr(math.sqrt(patients / (patients - 1)) * special.stdtrit(patients - 1, (1 - LEVEL) / 2))
        low, high = np.nanquantile(drawn[0] - drawn[1], [tail, 1 - tail]).tolist()
        if (low > 0 or high < 0) and _telling_patients(ours, theirs, rows) >= LEAST_PATIENTS:
            shown = "better" if low * metric.sign > 0 else "worse"
    ends = {"low": low, "high": high, "ours": first, "theirs": second}
    return Difference(metric=name, value=first - second, **ends, n=int(rows.sum()), patients=patients, shown=shown)


def _telling_patients(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], rows: np.ndarray) -> int:
    if ours[0].shape == theirs[0].shape:
        rows = rows & (ours[0] != theirs[0]).reshape(len(rows), -1).any(1)
    return len(set(ours[2][rows].tolist()))


@dataclass(frozen=True)
class Disagreement:
    path: str
    domain: str
    reference: str
    answer: str
    other: str
    distance: float  # between the two answers' probabilities, numbers or scores


@dataclass(frozen=True)
class Comparison:
    """The outcomes are those of the same samples, in one order."""

    task: Task
    ours: list[Outcome]
    other_task: Task
    theirs: list[Outcome]

    @classmethod
    def on_shared(cls, task: Task, ours: Sequence[Outcome], other_task: Task, theirs: Sequence[Outcome]) -> Self:
        by_name = {(each.sample.domain, each.sample.name): each for each in theirs}
        shared = [each for each in ours if (each.sample.domain, each.sample.name) in by_name]
        return cls(task, shared, other_task, [by_name[each.sample.domain, each.sample.name] for each in shared])

    def metrics(self, main: str) -> list[str]:
        """Those that both allow, the `main` one first."""
        graded = have_probabilities(self.ours) and have_probabilities(self.theirs)
        leading = [name for name in self.task.leading_metrics(main) if name in self.other_task.leading_metrics(main)]
        return list(dict.fromkeys([*leading, *(name for name in self.task.metrics if METRICS[name].ranks and graded)]))

    def difference(self, metric: str) -> Difference:
        return paired(metric, self.task.scored(self.ours, metric), self.other_task.scored(self.theirs, metric))

    def disagreements(self) -> list[Disagreement]:
        """All samples: first those with different answers, and among them the farthest apart."""
        places = {fold(name): place for place, name in enumerate(self.other_task.classes)}
        shared = [(at, places[fold(name)]) for at, name in enumerate(self.task.classes) if fold(name) in places]
        first, second = map(list, zip(*([(0, 0)] if self.task.dense or not shared else shared), strict=True))
        rows = []
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            answer, reference = self.task.output.answer_and_reference(ours)
            other, _ = self.other_task.output.answer_and_reference(theirs)
            distance = np.abs(np.ravel(ours.result)[first] - np.ravel(theirs.result)[second]).max()
            rows.append(Disagreement(ours.sample.name, ours.sample.domain, reference, answer, other, float(distance)))
        return sorted(rows, key=lambda row: (fold(row.answer) == fold(row.other), -row.distance))
