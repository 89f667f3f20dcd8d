"""Scores on a site's few labels, each from a model that did not learn from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from farfield.adaptation import methods
from farfield.adaptation.site import SiteModel
from farfield.core.console import progress
from farfield.core.names import fold
from farfield.data.cache import CachedSample
from farfield.data.splits import units_of
from farfield.metrics.intervals import LEVEL
from farfield.metrics.metric import METRICS, Estimate, resampled
from farfield.tasks.outcomes import Outcome

FOLDS = 3
FINAL_SHARES = 3  # of the time that a fold gets, for training on all labels and what follows


@dataclass(frozen=True)
class Scored:
    """A model's results on the site's labels.

    Each array has a row for each labelled sample that is no draft, in the site's order.
    """

    metric: str
    results: np.ndarray
    references: np.ndarray
    patients: np.ndarray

    @property
    def estimate(self) -> Estimate:
        return METRICS[self.metric].estimate(self.results, self.references, self.patients)

    def merit(self, rows: np.ndarray | slice = slice(None)) -> float:
        metric = METRICS[self.metric]
        return float(np.nan_to_num(metric.sign * metric.score(self.results[rows], self.references[rows])))

    @property
    def room(self) -> float:
        """How far the score is from a perfect one."""
        metric = METRICS[self.metric]
        return metric.sign * metric.perfect - self.merit()

    def gain_over(self, other: "Scored") -> tuple[float, float]:
        """Return the paired difference and its 95% margin.

        The margin is Student's, with the bootstrap's error over two patients or more.
        """
        count = len(set(self.patients))
        error = resampled(lambda rows: self.merit(rows) - other.merit(rows), self.patients).std()
        margin = special.stdtrit(count - 1, (1 + LEVEL) / 2) * error * np.sqrt(count / (count - 1))
        # Where all patients agree there is no spread, and the rule of three gives the share that might not.
        return self.merit() - other.merit(), float(margin) if error > 1e-9 else 3 / count


def folds(labelled: Sequence[CachedSample]) -> list[list[int]]:
    """Split the labelled samples into folds.

    Each class is dealt out evenly. A patient, or the copies of a picture, stay in one fold.
    """
    dealt = sorted(units_of(list(labelled)), key=lambda unit: fold(labelled[unit[0]].sample.label or ""))
    return [[index for unit in dealt[start::FOLDS] for index in unit] for start in range(min(FOLDS, len(dealt)))]


def score(model: SiteModel, method: str | None = None) -> Scored:
    """Score the model as it is, or cross-validate a `method` that learns from labels."""
    labelled, task, found = model.labelled, model.task, dict[int, Outcome]()
    parts = folds(labelled) if method else [list(range(len(labelled)))]
    parts = [part for part in parts if not all(labelled[index].sample.is_draft for index in part)]
    for place, left_out in progress(enumerate(parts), "Scoring on the labels", len(parts)):
        rest = replace(model, labelled=[entry for index, entry in enumerate(labelled) if index not in left_out])
        share = 1 / (len(parts) - place + FINAL_SHARES)
        predictor = methods.applied(method, rest.given(share)).predictor if method else model.predictor
        assessed = task.assess(predictor, [labelled[index] for index in left_out], thorough=False)
        found |= dict(zip(left_out, assessed, strict=True))
    scoring = [found[index] for index, entry in enumerate(labelled) if not entry.sample.is_draft]
    return Scored(model.metric, *task.arrays(scoring))
