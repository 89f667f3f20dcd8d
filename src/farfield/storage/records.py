"""JSON files that later releases must keep opening."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from farfield.core.errors import InputError
from farfield.core.nesting import parse
from farfield.storage.files import write_bytes
from farfield.storage.migrations import current_version, upgraded

# JSON has neither NaN nor infinity, so they are stored as null.
Figure = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


class NewerFormatError(InputError):
    pass


class Stored(BaseModel):
    """A part of a record. A field that this release does not know is refused, never dropped."""

    model_config = ConfigDict(extra="forbid")


class Record(Stored):
    """Each kind has its own format version. Older ones come through `migrations`."""

    def write(self, path: Path) -> None:
        fields = {"format_version": current_version(type(self).__name__)} | self.model_dump()
        write_bytes(path, json.dumps(_plain(fields), indent=1).encode())

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = parse(json.loads, path.read_bytes())
            if fields["format_version"] <= current_version(cls.__name__):
                fields = upgraded(cls.__name__, fields)
                del fields["format_version"]
                return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise InputError(f"{path} is damaged ({place}: {fault['msg']}): restore it from a copy.") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged or not Farfield's: restore it from a copy.") from error
        raise NewerFormatError(f"{path} has a format version newer than this release: upgrade Farfield.")

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """None where there is no file, or one that is not such a record."""
        try:
            return cls.read(path) if path.is_file() else None
        except NewerFormatError:
            raise
        except InputError:
            return None

    @classmethod
    def is_at(cls, path: Path) -> bool:
        return cls.find(path) is not None


def _plain(value: Any) -> Any:
    """As strict JSON has it. Pydantic's own writer would refuse a file name that is not UTF-8."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
