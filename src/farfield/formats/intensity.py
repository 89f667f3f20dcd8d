"""The one scale on which a model sees all pictures that are not 8-bit: deep, signed or floating-point."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

FULL_16_BIT = 65535
BULK = (0.1, 99.9)  # percentiles, which a few hot pixels do not move
LEAST_SHARE = 1 / 8  # of a scale that the bulk must fill, so that 8 bits keep its contrast
NEARLY_BLACK = 1 / 15


class Levels(NamedTuple):
    """The values of one picture: its extremes, and between them the ends of its bulk."""

    least: float
    low: float
    high: float
    most: float
    floating: bool

    @classmethod
    def of(cls, values: np.ndarray, *, floating: bool) -> Self:
        known = values[np.isfinite(values)]
        if not known.size:
            return cls(0, 0, 0, 0, floating)
        low, high = np.percentile(known, BULK, method="nearest").tolist()
        return cls(float(known.min()), low, high, float(known.max()), floating)

    @property
    def are_fractions(self) -> bool:
        return self.floating and self.least >= 0 and self.most <= 1


def top_of_depth(value: float) -> int:
    """White at the least bit depth that holds the value, such as 4095."""
    return 2 ** max(8, math.ceil(value).bit_length()) - 1


@dataclass(frozen=True)
class Scale:
    black: float = 0
    white: float = FULL_16_BIT
    floats: bool = False  # whether floating-point pictures defined it; if not, theirs run from 0 to 1

    @classmethod
    def of(cls, pictures: Sequence[Levels]) -> Self:
        """The range of the pictures' bit depth; if they fill little of that, their own range, or that of their bulk."""
        if not pictures:
            return cls()
        whole = [each for each in pictures if not each.floating]
        if whole and all(each.are_fractions for each in pictures if each.floating):
            pictures = whole
        least, low, high, most, floating = zip(*pictures, strict=True)
        depth = 1 if all(each.are_fractions for each in pictures) else top_of_depth(max(most))
        bulk = min(low), max(high)
        ranges = [(min(least), max(most)), bulk]
        if min(least) >= 0:
            ranges.insert(0, (0, depth))
        filled = (ends for ends in ranges if 0 < LEAST_SHARE * (ends[1] - ends[0]) <= bulk[1] - bulk[0])
        black, white = next(filled, ranges[0])
        return cls(black, white if white > black else black + 1, any(floating))

    def ends_for(self, levels: Levels) -> tuple[float, float]:
        """Black and white for a picture. Only one that would mostly be clipped widens them."""
        if levels.floating and not self.floats and levels.least >= 0:
            if levels.most <= 1:
                return 0, 1
            if levels.most <= 255 and self.white == FULL_16_BIT:
                return 0, 255
        if not self._exceeded_by(levels, 1 / 2):
            return self.black, self.white
        black, white = min(self.black, levels.least), max(self.white, levels.most)
        return black, top_of_depth(white) if black == 0 and white > 255 else white

    def apply(self, values: np.ndarray, levels: Levels, *, inverted: bool = False) -> np.ndarray:
        """To uint8. Pixels without a value are black."""
        black, white = self.ends_for(levels)[:: -1 if inverted else 1]
        scaled = np.nan_to_num((values - black) * (255 / (white - black)), posinf=0)
        return np.rint(scaled.clip(0, 255)).astype(np.uint8)

    def remarks(self, levels: Levels) -> list[str]:
        black, white = self.ends_for(levels)
        ours = f"the model's intensity range, {self.black:g} to {self.white:g}"
        if levels.least < levels.most < black + NEARLY_BLACK * (white - black):
            return [f"is nearly black in {ours}, so things may be missed unless you stretch its values to that range"]
        if not (levels.are_fractions and not self.floats) and self._exceeded_by(levels, 1 / 50):
            done = "they were clipped" if (black, white) == (self.black, self.white) else "that was widened for it"
            return [f"has values outside {ours}, so {done}"]
        return []

    def _exceeded_by(self, levels: Levels, share: float) -> bool:
        margin = share * (self.white - self.black)
        return levels.low < self.black - margin or levels.high > self.white + margin
