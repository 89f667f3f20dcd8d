"""LabelMe: a JSON file for each picture. Shapes are drawn with Pillow and in their order, as LabelMe does."""

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from farfield.formats.annotations import base
from farfield.formats.annotations.base import Annotations, Drawing, Item, Predicted, Shape, Size, naming
from farfield.formats.outlines import Patch, box_around, simple_ring

LINE_WIDTH, POINT_RADIUS = 10, 5  # LabelMe's own
LEAST_POINTS = {"polygon": 3, "oriented_rectangle": 4, "point": 1, "points": 1} | dict.fromkeys(
    ("rectangle", "circle", "line", "linestrip", "mask"), 2
)


class LabelMe(Annotations):
    name, suffixes = "labelme", (".json",)

    def recognises(self, path: Path, text: str) -> bool:
        return '"shapes"' in text and ('"imagePath"' in text or '"points"' in text)

    def read(self, path: Path, picture: Path) -> Drawing:
        content, shapes = base.json_of(path), []
        with naming(path):
            for number, each in enumerate(content["shapes"], 1):
                with naming(path, item := f"shape {number}"):
                    kind = each.get("shape_type") or "polygon"
                    name = base.class_name(each["label"])
                    corners = partial(_corners, each) if kind == "rectangle" else None
                    shapes.append(Shape(name, item, partial(_draw, kind, each), corners, group=each.get("group_id")))
            base.refuse_shares(path, (each["points"] for each in content["shapes"]))
            size = (int(content["imageHeight"]), int(content["imageWidth"])) if content.get("imageHeight") else None
        return Drawing(shapes, size, in_order=True)

    def write(self, predictions: Iterable[Predicted], names: Sequence[str]) -> Iterator[tuple[Path, bytes]]:
        for each in predictions:
            picture, mask = each.picture, each.mask
            shapes = [{"label": names[item.class_index]} | _shape(item, each) for item in each.items()]
            image = {
                "imagePath": picture.name,
                "imageData": None,
                "imageHeight": len(mask),
                "imageWidth": mask.shape[1],
            }
            yield self.file(picture), base.as_json({"version": "5.0.0", "flags": {}, "shapes": shapes} | image)


def _shape(item: Item, whole: Predicted) -> dict[str, Any]:
    kind = "rectangle" if whole.boxes else "polygon"
    points = item.corners if whole.boxes else simple_ring(item.patch, partial(_filled, kind), whole.mask.shape)
    return {"points": points.tolist(), "group_id": None, "shape_type": kind, "flags": {}}


def _corners(shape: Any, size: Size) -> np.ndarray:
    points = base.points_of(shape["points"], size, 2)  # some tools store all four corners
    return np.array([points.min(0), points.max(0)])


def _draw(kind: str, shape: Any, size: Size) -> Patch:
    if kind not in LEAST_POINTS:
        raise ValueError(f"its shape_type is {kind}, and not one of {', '.join(LEAST_POINTS)}")
    points = base.points_of(shape["points"], size, LEAST_POINTS[kind])
    return _filled(kind, points, size, shape.get("mask"))


def _filled(kind: str, points: np.ndarray, size: Sequence[int], png: str | None = None) -> Patch:
    radius = float(np.hypot(*(points[1] - points[0]))) if kind == "circle" else POINT_RADIUS
    rows, columns = box = box_around(points, size, radius + 2)
    points = points - (columns.start, rows.start)
    canvas = Image.new("1", (columns.stop - columns.start, rows.stop - rows.start))
    pen = ImageDraw.Draw(canvas)
    if kind == "mask":
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(png or ""))).convert("L")) > 0
        canvas.paste(Image.fromarray(pixels), tuple(points.min(0).astype(int).tolist()))
    elif kind == "rectangle":
        pen.rectangle([*points.min(0), *points.max(0)], 1, 1)
    elif kind in ("line", "linestrip"):
        pen.line(points.ravel().tolist(), 1, LINE_WIDTH)
    elif kind in ("circle", "point", "points"):
        for centre in points[:1] if kind == "circle" else points:
            pen.ellipse([*(centre - radius), *(centre + radius)], 1, 1)
    else:
        pen.polygon(points.ravel().tolist(), 1, 1)
    return box, np.array(canvas.convert("L")) > 0
