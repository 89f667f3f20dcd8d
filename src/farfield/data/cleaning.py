"""Taking from a picture what a model must not learn from. `pipeline.picture_graph` does the same in ONNX."""

from typing import Self

import numpy as np
from pydantic import ConfigDict

from farfield.core.settings import Boxes, DataSettings
from farfield.formats.pictures import resize
from farfield.storage.records import Stored

Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the picture's width and height
SAME_COLOUR = 32  # levels, in every channel
PLAIN = 0.6  # the share of the outermost pixels that a plain background has
EVEN_MEAN, EVEN_DEVIATION = 115, 55


class Cleaning(Stored):
    """The fields are those of `DataSettings`."""

    model_config = ConfigDict(frozen=True)

    hide: Boxes = ()
    hide_border: float = 0
    hide_background: bool = False
    grey: bool = False
    even_colours: bool = False
    detail: int | None = None

    @classmethod
    def of(cls, settings: DataSettings) -> Self | None:
        """None where the settings leave pictures as they are."""
        cleaning = cls(**settings.model_dump(include=set(cls.model_fields)))
        return cleaning if cleaning.settings else None

    @property
    def settings(self) -> dict[str, str]:
        """Those that are set, as `--set` takes them."""
        return {
            f"data.{name}": ",".join(f"{each:g}" for each in value) if name == "hide" else str(value).lower()
            for name, value in self.model_dump(exclude_defaults=True).items()
        }

    def in_words(self) -> str:
        return ", ".join(map("=".join, self.settings.items()))

    @property
    def boxes(self) -> list[Box]:
        near, far = self.hide_border, 1 - self.hide_border
        border: list[Box] = [(0, 0, near, 1), (0, 0, 1, near), (far, 0, 1, 1), (0, far, 1, 1)] if near else []
        return [*zip(self.hide[::4], self.hide[1::4], self.hide[2::4], self.hide[3::4], strict=True), *border]

    def apply(self, rgb: np.ndarray) -> np.ndarray:
        """Return a cleaned copy of an (H, W, 3) uint8 picture."""
        rgb = np.where(background(rgb)[..., None], np.uint8(0), rgb) if self.hide_background else rgb.copy()
        height, width = rgb.shape[:2]
        for left, top, right, bottom in self.boxes:
            rgb[_span(top, bottom, height), _span(left, right, width)] = 0
        if self.grey:
            rgb[:] = rgb.sum(2, np.uint16, keepdims=True) // 3
        if self.even_colours:
            for channel in np.moveaxis(rgb, 2, 0):
                scores = (np.arange(256) - channel.mean()) / max(channel.std(), 1)
                channel[:] = np.rint(EVEN_MEAN + EVEN_DEVIATION * scores).clip(0, 255).astype(np.uint8)[channel]
        return resize(rgb, self.detail) if self.detail else rgb


def _span(start: float, end: float, length: int) -> slice:
    """Every pixel that the range touches."""
    return slice(int(np.floor(start * length)), int(np.ceil(end * length)))


def background(rgb: np.ndarray) -> np.ndarray:
    """Return which pixels have the median colour of the outermost ones. None has, unless most of those do."""
    colour = np.sort(rim := _rim(rgb), axis=0)[len(rim) // 2].astype(np.int16)
    alike = abs(rgb - colour).max(2) <= SAME_COLOUR
    return alike & (_rim(alike).mean() >= PLAIN)


def _rim(picture: np.ndarray) -> np.ndarray:
    return np.concatenate([picture[0], picture[-1], picture[:, 0], picture[:, -1]])
