"""The forms in which answers leave the program: files, replies, pictures and the form for a person's label."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from farfield.core.errors import InputError
from farfield.data.cache import CachedSample
from farfield.data.dataset import Sample
from farfield.data.decoder import Decoded
from farfield.display.outlines import Outlines
from farfield.display.previews import previews
from farfield.geometry.bags import Bags
from farfield.geometry.base import Image
from farfield.metrics.metric import METRICS, percent
from farfield.metrics.regression import figure
from farfield.models.predictor import Predictor
from farfield.storage.files import write_csv
from farfield.storage.outputs import Guard
from farfield.tasks.label_form import LabelForm
from farfield.tasks.outcomes import Answer, Outcome
from farfield.tasks.steps import Thresholds

if TYPE_CHECKING:
    from farfield.tasks.base import Task

Predictions = Iterable[tuple[Sample, Any]]
OWN_COLUMNS = (
    "path",
    "label",
    "confidence",
    "unfamiliar",
    "review",
    "flagged",
    "slices",
    "domain",
    "reference",
    "patient",
)
SHOWN_SCANS = 4


@dataclass(frozen=True)
class Reading:
    """An answer as the service's page explains it."""

    kinds: Sequence[str] = ()  # by which the page counts and filters its answers
    figure: float | None = None  # by which it sorts them
    flagged: bool = False
    sentences: Sequence[str] = ()
    bars: Sequence[tuple[str, float, float | None]] = ()  # each class, its probability and its threshold
    rows: Sequence[Mapping[str, Any]] = ()  # of a table


