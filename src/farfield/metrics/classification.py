"""Scores of class probabilities."""

import numpy as np
from scipy import sparse

from farfield.metrics.intervals import score_interval
from farfield.metrics.metric import METRICS, Metric, mean_of_known, ratio, weighted_mean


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

    def weighted(self, results: np.ndarray, references: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weighted_mean(results.argmax(1) == references, weights)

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

    def weighted(self, results: np.ndarray, references: np.ndarray, weights: np.ndarray) -> np.ndarray:
        right, true, _ = _tallies(results, references, weights)
        return mean_of_known(ratio(right, true))

    def guessing(self, references: np.ndarray) -> float:
        return 1 / len(np.unique(references))

    def interval(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
        return score_interval(results.argmax(1) == references, references, patients)[1:]


class MacroF1(Metric):
    name, title, in_percent = "macro_f1", "macro F1", True

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        pairs = ((references == each, results.argmax(1) == each) for each in np.unique(references))
        return float(np.mean([2 * (true & said).sum() / (true.sum() + said.sum()) for true, said in pairs]))

    def weighted(self, results: np.ndarray, references: np.ndarray, weights: np.ndarray) -> np.ndarray:
        right, true, said = _tallies(results, references, weights)
        return mean_of_known(ratio(2 * right, (true + said) * (true > 0)))

    def guessing(self, references: np.ndarray) -> float:
        """That of naming each class at random, as often as it occurs."""
        return 1 / len(np.unique(references))


class Auroc(Metric):
    name, title, ranks = "auroc", "AUC", True

    def score(self, results: np.ndarray, references: np.ndarray) -> float:
        return float(self.weighted(results, references, np.ones((1, len(results))))[0])

    def weighted(self, results: np.ndarray, references: np.ndarray, weights: np.ndarray) -> np.ndarray:
        by_sample, unknown = np.ascontiguousarray(weights.T), np.zeros(len(results))
        areas = [
            areas_under_roc(results[:, each] if each < results.shape[1] else unknown, references == each, by_sample)
            for each in np.unique(references)
        ]
        return mean_of_known(np.transpose(areas))

    def guessing(self, references: np.ndarray) -> float:
        return 0.5

    def is_defined(self, references: np.ndarray) -> bool:
        return len(np.unique(references)) > 1


def _tallies(results: np.ndarray, references: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """(rows, classes) each: the weight of the right answers, of the references and of all answers."""
    said, samples = results.argmax(1), np.arange(len(results))
    shape, ones = (len(results), max(results.shape[1], references.max() + 1)), np.ones(len(results))
    parts = (ones * (said == references), references), (ones, references), (ones, said)
    return [weights @ sparse.csr_array((counted, (samples, classes)), shape) for counted, classes in parts]


def areas_under_roc(scores: np.ndarray, positive: np.ndarray, by_sample: np.ndarray) -> np.ndarray:
    """Return an area for each column of (N, columns) weights. A tie counts half, and a NaN score not at all."""
    order = np.argsort(scores, kind="stable")[: np.count_nonzero(~np.isnan(scores))]
    positives, negatives = order[positive[order]], order[~positive[order]]
    below = np.zeros((len(negatives) + 1, by_sample.shape[1]))
    np.cumsum(by_sample[negatives], 0, out=below[1:])
    under, up_to = (np.searchsorted(scores[negatives], scores[positives], side) for side in ("left", "right"))
    weights = by_sample[positives]
    return ratio((weights * (below[under] + below[up_to])).sum(0) / 2, weights.sum(0) * below[-1])
