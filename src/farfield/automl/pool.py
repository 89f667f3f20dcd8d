"""The sources' samples, in a line of which any start is a fair sample, and the folds that are drawn from them."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from farfield.automl.shortcuts.balance import balanced
from farfield.core.console import say
from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.core.random import derive_seed
from farfield.data.audit import fingerprints
from farfield.data.cache import CachedSample
from farfield.data.dataset import Sample
from farfield.data.entries import read_data, read_entries
from farfield.data.splits import marks_of, patient_ids, split_sources, unseen
from farfield.study.planner import Planner

USUAL_SIDE = 224  # of the frozen backbones' input; other sizes are decoded when they are needed
MOST_FOLDS, PATIENT_FOLDS = 5, 3
FOLD_SAMPLES = 5000  # more would make the folds dear, and hardly move the estimate
LEAST_OF_A_SITE = 4


@dataclass(frozen=True)
class Fold:
    """The samples that one test learns from and is scored on, as places in the pool's line."""

    name: str
    teach: list[int]
    score: list[int]
    sites: tuple[str, ...] = ()  # that it leaves out; none in a fold of patients


class Pool:
    """The training samples, which are all that `auto` may see.

    The held-out site and the sources' test splits never enter.
    """

    def __init__(
        self,
        planner: Planner,
        sites: tuple[str, ...],
        seed: int,
        seconds: float,
        at_least: int = 0,
        balance: str | None = None,
    ) -> None:
        """Read as many samples as fit in about `seconds`, and `at_least` so many of each site."""
        self.planner, self.sites, self.seed = planner, sites, seed
        self.given = [
            replace(each, splits=())
            for each in planner.dataset.samples
            if each.domain in sites and each.splits != ("test",)
        ]
        self.given = balanced(self.given, planner.dataset, balance, seed) if balance else self.given
        classes = planner.task.classes_of(self.given)
        self.least_pictures, self._classes = max(LEAST_OF_A_SITE, 2 * len(classes)), set(map(fold, classes))
        self._by_name = dict(zip(self.given, self._places(self.given, lambda each: each.name), strict=True))
        self._read = self._read_within(seconds, max(at_least, self.least_pictures))
        # Once the pixels are known they decide the order, so that file names and layouts change no model.
        digests = {entry.sample: entry.info.digest for entry in self._read}
        places = self._places(list(digests), digests.__getitem__)
        line = sorted(zip(places, self._read, strict=True), key=lambda each: (each[0], fold(each[1].sample.domain)))
        self.entries, self._rounds = [entry for _, entry in line], np.array([place for place, _ in line])
        self.pictures_read = max(self._by_name[each] for each in digests) + 1

    def _places(self, samples: Sequence[Sample], name_of: Callable[[Sample], str]) -> list[int]:
        return places_in_line(samples, self._classes, lambda each: derive_seed(self.seed, "line", name_of(each)))

    def _read_within(self, seconds: float, size: int) -> list[CachedSample]:
        planner, start, count = self.planner, time.monotonic(), 0
        side = planner.request.given.get("model.size", USUAL_SIDE)
        line = sorted(self.given, key=self._by_name.__getitem__)
        wanted = sum(place < size for place in self._by_name.values())
        while wanted > 1.1 * count and wanted < len(line):
            read_entries(replace(planner.dataset, samples=line[count:wanted]), planner.data_settings, side)
            affordable = wanted * seconds / max(1e-9, time.monotonic() - start)
            count, wanted = wanted, int(min(4 * wanted, affordable))
        if wanted < len(line):
            line = [each for each in line if self._by_name[each] <= self._by_name[line[count - 1]]]
            say(f"The time allows for reading {len(line):,} of the {len(self.given):,} samples.")
        entries = read_data(planner.path, replace(planner.dataset, samples=line), planner.data_settings, side).entries
        self.readable = len(self.given) - len(line) + len(entries)  # all but those that --skip-bad left out
        return entries

    @property
    def pictures(self) -> int:
        """The number of samples of the largest site."""
        return int(self._rounds[-1]) + 1

    def count(self, pictures: int) -> int:
        """Return the length of the line's start that holds at most so many samples of each site."""
        return int(np.searchsorted(self._rounds, pictures))

    def pictures_within(self, count: int) -> int:
        """Return the inverse of `count`, rounded down."""
        return self.pictures if count >= len(self.entries) else int(self._rounds[count])

    def fingerprints(self, pictures_read: int) -> dict[str, str]:
        """Return the fingerprints of the samples that a call has seen, if it read so many of each site."""
        return fingerprints([entry for entry in self._read if self._by_name[entry.sample] < pictures_read])

    def site_folds(self, count: int) -> list[Fold]:
        """Split the line's first samples into folds that each leave out a site, or several if there are many.

        There are none if fewer than two sites can be left out.
        """
        entries, folds = self.entries[: min(count, FOLD_SAMPLES)], []
        for sites in (self.sites[start::MOST_FOLDS] for start in range(min(len(self.sites), MOST_FOLDS))):
            teach = [place for place, entry in enumerate(entries) if entry.sample.domain not in sites]
            own = [entry for entry in entries if entry.sample.domain in sites]
            fair = {entry.sample for entry in unseen(own, marks_of(entries[place] for place in teach))}
            score = [place for place, entry in enumerate(entries) if entry.sample in fair]
            folds.append(Fold("+".join(sites), teach, score, sites))
        folds = list(filter(self._is_usable, folds))
        return folds if len(folds) > 1 else []

    def patient_folds(self, count: int) -> list[Fold]:
        """Split the line's first samples into stratified folds. A patient, or a picture's copies, stay in one fold."""
        rest, folds = self.entries[: min(count, FOLD_SAMPLES)], list[Fold]()
        places = {entry.sample: place for place, entry in enumerate(rest)}
        for parts in range(PATIENT_FOLDS, 0, -1):
            split = split_sources(rest, self.sites, 1 / parts if parts > 1 else 0, self.seed)
            score, rest = {places[entry.sample] for entry in (split.val if parts > 1 else rest)}, split.train
            folds.append(Fold(f"fold {len(folds) + 1}", sorted(set(places.values()) - score), sorted(score)))
        return list(filter(self._is_usable, folds))

    def _is_usable(self, candidate: Fold) -> bool:
        try:
            samples = [self.entries[place].sample for place in candidate.teach]
            return bool(candidate.score and samples and self.planner.task.classes_of(samples))
        except InputError:  # one class or one value teaches nothing
            return False


def places_in_line(samples: Sequence[Sample], classes: set[str], lot: Callable[[Sample], int]) -> list[int]:
    """Return each sample's place in its site's line. The classes take turns, and within a class so do the patients."""
    visits, turns, lines = Counter[object](), Counter[object](), defaultdict(list)
    lots, ranks, places = list(map(lot, samples)), [0] * len(samples), [0] * len(samples)
    strata = [(each.domain, label if (label := fold(str(each.label))) in classes else "") for each in samples]
    for index in (by_lot := sorted(range(len(samples)), key=lots.__getitem__)):
        patient = strata[index], *(patient_ids(samples[index]) or [f"alone {index}"])
        ranks[index], visits[patient] = visits[patient], visits[patient] + 1
    for index in sorted(by_lot, key=ranks.__getitem__):
        site, label = stratum = strata[index]
        lines[site].append((turns[stratum], label, index))
        turns[stratum] += 1
    for line in lines.values():
        for place, (*_, index) in enumerate(sorted(line)):
            places[index] = place
    return places
