"""From a model or another tool's answers, and labelled data, to the outcomes that `evaluate` speaks of."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from farfield.api.models import load, match_modalities, settings_for
from farfield.core.assignments import data_settings
from farfield.core.errors import InputError, abridge
from farfield.core.names import fold
from farfield.core.settings import DataSettings
from farfield.data.cache import CachedSample
from farfield.data.dataset import ONLY_DOMAIN, Dataset
from farfield.data.entries import read_data
from farfield.data.layouts import read_dataset
from farfield.data.layouts.rows import Source, path_of
from farfield.data.preprocessing import Preprocessing
from farfield.data.splits import held_out, patient_marks, unseen
from farfield.evidence.other_tools import files_of, holds_answers, judge_answers
from farfield.models.backbones import Builder
from farfield.pipeline.card import ModelCard
from farfield.pipeline.learned import known_patients
from farfield.pipeline.model import Model
from farfield.storage.files import PathLike
from farfield.study.planner import find_domains
from farfield.study.request import Names
from farfield.tasks import Task, task_named
from farfield.tasks.outcomes import Outcome

Subject = Model | Path  # the path of another tool's table or folder of masks
SHOWN_SIZE = 224  # at which pictures are read where no model asks for a size


def as_subject(given: Model | PathLike, network: Builder | None, device: str) -> Subject:
    if isinstance(given, Model):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"A {type(given).__name__} is no model: give a model, or the path of a table of answers.")
    return Path(given) if holds_answers(Path(given)) else load(given, network=network, device=device)


def files_of_subject(subject: Subject) -> list[Path]:
    return subject.files if isinstance(subject, Model) else files_of(subject)


@dataclass(frozen=True)
class Request:
    data: Source
    masks: Path | None
    target: Names | None
    given: Mapping[str, Any]  # the user's settings for the data

    @property
    def path(self) -> Path:
        return path_of(self.data)

    def settings_for(self, subject: Subject) -> DataSettings:
        if isinstance(subject, Model):
            return settings_for(subject.card, self.given, False)
        return data_settings(self.given, alone=True)

    def dataset_for(self, subject: Subject) -> Dataset:
        dataset = read_dataset(self.data, self.settings_for(subject), masks=self.masks)
        if isinstance(subject, Model) and dataset.task != subject.card.task:
            raise InputError(
                f"{subject} does {subject.card.task}, but {self.path} is for {dataset.task}: "
                "give data of the model's kind."
            )
        return dataset


@dataclass(frozen=True)
class Scored:
    subject: Subject
    task: Task
    entries: list[CachedSample]
    outcomes: list[Outcome]
    cautions: list[str]
    left_out: int = 0  # samples that taught the model
    skipped: int = 0  # bad files and rows
    notices: list[str] = field(default_factory=list)  # of what the data holds and the model cannot answer

    @property
    def model(self) -> Model | None:
        return self.subject if isinstance(self.subject, Model) else None

    def rival(self, other: Subject, request: Request) -> "Scored":
        """Score another on the same sites, at its own threshold, for the same class to find."""
        names = [each.name for each in self.task.detections(self.outcomes[:1]) if self.task.single_label]
        if isinstance(other, Model):
            sites = list(dict.fromkeys(entry.sample.domain for entry in self.entries))
            shared = [name for name in names if len(other.classes) == 2 and fold(name) in map(fold, other.classes)]
            return score(
                other,
                replace(request.dataset_for(other), notices=[]),
                replace(request, target=sites),
                None,
                next(iter(shared), None),
            )
        task = self.task.for_given_answers(self.task.classes, self.task.preprocessing)
        if self.task.thresholds:
            task.steps = task.steps_at(None, next(iter(names), None))
        return _of_tool(other, task, self.entries, request.settings_for(other), own_decisions=True)


def score(
    subject: Subject, dataset: Dataset, request: Request, threshold: float | None, positive: str | None
) -> Scored:
    settings, domains = request.settings_for(subject), find_domains(request.target, dataset) or tuple(dataset.domains)
    wanted = replace(dataset, samples=[sample for sample in dataset.samples if sample.domain in domains])
    if not isinstance(subject, Model):
        read, kind = read_data(request.path, wanted, settings, SHOWN_SIZE), task_named(dataset.task)
        preprocessing = Preprocessing.from_sources(read.entries, dataset, settings, SHOWN_SIZE)
        task = kind.for_given_answers(
            preprocessing.masks.names if preprocessing.masks else kind.classes_of(dataset.samples), preprocessing
        )
        task.steps = task.steps_at(threshold, positive)
        scored = _of_tool(subject, task, held_out(read.entries, domains), settings, own_decisions=threshold is None)
        return replace(scored, skipped=len(read.skipped))

    model = subject.at_threshold(threshold, positive=positive)
    card = model.card
    # A patient who was also seen at a training site is no test of a new one, even if the card does not know them.
    others = set(card.source_domains) - set(domains)
    at_sources = (each for each in dataset.samples if each.domain in others and each.splits != ("test",))
    patients = {mark for sample in at_sources for mark in patient_marks(sample)}
    patients |= known_patients(card, dataset.samples, settings.global_ids)
    match_modalities(wanted, card.preprocessing, request.path)
    read = read_data(request.path, wanted, settings, card.preprocessing.size, card.preprocessing.masks)
    given = held_out(read.entries, domains)
    entries, cautions = _fair_samples(given, card, patients)
    outcomes, left_out = model.assess(entries), len(given) - len(entries)
    return Scored(
        model, model.task, entries, outcomes, cautions, left_out, len(read.skipped), model.task.notices(entries)
    )


def _of_tool(
    source: Path, task: Task, entries: list[CachedSample], settings: DataSettings, *, own_decisions: bool
) -> Scored:
    judged = judge_answers(source, task, entries, settings, own_decisions=own_decisions)
    return Scored(source, judged.task, judged.entries, judged.outcomes, judged.cautions)


def _fair_samples(
    entries: list[CachedSample], card: ModelCard, patients: set[str]
) -> tuple[list[CachedSample], list[str]]:
    """Return the entries that did not teach the model, and cautions. `patients` are the marks of those that did.

    The training data of a site is scored as it is, if it has no other samples.
    """
    pictures = set(card.learned.split()) - {mark for entry in entries for mark in patient_marks(entry.sample)}
    fair, by_pictures = unseen(entries, pictures | patients), unseen(entries, pictures)
    sites = [site for site in card.source_domains if any(entry.sample.domain == site for entry in entries)]
    whole = sorted(set(sites) - {entry.sample.domain for entry in by_pictures})
    kept = [*fair, *(entry for entry in entries if entry.sample.domain in whole)]
    other_people = " If the same ids mean other people here, add --set data.global_ids=false."
    other_people = other_people if len(fair) < len(by_pictures) else ""
    if not kept:
        raise InputError(
            f"The model learned from all {len(entries):,} samples or from their patients, so they cannot score it: "
            f"give labelled samples of other patients.{other_people}"
        )
    cautions = []
    if named := [site for site in sites if site != ONLY_DOMAIN]:
        these = "other samples of " if card.learned and not whole else ""
        new = sorted({entry.sample.domain for entry in kept} - set(sites))
        remedy = f" For one, add --target {shlex.quote(','.join(new))}." if new else ""
        cautions.append(f"It was trained on {these}{abridge(named)}, so this is no estimate for a new site.{remedy}")
    elif sites and not whole:
        cautions.append("If these samples come from the site that it was trained on, this is no estimate for another.")
    if whole:
        these = "These very samples" if whole == [ONLY_DOMAIN] else f"The very samples of {abridge(whole)}"
        cautions.append(f"{these} taught it, so their score flatters it.")
    if sites and not card.learned:
        cautions.append(
            "This older model does not record which samples taught it. If these did, the score flatters it."
        )
    if count := len(entries) - len(kept):
        left_out = "1 sample is" if count == 1 else f"{count:,} samples are"
        cautions.append(f"{left_out} left out, as the model learned from the same picture or patient.{other_people}")
    return kept, cautions
