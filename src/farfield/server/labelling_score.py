"""What the labels that were drawn at random say of a model."""

import threading
from collections.abc import Set
from dataclasses import dataclass, field, replace

import numpy as np

from farfield.adaptation.new_classes import new_classes
from farfield.adaptation.samples import read_sample
from farfield.adaptation.to_label import changed_since_labelled, stamps_of
from farfield.api.models import match_modalities, settings_for
from farfield.core.errors import InputError, by_cause
from farfield.data.cache import CachedSample
from farfield.data.dataset import Sample
from farfield.data.layouts import read_dataset
from farfield.data.splits import unseen
from farfield.metrics.detection import SHARES
from farfield.metrics.metric import Estimate
from farfield.pipeline.learned import known_patients
from farfield.pipeline.model import Model
from farfield.server.label_table import LabelTable
from farfield.tasks.outcomes import Outcome


@dataclass
class Scored:
    estimate: Estimate | None = None
    shares: dict[str, list[Estimate]] = field(default_factory=dict)  # the sensitivity and specificity for a class
    problems: list[str] = field(default_factory=list)  # the labels that `adapt` would leave out, and why


class Scorer:
    """It reads the labels as `adapt` will, and runs the model once for each."""

    def __init__(self, model: Model, parent: Model) -> None:
        self.model, self.parent, self.task = model, parent, model.task
        self.entries: dict[object, CachedSample] = {}
        self.outcomes: dict[object, Outcome] = {}
        self.lock = threading.Lock()

    def score(self, table: LabelTable, at_random: Set[str]) -> Scored:
        """Left out are the samples that taught the model, and the outlines that a model drew."""
        with self.lock:
            card, task = self.model.card, self.task
            dataset = read_dataset(table.file, settings_for(card, None, skip_bad=True), labelled=False)
            match_modalities(dataset, card.preprocessing, table.file)
            labelled, problems = [each for each in dataset.samples if each.is_labelled], dataset.problems
            new_classes(replace(dataset), self.parent.task, table.file)  # for its problems
            changed, read = changed_since_labelled(labelled, table.file), {}
            for sample in labelled:
                try:
                    if sample in changed:
                        raise InputError(f"{sample.name} has changed since it was labelled: label it again.")
                    version = sample, stamps_of([*sample.images, *filter(None, [sample.mask])])
                    entry = self._entry(sample, version)
                    if table.relative(sample.images[0]) in at_random and not entry.sample.is_draft:
                        read[entry.sample] = entry, version
                except (InputError, OSError) as error:
                    problems.append(str(error))
            learned = {*card.learned.split(), *known_patients(card, labelled, None)}
            fair = [read[entry.sample] for entry in unseen([entry for entry, _ in read.values()], learned)]
            scored = Scored(problems=by_cause(problems))
            if len(fair) < task.least_labels:
                return scored
            if new := [(entry, version) for entry, version in fair if version not in self.outcomes]:
                ready = task.geometry.prepare([entry for entry, _ in new])
                judged = task.assess(self.model.module, ready, thorough=False)
                self.outcomes |= {version: outcome for (_, version), outcome in zip(new, judged, strict=True)}
            metric = task.metric_for([entry.sample for entry, _ in fair], card.metric)
            outcomes = [self.outcomes[version] for _, version in fair]
            found = task.estimate(outcomes, metric)
            scored.estimate = found if np.isfinite([found.value, found.low, found.high]).all() else None
            if task.single_label:
                scored.shares = {each.name: [*map(each.share, SHARES[:2])] for each in task.detections(outcomes)}
            return scored

    def _entry(self, sample: Sample, version: object) -> CachedSample:
        if version not in self.entries:
            self.entries[version] = read_sample(sample, self.task)
        return self.entries[version]

    def answer_in_words(self, sample: Sample) -> str | None:
        for _, decoded, answer in self.model.run([sample], lambda *_: None):
            return self.task.output.in_words(self.task.output.prediction(sample, answer, False, decoded))
        return None
