"""What `auto` tries, and in which order. It is data, in `portfolio.toml`."""

import tomllib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, Literal, Self

from farfield.core.assignments import flatten
from farfield.core.errors import InputError
from farfield.core.names import match_name
from farfield.storage.records import Stored

CHOSEN_BY_AUTO = ("model.frozen", "train.steps", "train.epochs")


class Candidate(Stored):
    """One network that `auto` may try. `portfolio.toml` explains the fields."""

    name: str
    about: str
    task: str = "classification"
    preset: str = "frozen"
    method: str = "erm"
    settings: dict[str, Any] = {}
    steps: tuple[int, int] | None = None
    fold_steps: int | None = None
    first_views: int = 0
    on: Literal["gpu", "cpu", "offline", "request"] | None = None
    preferred_with: str | None = None
    plain_pictures: bool = False
    largest_size: int | None = None

    @property
    def frozen(self) -> bool:
        return self.preset == "frozen"

    def for_pictures(self, side: float) -> Self:
        """Return this candidate at a size that suits the pictures.

        Large pictures get a larger size, which keeps their thin things.
        """
        if not self.largest_size or side <= self.settings["model.size"]:
            return self
        size = min(self.largest_size, 32 * round(side / 32))
        return self.model_copy(update={"settings": self.settings | {"model.size": size}})

    def under(self, given: Mapping[str, Any]) -> Self:
        """Return this candidate with the length of training that the user has `given`, if any."""
        steps = given.get(f"{self.method}.steps") if self.frozen and self.steps else None
        return self.model_copy(update={"steps": (int(steps),) * 2, "fold_steps": int(steps)}) if steps else self


def all_candidates() -> list[Candidate]:
    tables = tomllib.loads((files("farfield.automl") / "portfolio.toml").read_text("utf-8"))
    candidates = []
    for fields in tables["candidates"]:
        for group in reversed(fields.pop("like", ())):
            shared = tables["groups"][group]
            fields = shared | fields | {"settings": flatten(shared["settings"]) | flatten(fields.get("settings", {}))}
        candidates.append(Candidate(**fields | {"settings": flatten(fields.get("settings", {}))}))
    return candidates


def shortlist(
    task: str, device_kind: str, names: Sequence[str] | None, given: Mapping[str, Any], *, plain_pictures: bool
) -> list[Candidate]:
    """Return the named candidates in their order, or else those that suit the device, data and `given` settings."""
    candidates = [each for each in all_candidates() if each.task == task]
    if names:
        known = {each.name: each for each in candidates}
        wanted = dict.fromkeys(match_name("candidate", part, [*known]) for name in names for part in name.split("+"))
        as_asked = {"on": None, "preferred_with": None}
        candidates = [known[name].model_copy(update=as_asked) for name in wanted]
    fixed = [key for key in (*CHOSEN_BY_AUTO, "model.backbone", "model.weights") if key in given]
    if fixed:
        candidates = [
            each for each in candidates if fixed[0] not in CHOSEN_BY_AUTO and "model.backbone" not in each.settings
        ]
        if not candidates:
            raise InputError(
                f"auto chooses {fixed[0]} itself: narrow it with --set auto.candidates=NAME, or use train."
            )
    if not plain_pictures or any(key.startswith("model.") and key != "model.size" for key in given):
        candidates = [each for each in candidates if not each.plain_pictures]
    if not candidates:
        raise InputError("None of auto.candidates suits this data and these settings: leave that setting out.")
    elsewhere = "request", "gpu" if device_kind == "cpu" else "cpu"
    return [each.under(given) for each in candidates if each.on not in elsewhere]
