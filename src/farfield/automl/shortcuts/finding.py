"""A shortcut as `summary.json` holds it, in words, and with the pictures that show it."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from farfield.automl.shortcuts.comparison import Clue
from farfield.data.cleaning import Box
from farfield.metrics.metric import percent
from farfield.storage.records import Stored

Kind = Literal["mark", "frame", "background", "size", "format", "column", "site"]
EXAMPLES = 3


class Shortcut(Stored):
    kind: Kind
    label: str
    site: str | None  # where it was found at one site alone
    description: str
    with_label: float  # the share of the label's samples that have it
    without_label: float
    balanced_accuracy: float  # of telling the label from it alone; guessing gets a half
    p_value: float  # multiplied by the number of things that were tried
    box: Box | None = None  # of a mark; for a frame, what lies within it
    remedy: dict[str, str]  # settings; empty where only other data helps
    advice: str

    def __str__(self) -> str:
        return f"{self.description} {self.advice}"


@dataclass(frozen=True, eq=False)
class Finding:
    shortcut: Shortcut
    others: str  # the samples without the label, in words
    # For the samples with the label and for the others: their mean picture, and then some examples.
    pictures: tuple[np.ndarray, ...] = ()


def as_flags(settings: Mapping[str, str]) -> str:
    return " ".join(f"--set {shlex.quote(f'{name}={value}')}" for name, value in settings.items())


def finding(
    kind: Kind,
    clue: Clue,
    what: str,
    advice: str,
    remedy: Mapping[str, str],
    box: Box | None = None,
    thumbnails: np.ndarray | None = None,
) -> Finding:
    """Put a clue into words and pictures.

    `what` ends the sentence, as "have a frame" does in "90% of the samples have a frame".
    """
    comparison = clue.comparison
    if comparison.rest and comparison.gap(clue.cue) < 0:
        comparison = comparison.mirrored()
    ours, theirs = comparison.shares(clue.cue).astype(float).round(4).tolist()
    others = f"those labelled {comparison.rest}" if comparison.rest else "the others"
    where, accuracy = f"At {comparison.site}, " if comparison.site else "", (1 + abs(ours - theirs)) / 2
    shortcut = Shortcut(
        kind=kind,
        label=comparison.label,
        site=comparison.site,
        description=f"{where}{percent(ours)} of the samples labelled {comparison.label} {what}, against "
        f"{percent(theirs)} of {others}. That alone tells them apart with a balanced accuracy of {percent(accuracy)}.",
        with_label=ours,
        without_label=theirs,
        balanced_accuracy=round(accuracy, 4),
        p_value=clue.p_value,
        box=box,
        remedy=dict(remedy),
        advice=f"{advice}, run again with {as_flags(remedy)} and a new --out." if remedy else advice,
    )
    if thumbnails is None:
        return Finding(shortcut, others)
    pictures = []
    for weights, has in zip(comparison.weights, (ours > theirs, ours < theirs), strict=True):
        typical = thumbnails[np.flatnonzero((weights > 0) & (clue.cue == has))[:EXAMPLES]]
        mean = np.tensordot(weights[weights > 0], thumbnails[weights > 0], 1).round().astype(np.uint8)
        pictures.append(np.concatenate([mean[None], typical]))
    return Finding(shortcut, others, tuple(pictures))


def place_in_words(box: Box) -> str:
    column, row = (min(2, int(1.5 * (box[at] + box[at + 2]))) for at in (0, 1))
    places = ["upper left", "top", "upper right", "left", "middle", "right", "lower left", "bottom", "lower right"]
    return f"{'in' if row == column == 1 else 'at'} the {places[3 * row + column]}"
