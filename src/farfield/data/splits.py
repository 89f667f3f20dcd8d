"""Which samples train, validate and test. Nothing here depends on file names, their order or the layout."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.core.random import stream
from farfield.data.cache import CachedSample
from farfield.data.dataset import Sample

MARK_LENGTH = 12


@dataclass(frozen=True)
class Sources:
    """All that training may see."""

    train: list[CachedSample]
    val: list[CachedSample]


def in_canonical_order(entries: Iterable[CachedSample]) -> list[CachedSample]:
    return sorted(entries, key=lambda entry: (*_stratum(entry), entry.info.digest, entry.info.mask_digest))


def _stratum(entry: CachedSample) -> tuple[str, str]:
    return fold(entry.sample.domain), fold(entry.sample.label or "")


def domain_indices(entries: Sequence[CachedSample]) -> np.ndarray:
    return np.unique([fold(entry.sample.domain) for entry in entries], return_inverse=True)[1]


def held_out(entries: Sequence[CachedSample], domains: Sequence[str]) -> list[CachedSample]:
    """Each domain's test split where the data names one, and else all of the domain."""
    with_test_split = {entry.sample.domain for entry in entries if "test" in entry.sample.splits}
    return [
        entry
        for entry in entries
        if entry.sample.domain in domains
        and ("test" in entry.sample.splits or entry.sample.domain not in with_test_split)
    ]


def source_samples(entries: Sequence[CachedSample], domains: Sequence[str]) -> list[CachedSample]:
    """Those that may train or validate."""
    return in_canonical_order(e for e in entries if e.sample.domain in domains and e.sample.splits != ("test",))


def split_sources(entries: Sequence[CachedSample], domains: Sequence[str], val_share: float, seed: int) -> Sources:
    """Follow a domain's own validation split, or else draw one by class, keeping patients and copies together."""
    usable = source_samples(entries, domains)
    val = {index for index, entry in enumerate(usable) if "val" in entry.sample.splits}
    already_split = {usable[index].sample.domain for index in val}
    strata = defaultdict(list)
    for unit in units_of(usable):
        free = [index for index in unit if usable[index].sample.domain not in already_split]
        if free == unit:
            strata[_stratum(usable[unit[0]])].append(unit)
        elif not val.isdisjoint(unit):
            val.update(free)
    for stratum, units in strata.items():
        wanted = max(1, round(val_share * sum(map(len, units)))) if val_share else 0
        val.update(_drawn(units, wanted, stream(seed, "split", *stratum)))
    return _parted(usable, val)


def split_at_random(entries: Sequence[CachedSample], domains: Sequence[str], val_share: float, seed: int) -> Sources:
    """DomainBed's split of each domain. It looks at neither labels nor lists, but patients and copies stay together."""
    chosen = (entry for entry in entries if entry.sample.domain in domains)
    usable = sorted(chosen, key=lambda entry: (fold(entry.sample.domain), entry.info.digest))
    by_domain = defaultdict(list)
    for unit in units_of(usable):
        by_domain[fold(usable[unit[0]].sample.domain)].append(unit)
    val: list[int] = []
    for domain, units in by_domain.items():
        wanted = max(1, int(val_share * sum(map(len, units)))) if val_share else 0
        val += _drawn(units, wanted, stream(seed, "split", domain))
    return _parted(usable, set(val))


def _drawn(units: list[list[int]], wanted: int, random: np.random.Generator) -> list[int]:
    drawn: list[int] = []
    for choice in random.permutation(len(units))[:-1]:  # one unit always trains
        if len(drawn) < wanted:
            drawn += units[choice]
    return drawn


def _parted(entries: list[CachedSample], val: set[int]) -> Sources:
    return Sources(
        train=[entry for index, entry in enumerate(entries) if index not in val],
        val=[entry for index, entry in enumerate(entries) if index in val],
    )


def units_of(entries: list[CachedSample]) -> list[list[int]]:
    """Indices that must stay together, because they share a patient or their pixels."""
    units = DisjointSet(range(len(entries)))
    first: dict[tuple[str, str], int] = {}
    for index, entry in enumerate(entries):
        units.merge(index, first.setdefault(("pixels", entry.info.digest), index))
        if entry.sample.group:
            units.merge(index, first.setdefault(("group", fold(entry.sample.group)), index))
        if entry.sample.patient:
            units.merge(index, first.setdefault(("patient", entry.sample.patient), index))
    return sorted(sorted(unit) for unit in units.subsets())


def patient_of(entry: CachedSample) -> str:
    """Equal for the samples of one patient, and for the copies of a picture whose patient is unknown."""
    return next(iter(patient_marks(entry.sample)), entry.info.digest[:MARK_LENGTH])


def patient_marks(sample: Sample) -> list[str]:
    return [mark_of(name) for name in patient_ids(sample)]


def patient_ids(sample: Sample) -> list[str]:
    return list(filter(None, [sample.patient, fold(sample.group or "")]))


def mark_of(patient_id: str) -> str:
    return hashlib.sha256(patient_id.encode(errors="replace")).hexdigest()[:MARK_LENGTH]


def marks_of(entries: Iterable[CachedSample]) -> set[str]:
    """Short digests of the entries' pixels and patients, by which `unseen` knows them again."""
    marks = set()
    for entry in entries:
        marks |= {entry.info.digest[:MARK_LENGTH], *patient_marks(entry.sample)}
    return marks


def unseen(entries: Sequence[CachedSample], learned: Set[str]) -> list[CachedSample]:
    """Those that may score a model: no picture that has one of the `learned` marks, and no other of its patient."""
    units = (unit for unit in units_of(list(entries)) if learned.isdisjoint(marks_of(entries[i] for i in unit)))
    return [entries[index] for index in sorted(index for unit in units for index in unit)]


def shift_categories(sources: Sources, count: int, seed: int) -> Sources:
    """Leave each of `count` random classes in one source only, dealing them out evenly."""
    if count == 0:
        return sources
    holders = defaultdict(set)
    for entry in (entry for entry in sources.train if entry.sample.label):
        domain, label = _stratum(entry)
        holders[label].add(domain)
    shared = sorted(label for label, domains in holders.items() if len(domains) > 1)
    if count > len(shared):
        raise InputError(
            f"Cannot shift {count} classes, as the sources share {len(shared)} labels: lower data.shifted_classes."
        )
    random = stream(seed, "category shift")
    keeper: dict[str, str] = {}
    for label in random.permutation(shared)[:count].tolist():
        keeper[label] = min(random.permutation(sorted(holders[label])).tolist(), key=list(keeper.values()).count)

    def kept(entries: list[CachedSample]) -> list[CachedSample]:
        strata = map(_stratum, entries)
        return [e for e, (domain, label) in zip(entries, strata, strict=True) if keeper.get(label, domain) == domain]

    return Sources(kept(sources.train), kept(sources.val))
