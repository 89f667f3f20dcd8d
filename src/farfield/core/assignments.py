"""From values under dotted names, as `--set` gives them, to checked sections."""

import json
import reprlib
from collections import defaultdict
from collections.abc import Mapping
from types import NoneType
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from farfield.core.errors import InputError, unknown
from farfield.core.nesting import TOO_DEEP, is_too_deep
from farfield.core.settings import SECTIONS, DataSettings, Section

Kind = TypeVar("Kind", bound=Section)
BRIEF = reprlib.Repr()
BRIEF.maxstring = BRIEF.maxother = 200


def flatten(tables: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tables.items():
        if is_too_deep(value):
            raise InputError(f"The setting {name} cannot be read, as {TOO_DEEP}: give a number, a word or a list.")
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": each for key, each in flatten(value).items()}
        else:
            flat[name] = value
    return flat


def assignment(key: str, value: Any) -> str:
    """As `--set` takes it."""
    text = "none" if value is None else value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return f"{key}={text}"


def data_settings(given: Mapping[str, Any], *, alone: bool = False) -> DataSettings:
    """Those that are needed before the task, and so the preset, is known. If `alone`, no others may be given."""
    for key in given if alone else ():
        if not key.startswith("data."):
            if key in setting_names(SECTIONS):
                raise InputError(f"The setting {key} does not apply here: leave it out, or give it when you train.")
            raise unknown("setting", key, setting_names({"data": DataSettings}))
    return validated(DataSettings, "data", by_section(given).get("data", {}))


def by_section(values: Mapping[str, Any]) -> dict[str, Any]:
    sections: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in values.items():
        section, _, name = key.partition(".")
        sections[section][name] = value
    return sections


def setting_names(kinds: Mapping[str, type[Section]]) -> list[str]:
    return [f"{section}.{name}" for section, kind in kinds.items() for name in kind.model_fields]


def validated(kind: type[Kind], section: str, values: dict[str, Any]) -> Kind:
    for name in values.keys() - kind.model_fields.keys():
        raise unknown("setting", f"{section}.{name}", setting_names({section: kind}))
    # TOML and the command line have no null, so an optional setting takes the word.
    optional = {name for name, field in kind.model_fields.items() if NoneType in get_args(field.annotation)}
    try:
        return kind(**{name: None if value == "none" and name in optional else value for name, value in values.items()})
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0]) if fault["loc"] else ""
        remedy = fault["msg"].replace("Input should", "it should").replace("List should", "it should")
        raise InputError(f"The setting {section}.{name} cannot be {BRIEF.repr(values.get(name))}: {remedy}.") from error


def take_section(given: dict[str, Any], section: str, kind: type[Kind]) -> Kind:
    """Remove a section's values from `given`, and return them checked."""
    keys = [key for key in given if key.startswith(f"{section}.")]
    return validated(kind, section, {key.partition(".")[2]: given.pop(key) for key in keys})
