"""What a user should know about readable data before trusting a score from it."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import median

from farfield.core.errors import abridge, by_note
from farfield.core.names import fold, natural_order, usual_spellings
from farfield.core.settings import IGNORED
from farfield.data.cache import CachedSample
from farfield.data.dataset import Sample
from farfield.formats.mask_values import MaskCoding, value_name

LEFT_OUT = "A score leaves out those that the model learned from."


def class_counts(entries: Sequence[CachedSample], coding: MaskCoding | None = None) -> dict[str, dict[str, int]]:
    """Samples by domain and class. For masks, the samples that hold each class, or each value that is none."""
    spelling = usual_spellings(name for entry in entries for name in entry.sample.label_names)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    names = dict(enumerate(coding.names)) if coding else {}
    for entry in entries:
        values = entry.info.mask_values
        indices = coding.classes_of(values).tolist() if coding else [IGNORED] * len(values)
        held = {names.get(index, value_name(value)) for index, value in zip(indices, values, strict=True)}
        counts[entry.sample.domain].update([spelling[name] for name in entry.sample.label_names] or held)
    classes = natural_order(name for domain in counts.values() for name in domain)
    return {domain: {name: counts[domain][name] for name in classes} for domain in natural_order(counts)}


def missing_classes(entries: Sequence[CachedSample]) -> dict[str, list[str]]:
    entries = [entry for entry in entries if entry.sample.label]  # sites may write one mask class as 1 or as 255
    gaps = {domain: [name for name, count in row.items() if not count] for domain, row in class_counts(entries).items()}
    return {domain: names for domain, names in gaps.items() if names}


def value_ranges(entries: Sequence[CachedSample]) -> dict[str, dict[str, float]]:
    """Each domain's least, median and greatest value to predict."""
    values = defaultdict(list)
    for entry in entries:
        if entry.sample.value is not None:
            values[entry.sample.domain].append(entry.sample.value)
    return {
        domain: {"least": min(values[domain]), "median": median(values[domain]), "most": max(values[domain])}
        for domain in natural_order(values)
    }


def without_negatives(samples: Sequence[Sample]) -> list[str]:
    """A problem, if some of several labels apply to every sample for which they are known."""
    answers = {sample.labels for sample in samples if sample.labels}
    always = {fold(name): name for each in answers for name in each.present}
    for each in answers:
        absent = always.keys() - set(map(fold, each.present)) if each.absent is None else set(map(fold, each.absent))
        always = {key: name for key, name in always.items() if key not in absent}
    if not always:
        return []
    return [
        f"No sample is known to be without {abridge(sorted(always.values()))}, so that cannot be learned: add some, "
        "leave the label out, or if blanks mean that it does not apply, --set data.blanks=negative."
    ]


def shared_pictures(entries: Sequence[CachedSample]) -> list[list[str]]:
    """Names of identical pictures that lie in several domains, splits or classes."""
    copies = _spread(entries, lambda e: e.info.digest, lambda s: (s.domain, _side(s), fold(s.label or "")))
    copies |= {e.info.digest: [e.sample] for e in entries if {"train", "val"} <= set(e.sample.splits)}
    return [[sample.name for sample in samples] for samples in copies.values()]


def shared_patients(entries: Sequence[CachedSample]) -> dict[str, list[str]]:
    """Patients in several domains or splits, with those places. One known from DICOM goes by a sample's name."""
    named = _spread(entries, lambda e: fold(e.sample.group or ""), lambda s: (s.domain, _side(s)))
    hashed = _spread(entries, lambda e: e.sample.patient, lambda s: (s.domain, _side(s)))
    patients = {samples[0].group or "": samples for samples in named.values()}
    patients |= {f"the patient of {samples[0].name}": samples for samples in hashed.values()}
    return {
        name: sorted({f"{sample.domain} {_side(sample)}".strip() for sample in samples})
        for name, samples in patients.items()
    }


def _side(sample: Sample) -> str:
    return next((split for split in ("val", "train", "test") if split in sample.splits), "")


def _spread(
    entries: Sequence[CachedSample], identity: Callable[[CachedSample], str], place: Callable[[Sample], tuple[str, ...]]
) -> dict[str, list[Sample]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[identity(entry)].append(entry.sample)
    return {key: samples for key, samples in groups.items() if key and len(set(map(place, samples))) > 1}


def _nearly_alike(kind: str, names: Iterable[str]) -> list[str]:
    """A warning for names that differ only in spaces, a closing mark or the width of their letters."""
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for name in set(names):
        alike[re.sub(r"[\s_]+", " ", fold(unicodedata.normalize("NFKC", name))).rstrip(".,: ")][fold(name)] = name
    pairs = sorted(" and ".join(f"'{name}'" for name in sorted(own.values())) for own in alike.values() if len(own) > 1)
    return [f"The {kind} {abridge(pairs, 3)} are kept apart. If they are one, spell them alike."] if pairs else []


def warnings_for(entries: Sequence[CachedSample]) -> list[str]:
    samples = [entry.sample for entry in entries]
    spelling = usual_spellings(name for sample in samples for name in sample.label_names)
    found = [
        f"The classes '{name}' and '{usual}' are taken as one." for name, usual in spelling.items() if name != usual
    ]
    found += _nearly_alike("classes", spelling.values())
    found += _nearly_alike("sites", (sample.domain for sample in samples))
    found += _nearly_alike("patients", (sample.group for sample in samples if sample.group))
    if gaps := missing_classes(entries):
        told = [f"{domain} has no samples of {abridge(names)}" for domain, names in gaps.items()]
        found.append("; ".join(told[:5]) + (f"; {len(told) - 5} more sites lack a class." if told[5:] else "."))
    if copies := shared_pictures(entries):
        examples = abridge([" = ".join(names) for names in copies], 5)
        found.append(f"{len(copies)} pictures lie in two domains, splits or classes: {examples}. {LEFT_OUT}")
    if patients := shared_patients(entries):
        examples = abridge([f"{name} ({', '.join(places)})" for name, places in patients.items()], 5)
        found.append(
            f"{len(patients)} patients lie in two domains or splits: {examples}. {LEFT_OUT} "
            "If each site numbers its own patients, --set data.global_ids=false."
        )
    return found + by_note((entry.sample.name, note) for entry in entries for note in entry.info.notes)


def fingerprints(entries: Sequence[CachedSample]) -> dict[str, str]:
    """Each domain's size, and a hash of its pixels, labels, patients and splits. File names do not count."""
    rows = defaultdict(list)
    for entry in entries:
        sample, info = entry.sample, entry.info
        # The 0 keeps stored fingerprints valid.
        row: tuple[object, ...] = (info.digest, 0, info.spacing, info.mask_digest, sample.label)
        row += (sample.group, sample.splits)
        row += tuple(each for each in (sample.labels, sample.value) if each is not None)
        rows[sample.domain].append(repr(row) + (repr(info.levels) if info.levels else "") + sample.patient)
    hashes = {domain: hashlib.sha256("".join(sorted(each)).encode()).hexdigest() for domain, each in rows.items()}
    return {domain: f"{len(rows[domain])} samples, {hashes[domain][:12]}" for domain in natural_order(rows)}
