"""Whether a label can be told without the pixels: from the file, a column of the manifest, or the site."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from farfield.automl.shortcuts.comparison import Clue, Comparison
from farfield.core.names import fold
from farfield.data.cache import CachedSample
from farfield.data.dataset import Dataset, Sample
from farfield.evidence.columns import Groups, column_names, groups_by
from farfield.formats.pictures import read_raster
from farfield.formats.rasters import Source

LEAST_GAP = 0.5
LEAST_RATIO = 1.1  # between the two sides' sizes or shapes; the model could hardly see less
MOST_GROUPS = 30  # a column with more values names single samples or patients
OF_THE_ANSWER = re.compile(r"label|class|target|categor|diagnos|finding|mask|^values?$|^y$")


@dataclass(frozen=True, eq=False)
class Fact:
    clue: Clue
    name: str
    values: list[str]  # that the samples with the cue have


@dataclass(frozen=True)
class FileFacts:
    sizes: Mapping[str, float]
    encoding: str


def file_facts(entry: CachedSample) -> FileFacts:
    """Read a file's size and format from its header, where Pillow knows the format.

    The number of bytes is not among them. It tells how busy a picture is, which rightly differs between classes.
    """
    source, info = Source(entry.sample.images[0], entry.sample.content), entry.info
    encoding = source.path.suffix.lstrip(".").upper() or "a file without a suffix"
    if info.spacing:
        sizes = dict(zip(("slice thickness", "pixel size"), info.spacing, strict=False))
        return FileFacts(sizes | {"number of slices": info.shape[0], "width": info.shape[3]}, "scan")
    try:
        with source.open() as file, Image.open(file) as picture:
            width, height, tables = *picture.size, getattr(picture, "quantization", None)
            encoding = picture.format or encoding
            encoding += f" of quality {_jpeg_quality(tables[min(tables)])}" if tables else ""
    except Exception:  # Pillow raises every kind on a file that another reader has taken
        height, width = read_raster(source).values.shape[:2]
    return FileFacts({"width": width, "height": height, "ratio of width to height": width / height}, encoding)


def _jpeg_quality(table: Sequence[int]) -> int:
    """Estimate a JPEG's quality to the nearest five.

    The scale is libjpeg's, whose table for brightness adds up to 3,688 at quality 50.
    """
    scale = 100 * sum(table) / 3688
    return 5 * round((100 - scale / 2 if scale <= 100 else 5000 / scale) / 5)


def by_size(files: Sequence[FileFacts], comparisons: Sequence[Comparison]) -> Fact | None:
    """Find the measure of size or shape that tells a label best. The label's samples are those with the cue."""
    found = []
    for name in files[0].sizes:
        values = np.array([each.sizes.get(name, 0) for each in files])
        for comparison in comparisons:
            above, threshold, thresholds = comparison.best_split(values)
            if abs(gap := comparison.gap(above)) < LEAST_GAP:
                continue
            small, large = (np.median(values[comparison.weights.any(0) & (above == side)]) for side in (False, True))
            if comparison.rest and gap > 0:  # the class that was shrunk is the one to name
                comparison, gap = comparison.mirrored(), -gap
            tried = len(files[0].sizes) * len(comparisons) * thresholds
            clue = Clue(comparison, above == (gap > 0), tried * comparison.p_value(above))
            if clue.holds(LEAST_GAP + 0.15 * bool(comparison.site)) and large >= LEAST_RATIO * small:
                found.append(Fact(clue, name, [f"{'over' if gap > 0 else 'at most'} {threshold:.4g}"]))
    return max(found, key=lambda each: round(each.clue.rank, 2), default=None)


def by_group(columns: Mapping[str, Groups], comparisons: Sequence[Comparison]) -> list[Fact]:
    """Find the columns that tell a label, each with the values that are more common among that label's samples."""
    facts = []
    for name, groups in columns.items():
        if not 1 < len(groups) <= 1000:
            continue
        members, found = np.stack(list(groups.values()), axis=1), []
        tried = len(columns) * len(comparisons) * 2.0 ** (len(groups) - 1)  # any set of its values could be the cue
        for comparison in comparisons:
            cue = members @ (common := comparison.gap(members) > 1e-6)
            if comparison.gap(cue) >= LEAST_GAP:
                clue = Clue(comparison, cue, tried * comparison.p_value(cue))
                found += [Fact(clue, name, np.array(list(groups))[common].tolist())] * clue.holds(LEAST_GAP)
        facts += sorted(found, key=lambda each: -each.clue.rank)[:1]
    return facts


def groups_of(names: Sequence[str]) -> Groups:
    return {name: np.array(names) == name for name in sorted(set(names))}


def other_columns(dataset: Dataset, samples: Sequence[Sample], answers: Sequence[str]) -> dict[str, Groups]:
    """Return the manifest's columns, but for the `answers` and those whose name or cells show that they restate one."""
    columns, taken, first = {}, set(map(fold, answers)), samples[:20]
    for name in column_names(dataset):
        cells = [dataset.cells.get(each.name, {}).get(name, "") for each in first]
        restates = all(
            fold(cell) == fold(str(each.label or each.labels)) for cell, each in zip(cells, first, strict=True)
        )
        if not (restates or fold(name) in taken or OF_THE_ANSWER.search(fold(name))):
            columns[name] = groups_by(name, dataset, samples)
    return {name: groups for name, groups in columns.items() if len(groups) <= MOST_GROUPS}
