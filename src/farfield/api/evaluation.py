"""Scoring a model, or another tool's answers, on labelled data."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, fields
from pathlib import Path
from typing import Any

import farfield
from farfield.api.scoring import Request, Scored, as_subject, files_of_subject, score
from farfield.core.assignments import flatten, take_section
from farfield.core.console import say, warn
from farfield.core.errors import InputError
from farfield.core.settings import PageSettings
from farfield.data.dataset import ONLY_DOMAIN, sites_in_words
from farfield.data.layouts.columns import NOT_USED
from farfield.data.layouts.rows import Source
from farfield.display.notebook import Result
from farfield.evidence.columns import find_columns, groups_by
from farfield.evidence.comparison import Comparison, Disagreement
from farfield.evidence.examples import explained_examples
from farfield.evidence.groups import group_scores
from farfield.evidence.limits import data_digest, not_tested
from farfield.evidence.operating_point import operating_point, operating_point_in_words
from farfield.evidence.patients import by_patient, patient_names
from farfield.metrics.detection import SHARES
from farfield.metrics.metric import METRICS, Estimate
from farfield.models.backbones import Builder
from farfield.pipeline.card import Verdict
from farfield.pipeline.model import Model
from farfield.report import evidence_tables as tables
from farfield.report.model_page import POOLED, ModelPage
from farfield.storage.files import PathLike, content_digest, file_digest, write_csv
from farfield.storage.outputs import Guard
from farfield.storage.records import Record
from farfield.study.request import Names
from farfield.tasks import Task
from farfield.tasks.outcomes import Outcome, by_domain
from farfield.tasks.output import write_rows

SCORES_FILE, SAMPLES_FILE, PAGE_FILE = "scores.json", "samples.csv", "report.html"
GROUPS_FILE, DISAGREEMENTS_FILE = "groups.csv", "disagreements.csv"
GROUP_COLUMNS = ("by", "group", "metric", "value", "low", "high", "n", "patients", "gap")
SHOWN_DISAGREEMENTS = 10


class Evaluation(Record):
    """`scores.json`: what `evaluate` returned."""

    scores: dict[str, Any]


def evaluate(
    model: Model | PathLike,
    data: Source,
    *,
    masks: PathLike | None = None,
    target: Names | None = None,
    by: str | Sequence[str] | None = None,
    threshold: float | None = None,
    against: Model | PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    skip_bad: bool = False,
    network: Builder | None = None,
    device: str = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score a model on the target domains, by default on all. `out` gets a page and each sample's result.

    Args:
        model: a model, or another tool's answers: a table with `path` and `label` or `value`, or a folder of masks.
        masks: the folder of the true masks, if `data` holds only the images.
        by: columns of the manifest. Each of their groups gets a score.
        threshold: the probability from which on the class `train.positive`, or each of several labels, is found.
        against: a second model or tool, to compare with on the same samples. It keeps its own threshold.

    The result has `n`, each metric's value (None where undefined), the count of `undefined` cases by metric, the main
    metric's `estimate` with its interval, and the same again for each of the `domains`. `left_out` counts the samples
    that were not scored because the model learned from them or from their patient, and `verdict` has sentences.
    `cautions` are those of them that say why the score may not hold at a new site. Where they apply, it also has
    `sensitivity`, `specificity`, the `operating_point`, `groups`, `by_patient`, and the `difference` from `against`.

    Example:
        farfield.evaluate("runs/a/model", "my-data", target="clinic-c")["accuracy"]
    """
    data = list(data) if isinstance(data, Iterator) else data  # a second model reads it again
    given = flatten(settings or {})
    page, positive = take_section(given, "page", PageSettings), given.pop("train.positive", None)
    request = Request(
        data, Path(masks) if masks else None, target, given | ({"data.skip_bad": True} if skip_bad else {})
    )
    subject, rival = (
        as_subject(model, network, device),
        None if against is None else as_subject(against, network, device),
    )
    dataset = request.dataset_for(subject)
    columns = find_columns(dataset, by or ())
    if columns:
        dataset.notices = [each for each in dataset.notices if NOT_USED not in each]
    if out:
        read = [request.path, *(file for each in dataset.samples for file in each.files)]
        guard = Guard([*read, *files_of_subject(subject), *(files_of_subject(rival) if rival else ())], overwrite)
        guard.claim(
            [Path(out, name) for name in (SCORES_FILE, SAMPLES_FILE, PAGE_FILE)],
            ours=lambda path: Evaluation.is_at(Path(out, SCORES_FILE)),
        )
        guard.claim([Path(out, GROUPS_FILE), Path(out, DISAGREEMENTS_FILE)])

    ours = score(subject, dataset, request, threshold, None if positive is None else str(positive))
    task, outcomes = ours.task, ours.outcomes
    samples = [each.sample for each in outcomes]
    metric = task.choose_metric(samples)
    metrics = task.leading_metrics(metric)
    groups = group_scores(task, outcomes, metrics, {name: groups_by(name, dataset, samples) for name in columns})
    scores = _figures(task, outcomes, metric)
    scores["domains"] = {domain: _figures(task, part, metric) for domain, part in by_domain(outcomes).items()}
    if groups:
        scores["groups"] = [{"by": e.by, "group": e.group, **e.score.model_dump(), "gap": e.gap} for e in groups]
    estimates, averaged = by_patient(task, outcomes, metrics)
    if estimates:
        scores["by_patient"] = {"averaged": averaged, "scores": {each.metric: each.model_dump() for each in estimates}}

    cautions, notices, sentences, disagreements = list(ours.cautions), list(ours.notices), [], []
    if rival:
        theirs = ours.rival(rival, request)
        cautions, notices = _of_both(cautions, theirs.cautions, rival), _of_both(notices, theirs.notices, rival)
        comparison = Comparison.on_shared(task, outcomes, theirs.task, theirs.outcomes)
        if not comparison.ours:
            raise InputError(f"No sample can score both {subject} and {rival}: give data that taught neither.")
        disagreements = comparison.disagreements()
        sentences.append(_add_comparison(scores, comparison, metric, str(rival), disagreements))
    for notice in notices:
        say(notice)
    for caution in cautions:
        warn(caution)

    headline = Estimate(**scores["estimate"])
    sentences += [*operating_point_in_words(task, outcomes), *tables.gaps_in_words(scores.get("groups", ()))]
    sentences += [*task.calibrator.remarks(outcomes), *([_next_step(headline, ours)] if ours.model else [])]
    lead = Verdict(score=headline, on="these samples").of("model" if ours.model else "tool")
    tools = [each for each in (subject, rival) if isinstance(each, Path)]
    scores |= {
        "left_out": ours.left_out,
        "cautions": cautions,
        "verdict": [lead, *cautions, *sentences],
        "not_tested": not_tested(task, ours.entries, groups, tools=tools, skipped=ours.skipped, compared=bool(rival)),
        "digests": {"data": data_digest(ours.entries), "model": _digest(subject)}
        | ({"against": _digest(rival)} if rival else {}),
    }
    scores = _without_nans(scores)
    if out:
        _write_tables(Path(out), scores, ours, disagreements)
        _page(scores, ours, request, page.mistakes).write(Path(out, PAGE_FILE))
    return Result(scores, tables.printed_tables(scores))


