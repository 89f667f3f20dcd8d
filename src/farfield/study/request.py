"""The options that all training commands share, gathered under dotted names."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypedDict

from farfield.core.assignments import flatten
from farfield.core.errors import InputError, unknown
from farfield.core.nesting import parse
from farfield.formats.files import read_text
from farfield.models.architecture import OWN_BACKBONE
from farfield.models.backbones import Builder
from farfield.storage.files import PathLike
from farfield.study.layers import Layer, Setting, layer, merge, origins_of, values_of

Names = str | Sequence[str]
SHORTHANDS = {
    "backbone": "model.backbone",
    "weights": "model.weights",
    "size": "model.size",
    "batch_size": "train.batch_size",
    "epochs": "train.epochs",
    "steps": "train.steps",
    "skip_bad": "data.skip_bad",
}


class Options(TypedDict, total=False):
    """The options of `train`, `benchmark` and `reproduce`, as the flags of the same names.

    `settings` is `--set`. Later wins: the preset, `config`, `settings`, the others.

    Example:
        options: farfield.Options = {"preset": "quick", "steps": 600, "settings": {"tafcal.tau": 0.3}}
        farfield.train("my-data", out="runs/a", **options)
    """

    preset: str | None
    config: PathLike | None
    settings: Mapping[str, Any] | None
    backbone: str | None
    weights: PathLike | None
    size: int | None
    batch_size: int | None
    epochs: int | None
    steps: int | None
    skip_bad: bool | None
    sources: Names | None
    device: str | None
    network: Builder | None  # builds a backbone of your own
    overwrite: bool  # replace files in `out` that Farfield did not make


@dataclass(frozen=True)
class Request:
    """What the user asked for, as opposed to what defaults filled in."""

    preset: str | None = None
    given: dict[str, Any] = field(default_factory=dict)
    sources: tuple[str, ...] = ()
    device: str = "auto"
    builder: Builder | None = None
    recipe: dict[str, Any] = field(default_factory=dict)  # lies between the preset and `given`
    config: Path | None = None
    overwrite: bool = False
    origins: dict[str, str] = field(default_factory=dict)  # the flag that gave each of `given`

    @classmethod
    def of(cls, options: Options) -> Self:
        for name in options.keys() - Options.__annotations__.keys():
            raise unknown("option", name, Options.__annotations__)
        config = options.get("config")
        from_file = _read_config(Path(config)) if config else {}
        config_preset = from_file.pop("preset", None)
        merged = merge(
            layer("--config", from_file), layer("--set", flatten(options.get("settings") or {})), _flags(options)
        )
        given = values_of(merged)
        if given.get("train.epochs") and given.get("train.steps"):
            raise InputError("Both epochs and steps are set: give one of --epochs and --steps.")
        preset = options.get("preset") or config_preset
        return cls(
            preset=preset and str(preset),
            given=given,
            sources=split_names(options.get("sources")),
            device=options.get("device") or "auto",
            builder=options.get("network"),
            config=Path(config) if config else None,
            overwrite=bool(options.get("overwrite")),
            origins=origins_of(merged),
        )

    def given_layer(self) -> Layer:
        return {key: Setting(value, self.origins.get(key, "--set")) for key, value in self.given.items()}


def _flags(options: Mapping[str, Any]) -> Layer:
    """The settings that have an option of their own."""
    flags = {}
    for name, key in SHORTHANDS.items():
        if (value := options.get(name)) is not None:
            plain = os.fspath(value) if isinstance(value, os.PathLike) else value
            flags[key] = Setting(plain, f"--{name.replace('_', '-')}")
    if options.get("network"):
        flags["model.backbone"] = Setting(OWN_BACKBONE, "the network argument")
    return flags


def split_names(names: Names | None) -> tuple[str, ...]:
    parts = names.split(",") if isinstance(names, str) else names or ()
    return tuple(dict.fromkeys(part.strip() for part in parts if part.strip()))


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"The settings file {path} does not exist: check the path given to --config.")
    text = read_text(path)
    try:
        return flatten(parse(tomllib.loads, text))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML ({error}): write lines such as tafcal.tau = 0.3.") from error
