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
from farfield.data.entries import read_data
from farfield.data.layouts import read_dataset
from farfield.data.splits import held_out, patient_marks, unseen
from farfield.models.backbones import Builder
from farfield.pipeline.card import Verdict
from farfield.pipeline.model import Model
from farfield.report.model_page import ModelPage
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
    data: PathLike,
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

    Example:
        farfield.evaluate("runs/a/model", "my-data", target="clinic-c")["accuracy"]
    """
    model, given = opened(model, network, device), flatten(settings or {})
    card, task, page = model.card, model.task, take_section(given, "page", PageSettings)
    chosen = settings_for(card, given, skip_bad)
    dataset = read_dataset(Path(data), chosen, masks=Path(masks) if masks else None)
    if dataset.task != card.task:
        raise InputError(f"{model} does {card.task}, but {data} is for {dataset.task}: give data of the model's kind.")
    if out:
        guard = Guard([Path(data), *(file for each in dataset.samples for file in each.files), *model.files], overwrite)
        files = [Path(out, name) for name in (SCORES_FILE, SAMPLES_FILE, PAGE_FILE)]
        guard.claim(files, ours=lambda path: Evaluation.is_at(Path(out, SCORES_FILE)))
    taught = (each for each in dataset.samples if each.domain in card.source_domains and each.splits != ("test",))
    learned = {*card.learned.split(), *(mark for sample in taught for mark in patient_marks(sample))}
    domains = find_domains(target, dataset) or tuple(dataset.domains)
    dataset.samples = [sample for sample in dataset.samples if sample.domain in domains]
    match_modalities(dataset, card.preprocessing, data)
    given_entries = held_out(
        read_data(Path(data), dataset, chosen, card.preprocessing.size, card.preprocessing.masks).entries, domains
    )
    entries, remarks = _fair_samples(given_entries, learned, card.source_domains)
    for remark in remarks:
        warn(remark)
    for notice in task.notices(entries):
        say(notice)

    outcomes, metric = model.assess(entries), task.choose_metric([entry.sample for entry in entries])
    score = task.estimate(outcomes, metric)
    verdict = str(Verdict(score=score, on="these samples"))
    if score.works and set(domains) & set(card.source_domains):  # doing well where it learned proves nothing
        verdict = f"Its {score.title} on these samples is {score}."
    scores: dict[str, Any] = _figures(task, outcomes, metric)
    scores |= {
        "domains": {domain: _figures(task, part, metric) for domain, part in by_domain(outcomes).items()},
        "left_out": len(given_entries) - len(entries),
        "verdict": [verdict, *remarks, *task.calibrator.remarks(outcomes)],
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
        ).write(Path(out, PAGE_FILE))
    return scores


def _fair_samples(
    entries: list[CachedSample], learned: set[str], sources: Sequence[str]
) -> tuple[list[CachedSample], list[str]]:
    """Those that did not teach the model, and remarks. A training site that has no others is scored as it is."""
    fair = unseen(entries, learned)
    trained_on = [site for site in sources if any(entry.sample.domain == site for entry in entries)]
    whole = set(trained_on) - {entry.sample.domain for entry in fair}
    kept = [*fair, *(entry for entry in entries if entry.sample.domain in whole)]
    if not kept:
        raise InputError(
            f"The model learned from all {len(entries):,} samples or from their patients, so they cannot score it: "
            "give labelled samples of other patients."
        )
    remarks = []
    if trained_on:
        remarks.append(f"It was trained on {abridge(trained_on)}, so this is no estimate for a new site.")
    if whole:
        remarks.append(f"The very samples of {abridge(sorted(whole))} taught it, so their score flatters it.")
    if len(kept) < len(entries):
        count = len(entries) - len(kept)
        remarks.append(f"{count:,} samples are left out, as the model learned from them or from their patients.")
    return kept, remarks


def _figures(task: Task, outcomes: Sequence[Outcome], metric: str) -> dict[str, Any]:
    scores = task.summarize(outcomes)
    return {name: None if math.isnan(value) else value for name, (value, _) in scores.items()} | {
        "n": len(outcomes),
        "undefined": {name: len(outcomes) - n for name, (_, n) in scores.items() if n < len(outcomes)},
        "estimate": task.estimate(outcomes, metric).model_dump(),
    }
