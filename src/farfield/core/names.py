"""Comparing and ordering names as people mean them."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from farfield.core.errors import unknown


def fold(name: str) -> str:
    """Equal for names that differ only in letter case, outer spaces or how accents are composed."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def squeeze(name: str) -> str:
    """Equal also for `Real World`, `real_world` and `RealWorld`."""
    return re.sub(r"[\s_-]", "", fold(name))


def natural_order(names: Iterable[str]) -> list[str]:
    def key(name: str) -> tuple[list[int | str], str]:
        parts = re.split(r"(\d+)", fold(name))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(set(names), key=key)


def usual_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map every spelling to the most common one among those that `fold` makes equal."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for name in names:
        spellings[fold(name)][name] += 1
    return {
        name: unicodedata.normalize("NFC", max(counts, key=lambda spelling: (counts[spelling], spelling)))
        for counts in spellings.values()
        for name in counts
    }


def match_name(kind: str, name: str, known: Sequence[str]) -> str:
    for same in (str, fold, squeeze):
        for candidate in known:
            if same(candidate) == same(name):
                return candidate
    raise unknown(kind, name, known)
