"""Typical right and wrong answers, with their heat maps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from farfield.geometry.whole import WholePictures
from farfield.pipeline.model import Model
from farfield.tasks.outcomes import Outcome

SHOWN = 4  # right answers, and as many wrong ones


@dataclass(frozen=True)
class Explained:
    name: str
    is_right: bool
    answer: str
    reference: str
    caption: str
    jpeg: bytes


def explained_examples(model: Model, outcomes: Sequence[Outcome], most: int) -> list[Explained]:
    """Return at most `most` right and as many wrong answers. A segmenter has none."""
    task, examples = model.task, []
    if not (isinstance(task.geometry, WholePictures) and outcomes and most):
        return []
    are_right = task.are_right(outcomes).tolist()
    for side in (True, False):
        for outcome in _typical(
            [e for e, right in zip(outcomes, are_right, strict=True) if right == side], min(most, SHOWN)
        ):
            for answered in model.run([outcome.sample], lambda *_: None):
                caption, jpeg = next(iter(model.heat_map(*answered).pictures.items()))
                examples.append(
                    Explained(outcome.sample.name, side, *task.output.answer_and_reference(outcome), caption, jpeg)
                )
    return examples


def _typical(outcomes: Sequence[Outcome], most: int) -> list[Outcome]:
    """From the commonest true answers, evenly spaced from the best to the worst, which leaves out both extremes."""
    kinds = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda each: each.loss):
        kinds[outcome.sample.label_names].append(outcome)
    commonest = sorted(kinds.values(), key=len, reverse=True)[:most]
    counts = [min(len(kind), most // len(commonest)) for kind in commonest]
    return [
        kind[(2 * n + 1) * len(kind) // (2 * count)]
        for kind, count in zip(commonest, counts, strict=True)
        for n in range(count)
    ]
