"""The `dataset.json` of nnU-Net and the Medical Segmentation Decathlon: names of classes and channels."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.data.dataset import Dataset
from farfield.formats.files import read_text

CARD = "dataset.json"


def read_cards(folders: Sequence[Path], dataset: Dataset) -> dict[str, str]:
    """Give the data set its class names, and return each channel's name by the number that ends its files."""
    channels: dict[str, str] = {}
    for file in dict.fromkeys(folder / CARD for folder in folders if (folder / CARD).is_file()):
        card = _card(file)
        if "labels" not in card:
            continue
        try:
            classes, channels = _classes(card["labels"]), _channels(card)
        except (AttributeError, OverflowError, TypeError, ValueError) as error:
            raise InputError(
                f'{file} has labels or channels that cannot be read: write them as in "labels": '
                '{"background": 0, "liver": 1} and "channel_names": {"0": "CT"}.'
            ) from error
        dataset.layout = "nnU-Net or Decathlon"
        for value, name in classes.items():
            if fold(name) == "ignore":
                dataset.ignore = value
            elif fold(before := dataset.class_names.setdefault(value, name)) != fold(name) and value:
                raise InputError(f"{file} calls {value} '{name}', and another site '{before}': make them agree.")
    return channels


def channels_beside(file: Path) -> dict[str, str]:
    """For prediction, which needs nothing else of a card."""
    return read_cards([file.parent.parent], Dataset("", []))


def _card(file: Path) -> dict[str, Any]:
    try:
        card = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON ({error}): correct it.") from error
    return card if isinstance(card, dict) else {}


def _classes(labels: Any) -> dict[int, str]:
    """The Decathlon writes value: name, and nnU-Net name: value, or name: values for a region."""
    if isinstance(labels, list):
        labels = dict(enumerate(labels))
    if all(re.fullmatch(r"-?\d+", str(key).strip()) and isinstance(name, str) for key, name in labels.items()):
        return {int(value): name.strip() or str(value) for value, name in labels.items()}
    regions = {name: [int(each) for each in v] if isinstance(v, list) else [int(v)] for name, v in labels.items()}
    unnamed = {value: str(value) for values in regions.values() for value in values}
    return unnamed | {values[0]: name.strip() for name, values in regions.items() if len(values) == 1}


def _channels(card: dict[str, Any]) -> dict[str, str]:
    given = card.get("channel_names") or card.get("modality") or {}
    names = dict(enumerate(given)) if isinstance(given, list) else {0: given} if isinstance(given, str) else given
    distinct = len(set(map(fold, names.values()))) == len(names)
    return {f"{int(number):04}": name if distinct else f"{int(number):04}" for number, name in names.items()}
