"""Scoring a model on labelled data."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from farfield.api.models import match_modalities, opened, settings_for
from farfield.core.assignments import flatten, take_section
from farfield.core.console import say, warn
from farfield.core.errors import InputError, abridge
from farfield.core.settings import PageSettings
from farfield.data.cache import CachedSample
from farfield.data.dataset import ONLY_DOMAIN
from farfield.data.entries import read_data
from farfield.data.layouts import read_dataset
from farfield.data.layouts.rows import Source, path_of
from farfield.data.splits import held_out, patient_marks, unseen
from farfield.metrics.metric import Estimate
from farfield.models.backbones import Builder
from farfield.pipeline.card import ModelCard, Verdict
from farfield.pipeline.learned import known_patients
from farfield.pipeline.model import Model
from farfield.report.model_page import POOLED, ModelPage
from farfield.storage.files import PathLike
from farfield.storage.outputs import Guard
from farfield.storage.records import Record
from farfield.study.planner import find_domains
from farfield.study.request import Names
from farfield.tasks import Task
from farfield.tasks.outcomes import Outcome, by_domain

SCORES_FILE, SAMPLES_FILE, PAGE_FILE = "scores.json", "samples.csv", "report.html"


class Evaluation(Record):
    """`scores.json`: what `evaluate` returned."""

    scores: dict[str, Any]


def evaluate(
    model: Model | PathLike,
    data: Source,
    *,
    masks: PathLike | None = None,
    target: Names | None = None,
    settings: Mapping[str, Any] | None = None,
    skip_bad: bool = False,
    network: Builder | None = None,
    device: str = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score a model on the target domains, by default on all. `out` gets a page and each sample's result.

    `masks` is the folder of the masks, if `data` holds only the images.
    The result has `n`, each metric's value (None where undefined), the count of `undefined` cases by metric, the main
    metric's `estimate` with its interval, and the same again for each of the `domains`. `left_out` counts the samples
    that were not scored because the model learned from them or from their patient, and `verdict` has sentences.
    `cautions` are those of them that say why the score may not hold at a new site.

    Example:
        farfield.evaluate("runs/a/model", "my-data", target="clinic-c")["accuracy"]
    """
    model, given = opened(model, network, device), flatten(settings or {})
    card, task, page = model.card, model.task, take_section(given, "page", PageSettings)
    chosen = settings_for(card, given, skip_bad)
    dataset = read_dataset(data, chosen, masks=Path(masks) if masks else None)
    data = path_of(data)
    if dataset.task != card.task:
        raise InputError(f"{model} does {card.task}, but {data} is for {dataset.task}: give data of the model's kind.")
    if out:
        guard = Guard([data, *(file for each in dataset.samples for file in each.files), *model.files], overwrite)
        files = [Path(out, name) for name in (SCORES_FILE, SAMPLES_FILE, PAGE_FILE)]
        guard.claim(files, ours=lambda path: Evaluation.is_at(Path(out, SCORES_FILE)))
    domains = find_domains(target, dataset) or tuple(dataset.domains)
    # A patient who was also seen at a training site is no test of a new one, even if the card does not know them.
    others = set(card.source_domains) - set(domains)
    at_sources = (each for each in dataset.samples if each.domain in others and each.splits != ("test",))
    patients = {mark for sample in at_sources for mark in patient_marks(sample)}
    patients |= known_patients(card, dataset.samples, chosen.global_ids)
    dataset.samples = [sample for sample in dataset.samples if sample.domain in domains]
    match_modalities(dataset, card.preprocessing, data)
    given_entries = held_out(
        read_data(data, dataset, chosen, card.preprocessing.size, card.preprocessing.masks).entries, domains
    )
    entries, cautions = _fair_samples(given_entries, card, patients)
    for caution in cautions:
        warn(caution)
    for notice in task.notices(entries):
        say(notice)

    outcomes, metric = model.assess(entries), task.choose_metric([entry.sample for entry in entries])
    score = task.estimate(outcomes, metric)
    verdict = str(Verdict(score=score, on="these samples"))
    remarks = [*task.calibrator.remarks(outcomes), _next_step(score, domains, card.source_domains)]
    scores: dict[str, Any] = _figures(task, outcomes, metric)
    scores |= {
        "domains": {domain: _figures(task, part, metric) for domain, part in by_domain(outcomes).items()},
        "left_out": len(given_entries) - len(entries),
        "cautions": cautions,
        "verdict": [verdict, *cautions, *remarks],
    }
    if out:
        Evaluation(scores=scores).write(Path(out, SCORES_FILE))
        task.output.write_outcomes(Path(out, SAMPLES_FILE), outcomes)
        ModelPage(
            title=f"Evaluation of {model}",
            verdict=scores["verdict"],
            works=score.works,
            card=card,
            metric=metric,
            outcomes=outcomes,
            scored_on=f"The saved model scored each sample. {SAMPLES_FILE}, beside this page, has each one's result.",
            examples=task.output.examples(model.module, entries, outcomes, page.mistakes),
            facts=model.facts(),
            headline=score,
            headline_is=POOLED,
        ).write(Path(out, PAGE_FILE))
    return scores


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
        cautions.append(f"It was trained on {these}{abridge(named)}, so this is no estimate for a new site.")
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


def _next_step(score: Estimate, domains: Sequence[str], sources: Sequence[str]) -> str:
    if not score.works:
        return "Check the labels with `farfield inspect`. If they are right, give them to `farfield adapt`."
    if set(domains) <= set(sources):
        return "To learn how it does elsewhere, run `farfield evaluate` on labelled samples of another site."
    these = "these labels" if len(domains) == 1 else "the labels of one site"
    return f"If that is not good enough for your use, give {these} to `farfield adapt`."


def _figures(task: Task, outcomes: Sequence[Outcome], metric: str) -> dict[str, Any]:
    scores = task.summarize(outcomes)
    return {name: None if math.isnan(value) else value for name, (value, _) in scores.items()} | {
        "n": len(outcomes),
        "undefined": {name: len(outcomes) - n for name, (_, n) in scores.items() if n < len(outcomes)},
        "estimate": task.estimate(outcomes, metric).model_dump(),
    }
