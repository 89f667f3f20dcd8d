"""A head or a decoder on a frozen backbone: its features go into the bank once, and all its fits read them there."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from safetensors.torch import load, save

from farfield.automl.entrant import Effort, Entrant, Member, megabytes_of, seconds_of
from farfield.automl.plan import Pace
from farfield.core.console import progress
from farfield.core.random import derive_seed
from farfield.core.settings import Settings
from farfield.data.cache import CachedSample
from farfield.functional.random import seeded
from farfield.geometry.base import chunks
from farfield.geometry.stored import StoredGeometry
from farfield.models.architecture import Architecture, Precision
from farfield.models.bank import LARGEST_BATCH, Row
from farfield.models.frozen import frozen_network
from farfield.models.network import Network
from farfield.models.precision_check import CHECKED_PICTURES, fastest_faithful, in_precision
from farfield.pipeline.card import MemberCard
from farfield.storage.files import write_bytes
from farfield.tasks import Task
from farfield.training.device import Device
from farfield.training.fitter import StoredViews

CHUNK_SECONDS = 1.0  # of a worker's share of the samples, between two looks at the clock
TIMED_STEPS = 10
HEAD_SHARE = 0.01  # of a backbone's pass: the time of a head's fit for each row, until one has been measured
HEAD_FILE = "head.safetensors"


@dataclass(frozen=True)
class Backbone:
    """All that a worker needs to compute a candidate's features."""

    task: Task
    architecture: Architecture
    settings: Settings

    def network(self, seed: int = 0) -> Network:
        return frozen_network(self.architecture, self.settings.model.weights, seed=seed).eval()

    def on_the_bank(self, network: Network, device: Device) -> tuple[Task, StoredGeometry]:
        task = self.task.with_features_of([network], device.where)
        assert isinstance(task.geometry, StoredGeometry)
        return task, task.geometry

    def measure(self, entries: list[CachedSample], wanted: Precision | None, device: Device) -> tuple[Precision, float]:
        """Choose the backbone's precision, and return it with the seconds that one sample takes."""
        network, entries = self.network().to(device.where), self.task.geometry.prepare(entries)
        images = self.on_the_bank(network, device)[1].pictures(entries).to(device.where)
        precision = wanted or fastest_faithful(network, images)
        predictor = self.task.predictor([in_precision(network, precision).to(device.where)]).eval()
        return precision, min(seconds_of(lambda: predictor.read(images[:1])) for _ in range(2))

    def compute(self, entries: list[CachedSample], view: int, device: Device) -> Row:
        geometry = self.on_the_bank(self.network(), device)[1]
        return geometry.read(self.task.geometry.prepare(entries), view, self.settings.augment)


