"""The task of naming a picture's class."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from farfield.core.errors import InputError, abridge
from farfield.core.names import fold, match_name, natural_order, usual_spellings
from farfield.core.settings import Settings, TrainSettings
from farfield.data.cache import CachedSample
from farfield.data.dataset import Dataset, Sample
from farfield.geometry.base import Window
from farfield.metrics.detection import SHARES
from farfield.metrics.metric import METRICS
from farfield.models.predictor import PredictorOutput
from farfield.tasks.base import Task
from farfield.tasks.classification.calibrator import ClassCalibrator
from farfield.tasks.classification.counts import Counts
from farfield.tasks.classification.output import ClassOutput
from farfield.tasks.outcomes import Doubt, Outcome, have_probabilities
from farfield.tasks.steps import Step, Thresholds, with_step
from farfield.tasks.thresholds import Detection, checked

VERY_UNEVEN = 4  # the largest class over the smallest
NEGATIVE = re.compile(r"0|-1?|false|none|neg(ative)?|normal|benign|healthy|absent|control|good|ok|no[nt]?([ _-].*)?")


def _positive(classes: Sequence[str]) -> str | None:
    """Return the one of two classes that is left where the other plainly means that nothing was found."""
    others = [name for name in classes if not NEGATIVE.fullmatch(fold(name))]
    return others[0] if len(others) == 1 else None


def are_very_uneven(sizes: Iterable[float]) -> bool:
    present = [size for size in sizes if size]
    return max(present) > VERY_UNEVEN * min(present)


class Classification(Task):
    name = "classification"
    metrics = ("accuracy", "balanced_accuracy", "macro_f1", "auroc")
    default_method = "tafcal"
    output_kind, calibrator_kind = ClassOutput, ClassCalibrator
    single_label = True
    adaptations = ("finetune", "head", "batch-norm", "centre", "prototypes")

    @classmethod
    def from_sources(cls, entries: Sequence[CachedSample], dataset: Dataset, settings: Settings) -> Self:
        task, aim, asked = (
            super().from_sources(entries, dataset, settings),
            settings.train.sensitivity,
            settings.train.positive,
        )
        if aim is not None or (asked and len(task.classes) == 2):
            positive = task._class_to_find(asked, "train.sensitivity")
            task.steps = [Thresholds(values={positive: 0.5}, sensitivity=aim, decides=True)]
        return task

    def _class_to_find(self, asked: str | None, purpose: str) -> str:
        if len(self.classes) > 2:
            raise InputError(f"{purpose} is for two classes, and there are {len(self.classes)}: leave it out.")
        if not (positive := match_name("class", asked, self.classes) if asked else self.named_positive):
            raise InputError(
                f"Either of {abridge(self.classes)} could be the one to find: name it with --set train.positive=CLASS "
                "when you train or evaluate."
            )
        return positive

    def steps_at(self, threshold: float | None, positive: str | None) -> list[Step]:
        if threshold is None and not positive:
            return self.steps
        name = self._class_to_find(positive, "train.positive" if threshold is None else "--threshold")
        if threshold is None and self.thresholds and name in self.thresholds.values:
            return self.steps
        value = 1 - self.threshold if threshold is None else checked(threshold)
        return with_step(self.steps, Thresholds(values={name: value}, decides=True))

    @property
    def data_settings(self) -> dict[str, Any]:
        return super().data_settings | {"data.classes": self.classes, "data.multilabel": False}

    @property
    def named_positive(self) -> str | None:
        """The class to find, if its threshold or the two classes' names tell."""
        return next(iter(self.thresholds.values)) if self.thresholds else _positive(self.classes)

    @property
    def positive(self) -> int:
        """The place of the class to find. Where nothing tells, it is the second."""
        return self.classes.index(self.named_positive or self.classes[1])

    @property
    def threshold(self) -> float:
        return self.thresholds.values[self.classes[self.positive]] if self.thresholds else 0.5

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the place of the answer for (..., classes): the likeliest class, unless a threshold decides."""
        if self.thresholds and self.thresholds.decides and len(self.classes) == 2:
            return np.where(self._reach_threshold(probabilities), self.positive, 1 - self.positive)
        return probabilities.argmax(-1)

    def _reach_threshold(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities[..., self.positive].astype(float) >= self.threshold

    def said(self, outcomes: Sequence[Outcome]) -> np.ndarray:
        decided = self.decide(np.array([each.result for each in outcomes]))
        return np.array([own if each.said is None else each.said for own, each in zip(decided, outcomes, strict=True)])

    @classmethod
    def classes_of(cls, samples: Sequence[Sample]) -> list[str]:
        classes = natural_order(usual_spellings(str(sample.label) for sample in samples).values())
        if len(classes) < 2:
            raise InputError(f"The sources hold only the class '{classes[0]}': lay out at least two classes.")
        return classes

    def choose_metric(self, samples: Sequence[Sample], asked: str = "auto") -> str:
        if asked == "auto" and are_very_uneven(Counter(fold(str(each.label)) for each in samples).values()):
            return "balanced_accuracy"
        return super().choose_metric(samples, asked)

    @cached_property
    def indices(self) -> dict[str, int]:
        return {fold(name): index for index, name in enumerate(self.classes)}

    def target(self, entry: CachedSample, window: Window | None) -> int:
        return self.indices[fold(str(entry.sample.label))]

    def classes_in(self, entry: CachedSample) -> list[int]:
        return [self.target(entry, None)]

    def make_loss(self, entries: Sequence[CachedSample], settings: TrainSettings) -> nn.Module:
        sizes, weighting = self.class_counts(entries).sum(0), settings.class_weights
        if weighting == "balanced" or (weighting == "auto" and are_very_uneven(sizes.tolist())):
            return BalancedCrossEntropy(sizes.clamp_min(1).mean() / sizes.clamp_min(1))
        return nn.CrossEntropyLoss()

    def judge(self, entry: CachedSample, outputs: Iterable[PredictorOutput], slices: slice, thorough: bool) -> Outcome:
        answer, index = self.answer(outputs), self.indices.get(fold(str(entry.sample.label)))
        loss = -np.log(max(0 if index is None else answer.values[index], 1e-12))
        return Outcome.of(entry, answer, loss=float(loss), result=answer.values)

    def names(self, samples: Iterable[Sample]) -> list[str]:
        """Return the model's classes, followed by those of the samples that it lacks."""
        labels = (str(sample.label) for sample in samples)
        unknown = usual_spellings(label for label in labels if fold(label) not in self.indices)
        return [*self.classes, *natural_order(unknown.values())]

    def references(self, outcomes: Sequence[Outcome]) -> np.ndarray:
        indices = {fold(name): index for index, name in enumerate(self.names(each.sample for each in outcomes))}
        return np.array([indices[fold(str(each.sample.label))] for each in outcomes])

    def scored(self, outcomes: Sequence[Outcome], metric: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if metric in SHARES:
            (detection,) = self.detections(outcomes)
            return detection.found, detection.true, detection.patients
        results, references, patients = self.arrays(outcomes)
        answers = results if METRICS[metric].ranks else self.said(outcomes)[:, None] == np.arange(len(self.classes))
        return answers, references, patients

    def decided(self, results: np.ndarray, metric: str) -> np.ndarray:
        return results if METRICS[metric].ranks else self.decide(results)[:, None] == np.arange(len(self.classes))

    def detections(self, outcomes: Sequence[Outcome]) -> list[Detection]:
        if len(self.classes) > 2 or not outcomes:
            return []
        (results, references, patients), at = self.arrays(outcomes), self.positive
        only_flags = self.thresholds and not self.thresholds.decides
        found = self._reach_threshold(results) if only_flags else self.said(outcomes) == at
        threshold = self.threshold if outcomes[0].said is None else None
        return [Detection(self.classes[at], threshold, results[:, at], found, references == at, patients)]

    def leading_metrics(self, metric: str) -> list[str]:
        return [metric, *(SHARES[:2] if len(self.classes) == 2 else ())]

    def are_right(self, outcomes: Sequence[Outcome]) -> np.ndarray:
        return self.said(outcomes) == self.references(outcomes)

    def summarize(self, outcomes: Sequence[Outcome]) -> dict[str, tuple[float, int]]:
        summary = super().summarize(outcomes)
        for detection in self.detections(outcomes) if self.thresholds else ():
            summary |= {name: (each.value, len(outcomes) if each.n else 0) for name, each in detection.shares().items()}
        return summary if have_probabilities(outcomes) else summary | {"auroc": (np.nan, 0)}

    def counts(self, outcomes: Sequence[Outcome]) -> Counts:
        return Counts(
            self.names(each.sample for each in outcomes), outcomes, self.references(outcomes), self.said(outcomes)
        )

    def doubts(self, outcomes: Sequence[Outcome]) -> list[Doubt]:
        """Return the labels that the model doubts.

        The score is the likeliest other class's share of the probability that it and the label have together.
        """
        found = []
        for each, index in zip(outcomes, self.references(outcomes), strict=True):
            other = np.where(np.arange(len(self.classes)) == index, -1, each.result).argmax()
            score = float(each.result[other] / (each.result[other] + each.result[index]))
            found.append(Doubt(each.sample, self.classes[index], self.classes[other], score))
        return found

    def notices(self, entries: Sequence[CachedSample]) -> list[str]:
        unknown = self.names(entry.sample for entry in entries)[len(self.classes) :]
        return [f"The training data has no {abridge(unknown)}, so those samples count as errors."] if unknown else []


class BalancedCrossEntropy(nn.Module):
    """A plain mean of weighted terms. Torch divides by the batch's weights, which undoes them for a rare class."""

    weights: Tensor

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits.float(), labels, self.weights, reduction="none").mean()
