"""How a new site looks to a model, with no labels and no training data."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from farfield.adaptation.centring import site_shifts
from farfield.adaptation.prototypes import prototype_head
from farfield.adaptation.to_label import labels_to_pin
from farfield.core.random import stream
from farfield.metrics.intervals import score_interval
from farfield.metrics.metric import METRICS, percent
from farfield.pipeline.card import ModelCard
from farfield.pipeline.familiarity import LEAST_PATIENTS
from farfield.tasks import Task
from farfield.tasks.outcomes import Answer
from farfield.tasks.source_statistics import SourceStatistics, logits, predicted_shares

FEW_SAMPLES = 10
LEAST_VALIDATION = 30
LEAST_FOR_PROTOTYPES, MOST_FOR_PROTOTYPES = 20, 1000
WORTH_ADAPTING = 0.05  # of the answers
WIDEST_RANGE = 0.5
SHIFT_BELOW, SHIFT_ABOVE = 0.2, 0.1  # what an unfamiliar site adds to the range; docs/results.md has the errors


def shares_by_class(card: ModelCard, probabilities: np.ndarray) -> dict[str, float]:
    return dict(zip(card.classes, predicted_shares(probabilities).tolist(), strict=True))


def kept_of(answer: Answer, task: Task) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return what `check` keeps of an answer: the style, the features and a classifier's probabilities.

    Masks would fill the memory.
    """
    return answer.style, answer.features, answer.values if task.single_label else None


def _on_change(share: float) -> str:
    return (
        f"The model's scores seem to have shifted here. `farfield adapt` corrects that without labels, which would "
        f"change about {percent(share)} of the answers."
    )


def site_shift(card: ModelCard, styles: np.ndarray, patients: np.ndarray) -> float | None:
    """Measure how far the site's average style lies from the sources'.

    A patient's samples are alike, so each patient counts once.
    """
    if card.familiarity is None:
        return None
    places = np.unique(patients, return_inverse=True)[1]
    totals = np.zeros((places.max() + 1, styles.shape[1]))
    np.add.at(totals, places, styles)
    return card.familiarity.site_shift(totals / np.bincount(places)[:, None], card.make_task().style_samples)


