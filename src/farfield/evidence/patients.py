"""Scores in which a patient counts once, however many samples they gave."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from farfield.metrics.intervals import LEVEL, few_patients, wilson_interval
from farfield.metrics.metric import METRICS, Estimate, bootstrap
from farfield.tasks import Task
from farfield.tasks.outcomes import Outcome


def patient_names(outcomes: Sequence[Outcome]) -> list[str]:
    """Return the data's name for each sample's patient. One whom only a DICOM header names gets a number."""
    numbers: dict[str, int] = {}
    return [
        each.sample.group
        or (f"patient {numbers.setdefault(each.patient, len(numbers) + 1)}" if each.sample.patient else "")
        for each in outcomes
    ]


def by_patient(task: Task, outcomes: Sequence[Outcome], metrics: Sequence[str]) -> tuple[list[Estimate], bool]:
    """Return the scores, none if no patient has several samples, and whether each patient's answers were averaged.

    They are averaged where every patient has one true answer. Otherwise a patient's samples share one vote.
    """
    patients = defaultdict(list)
    for outcome in outcomes:
        patients[outcome.patient].append(outcome)
    if len(patients) == len(outcomes) or not any(patient_names(outcomes)):
        return [], False
    truths = (task.references(own) for own in patients.values())
    if outcomes[0].said is None and all(np.allclose(each, each[0], rtol=0, equal_nan=True) for each in truths):
        whole = [replace(own[0], result=np.mean([each.result for each in own], 0)) for own in patients.values()]
        return [task.estimate(whole, metric) for metric in metrics], True
    return [_with_equal_votes(task, outcomes, metric) for metric in metrics], False


def _with_equal_votes(task: Task, outcomes: Sequence[Outcome], name: str) -> Estimate:
    metric, arrays, pooled = METRICS[name], task.scored(outcomes, name), task.estimate(outcomes, name)
    if not pooled.n or np.isnan(pooled.value):
        return pooled
    results, references, patients = (each[metric.among(*arrays[:2])] for each in arrays)
    _, places, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    votes = sizes.max() / sizes[places]
    value = metric.weighted(results, references, votes[None])[0]
    scores = np.concatenate([metric.weighted(results, references, votes * each) for each in bootstrap(patients)])
    low, high = np.nanquantile(scores, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    if metric.perfect == 1 and 0 <= value <= 1:  # those ends are too near for few patients, and meet for flawless ones
        count = len(sizes)
        if low < high:  # as many independent samples as would vary this much
            alike = value * (1 - value) / np.nanvar(scores) * few_patients(len(sizes))
            # A patient whose samples all get the wrong answer may be too rare to have been seen.
            count = np.clip(alike, 1, len(sizes) if metric.in_percent else len(results))
        low, high = wilson_interval(value, count)
    return pooled.model_copy(update={"value": float(value), "low": float(low), "high": float(high), "n": len(sizes)})
