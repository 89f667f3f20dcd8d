"""A network that is trained whole, in the one loop, where the runner computes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from farfield.automl.entrant import Effort, Entrant, Member, megabytes_of, seconds_of
from farfield.automl.plan import Pace
from farfield.data.cache import CachedSample
from farfield.data.splits import Sources, in_canonical_order
from farfield.models.architecture import Precision
from farfield.pipeline.card import is_whole, read_model, write_model
from farfield.study.dry_run import time_a_step
from farfield.study.records import CHECKPOINT_FILE
from farfield.tasks import Task
from farfield.training.assembly import Assembly
from farfield.training.device import Device, explaining_memory

TIMED_STEPS, TIMED_SAMPLES = 12, 8


class TrainedEntrant(Entrant):
    def open(self, precision: Precision | None = None) -> Pace:
        task, count = self.task, len(self.entries)
        first = self.entries[: max(TIMED_SAMPLES, len(self.pool.sites))]
        step, for_one, megabytes = self.runner.call(_measure, self._for(TIMED_STEPS), task, first, self.pool.seed)
        sample = for_one * task.geometry.count_inputs(self.entries) / count
        closing, trying = sample * min(count, 2 * task.style_samples), self._seconds_of_trying(sample)
        return Pace(sample, step=step, answer=sample, trying=trying, closing=closing, megabytes=megabytes)

    def fit(self, effort: Effort, parts: Sequence[Sequence[int]]) -> list[Member]:
        assert effort.steps
        folders, assembly = [self._folder(effort, part) for part in parts], self._for(effort.steps)
        wanted = [
            (assembly, self.task, [self.entries[place] for place in part], self.pool.seed, folder)
            for part, folder in zip(parts, folders, strict=True)
            if not is_whole(folder, None)
        ]
        self.runner.map(_train, wanted)
        models = map(read_model, folders)
        return [Member(card.members[0], self.runner.device.place(each).first) for card, each in models]

    def _for(self, steps: int) -> Assembly:
        train = self.settings.train.model_copy(update={"steps": steps, "epochs": None})
        return replace(self.assembly, settings=self.settings.model_copy(update={"train": train}))


def _measure(
    assembly: Assembly, task: Task, entries: list[CachedSample], seed: int, device: Device
) -> tuple[float, float, float]:
    """Measure the seconds of a step and of one input's prediction, and the network's size."""
    trainer = assembly.trainer(task, Sources(entries, []), seed, device)
    step, predictor = time_a_step(trainer, TIMED_STEPS), task.predictor(trainer.learner.networks).eval()
    inputs = torch.rand(2, *predictor.first.architecture.input_shape)
    with explaining_memory(len(inputs)):
        seconds = min(seconds_of(lambda: predictor.read(inputs)) for _ in range(2))
    return step, seconds / len(inputs), megabytes_of(predictor.first)


def _train(
    assembly: Assembly, task: Task, entries: list[CachedSample], seed: int, folder: Path, device: Device
) -> None:
    trainer = assembly.trainer(task, Sources(in_canonical_order(entries), []), seed, device)
    state = trainer.fit(folder / CHECKPOINT_FILE, f"Training {folder.parent.name}", lambda validation: None)
    card = assembly.card(trainer, sorted({entry.sample.domain for entry in entries}))
    write_model(folder, card, assembly.model(card, state.best, device).module)
    (folder / CHECKPOINT_FILE).unlink(missing_ok=True)
