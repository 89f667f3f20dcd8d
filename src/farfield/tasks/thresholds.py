"""From which probability on a label counts as found. Arrays are (N, labels), with NaN for what is unknown."""

from dataclasses import dataclass

import numpy as np

from farfield.core.errors import InputError, abridge
from farfield.metrics.detection import SHARES
from farfield.metrics.intervals import score_interval
from farfield.metrics.metric import METRICS, Estimate
from farfield.metrics.multilabel import known_parts
from farfield.tasks.steps import Thresholds


@dataclass(frozen=True)
class Detection:
    """How one label, or the positive one of two classes, was found among the samples for which it is known."""

    name: str
    threshold: float | None  # None where another tool decided
    probabilities: np.ndarray
    found: np.ndarray
    true: np.ndarray
    patients: np.ndarray

    @property
    def is_defined(self) -> bool:
        return bool(self.true.any() and not self.true.all())

    def area(self) -> Estimate:
        """Return the area under the ROC curve."""
        return METRICS["auc"].estimate(self.probabilities[:, None], self.true[:, None], self.patients)

    def share(self, metric: str) -> Estimate:
        return METRICS[metric].estimate(self.found, self.true, self.patients)

    def shares(self) -> dict[str, Estimate]:
        return {metric: self.share(metric) for metric in SHARES}


def checked(threshold: float) -> float:
    if not 0 < threshold < 1:
        raise InputError(f"--threshold {threshold:g} is no probability: give a number between 0 and 1, such as 0.3.")
    return threshold


def fit_thresholds(before: Thresholds, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> Thresholds:
    """Fit each label's threshold. A label keeps its threshold unless some of the samples have it and some lack it."""
    fitted = before.model_copy(deep=True, update={"unbacked": list(before.values) if before.sensitivity else []})
    for name, (rows, said, true) in zip(before.values, known_parts(results, references), strict=True):
        if true.all() or not true.any():
            continue
        positives, negatives = np.sort(said[true]), np.sort(said[~true])
        if before.sensitivity is None:  # Youden's index
            spared, missed = (np.searchsorted(each, positives) / len(each) for each in (negatives, positives))
            lowest = positives[np.argmax(spared - missed)]
        else:
            backed = _backed(said[true], patients[rows][true], before.sensitivity)
            lowest = max(backed, default=positives[0])
            if backed:
                fitted.unbacked.remove(name)
        # Halfway down to the next sample, so that rounding moves none across it.
        fitted.values[name] = float(lowest + said[said < lowest].max(initial=0)) / 2
    return fitted


def _backed(positives: np.ndarray, patients: np.ndarray, aim: float) -> list[float]:
    """Return the thresholds at which the whole 95% interval of the sensitivity reaches the `aim`."""
    tried = np.unique(np.quantile(positives, np.linspace(0, 1 - aim, 50), method="lower")).tolist()
    return [each for each in tried if score_interval(positives >= each, None, patients)[1] >= aim]


def on_sensitivity(thresholds: Thresholds | None) -> list[str]:
    if not (thresholds and thresholds.sensitivity and thresholds.unbacked):
        return []
    return [
        f"A sensitivity of {100 * thresholds.sensitivity:g}% cannot be promised for {abridge(thresholds.unbacked)}: "
        "too few patients with that label were there to fit the threshold to."
    ]
