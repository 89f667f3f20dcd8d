"""A classifier's predictions, as objects, rows and pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from farfield.data.cache import CachedSample
from farfield.data.dataset import Sample
from farfield.data.decoder import Decoded
from farfield.display.pictures import thumbnail
from farfield.metrics.metric import percent
from farfield.models.predictor import Predictor
from farfield.storage.files import write_csv
from farfield.tasks.label_form import LabelForm
from farfield.tasks.outcomes import Answer, Outcome
from farfield.tasks.output import Output, Reading, as_row, how_thresholds_were_set

if TYPE_CHECKING:
    from farfield.tasks.classification.task import Classification

CONFUSION_FILE = "confusion.csv"


@dataclass(frozen=True)
class Prediction:
    """What a classifier says of one picture or scan.

    Attributes:
        path: the file, or a name such as "image 1" for a picture in memory.
        label: the most probable class, unless a threshold decides, and `confidence` its probability.
        probabilities: of each class, by name.
        unfamiliar: its colours and textures are unlike those of the training sites.
        review: a person should look at it. None for a model that neither `auto` nor `adapt` made.
        flagged: the positive one of two classes reaches its threshold. None without a threshold.
        slices: of a scan, the three that mattered most, counted from 1.

    Example:
        (prediction,) = farfield.load("runs/a/model").predict("x.jpg")
        print(prediction.label, prediction.confidence)
    """

    path: str
    label: str
    confidence: float
    probabilities: dict[str, float]
    unfamiliar: bool = False
    review: bool | None = None
    flagged: bool | None = None
    slices: tuple[int, ...] = ()


class ClassOutput(Output):
    task: "Classification"
    run_files = (CONFUSION_FILE,)

    def prediction(
        self, sample: Sample, answer: Answer, unfamiliar: bool, decoded: Decoded | None = None
    ) -> Prediction:
        by_class = dict(zip(self.task.classes, answer.values.tolist(), strict=True))
        label = self.task.classes[self.task.decide(answer.values)]
        doubtful = by_class[label] < self.task.review.below if self.task.review else None
        flagged = self._is_flagged(answer)
        return Prediction(sample.name, label, by_class[label], by_class, unfamiliar, doubtful, flagged, answer.slices)

    def _is_flagged(self, answer: Answer) -> bool | None:
        if not self.task.thresholds:
            return None
        limits = self.task.thresholds.values.items()
        return any(float(answer.values[self.task.classes.index(name)]) >= at for name, at in limits)

    def row(self, prediction: Prediction) -> dict[str, Any]:
        row = {"path": prediction.path, "label": prediction.label, "confidence": round(prediction.confidence, 7)}
        marks = {"unfamiliar": prediction.unfamiliar, "review": prediction.review} if self.task.review else {}
        return as_row(
            row, prediction.probabilities, **marks, flagged=prediction.flagged, slices=prediction.slices or None
        )

    def in_words(self, prediction: Prediction) -> str:
        if self._positive:
            chance = percent(prediction.probabilities[self._positive])
            return f"{'Flagged' if prediction.flagged else 'Not flagged'}: {self._positive} {chance}"
        return f"{prediction.label}, with {percent(prediction.confidence)} confidence"

    @property
    def _positive(self) -> str | None:
        """The class that is flagged from a threshold on."""
        return next(iter(self.task.thresholds.values)) if self.task.thresholds else None

    def reading(self, prediction: Prediction) -> Reading:
        thresholds, review, positive = self.task.thresholds, self.task.review, self._positive
        ranked = sorted(prediction.probabilities.items(), key=lambda each: -each[1])
        bars = [(name, chance, thresholds.values.get(name) if thresholds else None) for name, chance in ranked]
        sentences = []
        if thresholds and positive:
            sentences.append(how_thresholds_were_set(thresholds, positive))
            if prediction.flagged != (ranked[0][0] == positive):
                state = "flagged" if prediction.flagged else "not flagged"
                sentences.append(f"That is why it is {state}, although the class '{ranked[0][0]}' is likelier.")
        if review and review.below <= 1 and prediction.review:
            sentences.append(f"It needs review, as the model is less than {percent(review.below)} sure.")
        if not positive:
            return Reading([prediction.label], prediction.confidence, False, sentences, bars)
        kind = "Flagged" if prediction.flagged else "Not flagged"
        return Reading([kind], prediction.probabilities[positive], bool(prediction.flagged), sentences, bars)

    @property
    def figure_name(self) -> str:
        return f"probability of {self._positive}" if self._positive else "confidence"

    def how_to_read(self) -> list[str]:
        thresholds, review, sentences = self.task.thresholds, self.task.review, []
        if thresholds and self._positive:
            rule = f"A sample is flagged if its probability of {self._positive} reaches the threshold."
            sentences.append(f"{rule} {how_thresholds_were_set(thresholds, self._positive)}")
        if review and review.below > 1:
            sentences.append(
                "Have a person review every answer, however confident it is: "
                "no level of confidence was shown to make this model's answers reliable enough."
            )
        return sentences

    def directions(self, answer: Answer) -> dict[str, np.ndarray]:
        """Weigh the answer against the other classes for its heat map, each by how likely it is.

        A flagged class counts as the answer.
        """
        place = int(self.task.decide(answer.values))
        if self._is_flagged(answer):
            place = self.task.classes.index(str(self._positive))
        is_it = np.arange(len(answer.values)) == place
        others = np.where(is_it, 0, answer.values.astype(float) + 1e-30)
        return {self.task.classes[place]: is_it - others / others.sum()}

    def label_form(self) -> LabelForm:
        return LabelForm("one", self.task.classes)

    def steps_after(self) -> list[str]:
        if not (self.task.thresholds and self.task.thresholds.decides):
            return ["Take the likeliest of the classes."]
        positive, other = self.task.classes[self.task.positive], self.task.classes[1 - self.task.positive]
        return [f"Answer {positive} if its probability is at least {self.task.threshold}, and else {other}."]

    def metadata(self) -> dict[str, str]:
        decides = self.task.thresholds and self.task.thresholds.decides
        return {"positive": str(self._positive), "threshold": str(self.task.threshold)} if decides else {}

    def outcome_row(self, outcome: Outcome) -> dict[str, Any]:
        row = super().outcome_row(outcome)
        if outcome.said is not None:
            row |= {"label": self.task.classes[outcome.said], "confidence": round(outcome.result[outcome.said], 7)}
            row.pop("flagged", None)
        return row

    def illustrate(
        self, folder: Path, predictor: Predictor, entries: Sequence[CachedSample], outcomes: Sequence[Outcome]
    ) -> None:
        counts = self.task.counts(outcomes)
        rows = ([name, *row] for name, row in zip(counts.names, counts.confusion.tolist(), strict=True))
        write_csv(folder / CONFUSION_FILE, ["reference", *counts.names], rows)

    def examples(
        self, predictor: Predictor, entries: Sequence[CachedSample], outcomes: Sequence[Outcome], most: int
    ) -> dict[str, bytes]:
        mistakes = self.task.preprocessing.prepare(
            [entries[at] for at in self.task.counts(outcomes).surest_mistakes(most)]
        )
        pictures = {entry.sample.name: thumbnail(entry.read()) for entry in mistakes}
        return pictures | super().examples(predictor, entries, outcomes, most)
