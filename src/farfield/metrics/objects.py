"""Scores of single objects: how many were found, and how well they were counted."""

import numpy as np
import shapely
from scipy import sparse

from farfield.formats.objects import FoundObjects, LabelledObjects
from farfield.metrics.intervals import wilson_interval
from farfield.metrics.metric import Metric

LEAST_OVERLAP = 0.5
# The columns of a segmenter's results and references that follow those for Dice.
MATCHED, FOUND, MISCOUNTED = 1, 2, 3
TRUE, TOLD_APART = 2, 3
OBJECT_METRICS = ("object_f1", "count_error")


def as_columns(
    matched: np.ndarray, found: np.ndarray, miscounted: np.ndarray, true: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The results and references that these metrics take, from counts for each sample."""
    return np.c_[0 * true, matched, found, miscounted], np.c_[0 * true, 0 * true, true]


def tally(found: FoundObjects, true: LabelledObjects, true_classes: np.ndarray, classes: int) -> np.ndarray:
    """(3, classes): how many objects of each class were matched, found, and labelled.

    As in COCO, the most confident object takes the free one of its class that it overlaps most. One that finds none
    and lies mostly in a crowd does not count. Overlaps are of boxes where the label is a box.
    """
    ours, theirs, overlaps = _overlaps(found, true)
    near = (overlaps > LEAST_OVERLAP) & (found.classes[ours] == true_classes[theirs])
    ours, theirs, overlaps = ours[near], theirs[near], overlaps[near]
    matched, taken, excused = np.zeros(len(found.classes), bool), set(), np.zeros(len(found.classes), bool)
    for pair in np.lexsort((-overlaps, -found.confidences[ours])):
        if true.crowds[theirs[pair]]:
            excused[ours[pair]] = True
        elif not matched[ours[pair]] and theirs[pair] not in taken:
            matched[ours[pair]] = True
            taken.add(theirs[pair])
    groups = found.classes[matched], found.classes[matched | ~excused], true_classes[~true.crowds & (true_classes > 0)]
    return np.array([np.bincount(each, minlength=classes)[:classes] for each in groups])


def _overlaps(found: FoundObjects, true: LabelledObjects) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both rows of each pair that meets, and their intersection over their union, or in a crowd over our object."""
    boxed, numbers = ~np.isnan(true.boxes[:, 0]), found.numbered.ravel()[true.pixels]
    meet = (numbers > 0) & np.repeat(~boxed, true.sizes)
    shape = len(found.classes), len(true.sizes)
    pairs = sparse.coo_array((np.ones(meet.sum()), (numbers[meet] - 1, true.owners[meet])), shape).tocsr().tocoo()
    sizes = np.array([np.count_nonzero(pixels) for _, pixels in found.patches()], int)
    by_pixels = pairs.row, pairs.col, pairs.data, sizes[pairs.row], true.sizes[pairs.col]

    our_boxes, their_boxes = shapely.box(*found.boxes.T), shapely.box(*true.boxes[boxed].T)
    rows, columns = shapely.STRtree(their_boxes).query(our_boxes)
    first, second = our_boxes[rows], their_boxes[columns]
    by_boxes = rows, np.flatnonzero(boxed)[columns], *shapely.area([shapely.intersection(first, second), first, second])

    ours, theirs, shared, our_size, their_size = map(np.concatenate, zip(by_pixels, by_boxes, strict=True))
    return ours, theirs, shared / np.where(true.crowds[theirs], our_size, our_size + their_size - shared)


class ObjectF1(Metric):
    """Over the objects of all samples together."""

    name, title = "object_f1", "object F1"
    meaning = "Object F1 is 1 where every object is found once, with over half of overlap, and nothing else is."

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        both = results[:, FOUND].sum() + references[:, TRUE].sum()
        return float(2 * results[:, MATCHED].sum() / both) if both else 1.0

    def guessing(self, references: np.ndarray) -> float:
        return float(not references[:, TRUE].any())

    def interval(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
        """The bootstrap sees no doubt where all patients agree, so it is widened to that of independent objects."""
        if len(set(patients.tolist())) < 2:
            return 0, 1
        low, high = super().interval(results, references, patients)
        least, most = wilson_interval(self.score(results, references), max(1, references[:, TRUE].sum()))
        return min(low, float(least)), max(high, float(most))


class CountError(Metric):
    name, title = "count_error", "count error"
    meaning = "The count error is how far a picture's counts are off on average, as a share of the true count."
    sign, perfect, in_percent = -1, 0, True

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        return float(results[:, MISCOUNTED].sum() / max(1, references[:, TRUE].sum()))

    def guessing(self, references: np.ndarray) -> float:
        """Of always giving the usual count."""
        true = references[:, TRUE]
        return float(np.abs(true - np.median(true)).sum() / max(1, true.sum()))
