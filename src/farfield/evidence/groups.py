"""Each group's score, and whether it differs from the other samples' by more than chance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from farfield.core.random import stream
from farfield.evidence.columns import Groups
from farfield.metrics.intervals import LEVEL
from farfield.metrics.metric import AT_ONCE, METRICS, Estimate, Metric
from farfield.tasks import Task
from farfield.tasks.outcomes import Outcome

MOST_AS_WIDE = 8  # of the shuffles; their number is set so that this many are just rare enough
Arrays = Sequence[np.ndarray]  # results, references and patients


@dataclass(frozen=True)
class GroupScore:
    by: str
    group: str
    score: Estimate
    gap: str = ""  # "better" or "worse" than the other samples, if that is shown


def group_scores(
    task: Task, outcomes: Sequence[Outcome], metrics: Sequence[str], columns: Mapping[str, Groups]
) -> list[GroupScore]:
    return compare_groups({name: task.scored(outcomes, name) for name in metrics}, columns) if columns else []


def compare_groups(scored: Mapping[str, Arrays], columns: Mapping[str, Groups]) -> list[GroupScore]:
    """Where all groups are alike, the chance that any gap is called real is under 5%, by Bonferroni's rule.

    `scored` has each metric's arrays.
    """
    level, scores = (1 - LEVEL) / max(1, len(scored) * comparisons(columns)), []
    for column, groups in columns.items():
        for group, inside in groups.items():
            for name, arrays in scored.items():
                metric = METRICS[name]
                score = _estimate(metric, arrays, inside)
                gap = 0 if inside.all() else _real_gap(metric, arrays, inside, score, level)
                scores.append(
                    GroupScore(column, group, score, "" if not gap else "better" if gap * metric.sign > 0 else "worse")
                )
    return scores


def comparisons(columns: Mapping[str, Groups]) -> int:
    """Each group is held against the rest of its column, which for two groups is the same comparison twice."""
    return sum(len(groups) - (len(groups) <= 2) for groups in columns.values())


def _estimate(metric: Metric, arrays: Arrays, rows: np.ndarray) -> Estimate:
    score = metric.estimate(*(each[rows] for each in arrays))
    return score if metric.is_defined(arrays[1][rows]) else score.model_copy(update={"value": math.nan})


def _real_gap(metric: Metric, arrays: Arrays, inside: np.ndarray, score: Estimate, level: float) -> float:
    """Return the gap to the rest, or 0 unless it passes two tests.

    The intervals allow for groups whose patients differ in their number of samples, but are too narrow for a few
    skewed scores. Shuffling the patients is the other way round.
    """
    rest = _estimate(metric, arrays, ~inside)
    lower, higher = sorted([score, rest], key=lambda each: each.value)
    margin = math.hypot(lower.high - lower.value, higher.value - higher.low)
    if not higher.value - lower.value > margin * special.ndtri(1 - level / 2) / special.ndtri((1 + LEVEL) / 2):
        return 0
    gap, rows = score.value - rest.value, metric.among(*arrays[:2])
    return gap if _survives_shuffling(metric, [each[rows] for each in arrays], inside[rows], gap, level) else 0


def _survives_shuffling(metric: Metric, arrays: Arrays, inside: np.ndarray, gap: float, level: float) -> bool:
    results, references, patients = arrays
    units, places = np.unique(2 * np.unique(patients, return_inverse=True)[1] + inside, return_inverse=True)
    random, as_wide = stream("shuffled groups"), 0
    for _ in range(math.ceil(2 * (MOST_AS_WIDE + 1) / level / AT_ONCE)):
        weights = random.permuted(np.tile(units % 2.0, (AT_ONCE, 1)), axis=1)[:, places]
        gaps = metric.weighted(results, references, weights) - metric.weighted(results, references, 1 - weights)
        as_wide += int(np.count_nonzero(~(gaps / gap < 1 - 1e-6)))
        if as_wide > MOST_AS_WIDE:
            return False
    return True
