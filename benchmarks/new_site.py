"""Measure `check` and `adapt`: train erm with each site held out, and then meet that site as a user would.

    python benchmarks/new_site.py DATA --preset quick --out DIR [--target SITE] [--parts checks,times]

It prints each figure as it comes, and keeps them all in DIR/new-site.csv. Scores and gains are fractions, in balanced
accuracy where the sources' classes are very uneven or --metric says so. The same command again trains nothing anew.
"""

import argparse
import os
import tempfile
import time
import traceback
from collections import defaultdict
from pathlib import Path

import numpy as np

import farfield
from farfield.adaptation import methods, to_label
from farfield.adaptation.site import SiteModel
from farfield.core.random import stream
from farfield.core.settings import DataSettings
from farfield.data.entries import read_data
from farfield.data.layouts import read_dataset
from farfield.data.splits import held_out, split_sources
from farfield.pipeline.model import Model
from farfield.storage.files import read_csv, write_csv
from farfield.study.planner import stored_settings
from farfield.training.device import choose_device

BATCH, BATCHES, LABELS = 50, 400, 5
CHEAP = ("centre", "prototypes", "centre+prototypes", "batch-norm", "batch-norm+prototypes")
USUAL_PARTS = ["checks", "without_labels", "few_labels", "times", "few_classes"]
FURTHER_PARTS = ["each_cheap_method", "suggested_labels", "uda"]


