"""Labels that look wrong, from the answers of models that had not learned from them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from farfield.storage.files import write_csv
from farfield.tasks import Task
from farfield.tasks.outcomes import Doubt, Outcome

SUSPECTS_FILE = "suspect-labels.csv"
LISTED, LIKELY = 0.25, 0.75  # scores
LEFT_OUT_SHARE = 0.25


def suspect_labels(task: Task, within: Sequence[Outcome], left_out: Sequence[Outcome]) -> list[Doubt]:
    """Return the doubtful labels, the likeliest mistake first.

    Models that knew a sample's site judge it best. Those that did not are a second opinion, where both exist.
    """
    outcomes = {each.sample.name: each for each in left_out}
    for each in within:
        other = outcomes.get(each.sample.name, each)
        outcomes[each.sample.name] = replace(each, result=each.result + LEFT_OUT_SHARE * (other.result - each.result))
    doubts = task.doubts(list(outcomes.values())) if outcomes else []
    return sorted((each for each in doubts if each.score >= LISTED), key=lambda each: (-each.score, each.sample.name))


def write_suspects(path: Path, doubts: Sequence[Doubt]) -> None:
    rows = ([each.sample.name, each.label, each.suggested, round(each.score, 4)] for each in doubts)
    write_csv(path, ["path", "label", "suggested", "score"], rows)
