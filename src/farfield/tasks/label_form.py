"""How a person gives a sample's label on a page."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from farfield.core.errors import InputError, unknown
from farfield.core.names import fold, squeeze
from farfield.data.layouts import labels
from farfield.data.layouts.values import EITHER

PLAIN_NAME = re.compile(r"[^;|\[\x00-\x1f]{1,60}")


@dataclass(frozen=True)
class LabelForm:
    """What a person enters as a label: one of the `choices`, several of them, a number, or a corrected file."""

    kind: Literal["one", "several", "number", "file"]
    choices: Sequence[str] = ()

    def cell(self, given: Sequence[str], choices: Sequence[str], *, other: bool = False) -> str:
        """Turn what was chosen or typed into a manifest's cell. With `other`, a class may be none of the `choices`."""
        if self.kind != "several" and len(given) != 1:
            raise InputError("Give one answer.")
        if self.kind == "number":
            return _number(given[0].strip())
        if other:
            return self._other(" ".join(given[0].split()) if given else "", choices)
        for name in given:
            if name not in choices:
                raise unknown("label", name, choices)
        return ";".join(given) or (";" if "none" in map(fold, choices) else "none")

    def _other(self, name: str, choices: Sequence[str]) -> str:
        spellings = {squeeze(each): each for each in choices}
        for each in (name, *self.names(name)):
            if squeeze(each) in spellings:
                return spellings[squeeze(each)]
        if not PLAIN_NAME.fullmatch(name):
            raise InputError("A class needs a name of up to 60 characters, without any of ; | [")
        if not self.takes_as_new(name):
            raise InputError(f"In a table, '{name}' would be read as a missing value or a number. Type another name.")
        return name

    def takes_as_new(self, name: str) -> bool:
        """Say whether this is a class that the model lacks, and that a table gives back as it is."""
        is_plain = PLAIN_NAME.fullmatch(name) and self._class(name) == name
        return self.kind == "one" and bool(is_plain) and name not in self.choices

    def names(self, cell: str) -> list[str]:
        """Return the classes that a cell names, in the model's spelling."""
        if self.kind == "several":
            listed, spellings = labels.listed(cell, self.choices), {fold(name): name for name in self.choices}
            return [spellings.get(fold(name), name) for name in listed.present] if listed else []
        return [self._class(cell) or cell] if cell and self.kind == "one" else []

    def _class(self, cell: str) -> str | None:
        return labels.classes(Path(), [cell], as_classes=False, known=self.choices)[cell]


def _number(text: str) -> str:
    """Write a number with a decimal point, and never with three decimals, which could be read as thousands."""
    plain = text.replace("−", "-")
    if not labels.NUMBER.fullmatch(plain):
        raise InputError(f"'{text}' is not a number. Type one such as 2.5 or 2,5, without a unit.")
    if "," in plain and EITHER.fullmatch(plain):
        raise InputError(f"'{text}' could mean {text.replace(',', '')} or {text.replace(',', '.')}: type one of these.")
    cell = repr(float(plain.replace(",", ".")))
    return cell + "0" if EITHER.fullmatch(cell) else cell
