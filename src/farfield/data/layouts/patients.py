"""Who each sample's patient is, in any layout."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from farfield.core.errors import InputError, abridge
from farfield.core.names import fold, natural_order
from farfield.core.settings import DataSettings
from farfield.data.dataset import Dataset, Sample
from farfield.formats.dicom_headers import header_of, series_at
from farfield.formats.files import is_picture

MOST_OF_ONE_PATIENT = 3  # where a larger site has only one identifier, an anonymizer gave it to all
SMALL_NUMBER = re.compile(r"\D*0*\d{1,3}\D*|\w")  # as in 7, sub-007 or A


def identify_patients(dataset: Dataset, settings: DataSettings) -> None:
    """Afterwards two samples are of one patient if they have the same `group` or the same `patient`."""
    dataset.samples = [replace(each, group=_group(each, settings.group_pattern)) for each in dataset.samples]
    _settle_repeated_ids(dataset, settings.global_ids)
    _add_dicom_patients(dataset, settings.global_ids)


def folders_of_one_patient(images: Sequence[Path]) -> set[int]:
    """The depths at which DICOM's headers name one patient in each folder, and another in each."""
    levels: dict[int, dict[Path, set[str]]] = defaultdict(lambda: defaultdict(set))
    for image in images:
        if patient := _dicom_patient(image):
            for folder in image.parents:
                levels[len(folder.parts)][folder].add(patient)
    return {
        depth
        for depth, folders in levels.items()
        if max(map(len, folders.values())) == 1 and len(set().union(*folders.values())) == len(folders) > 1
    }


def _group(sample: Sample, pattern: str | None) -> str | None:
    try:
        match = re.search(pattern, sample.name) if pattern else None
    except re.error as error:
        raise InputError(f"data.group_pattern is not a regular expression ({error}): try 'patient\\d+'.") from error
    return match[0] if match else sample.group


def _settle_repeated_ids(dataset: Dataset, global_ids: bool | None) -> None:
    """An id at two sites is one patient. If ids are small and most recur, the sites may count their own, so ask."""
    ids = [fold(each.group or "").removeprefix(f"{fold(each.domain)}/") for each in dataset.samples]
    sites = defaultdict(set)
    for sample, name in zip(dataset.samples, ids, strict=True):
        if name:
            sites[sample.domain].add(name)
    repeated = {name for name, count in Counter(name for own in sites.values() for name in own).items() if count > 1}
    if global_ids is False:  # so that they also differ from the ids that a model learned from
        repeated = set(filter(None, ids))
    if global_ids is None and repeated:
        counted = any(len(own & repeated) >= max(2, len(own) / 2) for own in sites.values())
        occur = f"The patient ids {abridge(natural_order(repeated), 3)} occur at several sites"
        if counted and any(map(SMALL_NUMBER.fullmatch, repeated)):
            raise InputError(
                f"{occur}. If the same people were seen at each, --set data.global_ids=true; "
                "if each site numbers its own patients, --set data.global_ids=false."
            )
        global_ids = True
        dataset.notices.append(f"{occur}, and each is taken as one patient. If not, --set data.global_ids=false.")
    dataset.samples = [
        replace(each, group=name if global_ids else f"{each.domain}/{name}") if name in repeated else each
        for each, name in zip(dataset.samples, ids, strict=True)
    ]


def _add_dicom_patients(dataset: Dataset, global_ids: bool | None) -> None:
    sites = defaultdict(list)
    for sample in dataset.samples:
        sites[sample.domain].append(_dicom_patient(sample.images[0]))
    alike = [site for site, all_ in sites.items() if len(all_) > MOST_OF_ONE_PATIENT and set(all_) == {all_[0] or None}]
    if alike:
        dataset.notices.append(
            f"All files of {abridge(alike)} name the same patient, which is taken as a placeholder. "
            "To keep a patient's scans on one side of a split, give a manifest with the column 'group'."
        )
    for place, sample in enumerate(dataset.samples):
        if sample.domain not in alike and (patient := _dicom_patient(sample.images[0])):
            own = f"{sample.domain}/{patient}" if global_ids is False else patient
            dataset.samples[place] = replace(sample, patient=own)


def _dicom_patient(image: Path) -> str:
    if is_picture(image):
        return ""
    header = header_of(image) or next((series[0] for series in series_at(image).values()), None)
    return header.patient if header else ""
