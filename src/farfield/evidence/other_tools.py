"""Another tool's table or masks, judged as a model's own answers are."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from skimage.measure import label
from skimage.segmentation import relabel_sequential

from farfield.core.console import progress
from farfield.core.errors import InputError, abridge, raise_problems
from farfield.core.settings import IGNORED, DataSettings
from farfield.data.cache import CachedSample
from farfield.data.decoder import Decoded, decode
from farfield.data.layouts.image_files import gather
from farfield.data.preprocessing import Counting
from farfield.evidence.answer_table import AnswerTable, answers_in
from farfield.evidence.matching import match
from farfield.formats.files import MANIFEST_SUFFIXES, is_image, walk
from farfield.formats.mask_files import NUMBERED
from farfield.formats.objects import FoundObjects, LabelledObjects
from farfield.metrics.metric import METRICS
from farfield.models.predictor import PredictorOutput
from farfield.pipeline.card import CARD, WEIGHTS
from farfield.tasks import Segmentation, Task
from farfield.tasks.outcomes import Outcome
from farfield.tasks.segmentation.plan import counting_for

NOTHING = torch.zeros(0)  # in place of a network's features and style
SUSPICIOUSLY_MANY = 50
MOST_PARTS = 2  # of a numbered object, on average


@dataclass(frozen=True)
class Judged:
    task: Task
    entries: list[CachedSample]
    outcomes: list[Outcome]
    cautions: list[str]


def holds_answers(path: Path) -> bool:
    """Whether it is a table or a folder of masks, and so no model."""
    if not path.is_dir():
        return path.is_file() and path.suffix.lower() in MANIFEST_SUFFIXES
    is_model = any((folder / name).exists() for folder in (path, path / "model") for name in (CARD, WEIGHTS))
    return not is_model and any(map(is_image, walk(path)))


def files_of(source: Path) -> list[Path]:
    return gather(source, list(walk(source)))[0] if source.is_dir() else [source]


def judge_answers(
    source: Path, task: Task, entries: Sequence[CachedSample], settings: DataSettings, *, own_decisions: bool
) -> Judged:
    """Without `own_decisions`, the task's threshold decides from the table's probabilities."""
    if source.is_dir():
        files = files_of(source)
        entries, places, cautions = _answered(
            source, [e.relative_to(source).as_posix() for e in files], entries, settings
        )
        outcomes, numbered = _of_masks(source, task, entries, [files[at] for at in places], settings)
        if numbered:
            counting = task.preprocessing.model_copy(update={"objects": task.preprocessing.objects or Counting()})
            task = task.for_given_answers(task.classes, counting)
        elif task.preprocessing.objects or any(entry.info.census for entry in entries):
            cautions.append(f"The masks of {source} are read as classes, so objects that touch there count as one.")
        return Judged(task, entries, outcomes, cautions)
    table = AnswerTable(source, settings)
    entries, places, cautions = _answered(source, table.names, entries, settings)
    table.table.rows = [table.table.rows[at] for at in places]
    answers = answers_in(task, table)
    if others := answers.task.classes[len(task.classes) :]:
        cautions.append(
            f"{source} also answers {abridge(others)}, which is no class of the data and counts as an error."
        )
    if not own_decisions and (others or (answers.said is not None and np.isin(answers.values, (0, 1)).all())):
        raise InputError(f"--threshold needs the probabilities of the data's classes, which {source} lacks: add them.")
    said = answers.said if own_decisions and answers.said is not None else [None] * len(entries)
    outcomes = [
        replace(answers.task.judge(entry, _as_outputs([values]), slice(None), True), said=own)
        for entry, values, own in zip(entries, answers.values, said, strict=True)
    ]
    if (
        len(outcomes) >= SUSPICIOUSLY_MANY
        and answers.task.score(outcomes, task.metrics[0]) == METRICS[task.metrics[0]].perfect
    ):
        cautions.append(f"{source} makes no mistake at all. Check that it holds the tool's answers, not the true ones.")
    return Judged(answers.task, entries, outcomes, cautions)


def _answered(
    source: Path, names: Sequence[str], entries: Sequence[CachedSample], settings: DataSettings
) -> tuple[list[CachedSample], list[int], list[str]]:
    """Return the entries that have an answer, the places of their answers, and cautions."""
    found = match(source, names, [entry.sample for entry in entries])
    if not found:
        raise InputError(
            f"{source} answers for none of the samples: it names {abridge(names, 2) or 'nothing'}, "
            f"and the data {abridge([entry.sample.name for entry in entries], 2)}. Use the data's names."
        )
    sites, cautions = {entries[at].sample.domain for at in found}, []
    if absent := sorted({entry.sample.domain for entry in entries} - sites):
        cautions.append(f"{source} has no answers for {abridge(absent)}, so it is scored on the other sites alone.")
    if missing := [e.sample.name for at, e in enumerate(entries) if at not in found and e.sample.domain in sites]:
        lack = f"{source} has no answer for {len(missing):,} of the samples ({abridge(missing, 3)})"
        if not settings.skip_bad:
            raise InputError(f"{lack}: add them, or give --skip-bad to score the rest.")
        cautions.append(f"{lack}. If those were the hard ones, its score flatters it.")
    return [entries[at] for at in sorted(found)], [found[at] for at in sorted(found)], cautions


def _as_outputs(slices: Iterable[np.ndarray]) -> Iterator[PredictorOutput]:
    return (PredictorOutput(torch.from_numpy(each), NOTHING, NOTHING) for each in slices)


def _of_masks(
    folder: Path, task: Task, entries: Sequence[CachedSample], files: Sequence[Path], settings: DataSettings
) -> tuple[list[Outcome], bool]:
    """Also whether the masks number their objects. That is read where the labels hold objects of one class."""
    if not isinstance(task, Segmentation):
        raise InputError(
            f"{folder} holds images and no model, and the data is for {task.name}: give a table of answers."
        )
    count, outcomes, problems, numbered = len(task.classes), [], [], False
    coding = task.coding
    numbering = coding.model_copy(update={"instances": True})
    countable = count == 2 and counting_for([entry.info for entry in entries], coding, settings)
    decoding = replace(task.preprocessing.decoding, numbering=numbering if countable else None)
    pairs = zip(task.geometry.prepare(entries), files, strict=True)
    for entry, file in progress(pairs, "Scoring", len(files)):
        try:
            theirs = decode(replace(entry.sample, mask=file, class_masks=(), segments=(), recoding=()), decoding)
        except InputError as error:
            problems.append(str(error))
            continue
        objects = _numbered_objects(theirs, task.reference(entry) != IGNORED)
        classes = (numbering if objects else coding).classes_of(theirs.info.mask_values).clip(0)
        if classes.max() >= count:
            problems.append(f"{file} holds values that are no class: give masks with the values {list(coding.values)}.")
            continue
        one_hot = (classes[plane] == np.arange(count)[:, None, None] for plane in theirs.arrays["mask"])
        outputs = _as_outputs(each.astype(np.float32) for each in one_hot)
        outcomes.append(task.judge(entry, outputs, slice(None), True, objects))
        numbered |= bool(objects and (NUMBERED in theirs.info.notes or classes.sum() > 1))
    raise_problems(problems)
    return outcomes, numbered


def _numbered_objects(mask: Decoded, scored: np.ndarray) -> FoundObjects | None:
    """None if its values are classes, which shows in that each lies in many places."""
    if not mask.info.census:
        return None
    labelled = LabelledObjects(*(mask.arrays[f"object_{name}"] for name in LabelledObjects._fields))
    numbered = labelled.numbered(scored.shape)
    if label(numbered).max() > MOST_PARTS * len(labelled.sizes):
        return None
    numbered = relabel_sequential(numbered * scored)[0]
    return FoundObjects(numbered, np.ones(numbered.max(), int), np.ones(numbered.max()))
