"""Scores of class probabilities."""

import numpy as np
from scipy.stats import rankdata

from farfield.metrics.intervals import score_interval
from farfield.metrics.metric import METRICS, Metric


def classification_scores(probabilities: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """`accuracy`, `balanced_accuracy`, `macro_f1` and `auroc` of (N, classes) probabilities and (N,) indices.

    Means over classes run over those in the reference. An index beyond the columns is a class that the model
    does not know: always an error, and at chance in `auroc`, which is NaN if the reference holds one class.

    Example:
        classification_scores(np.array([[0.9, 0.1], [0.4, 0.6]]), np.array([0, 0]))["accuracy"]  # 0.5
    """
    names = ("accuracy", "balanced_accuracy", "macro_f1", "auroc")
    return {name: METRICS[name].score(probabilities, reference) for name in names}


class Accuracy(Metric):
    name, title, in_percent = "accuracy", "accuracy", True
    meaning = "Accuracy is the share of samples that get the right answer."

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        return float(np.mean(results.argmax(1) == references))

    def guessing(self, references: np.ndarray) -> float:
        return float(np.bincount(references).max() / len(references))

    def interval(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
        return score_interval(results.argmax(1) == references, None, patients)[1:]


class BalancedAccuracy(Metric):
    name, title, in_percent = "balanced_accuracy", "balanced accuracy", True
    meaning = "Balanced accuracy is the share of right answers when every class counts the same, however rare it is."

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        predicted = results.argmax(1)
        return float(np.mean([np.mean(predicted[references == each] == each) for each in np.unique(references)]))

    def guessing(self, references: np.ndarray) -> float:
        return 1 / len(np.unique(references))

    def interval(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
        return score_interval(results.argmax(1) == references, references, patients)[1:]


class MacroF1(Metric):
    name, title, in_percent = "macro_f1", "macro F1", True

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        pairs = ((references == each, results.argmax(1) == each) for each in np.unique(references))
        return float(np.mean([2 * (true & said).sum() / (true.sum() + said.sum()) for true, said in pairs]))

    def guessing(self, references: np.ndarray) -> float:
        """That of naming each class at random, as often as it occurs."""
        return 1 / len(np.unique(references))


class Auroc(Metric):
    name, title = "auroc", "AUROC"

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        areas = [
            area_under_roc(results[:, each], references == each) if each < results.shape[1] else 0.5
            for each in np.unique(references)
        ]
        return float(np.mean(areas)) if len(areas) > 1 else float("nan")

    def guessing(self, references: np.ndarray) -> float:
        return 0.5

    def is_defined(self, references: np.ndarray) -> bool:
        return len(np.unique(references)) > 1


def area_under_roc(scores: np.ndarray, positive: np.ndarray) -> float:
    positives, negatives = int(positive.sum()), int((~positive).sum())
    return (rankdata(scores)[positive].sum() - positives * (positives + 1) / 2) / max(1, positives * negatives)
