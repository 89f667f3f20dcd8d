"""A new site's samples, labelled in part or not at all, as a model takes them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from farfield.adaptation.drafts import untouched, with_drafts_marked
from farfield.adaptation.site import unlabelled
from farfield.adaptation.to_label import changed_since_labelled
from farfield.core.console import warn
from farfield.core.errors import InputError, abridge, by_cause, by_note, raise_problems
from farfield.core.names import fold, natural_order
from farfield.core.random import stream
from farfield.data.cache import CachedSample, cached, read_all
from farfield.data.dataset import Sample
from farfield.data.layouts.columns import DIGEST
from farfield.data.splits import unseen
from farfield.pipeline.card import ModelCard
from farfield.tasks import Task


def usable_samples(given: Sequence[Sample], task: Task, path: Path, accept_drafts: bool = False) -> list[Sample]:
    """Return all samples whose label may teach the model, and as many of the others as the methods look at."""
    # The labels of a test split stay unused, so that it can score the new model.
    samples = [
        each.without_answers(but="" if each.splits == ("test",) else task.label_field or task.label_column)
        for each in given
    ]
    if path.is_dir() and not accept_drafts:  # whoever names a draft in a manifest has accepted it
        samples = _without_drafts(samples)
    if changed := changed_since_labelled(samples, path):
        warn(
            f"{len(changed)} files have changed since they were labelled, so they count as unlabelled: "
            f"{abridge(natural_order(each.name for each in changed), 3)}. "
            f"If they show the same as before, empty their cells under '{DIGEST}'."
        )
        samples = [unlabelled(each) if each in changed else each for each in samples]
    labels, known = natural_order(name for each in samples for name in each.label_names), set(map(fold, task.classes))
    unknown = [label for label in labels if fold(label) not in known]
    if unknown and unknown == labels and path.is_dir():
        warn(f"{abridge(unknown, 3)} under {path} are not the model's classes, so the pictures count as unlabelled.")
        samples = list(map(unlabelled, samples))
    elif unknown:
        raise InputError(
            f"{path} has the labels {abridge(unknown)}, and the model knows only {abridge(task.classes, 12)}: "
            "correct them or leave them empty."
            + (" To add a class, name it in a table beside some of the model's own." if task.single_label else "")
        )
    others = [each for each in samples if not each.is_labelled]
    chosen = stream("site").permutation(len(others))[: task.site_samples]
    return [*(each for each in samples if each.is_labelled), *(others[place] for place in sorted(chosen))]


def _without_drafts(samples: list[Sample]) -> list[Sample]:
    """Take away the masks that are still as `predict` wrote them, which would teach a model its own mistakes."""
    if drafts := untouched(samples):
        warn(
            f"{len(drafts)} of the masks are drafts that nobody has changed, so their images count as unlabelled: "
            f"{abridge(natural_order(each.name for each in drafts), 3)}. "
            "If you checked them all and they are right, add --set data.accept_drafts=true."
        )
    return [unlabelled(each) if each in drafts else each for each in samples]


def read_samples(samples: Sequence[Sample], task: Task, problems: list[str], skip_bad: bool) -> list[CachedSample]:
    """Decode the samples for this task. `problems` are those that are known already."""
    entries, unreadable = read_all(samples, task.preprocessing.decoding)
    usable, problems = [], [*problems, *unreadable]
    for entry in entries:
        try:
            _refuse_unfit(entry, task)
            usable.append(entry)
        except InputError as error:
            problems.append(str(error))
    raise_or_skip(problems, len(usable), skip_bad)
    for message in by_note((entry.sample.name, note) for entry in usable for note in entry.info.notes):
        warn(message)
    return with_drafts_marked(usable, task)


def read_sample(sample: Sample, task: Task) -> CachedSample:
    """Decode one sample as `read_samples` does, and print nothing."""
    _refuse_unfit(entry := cached(sample, task.preprocessing.decoding), task)
    return with_drafts_marked([entry], task)[0]


def _refuse_unfit(entry: CachedSample, task: Task) -> None:
    task.preprocessing.zoom(entry.info, entry.sample.name)
    if entry.sample.mask and max(task.classes_in(entry), default=0) >= len(task.classes):
        raise InputError(f"{entry.sample.mask} holds values that the model lacks: use {abridge(task.classes)}.")


def raise_or_skip(problems: list[str], usable: int, skip_bad: bool) -> None:
    if not (skip_bad and usable):
        raise_problems(problems, "To go on without bad samples, give --skip-bad." if usable else "")
    if not usable:
        raise InputError("No picture or scan was given: name the new site's folder, files or manifest.")
    for problem in by_cause(problems):
        warn(f"Skipped: {problem}")


def with_learned_marked(labelled: Sequence[CachedSample], card: ModelCard) -> list[CachedSample]:
    """Mark the samples that the model has learned from, by picture or by patient.

    They would flatter it, so like drafts they teach but do not score.
    """
    new = {each.sample for each in unseen(labelled, set(card.learned.split()))}
    return [
        each if each.sample in new else replace(each, sample=replace(each.sample, is_draft=True)) for each in labelled
    ]