class Output(ABC):
    """Turns a task's answers into files, replies and pictures.

    The defaults suit one row of a table for each picture or scan.
    """

    graph_name: ClassVar[str] = "probabilities"  # of an exported graph's output
    run_files: ClassVar[tuple[str, ...]] = ()  # that `illustrate` writes
    usual_out: ClassVar[str] = "predictions.csv"  # what the service gives to `claim`

    def __init__(self, task: "Task") -> None:
        self.task = task

    @abstractmethod
    def prediction(self, sample: Sample, answer: Answer, unfamiliar: bool, decoded: Decoded | None = None) -> Any:
        """Return the dataclass that `Model.predict` gives for a sample."""

    def row(self, prediction: Any) -> dict[str, Any]:
        return asdict(prediction)

    def reply(self, sample: Sample, prediction: Any) -> dict[str, Any]:
        """Return what the service sends as JSON."""
        return self.row(prediction)

    def in_words(self, prediction: Any) -> str:
        """Return the answer in a line, for a page."""
        return ", ".join(f"{name} {cell}" for name, cell in list(self.row(prediction).items())[1:2])

    def reading(self, prediction: Any) -> Reading:
        return Reading()

    @property
    def figure_name(self) -> str | None:
        """Name what a reading's `figure` is."""
        return None

    def how_to_read(self) -> list[str]:
        """Return what holds for all of the model's answers, and so is said once on a page."""
        return []

    def previews(self, pixels: np.ndarray, answer: Answer) -> dict[str, bytes]:
        """Return JPEGs by caption, which show the answer on a sample's (slices, rows, columns, channels)."""
        return previews(pixels, *self.marks(answer, len(pixels)))

    def marks(self, answer: Answer, slices: int) -> tuple[np.ndarray, Outlines | None]:
        """Return how much of the answer lies in each slice, and the mask to outline."""
        weights = np.zeros(slices)
        weights[np.array(answer.slices, int) - 1] = np.arange(len(answer.slices), 0, -1)
        return weights, None

    def directions(self, answer: Answer) -> dict[str, np.ndarray]:
        """Return each heat map of this answer: its name, and the weights of the outputs that it explains."""
        return dict(zip(self.task.classes, np.eye(len(self.task.classes)), strict=True))

    def label_form(self) -> LabelForm:
        return LabelForm("number")

    def steps_after(self) -> list[str]:
        """Describe what `answer` and `prediction` do, in words, for those who deploy without Farfield."""
        return []

    def metadata(self) -> dict[str, str]:
        """Return the same facts by name, for their programs."""
        return {}

    def in_format(self, name: str) -> Self:
        """Return the same output, whose `claim` writes a labelling tool's files."""
        raise InputError(f"--format {name} is for masks, and this model does {self.task.name}: leave it out.")

    def claim(self, out: Path, samples: Sequence[Sample], guard: Guard) -> Callable[[Predictions], None]:
        """Make sure that the samples' predictions may be written to `out`, and return what writes them."""
        if out.is_dir() or out.suffix.lower() != ".csv":
            raise InputError(
                f"This model gives one answer for each sample, and {out} is not a table: give --out predictions.csv."
            )
        guard.claim([out])
        return lambda predictions: write_rows(out, (self.row(prediction) for _, prediction in predictions))

    def outcome_row(self, outcome: Outcome) -> dict[str, Any]:
        answer = Answer(outcome.result, outcome.features, outcome.style)
        row = self.row(self.prediction(outcome.sample, answer, False))
        row = {name: cell for name, cell in row.items() if name not in ("unfamiliar", "review")}
        reference = getattr(outcome.sample, self.task.label_field or self.task.label_column)
        return row | {"domain": outcome.sample.domain, "reference": str(reference)}

    def write_outcomes(self, path: Path, outcomes: Sequence[Outcome]) -> None:
        write_rows(path, map(self.outcome_row, outcomes))

    def answer_and_reference(self, outcome: Outcome) -> tuple[str, str]:
        """Return both in a few words. An answer that has no words, such as a mask, is given by its score."""
        row, metric = self.outcome_row(outcome), METRICS[self.task.metrics[0]]
        said, reference = row.get(self.task.label_column), row.get("reference", "")
        if said is None:
            return f"{metric.title} {metric.text(self.task.score([outcome], metric.name))}", ""
        return (
            (said or "none", reference or "none") if isinstance(said, str) else (figure(said), figure(float(reference)))
        )

    def illustrate(  # noqa: B027 (optional)
        self, folder: Path, predictor: Predictor, entries: Sequence[CachedSample], outcomes: Sequence[Outcome]
    ) -> None:
        """Store the `run_files`, which show the errors on these entries in a benchmark's report."""

    def examples(
        self, predictor: Predictor, entries: Sequence[CachedSample], outcomes: Sequence[Outcome], most: int
    ) -> dict[str, bytes]:
        """Return pictures for a model's page, by their sample's name.

        Here, the slices that mattered in a few unlike scans.
        """
        pictures: dict[str, bytes] = {}
        if isinstance(self.task.geometry, Bags) and most:
            by_answer = np.argsort([each.result[0] for each in outcomes])
            places = np.unique(by_answer[np.linspace(0, len(entries) - 1, SHOWN_SCANS).astype(int)])
            for entry in self.task.preprocessing.prepare([entries[at] for at in places]):
                image = Image(entry.sample.name, entry.info, entry.read())
                shown = self.previews(image.pixels, self.task.answer(*self.task.geometry.apply(predictor, [image])))
                pictures |= {f"{image.name}\n{caption}": jpeg for caption, jpeg in shown.items()}
        return pictures


def how_thresholds_were_set(thresholds: Thresholds, name: str) -> str:
    at = f"The threshold for {name} is {percent(thresholds.values[name])}"
    if thresholds.sensitivity is None:
        return f"{at}."
    aim = f"{at}, which was set to find {100 * thresholds.sensitivity:g}% of the true cases"
    return f"{aim}. There were too few cases to promise that." if name in thresholds.unbacked else f"{aim}."


def as_row(first: dict[str, Any], probabilities: Mapping[str, float], **last: Any) -> dict[str, Any]:
    """Return the cells of a table of predictions. Of the `last`, those that are None get no column."""
    row = dict(first)
    for name, probability in probabilities.items():
        while name in OWN_COLUMNS or name in row:
            name = f"p_{name}"
        row[name] = round(probability, 7)
    row |= {
        name: str(cell).lower() if isinstance(cell, bool) else cell for name, cell in last.items() if cell is not None
    }
    return {name: ";".join(map(str, cell)) if isinstance(cell, tuple) else cell for name, cell in row.items()}


def write_rows(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    """Write the rows as a table. If there is no row, the file stays as it is."""
    if first := next(rows, None):
        write_csv(path, list(first), (list(row.values()) for row in itertools.chain([first], rows)))
