"""What a labelling tool's format provides, and what all of them share."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from shapely.errors import ShapelyError

from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.core.settings import IGNORED
from farfield.formats.files import is_scan, read_text, stem
from farfield.formats.objects import Drawn, FoundObjects, joined
from farfield.formats.outlines import LEFT_OUT, Patch, ellipse_in

Size = tuple[int, int]  # rows and columns
BACKGROUND = "background"
UNCLASSIFIED = "unclassified"  # stands in for the class of a shape that has no name either


class Shape(NamedTuple):
    name: str  # of its class
    item: str  # how a message finds it in its file
    draw: Callable[[Size], Patch] | None  # None for a box, which is drawn as the ellipse that fills it
    corners: Callable[[Size], np.ndarray] | None = None  # (2, 2): of a box, or of a rectangle that may be meant as one
    classified: bool = True  # otherwise `name` is only what the shape itself is called
    helper: bool = False  # it only guided the annotator, as QuPath's `Region*` does
    group: Any = None  # shapes of one class that share it are parts of one object
    crowd: bool = False


class Drawing(NamedTuple):
    """What a file says of one picture. Without shapes, the picture is all background."""

    shapes: list[Shape]
    size: Size | None = None
    in_order: bool = False  # later shapes cover earlier ones; otherwise smaller ones cover larger

    def with_boxes(self) -> "Drawing":
        """Return it with its rectangles taken as boxes around objects."""
        return self._replace(shapes=[each._replace(draw=None) if each.corners else each for each in self.shapes])


class Item(NamedTuple):
    """One object to be written."""

    class_index: int
    patch: Patch
    confidence: float

    @property
    def corners(self) -> np.ndarray:
        rows, columns = self.patch[0]
        return np.array([(columns.start, rows.start), (columns.stop, rows.stop)])


class Predicted(NamedTuple):
    source: Path  # of the picture or scan
    picture: Path  # where it lies in the output folder
    mask: np.ndarray  # class indices: (H, W), or in a scan's own axis order
    objects: FoundObjects | None = None  # by default, the mask's connected regions
    boxes: bool = False  # each object is written as its box

    def items(self) -> list[Item]:
        """The largest first, so that a tool which draws in order shows them all."""
        found = self.objects or FoundObjects.regions_of(self.mask)
        items = map(Item, found.classes.tolist(), found.patches(), found.confidences.tolist())
        return sorted(items, key=lambda each: -np.count_nonzero(each.patch[1]))


class Annotations:
    """One that is read needs `suffixes`, `recognises` and `read`; one that is written needs `write`."""

    name: str  # as `predict --format` takes it
    suffixes: tuple[str, ...] = ()
    copies_pictures = True  # the tool wants them in the same folder

    def recognises(self, path: Path, text: str) -> bool:
        """Also a file that is cut off, so that reading names the fault."""
        return False

    def pictures(self, path: Path) -> list[str] | None:
        """Those that the file lists, or None if it is for the one picture of its own name."""
        return None

    def folders(self, path: Path) -> list[Path]:
        """Where the paths that the file lists may start, the likeliest first."""
        return [path.parent]

    def blank(self, picture: Path) -> Path | None:
        """A file by which a picture that has none of its own is background."""
        return None

    def read(self, path: Path, picture: Path) -> Drawing:
        raise NotImplementedError

    def is_draft(self, path: Path, picture: Path) -> bool:
        """Whether a file for many pictures, though changed, still says of this one what `write` did."""
        return False

    def refuse(self, source: Path) -> None:
        """Raise, before any work, if the mask of this input cannot be written."""
        if is_scan(source):
            raise InputError(
                f"{source} is a scan, and {self.name} is for pictures: leave out --format, or give dicom-seg."
            )

    def place(self, picture: Path) -> Path:
        """Where the tool expects a picture within the output folder."""
        return picture

    def is_placed(self, picture: Path) -> bool:
        """Whether a picture that lies in the output folder already can stay where it is."""
        return True

    def files(self, pictures: Sequence[Path]) -> list[Path]:
        """All that `write` may give."""
        return list(map(self.file, pictures))

    def file(self, picture: Path) -> Path:
        return picture.with_name(stem(picture) + self.suffixes[0])

    def write(self, predictions: Iterable[Predicted], names: Sequence[str]) -> Iterator[tuple[Path, bytes]]:
        """Each file's place and content. The first of `names` is the background."""
        raise NotImplementedError


