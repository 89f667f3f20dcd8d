"""What the user knows of how common each class is at a site."""

import re
from collections.abc import Mapping

from farfield.core.errors import InputError
from farfield.core.names import match_name
from farfield.tasks import Task

EXAMPLE = "write it as --mix tumour=0.2, or as --mix cat=30%,dog=50%"
PART = re.compile(r"(.+?)=\s*(\d*\.?\d+)\s*(%?)\s*(?:,|$)")
SLACK = 0.05  # by which rough shares may miss a sum of one


def read_mix(given: str | Mapping[str, float], task: Task) -> dict[str, float]:
    """Read `--mix` into shares under the model's own class names.

    Where a sample has one class, those not named share the rest evenly.
    """
    if "centre" not in task.adaptations:
        raise InputError(f"--mix is for a model of classes or labels, and this one does {task.name}: leave it out.")
    if isinstance(given, str):
        if not given.strip() or PART.sub("", given).strip():
            raise InputError(f"--mix cannot be '{given}': {EXAMPLE}.")
        given = {name.strip(): float(share) / (100 if percent else 1) for name, share, percent in PART.findall(given)}
    shares = {match_name("class", name, task.classes): share for name, share in given.items()}
    for name, share in shares.items():
        if not 0 <= share <= 1:
            raise InputError(f"The share of {name} in --mix is {share:g}, and must lie from 0 to 1: {EXAMPLE}.")
    if not task.single_label:
        return shares
    total, others = sum(shares.values()), [name for name in task.classes if name not in shares]
    if total > 1 + SLACK or (not others and total < 1 - SLACK):
        raise InputError(f"The shares in --mix add up to {total:g}: they must add up to 1, or leave a class unnamed.")
    return shares | dict.fromkeys(others, max(0, 1 - total) / max(1, len(others)))
