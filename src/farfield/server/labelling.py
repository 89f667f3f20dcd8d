"""Which of a site's samples a person is asked for next, and what their labels say of the model."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from farfield.adaptation.samples import raise_or_skip, read_samples, usable_samples
from farfield.adaptation.to_label import MANIFEST, MOST_ROWS
from farfield.api.models import settings_for
from farfield.api.site import adapt
from farfield.core.errors import raise_problems
from farfield.core.names import fold
from farfield.core.random import derive_seed
from farfield.core.settings import DataSettings
from farfield.data.cache import CachedSample
from farfield.data.dataset import Sample
from farfield.data.inputs import find_samples
from farfield.data.layouts import read_dataset
from farfield.data.splits import unseen
from farfield.metrics.metric import Estimate
from farfield.pipeline.model import Model
from farfield.server.label_table import LabelTable
from farfield.storage.files import write_output
from farfield.storage.outputs import Guard
from farfield.tasks.outcomes import Outcome

OUTLINES, ADAPTED = "outlines", "adapted"  # folders
ENOUGH = 5  # labels of a class
MOST_TRIES = 15  # at finding a class, which the site may not have


class Labelling:
    """A sample goes by its path in the table."""

    def __init__(self, model: Model, site: Path, out: Path, format: str | None = None) -> None:
        if format:
            model.task.output.in_format(format)  # which refuses a wrong name
        self.format = format
        self.model, self.task, self.site, self.out, self.form = (
            model,
            model.task,
            site,
            out,
            model.task.output.label_form(),
        )
        found, problems = find_samples(site, model.card.preprocessing)
        found = [each for each in found if not each.images[0].resolve().is_relative_to(out.resolve() / OUTLINES)]
        if not found:
            raise_or_skip(problems, 0, skip_bad=False)
        found.sort(key=self._lot)
        drawn, table = found[: min(MOST_ROWS, self.task.site_samples)], self.table()
        table.include(drawn)
        self.drawn = {table.relative(each.images[0]): each for each in drawn}
        self.likeliest = self._likeliest(problems) if self.form.choices else {}
        raise_or_skip(problems, len(drawn), skip_bad=True)
        table.save()
        self.judged: dict[object, tuple[CachedSample, Outcome]] = {}
        self.thread = ThreadPoolExecutor(1)
        self.adaptation: Future[dict[str, Any]] | None = None

    def table(self) -> LabelTable:
        return LabelTable(self.out / MANIFEST, self.task)

    def _lot(self, sample: Sample) -> int:
        """A random number from the name within the site, and so the same after a restart or a move."""
        return derive_seed(Path(os.path.relpath(sample.images[0], self.site)).as_posix()) % 16**8

    def _likeliest(self, problems: list[str]) -> dict[str, list[str]]:
        """For each class, the samples that the model most takes for it."""
        paths = {id(sample): path for path, sample in self.drawn.items()}
        answers = self.model.answers(list(self.drawn.values()), problems)
        values = {paths[id(sample)]: answer.values for sample, _, answer in answers}
        return {
            name: sorted(values, key=lambda path: -values[path][index])[:MOST_TRIES]
            for index, name in enumerate(self.form.choices)
        }

    def still_open(self, table: LabelTable) -> list[str]:
        rows = table.by_path()
        return [path for path in self.drawn if path in rows and not table.is_done(rows[path])]

    def at_random(self, table: LabelTable) -> list[str]:
        """The labelled samples before the first open one in the drawn order: a random sample, whatever was sought."""
        rows, waiting = table.by_path(), set(self.still_open(table))
        before = itertools.takewhile(lambda path: path not in waiting, self.drawn)
        return [path for path in before if path in rows and rows[path][table.label]]

    def counts(self, table: LabelTable) -> dict[str, int]:
        cells = [row[table.label] for row in table.rows]
        names = [name for cell in cells for name in cell.split(";")] if self.form.kind == "several" else cells
        counted = Counter(fold(name.strip()) for name in names)
        return {name: counted[fold(name)] for name in self.form.choices}

    def next(self, table: LabelTable) -> str | None:
        """First a random round; then likely samples of the classes that are short of labels; then random ones again."""
        waiting, counts = self.still_open(table), self.counts(table)
        if len(self.at_random(table)) >= self.task.labels_to_ask():
            short = sorted((name for name in counts if counts[name] < ENOUGH), key=counts.__getitem__)
            waiting = [path for name in short for path in self.likeliest[name] if path in waiting] or waiting
        return next(iter(waiting), None)

    def answer(self, path: str, given: Sequence[str] | None) -> None:
        """None skips the sample."""
        table = self.table()
        if path not in self.still_open(table):  # a key was pressed twice, or in two windows
            return
        if given is None:
            label = ""
        elif self.form.kind == "file":
            label = table.relative(self.look(path)["file"])
        else:
            label = self.form.cell(given)
        table.answer(table.by_path()[path], label)
        table.save()
        if self.adaptation and self.adaptation.done():  # its result makes way for the next picture
            self.adaptation = None

    def look(self, path: str) -> dict[str, Any]:
        """A sample's `pictures` and the model's answer in `words`; and the `file` to correct."""
        problems: list[str] = []
        answered = list(self.model.answers([self.drawn[path]], problems))
        raise_problems(problems)
        ((sample, decoded, answer),) = answered
        prediction = self.task.output.prediction(sample, answer, False, decoded)
        seen: dict[str, Any] = {"words": self.task.output.in_words(prediction)}
        if self.form.kind != "file":
            return seen | {"pictures": self.model.previews(sample, decoded, None)}
        return seen | {
            "pictures": self.model.previews(sample, decoded, answer),
            "file": self._draft(sample, prediction),
        }

    def _draft(self, sample: Sample, prediction: Any) -> Path:
        """The model's outline, which is never written a second time. A tool's format comes with a copy of the image."""
        folder = self.out / OUTLINES / f"{self._lot(sample):08x}"  # scans often share one name
        if not self.format:
            reply = self.task.output.reply(sample, prediction)
            if not (file := folder / reply["mask_name"]).exists():
                write_output(file, reply["mask"])
            return file
        if not (folder := folder.with_suffix(f".{self.format}")).exists():
            self.task.output.in_format(self.format).claim(folder, [sample], Guard(sample.files))([(sample, prediction)])
        return read_dataset(folder, DataSettings()).samples[0].mask or folder

    def score(self, table: LabelTable) -> Estimate | None:
        """The labels are read as `adapt` will read them. Samples that taught the model do not count."""
        if len(random := set(self.at_random(table))) < self.task.least_labels:
            return None
        dataset = read_dataset(table.file, settings_for(self.model.card, None, skip_bad=True), labelled=False)
        given = [each for each in dataset.samples if each.name in random and each.is_labelled]
        keys = {_version(each): each for each in usable_samples(given, self.task, table.file)}
        if new := [each for key, each in keys.items() if key not in self.judged]:
            entries = read_samples(new, self.task, [], skip_bad=False)
            for entry, outcome in zip(entries, self.model.assess(entries), strict=True):
                self.judged[_version(entry.sample)] = entry, outcome
        fair = unseen([self.judged[key][0] for key in keys], set(self.model.card.learned.split()))
        outcomes = [self.judged[_version(entry.sample)][1] for entry in fair]
        if len(outcomes) < self.task.least_labels:
            return None
        estimate = self.task.estimate(outcomes, self.model.card.metric or self.task.metrics[0])
        return estimate if np.isfinite([estimate.value, estimate.low, estimate.high]).all() else None

    def start_adapting(self) -> None:
        if self.adaptation is None or self.adaptation.done():
            labels, out = self.out / MANIFEST, self.out / ADAPTED
            self.adaptation = self.thread.submit(adapt, self.model, labels, out=out, skip_bad=True)


def _version(sample: Sample) -> object:
    """It changes with the label, and when a mask is saved again."""
    return sample, sample.mask and sample.mask.stat().st_mtime_ns