class HeldOutSite:
    def __init__(self, arguments, dataset, name):
        self.arguments, self.dataset, self.out = arguments, dataset, arguments.out / name
        self.device, self.options = choose_device(arguments.device), {"device": arguments.device}
        training = {"preset": arguments.preset, "steps": arguments.steps, **self.options}
        self.model = farfield.train(arguments.data, out=self.out / "erm", method="erm", target=name, **training)
        self.parent, settings = farfield.load(self.model, **self.options), stored_settings(self.out / "erm").settings()
        self.card, self.task = self.parent.card, self.parent.task
        self.metric = arguments.metric or self.card.metric
        entries = read_data(arguments.data, dataset, settings.data, settings.model.size).entries
        self.entries = held_out(entries, [name])
        self.val = split_sources(entries, self.card.source_domains, settings.data.val_share, 0).val
        self.before = self.assess(self.parent, self.entries)
        self.unlabelled = self.manifest("unlabelled", self.entries, [])

    def manifest(self, name, entries, labelled):
        modalities, known = self.dataset.modalities, {entry.sample.name for entry in labelled}
        header = [f"path_{each}" for each in modalities] if len(modalities) > 1 else ["path"]
        rows = [
            [
                *(file.absolute() for file in each.images),
                (each.label or each.mask.absolute()) if each.name in known else "",
            ]
            for each in (entry.sample for entry in entries)
        ]
        write_csv(self.out / f"{name}.csv", [*header, self.task.label_column], rows)
        return self.out / f"{name}.csv"

    def assess(self, model, entries):
        return model.on_stored_features().assess(entries, thorough=False)

    def score(self, outcomes, metric=None):
        return self.task.summarize(outcomes)[metric or self.metric][0]

    def gain(self, model, without=(), among=None):
        """Over the parent, on the samples whose labels were not given."""
        names = {each.sample.name for each in among or self.entries} - {each.sample.name for each in without}
        after = self.assess(model, [each for each in self.entries if each.sample.name in names])
        return self.score(after) - self.score([each for each in self.before if each.sample.name in names])

    def adapt(self, name, manifest, **options):
        done = farfield.adapt(self.model, manifest, out=self.out / name, **self.options, **options)
        print(" ", *done["verdict"], flush=True)
        return done["method"] or "kept", farfield.load(done["model"], **self.options)

    def checks(self):
        found = farfield.check(self.model, self.unlabelled, out=self.out / "check", **self.options)
        yield from {self.metric: self.score(self.before), "samples": len(self.entries)}.items()
        yield from {"unfamiliar": int(found["unfamiliar_site"]), "shift": found["shift"]}.items()
        val = self.assess(self.parent, self.val)
        styles, domains = np.stack([each.style for each in val]), np.array([each.sample.domain for each in val])
        yield from {"validation samples": len(val), "false alarms": self.alarms(styles)}.items()
        yield "false alarms, worst single source", max(self.alarms(styles[domains == each]) for each in set(domains))
        yield "batches of the site called unfamiliar", self.alarms(np.stack([each.style for each in self.before]))
        if found.get("expected_accuracy") is not None:
            truth, (low, high) = self.score(self.before, "accuracy"), found["expected_range"]
            yield from {"true accuracy": truth, "estimate": found["expected_accuracy"]}.items()
            yield from {
                "width of the range": high - low,
                "range holds the truth": int(low <= truth <= high),
            }.items()

    def alarms(self, styles):
        """A batch is at most half of the samples, or else a small set would give the same one over and over."""
        size = max(1, min(BATCH, len(styles) // 2))
        batches = [stream("batch", number).permutation(len(styles))[:size] for number in range(BATCHES)]
        known = self.task.style_samples
        return np.mean([self.card.familiarity.site_shift(styles[batch], known) > 1 for batch in batches])

    def without_labels(self):
        method, model = self.adapt("default", self.unlabelled)
        yield from {"default method": method, "gain, default": self.gain(model)}.items()

    def each_cheap_method(self):
        parent = SiteModel.of(self.parent, self.entries)
        for method in methods.possible(CHEAP, parent):  # with no regard to the checks that keep the parent
            yield f"gain, {method}", self.gain(Model(self.card, methods.applied(method, parent).predictor))

    def few_labels(self):
        by_class = defaultdict(list)
        for place in stream("labels").permutation(len(self.entries)):
            by_class[self.entries[place].sample.label].append(self.entries[place])
        labelled = [entry for each in by_class.values() for entry in each[: min(LABELS, len(each) - 1)]]
        method, model = self.adapt("five", self.manifest("five", self.entries, labelled))
        yield from {"method with five labels": method, "gain, five labels": self.gain(model, labelled)}.items()

    def suggested_labels(self):
        """After `checks`, which lists them."""
        by_path = {str(entry.sample.images[0].absolute()): entry for entry in self.entries}
        listed = [by_path[row[0]] for row in read_csv(self.out / "check" / to_label.MANIFEST)[1:]]
        labelled = listed[: min(len(listed) - 1, self.task.labels_to_ask())]
        model = self.adapt("suggested", self.manifest("suggested", listed, labelled))[1]
        yield "gain, the labels that check suggests", self.gain(model, labelled)

    def few_classes(self):
        """Sites made of the commonest class, and of the two commonest."""
        labels = [entry.sample.label for entry in self.entries]
        for count in (1, 2) if self.task.single_label else ():
            kept = sorted(sorted(set(labels)), key=labels.count)[-count:]
            entries = [entry for entry in self.entries if entry.sample.label in kept]
            model = self.adapt("narrow", self.manifest("narrow", entries, []))[1]
            yield f"gain, default, site of {count} of the classes", self.gain(model, among=entries)

    def times(self):
        """Of the functions, in a process that has imported them, and with an empty cache."""
        cache, predictions = os.environ.get("FARFIELD_CACHE", ""), "masks" if self.task.dense else "predictions.csv"
        with tempfile.TemporaryDirectory() as empty:
            os.environ["FARFIELD_CACHE"] = empty
            try:
                start = time.perf_counter()
                farfield.predict(self.model, self.unlabelled, out=self.out / predictions, **self.options)
                middle = time.perf_counter()
                farfield.adapt(self.model, self.unlabelled, out=self.out / "timed", **self.options)
                end = time.perf_counter()
            finally:
                os.environ["FARFIELD_CACHE"] = cache
        yield from {
            "seconds to predict": middle - start,
            "adapt over predict": (end - middle) / (middle - start),
        }.items()

    def uda(self):
        if self.task.dense:
            yield (
                "gain, uda",
                self.gain(self.adapt("uda", self.unlabelled, method="uda", source_data=self.arguments.data)[1]),
            )


def main(given=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--preset", default="quick")
    parser.add_argument("--target", action="append", help="A site to hold out; by default each in turn. Repeatable.")
    parser.add_argument("--metric", choices=["accuracy", "balanced_accuracy", "dice"])
    parser.add_argument("--steps", type=int, help="Of training, for a trial of this script.")
    parser.add_argument("--parts", default=",".join(USUAL_PARTS), help=f"Also {', '.join(FURTHER_PARTS)}.")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args(given)
    dataset = read_dataset(arguments.data, DataSettings())
    names, figures, failures = arguments.target or dataset.domains, defaultdict(dict), 0
    for name in names:
        site = HeldOutSite(arguments, dataset, name)
        for part in [getattr(site, each) for each in arguments.parts.split(",")]:
            try:
                for figure, value in part():
                    figures[figure][name] = value
                    print(f"{name}: {figure}: {text(value)}", flush=True)
            except Exception:  # the other figures are still worth their time
                traceback.print_exc()
                failures += 1
            write_csv(arguments.out / "new-site.csv", ["figure", *names, "mean"], table(figures, names))
    for figure, *cells in (["", *names, "mean"], *table(figures, names)):
        print(f"{figure:48}", *(f"{cell:>22}" for cell in cells))
    print(f"On {site.device.where}; {failures} parts failed.")
    return failures


def table(figures, names):
    for figure, values in figures.items():
        numbers = [value for value in values.values() if not isinstance(value, str)]
        yield [figure, *(text(values.get(name, "")) for name in names), text(np.mean(numbers)) if numbers else ""]


def text(value):
    return value if isinstance(value, str) else f"{value:.4f}".rstrip("0").rstrip(".")


if __name__ == "__main__":
    raise SystemExit(main())