@contextmanager
def naming(path: Path, item: str = "") -> Iterator[None]:
    """Turn whatever is wrong with an item into a message that finds it."""
    try:
        yield
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be an annotation file: export it again.") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, OSError, ShapelyError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).strip().rstrip(".")
        where = f"{path}, {item}" if item else path
        raise InputError(f"{where} cannot be read ({cause}): correct it, or export it again.") from error


def text_of(path: Path) -> str:
    with naming(path):
        return read_text(path)


def json_of(path: Path) -> Any:
    with naming(path):
        try:
            return json.loads(path.read_bytes())
        except UnicodeDecodeError as error:  # a guess would turn one class into two
            raise InputError(
                f"{path} is not in UTF-8, so the names in it cannot be read: "
                "open it in a text editor, and save it with the encoding UTF-8."
            ) from error


def as_json(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def class_name(name: Any) -> str:
    if name is None or not str(name).strip():
        raise ValueError("its class has no name")
    return str(name).strip()


def points_of(values: Any, size: Size, least: int = 1) -> np.ndarray:
    """(N, 2). A shape may overhang its picture, but one far from it was drawn on another."""
    points = np.array(values, float)
    if points.size % 2 or points.size < 2 * least:
        raise ValueError(f"it has {points.size} coordinates, where {least} or more pairs are needed")
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is no number")
    shares = points.reshape(-1, 2) / size[::-1]
    if abs(shares - 0.5).max() > 1.5 or shares.min(0).max() > 1 or shares.max(0).min() < 0:
        raise ValueError(
            f"it lies outside its picture of {size[1]}×{size[0]}, "
            "as happens when a picture is cut from a slide or scaled down after it was annotated"
        )
    return points.reshape(-1, 2)


def refuse_shares(path: Path, outlines: Iterable[Any]) -> None:
    """Refuse a file whose coordinates all run from 0 to 1, since its shapes would shrink into the first pixel."""
    found = False
    with suppress(LookupError, TypeError, ValueError, AttributeError, ShapelyError):  # drawing names these faults
        for outline in outlines:
            points = np.array(outline, float)
            if not (points < 1.1).all():
                return
            found |= not np.isin(points, (0, 0.25, 0.75, 1)).all()  # these do outline the first pixel
    if found:
        raise InputError(
            f"{path} has coordinates from 0 to 1 where pixels are needed: "
            "multiply them by each picture's width and height, or export it as YOLO."
        )


def painted(path: Path, drawing: Drawing, size: Size, values: Mapping[str, int]) -> tuple[np.ndarray, list[Drawn]]:
    """The (H, W) mask, and the objects in it. `values` are by folded name."""
    shapes, groups = [], defaultdict(list)
    for shape in drawing.shapes:
        if (value := values[fold(shape.name)]) != LEFT_OUT:
            with naming(path, shape.item):
                shapes.append(_drawn(shape, value, size))
            groups[value, shape.item if shape.group is None else repr(shape.group)].append(shapes[-1])
    mask = np.full(size, values[BACKGROUND], np.int32)
    for each in shapes if drawing.in_order else sorted(shapes, key=lambda each: -each.patch[1].sum()):
        mask[each.patch[0]][each.patch[1]] = each.value
    objects = []
    for parts in groups.values():
        box, pixels = joined([each.patch for each in parts])
        pixels &= (mask[box] != values[BACKGROUND]) & (mask[box] != IGNORED)
        if parts[0].value not in (values[BACKGROUND], IGNORED) and pixels.any():
            objects.append(parts[0]._replace(patch=(box, pixels), box=None if parts[1:] else parts[0].box))
    return mask, objects


def _drawn(shape: Shape, value: int, size: Size) -> Drawn:
    if shape.draw:
        return Drawn(value, shape.draw(size), crowd=shape.crowd)
    assert shape.corners
    corners = np.sort(shape.corners(size), axis=0)
    return Drawn(value, ellipse_in(corners, size), corners.clip(0, size[::-1]).ravel(), shape.crowd)


class Endings:
    """Finds the paths whose ending agrees longest with a given one, however a list or a system spells them."""

    def __init__(self, paths: Iterable[Any]) -> None:
        self._paths: dict[tuple[str, ...], list[Any]] = {}
        for path in paths:
            for ending in self._endings(path):
                self._paths.setdefault(ending, []).append(path)

    def find(self, path: Any) -> list[Any]:
        return next((self._paths[ending] for ending in self._endings(path) if ending in self._paths), [])

    @staticmethod
    def _endings(path: Any) -> list[tuple[str, ...]]:
        parts = ("", *(part for part in fold(str(path)).replace("\\", "/").split("/") if part not in ("", ".")))
        return [parts[start:] for start in range(len(parts))]
