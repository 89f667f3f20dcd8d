"""What a model finds at its threshold, and whether it kept its promise."""

import math
from collections.abc import Sequence
from typing import Any

from farfield.core.errors import abridge
from farfield.metrics.metric import Estimate
from farfield.tasks import Task
from farfield.tasks.outcomes import Outcome
from farfield.tasks.thresholds import Detection

PROMISES = {
    "held": "held",
    "reached": "was reached, but there are too few patients to prove it",
    "missed": "was missed, though by no more than chance could explain",
    "broken": "did not hold",
    "untested": "could not be tested, as no sample has it",
}


def promise(found: Estimate, aim: float) -> str:
    """Return a key of `PROMISES`. A promise holds or is broken only if the whole interval says so."""
    if math.isnan(found.value):
        return "untested"
    if found.value >= aim:
        return "held" if found.low >= aim else "reached"
    return "missed" if found.high >= aim else "broken"


def operating_point(task: Task, outcomes: Sequence[Outcome]) -> dict[str, dict[str, Any]]:
    """Return for each thing to find its threshold, its four shares, and what became of a promised sensitivity."""
    aim, point = task.thresholds and task.thresholds.sensitivity, {}
    for each in task.detections(outcomes):
        shares = each.shares()
        point[each.name] = {
            "threshold": each.threshold,
            "promised": aim or None,
            "promise": promise(shares["sensitivity"], aim) if aim else None,
            **{name: share.model_dump() for name, share in shares.items()},
        }
    return point


def _shares_in_words(only: Detection) -> str:
    found, spared = only.share("sensitivity").brief, only.share("specificity").brief
    return f"its sensitivity for {only.name} is {found}, and its specificity {spared}"


def threshold_in_words(task: Task, outcomes: Sequence[Outcome]) -> list[str]:
    """The sentences for the samples to which the threshold was fitted. They cannot test its promise."""
    aim = task.thresholds and task.thresholds.sensitivity
    detections = task.detections(outcomes) if aim and outcomes else []
    if not aim or len(detections) != 1 or not (only := detections[0]).is_defined:
        return []
    return [
        f"For a sensitivity of {100 * aim:g}%, the threshold was set to {only.threshold:.3g}, "
        f"with a margin for chance. On the samples that set it, {_shares_in_words(only)}."
    ]


def operating_point_in_words(task: Task, outcomes: Sequence[Outcome]) -> list[str]:
    """The sentences of a verdict. They are for samples to which the threshold was not fitted."""
    aim, detections, sentences = task.thresholds and task.thresholds.sensitivity, task.detections(outcomes), []
    if len(detections) == 1 and (only := detections[0]).is_defined:
        at = "By its own decisions" if only.threshold is None else f"At a threshold of {only.threshold:.3g}"
        sentences.append(f"{at}, {_shares_in_words(only)}.")
    if aim:
        states = {each.name: promise(each.share("sensitivity"), aim) for each in detections}
        for state, words in reversed(PROMISES.items()):
            if names := [name for name in states if states[name] == state]:
                sentences.append(f"Here, the wanted sensitivity of {100 * aim:g}% for {abridge(names)} {words}.")
    return sentences
