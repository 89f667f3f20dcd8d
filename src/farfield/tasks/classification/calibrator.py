"""A classifier's temperature, its threshold for review, and its threshold for a wanted sensitivity."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from farfield.core.errors import abridge
from farfield.metrics.metric import METRICS, Estimate, mean_of_sites
from farfield.tasks.calibrator import ContestCalibrator
from farfield.tasks.classification.confidence import fit_review, fit_temperature, tempered
from farfield.tasks.clusters import Clusters
from farfield.tasks.outcomes import Outcome, by_domain, have_probabilities
from farfield.tasks.source_statistics import SourceStatistics
from farfield.tasks.steps import Review, Step, Temperature, with_step
from farfield.tasks.thresholds import fit_thresholds, on_sensitivity

if TYPE_CHECKING:
    from farfield.tasks.classification.task import Classification

LEAST_OF_A_CLASS = 5  # samples, to say that most are missed


class ClassCalibrator(ContestCalibrator):
    task: "Classification"

    def mean_result(self, results: np.ndarray) -> np.ndarray:
        return tempered(results, self.task.temperature)

    def fit(
        self, columns: Sequence[Sequence[Outcome]], accuracy: float, *, one_site: bool
    ) -> tuple[list[Step], Review]:
        results, counts = (
            np.array([[each.result for each in column] for column in columns]),
            self.task.counts(columns[0]),
        )
        taught = results[0, range(len(counts.true)), counts.true] > 0  # no temperature helps a class that a fold lacked
        temperature = fit_temperature(results[:, taught], counts.true[taught]) if taught.any() else 1
        if one_site:  # sharpened on its own site, a member that is sure and wrong at another would outvote the rest
            temperature = max(temperature, 1)
        arrays = tempered(results, temperature), counts.true, counts.patients
        fitted = copy.copy(self.task)
        fitted.steps = with_step(self.cutoffs(*arrays), Temperature(value=temperature))
        return fitted.steps, fit_review(*arrays, accuracy, fitted.decide(arrays[0]))

    def cutoffs(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> list[Step]:
        thresholds, at = self.task.thresholds, [self.task.positive]
        if not (thresholds and thresholds.sensitivity):
            return self.task.steps
        return with_step(
            self.task.steps, fit_thresholds(thresholds, results[:, at], references[:, None] == at, patients)
        )

    def ranking(self, outcomes: Sequence[Outcome]) -> Estimate | None:
        sites = [part for part in by_domain(outcomes).values() if len(set(self.task.references(part))) > 1]
        return mean_of_sites(self.task.estimate(part, "auroc") for part in sites) if sites else None

    def remarks(self, outcomes: Sequence[Outcome]) -> list[str]:
        return [*self._on_ranking(outcomes), *self._on_missed_classes(outcomes), *on_sensitivity(self.task.thresholds)]

    def _on_ranking(self, outcomes: Sequence[Outcome]) -> list[str]:
        """Pooling lowers the AUC if the sites' scores are shifted, and raises it if their mixes of classes differ."""
        found = [each for each in self.task.detections(outcomes) if each.is_defined]
        if not (found and have_probabilities(outcomes)):
            return []
        if len(by_domain(outcomes)) == 1:
            return [f"Its AUC is {found[0].area()}."]
        within = f", and {ranking.brief} as the mean within sites" if (ranking := self.ranking(outcomes)) else ""
        return [f"Its AUC is {found[0].area()} with the sites pooled{within}."]

    def _on_missed_classes(self, outcomes: Sequence[Outcome]) -> list[str]:
        """Name the classes of which most samples get another answer, which one score can hide."""
        scores = self.task.counts(outcomes).by_class() if outcomes else []
        missed = [
            f"{each.name} ({round(each.sensitivity[0] * each.count):,} of {each.count:,} found)"
            for each in scores
            if each.known and each.count >= LEAST_OF_A_CLASS and each.sensitivity[0] < 0.5
        ]
        whose = "Its likeliest class" if self.task.thresholds and not self.task.thresholds.decides else "It"
        return [f"{whose} misses most samples of {abridge(missed, 3)}."] if missed else []

    def source_statistics(self, outcomes: Sequence[Outcome]) -> SourceStatistics:
        """Return statistics of the likeliest classes, whatever the threshold."""
        arrays = self.task.arrays(outcomes)
        return SourceStatistics.of(arrays[0], METRICS["accuracy"].estimate(*arrays))

    def logits(self, results: np.ndarray) -> np.ndarray:
        return np.log(results)

    def contests(self, logits: np.ndarray) -> np.ndarray:
        return logits[None]

    def winners(self, targets: np.ndarray) -> np.ndarray:
        return targets[None]

    def of_outputs(self, offsets: Sequence[np.ndarray]) -> np.ndarray:
        return offsets[0]

    def place_of(self, name: str) -> tuple[int, int]:
        return 0, self.task.classes.index(name)

    def shares_in(self, contest: int, mix: Mapping[str, float]) -> np.ndarray | None:
        return np.array([mix.get(name, 0) for name in self.task.classes]) if mix else None

    def usual_shares(self, sources: Clusters) -> np.ndarray:
        """Return shares halfway from the sources' to even ones: training data is often collected class by class."""
        return (np.array(sources.shares) + 1 / len(sources.shares)) / 2
