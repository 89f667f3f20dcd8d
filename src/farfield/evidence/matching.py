"""Which sample a row of another tool's table, or one of its files, answers for."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from farfield.core.errors import InputError, abridge
from farfield.core.names import fold
from farfield.data.dataset import Sample
from farfield.data.layouts.words import subject
from farfield.formats.files import stem

Parts = tuple[str, ...]
PREDICTED = {"pred", "preds", "predicted", "prediction", "predictions", "output", "outputs", "cp"}  # cp: Cellpose


def match(source: Path, names: Sequence[str], samples: Sequence[Sample]) -> dict[int, int]:
    """Return the place among `names` of each sample that has one, by the sample's own place.

    A name fits if it is the end of the sample's path, or if it ends in the sample's name. Exact names are tried first,
    then names without their suffix, and last without words such as "mask".
    """
    found: dict[int, int] = {}
    doubts: dict[int, str] = {}
    for spell in (tuple, _without_suffix, _subjects):
        for fitting in _finders(samples, spell):
            taken, claims = set(found.values()), defaultdict(list)
            for place in (place for place in range(len(names)) if place not in taken):
                fits = fitting(spell(_parts(names[place])))
                if len(fits) == 1:
                    claims[fits[0]].append(place)
                elif fits:
                    those = abridge([samples[at].name for at in fits], 3)
                    remedy = "name its folders too, or choose a site with --target"
                    doubts = dict.fromkeys(fits, f"'{names[place]}' fits each of {those}: {remedy}") | doubts
            for at in claims.keys() - found.keys():
                if claims[at][1:]:
                    those = abridge([names[place] for place in claims[at]], 3)
                    raise InputError(f"{source} has several answers for {samples[at].name} ({those}): keep one.")
                found[at] = claims[at][0]
            if len(found) == len(samples):
                return found
    if unsettled := doubts.keys() - found.keys():
        raise InputError(f"In {source}, {doubts[min(unsettled)]}.")
    return found


def _finders(samples: Sequence[Sample], spell: Callable[[Parts], Parts]) -> list[Callable[[Parts], list[int]]]:
    by_ending, by_name = defaultdict[Parts, list[int]](list), defaultdict[Parts, list[int]](list)
    for place, sample in enumerate(samples):
        by_name[spell(_parts(sample.name))].append(place)
        for ending in _endings(spell(_parts(os.path.abspath(sample.images[0])))):  # noqa: PTH100 (keeps links)
            by_ending[ending].append(place)
    return [
        lambda parts: by_ending.get(parts, []),
        lambda parts: next((by_name[ending] for ending in _endings(parts) if ending in by_name), []),
    ]


def _endings(parts: Parts) -> list[Parts]:
    return [parts[start:] for start in range(len(parts))]


def _parts(name: str) -> Parts:
    return tuple(fold(part) for part in re.split(r"[/\\]", name) if part not in ("", ".", ".."))


def _without_suffix(parts: Parts) -> Parts:
    return (*parts[:-1], *(stem(Path(last)) for last in parts[-1:]))


def _subjects(parts: Parts) -> Parts:
    """nnU-Net's images end in the number of their channel, and its masks do not."""
    bare = (subject(re.sub(r"(?<=\d)_0000$", "", part)) for part in _without_suffix(parts))
    return tuple(filter(None, (" ".join(word for word in words if word not in PREDICTED) for words in bare)))
