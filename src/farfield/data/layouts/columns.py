"""Which column of a manifest or a Parquet table plays which part."""

import re
from dataclasses import dataclass
from pathlib import Path

from farfield.core.errors import InputError, abridge
from farfield.core.names import squeeze
from farfield.core.settings import DataSettings

ROLES = ("label", "mask", "value", "domain", "group", "split")
ID = "(id|no|nr|num|number|name|code)"
PLAIN_NAMES = {
    "group": re.compile(rf"group|(patient|subject|participant|person|donor|case){ID}?|(pat|pt|subj|p)id|mrn"),
    "domain": re.compile(rf"(site|hospital|center|centre|clinic|institution|institute|laboratory|facility){ID}?"),
}
MEANINGS = {"group": "patient", "domain": "site"}
SURELY_PATIENTS = re.compile(rf"(patient|subject|participant){ID}?")
READER = re.compile(rf"(reader|rater|rad|radiologist|pathologist|annotator|observer|grader|labell?er){ID}?")
# What the labelling page notes beside each label in to-label.csv.
DIGEST, AT_RANDOM, LABELLER, TIME = NOTED = ("file_digest", "drawn_at_random", "labeller", "labelled_at")
NOT_USED = "has columns that are not used"
ASKED = "asked"  # in their place, release 0.3 noted the turn at which a row was labelled or skipped


@dataclass(frozen=True)
class Columns:
    images: list[str]
    roles: dict[str, str]
    notices: list[str]
    flags: dict[str, str]  # for each of several labels, its column of 0 and 1
    reader: str  # the column of who gave a row's label, or empty
    unused: list[str]

    @property
    def has_answers(self) -> bool:
        return bool(self.flags or {"label", "mask", "value"} & self.roles.keys())


def image_columns(header: list[str], settings: DataSettings, default: str) -> list[str]:
    """The named ones; or else the default one, or one for each modality as in `path_flair` and `path_t1`."""
    by_key = {squeeze(name): name for name in header}
    wanted = [squeeze(name) for name in settings.path or [default]]
    if not settings.path and default not in by_key and "file_name" in header:
        return ["file_name"]  # as in Hugging Face's image folders
    if all(key in by_key for key in wanted):
        return [by_key[key] for key in wanted]
    return [] if settings.path else [name for name in header if re.fullmatch(rf"{default}[ _-]\w+", name, re.I)]


def column_for(role: str, file: Path, names: list[str], settings: DataSettings) -> str | None:
    """The column that the settings name; or else the one named for the role, or plainly for the patient or site."""
    chosen, by_key = getattr(settings, role), {squeeze(name): name for name in names}
    if role not in PLAIN_NAMES:
        return by_key.get(squeeze(chosen or role))
    if chosen != "auto":
        return chosen and by_key.get(squeeze(chosen))
    if role == "domain" and role in by_key:  # but a table's `group` may well be a study's arm, so that gets no priority
        return by_key[role]
    taken = {squeeze(getattr(settings, other) or "") for other in ROLES} | set(map(squeeze, settings.path or ()))
    found = [name for key, name in by_key.items() if PLAIN_NAMES[role].fullmatch(key) and key not in taken]
    if len(found) > 1:
        raise InputError(
            f"{file} has the columns {abridge(found)}, and each could name the {MEANINGS[role]}: "
            f"choose with --set data.{role}=COLUMN, or with --set data.{role}=none use none."
        )
    return next(iter(found), None)


def assign_columns(file: Path, header: list[str], settings: DataSettings, default_image: str) -> Columns:
    names = [name for name in header if name]
    listing = f"its columns are {abridge(names, 12) or 'empty'}"
    images = image_columns(names, settings, default_image)
    if not images:
        wanted = ", ".join(settings.path or [default_image])
        raise InputError(f"{file} has no column '{wanted}' ({listing}): name the images' with --set data.path=COLUMN.")
    roles, notices = {}, []
    for role in ROLES:
        chosen = getattr(settings, role)
        if column := column_for(role, file, names, settings):
            roles[role] = column
            if chosen == "auto" and squeeze(column) != role and not SURELY_PATIENTS.fullmatch(squeeze(column)):
                notices.append(f"The column '{column}' names the {MEANINGS[role]}; if not, --set data.{role}=none.")
        elif chosen not in (None, "auto"):
            raise InputError(f"{file} has no column '{chosen}' ({listing}): correct data.{role}.")
    flags = {label: name for label in settings.labels or () for name in names if squeeze(name) == squeeze(label)}
    if flags and (lacking := [label for label in settings.labels or () if label not in flags]):
        notices.append(f"{file} has no column for {abridge(lacking)}, so that is unknown for all its rows.")
    unwanted = {"label", "mask"} if settings.value else {"value"} if {"label", "mask"} & roles.keys() else set()
    for role in {"label", "mask", "value"} if flags else unwanted:
        roles.pop(role, None)
    used = [*images, *roles.values(), *flags.values()]
    keys = [squeeze(name) for name in names]
    if repeated := [name for name in used if keys.count(squeeze(name)) > 1]:
        raise InputError(f"{file} has two columns called '{repeated[0]}': rename one.")
    if "label" in roles and "mask" in roles:
        if bool(settings.label) == bool(settings.mask):
            raise InputError(f"{file} has labels and masks: choose with --set data.label=COLUMN or data.mask=COLUMN.")
        del roles["mask" if settings.label else "label"]

    reader = next((name for name in names if READER.fullmatch(squeeze(name)) and name not in used), "")
    if unused := [name for name in names if name not in (*used, reader, *NOTED, ASKED)]:
        hint = "" if "group" in roles else " If one names the patient, --set data.group=COLUMN."
        notices.append(f"{file} {NOT_USED}: {abridge(unused, 12)}.{hint}")
    return Columns(images, roles, notices, flags, reader, unused)