class FrozenEntrant(Entrant):
    _views: tuple[Effort, StoredViews] | None = None

    def open(self, precision: Precision | None = None) -> Pace:
        backbone = Backbone(self.task, self.assembly.architecture(self.task), self.settings)
        asked = self.pool.planner.request.given.get("train.precision", "auto")
        precision = precision or (None if asked == "auto" else "bfloat16" if asked == "bfloat16" else "float32")
        first = self.entries[:CHECKED_PICTURES]
        self.precision, sample = self.runner.call(backbone.measure, first, precision)
        self._backbone = replace(
            backbone, architecture=backbone.architecture.model_copy(update={"precision": self.precision})
        )
        self._network = self._backbone.network()
        self.stored_task, self.geometry = self._backbone.on_the_bank(self._network, self.runner.device)
        self._chunk = min(LARGEST_BATCH, math.ceil(CHUNK_SECONDS / max(sample, 1e-6)))
        pace = Pace(sample, sample / self.runner.width, HEAD_SHARE * sample, megabytes=megabytes_of(self._network))
        return self._with_a_timed_fit(pace, first) if self.candidate.steps else pace

    def _with_a_timed_fit(self, pace: Pace, entries: list[CachedSample]) -> Pace:
        self.fill(len(entries), 0)
        start, views = time.perf_counter(), StoredViews.of(self.stored_task, entries, 0, self.settings.augment)
        row = (time.perf_counter() - start) / len(entries)
        predictor = self.task.predictor([self._fitted(views, 1, None)]).eval()  # this also warms up
        step = seconds_of(lambda: self._fitted(views, TIMED_STEPS, None)) / TIMED_STEPS
        answer = seconds_of(lambda: list(self.stored_task.assess(predictor, entries))) / len(entries)
        closing, trying = (
            answer * min(len(self.entries), 2 * self.task.style_samples),
            self._seconds_of_trying(pace.sample),
        )
        return replace(pace, row=row, step=step, answer=answer, trying=trying, closing=closing)

    def missing(self, count: int) -> list[int]:
        """Count, for each view, how many of the first samples the bank lacks."""
        return [len(self._missing(count, view)) for view in range(1 + self.settings.train.views)]

    def _missing(self, count: int, view: int) -> list[CachedSample]:
        return self.geometry.missing(self.entries[:count], view, self.settings.augment)

    def banked(self, count: int, view: int) -> int:
        """Count how many of the line's first `count` samples the bank has in this view, without a gap."""
        missing = self._missing(count, view)
        return next(place for place, entry in enumerate(self.entries) if entry is missing[0]) if missing else count

    def fill(self, count: int, view: int, seconds: float = math.inf) -> float | None:
        """Put a view of the first samples into the bank until the time is out. It returns the seconds for each."""
        start, done, runner = time.monotonic(), 0, self.runner
        missing = self._missing(count, view)
        title = f"Features for {self.candidate.name}" + (f", view {view}" if view else "")
        for some in chunks(progress(missing, title, len(missing)), self._chunk * runner.width):
            parts = list(chunks(some, self._chunk))
            for part, rows in zip(
                parts, runner.map(self._backbone.compute, [(each, view) for each in parts]), strict=True
            ):
                self.geometry.keep(part, view, self.settings.augment, rows)
            done += len(some)
            if time.monotonic() - start >= seconds:
                break
        return (time.monotonic() - start) / done if done else None

    def effort(self, pictures: int, steps: int | None) -> Effort:
        """Return the effort of a fit that uses all the views in the bank, up to the first that it lacks."""
        count, views = self.pool.count(pictures), 0
        for view in range(1, 1 + self.settings.train.views):
            views += (banked := self.banked(count, view))
            if banked < count:
                break
        return Effort(pictures=pictures, views=views, steps=steps, precision=self.precision)

    def fit(self, effort: Effort, parts: Sequence[Sequence[int]]) -> list[Member]:
        networks = (self._kept_or_fitted(effort, part) for part in parts)
        return [Member(MemberCard(architecture=each.architecture), each) for each in networks]

    def _kept_or_fitted(self, effort: Effort, part: Sequence[int]) -> Network:
        """Load an earlier fit, or fit anew. A linear head is always fitted anew, which is quicker than finding it."""
        file = self._folder(effort, part) / HEAD_FILE if effort.steps else None
        if file and file.is_file():
            network = self._backbone.network().to(self.runner.device.where)
            network.head.load_state_dict(load(file.read_bytes()))
            return network
        network = self._fitted(self._views_for(effort), effort.steps, part)
        if file:
            write_bytes(file, save({key: each.cpu().contiguous() for key, each in network.head.state_dict().items()}))
        return network

    def _views_for(self, effort: Effort) -> StoredViews:
        wanted, entries = effort.model_copy(update={"steps": None}), self.entries[: self.pool.count(effort.pictures)]
        if not self._views or self._views[0] != wanted:
            augmented = self.settings.train.views * len(entries) if effort.views is None else effort.views
            self._views = wanted, StoredViews.of(self.stored_task, entries, augmented, self.settings.augment)
        return self._views[1]

    @torch.no_grad()
    def _fitted(self, views: StoredViews, steps: int | None, part: Sequence[int] | None) -> Network:
        (kind,), seed = self.assembly.combination.methods, self.pool.seed
        method = kind(kind.Settings(**self.settings.methods.get(kind.name, {}) | ({"steps": steps} if steps else {})))
        network = self._backbone.network(derive_seed(seed, "network", 0)).to(self.runner.device.where)
        taught = views.entries if part is None else [views.entries[place] for place in part]
        with seeded(seed, "fit", self.candidate.name):
            views.fit(method, network, self.task.make_loss(taught, self.settings.train), only=part)
        return network.eval()
