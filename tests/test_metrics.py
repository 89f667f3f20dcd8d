import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from farfield import metrics


@given(st.integers(0, 1000), st.integers(3, 5))
def test_classification_scores_match_scikit_learn(seed, classes):
    random = np.random.default_rng(seed)
    probabilities, reference = (
        random.dirichlet(np.ones(classes), 40),
        np.r_[:classes, random.integers(classes, size=40 - classes)],
    )
    predicted = probabilities.argmax(1)
    assert metrics.classification_scores(probabilities, reference) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(reference, predicted),
            "balanced_accuracy": sk.balanced_accuracy_score(reference, predicted),
            "macro_f1": sk.f1_score(reference, predicted, average="macro"),
            "auroc": sk.roc_auc_score(reference, probabilities, multi_class="ovr"),
        }
    )


def voxels(mask):
    return {tuple(each) for each in np.argwhere(mask).tolist()}


def lesions(places):
    found, left = [], set(places)
    while left:
        lesion = [left.pop()]
        for voxel in lesion:
            near = {other for other in left if max(abs(a - b) for a, b in zip(voxel, other, strict=True)) == 1}
            left -= near
            lesion.extend(near)
        found.append(set(lesion))
    return found


def literal_scores(prediction, reference, spacing):
    """The challenge's definitions, on sets of voxels."""
    true, found = voxels(reference == 1), voxels(prediction) - voxels(reference == 2)

    def border(places):
        background = voxels(np.ones(reference.shape)) - places
        return [
            (x, y, z)
            for x, y, z in places
            if any((x + i, y + j, z) in background for i in (-1, 0, 1) for j in (-1, 0, 1))
        ]

    distances = np.linalg.norm((np.array(border(true))[:, None] - np.array(border(found))) * spacing, axis=2)
    recall = np.mean([bool(each & found) for each in lesions(true)])
    precision = np.mean([bool(each & true) for each in lesions(found)])
    return {
        "dice": 2 * len(true & found) / (len(true) + len(found)),
        "h95": max(np.percentile(distances.min(axis), 95) for axis in (0, 1)),
        "avd": 100 * abs(len(found) - len(true)) / len(true),
        "recall": recall,
        "f1": 2 * recall * precision / (recall + precision),
    }


@given(st.integers(0, 1000))
def test_wmh_scores_match_their_literal_definitions(seed):
    random = np.random.default_rng(seed)
    reference, prediction = random.choice(3, (12, 11, 4), p=[0.94, 0.04, 0.02]), random.random((12, 11, 4)) < 0.05
    reference[:5, :5, 1], prediction[2:7, :4, 1:3] = 1, True  # solid, and at the edge
    spacing = (0.9, 1.2, 3.0)
    assert metrics.wmh_scores(prediction, reference, spacing=spacing) == pytest.approx(
        literal_scores(prediction, reference, spacing)
    )


def test_dice_and_h95_match_monai_on_one_slice():
    from monai.metrics import compute_dice, compute_hausdorff_distance

    reference, prediction = np.zeros((2, 30, 30), bool)
    reference[5:15, 5:20], prediction[8:22, 4:17] = True, True
    ours = metrics.wmh_scores(prediction[..., None], reference[..., None], (1.0, 2.0, 3.0))
    pair = [torch.from_numpy(each)[None, None] for each in (prediction, reference)]
    assert ours["dice"] == pytest.approx(compute_dice(*pair).item())
    assert ours["h95"] == pytest.approx(compute_hausdorff_distance(*pair, True, percentile=95, spacing=(1, 2)).item())


def test_empty_masks_have_stated_results():
    empty, lesion = np.zeros((2, 5, 5, 2))
    lesion[2, 2, 0] = 1
    cases = {
        (0, 1): {"dice": 0, "h95": math.nan, "avd": 100, "recall": 0, "f1": 0},
        (1, 0): {"dice": 0, "h95": math.nan, "avd": math.nan, "recall": 1, "f1": 0},
        (0, 0): {"dice": 1, "h95": math.nan, "avd": math.nan, "recall": 1, "f1": 1},
    }
    for (ours, theirs), expected in cases.items():
        assert metrics.wmh_scores([empty, lesion][ours], [empty, lesion][theirs]) == pytest.approx(
            expected, nan_ok=True
        )


def test_dice_is_the_mean_over_foreground_classes():
    assert metrics.dice(np.array([0, 1, 1, 2]), np.array([0, 1, 2, 2])) == pytest.approx(2 / 3)
