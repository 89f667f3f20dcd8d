"""The task of saying which of several labels apply to a sample."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import special
from torch import Tensor, nn

from farfield.core.errors import InputError, abridge
from farfield.core.names import fold, natural_order, usual_spellings
from farfield.core.settings import Settings, TrainSettings
from farfield.data.cache import CachedSample
from farfield.data.dataset import Dataset, Sample
from farfield.data.decoder import Decoded
from farfield.data.preprocessing import Preprocessing
from farfield.geometry.base import Window
from farfield.metrics.metric import METRICS
from farfield.metrics.multilabel import known_parts
from farfield.tasks.base import Task
from farfield.tasks.calibrator import ContestCalibrator
from farfield.tasks.classification.confidence import fit_temperature
from farfield.tasks.clusters import Clusters
from farfield.tasks.label_form import LabelForm
from farfield.tasks.outcomes import Answer, Doubt, Outcome
from farfield.tasks.output import Output, Reading, as_row, how_thresholds_were_set
from farfield.tasks.steps import Review, Step, Temperature, Thresholds, with_step
from farfield.tasks.thresholds import Detection, checked, fit_thresholds, on_sensitivity

MOST_HEAT_MAPS = 6  # for one sample


@dataclass(frozen=True)
class LabelsPrediction:
    """What a model of several labels says of one picture or scan.

    Attributes:
        labels: those whose probability reaches their threshold.
        probabilities: of each label, by name.
        unfamiliar: its colours and textures are unlike those of the training sites.
        slices: of a scan, the three that mattered most, counted from 1.

    Example:
        (prediction,) = farfield.load("runs/a/model").predict("x.jpg")
        print("effusion" in prediction.labels, prediction.probabilities["effusion"])
    """

    path: str
    labels: tuple[str, ...]
    probabilities: dict[str, float]
    unfamiliar: bool = False
    slices: tuple[int, ...] = ()


class MultiLabelOutput(Output):
    task: "MultiLabel"

    def prediction(
        self, sample: Sample, answer: Answer, unfamiliar: bool, decoded: Decoded | None = None
    ) -> LabelsPrediction:
        by_label = dict(zip(self.task.classes, answer.values.tolist(), strict=True))
        found = tuple(name for name, threshold in self.task.thresholds.values.items() if by_label[name] >= threshold)
        return LabelsPrediction(sample.name, found, by_label, unfamiliar, answer.slices)

    def row(self, prediction: LabelsPrediction) -> dict[str, Any]:
        first = {"path": prediction.path, "label": prediction.labels}
        return as_row(
            first, prediction.probabilities, unfamiliar=prediction.unfamiliar, slices=prediction.slices or None
        )

    def in_words(self, prediction: LabelsPrediction) -> str:
        return ", ".join(prediction.labels) or "none"

    def reading(self, prediction: LabelsPrediction) -> Reading:
        thresholds = self.task.thresholds
        bars = [(name, chance, thresholds.values[name]) for name, chance in prediction.probabilities.items()]
        sentences = [how_thresholds_were_set(thresholds, name) for name in prediction.labels if thresholds.sensitivity]
        return Reading(prediction.labels or ["none"], sentences=[*self.how_to_read(), *sentences], bars=bars)

    def how_to_read(self) -> list[str]:
        return ["Each label has a threshold of its own, and applies if its probability reaches that."]

    def directions(self, answer: Answer) -> dict[str, np.ndarray]:
        """Choose the labels that get a heat map: the likeliest of those found, or else the one that came closest."""
        margins = answer.values - np.array(list(self.task.thresholds.values.values()))
        places = [at for at in np.argsort(-answer.values) if margins[at] >= 0][:MOST_HEAT_MAPS] or [margins.argmax()]
        return {self.task.classes[at]: np.eye(1, len(margins), at)[0] for at in sorted(places)}

    def label_form(self) -> LabelForm:
        return LabelForm("several", self.task.classes)

    def steps_after(self) -> list[str]:
        return ["A label applies if its probability reaches its threshold, which `thresholds` has."]

    def metadata(self) -> dict[str, str]:
        return {"thresholds": json.dumps(self.task.thresholds.values)}

    def outcome_row(self, outcome: Outcome) -> dict[str, Any]:
        found = np.compress(self.task.found([outcome])[0], self.task.classes)
        return super().outcome_row(outcome) | {"label": ";".join(found)}


class MultiLabelCalibrator(ContestCalibrator):
    task: "MultiLabel"

    def mean_result(self, results: np.ndarray) -> np.ndarray:
        return _tempered(results, self.task.temperature)

    def fit(
        self, columns: Sequence[Sequence[Outcome]], accuracy: float, *, one_site: bool
    ) -> tuple[list[Step], Review | None]:
        results = np.array([[each.result for each in column] for column in columns])
        _, references, patients = self.task.arrays(columns[0])
        known = ~np.isnan(results.sum(0) + references)
        pairs = np.stack([1 - results[:, known], results[:, known]], -1)
        temperature = fit_temperature(pairs, references[known].astype(int)) if known.any() else 1
        return [
            Temperature(value=temperature),
            *self.cutoffs(_tempered(results, temperature), references, patients),
        ], None

    def cutoffs(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> list[Step]:
        return with_step(self.task.steps, fit_thresholds(self.task.thresholds, results, references, patients))

    def remarks(self, outcomes: Sequence[Outcome]) -> list[str]:
        return on_sensitivity(self.task.thresholds)

    def logits(self, results: np.ndarray) -> np.ndarray:
        return special.logit(results)

    def contests(self, logits: np.ndarray) -> np.ndarray:
        return np.stack([np.zeros_like(logits.T), logits.T], -1)

    def winners(self, targets: np.ndarray) -> np.ndarray:
        return np.nan_to_num(targets.T, nan=-1).astype(int)

    def of_outputs(self, offsets: Sequence[np.ndarray]) -> np.ndarray:
        return np.diff(offsets)[:, 0]

    def place_of(self, name: str) -> tuple[int, int]:
        return self.task.classes.index(name), 1

    def shares_in(self, contest: int, mix: Mapping[str, float]) -> np.ndarray | None:
        share = mix.get(self.task.classes[contest])
        return None if share is None else np.array([1 - share, share])

    def usual_shares(self, sources: Clusters) -> np.ndarray:
        return np.array(sources.shares)


class MultiLabel(Task):
    name = "multilabel"
    metrics = ("auc",)
    label_field = "labels"
    output_kind, calibrator_kind = MultiLabelOutput, MultiLabelCalibrator
    takes_augmentation = False
    adaptations = (*Task.adaptations, "centre")

    @classmethod
    def from_sources(cls, entries: Sequence[CachedSample], dataset: Dataset, settings: Settings) -> Self:
        """Make the task with the labels of all the sources, so that a draw of their samples loses no rare one."""
        samples = [entry.sample for entry in entries]
        sites = {sample.domain for sample in samples}
        classes = cls.classes_of(samples + [e for e in dataset.samples if e.domain in sites and e.splits != ("test",)])
        thresholds = Thresholds(values=dict.fromkeys(classes, 0.5), sensitivity=settings.train.sensitivity)
        return cls(classes, cls.preprocessing_of(entries, dataset, settings), [thresholds])

    @classmethod
    def for_given_answers(cls, classes: Sequence[str], preprocessing: Preprocessing) -> Self:
        return cls(classes, preprocessing, [Thresholds(values=dict.fromkeys(classes, 0.5))])

    @classmethod
    def classes_of(cls, samples: Sequence[Sample]) -> list[str]:
        if not (classes := _present(samples)):
            raise InputError("No label applies to any sample of the sources: add some to which one does.")
        return classes

    @property
    def data_settings(self) -> dict[str, Any]:
        own = {"data.labels": self.classes, "data.classes": self.classes, "data.multilabel": True}
        return super().data_settings | own

    @property
    def thresholds(self) -> Thresholds:
        return next(step for step in self.steps if isinstance(step, Thresholds))

    def steps_at(self, threshold: float | None, positive: str | None) -> list[Step]:
        if positive:
            raise InputError("train.positive is for two classes: leave it out for several labels.")
        if threshold is None:
            return self.steps
        return with_step(self.steps, Thresholds(values=dict.fromkeys(self.classes, checked(threshold))))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {fold(name): place for place, name in enumerate(self.classes)}

    def _truth(self, sample: Sample) -> np.ndarray:
        assert sample.labels
        truth = np.full(len(self.classes), 0 if sample.labels.absent is None else np.nan, np.float32)
        for value, names in enumerate([sample.labels.absent or (), sample.labels.present]):
            truth[[self._places[key] for key in map(fold, names) if key in self._places]] = value
        return truth

    def target(self, entry: CachedSample, window: Window | None) -> np.ndarray:
        return self._truth(entry.sample)

    def linear_targets(self, targets: np.ndarray) -> np.ndarray:
        return 4 * targets - 2  # the sigmoid's tangent at zero

    def make_loss(self, entries: Sequence[CachedSample], settings: TrainSettings) -> nn.Module:
        return KnownCrossEntropy()

    @staticmethod
    def activation(logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def loss_of(self, result: np.ndarray, reference: np.ndarray) -> float:
        right = np.where(reference > 0, result, 1 - result)[~np.isnan(reference)]
        return float(-np.log(right.clip(1e-7)).sum() / len(result))

    def references(self, outcomes: Sequence[Outcome]) -> np.ndarray:
        return np.array([self._truth(each.sample) for each in outcomes])

    def found(self, outcomes: Sequence[Outcome]) -> np.ndarray:
        """Return (N, labels): whether each label reached its threshold."""
        thresholds = np.array(list(self.thresholds.values.values()))
        return np.array([each.result >= thresholds if each.said is None else each.said for each in outcomes])

    def detections(self, outcomes: Sequence[Outcome]) -> list[Detection]:
        (results, references, patients), found = self.arrays(outcomes), self.found(outcomes).T
        parts = zip(self.thresholds.values.items(), found, known_parts(results, references), strict=True)
        return [
            Detection(name, at if outcomes[0].said is None else None, said, own[rows], true, patients[rows])
            for (name, at), own, (rows, said, true) in parts
        ]

    def are_right(self, outcomes: Sequence[Outcome]) -> np.ndarray:
        references = self.references(outcomes)
        return ((self.found(outcomes) == references) | np.isnan(references)).all(1)

    def labels_of(self, entries: Sequence[CachedSample]) -> dict[str, np.ndarray]:
        return dict(zip(self.classes, np.array([self._truth(each.sample) for each in entries]).T, strict=True))

    def doubts(self, outcomes: Sequence[Outcome]) -> list[Doubt]:
        """Return the labels that the model doubts.

        The score is the probability that the least likely of a sample's labels, present or absent, is wrong.
        """
        found, names = [], np.array(self.classes)
        for each, true in zip(outcomes, self.references(outcomes), strict=True):
            wrong = np.nan_to_num(abs(each.result - true))
            changed = (wrong > 0.5) | (np.arange(len(wrong)) == wrong.argmax())
            label, suggested = (";".join(names[present]) for present in (true == 1, (true == 1) ^ changed))
            found.append(Doubt(each.sample, label, suggested, float(wrong.max())))
        return found

    def summarize(self, outcomes: Sequence[Outcome]) -> dict[str, tuple[float, int]]:
        summary = super().summarize(outcomes)
        for each in self.detections(outcomes):
            area = METRICS["auc"].score(each.probabilities[:, None], each.true[:, None]) if each.is_defined else np.nan
            shares = {name: METRICS[name].score(each.found, each.true) for name in ("sensitivity", "specificity")}
            for name, value in {"auc": area, **shares}.items():
                summary[f"{name}/{each.name}"] = value, 0 if np.isnan(value) else len(each.true)
        return summary

    def notices(self, entries: Sequence[CachedSample]) -> list[str]:
        own = set(map(fold, self.classes))
        others = [name for name in _present([entry.sample for entry in entries]) if fold(name) not in own]
        return [f"The training data has no {abridge(others)}, so those labels are not scored."] if others else []

    def in_words(self) -> str:
        return f"the labels {abridge(self.classes, 10)}, of which a sample can have several,"

    def labels_to_ask(self) -> int:
        return max(20, super().labels_to_ask())


def _present(samples: Sequence[Sample]) -> list[str]:
    return natural_order(usual_spellings(name for e in samples if e.labels for name in e.labels.present).values())


def _tempered(results: np.ndarray, temperature: float) -> np.ndarray:
    """Apply a temperature to (networks, N, labels) probabilities, and average over the networks."""
    return special.expit(special.logit(results.astype(float)) / temperature).mean(0)


class KnownCrossEntropy(nn.Module):
    """Binary cross-entropy over the known labels. A label that is NaN adds nothing."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        known = (~labels.isnan()).float()
        return nn.functional.binary_cross_entropy_with_logits(logits.float(), labels.nan_to_num(), known)
