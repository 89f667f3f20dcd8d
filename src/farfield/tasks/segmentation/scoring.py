"""A segmenter's answer for one sample, held against its labels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from farfield.core.settings import IGNORED
from farfield.data.cache import CachedSample
from farfield.formats.objects import Drawn, FoundObjects, LabelledObjects
from farfield.metrics import dice, wmh_scores
from farfield.metrics.objects import TOLD_APART, tally
from farfield.metrics.segmentation import blind_dices, class_scores, millilitres
from farfield.tasks.outcomes import Answer, Outcome

if TYPE_CHECKING:
    from farfield.tasks.segmentation.task import Segmentation


def findings(
    task: "Segmentation", entry: CachedSample, answer: Answer, reference: np.ndarray, thorough: bool
) -> dict[str, Any]:
    """Return the `result`, `reference` and `details` of an outcome.

    The first two have the columns of `metrics.objects`.
    """
    mask, labelled, names = answer.values, entry.objects(), task.classes
    details = _details(mask, reference, names, entry.info.spacing) if thorough else {}
    counts = np.zeros((3, len(names)))
    if labelled:
        values, places = np.unique(labelled.values, return_inverse=True)
        classes = task.coding.classes_of(values.tolist())[places]
        counts = tally(task.objects(answer), labelled, classes, max(len(names), classes.max(initial=0) + 1))
    elif task.preprocessing.objects:  # its regions stand in for a mask's objects, so that all samples have a score
        regions = FoundObjects.regions_of(reference[0])
        drawn = LabelledObjects.of([Drawn(0, patch) for patch in regions.patches()], reference.shape[2])
        counts = tally(task.objects(answer), drawn, regions.classes, max(len(names), reference.max() + 1))
    elif thorough:
        counts[1:] = [_regions_by_class(each, len(names)) for each in (mask, reference)]
    for name, (matched, found, true) in zip(names[1:] if thorough else (), counts.T[1:].tolist(), strict=False):
        details |= {f"objects/{name}": found, f"reference_objects/{name}": true}
        details |= {f"matched_objects/{name}": matched} if labelled else {}
    matched, found, true = counts.sum(1)
    return {
        "result": np.array([dice(mask, reference), matched, found, np.abs(counts[1] - counts[2]).sum()]),
        "reference": np.array([*blind_dices(reference), true, labelled is not None]),
        "details": details,
    }


def dice_of(outcome: Outcome) -> float:
    return float(np.ravel(outcome.result)[0])


def shows_nothing(outcome: Outcome) -> bool:
    """Whether its true mask is empty, so that an empty answer would be perfect."""
    return bool(np.ravel(outcome.reference)[0] == 1)


def have_objects(outcomes: Sequence[Outcome]) -> bool:
    """Say whether all were scored against labels that tell objects apart."""
    return all(any(each.reference[TOLD_APART:]) for each in outcomes)


def missed_classes(outcomes: Sequence[Outcome], names: Sequence[str]) -> list[str]:
    """Those of which most objects were not found, with their counts. A common class hides them in the one score."""
    counts = {
        name: [
            sum(each.details.get(f"{kind}_objects/{name}", 0) for each in outcomes) for kind in ("matched", "reference")
        ]
        for name in names
    }
    return [f"{name} ({found:,.0f} of {true:,.0f})" for name, (found, true) in counts.items() if 2 * found < true]


def _regions_by_class(mask: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(FoundObjects.regions_of(mask).classes, minlength=classes)[:classes]


def _details(
    mask: np.ndarray, reference: np.ndarray, names: Sequence[str], spacing: Sequence[float] | None
) -> dict[str, float]:
    """Return the WMH challenge's scores for a scan with one class, and each class's own as `<score>/<class>`."""
    scores = {}
    if spacing and len(names) == 2:
        scores = wmh_scores(mask.T, np.where(reference == IGNORED, np.uint8(2), reference > 0).T, spacing[::-1])
        del scores["dice"]
    for index, name in enumerate(names[1:], 1):
        found, true = mask == index, reference == index
        own = class_scores(found, true, spacing or (1, 1, 1))
        for prefix, region in (("", found), ("reference_", true)):
            own[prefix + ("ml" if spacing else "pixels")] = (
                millilitres(region, spacing) if spacing else int(np.count_nonzero(region))
            )
        scores |= {f"{metric}/{name}": float(value) for metric, value in own.items()}
    return scores
