"""The whole search: it looks at a bounded number of the sources' samples, and gives each finding its remedy."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from farfield.automl.clock import Clock
from farfield.automl.pool import Pool
from farfield.automl.shortcuts.background import find_background
from farfield.automl.shortcuts.balance import evenly_mixed
from farfield.automl.shortcuts.comparison import Comparison, comparisons
from farfield.automl.shortcuts.facts import FileFacts, by_group, by_size, file_facts, groups_of, other_columns
from farfield.automl.shortcuts.finding import Finding, finding, place_in_words
from farfield.automl.shortcuts.marks import find_marks
from farfield.core.errors import abridge
from farfield.data.cache import CachedSample
from farfield.data.cleaning import Cleaning
from farfield.data.dataset import Dataset, Sample
from farfield.data.splits import patient_of
from farfield.tasks import Task

SIDE = 112  # of the pictures that are searched
LEAST_PICTURES, MOST_PICTURES, MOST_ROWS = 100, 1000, 5000
READING_SHARE = 0.025  # of the minutes; searching what was read takes up to twice as long again
MOST_MARKS = 4
LEAST_KEPT = 0.25  # of the samples, for balancing to be worth it
SHARPEST = 168  # a picture is shrunk below the network's input, or its size would still show


@dataclass(frozen=True)
class Looks:
    """What the search knows of some samples."""

    labels: Mapping[str, np.ndarray]  # see `Task.labels_of`
    sites: np.ndarray
    patients: np.ndarray
    files: Sequence[FileFacts]
    thumbnails: np.ndarray | None  # (samples, SIDE, SIDE, 3), as the model sees them; None for scans
    can_shrink: bool = True  # `data.detail` suits them, as they are pictures without masks


def search_pool(pool: Pool, task: Task, clock: Clock) -> list[Finding] | None:
    """Search the start of the pool's line, which is a fair sample, and say at once what was found.

    None if nothing can be searched.
    """
    entries, settings = pool.entries[:MOST_ROWS], pool.planner.data_settings
    labels, cleaning = task.labels_of(entries), task.preprocessing.cleaning or Cleaning()
    labels = {name: has for name, has in labels.items() if (has == 0).any() and (has == 1).any()}
    if not labels:  # every mask holds every class
        return None
    sites, patients = np.array([each.sample.domain for each in entries]), np.array(list(map(patient_of, entries)))
    places, files, thumbnails = _read(entries, labels, patients, cleaning, READING_SHARE * clock.seconds)
    own, can_shrink = {name: has[places] for name, has in labels.items()}, not (task.dense or thumbnails is None)
    looks = Looks(own, sites[places], patients[places], files, thumbnails, can_shrink)
    answers = [*task.classes, *(settings.labels or ()), *filter(None, [settings.label, settings.value, settings.mask])]
    samples = [each.sample for each in entries]
    found = in_pictures(looks, cleaning) + in_table(pool.planner.dataset, samples, answers, labels, patients)
    for each in found:
        clock.say(f"Possible shortcut: {each.shortcut}")
    return found


def _read(
    entries: Sequence[CachedSample],
    labels: Mapping[str, np.ndarray],
    patients: np.ndarray,
    cleaning: Cleaning,
    seconds: float,
) -> tuple[np.ndarray, list[FileFacts], np.ndarray | None]:
    """Read one sample for each patient and answer, as a second would not count in any comparison."""
    answers, firsts = np.stack(list(labels.values()), axis=1), dict[tuple[str, bytes], int]()
    for place, (patient, answer) in enumerate(zip(patients, answers, strict=True)):
        firsts.setdefault((patient, answer.tobytes()), place)
    places, files, thumbnails, start = list(firsts.values())[:MOST_PICTURES], list[FileFacts](), [], time.monotonic()
    for entry in (entries[place] for place in places):
        if len(files) >= LEAST_PICTURES and time.monotonic() - start > seconds:
            break
        files.append(file_facts(entry))
        if not entry.info.spacing:
            thumbnails.append(thumbnail(entry.read()[0, ..., :3], cleaning))
    return np.array(places[: len(files)]), files, np.stack(thumbnails) if thumbnails else None


def thumbnail(rgb: np.ndarray, cleaning: Cleaning) -> np.ndarray:
    picture = Image.fromarray(cleaning.apply(rgb) if cleaning.settings else rgb)
    return np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BOX))


def in_pictures(looks: Looks, cleaning: Cleaning) -> list[Finding]:
    """Search the pixels and the files. `cleaning` is in use already, and the remedies add to it."""
    if not (compared := comparisons(looks.labels, looks.sites, looks.patients)):
        return []
    in_pixels = [] if looks.thumbnails is None else _in_pixels(looks.thumbnails, compared, cleaning)
    return [*in_pixels, *_in_files(looks, compared, cleaning)]


def _in_pixels(thumbnails: np.ndarray, compared: Sequence[Comparison], cleaning: Cleaning) -> Iterator[Finding]:
    marks, hidden = find_marks(thumbnails, compared)[:MOST_MARKS], cleaning.hide_border
    # The boxes are one setting, so each mark's remedy names them all.
    boxes = Cleaning(hide=(*cleaning.hide, *(share for each in marks if not each.is_frame for share in each.box)))
    for mark in marks:
        if mark.is_frame:
            hidden = max(hidden, mark.depth)
            within, remedy = (hidden, hidden, 1 - hidden, 1 - hidden), Cleaning(hide_border=hidden).settings
            what = "have a frame or a line along their sides"
            yield finding("frame", mark.clue, what, "To blank the border", remedy, within, thumbnails)
        else:
            others = " and the other marks" * (sum(not each.is_frame for each in marks) > 1)
            what, advice = f"have a mark {place_in_words(mark.box)}", f"To blank that place{others} in every picture"
            yield finding("mark", mark.clue, what, advice, boxes.settings, mark.box, thumbnails)
    if not (found := find_background(thumbnails, compared, hidden)):
        return
    remedy, advice = found.remedy.settings, "To hide that from the model"
    if not found.is_cured:
        advice = "Only pictures of every label on the same backgrounds would end that. To weaken it"
    if remedy.items() <= cleaning.settings.items() or 0 < found.remedy.hide_border <= hidden:
        remedy, advice = {}, "No setting removes the rest of it: add pictures of every label on the same backgrounds."
    yield finding("background", found.clue, f"have a {found.looks} background", advice, remedy, None, thumbnails)


def _in_files(looks: Looks, compared: Sequence[Comparison], cleaning: Cleaning) -> Iterator[Finding]:
    def shrunk(side: float) -> dict[str, str]:
        return Cleaning(detail=max(8, min(SHARPEST, round(0.75 * side)))).settings if looks.can_shrink else {}

    if fact := by_size(looks.files, compared):
        sides = np.array([min(each.sizes["width"], each.sizes.get("height", np.inf)) for each in looks.files])
        used = fact.clue.comparison.weights.any(0)
        coarser = min(np.median(sides[used & (fact.clue.cue == has)]) for has in (False, True))
        remedy = shrunk(coarser) if fact.name in ("width", "height") else {}
        advice = (
            "To make all pictures equally sharp" if remedy else "Acquire, crop and save every label's samples alike."
        )
        if not (remedy and cleaning.detail and cleaning.detail <= coarser):
            what = f"have a {fact.name} of {fact.values[0]}"
            yield finding("size", fact.clue, what, advice, remedy, None, looks.thumbnails)
    for fact in by_group({"format": groups_of([each.encoding for each in looks.files])}, compared):
        remedy = {} if cleaning.detail else shrunk(SIDE / 0.75)
        advice = "Save all samples alike from their originals."
        advice += " To blur what the format leaves in the pixels" * bool(remedy)
        yield finding("format", fact.clue, f"are saved as {_any_of(fact.values)}", advice, remedy)


def in_table(
    dataset: Dataset,
    samples: Sequence[Sample],
    answers: Sequence[str],
    labels: Mapping[str, np.ndarray],
    patients: np.ndarray,
) -> list[Finding]:
    """Search the site, and within each site the manifest's columns other than the `answers`."""
    sites, found = [each.domain for each in samples], []
    for fact in by_group({"site": groups_of(sites)}, comparisons(labels, np.zeros(len(sites)), patients)):
        remedy = _balance(dataset, samples, "site")
        advice = (
            "To give every site the same mix of classes" if remedy else "Add samples of every label from each site."
        )
        found.append(finding("site", fact.clue, f"come from {_any_of(fact.values)}", advice, remedy))
    for fact in by_group(other_columns(dataset, samples, answers), comparisons(labels, np.array(sites), patients)):
        remedy = _balance(dataset, samples, fact.name)
        advice = f"That matters if {fact.name} shows in the pictures, and is no part of what the label means. "
        advice += "To give its values the same mix of classes" if remedy else "If so, add samples that break the link."
        found.append(finding("column", fact.clue, f"have the {fact.name} {_any_of(fact.values)}", advice, remedy))
    return found


def _balance(dataset: Dataset, samples: Sequence[Sample], column: str) -> dict[str, str]:
    """Return the setting that balances this column, if it would leave every site and enough samples."""
    kept = evenly_mixed(samples, dataset, column, 0) if all(each.label for each in samples) else []
    has_every_site = {each.domain for each in kept} == {each.domain for each in samples}
    return {"auto.balance": column} if has_every_site and len(kept) >= LEAST_KEPT * len(samples) else {}


def _any_of(values: Sequence[str]) -> str:
    return " or ".join(values) if len(values) <= 3 else f"one of {abridge(values)}"
