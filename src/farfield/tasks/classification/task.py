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
from farfield.models.predictor import PredictorOutput
from farfield.tasks.base import Task
from farfield.tasks.classification.calibrator import ClassCalibrator
from farfield.tasks.classification.counts import Counts
from farfield.tasks.classification.output import ClassOutput
from farfield.tasks.outcomes import Outcome
from farfield.tasks.steps import Thresholds

VERY_UNEVEN = 4  # the largest class over the smallest
NEGATIVE = re.compile(r"0|-1?|false|none|neg(ative)?|normal|benign|healthy|absent|control|good|ok|no[nt]?([ _-].*)?")


def _positive(classes: Sequence[str]) -> str | None:
    """The one of two classes that is left where the other plainly means that nothing was found."""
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
        if aim is None:
            return task
        if len(task.classes) > 2:
            raise InputError(f"train.sensitivity is for two classes, and there are {len(task.classes)}: leave it out.")
        if not (positive := match_name("class", asked, task.classes) if asked else _positive(task.classes)):
            raise InputError(f"Either of {abridge(task.classes)} could be the one to find: --set train.positive=CLASS.")
        task.steps = [Thresholds(values={positive: 0.5}, sensitivity=aim)]
        return task

    @property
    def data_settings(self) -> dict[str, Any]:
        return super().data_settings | {"data.classes": self.classes, "data.multilabel": False}

    @property
    def thresholds(self) -> Thresholds | None:
        return next((step for step in self.steps if isinstance(step, Thresholds)), None)

    def of_positive(
        self, results: np.ndarray, references: np.ndarray
    ) -> tuple[dict[str, float], np.ndarray, np.ndarray]:
        """Two classes as one label: its threshold, and its column of the results and of the references."""
        values = self.thresholds.values if self.thresholds else {_positive(self.classes) or self.classes[1]: 0.5}
        places = [self.classes.index(name) for name in values]
        return values, results[:, places], references[:, None] == places

    @classmethod
    def classes_of(cls, samples: Sequence[Sample]) -> list[str]:
        classes = natural_order(usual_spellings(str(sample.label) for sample in samples).values())
        if len(classes) < 2:
            raise InputError(f"The sources hold only the class '{classes[0]}': lay out at least two classes.")
        return classes

    @classmethod
    def choose_metric(cls, samples: Sequence[Sample], asked: str = "auto") -> str:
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
        """The model's classes, followed by those of the samples that it lacks."""
        labels = (str(sample.label) for sample in samples)
        unknown = usual_spellings(label for label in labels if fold(label) not in self.indices)
        return [*self.classes, *natural_order(unknown.values())]

    def references(self, outcomes: Sequence[Outcome]) -> np.ndarray:
        indices = {fold(name): index for index, name in enumerate(self.names(each.sample for each in outcomes))}
        return np.array([indices[fold(str(each.sample.label))] for each in outcomes])

    def counts(self, outcomes: Sequence[Outcome]) -> Counts:
        return Counts(self.names(each.sample for each in outcomes), outcomes, self.references(outcomes))

    def notices(self, entries: Sequence[CachedSample]) -> list[str]:
        unknown = self.names(entry.sample for entry in entries)[len(self.classes) :]
        return [f"No source has the classes {abridge(unknown)}, so their samples count as errors."] if unknown else []


class BalancedCrossEntropy(nn.Module):
    """A plain mean of weighted terms. Torch divides by the batch's weights, which undoes them for a rare class."""

    weights: Tensor

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits.float(), labels, self.weights, reduction="none").mean()
