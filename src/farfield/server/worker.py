"""The one thread that runs the model. Requests that wait for it at the same time share a batch."""

import base64
import traceback
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from farfield.adaptation.findings import Findings, kept_of
from farfield.core.console import say
from farfield.data.dataset import Sample
from farfield.data.decoder import Decoded
from farfield.display.html import data_uri
from farfield.geometry.base import SCORING_BATCH
from farfield.pipeline.model import Model
from farfield.server.meters import Meters
from farfield.tasks.outcomes import Answer

Item = dict[str, Any]


@dataclass(frozen=True)
class Job:
    samples: Sequence[Sample]
    for_page: bool
    done: Future[list[Item]] = field(default_factory=Future)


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

    def submit(self, samples: Sequence[Sample], for_page: bool) -> Future[list[Item]]:
        job = Job(samples, for_page)
        self.waiting.append(job)
        self.thread.submit(self._work)
        return job.done

    def use(self, model: Model) -> None:
        """Answer with another model from the next batch on. What /drift knew was of the one before."""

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
        jobs: list[Job] = []
        while self.waiting and sum(len(job.samples) for job in jobs) < SCORING_BATCH:
            job = self.waiting.popleft()
            if job.done.set_running_or_notify_cancel():
                jobs.append(job)
        items = self._answer([sample for job in jobs for sample in job.samples], jobs)
        for job in jobs:
            job.done.set_result([items[id(sample)] for sample in job.samples])

    def _answer(self, samples: list[Sample], jobs: list[Job]) -> dict[int, Item]:
        """By each sample's identity. After an unforeseen fault each is tried alone, so that it fails no other."""
        if not samples:
            return {}
        items: dict[int, Item] = {}
        for_page = {id(sample) for job in jobs if job.for_page for sample in job.samples}
        self.meters.batches.observe(len(samples))

        def refuse(sample: Sample, cause: str, status: int = 422) -> None:
            items[id(sample)] = failure(sample.name, cause, status)

        try:
            for sample, decoded, answer in self.model.run(samples, refuse):
                items[id(sample)] = self._item(sample, decoded, answer, id(sample) in for_page)
                self.latest.append(kept_of(answer, self.model.task))
        except Exception as error:
            if len(samples) == 1:
                kind = type(error).__name__  # its message may hold a file's name, and stays out of the log
                say("".join([*traceback.format_tb(error.__traceback__), kind]))
                refuse(samples[0], f"Farfield failed on this file ({kind}: {error}).", 500)
        for sample in samples:
            if id(sample) not in items:
                items |= self._answer([sample], jobs)
        return items

    def _item(self, sample: Sample, decoded: Decoded, answer: Answer, for_page: bool) -> Item:
        task, unfamiliar = self.model.task, self.model.is_unfamiliar(answer)
        prediction = task.output.prediction(sample, answer, unfamiliar, decoded)
        item = {
            name: base64.b64encode(value).decode() if isinstance(value, bytes) else value
            for name, value in task.output.reply(sample, prediction).items()
        }
        item["unfamiliar"] = unfamiliar
        if "review" in item:
            item["review"] = prediction.review
        if decoded.info.notes:
            item["input_notes"] = decoded.info.notes
        if for_page:
            previews = self.model.previews(sample, decoded, answer).items()
            pictures = [(caption, data_uri(jpeg, "jpeg")) for caption, jpeg in previews]
            item["for_page"] = {"words": task.output.in_words(prediction), "pictures": pictures}
        self.meters.unfamiliar.inc(bool(unfamiliar))
        return item
