"""Which samples to label, and the manifest in which a person does it."""

import csv
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from farfield.core.random import stream
from farfield.core.settings import DataSettings
from farfield.data.dataset import Sample
from farfield.data.layouts.cells import read_cells
from farfield.data.layouts.columns import DIGEST, image_columns
from farfield.formats.files import MANIFEST_SUFFIXES, files_of
from farfield.storage.files import content_digest, file_digest, read_csv, write_csv
from farfield.tasks.base import TASKS, Task

MANIFEST = "to-label.csv"
MOST_ROWS = 500
MARGIN = 0.05


def labels_to_pin(expected_range: Sequence[float] | None, samples: int) -> int:
    """Return how many random samples must be labelled to know the score within `MARGIN` in 95 of 100 cases.

    A score from 0 to 1 varies most at one half, so the score that is nearest to it is assumed.
    """
    score = np.clip(0.5, *(expected_range or (0, 1)))
    unlimited = 1.96**2 * score * (1 - score) / MARGIN**2
    return min(samples, math.ceil(unlimited / (1 + (unlimited - 1) / samples)))


def to_be_labelled(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Choose the samples to label at random, so that any first rows score the site fairly.

    Typical samples would teach hardly more.
    """
    return [samples[place] for place in stream("labelling").permutation(len(samples))[: max(count, MOST_ROWS)]]


def path_columns(task: Task) -> list[str]:
    modalities = task.preprocessing.modalities
    return [f"path_{name}" for name in modalities] if len(modalities) > 1 else ["path"]


def write_manifest(path: Path, samples: Sequence[Sample], task: Task) -> None:
    """Write the table in which a person labels the samples.

    Paths are absolute, so the file can be saved anywhere. It names the patients, because those who teach must not
    score.
    """
    patient = ["patient"] if any(sample.group for sample in samples) else []
    rows = ([*map(os.path.abspath, each.images), *(each.group for _ in patient), ""] for each in samples)
    write_csv(path, [*path_columns(task), *patient, task.label_column], rows)


def is_blank_manifest(path: Path) -> bool:
    """Say whether a file has the form that `write_manifest` gives it, with no label in it."""
    try:
        (*given, answer), *rows = read_csv(path)
    except (ValueError, OSError, csv.Error):
        return False
    ours = answer in {task.label_column for task in TASKS.values()} and bool(given)
    ours &= all(name.split("_")[0] in ("path", "patient") for name in given)
    return ours and not any(any(row[len(given) :]) for row in rows)


def stamps_of(paths: Sequence[Path]) -> tuple[tuple[Path, int, int], ...]:
    """Return each file of these images or masks, with its size and time. They change when one is saved again."""
    found = ((file, file.stat()) for path in paths for file in files_of(path))
    return tuple((file, status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)) for file, status in found)


def size_of(sample: Sample) -> str:
    return str(sum(size for _, size, _ in stamps_of(sample.images)))


def digest_of(sample: Sample) -> str:
    """Return the checksum that ties a label to its files, whatever they are called.

    It begins with their size, which is quick to compare.
    """
    return f"{size_of(sample)}-{_digest(stamps_of(sample.images))}"


@functools.lru_cache(10_000)
def _digest(stamps: tuple[tuple[Path, int, int], ...]) -> str:
    return content_digest(" ".join(sorted(file_digest(file) for file, _, _ in stamps)).encode())


def changed_since_labelled(samples: Sequence[Sample], table: Path) -> set[Sample]:
    """Return the labelled samples of a table whose files are not those that the labelling page showed."""
    if not table.is_file() or table.suffix.lower() not in MANIFEST_SUFFIXES:
        return set()
    cells = read_cells(table, DataSettings())
    columns = image_columns(cells.header, DataSettings(), "path")[:1] if DIGEST in cells.header else []
    digests = {row[column]: row[DIGEST] for column in columns for row in cells.records if row[DIGEST]}
    return {
        each for each in samples if each.is_labelled and each.name in digests and digests[each.name] != digest_of(each)
    }
