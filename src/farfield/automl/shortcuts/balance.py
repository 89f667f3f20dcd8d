"""Leaving out samples, so that the site or a column of the manifest says nothing of the class."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from farfield.core.console import say
from farfield.core.errors import InputError, abridge
from farfield.core.names import fold
from farfield.core.random import derive_seed
from farfield.data.dataset import Dataset, Sample
from farfield.evidence.columns import column_names, find_columns, groups_by


def balanced(samples: Sequence[Sample], dataset: Dataset, column: str, seed: int) -> list[Sample]:
    """Carry out `auto.balance`, and say what it left."""
    if not all(each.label for each in samples):
        raise InputError("auto.balance is for one class a sample: leave it out for this data.")
    if not column_names(dataset) and fold(column) not in ("site", "domain"):
        raise InputError(f"auto.balance={column} needs a table with that column: give a manifest as the data.")
    kept = evenly_mixed(samples, dataset, find_columns(dataset, [column])[0], seed)
    if lost := sorted({each.domain for each in samples} - {each.domain for each in kept}):
        raise InputError(
            f"auto.balance={column} would leave nothing of {abridge(lost)}, as no value of it has every class there: "
            "add such samples, or leave the setting out."
        )
    say(f"Balancing the classes by {column} keeps {len(kept):,} of {len(samples):,} samples.")
    return kept


def evenly_mixed(samples: Sequence[Sample], dataset: Dataset, column: str, seed: int) -> list[Sample]:
    """Return as many samples as leave each of the column's groups, at each site, with the whole's mix of classes."""
    mix, kept = Counter(fold(str(each.label)) for each in samples), set()
    for members in groups_by(column, dataset, samples).values():
        sites: dict[str, dict[str, list[int]]] = defaultdict(lambda: {label: [] for label in mix})
        for place in sorted(
            np.flatnonzero(members).tolist(), key=lambda at: derive_seed(seed, "balance", samples[at].name)
        ):
            sites[samples[place].domain][fold(str(samples[place].label))].append(place)
        for classes in sites.values():
            share = min(len(places) / mix[label] for label, places in classes.items())
            for label, places in classes.items():
                kept.update(places[: math.ceil(share * mix[label] - 1e-9)])
    return [samples[place] for place in sorted(kept)]
