"""Layers of settings, and the one merge of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Setting(NamedTuple):
    value: Any
    origin: str  # in words that can follow "from", such as "the preset quick"


Layer = dict[str, Setting]  # by dotted name


def layer(origin: str, values: Mapping[str, Any]) -> Layer:
    return {key: Setting(value, origin) for key, value in values.items()}


def values_of(settings: Layer) -> dict[str, Any]:
    return {key: setting.value for key, setting in settings.items()}


def origins_of(settings: Layer) -> dict[str, str]:
    return {key: setting.origin for key, setting in settings.items()}


def merge(*layers: Layer) -> Layer:
    """Merge the layers in order, so that a later one wins.

    A layer also removes the earlier values that would contradict it: a length in the other unit, and the weights of
    another backbone.
    """
    merged: Layer = {}
    for later in layers:
        values, backbone = values_of(later), merged.get("model.backbone")
        if values.get("train.epochs"):
            merged.pop("train.steps", None)
        if values.get("train.steps"):
            merged.pop("train.epochs", None)
        if backbone and values.get("model.backbone", backbone.value) != backbone.value:
            merged.pop("model.weights", None)
        merged |= later
    return merged