def _of_both(ours: list[str], theirs: list[str], rival: Model | Path) -> list[str]:
    """Say whom each remark is about, and say it once if it holds for both."""
    first = [f"Of both: {each}" if each in theirs else each for each in ours]
    return first + [each if str(rival) in each else f"Of {rival}: {each}" for each in theirs if each not in ours]


def _figures(task: Task, outcomes: Sequence[Outcome], metric: str) -> dict[str, Any]:
    scores, point = task.summarize(outcomes), operating_point(task, outcomes)
    figures: dict[str, Any] = {name: value for name, (value, _) in scores.items()}
    if len(point) == 1:
        figures |= {name: shares[name]["value"] for shares in point.values() for name in SHARES}
    figures |= {
        "n": len(outcomes),
        "undefined": {name: len(outcomes) - n for name, (_, n) in scores.items() if n < len(outcomes)},
        "estimate": task.estimate(outcomes, metric).model_dump(),
    }
    return figures | ({"operating_point": point} if point else {})


def _without_nans(value: Any) -> Any:
    """JSON has none."""
    if isinstance(value, dict):
        return {key: _without_nans(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_nans, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _add_comparison(
    scores: dict[str, Any], comparison: Comparison, metric: str, other: str, disagreements: list[Disagreement]
) -> str:
    """Return its sentence for the verdict."""
    differences = {name: comparison.difference(name) for name in comparison.metrics(metric)}
    for site, part in by_domain(comparison.ours).items():
        there = Comparison.on_shared(comparison.task, part, comparison.other_task, comparison.theirs)
        scores["domains"][site]["difference"] = there.difference(metric).model_dump()
    scores |= {
        "against": other,
        "difference": differences[metric].model_dump(),
        "differences": {name: each.model_dump() for name, each in differences.items()},
        "disagreements": [asdict(each) for each in disagreements[:SHOWN_DISAGREEMENTS] if each.answer != each.other],
    }
    return tables.differences_in_words(list(differences.values()), other)


def _next_step(headline: Estimate, scored: Scored) -> str:
    domains = by_domain(scored.outcomes).keys()
    if not headline.works:
        return "Check the labels with `farfield inspect`. If they are right, give them to `farfield adapt`."
    if scored.model and domains <= set(scored.model.card.source_domains) - {ONLY_DOMAIN}:  # an unnamed site may be new
        return "To learn how it does elsewhere, run `farfield evaluate` on labelled samples of another site."
    if headline.value == METRICS[headline.metric].perfect:
        return "To use it, run `farfield predict` or `farfield serve`."
    these = "these labels" if len(domains) == 1 else "the labels of one site"
    return f"If that is not good enough for your use, give {these} to `farfield adapt`."


def _digest(subject: Model | Path) -> str | None:
    """Of a model's weights, of a table's file, or of a folder's masks."""
    if isinstance(subject, Model):
        return subject.card.digest
    digests = sorted(file_digest(file) for file in files_of_subject(subject) if file.is_file())
    return digests[0] if subject.is_file() else content_digest(" ".join(digests).encode())


def _write_tables(out: Path, scores: dict[str, Any], scored: Scored, disagreements: list[Disagreement]) -> None:
    Evaluation(scores=scores).write(out / SCORES_FILE)
    rows, patients = map(scored.task.output.outcome_row, scored.outcomes), patient_names(scored.outcomes)
    if any(patients):
        rows = (row | {"patient": patient} for row, patient in zip(rows, patients, strict=True))  # type: ignore[assignment]
    write_rows(out / SAMPLES_FILE, rows)
    optional = {
        GROUPS_FILE: (GROUP_COLUMNS, [[each[name] for name in GROUP_COLUMNS] for each in scores.get("groups", ())]),
        DISAGREEMENTS_FILE: (
            [each.name for each in fields(Disagreement)],
            [list(astuple(each)) for each in disagreements],
        ),
    }
    for name, (header, cells) in optional.items():
        if cells or (out / name).exists():  # an earlier evaluation's rows must not pass for this one's
            write_csv(out / name, header, cells)


def _page(scores: dict[str, Any], scored: Scored, request: Request, pictures: int) -> ModelPage:
    from farfield.report.sections.forest import forest_plot  # only a page needs matplotlib

    model, task, outcomes, headline = scored.model, scored.task, scored.outcomes, Estimate(**scores["estimate"])
    overall = {name: task.score(outcomes, name) for name in task.leading_metrics(headline.metric)}
    groups: list[Any] = (
        [forest_plot(scores["groups"], overall), *tables.group_table(scores)] if "groups" in scores else []
    )
    digests = {"data": "the scored samples and their labels", "model": "the weights" if model else "the answers"}
    record = {
        "Data": str(request.path),
        "Scored": f"{headline.n:,} samples of {sites_in_words(list(scores['domains']))}"
        + (f", from {headline.patients:,} patients" if headline.patients < headline.n else ""),
        **{
            f"Digest of {digests.get(key, scores.get('against'))}": each
            for key, each in scores["digests"].items()
            if each
        },
        **({"Digest of model.json": file_digest(model.files[0])} if model and model.files else {}),
        "Made by": f"Farfield {farfield.__version__}",
    }
    return ModelPage(
        title=f"Evaluation of {scored.subject}",
        verdict=scores["verdict"],
        works=headline.works,
        card=model.card if model else None,
        task=task,
        metric=headline.metric,
        outcomes=outcomes,
        scored_on=f"{SAMPLES_FILE}, beside this page, has each sample's result.",
        examples=task.output.examples(model.module, scored.entries, outcomes, pictures) if model else {},
        facts=model.facts() if model else {},
        tables=[*tables.main_tables(scores), *groups],
        headline=headline,
        headline_is=POOLED,
        heat_maps=explained_examples(model, outcomes, pictures) if model else (),
        not_tested=scores["not_tested"],
        record=record,
    )
