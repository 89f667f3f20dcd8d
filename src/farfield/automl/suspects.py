"""Labels that look wrong, from the answers of models that had not learned from them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import linalg, special

from farfield.automl.final_model import FinalModel
from farfield.data.cache import CachedSample
from farfield.data.splits import domain_indices
from farfield.geometry.stored import StoredFeatures
from farfield.methods.ridge import SHARPNESS
from farfield.models.least_squares import feature_scale
from farfield.storage.files import write_csv
from farfield.tasks import Task
from farfield.tasks.classification.confidence import fit_temperature
from farfield.tasks.outcomes import Doubt, Outcome

SUSPECTS_FILE = "suspect-labels.csv"
LISTED, LIKELY = 0.25, 0.75  # scores
PENALTY, SITE_WEIGHT = 0.7, 0.3
AT_ONCE = 2500  # samples; the work grows with the cube of their number


def suspect_labels(final: FinalModel, entries: Sequence[CachedSample]) -> list[Doubt]:
    """Return the doubtful labels, the likeliest mistake first.

    Models that knew a sample's site judge it best. Where the features are stored, each patient gets a model of their
    own, which has learned from half as many samples again as that of a fold.
    """
    model, outcomes = final.model, list(final.within or final.left_out)
    task, by_name = model.task, {each.sample.name: each for each in entries}
    if task.single_label and outcomes and type(geometry := task.geometry) is StoredFeatures:
        parts = -(-len(outcomes) // AT_ONCE)
        for part in (slice(start, None, parts) for start in range(parts)):
            own = geometry.prepare([by_name[each.sample.name] for each in outcomes[part]])
            features = [each.numpy() for each in geometry.stored(model.module, own)[0]]
            outcomes[part] = _judged_again(task, outcomes[part], features, domain_indices(own))
    return ranked(task, outcomes)


def ranked(task: Task, outcomes: Sequence[Outcome]) -> list[Doubt]:
    doubts = task.doubts(outcomes) if outcomes else []
    return sorted((each for each in doubts if each.score >= LISTED), key=lambda each: (-each.score, each.sample.name))


def _judged_again(
    task: Task, outcomes: Sequence[Outcome], features: Sequence[np.ndarray], sites: np.ndarray
) -> list[Outcome]:
    """Answer for each patient by a head that was fitted to all the others.

    `features` has an array for each backbone. Each site gets an offset of its own.
    """
    _, labels, patients = task.arrays(outcomes)
    scaled = ((each - each.mean(0)) / feature_scale(each.std(0)).astype(np.float32) for each in features)
    kernel = sum(each @ each.T for each in scaled) / len(features) + 1 + SITE_WEIGHT * (sites[:, None] == sites)
    logits = without_each_patient(kernel, SHARPNESS * np.eye(len(task.classes))[labels], patients)
    results = special.softmax(logits / fit_temperature(special.softmax(logits, 1)[None], labels), 1)
    return [replace(each, result=result) for each, result in zip(outcomes, results, strict=True)]


def without_each_patient(kernel: np.ndarray, targets: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Return what ridge regression answers for each patient's samples when it is fitted to all the others.

    `kernel` has the samples' inner products. One inverse gives all of these fits exactly.
    """
    inverse = linalg.inv(kernel + PENALTY * np.eye(len(kernel)))
    weights, answers = inverse @ targets, targets.copy()
    for own in (np.flatnonzero(patients == each) for each in np.unique(patients)):
        answers[own] -= np.linalg.solve(inverse[np.ix_(own, own)], weights[own])
    return answers


def write_suspects(path: Path, doubts: Sequence[Doubt]) -> None:
    rows = ([each.sample.name, each.label, each.suggested, round(each.score, 4)] for each in doubts)
    write_csv(path, ["path", "label", "suggested", "score"], rows)