@dataclass(frozen=True)
class Findings:
    card: ModelCard
    styles: np.ndarray  # (N, k)
    features: np.ndarray  # (N, width)
    patients: np.ndarray  # (N,) keys
    probabilities: np.ndarray | None = None  # (N, classes) of a classifier

    @functools.cached_property
    def shift(self) -> float | None:
        return site_shift(self.card, self.styles, self.patients)

    @property
    def distances(self) -> np.ndarray | None:
        """Each sample's distance from the sources' style, on a scale on which 99% of validation samples are below 1.

        For a model without that threshold, the distances only rank the samples.
        """
        known = self.card.familiarity
        return known.distances(self.styles) / (known.threshold or 1) if known else None

    @functools.cached_property
    def unfamiliar_samples(self) -> int | None:
        known = self.card.familiarity
        if known is None or known.threshold is None:
            return None
        return int((known.distances(self.styles) > known.threshold).sum())

    def summary(self) -> dict[str, Any]:
        sources, verdict = self.card.source_statistics, self.card.verdict
        found: dict[str, Any] = {
            "samples": len(self.styles),
            "model_works": verdict.score.works if verdict else None,
            "unfamiliar_site": self.unfamiliar_site,
            "shift": self.shift,
            "unfamiliar_samples": self.unfamiliar_samples,
        }
        sentences = self._on_style()
        if verdict:
            here = " It may do much worse here." if verdict.score.works and found["unfamiliar_site"] else ""
            sentences.insert(len(sentences) if verdict.score.works else 0, f"{verdict}{here}")
        else:
            sentences.append("The model has no score of its own, so how well it works is not known.")
        if self.probabilities is not None:
            expected, sentence = self.expected_accuracy(self.probabilities)
            change = self.would_change(self.probabilities)
            sentences += [*([_on_change(change)] if change >= WORTH_ADAPTING else []), sentence]
            found |= {
                "adapt_would_change": change,
                "expected_accuracy": expected[0] if expected else None,
                "expected_range": expected[1:] if expected else None,
                "source_accuracy": sources.accuracy if sources else None,
                "predicted": shares_by_class(self.card, self.probabilities),
                "source_predicted": dict(zip(self.card.classes, sources.shares, strict=True)) if sources else None,
            }
        pin = None
        if METRICS[self.card.metric or self.card.make_task().metrics[0]].perfect == 1:  # other scores have a unit
            pin = labels_to_pin(found.get("expected_range"), len(self.styles))
            sentences.append(
                f"Labelling {pin:,} of these samples at random would tell the score on all {len(self.styles):,} to "
                "within five points."
                if pin < len(self.styles)
                else "To measure the score, label every sample here, though so few say little about the site's others."
            )
        return found | {"labels_for_five_points": pin, "verdict": sentences}

    def would_change(self, probabilities: np.ndarray) -> float:
        """Return the share of the answers that `adapt` would change by calibrating the site."""
        if not self.unfamiliar_site or len(probabilities) < self.card.make_task().least_unlabelled():
            return 0.0
        scores = logits(probabilities)
        (shift,) = site_shifts(self.card, scores, {})
        return float(np.mean((scores - shift.offset).argmax(1) != scores.argmax(1)))

    def expected_accuracy(self, probabilities: np.ndarray) -> tuple[list[float] | None, str]:
        """Estimate the accuracy here. Return it with the ends of its range, or None, and a sentence that says so."""
        sources, unknown = self.card.source_statistics, "Its accuracy here is unknown"
        if self.card.verdict and not self.card.verdict.score.works:
            return None, f"{unknown}: the confidence of a model that is not shown to work says nothing."
        if not sources or sources.samples < LEAST_VALIDATION:
            return None, f"{unknown}: that takes a model that was tested on {LEAST_VALIDATION} samples or more."
        value, low, high = self._thresholded(probabilities, sources)
        counts = f"{sources.samples:,} validation samples and these {len(probabilities):,}"
        chance = math.sqrt((len(sources.shares) - 1) * (1 / sources.samples + 1 / len(probabilities))) / 2
        if (most := np.minimum(predicted_shares(probabilities), sources.shares).sum()) + chance < value:
            mix = "if each class is as common here as in training"
            return None, f"{unknown}: {mix}, at most {percent(most)} of these answers can be right."
        if high - low > WIDEST_RANGE:
            return None, f"{unknown}: the confidence on {counts} leaves too wide a range."
        expect = f"Expect an accuracy of about {percent(value)} ({percent(low)} to {percent(high)}, from {counts})."
        return [value, low, high], expect

    def _thresholded(self, probabilities: np.ndarray, sources: SourceStatistics) -> tuple[float, float, float]:
        """Return the share of the answers that reach the sources' threshold of confidence (Garg et al., ICLR 2022).

        At an unfamiliar site a model is often sure and wrong. There the site's own prototypes must agree too,
        and the range is wider: the accuracy may have fallen twice as far as the confidence shows.
        """
        assert sources.accuracy is not None and sources.threshold and sources.threshold_range
        confidence, unfamiliar = probabilities.max(1), (self.shift or 0) > 1
        counted = confidence
        if unfamiliar and len(confidence) >= LEAST_FOR_PROTOTYPES:
            some = stream("estimate").permutation(len(confidence))[:MOST_FOR_PROTOTYPES]
            weight, bias = prototype_head(self.features[some], probabilities[some])
            counted = np.where((self.features @ weight.T + bias).argmax(1) == probabilities.argmax(1), confidence, 0)
        value, low, high = score_interval(counted >= sources.threshold, None, self.patients)
        lenient, strict = sources.threshold_range
        fall, rise = (max(SHIFT_BELOW, sources.accuracy - value), SHIFT_ABOVE) if unfamiliar else (0, 0)
        below = math.hypot(value - low, value - np.mean(counted >= strict), fall)
        above = math.hypot(high - value, np.mean(confidence >= lenient) - value, rise)
        return value, max(0, value - below), min(1, value + above)

    @property
    def unfamiliar_site(self) -> bool | None:
        """Whether the site's average style differs from the sources'.

        It is None where no difference shows, but either side has too few patients to show any but a large one.
        """
        if self.shift is not None and self.shift > 1:
            return True
        return None if self.unfamiliar_samples is None or len(set(self.patients.tolist())) < FEW_SAMPLES else False

    def _on_style(self) -> list[str]:
        """Say how the site's style compares with the sources'.

        The first sentence weighs both the site's average and its single samples, so that neither contradicts it.
        """
        if self.card.familiarity is None:
            return ["This model cannot tell whether the site is unfamiliar, as it was trained without validation data."]
        adapted = self.card.adaptation and self.card.adaptation.method
        known = "the site that the model was adapted to" if adapted else "the model's training sites"
        total, strange = len(self.styles), self.unfamiliar_samples
        if self.unfamiliar_site:
            first = f"This site differs from {known}."
        elif self.unfamiliar_site is None or strange is None:
            few = "the model learned from" if strange is None else "it has"
            first = f"It is not known whether this site differs from {known}, as {few} too few samples or patients."
        elif stats.binom.sf(strange - 1, total, 1 / LEAST_PATIENTS) < 0.05:  # more than a threshold's false alarms
            first = f"Part of this site differs from {known}, though its average does not."
        else:
            first = f"This site looks like {known}."
        average = f"Its average colour and texture differ {self.shift:.1f} times as much as chance would explain."
        if f"{self.shift:.1f}" == "1.0":
            side = "beyond" if self.unfamiliar_site else "within"
            average = f"The difference in its average colour and texture is just {side} what chance would explain."
        if strange is None:
            single = f"The model cannot judge single samples, which takes {LEAST_PATIENTS} training patients."
        else:
            single = f"Taken one by one, {strange:,} of {total:,} samples {'is' if strange == 1 else 'are'} unfamiliar"
            subtle = self.unfamiliar_site and strange < total / 2
            single += ": a difference can be too small to show in one sample." if subtle else "."
        sentences = [first, f"{average} {single}"]
        if not self.card.familiarity.sources:
            sentences.append("This older model knows only its sources' average, from which one source may differ too.")
        return sentences
