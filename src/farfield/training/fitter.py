"""In place of the loop, for a method that is fitted in one go on a frozen backbone's features."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from farfield.core.settings import AugmentSettings
from farfield.data.cache import CachedSample
from farfield.data.splits import domain_indices
from farfield.functional.random import seeded
from farfield.geometry.base import Window, chunks
from farfield.geometry.stored import StoredGeometry, StoredMaps
from farfield.methods.base import FitContext, Method
from farfield.models.network import Network
from farfield.storage.rows import Rows
from farfield.tasks import Task
from farfield.tasks.outcomes import Outcome, feature_norms
from farfield.training.checkpoint import TrainingState
from farfield.training.loop import Trainer
from farfield.training.selection import Validation


class Fitter(Trainer):
    @property
    def selection_rule(self) -> str:
        return "the one fit"

    def fit(self, checkpoint: Path, title: str, log: Callable[[Validation], None]) -> TrainingState:
        start, (member,), entries = time.monotonic(), self.learner.members, self.sources.train
        predictor = self.task.predictor([member.network]).eval()
        views = StoredViews.of(self.task, entries, self.settings.train.views * len(entries), self.settings.augment)

        def validate() -> tuple[float | None, list[Outcome]]:
            outcomes = list(self.task.assess(predictor, self.sources.val))
            return self.validation_score(outcomes), outcomes

        with seeded(self.seed, "fit"):
            method, loss_of = member.in_charge_of("fit"), self.learner.task_loss
            views.fit(method, member.network, loss_of, score=lambda: self.direction * (validate()[0] or 0))
        some = entries[:: 1 + len(entries) // self.task.style_samples]
        loss = float(np.mean([each.loss for each in self.task.assess(predictor, some, thorough=False)]))
        score, outcomes = validate()
        validation = Validation(
            step=1, train_loss=loss, score=score, feature_norms=feature_norms(outcomes), competes=True
        )
        log(validation)
        return TrainingState(
            step=1, seconds=time.monotonic() - start, history=[validation], best=predictor.state_dict()
        )


@dataclass(frozen=True)
class StoredViews:
    """What a head or a decoder learns from, on disk: a row for each view of each sample."""

    task: Task
    entries: Sequence[CachedSample]
    samples: np.ndarray  # each row's place among the entries
    features: Rows
    targets: Rows
    images: Rows | None  # as bytes, for a decoder

    @classmethod
    def of(cls, task: Task, entries: Sequence[CachedSample], augmented: int, augment: AugmentSettings) -> Self:
        """Every sample as it is, and then so many `augmented` views, going round the samples in their order."""
        geometry, size = task.geometry, task.preprocessing.window
        assert isinstance(geometry, StoredGeometry)
        features, targets, images = Rows(), Rows(), Rows()
        tiles = geometry.tiles(entries) if isinstance(geometry, StoredMaps) else enumerate(entries)
        owners, inputs = zip(*tiles, strict=True)
        count = len(inputs) + augmented * len(inputs) // len(entries)
        for view, start in enumerate(range(0, count, len(inputs))):
            shown = inputs[: count - start]
            geometry.fill(shown, view, augment)
            for some in chunks(shown, 8):
                features.append(geometry.read(some, view, augment)[0])
                wanted = [task.target(entry, Window((slice(None),), list(size), size)) for entry in some]
                if isinstance(geometry, StoredMaps):
                    batch = geometry.view(some, torch.stack(wanted), view, augment)
                    images.append((255 * batch.images).round().byte().numpy())
                    targets.append(batch.labels.short().numpy())
                else:
                    targets.append(np.array(wanted))
        return cls(task, entries, np.resize(owners, count), features, targets, images if len(images) else None)

    @torch.no_grad()
    def fit(
        self,
        method: Method,
        network: Network,
        task_loss: torch.nn.Module | None = None,
        *,
        only: Sequence[int] | None = None,
        score: Callable[[], float] = float,
    ) -> None:
        """Fit the network's head to all the samples, or to `only` some. The `task_loss` may weigh the classes."""
        rows = np.arange(len(self.samples)) if only is None else np.flatnonzero(np.isin(self.samples, only))

        def given(stored: Rows) -> Any:
            return stored.only(rows) if method.reads_in_parts else stored[rows]

        labels = given(self.targets) if self.images else self.targets[rows]
        class_weights = getattr(task_loss, "weights", None)
        weights = np.ones(len(rows)) if class_weights is None else class_weights.cpu().numpy()[labels]
        logits = self.task.linear_targets(labels) if len(labels.shape) == 2 else None
        samples, images = self.samples[rows], given(self.images) if self.images else None
        domains = domain_indices(self.entries)[samples]
        method.fit(FitContext(network, given(self.features), labels, domains, weights, score, images, logits, samples))
