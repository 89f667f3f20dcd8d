"""From a column of the manifest to groups of samples."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from farfield.core.errors import InputError
from farfield.core.names import match_name, natural_order, squeeze, usual_spellings
from farfield.data.dataset import Dataset, Sample
from farfield.data.layouts.labels import NUMBER, is_missing, whole

UNKNOWN = "unknown"
MOST_CODES, BANDS = 10, 4  # more different numbers than these are measurements, and go into so many bands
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
    numbers = np.array([_number(cell) for cell in cells])
    groups = _bands(numbers) if len(np.unique(numbers[~np.isnan(numbers)])) > MOST_CODES else {}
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
    bands = ((numbers >= low) & (numbers < high) for low, high in pairwise([-np.inf, *edges, np.inf]))
    return {name: band for name, band in zip(names, bands, strict=True) if band.any()}
