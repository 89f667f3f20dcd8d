"""Several people labelling one site: who is shown which sample, and what each of them may change."""

import contextlib
import functools
import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from farfield.adaptation.samples import raise_or_skip
from farfield.adaptation.to_label import stamps_of
from farfield.api.models import load
from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.data.dataset import Sample
from farfield.data.decoder import decode
from farfield.display import outlines
from farfield.display.previews import previews
from farfield.pipeline.model import Model
from farfield.server.label_table import Mark, now
from farfield.server.labelling_outlines import Outlines
from farfield.server.labelling_rounds import Rounds
from farfield.server.labelling_score import Scored, Scorer
from farfield.server.site_labels import OUTLINES, SiteLabels
from farfield.storage.files import content_digest

ENOUGH = 5  # labels of a class
MOST_TRIES = 15  # at finding a class, which the site may not have
HAND = 3  # samples that a tab holds: the one on show, and those that it loads ahead
ABSENT_SECONDS = 180  # after which a silent tab's samples go to others; one in the background calls once a minute


class Change(NamedTuple):
    path: str
    before: Mark
    after: Mark


@dataclass
class Tab:
    hand: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    last_seen: float = field(default_factory=time.monotonic)


class Labelling:
    """A sample goes by its path in the table. The `lock` guards the table and the tabs, and no model runs under it."""

    def __init__(
        self, model: Model, site: Path, out: Path, format: str | None = None, load: Callable[[Path], Model] = load
    ) -> None:
        self.task, self.form = model.task, model.task.output.label_form()
        self.outlines = Outlines(out / OUTLINES, model, format)
        self.labels, self.lock = SiteLabels(site, out, model.task), threading.RLock()
        self.tabs, self.names = defaultdict[str, Tab](Tab), functools.cache(self.form.names)
        self.likeliest = self._likeliest(model) if self.form.choices else {}
        raise_or_skip(self.labels.problems, len(self.labels.samples), skip_bad=True)
        self.rounds = Rounds(model, out, load)
        self.scorer = Scorer(self.rounds.model, model)

    def close(self) -> None:
        """Wait for a round that has begun."""
        self.rounds.thread.shutdown()

    def _likeliest(self, model: Model) -> dict[str, list[str]]:
        """For each class, the samples that the model most takes for it."""
        samples = [self.labels.samples[path] for path in self.labels.first]
        paths = dict(zip(samples, self.labels.first, strict=True))
        values = {paths[sample]: answer.values for sample, _, answer in model.answers(samples, self.labels.problems)}
        return {
            name: sorted(values, key=lambda path: -values[path][index])[:MOST_TRIES]
            for index, name in enumerate(self.form.choices)
        }

    # Who is shown what

    def deal(self, tab: str, holding: Sequence[str] = ()) -> list[str]:
        """The samples that a tab is to show next. It keeps those that it is `holding`, if they are still free."""
        with self.lock:
            self.labels.follow_edits()
            own = self.tabs[tab]
            own.hand, own.last_seen = [], time.monotonic()
            taken = self.shown()
            for path in itertools.chain(holding, self._wanted()):
                if path in self.labels.samples and path not in taken and not self.labels.mark(path).is_given:
                    own.hand.append(path)
                    taken.add(path)
                    if len(own.hand) == HAND:
                        break
            fullest = max((each.hand for each in self.tabs.values()), key=len)
            if not own.hand and len(fullest) > 1:  # the last few are shared out
                own.hand.append(fullest.pop())
            return list(own.hand)

    def leave(self, tab: str) -> None:
        with self.lock:
            self.tabs[tab].hand = []

    def shown(self) -> set[str]:
        """The open samples that any tab holds."""
        for tab in self.tabs.values():
            is_there = time.monotonic() - tab.last_seen <= ABSENT_SECONDS
            tab.hand = [path for path in tab.hand if is_there and not self.labels.mark(path).is_given]
        return {path for tab in self.tabs.values() for path in tab.hand}

    def _wanted(self) -> Iterator[str]:
        """First a random round; then likely samples of the classes that are short of labels; then random ones again."""
        if len(self.labels.at_random()) >= self.task.labels_to_ask():
            counts = self.counts()
            for name in sorted((name for name in self.likeliest if counts[name] < ENOUGH), key=counts.__getitem__):
                yield from self.likeliest[name]
        yield from self.labels.samples

    def counts(self) -> Counter[str]:
        """The labels of each class, in the order in which the classes were first given."""
        marks = sorted(self.labels.marks().values(), key=lambda mark: mark.order)
        return Counter(name for mark in marks if mark.label for name in self.names(mark.label))

    def choices(self) -> list[str]:
        """The model's classes, and then those that people have named."""
        named = {fold(name): name for name in self.counts() if self.form.takes_as_new(name)}
        return [*self.form.choices, *named.values()]

    # Changes

    def version(self, path: str) -> str:
        """It changes with anything that a person sees of the sample: its files, its outline and its label."""
        mark, stamps = self.labels.mark(path), []
        with contextlib.suppress(OSError):
            stamps.append(stamps_of(self.labels.samples[path].images))
            stamps.append(stamps_of([self._outline(path)] if self.form.kind == "file" else []))
        return content_digest(repr((mark, stamps)).encode())

    def answer(
        self, tab: str, path: str, version: str, given: Sequence[str] | None, *, other: bool = False, labeller: str = ""
    ) -> None:
        """Label a sample that was seen at this `version`, or skip it if nothing is `given`.

        With `other`, what is given names a class that the model may lack.
        """
        sample = self.labels.samples[path]
        if given is not None and self.form.kind == "file":
            try:
                self.outlines.read(sample, self._outline(path))
            except OSError as error:
                raise InputError(f"{path} or its outline cannot be read ({error.strerror}): skip it.") from error
        with self.lock:
            self.labels.follow_edits()
            before, labeller = self.labels.mark(path), " ".join(labeller.split()) or f"tab {tab[:4]}"
            after = Mark("" if given is None else self._cell(path, given, other), labeller, now())
            if version != self.version(path):
                if before.is_given and before[:2] == after[:2]:  # it was sent twice
                    return
                raise InputError(f"Your answer for {path} was not saved, as {_what_happened(before)}")
            self.labels.put(path, after, self.shown())
            self.tabs[tab].changes.append(Change(path, before, after))

    def _cell(self, path: str, given: Sequence[str], other: bool) -> str:
        if self.form.kind == "file":
            return self.labels.table.relative(self._outline(path))
        return self.form.cell(given, self.choices(), other=other)

    def undo(self, tab: str, path: str) -> None:
        """Take back a tab's latest change, which must be of this sample."""
        with self.lock:
            self.labels.follow_edits()
            changes = self.tabs[tab].changes
            if not changes or changes[-1].path != path:
                raise InputError("There is nothing to undo in this tab. To change a label, click on it in the gallery.")
            if (mark := self.labels.mark(path)) != changes[-1].after:
                changes.pop()
                raise InputError(f"Your answer for {path} was not undone, as {_what_happened(mark)}")
            self.labels.put(path, changes[-1].before, self.shown())
            changes.pop()

    # What the page shows

    def _outline(self, path: str) -> Path:
        label = self.labels.mark(path).label
        return self.labels.out / label if label else self.outlines.file(self.labels.samples[path])

    def card(self, path: str) -> dict[str, Any]:
        """What a person needs to label a sample. Of the model's answer it gives nothing away but an outline."""
        sample, mark = self.labels.samples[path], self.labels.mark(path)
        card = {"version": self.version(path), "pictures": {}, "names": self.names(mark.label)} | mark._asdict()
        card["images"] = [str(each.absolute()) for each in sample.images]
        try:
            if self.form.kind == "file":
                if not mark.label:
                    self.outlines.draw(sample, self.rounds.model)
                card |= {"version": self.version(path), "outline": str(self._outline(path).absolute())}
                card["draft"] = self.outlines.read(sample, self._outline(path)).sample.is_draft
            pixels, mask = self.view(path)
            weights = None if mask is None else (mask.classes > 0).sum((1, 2))
            return card | {"pictures": previews(pixels, weights, mask), "slices": len(pixels)}
        except (InputError, OSError) as error:
            with contextlib.suppress(InputError):  # the fault may be the outline's alone
                card["pictures"] = previews(self._pixels(sample))
            return card | {"problem": str(error)}

    def view(self, path: str) -> tuple[np.ndarray, outlines.Outlines | None]:
        """A sample's (slices, rows, columns, channels), and any outline as the model would learn it."""
        if self.form.kind != "file":
            return self._pixels(self.labels.samples[path]), None
        entry = self.outlines.read(self.labels.samples[path], self._outline(path))
        classes, objects = self.task.reference(entry).clip(0), entry.objects()
        return entry.read(), outlines.Outlines(classes, self.task.classes, objects and objects.numbered(classes.shape))

    def _pixels(self, sample: Sample) -> np.ndarray:
        return self.rounds.parent.at_own_size(sample, decode(sample, self.task.preprocessing.decoding))

    def gallery(self) -> dict[str, list[tuple[str, Mark]]]:
        """The labelled and the skipped samples under their headings, the latest first."""
        with self.lock:
            groups = {name: list[tuple[str, Mark]]() for name in self.choices()}
            marks = sorted(self.labels.marks().items(), key=lambda each: each[1].order)[::-1]
        spellings = {fold(name): name for name in groups}
        for path, mark in sorted(marks, key=lambda each: not each[1].label):
            for heading in self._headings(path, mark):
                groups.setdefault(spellings.get(fold(heading), heading), []).append((path, mark))
        return groups

    def _headings(self, path: str, mark: Mark) -> Sequence[str]:
        if not mark.label:
            return [""]  # no class can have this name
        if self.form.kind != "file":
            return self.names(mark.label) or ["No label applies" if self.form.choices else "Labelled"]
        try:
            is_draft = self.outlines.read(self.labels.samples[path], self._outline(path)).sample.is_draft
        except (InputError, OSError):
            return ["Not usable"]
        return ["Accepted as the model drew it" if is_draft else "Corrected"]

    def revision(self) -> str:
        """It changes whenever the gallery, the score or the rounds may have."""
        outlines = list(map(self.version, self.labels.marks())) if self.form.kind == "file" else []
        rounds = self.rounds.in_use, id(self.rounds.running), self.rounds.running.done()
        return content_digest(repr((self.labels.table.stamp, outlines, rounds)).encode())

    def score(self) -> Scored:
        """Of the model in use."""
        with self.lock:
            self.labels.follow_edits()
            table, at_random = self.labels.table, self.labels.at_random()
        return self.scorer.score(table, at_random)

    # Adapting

    def start_round(self) -> None:
        with self.lock:
            self.labels.read_again()  # which sets aside the labels of files that have changed
            self.rounds.start(sum(bool(mark.label) for mark in self.labels.marks().values()))

    def use(self, number: int) -> None:
        self.rounds.use(number)
        self.scorer = Scorer(self.rounds.model, self.rounds.parent)


def _what_happened(mark: Mark) -> str:
    if not mark.is_given:
        return "its file or its label has changed since it was shown. Look at it again."
    said = f"labelled it '{mark.label}'" if mark.label else "skipped it"
    return f"it has changed meanwhile: {mark.labeller or 'someone'} {said}. You can change it in the gallery."
