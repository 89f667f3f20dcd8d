"""The task of predicting a number."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from farfield.core.errors import InputError
from farfield.core.settings import Settings, TrainSettings
from farfield.data.cache import CachedSample
from farfield.data.dataset import Dataset, Sample
from farfield.data.decoder import Decoded
from farfield.data.value_scale import ValueScale
from farfield.geometry.base import Window
from farfield.metrics.metric import percent
from farfield.metrics.regression import figure
from farfield.models.network import Network
from farfield.models.predictor import Predictor
from farfield.tasks.base import Task
from farfield.tasks.calibrator import Calibrator
from farfield.tasks.outcomes import Answer, Doubt, Outcome
from farfield.tasks.output import Output, Reading, as_row
from farfield.tasks.steps import Margin, Review, Step, Temperature, with_step

SHARE = 0.9  # of the true values that the intervals are to hold
ANOTHER_SITE = 2  # times the interval within the only source: the most that a second site needed in our data sets
TEMPERATURES = [number / 20 for number in range(20, 7, -1)]


@dataclass(frozen=True)
class ValuePrediction:
    """The number that a model gives for one picture or scan.

    Attributes:
        value: the number, in the unit of the training data.
        low, high: the ends of its interval. None for a model that was trained without validation data.
        unfamiliar: its colours and textures are unlike those of the training sites.
        slices: of a scan, the three that mattered most, counted from 1.

    Example:
        (prediction,) = farfield.load("runs/a/model").predict("x.jpg")
        print(prediction.value, prediction.low, prediction.high)
    """

    path: str
    value: float
    low: float | None
    high: float | None
    unfamiliar: bool = False
    slices: tuple[int, ...] = ()


class RegressionOutput(Output):
    task: "Regression"
    graph_name = "values"

    def prediction(
        self, sample: Sample, answer: Answer, unfamiliar: bool, decoded: Decoded | None = None
    ) -> ValuePrediction:
        value, low, high = answer.values.item(), None, None
        if self.task.margin:
            ends = value + self.task.margin.width * np.array([-1, 1])
            low, high = ends.clip(self.task.scale.least, self.task.scale.most).tolist()
        return ValuePrediction(sample.name, value, low, high, unfamiliar, answer.slices)

    def row(self, prediction: ValuePrediction) -> dict[str, Any]:
        cells = asdict(prediction)
        return as_row(cells, {}, unfamiliar=cells.pop("unfamiliar"), slices=cells.pop("slices") or None)

    def in_words(self, prediction: ValuePrediction) -> str:
        value, *ends = (
            figure(each) for each in (prediction.value, prediction.low, prediction.high) if each is not None
        )
        return f"{value} ({' to '.join(ends)})" if ends else value

    def reading(self, prediction: ValuePrediction) -> Reading:
        return Reading(figure=prediction.value, sentences=self.how_to_read())

    @property
    def figure_name(self) -> str:
        return "value"

    def how_to_read(self) -> list[str]:
        if not self.task.margin:
            return []
        return [
            f"The interval in brackets is meant to hold the true value for {percent(self.task.margin.share)} of "
            "samples like those that the model was tested on. At another site it may hold it less often."
        ]

    def steps_after(self) -> list[str]:
        return (
            [f"The interval runs {self.task.margin.width:.6g} below and above the value."] if self.task.margin else []
        )


class RegressionCalibrator(Calibrator):
    task: "Regression"

    def mean_result(self, results: np.ndarray) -> np.ndarray:
        return self._tempered(results, self.task.temperature)

    def fit(
        self, columns: Sequence[Sequence[Outcome]], accuracy: float, *, one_site: bool
    ) -> tuple[list[Step], Review | None]:
        """Fit a temperature and the interval.

        A penalized head draws its answers toward the mean, which a temperature below 1 undoes.
        """
        results = np.array([[each.result for each in column] for column in columns])
        _, references, patients = self.task.arrays(columns[0])
        temperature = min(TEMPERATURES, key=lambda each: abs(self._tempered(results, each) - references).mean())
        margin = self.cutoffs(self._tempered(results, temperature), references, patients)
        if one_site:
            margin = [
                Margin(width=ANOTHER_SITE * e.width, share=e.share) if isinstance(e, Margin) else e for e in margin
            ]
        return [Temperature(value=temperature), *margin], None

    def cutoffs(self, results: np.ndarray, references: np.ndarray, patients: np.ndarray) -> list[Step]:
        """Fit the interval by split conformal prediction, with patients as its units.

        With fewer than nine, it holds a lower share of the values.
        """
        count = len(set(patients.tolist()))
        share = min(SHARE, count / (count + 1))
        if not count or (share < SHARE and self.task.margin):
            return self.task.steps
        width = np.quantile(abs(results - references), min(1, share * (1 + 1 / count)), method="inverted_cdf")
        return with_step(self.task.steps, Margin(width=width, share=share))

    def remarks(self, outcomes: Sequence[Outcome]) -> list[str]:
        if not (self.task.margin and outcomes):
            return []
        return [
            f"Each prediction has an interval of ±{figure(self.task.margin.width)}, which is meant to hold "
            f"{percent(self.task.margin.share)} of the true values. Here it holds "
            f"{percent(self.task.summarize(outcomes)['coverage'][0])}."
        ]

    def _tempered(self, results: np.ndarray, temperature: float) -> np.ndarray:
        outputs = (results - self.task.scale.mean) / self.task.scale.deviation / temperature
        return _in_units(self.task.scale, torch.from_numpy(outputs)).numpy().mean(0)


class Regression(Task):
    name = "regression"
    metrics = ("mae", "r2")
    label_column = "value"
    output_kind, calibrator_kind = RegressionOutput, RegressionCalibrator
    takes_augmentation = False

    @classmethod
    def from_sources(cls, entries: Sequence[CachedSample], dataset: Dataset, settings: Settings) -> Self:
        if settings.train.sensitivity:
            raise InputError("train.sensitivity is for two classes or several labels: leave it out for a number.")
        samples = [entry.sample for entry in entries]
        classes, preprocessing = cls.classes_of(samples), cls.preprocessing_of(entries, dataset, settings)
        return cls(classes, preprocessing.model_copy(update={"values": ValueScale.of(_values(samples))}))

    @classmethod
    def classes_of(cls, samples: Sequence[Sample]) -> list[str]:
        if len(values := set(_values(samples))) < 2:
            raise InputError(f"The sources hold only the value {min(values):g}: add samples with others.")
        return ["value"]

    @property
    def scale(self) -> ValueScale:
        assert self.preprocessing.values
        return self.preprocessing.values

    @property
    def margin(self) -> Margin | None:
        return next((step for step in self.steps if isinstance(step, Margin)), None)

    def reference(self, entry: CachedSample) -> np.ndarray:
        return np.array([entry.sample.value])

    def target(self, entry: CachedSample, window: Window | None) -> np.ndarray:
        return ((self.reference(entry) - self.scale.mean) / self.scale.deviation).astype(np.float32)

    def make_loss(self, entries: Sequence[CachedSample], settings: TrainSettings) -> nn.Module:
        return nn.HuberLoss()

    def predictor(self, networks: Sequence[Network]) -> Predictor:
        return Predictor(networks, activation=partial(_in_units, self.scale), temperature=self.temperature)

    def summarize(self, outcomes: Sequence[Outcome]) -> dict[str, tuple[float, int]]:
        errors = np.subtract(*self.arrays(outcomes)[:2])
        found = {"bias": errors} | ({"coverage": abs(errors) <= self.margin.width} if self.margin else {})
        return super().summarize(outcomes) | {name: (float(each.mean()), len(each)) for name, each in found.items()}

    def labels_of(self, entries: Sequence[CachedSample]) -> dict[str, np.ndarray]:
        values = np.array(_values([each.sample for each in entries]))
        middle = min(np.median(values), values[values < values.max()].max(initial=values.min()))
        return {
            f"above {figure(middle)}": 1.0 * (values > middle),
            f"at most {figure(middle)}": 1.0 * (values <= middle),
        }

    def doubts(self, outcomes: Sequence[Outcome]) -> list[Doubt]:
        """Return the values that the model doubts. The score is a half for an error of three times the mean error."""
        said, true = (each.ravel() for each in self.arrays(outcomes)[:2])
        errors = abs(said - true)
        scores = errors**2 / (errors**2 + ((3 * errors.mean()) ** 2 or 1))
        return [
            Doubt(each.sample, f"{each.sample.value:.10g}", f"{value:.4g}", score)
            for each, value, score in zip(outcomes, said.tolist(), scores.tolist(), strict=True)
        ]

    def in_words(self) -> str:
        return f"a number, whose mean is {figure(self.scale.mean)},"

    def labels_to_ask(self) -> int:
        return 20


def _values(samples: Sequence[Sample]) -> list[float]:
    return [sample.value for sample in samples if sample.value is not None]


def _in_units(scale: ValueScale, outputs: Tensor) -> Tensor:
    values = scale.mean + scale.deviation * outputs
    return values if scale.least is None else values.clamp(scale.least, scale.most)
