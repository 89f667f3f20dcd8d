"""A model at a new site: checking it there, and adapting it."""

import itertools
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farfield.adaptation import methods, to_label
from farfield.adaptation.adapted_model import adapted_model, review_in_words
from farfield.adaptation.choice import Choice, choose, refuse_request
from farfield.adaptation.findings import Findings, kept_of, shares_by_class
from farfield.adaptation.mix import read_mix
from farfield.adaptation.new_classes import new_classes, with_classes
from farfield.adaptation.samples import raise_or_skip, read_samples, usable_samples, with_learned_marked
from farfield.adaptation.site import SiteModel
from farfield.api.models import match_modalities, opened, settings_for
from farfield.core.console import warn
from farfield.core.errors import InputError, abridge, by_cause
from farfield.data.dataset import Sample, sites_in_words
from farfield.data.decoder import decode
from farfield.data.inputs import as_list, find_samples
from farfield.data.layouts import read_dataset
from farfield.data.layouts.rows import IN_MEMORY, Rows, Source, is_table, path_of
from farfield.display.notebook import Result
from farfield.display.pictures import thumbnail
from farfield.models.backbones import Builder
from farfield.pipeline.card import CARD, WEIGHTS, ModelCard, write_model
from farfield.pipeline.model import Model
from farfield.report.site_page import SitePage, is_site_page
from farfield.storage.files import PathLike, locked, remove_partial_files
from farfield.storage.outputs import Guard

PAGE = "report.html"
SHOWN = 12  # of the least familiar samples
COMPARED, COMPARED_SCANS = 6, 2  # that the parent and the new model both answer on the page


