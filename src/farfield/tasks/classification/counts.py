"""A classifier's scored pictures, counted by class and confidence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from farfield.metrics.intervals import score_interval
from farfield.tasks.outcomes import Outcome

Share = tuple[float, float, float]  # a share, and the ends of its interval


@dataclass(frozen=True)
class ClassScore:
    name: str
    known: bool  # to the model
    count: int
    sensitivity: Share
    specificity: Share


class Counts:
    """A classifier's answers beside the true classes.

    Each array has one entry a picture. `names` has the model's classes, and then those that it lacks.
    """

    def __init__(self, names: list[str], outcomes: Sequence[Outcome], references: np.ndarray, said: np.ndarray) -> None:
        probabilities = np.stack([each.result for each in outcomes])
        self.names, self.known, self.true = names, probabilities.shape[1], references
        self.samples, self.patients = [each.sample for each in outcomes], np.array([each.patient for each in outcomes])
        self.said, self.confidence = said, probabilities[np.arange(len(said)), said]
        self.correct = self.true == self.said
        self.confusion = np.zeros((len(names), len(names)), int)
        np.add.at(self.confusion, (self.true, self.said), 1)

    def share(self, hits: np.ndarray, among: np.ndarray | slice = slice(None)) -> Share:
        return score_interval(hits[among], None, self.patients[among])

    def by_class(self) -> list[ClassScore]:
        """Score each class. The least sensitivity comes first, and classes without a picture last."""
        scores = []
        for place, name in enumerate(self.names):
            is_it, said_it = self.true == place, self.said == place
            found, spared = self.share(said_it, is_it), self.share(~said_it, ~is_it)
            scores.append(ClassScore(name, place < self.known, int(is_it.sum()), found, spared))
        return sorted(scores, key=lambda each: each.sensitivity[0] if each.count else np.inf)

    def mix_ups(self, most: int) -> list[tuple[str, str, int, int]]:
        """List the commonest mistakes: the true class, the answer, how often it happened, and the class's size."""
        wrong = self.confusion - np.diag(self.confusion.diagonal())
        places = (divmod(place, len(wrong)) for place in np.argsort(-wrong, axis=None, kind="stable")[:most])
        return [
            (self.names[true], self.names[said], int(wrong[true, said]), int(self.confusion[true].sum()))
            for true, said in places
            if wrong[true, said]
        ]

    def surest_mistakes(self, most: int) -> list[int]:
        order = np.argsort(-self.confidence, kind="stable")
        return order[~self.correct[order]][:most].tolist()

    def reliability(self, bins: int = 10) -> np.ndarray:
        """Return (groups, 4): the mean confidence of each group, and its accuracy with the ends of the interval."""
        groups = np.minimum(self.confidence * bins, bins - 1).astype(int)
        members = (groups == group for group in np.unique(groups))
        return np.array([(self.confidence[each].mean(), *self.share(self.correct, each)) for each in members])

    def review_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each threshold that sends other pictures to review, their share and the accuracy on the rest."""
        order = np.argsort(self.confidence)
        sent = np.unique(self.confidence[order], return_index=True)[1]  # equal confidences go together
        right_from = np.cumsum(self.correct[order][::-1])[::-1]
        return sent / len(order), right_from[sent] / (len(order) - sent)
