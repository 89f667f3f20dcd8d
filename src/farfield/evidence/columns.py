"""From a column of the manifest to groups of samples."""

import re
from collections.abc import Sequence
from datetime import date
from itertools import pairwise

import numpy as np

from farfield.core.errors import InputError
from farfield.core.names import fold, match_name, natural_order, squeeze, usual_spellings
from farfield.data.dataset import Dataset, Sample
from farfield.data.layouts.labels import NUMBER, is_missing, whole

UNKNOWN = "unknown"
MOST_CODES, BANDS = 10, 4  # more different numbers than these are measurements, and go into so many bands
DATE = re.compile(r"((?:19|20)\d\d)[-/]?(\d\d)[-/]?(\d\d)([ T].*)?")  # the year first, as ISO and DICOM have it
SEXES = {"f": "female", "m": "male"}
Groups = dict[str, np.ndarray]  # by name, whether each sample belongs to it


def column_names(dataset: Dataset) -> list[str]:
    return [name for name in next(iter(dataset.cells.values()), {}) if name]


def find_columns(dataset: Dataset, asked: str | Sequence[str]) -> list[str]:
    """Return the manifest's spelling of each name. The site is a column of any data set."""
    names = [name.strip() for name in (asked.split(",") if isinstance(asked, str) else asked) if name.strip()]
    known = column_names(dataset)
    for name in names:
        if not known and squeeze(name) not in ("site", "domain"):
            raise InputError(f"--by {name} needs a table with that column: give a manifest as the data.")
    return list(
        dict.fromkeys(match_name("column", name, list(dict.fromkeys([*known, "site", "domain"]))) for name in names)
    )


def groups_by(column: str, dataset: Dataset, samples: Sequence[Sample]) -> Groups:
    """Bands come first and in their order, then other names, and last the samples whose cell is empty."""
    cells = [whole(dataset.cells.get(sample.name, {}).get(column, sample.domain)) for sample in samples]
    cells = [UNKNOWN if is_missing(cell) else cell for cell in cells]
    numbers, days = (np.array([read(cell) for cell in cells]) for read in (_number, _day))
    are_dates = 2 * np.isfinite(days).sum() > np.isfinite(numbers).sum()  # DICOM writes a date as a number
    numbers, bands = (days, _periods) if are_dates else (numbers, _bands)
    groups = bands(numbers) if len(np.unique(numbers[~np.isnan(numbers)])) > MOST_CODES else {}
    words = {fold(cell): cell for cell in cells}
    cells = [words.get(SEXES.get(fold(cell), ""), cell) for cell in cells]  # tables that were joined have F and Female
    spellings = usual_spellings(cells)
    names = np.array(
        [
            "" if groups and not np.isnan(number) else spellings[cell]
            for cell, number in zip(cells, numbers, strict=True)
        ]
    )
    order = sorted(natural_order(filter(None, names.tolist())), key=lambda name: name == UNKNOWN)
    return groups | {name: names == name for name in order}


def _number(cell: str) -> float:
    """DICOM writes an age as 045Y, and anonymizers write the oldest as 90+ or >89."""
    text = re.sub(r"(?i)^[<>]|\+$|\s*(y|years?)$", "", cell)
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else np.nan


def _day(cell: str) -> float:
    try:
        return date(*map(int, found.groups()[:3])).toordinal() if (found := DATE.fullmatch(cell)) else np.nan
    except ValueError:
        return np.nan


def _periods(days: np.ndarray) -> Groups:
    """About equally full, and named by their first and last day."""
    edges = np.nanquantile(days, np.arange(1, BANDS) / BANDS)
    periods = [band for band in _between(days, edges.tolist()) if band.any()]
    return {" to ".join(str(date.fromordinal(int(end(days[each])))) for end in (min, max)): each for each in periods}


def _between(numbers: np.ndarray, edges: Sequence[float]) -> list[np.ndarray]:
    return [(numbers >= low) & (numbers < high) for low, high in pairwise([-np.inf, *edges, np.inf])]


def _bands(numbers: np.ndarray) -> Groups:
    """About equally full, with round edges."""
    quartiles = np.nanquantile(numbers, np.arange(1, BANDS) / BANDS)
    spread = np.ptp(quartiles) or np.nanstd(numbers)
    power = 10 ** np.floor(np.log10(spread / 3))
    step = power * (5 if spread / 3 >= 5 * power else 1)
    edges = sorted({float(f"{each:.10g}") for each in step * np.round(quartiles / step) + 0.0})
    edges = [edge for edge in edges if np.nanmin(numbers) < edge <= np.nanmax(numbers)] or [
        np.nanmin(numbers[numbers > np.nanmin(numbers)])
    ]
    names = [
        f"under {edges[0]:.10g}",
        *(f"{a:.10g} to under {b:.10g}" for a, b in pairwise(edges)),
        f"{edges[-1]:.10g} and over",
    ]
    return {name: band for name, band in zip(names, _between(numbers, edges), strict=True) if band.any()}
