"""What an evaluation was made on, and what it leaves untested."""

from collections.abc import Sequence
from pathlib import Path

from farfield.core.errors import abridge
from farfield.core.names import fold
from farfield.data.cache import CachedSample
from farfield.data.dataset import ONLY_DOMAIN, sites_in_words
from farfield.data.splits import patient_of
from farfield.evidence.groups import GroupScore
from farfield.storage.files import content_digest
from farfield.tasks import Task

FEW_PATIENTS = 10


def data_digest(entries: Sequence[CachedSample]) -> str:
    """Of the scored samples' pixels, true answers, sites and patients. File names and their order do not count."""
    lines = (
        repr((e.info.digest, e.info.mask_digest, e.sample.label_names, e.sample.value, e.sample.domain, patient_of(e)))
        for e in entries
    )
    return content_digest("\n".join(sorted(lines)).encode(errors="replace"))


def not_tested(
    task: Task,
    entries: Sequence[CachedSample],
    groups: Sequence[GroupScore],
    *,
    tools: Sequence[Path],
    skipped: int,
    compared: bool,
) -> list[str]:
    """`tools` are the tables and folders of answers that no Farfield model is known to have given."""
    samples = [entry.sample for entry in entries]
    sites = list(dict.fromkeys(sample.domain for sample in samples))
    where = "names no site" if sites == [ONLY_DOMAIN] else f"comes from {sites_in_words(sites)}"
    limits = [f"Other sites, devices and times. The data {where}, and the intervals hold only for more of the same."]
    if not any(sample.group or sample.patient for sample in samples):
        limits.append(
            "Whether some samples share a patient. The data names none; if they do, the intervals are too narrow."
        )
    present = {fold(name) for sample in samples for name in sample.label_names}
    if present and (absent := [name for name in task.classes if fold(name) not in present]):
        limits.append(f"Finding {abridge(absent)}, of which there is no sample.")
    limits += [
        f"Whether these samples taught the tool behind {each}. If they did, its score flatters it." for each in tools
    ]
    if not groups:
        limits.append("Groups such as age, sex or scanner. Give their columns to --by.")
    elif small := [
        f"{e.by} {e.group}"
        for e in groups
        if e.score.metric == groups[0].score.metric and e.score.patients < FEW_PATIENTS
    ]:
        limits.append(
            f"Groups with fewer than {FEW_PATIENTS} patients, where only a very wide gap would show: {abridge(small)}."
        )
    if skipped:
        limits.append(
            f"{skipped:,} bad {'file or row that was' if skipped == 1 else 'files or rows that were'} skipped."
        )
    if not compared:
        limits.append("Whether it beats another model or a reader. Give their answers to --against.")
    return [*limits, "The true answers themselves, which were taken as given."]
