"""GeoJSON as QuPath saves it: a file for each picture, in its pixels."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import shapely
from shapely.geometry import mapping, shape

from farfield.formats.annotations import base
from farfield.formats.annotations.base import Annotations, Drawing, Predicted, Shape, Size, naming
from farfield.formats.outlines import Patch, inside, traced

WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")


class GeoJson(Annotations):
    """A feature's class is its classification, for which its name may stand in. Points and lines have no pixels."""

    name, suffixes = "geojson", (".geojson", ".json")

    def recognises(self, path: Path, text: str) -> bool:
        return path.suffix.lower() == ".geojson" or '"FeatureCollection"' in text or '"Feature"' in text

    def read(self, path: Path, picture: Path) -> Drawing:
        content, shapes, areas = base.json_of(path), [], []
        with naming(path):
            features = content if isinstance(content, list) else content.get("features", [content])
            for number, each in enumerate(features, 1):
                with naming(path, item := f"feature {number}"):
                    if each["geometry"] and each["geometry"]["type"] not in WITHOUT_AREA:
                        properties, draw = each.get("properties") or {}, partial(_draw, each["geometry"])
                        name, classified = _class(properties), bool(properties.get("classification"))
                        shapes.append(Shape(name, item, draw, classified=classified, helper=name.endswith("*")))
                        areas.append(each["geometry"])
            base.refuse_shares(path, (shapely.get_coordinates(shape(area)) for area in areas))
            if features and not shapes:
                raise ValueError("it has only points and lines, which outline nothing")
        return Drawing(shapes)

    def write(self, predictions: Iterable[Predicted], names: Sequence[str]) -> Iterator[tuple[Path, bytes]]:
        for each in predictions:
            features = [
                {
                    "type": "Feature",
                    "geometry": mapping(shapely.box(*item.corners.flat) if each.boxes else traced(item.patch)),
                    "properties": {"objectType": "annotation", "classification": {"name": names[item.class_index]}},
                }
                for item in each.items()
            ]
            yield self.file(each.picture), base.as_json({"type": "FeatureCollection", "features": features})


def _class(properties: Any) -> str:
    found = properties.get("classification") or properties.get("name") or base.UNCLASSIFIED
    return base.class_name(found.get("name") or ": ".join(found["names"]) if isinstance(found, dict) else found)


def _draw(geometry: Any, size: Size) -> Patch:
    area = shape(geometry)
    base.points_of(shapely.get_coordinates(area), size, 3)
    # Where the parts of an invalid area overlap, both count.
    return inside(shapely.union_all(shapely.make_valid(shapely.get_parts(area))), size)
