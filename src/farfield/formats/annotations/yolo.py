"""YOLO's polygons and boxes: `labels/` beside `images/`, with a line an object, and the classes in `data.yaml`."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import shapely
import yaml

from farfield.core.errors import InputError
from farfield.formats.annotations import base
from farfield.formats.annotations.base import Annotations, Drawing, Item, Predicted, Shape, Size, naming
from farfield.formats.outlines import Patch, inside, simple_ring

CARD, LIST = Path("data.yaml"), Path("train.txt")
PICTURES = Path("images/train")  # CVAT needs a folder for the split
POSE = "is for YOLO's pose estimation, whose key points outline nothing: export polygons or masks."


class Yolo(Annotations):
    """A picture without a file is background, if the folder for that file is there."""

    name, suffixes = "yolo", (".txt", ".yaml", ".yml")

    def recognises(self, path: Path, text: str) -> bool:
        if path.suffix.lower() != ".txt" or path.name == "classes.txt":
            return path.name == "classes.txt" or bool(re.search("^names *:", text, re.MULTILINE))
        return "labels" in path.absolute().parts and bool(re.match(r"\s*([\d.]+\s+[-\d.]|$)", text))

    def pictures(self, path: Path) -> list[str] | None:
        if not _is_card(path):
            return None
        _refuse_pose(path, base.text_of(path))
        return []

    def blank(self, picture: Path) -> Path | None:
        file = self.file(picture.absolute())
        missing = "images" in picture.absolute().parts and file.parent.is_dir() and not file.exists()
        return _card(file) if missing else None

    def read(self, path: Path, picture: Path) -> Drawing:
        if _is_card(path):
            return Drawing([])
        if not (card := _card(path.absolute())):
            raise InputError(f"{path} is YOLO, which names its classes in data.yaml: put that beside 'labels'.")
        names, shapes = _names(card, card.stat().st_size, card.stat().st_mtime_ns), []
        lines = {number: line.split() for number, line in enumerate(base.text_of(path).splitlines(), 1) if line.strip()}
        for number, (index, *coordinates) in lines.items():
            with naming(path, item := f"line {number}"):
                if _is_pose(coordinates):
                    raise InputError(f"{path} {POSE}")
                if float(index) not in names:
                    cause = ", whose classes count from 0, not from 1" if float(index) == len(names) else ""
                    raise ValueError(f"its class {index} is not in {card}{cause}")
                if len(coordinates) in (4, 5):  # a box, which a detector follows with its confidence
                    shapes.append(Shape(names[float(index)], item, None, functools.partial(_corners, coordinates[:4])))
                else:
                    shapes.append(Shape(names[float(index)], item, functools.partial(_draw, coordinates)))
        return Drawing(shapes)

    def place(self, picture: Path) -> Path:
        # Tools disagree on which of two folders named `images` becomes `labels`, so there is only one.
        return PICTURES.joinpath(*(re.sub("^images_*$", r"\g<0>_", part) for part in picture.parts))

    def is_placed(self, picture: Path) -> bool:
        return "images" in picture.parts

    def file(self, picture: Path) -> Path:
        return Path("/labels/".join(f"/{super().file(picture).as_posix()}".rsplit("/images/", 1))[1:])

    def files(self, pictures: Sequence[Path]) -> list[Path]:
        return [*super().files(pictures), LIST, CARD]

    def write(self, predictions: Iterable[Predicted], names: Sequence[str]) -> Iterator[tuple[Path, bytes]]:
        listed = []
        for each in predictions:
            listed.append(f"./{each.picture.as_posix()}\n")
            yield self.file(each.picture), "".join(_line(item, each) for item in each.items()).encode()
        # Given a folder instead of a list, CVAT takes even its hidden files for pictures.
        yield LIST, os.fsencode("".join(listed))
        card = {"train": LIST.name, "names": dict(enumerate(names[1:]))}
        yield CARD, yaml.safe_dump(card, allow_unicode=True, sort_keys=False).encode()


def _line(item: Item, whole: Predicted) -> str:
    size, corners = whole.mask.shape, item.corners
    pairs = (
        np.array([corners.mean(0), corners[1] - corners[0]]) if whole.boxes else simple_ring(item.patch, _filled, size)
    )
    return f"{item.class_index - 1} {' '.join(f'{share:.6f}' for share in (pairs / size[::-1]).flat)}\n"


def _is_card(path: Path) -> bool:
    return path.suffix.lower() != ".txt" or path.name == "classes.txt"


def _card(file: Path) -> Path | None:
    """The nearest file of names."""
    return next(filter(None, map(_card_in, file.parents)), None)


def _card_in(folder: Path) -> Path | None:
    return _stamped_card_in(folder, folder.stat().st_mtime_ns)


@functools.lru_cache(maxsize=4096)  # a folder of labels would otherwise be listed for each of them
def _stamped_card_in(folder: Path, stamp: int) -> Path | None:
    files = [folder / CARD, *sorted(folder.glob("*.y*ml")), folder / "classes.txt"]
    return next((file for file in files if file.is_file() and Yolo().recognises(file, base.text_of(file))), None)


@functools.lru_cache
def _names(card: Path, *stamp: int) -> dict[float, str]:
    _refuse_pose(card, text := base.text_of(card))
    with naming(card):
        try:  # as text throughout, so that a class named "no" is not false
            names = text.strip().splitlines() if card.suffix == ".txt" else yaml.load(text, yaml.BaseLoader)["names"]
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        return {float(index): base.class_name(name) for index, name in pairs}


def _refuse_pose(card: Path, text: str) -> None:
    if re.search("^kpt_shape *:", text, re.MULTILINE):
        raise InputError(f"{card} {POSE}")


def _is_pose(coordinates: list[str]) -> bool:
    """After its box, a pose has x, y and a visibility of 0, 1 or 2 for each key point. No polygon reaches 2."""
    visibilities = set(map(float, coordinates[6::3]))
    return len(coordinates) % 3 == 1 and 2 in visibilities and visibilities <= {0, 1, 2}


def _corners(coordinates: list[str], size: Size) -> np.ndarray:
    centre, sides = _in_pixels(coordinates, size).reshape(2, 2)
    return base.points_of([centre - sides / 2, centre + sides / 2], size)


def _draw(coordinates: list[str], size: Size) -> Patch:
    return _filled(base.points_of(_in_pixels(coordinates, size), size, 3), size)


def _in_pixels(coordinates: list[str], size: Size) -> np.ndarray:
    shares = np.array(coordinates, float)
    if (shares > 2).any():
        raise ValueError("its coordinates are not shares of the picture's sides, from 0 to 1")
    return shares * np.resize(size[::-1], len(shares))


def _filled(points: np.ndarray, size: Sequence[int]) -> Patch:
    return inside(shapely.Polygon(points), size)
