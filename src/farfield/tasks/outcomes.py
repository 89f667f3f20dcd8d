"""What a model makes of one sample, and how right that was."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from farfield.core.names import natural_order
from farfield.data.cache import CachedSample
from farfield.data.dataset import Sample
from farfield.data.splits import patient_of
from farfield.formats.objects import FoundObjects
from farfield.storage.records import Figure, Stored


@dataclass(frozen=True, slots=True)
class Answer:
    values: np.ndarray  # the task's own: (classes,) probabilities, or (slices, rows, columns) class indices
    features: np.ndarray
    style: np.ndarray
    slices: tuple[int, ...] = ()  # those that mattered most to one answer for a scan, counted from 1
    # For each pixel of a mask, as bytes: the probability of its class in 255ths, and its depth in its object.
    confidence: np.ndarray | None = None
    depth: np.ndarray | None = None
    objects: FoundObjects | None = None  # where another tool has told them apart itself


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a model did on one sample. `result` and `reference` are what the task's metrics take."""

    sample: Sample
    patient: str
    features: np.ndarray
    style: np.ndarray
    loss: float
    result: Any
    reference: Any = None
    details: dict[str, float] = field(default_factory=dict)  # further scores of this sample
    said: Any = None  # another tool's own decision, where no threshold of ours makes it

    @classmethod
    def of(cls, entry: CachedSample, answer: Answer, **findings: Any) -> Self:
        return cls(entry.sample, patient_of(entry), answer.features, answer.style, **findings)


@dataclass(frozen=True, slots=True)
class Doubt:
    """A label with which a model disagrees, although that model had not learned from it."""

    sample: Sample
    label: str
    suggested: str
    score: float  # from 0 to 1; the higher, the likelier a mistake


class Score(Stored):
    split: str
    domain: str  # empty for the split as a whole
    metric: str
    value: Figure
    n: int


def by_domain(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    domains = natural_order(outcome.sample.domain for outcome in outcomes)
    return {domain: [outcome for outcome in outcomes if outcome.sample.domain == domain] for domain in domains}


def have_probabilities(outcomes: Sequence[Outcome]) -> bool:
    """Say whether the outcomes have probabilities, which another tool's bare labels do not."""
    return any(each.said is None or not np.array_equal(each.result, each.result.round()) for each in outcomes)


def feature_norms(outcomes: Sequence[Outcome]) -> dict[str, float]:
    return {
        domain: float(np.mean([np.linalg.norm(outcome.features) for outcome in part]))
        for domain, part in by_domain(outcomes).items()
    }
