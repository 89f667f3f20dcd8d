"""What every adaptation method works on: a new site's samples, and a model that may be changed for it."""

import copy
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from farfield.adaptation.shift import Shift
from farfield.core.console import progress
from farfield.data.cache import CachedSample
from farfield.data.dataset import Sample
from farfield.models.network import Network
from farfield.models.predictor import Predictor
from farfield.pipeline.card import ModelCard
from farfield.pipeline.model import Model
from farfield.tasks import Task

MOST_SLICES = 16
# Of the time, for one pass over the samples. A network that is trained looks again in each fold.
FROZEN_LOOK, TRAINED_LOOK = 1 / 3, 1 / 15


def shuffled(entries: Iterable[CachedSample]) -> list[CachedSample]:
    return sorted(entries, key=lambda entry: entry.info.digest)


def unlabelled(sample: Sample) -> Sample:
    return sample.without_answers()


@dataclass(frozen=True)
class Features:
    styles: np.ndarray  # (N, k)
    at_heads: list[Tensor]  # for each network that gives one answer a sample, the (N, width) that its head receives


@dataclass
class SiteModel:
    """A model with a site's samples. A change of the heads alone costs no new pass over them."""

    card: ModelCard  # of the parent
    task: Task
    predictor: Predictor
    entries: list[CachedSample]  # without labels, in an order that has nothing to do with them
    labelled: Sequence[CachedSample] = ()
    sources: Sequence[CachedSample] = ()  # labelled, for the methods that go on training on them
    deadline: float = math.inf  # a `time.monotonic()`, by which training must end
    mix: Mapping[str, float] = field(default_factory=dict)  # the classes' shares at the site, as far as they are known
    shifts: Sequence[Shift] = ()  # that its scores were last corrected for
    _seen: dict[str, tuple[np.ndarray, list[Tensor]]] = field(default_factory=dict)  # by digest; copies share it

    @classmethod
    def of(
        cls,
        model: Model,
        entries: Iterable[CachedSample],
        labelled: Iterable[CachedSample] = (),
        sources: Iterable[CachedSample] = (),
        deadline: float = math.inf,
    ) -> Self:
        """Join a copy of the `model` with a site's samples.

        It is a copy because other threads may use the model. The `entries` lose their labels, so that no method sees
        them.
        """
        task = model.on_stored_features().task
        bare = [replace(each, sample=unlabelled(each.sample)) for each in shuffled(entries)[: task.site_samples]]
        ready = task.geometry.prepare(shuffled(sources))
        site = cls(model.card, task, model.module, [], sources=ready, deadline=deadline).copy()
        seconds = site.seconds_left * (FROZEN_LOOK if site.is_frozen else TRAINED_LOOK)
        site.labelled = site._within(seconds, shuffled(labelled), least=2 * task.labels_to_ask())
        site.entries = site._within(seconds, bare, least=task.least_unlabelled())
        return site

    def _within(self, seconds: float, entries: list[CachedSample], least: int) -> list[CachedSample]:
        """Prepare and return the first entries.

        Their number doubles for as long as one pass over them fits in the time.
        """
        if math.isinf(seconds) or len(entries) <= least:
            return self._prepared(entries)
        start, taken = time.monotonic(), list[CachedSample]()
        while not taken or (len(taken) < len(entries) and 2 * (time.monotonic() - start) < seconds):
            taken += self._prepared(entries[len(taken) : max(least, 2 * len(taken))])
            self.read(taken)
        return taken

    def _prepared(self, entries: list[CachedSample]) -> list[CachedSample]:
        """Prepare each entry at the scale at which the model would predict it."""
        geometry, known = self.task.geometry, self.card.familiarity
        return geometry.at_settled_scales(self.predictor, geometry.prepare(entries), known.distances if known else None)

    @property
    def seconds_left(self) -> float:
        return max(0, self.deadline - time.monotonic())

    def given(self, share: float) -> Self:
        """Return the same model, with a share of the time that is left."""
        return replace(self, deadline=time.monotonic() + share * self.seconds_left)

    @property
    def is_frozen(self) -> bool:
        return any(each.architecture.frozen for each in self.networks)

    @property
    def networks(self) -> list[Network]:
        return self.predictor.members

    @property
    def metric(self) -> str:
        return self.task.metric_for([each.sample for each in self.labelled], self.card.metric)

    def copy(self) -> Self:
        """Return a copy that a method may change. Frozen backbones stay shared, and no method changes them."""
        shared: dict[int, Any] = {
            id(each.backbone): each.backbone for each in self.networks if each.architecture.frozen
        }
        return replace(self, predictor=copy.deepcopy(self.predictor, shared))

    def forget_features(self) -> None:
        """Drop the stored features, after a change of something before the heads."""
        self._seen = {}

    @property
    def features(self) -> Features:
        return self.read(self.entries)

    def read(self, entries: Sequence[CachedSample]) -> Features:
        if new := [entry for entry in entries if entry.info.digest not in self._seen]:
            self._look_at(new)
        styles, rows = zip(*(self._seen[entry.info.digest] for entry in entries), strict=True)
        return Features(np.stack(styles), [torch.stack(each) for each in zip(*rows, strict=True)])

    def _look_at(self, entries: Sequence[CachedSample]) -> None:
        received: list[list[Tensor]] = [[] for _ in self.networks if not self.task.dense]
        with ExitStack() as hooks:
            for network, parts in zip(self.networks, received, strict=False):
                hook = network.head.register_forward_pre_hook(lambda _, given, parts=parts: parts.append(given[0]))
                hooks.enter_context(hook)
            outputs = self.task.geometry.apply_to_cached(self.predictor, entries, slices=MOST_SLICES)
            styles = [
                np.mean([each.style.numpy() for each in slices], 0)
                for slices in progress(outputs, "Looking at the site", len(entries))
            ]
        for entry, style, *rows in zip(entries, styles, *(torch.cat(each).float() for each in received), strict=True):
            self._seen[entry.info.digest] = style, rows

    @torch.no_grad()
    def probabilities(self, temperature: float | None = None, entries: Sequence[CachedSample] = ()) -> np.ndarray:
        """Return a classifier's (N, classes) probabilities, by default at its own temperature and for the site."""
        pairs = zip(self.networks, self.read(entries or self.entries).at_heads, strict=True)
        divisor = temperature or self.task.temperature
        return torch.stack([(network.head(each) / divisor).softmax(1) for network, each in pairs]).mean(0).cpu().numpy()
