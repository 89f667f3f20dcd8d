"""One sample from the several rows that a table may have for a picture: one for each finding or reader."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from farfield.core.errors import abridge
from farfield.core.names import fold
from farfield.data.dataset import Dataset, Labels, Sample


@dataclass(frozen=True)
class LabelledRow:
    place: str
    reader: str
    sample: Sample


def add_merged(dataset: Dataset, file: Path, rows: Sequence[LabelledRow]) -> None:
    """Several labels are joined. Rows that give a picture two classes or two values are a problem."""
    pictures = defaultdict(list)
    for row in rows:
        pictures[row.sample.images, row.sample.domain, row.sample.splits, row.sample.group].append(row)
    disputed, repeated = [], 0
    for own in pictures.values():
        sample = own[0].sample
        if len({(fold(row.sample.label or ""), row.sample.value) for row in own}) > 1:
            said = abridge([f"{row.reader or row.place}: {row.sample.label or row.sample.value}" for row in own])
            several = " If all apply, --set data.multilabel=true." if sample.label else ""
            dataset.problems.append(
                f"{file}, {own[0].place}: the rows of {sample.name} disagree ({said}); keep one answer.{several}"
            )
            continue
        if sample.labels and len(own) > 1:
            labels = [row.sample.labels for row in own if row.sample.labels]
            sample = replace(sample, labels=_joined(labels))
            if readers := _disagreeing_readers(own):
                disputed.append(f"{sample.name} ({readers})")
        repeated += len(own) > 1
        dataset.samples.append(sample)
    if repeated:
        joined = ", with the labels of all its rows" if dataset.named_task == "multilabel" else ""
        dataset.notices.append(f"{file}: {repeated} pictures have several rows. Each is one sample{joined}.")
    if disputed:
        dataset.notices.append(
            f"Readers disagree on {len(disputed)} pictures: {abridge(disputed, 3)}. "
            "A label applies if any reader gave it."
        )


def _joined(labels: Sequence[Labels]) -> Labels:
    present = tuple(sorted({fold(name): name for each in labels for name in each.present}.values()))
    if any(each.absent is None for each in labels):
        return Labels(present)
    return Labels(present, tuple(sorted({name for each in labels for name in each.absent or ()} - set(present))))


def _disagreeing_readers(rows: Sequence[LabelledRow]) -> str:
    """What each said, if they differ. Without readers' names, a row that finds nothing contradicts the others."""
    said: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        names = row.sample.label_names
        said[row.reader or ("some rows" if names else "others")].update(map(fold, names))
    if len(set(map(frozenset, said.values()))) == 1:
        return ""
    return "; ".join(f"{reader}: {', '.join(sorted(names)) or 'none'}" for reader, names in said.items())
