"""Telling the masks that are still as a model drew them. A model would agree with these, so they cannot score it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from farfield.data.cache import CachedSample
from farfield.data.dataset import Sample
from farfield.formats.annotations import annotations_in
from farfield.storage.files import content_digest, file_digest, read_ledger, write_bytes
from farfield.tasks import Task


def untouched(samples: Sequence[Sample]) -> set[Sample]:
    """Return the samples whose mask's file still holds what Farfield wrote into it."""
    files = {each.mask for each in samples if each.mask}
    ledgers = {folder: read_ledger(folder) for folder in {file.parent for file in files}}
    written = {file: ledgers[file.parent].get(file.name) for file in files}
    unchanged = {file for file, digests in written.items() if digests and file_digest(file) in digests}

    def is_untouched(sample: Sample) -> bool:
        if not sample.mask or sample.mask in unchanged:
            return bool(sample.mask)
        kind = annotations_in(sample.mask)
        return bool(kind and kind.is_draft(sample.mask, sample.images[0]))

    return set(filter(is_untouched, samples))


def remember_draft(entry: CachedSample, task: Task) -> None:
    """Note what the mask covers, so that it is still known as a draft after a tool has only saved it again."""
    assert entry.sample.mask
    write_bytes(_note(entry.sample.mask), _covered(entry, task))


def with_drafts_marked(entries: Sequence[CachedSample], task: Task) -> list[CachedSample]:
    drafts = untouched([entry.sample for entry in entries])

    def is_draft(entry: CachedSample) -> bool:
        note = entry.sample.mask and _note(entry.sample.mask)
        return entry.sample in drafts or bool(note and note.is_file() and note.read_bytes() == _covered(entry, task))

    return [replace(each, sample=replace(each.sample, is_draft=True)) if is_draft(each) else each for each in entries]


def _note(mask: Path) -> Path:
    return mask.with_name(f".{mask.name}.as-drawn")


def _covered(entry: CachedSample, task: Task) -> bytes:
    return content_digest(task.reference(entry).astype("<i2").tobytes()).encode()
