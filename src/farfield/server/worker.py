"""The one thread that runs the model. Requests take turns, and those that wait at the same time share a batch."""

import base64
import contextlib
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from farfield.adaptation.findings import Findings, kept_of
from farfield.core.console import say
from farfield.data.dataset import Sample
from farfield.data.decoder import Decoded
from farfield.geometry.base import SCORING_BATCH
from farfield.pipeline.model import Model
from farfield.server.meters import Meters
from farfield.server.uploads import Upload
from farfield.tasks.outcomes import Answer

Item = dict[str, Any]
Extra = Callable[[Model, Sample, Decoded, Answer, Any], Item]  # the last argument is the prediction
PIXELS_A_TURN = 20_000_000  # a larger sample has a turn to itself


@dataclass(eq=False)
class Job:
    """A request's samples. Once it is `abandoned`, it is `done` as soon as the worker has let go of its files."""

    model: Model
    left: deque[Upload]
    for_page: Extra | None = None
    is_repeat: bool = False  # its samples have been counted already
    abandoned: bool = False
    items: list[Item] = field(default_factory=list)
    done: Future[None] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.done.set_running_or_notify_cancel()  # so that only the worker ends it


class Abandoned(BaseException):
    """Nobody waits for the batch that is running."""


def failure(name: str, cause: str, status: int = 422) -> Item:
    return {"path": name, "error": cause, "status": status}


def status_of(item: Item) -> int:
    """A class may be called `error` too, but has a number there."""
    return item["status"] if isinstance(item.get("error"), str) else 200


class Worker:
    def __init__(self, model: Model, recent: int, meters: Meters) -> None:
        self.model, self.meters = model, meters
        self.waiting, self.thread = deque[Job](), ThreadPoolExecutor(1)
        self.latest = deque[tuple[np.ndarray, np.ndarray, np.ndarray | None]](maxlen=recent)

    def submit(self, job: Job) -> None:
        self.waiting.append(job)
        self.thread.submit(self._work)

    def use(self, model: Model) -> None:
        """Answer with another model from the next request on. What /drift knew was of the one before."""

        def change() -> None:
            self.model = model
            self.latest.clear()

        self.thread.submit(change).result()

    def drift(self) -> dict[str, Any]:
        """What `check` finds in the latest inputs, of which only statistics are kept."""
        if not (latest := self.latest.copy()):
            return {"samples": 0, "unfamiliar_site": None, "shift": None, "verdict": ["No input has arrived yet."]}
        styles, features, values = zip(*latest, strict=True)
        probabilities = None if values[0] is None else np.stack(values)
        patients = np.arange(len(latest))
        return Findings(self.model.card, np.stack(styles), np.stack(features), patients, probabilities).summary()

    def _work(self) -> None:
        turn = self._next_turn()
        with contextlib.suppress(Abandoned):
            items = self._answer([(job, sample) for job, samples in turn.items() for sample in samples])
            for job, samples in turn.items():
                job.items += [items[id(sample)] for sample in samples]
        for job in turn:
            if job.left and not job.abandoned:
                self.submit(job)
            else:
                job.done.set_result(None)

    def _next_turn(self) -> dict[Job, list[Sample]]:
        """A batch from the requests that have waited longest."""
        turn: dict[Job, list[Sample]] = {}
        sizes: list[int] = []

        def has_room(job: Job) -> bool:
            fits = len(sizes) < SCORING_BATCH and sum(sizes) + job.left[0].pixels <= PIXELS_A_TURN
            return not sizes or (fits and all(other.model is job.model for other in turn))

        while self.waiting and (not self.waiting[0].left or has_room(self.waiting[0])):
            turn[job := self.waiting.popleft()] = []
            while job.left and not job.abandoned and has_room(job):
                upload = job.left.popleft()
                turn[job].append(upload.sample)
                sizes.append(upload.pixels)
        return turn

    def _answer(self, batch: list[tuple[Job, Sample]]) -> dict[int, Item]:
        """By each sample's identity. After an unforeseen fault each is tried alone, so that it fails no other."""
        if not batch:
            return {}
        model, items = batch[0][0].model, dict[int, Item]()
        samples, jobs = [sample for _, sample in batch], {id(sample): job for job, sample in batch}
        self.meters.batches.observe(len(samples))

        def refuse(sample: Sample, cause: str, status: int = 422) -> None:
            items[id(sample)] = failure(sample.name, cause, status)

        def stop_if_abandoned() -> None:
            if all(job.abandoned for job in jobs.values()):
                raise Abandoned

        try:
            for sample, decoded, answer in model.run(samples, refuse, stop_if_abandoned):
                job = jobs[id(sample)]
                item = items[id(sample)] = _item(model, sample, decoded, answer, job.for_page)
                if model is self.model and not job.is_repeat:
                    self.meters.unfamiliar.inc(bool(item["unfamiliar"]))
                    self.latest.append(kept_of(answer, model.task))
        except Exception as error:
            if len(samples) == 1:
                kind = type(error).__name__  # its message may hold a file's name, and stays out of the log
                say("".join([*traceback.format_tb(error.__traceback__), kind]))
                refuse(samples[0], f"Farfield failed on this file ({kind}: {error}).", 500)
        for job, sample in batch:
            if id(sample) not in items:
                items |= self._answer([(job, sample)])
        return items


def _item(model: Model, sample: Sample, decoded: Decoded, answer: Answer, for_page: Extra | None) -> Item:
    output, unfamiliar = model.task.output, model.is_unfamiliar(answer)
    prediction = output.prediction(sample, answer, unfamiliar, decoded)
    item = {
        name: base64.b64encode(value).decode() if isinstance(value, bytes) else value
        for name, value in output.reply(sample, prediction).items()
    }
    item["unfamiliar"] = unfamiliar
    if "review" in item:
        item["review"] = prediction.review
    if decoded.info.notes:
        item["input_notes"] = decoded.info.notes
    if for_page:
        item["for_page"] = for_page(model, sample, decoded, answer, prediction)
    return item
