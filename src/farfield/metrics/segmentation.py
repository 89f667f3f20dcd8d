"""Scores of masks, among them the five of the WMH challenge (Kuijf et al., IEEE TMI 2019)."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from farfield.core.errors import InputError
from farfield.metrics.intervals import mean_interval
from farfield.metrics.metric import Metric, weighted_mean

NAN = float("nan")
SURFACE_TOLERANCE = 2.0  # in the unit of the spacing


def dice(prediction: np.ndarray, reference: np.ndarray) -> float:
    """Mean Dice of the foreground classes (above 0) that either mask holds; 1 if both are empty.

    Both are arrays of class indices, of any one shape.

    Example:
        dice(np.array([0, 1, 1]), np.array([0, 1, 0]))  # 2 / 3
    """
    _check_shapes(prediction, reference)
    classes = np.union1d(prediction[prediction > 0], reference[reference > 0])
    pairs = ((prediction == each, reference == each) for each in classes)
    scores = [2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) for ours, theirs in pairs]
    return float(np.mean(scores)) if scores else 1.0


def blind_dices(reference: np.ndarray) -> tuple[float, float]:
    """The `dice` of an empty mask, and of one that is filled with the class for which that pays most."""
    sizes = np.bincount(reference[reference > 0], minlength=1)
    if not sizes.any():
        return 1.0, 0.0
    return 0.0, float(2 * sizes.max() / (sizes.max() + (reference >= 0).sum()) / np.count_nonzero(sizes))


class Dice(Metric):
    """A sample's result is its `dice` or begins with it, and its reference begins with its `blind_dices`."""

    name, title = "dice", "Dice"
    meaning = "Dice is 1 where a mask equals its reference, and 0 where they do not touch."

    def weighted(self, results: np.ndarray, references: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weighted_mean(dices_in(results), weights)

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        return float(dices_in(results).mean())

    def guessing(self, references: np.ndarray) -> float:
        return float(references[:, :2].mean(0).max())

    def interval(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
        return mean_interval(dices_in(results), patients)


def dices_in(results: np.ndarray) -> np.ndarray:
    return results if results.ndim == 1 else results[:, 0]


def wmh_scores(
    prediction: np.ndarray, reference: np.ndarray, spacing: Sequence[float] = (1.0, 1.0, 1.0)
) -> dict[str, float]:
    """`dice`, `h95` (mm), `avd` (percent), `recall` and `f1` of one subject.

    Both arrays are (x, y, z), with slices across z, and `spacing` is in millimetres in the same order.
    In the reference 1 is a lesion and 2 is ignored. `h95` is NaN if either mask is empty, and `avd` if the
    reference is. With no lesion to find, `recall` is 1; with none predicted, so is the precision within `f1`.

    Example:
        wmh_scores(prediction.mask, nibabel.load("wmh.nii.gz").get_fdata(), spacing=(1, 1, 3))["h95"]
    """
    _check_shapes(prediction, reference)
    if reference.ndim != 3 or len(spacing) != 3:
        raise InputError(f"Expected 3D masks and three spacings, but got {reference.shape} and {tuple(spacing)}.")
    labels = np.rint(reference.astype(np.float32))
    true, found = labels == 1, (prediction >= 0.5) & (labels != 2)
    recall, precision = _share_touched(true, found), _share_touched(found, true)
    return {
        "dice": dice(found, true),
        "h95": _hausdorff_95(found, true, spacing),
        "avd": 100 * abs(int(found.sum()) - int(true.sum())) / int(true.sum()) if true.any() else NAN,
        "recall": recall,
        "f1": 2 * precision * recall / (precision + recall) if precision + recall else 0.0,
    }


def class_scores(found: np.ndarray, true: np.ndarray, spacing: Sequence[float]) -> dict[str, float]:
    """`dice`, `surface_dice` and `h95` of two boolean masks. All are NaN if both are empty, and `h95` if either is."""
    if not (found.any() and true.any()):
        missed = 0.0 if found.any() or true.any() else NAN
        return {"dice": missed, "surface_dice": missed, "h95": NAN}
    (box,) = ndimage.find_objects((found | true).view(np.uint8))
    # A picture is a volume of one slice, whose top and bottom are no border.
    spacings = [size for size, length in zip(spacing, found.shape, strict=True) if length > 1]
    flat = tuple(axis for axis, length in enumerate(found.shape) if length == 1)
    found, true = found[box].squeeze(flat), true[box].squeeze(flat)
    a, b = (np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacings for mask in (found, true))
    distances = [KDTree(to).query(start)[0] for start, to in ((a, b), (b, a))]
    return {
        "dice": float(2 * (found & true).sum() / (found.sum() + true.sum())),
        "surface_dice": float(np.mean(np.concatenate(distances) <= SURFACE_TOLERANCE)),
        "h95": float(max(np.percentile(each, 95) for each in distances)),
    }


def millilitres(mask: np.ndarray, spacing: Sequence[float]) -> float:
    return float(np.count_nonzero(mask) * np.prod(spacing) / 1000)


def _check_shapes(prediction: np.ndarray, reference: np.ndarray) -> None:
    if prediction.shape != reference.shape:
        raise InputError(f"The prediction is {prediction.shape} but the reference {reference.shape}: use one grid.")


def _share_touched(lesions: np.ndarray, other: np.ndarray) -> float:
    numbered, count = ndimage.label(lesions, np.ones((3, 3, 3)))
    return len(np.unique(numbered[lesions & other])) / count if count else 1.0


def _hausdorff_95(first: np.ndarray, second: np.ndarray, spacing: Sequence[float]) -> float:
    a, b = (
        np.argwhere(mask & ~ndimage.binary_erosion(mask, np.ones((3, 3, 1)), border_value=1)) * np.asarray(spacing)
        for mask in (first, second)
    )
    if not len(a) or not len(b):
        return NAN
    return float(max(np.percentile(KDTree(to).query(start)[0], 95) for start, to in ((a, b), (b, a))))