def check(
    model: Model | PathLike,
    paths: PathLike | Iterable[PathLike] | Rows,
    *,
    out: PathLike | None = None,
    skip_bad: bool = False,
    network: Builder | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Say how a new site's files look to a model. With `out`, also write report.html and to-label.csv there.

    The result has `unfamiliar_site`, for a classifier `expected_accuracy` and its `expected_range`, and the `verdict`
    in sentences. A figure is None where the data cannot back it.

    Example:
        farfield.check("runs/a/model", "new-site")["expected_accuracy"]
    """
    model, inputs = opened(model, network, device), as_list(paths)
    if others := [each for each in inputs if not (isinstance(each, str | os.PathLike) or is_table(each))]:
        raise InputError(f"check reads files, and got a {type(others[0]).__name__}: give paths, or a table of them.")
    given = list(map(path_of, inputs))
    card, task = model.card, model.task
    samples, problems = find_samples(inputs, card.preprocessing)
    if out is not None:
        guard = _guard(model, given, samples, Path(out), overwrite)
        _claim_for_check(Path(out), guard)
    if not skip_bad:
        raise_or_skip(problems, len(samples), skip_bad)
    rows = [(sample, *kept_of(answer, task)) for sample, _, answer in model.answers(samples, problems)]
    raise_or_skip(problems, len(rows), skip_bad)
    read, styles, features, values = zip(*rows, strict=True)
    patients = np.array([each.group or each.name for each in read])
    probabilities = None if values[0] is None else np.stack(values)
    findings = Findings(card, np.stack(styles), np.stack(features), patients, probabilities)
    found, distances = findings.summary(), findings.distances
    if out is None:
        return Result(found)

    count, page, manifest = min(len(read), task.labels_to_ask()), Path(out, PAGE), Path(out, to_label.MANIFEST)
    found["verdict"].append(f"To adapt the model, label the first {count} rows of {manifest.name}.")
    ranked = to_label.to_be_labelled(read, count)
    strangest = [] if distances is None else [(read[at], distances[at]) for at in np.argsort(-distances)[:SHOWN]]
    decoding = card.preprocessing.decoding
    pictures = [(each.name, far, thumbnail(decode(each, decoding).arrays["image"])) for each, far in strangest]
    shares = {"At this site": found.get("predicted"), "On the data that it knows": found.get("source_predicted")}
    _claim_for_check(Path(out), guard)  # someone may have begun to label meanwhile
    to_label.write_manifest(manifest, ranked, task)
    SitePage(
        kind="check",
        title=f"The site {'in ' * (IN_MEMORY in given)}{abridge([path.absolute().name for path in given], 3)}",
        verdict=found["verdict"],
        calm=not found["unfamiliar_site"] and found["model_works"] is not False,
        facts={"Model": str(model), "Its sources": sites_in_words(card.source_domains), "Samples": f"{len(read):,}"},
        shares={whose: each for whose, each in shares.items() if each},
        pictures=pictures,
        has_threshold=found["unfamiliar_samples"] is not None,
    ).write(page)
    return Result(found | {"report": str(page), "to_label": str(manifest)})


def adapt(
    model: Model | PathLike,
    data: Source,
    *,
    out: PathLike,
    method: str | None = None,
    mix: str | Mapping[str, float] | None = None,
    minutes: float = 5,
    source_data: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    skip_bad: bool = False,
    network: Builder | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write `out`/model for the site in `data`, which may have no labels, some or all, and `out`/report.html.

    The result has the `model` folder, the `method` (None if the model was left as it was) and the `verdict` in
    sentences. Given labels, it has the `scores` before adapting ("parent") and after each method that was tried, with
    their intervals in `estimates`.
    `mix` says roughly how common each class is at the site, as in {"tumour": 0.2}.
    To keep to the `minutes`, it looks at fewer samples and trains for fewer steps.
    `settings` takes the `data.*` settings.

    Example:
        farfield.load(farfield.adapt("runs/a/model", "new-site", out="runs/new-site")["model"])
    """
    if not minutes > 0:
        raise InputError(f"--minutes must be above 0, and is {minutes:g}.")
    deadline = time.monotonic() + 60 * minutes
    method = method and "+".join(methods.parts_of(method))
    if source_data and not (method and methods.SOURCES in methods.needs_of(method)):
        raise InputError("Only uda reads --source-data: add --method uda, or leave it out.")
    model, out = opened(model, network, device), Path(out)
    card, task, chosen = model.card, model.task, settings_for(model.card, settings, skip_bad)
    given, place = [data, source_data] if source_data else [data], path_of(data)
    paths = list(map(path_of, given))
    datasets = [read_dataset(each, chosen, labelled=number > 0) for number, each in enumerate(given)]
    for path, dataset in zip(paths, datasets, strict=True):
        match_modalities(dataset, card.preprocessing, path)
        for notice in by_cause(dataset.notices):
            warn(notice)
    guard = _guard(model, paths, [sample for each in datasets for sample in each.samples], out, overwrite)
    _claim_for_adapt(out, guard)

    new = datasets[0]
    if new.named_task not in (None, card.task) and any(each.is_labelled for each in new.samples):
        raise InputError(f"{model} does {card.task}, but {place} is for {new.task}: give data of the model's kind.")
    if len(new.domains) > 1:
        warn(f"{place} holds {abridge(new.domains)}, which count as one site: adapt to each alone if they differ.")
    if added := new_classes(new, task, place):
        model = with_classes(model, added)
        task = model.task
    shares = {} if mix is None else read_mix(mix, task)
    usable = usable_samples(new.samples, task, place, chosen.accept_drafts)
    entries = read_samples(usable, task, new.problems, chosen.skip_bad)
    sources = []
    for old in datasets[1:]:
        own = [each for each in old.samples if each.domain in card.source_domains and each.splits != ("test",)]
        if not own or old.task != card.task:
            trained_on = sites_in_words(card.source_domains)
            raise InputError(f"{source_data} has no masks of the model's sources ({trained_on}): give its data.")
        sources = read_samples(own, task, old.problems, chosen.skip_bad)
    labelled = [each for each in entries if each.sample.is_labelled]
    drafts, labelled = sum(each.sample.is_draft for each in labelled), with_learned_marked(labelled, card)
    site = SiteModel.of(model, entries, labelled, sources, deadline)
    if added and methods.LABELS not in methods.needs_of(method := method or str(methods.for_labels(site))):
        raise InputError(f"--method {method} learns from no label, so it cannot add {abridge(added)}: leave it out.")
    site.mix = shares
    refuse_request(site, method)

    with locked(out):
        choice = choose(site, method)
        if added:
            choice.reasons.append(f"The model lacked {abridge(added)}, and has now learned that too.")
        if choice.scores and (learned := sum(each.sample.is_draft for each in labelled) - drafts):
            choice.reasons.append(f"The scores leave out {learned} of the samples, which had taught the model before.")
        if choice.scores and drafts:
            choice.reasons.append(f"The scores leave out {drafts} of the masks, which are still as a model drew them.")
        if len(site.labelled) < len(labelled):
            choice.reasons.append(f"The --minutes allowed for {len(site.labelled):,} of the {len(labelled):,} labels.")
        adapted = adapted_model(choice, model)
        page = _adapt_page(choice, adapted, model, place)
        _claim_for_adapt(out, guard)  # not every writer takes the lock
        remove_partial_files(out / "model")
        write_model(out / "model", adapted.card, adapted.module)
        page.write(out / PAGE)
    done = {
        "model": str(out / "model"),
        "report": str(out / PAGE),
        "method": choice.method,
        "verdict": page.verdict,
        "metric": site.metric,
        "scores": {name: float(np.nan_to_num(each.value)) for name, each in page.scores.items()},
        "estimates": {name: each.model_dump() for name, each in page.scores.items()},
    }
    return Result(done)


def _adapt_page(choice: Choice, adapted: Model, parent: Model, data: Path) -> SitePage:
    card = adapted.card
    verdict, site, known = choice.verdict, choice.parent, card.verdict or parent.card.verdict
    if known and not known.score.works:
        verdict.append(str(known) if card.verdict else f"This was found before adapting. {known}")
    verdict += card.make_task().calibrator.remarks([])
    if card.review:
        verdict.append(review_in_words(card.review))
    models = {"Before adapting": site} | ({"After adapting": choice.model} if choice.method else {})
    return SitePage(
        kind="adapt",
        title=f"A model for {'the site in ' * (data.is_file() or data == IN_MEMORY)}{data.absolute().name}",
        verdict=verdict,
        calm=not known or known.score.works,
        facts={
            "Adapted from": str(parent),
            "Samples used": f"{len(site.entries):,}",
            "Labels": f"{len(site.labelled):,}",
        },
        shares={name: shares_by_class(card, each.probabilities()) for name, each in models.items() if card.review},
        scores={name: each.estimate for name, each in choice.scores.items()},
        gain=choice.gain,
        compared=_compared(choice, parent, adapted) if choice.method else [],
    )


def _compared(choice: Choice, *models: Model) -> list[tuple[str, list[tuple[str, bytes]]]]:
    """Each model's answer and preview for a few samples that did not teach; of a classifier, those that changed."""
    site, taught = choice.parent, {entry.info.digest for entry in choice.parent.labelled}
    entries = site.entries
    if site.task.single_label:
        changed = site.probabilities().argmax(1) != choice.model.probabilities().argmax(1)
        entries = list(itertools.compress(entries, changed))
    most = COMPARED_SCANS if site.task.preprocessing.takes_scans else COMPARED
    samples = [entry.sample for entry in entries if entry.info.digest not in taught][:most]
    shown: dict[str, list[tuple[str, bytes]]] = {sample.name: [] for sample in samples}
    for model in models:
        for sample, decoded, answer in model.answers(samples, []):
            words = model.task.output.in_words(model.task.output.prediction(sample, answer, False, decoded))
            caption, jpeg = next(iter(model.task.output.previews(decoded.arrays["image"], answer).items()))
            shown[sample.name].append((f"{words} ({caption})" if caption else words, jpeg))
    return list(shown.items())


def _guard(model: Model, paths: Sequence[Path], samples: Sequence[Sample], out: Path, overwrite: bool) -> Guard:
    if any(out.resolve().is_relative_to(file.parent.resolve()) for file in model.files):
        raise InputError(f"{out} lies in the folder of the model that is read: choose another --out.")
    return Guard([*model.files, *paths, *(file for sample in samples for file in sample.files)], overwrite)


def _claim_for_check(out: Path, guard: Guard) -> None:
    """Not even --overwrite discards a person's labels."""
    manifest = out / to_label.MANIFEST
    if manifest.is_file() and manifest.stat().st_size and not to_label.is_blank_manifest(manifest):
        raise InputError(f"{manifest} has been filled in or edited, and is kept: move it, or choose another --out.")
    guard.claim([manifest], ours=to_label.is_blank_manifest)
    _claim_page(out / PAGE, guard, "check")


def _claim_for_adapt(out: Path, guard: Guard) -> None:
    """A run that was killed leaves a card without its weights, or only partial files."""
    folder = out / "model"
    adapted = ModelCard.is_at(folder / CARD) and ModelCard.read(folder / CARD).adaptation is not None
    ours = adapted or all(path.name.startswith(".partial-") for path in folder.glob("*"))
    guard.claim([folder / CARD, folder / WEIGHTS], folders=[folder], ours=lambda path: ours)
    _claim_page(out / PAGE, guard, "adapt")


def _claim_page(page: Path, guard: Guard, kind: str) -> None:
    """The ledger tells whether a page was changed, but not which command wrote it."""
    guard.claim([page], ours=lambda path: is_site_page(path, kind))
    if not guard.overwrite and page.is_file() and page.stat().st_size and not is_site_page(page, kind):
        raise InputError(f"{page} is the page of another command: choose another --out, or give --overwrite.")
