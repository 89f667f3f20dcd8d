"""A task: its targets, loss and metrics, and how a network's output becomes an answer."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from farfield.core.errors import InputError, abridge
from farfield.core.settings import AugmentSettings, ModelSettings, Settings, TrainSettings
from farfield.data.cache import CachedSample
from farfield.data.dataset import Dataset, Sample
from farfield.data.preprocessing import Preprocessing, ct_windows
from farfield.data.splits import domain_indices
from farfield.data.window_shape import Windowing
from farfield.formats.files import is_scan
from farfield.geometry.bags import Bags, StoredBags
from farfield.geometry.base import Geometry, Window, some_slices
from farfield.geometry.stored import StoredFeatures, StoredGeometry
from farfield.geometry.whole import WholePictures
from farfield.metrics.metric import METRICS, Estimate
from farfield.models.bank import FeatureBank
from farfield.models.network import Network
from farfield.models.predictor import Predictor, PredictorOutput
from farfield.tasks.calibrator import Calibrator
from farfield.tasks.outcomes import Answer, Doubt, Outcome, Score, by_domain
from farfield.tasks.output import Output
from farfield.tasks.steps import Review, Step, Temperature, Thresholds
from farfield.tasks.thresholds import Detection

TASKS: dict[str, type["Task"]] = {}
WINDOW_SETTINGS = ("spacing", "scale", "whole", "columns", "planned")
NO_AUGMENTATION = {"augment.crop": [1, 1], "augment.gamma": 1, "train.views": 0} | {
    f"augment.{name}": 0 for name in ("flip", "rotate", "scale", "shear", "jitter", "hue", "grey")
}
SHOWN_SLICES = 3
FOR_BAGS = {"model.dimensions": 3, "model.slices": 24, "train.batch_size": 8}


class Task(ABC):
    """What is predicted: its targets, loss, metrics and answers.

    A subclass is found by its `name`, which the data's layout gives and the model's card stores.

    The defaults suit one answer for each picture or scan. Thresholds and intervals are the job of its `calibrator`,
    files and replies that of its `output`, and its part of a page is in `report.sections`.
    """

    name: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]  # the first is the usual one
    output_kind: ClassVar[type[Output]]
    calibrator_kind: ClassVar[type[Calibrator]] = Calibrator
    family: ClassVar[str] = "classification"  # whose presets, methods and candidates it takes
    dense: ClassVar[bool] = False  # the network answers for each pixel
    default_method: ClassVar[str] = "erm"
    stored_geometry_kind: ClassVar[type[StoredGeometry]] = StoredFeatures  # on a frozen backbone
    least_validation: ClassVar[int] = 20  # fewer samples than this cannot choose a checkpoint
    style_samples: ClassVar[int] = 256  # enough training samples to know the sources' style
    single_label: ClassVar[bool] = False  # a sample's answer is a probability for each class, of which one is right
    label_column: ClassVar[str] = "label"  # of a manifest
    label_field: ClassVar[str] = ""  # of a `Sample`, where it is not called as that column
    takes_augmentation: ClassVar[bool] = True  # if not, it is left to the user to turn on what keeps an answer true
    adaptations: ClassVar[tuple[str, ...]] = (
        "correct",
        "batch-norm",
    )  # the first that can is the usual one with labels
    site_samples: ClassVar[int] = 1000  # of a new site; more would cost time, and hardly move its statistics
    ranked_unlabelled: ClassVar[int] = 0  # so many unlabelled samples `auto` ranks, to say which to label next
    least_labels: ClassVar[int] = 4  # on which an adaptation can be tested

    def __init_subclass__(cls) -> None:
        TASKS[cls.name] = cls

    def __init__(
        self,
        classes: Sequence[str],
        preprocessing: Preprocessing,
        steps: Sequence[Step] = (),
        review: Review | None = None,
    ) -> None:
        """`classes` names the network's outputs."""
        self.classes, self.preprocessing, self.steps, self.review = list(classes), preprocessing, list(steps), review
        self.geometry = self.make_geometry()

    @property
    def calibrator(self) -> Calibrator:
        return self.calibrator_kind(self)

    @property
    def output(self) -> Output:
        return self.output_kind(self)

    # Deciding the task from the sources

    def make_geometry(self) -> Geometry:
        return (Bags if self.preprocessing.takes_scans else WholePictures)(self.preprocessing)

    @classmethod
    def default_settings(cls, dataset: Dataset) -> dict[str, Any]:
        """Return the settings that this task prefers.

        They lie over any preset or recipe, and under what the user gives.
        """
        if not cls.dense and is_scan(dataset.samples[0].images[0]):
            return NO_AUGMENTATION | FOR_BAGS
        return {} if cls.takes_augmentation else NO_AUGMENTATION

    @staticmethod
    def planned_settings(
        sources: Sequence[CachedSample], dataset: Dataset, settings: Settings, fixed: Mapping[str, Any], gpu_bytes: int
    ) -> dict[str, Any]:
        """Return the settings that the sources call for, other than the `fixed` ones."""
        return {}

    @property
    def data_settings(self) -> dict[str, Any]:
        """Return the settings under which other data is to be read for this model."""
        return self.preprocessing.data_settings

    @classmethod
    def from_sources(cls, entries: Sequence[CachedSample], dataset: Dataset, settings: Settings) -> Self:
        preprocessing = cls.preprocessing_of(entries, dataset, settings)
        return cls(cls.classes_of([entry.sample for entry in entries]), preprocessing)

    @classmethod
    def for_given_answers(cls, classes: Sequence[str], preprocessing: Preprocessing) -> Self:
        """Return a task that judges another tool's answers as they are."""
        return cls(classes, preprocessing)

    @staticmethod
    def preprocessing_of(entries: Sequence[CachedSample], dataset: Dataset, settings: Settings) -> Preprocessing:
        model, info = settings.model, entries[0].info
        refuse_settings(model, WINDOW_SETTINGS, "segmentation")
        pictures = Preprocessing.from_sources(entries, dataset, settings.data, model.size)
        if not info.spacing:
            refuse_settings(model, ("dimensions", "slices"), "scans")
            return pictures
        if model.dimensions != 3:
            raise InputError("One answer for a scan takes all of it: leave out model.dimensions.")
        scans = {
            "channels": info.shape[1],
            "modalities": dataset.modalities,
            "spacing": tuple(np.median([e.info.spacing[1:] for e in entries if e.info.spacing], axis=0).tolist()),
            "ct_windows": ct_windows([entry.info for entry in entries], None, dataset, settings.data),
            "windows": Windowing(dimensions=3, slices=model.slices, whole=True),
        }
        return pictures.model_copy(update=scans)

    @classmethod
    def classes_of(cls, samples: Sequence[Sample]) -> list[str]:
        return [cls.name]

    def choose_metric(self, samples: Sequence[Sample], asked: str = "auto") -> str:
        if asked not in ("auto", *self.metrics):
            raise InputError(f"train.metric={asked} is not for {self.name}: choose from {', '.join(self.metrics)}.")
        return self.metrics[0] if asked == "auto" else asked

    def in_words(self) -> str:
        """Say what is to be learned, in words that follow "Learning"."""
        return f"the classes {abridge(self.classes, 10)}"

    def metric_for(self, samples: Sequence[Sample], chosen: str | None) -> str:
        """Return the metric that a model was `chosen` by, unless the labels of these samples do not allow it."""
        return chosen or self.metrics[0]

    # Training

    @abstractmethod
    def target(self, entry: CachedSample, window: Window | None) -> Any: ...

    @abstractmethod
    def make_loss(self, entries: Sequence[CachedSample], settings: TrainSettings) -> nn.Module: ...

    def linear_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return the (N, outputs) logits that a head is fitted to by least squares. NaN is unknown."""
        return targets

    def classes_in(self, entry: CachedSample) -> list[int]:
        """Return the indices of the classes that a source sample holds."""
        return list(range(len(self.classes)))

    def class_counts(self, entries: Sequence[CachedSample]) -> Tensor:
        """Count how many of the entries hold each class, as (domains, classes)."""
        domains = domain_indices(entries)
        counts = np.zeros((domains.max() + 1, len(self.classes)), dtype=np.float32)
        for domain, entry in zip(domains, entries, strict=True):
            counts[domain, self.classes_in(entry)] += 1
        return torch.from_numpy(counts)

    def focus(self, entry: CachedSample, random: np.random.Generator, share: float) -> np.ndarray | None:
        """Return a place that a training window should show, in this share of the calls, and otherwise None."""
        return None

    def example(self, entry: CachedSample, random: np.random.Generator, settings: AugmentSettings) -> tuple[Any, ...]:
        """Return one training input, channels last; its target; and the draws that will augment it."""
        pixels, window = self.geometry.cut(entry, random, lambda: self.focus(entry, random, settings.foreground))
        return pixels, self.target(entry, window), self.geometry.draws(entry, random)

    def object_size(self, entries: Sequence[CachedSample]) -> float | None:
        """Return how large the things in these samples usually appear, where their labels tell."""
        return None

    def with_features_of(self, networks: Sequence[Network], where: torch.device, precision: str = "float32") -> Self:
        """Return the same task on the feature bank, if the backbones are frozen and no step needs a further look."""
        if any(step.looks_again for step in self.steps) or not all(each.architecture.frozen for each in networks):
            return self
        task = copy.copy(self)
        kind = StoredBags if isinstance(self.geometry, Bags) else self.stored_geometry_kind
        task.geometry = kind(
            self.preprocessing, [FeatureBank(e, self.preprocessing, where, precision) for e in networks]
        )
        return task

    # Answering

    @staticmethod
    def activation(logits: Tensor) -> Tensor:
        return logits.softmax(1)

    @property
    def temperature(self) -> float:
        return next((step.value for step in self.steps if isinstance(step, Temperature)), 1.0)

    @property
    def thresholds(self) -> Thresholds | None:
        return next((step for step in self.steps if isinstance(step, Thresholds)), None)

    def steps_at(self, threshold: float | None, positive: str | None) -> list[Step]:
        """Return its steps with the threshold that a user chose, or the class that it is for."""
        if threshold is not None or positive:
            given = "--threshold" if threshold is not None else "train.positive"
            raise InputError(f"{given} is for two classes or several labels, and this is {self.name}: leave it out.")
        return self.steps

    def predictor(self, networks: Sequence[Network]) -> Predictor:
        return Predictor(networks, activation=self.activation, temperature=self.temperature)

    def answer(self, outputs: Iterable[PredictorOutput]) -> Answer:
        """Turn the network's outputs for one sample's slices into its answer."""
        (output,) = outputs
        values, features, style = (e.numpy().copy() for e in (output.probabilities, output.features, output.style))
        slices = [] if output.slices is None else (output.slices[:SHOWN_SLICES] + 1).tolist()
        return Answer(values, features, style, tuple(slices))

    # Scoring

    def reference(self, entry: CachedSample) -> np.ndarray:
        """Return the true answer that a result is compared with."""
        return self.target(entry, None)

    def loss_of(self, result: np.ndarray, reference: np.ndarray) -> float:
        return float(np.abs(result - reference).mean())

    def judge(self, entry: CachedSample, outputs: Iterable[PredictorOutput], slices: slice, thorough: bool) -> Outcome:
        """Compare the outputs for one sample with its label.

        Unless `thorough`, only what selects a checkpoint is needed.
        """
        answer, true = self.answer(outputs), self.reference(entry)
        return Outcome.of(entry, answer, loss=self.loss_of(answer.values, true), result=answer.values, reference=true)

    def assess(
        self, predictor: Predictor, entries: Sequence[CachedSample], *, thorough: bool = True, slices: int | None = None
    ) -> Iterator[Outcome]:
        """Predict and judge prepared entries, on at most `slices` of a scan."""
        entries = self.geometry.at_settled_scales(predictor, entries)
        answered = self.geometry.apply_to_cached(predictor, entries, slices=slices)
        for entry, outputs in zip(entries, answered, strict=True):
            yield self.judge(entry, outputs, some_slices(entry.info, slices), thorough)

    def references(self, outcomes: Sequence[Outcome]) -> np.ndarray:
        return np.array([each.reference for each in outcomes])

    def score(self, outcomes: Sequence[Outcome], metric: str) -> float:
        return METRICS[metric].score(*self.scored(outcomes, metric)[:2])

    def arrays(self, outcomes: Sequence[Outcome]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the results, the references and the patients."""
        results, patients = np.array([each.result for each in outcomes]), np.array([each.patient for each in outcomes])
        return results, self.references(outcomes), patients

    def scored(self, outcomes: Sequence[Outcome], metric: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the `arrays` as this metric takes them, at the task's operating point."""
        return self.arrays(outcomes)

    def decided(self, results: np.ndarray, metric: str) -> np.ndarray:
        """Return a model's own (N, outputs) results as this metric takes them, at the task's operating point."""
        return results

    def detections(self, outcomes: Sequence[Outcome]) -> list[Detection]:
        """Return how well each class or label that has a threshold was found."""
        return []

    def leading_metrics(self, metric: str) -> list[str]:
        """Return the metrics by which groups and models are compared, the main `metric` first."""
        return [metric]

    def are_right(self, outcomes: Sequence[Outcome]) -> np.ndarray:
        """Say for each outcome whether it is right.

        Where no answer is exactly right, all but the worst quarter count as right.
        """
        losses = np.array([each.loss for each in outcomes])
        return losses <= np.quantile(losses, 0.75)

    def estimate(self, outcomes: Sequence[Outcome], metric: str) -> Estimate:
        return METRICS[metric].estimate(*self.scored(outcomes, metric))

    def metrics_of(self, outcomes: Sequence[Outcome]) -> Sequence[str]:
        """Return the metrics that these outcomes' references allow."""
        return self.metrics

    def summarize(self, outcomes: Sequence[Outcome]) -> dict[str, tuple[float, int]]:
        """Return each metric's value and each detail's mean, with the number of samples for which it is defined."""
        values = {metric: self.score(outcomes, metric) for metric in self.metrics_of(outcomes)}
        summary = {metric: (value, 0 if np.isnan(value) else len(outcomes)) for metric, value in values.items()}
        for name in outcomes[0].details:
            defined = [each.details[name] for each in outcomes if not np.isnan(each.details[name])]
            summary[name] = (float(np.mean(defined)) if defined else np.nan, len(defined))
        return summary

    def scores(self, split: str, outcomes: Sequence[Outcome]) -> list[Score]:
        domains = by_domain(outcomes)
        parts = {"": outcomes} | (domains if len(domains) > 1 else {}) if outcomes else {}
        return [
            Score(split=split, domain=domain, metric=metric, value=value, n=n)
            for domain, part in parts.items()
            for metric, (value, n) in self.summarize(part).items()
        ]

    def labels_of(self, entries: Sequence[CachedSample]) -> dict[str, np.ndarray]:
        """Return the targets as questions of yes or no: by name, 1 or 0 for each entry, or NaN where it is unknown."""
        table = np.zeros((len(self.classes), len(entries)))
        for place, entry in enumerate(entries):
            table[self.classes_in(entry), place] = 1
        return dict(zip(self.classes, table, strict=True))

    def doubts(self, outcomes: Sequence[Outcome]) -> list[Doubt]:
        """Return the labels that these outcomes speak against, in any order."""
        return []

    def least_unlabelled(self) -> int:
        """Return the fewest samples of a new site that can guide an adaptation without labels."""
        return max(20, 3 * len(self.classes))

    def labels_to_ask(self) -> int:
        """Return how many samples of a new site a person should be asked to label."""
        return 5 * len(self.classes)

    def notices(self, entries: Sequence[CachedSample]) -> list[str]:
        """Return what to tell the user before scoring these entries."""
        return []


def refuse_settings(model: ModelSettings, names: Iterable[str], purpose: str) -> None:
    for name in names:
        if getattr(model, name) != ModelSettings.model_fields[name].default:
            raise InputError(f"model.{name} is for {purpose}: leave it out for this data.")
