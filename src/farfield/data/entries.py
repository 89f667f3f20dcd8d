"""Reading a data set in full before any work on it, so that all its faults come out together."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from farfield.core.console import warn
from farfield.core.errors import InputError, by_cause, raise_problems
from farfield.core.settings import DataSettings
from farfield.data.audit import warnings_for
from farfield.data.cache import CachedSample, read_all
from farfield.data.dataset import Dataset
from farfield.data.decoder import Decoding, check_channels
from farfield.data.mask_meaning import decide
from farfield.data.preprocessing import Preprocessing
from farfield.data.recoding import coding_problems
from farfield.formats.mask_values import MaskCoding


@dataclass(frozen=True)
class Data:
    """A data set that has been read in full."""

    path: Path
    dataset: Dataset
    entries: list[CachedSample]
    skipped: list[str]


def read_entries(
    dataset: Dataset, settings: DataSettings, size: int | None, *, store: bool = True, measure: bool = False
) -> tuple[list[CachedSample], list[str]]:
    """The samples that can be used together, and all problems with the others."""
    decoding = Decoding(size=None if dataset.is_dense else size, bands=settings.bands, measure=measure)
    entries, unreadable = read_all(dataset.samples, decoding, store=store)
    misfits = _misfits(entries) if entries else {}
    entries = [entry for place, entry in enumerate(entries) if place not in misfits]
    return entries, [*dataset.problems, *unreadable, *misfits.values()]


def _misfits(entries: list[CachedSample]) -> dict[int, str]:
    """Samples whose channels or voxel size no model could share with the rest."""
    channels = statistics.mode(entry.info.shape[1] for entry in entries)
    spacings = [entry.info.spacing[1:] for entry in entries if entry.info.spacing]
    usual = Preprocessing(size=0, spacing=statistics.median_low(spacings) if spacings else None)
    found = {}
    for place, entry in enumerate(entries):
        try:
            check_channels(entry.sample, entry.info, channels)
            usual.zoom(entry.info, entry.sample.name)
        except InputError as error:
            found[place] = str(error)
    return found


def miscoded_sites(
    entries: list[CachedSample], dataset: Dataset, settings: DataSettings, coding: MaskCoding | None = None
) -> list[str]:
    """A problem for each site whose masks disagree with the other sites', or with a model's `coding`."""
    masked = [entry for entry in entries if entry.sample.mask and not entry.sample.segments]  # those go by name
    if not masked or settings.recode is None:
        return []
    try:
        common = coding or decide([entry.info for entry in masked], dataset, settings)
    except InputError:  # the sources' own decision will name it
        return []
    return coding_problems(masked, common, of_model=coding is not None)


def read_data(
    path: Path, dataset: Dataset, settings: DataSettings, size: int, coding: MaskCoding | None = None
) -> Data:
    """`size` is the side of the network's input, and `coding` that of a model which is to be scored."""
    entries, problems = read_entries(dataset, settings, size)
    if not settings.skip_bad or not entries:
        raise_problems(problems, "To go on without bad samples, give --skip-bad." if entries else "")
    raise_problems(miscoded_sites(entries, dataset, settings, coding))
    for message in (
        *(f"Skipped: {problem}" for problem in by_cause(problems)),
        *by_cause(dataset.notices),
        *warnings_for(entries),
    ):
        warn(message)
    if lost := set(dataset.domains) - {entry.sample.domain for entry in entries}:
        raise InputError(f"The domain {min(lost)} has no readable sample: mend its files or remove it.")
    return Data(path, dataset, entries, problems)
