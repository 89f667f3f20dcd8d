"""The clock, and how long a candidate's work takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from farfield.data.splits import Sources
from farfield.models.bank import view_precision
from farfield.study.dry_run import TRIED_SAMPLES, time_a_step
from farfield.study.trial import Trial
from farfield.training.device import Device

TIMED_INPUTS, TIMED_STEPS = 4, 4
LOWER_PRECISION = 0.7  # of the time of a pass in float32
SETTING_UP = 2.0  # seconds of a trial besides its work


@dataclass
class Clock:
    started: float  # a `time.time()`
    seconds: float
    downloading: float = 0.0

    @property
    def used(self) -> float:
        return time.time() - self.started - self.downloading

    @property
    def left(self) -> float:
        return self.seconds - self.used

    @contextmanager
    def stopped(self) -> Iterator[None]:
        start = time.time()
        try:
            yield
        finally:
            self.downloading += time.time() - start


@dataclass(frozen=True)
class Pace:
    """Seconds where the candidate runs."""

    sample: float  # to predict one
    views: float  # passes of each sample through a frozen backbone, in the time of a plain one
    step: float
    validation: float  # of a whole run, for each sample that it is given
    batch_size: int
    megabytes: float

    def trial(self, steps: int, samples: int, scored: float = 0) -> float:
        """Of a network that is trained."""
        scored += 6 * min(scored, TRIED_SAMPLES)  # the steps after the network and the adaptation methods are tried
        return SETTING_UP + self.step * steps + self.validation * samples + self.sample * scored


def measure_pace(trial: Trial, device: Device) -> Pace:
    (task, sources), settings, entries = trial.split(), trial.settings, trial.data.entries
    one_of_each_domain = list({entry.sample.domain: entry for entry in sources.train}.values())
    trainer = trial.assembly.trainer(task, Sources(one_of_each_domain, []), trial.spec.seed, device)
    step = 0 if settings.model.frozen else time_a_step(trainer, TIMED_STEPS)
    predictor, count = task.predictor(trainer.learner.networks).eval(), TIMED_INPUTS if device.kind == "cpu" else 32
    for size in (1, count):  # the first warms up
        start = time.perf_counter()
        predictor.read(torch.rand(size, *predictor.first.architecture.input_shape))
    seconds = (time.perf_counter() - start) / count / len(entries)
    whole = seconds * task.geometry.count_inputs(entries)
    validation = 2 * settings.data.val_share * whole
    megabytes = sum(each.nbytes for each in predictor.state_dict().values()) / 1e6
    passes = 1 + settings.train.views * (1 if view_precision(device.where) == "float32" else LOWER_PRECISION)
    return Pace(whole, passes, step, validation, settings.train.batch_size, megabytes)
