"""The models that were adapted to the labels, one folder a round, and which model is in use."""

import re
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from farfield.adaptation.to_label import MANIFEST
from farfield.api.site import adapt
from farfield.core.console import say, warn
from farfield.core.errors import InputError, RunError
from farfield.metrics.metric import Estimate
from farfield.pipeline.card import CARD
from farfield.pipeline.model import Model
from farfield.server.label_table import now
from farfield.storage.records import Record

FOLDER = re.compile(r"adapted(?:-([2-9]|[1-9]\d+))?")
ROUND, IN_USE = "round.json", "in-use.json"
PARENT = 0  # in place of a round's number


class Round(Record):
    time: str
    labels: int
    verdict: list[str]
    before: Estimate | None
    after: Estimate | None


class InUse(Record):
    round: int
    parent: str | None  # its digest, as the choice does not hold when another model is served


class Rounds:
    """Each round starts from the parent, with all labels. A model that had learned some could not be scored on them."""

    def __init__(self, parent: Model, out: Path, load: Callable[[Path], Model]) -> None:
        self.parent, self.out, self.load = parent, out, load
        self.model, self.in_use = parent, PARENT
        self.thread, self.running, self.failure = ThreadPoolExecutor(1), Future[None](), ""
        self.running.set_result(None)
        if (chosen := InUse.find(out / IN_USE)) and chosen.round and chosen.parent == parent.card.digest:
            try:
                self.use(chosen.round)
                say(f"Round {chosen.round} answers in place of {parent}, as was chosen on the labelling page.")
            except InputError as error:
                warn(f"{parent} answers in place of the model that was chosen. {error}")

    def folder(self, number: int) -> Path:
        return self.out / ("adapted" if number == 1 else f"adapted-{number}")

    def finished(self) -> dict[int, Round | None]:
        """By number, the latest first. Release 0.3 left a model and no record of its round."""
        names = (FOLDER.fullmatch(card.parts[-3]) for card in self.out.glob(f"adapted*/model/{CARD}"))
        numbers = sorted((int(name[1] or 1) for name in names if name), reverse=True)
        return {number: Round.find(self.folder(number) / ROUND) for number in numbers}

    def use(self, number: int) -> None:
        model = self.parent if number == PARENT else self.load(self.folder(number))
        InUse(round=number, parent=self.parent.card.digest).write(self.out / IN_USE)
        self.model, self.in_use = model, number

    def start(self, labels: int) -> None:
        """Begin the next round, unless one is running."""
        if self.parent.card.adaptation and Path(str(self.parent)).resolve().parent.parent == self.out.resolve():
            raise InputError(
                f"{self.parent} was adapted to these labels, so they could not score another round from it. "
                "Serve the model that it started from, and choose the model to use on this page."
            )
        if self.running.done():
            self.failure = ""
            self.running = self.thread.submit(self._adapt, self.folder(max(self.finished(), default=0) + 1), labels)

    def _adapt(self, folder: Path, labels: int) -> None:
        try:
            done = adapt(self.parent, self.out / MANIFEST, out=folder, skip_bad=True)
            before = done["estimates"].get("parent")
            after = done["estimates"].get(done["method"], before)
            Round(time=now(), labels=labels, verdict=done["verdict"], before=before, after=after).write(folder / ROUND)
        except (InputError, RunError, OSError) as error:
            self.failure = str(error)
        except Exception as error:
            say(traceback.format_exc())
            self.failure = f"Farfield failed ({type(error).__name__}: {error}). The terminal shows where."
