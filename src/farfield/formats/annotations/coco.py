"""COCO: one file for many pictures, with polygons, runs of pixels or boxes. pycocotools draws the first two."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from pycocotools import mask as runs

from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.formats.annotations import base
from farfield.formats.annotations.base import Annotations, Drawing, Item, Predicted, Shape, Size, naming
from farfield.formats.outlines import Patch, box_around, ring_around

# The layout of the COCO data set itself, which CVAT insists on.
FILE, PICTURES = Path("annotations/instances_predicted.json"), Path("images")
AS_WRITTEN = FILE.with_name(".drafts.json")  # a copy, which tells later which pictures were corrected


class Index(NamedTuple):
    images: dict[str, tuple[Size | None, list[Any]]]  # the size and annotations of each `file_name`
    endings: base.Endings
    categories: dict[str, Any]


class Coco(Annotations):
    """A picture that is listed without annotations is background. A crowd is of its class, but is no object."""

    name, suffixes = "coco", (".json",)

    def recognises(self, path: Path, text: str) -> bool:
        return '"category_id"' in text or all(key in text for key in ('"file_name"', '"annotations"', '"images"'))

    def pictures(self, path: Path) -> list[str]:
        return list(_index(path).images)

    def folders(self, path: Path) -> list[Path]:
        beside = [path.parent.parent / PICTURES] if path.parent.name == FILE.parent.name else []
        return [*beside, path.parent, path.parent / PICTURES]

    def read(self, path: Path, picture: Path) -> Drawing:
        index, whole = _index(path), picture.absolute()
        exact = (whole.relative_to(each).as_posix() for each in self.folders(path.absolute()) if each in whole.parents)
        found = [name for name in exact if name in index.images][:1] or index.endings.find(whole)
        if len(found) != 1:
            raise InputError(f"{path} has {len(found)} images named {picture.name}: list {picture} once, by its path.")
        (size, annotations), shapes = index.images[found[0]], []
        for each in annotations:
            with naming(path, item := f"annotation {each.get('id', 'without id')} of {found[0]}"):
                if str(each["category_id"]) not in index.categories:
                    from_one = str(each["category_id"]) == "0" and "1" in index.categories
                    cause = ", which count from 1 where the annotations seem to count from 0" if from_one else ""
                    raise ValueError(f"its category_id {each['category_id']} is not among the categories{cause}")
                name = base.class_name(index.categories[str(each["category_id"])])
                draw = functools.partial(_draw, each["segmentation"]) if each.get("segmentation") else None
                corners = None if draw else functools.partial(_corners, each.get("bbox"))
                shapes.append(Shape(name, item, draw, corners, crowd=each.get("iscrowd") in (1, "1")))
        return Drawing(shapes, size)

    def is_draft(self, path: Path, picture: Path) -> bool:
        if not (copy := path.with_name(AS_WRITTEN.name)).is_file():
            return False
        try:
            then, now = self.read(copy, picture), self.read(path, picture)
            names = {base.BACKGROUND, *(fold(shape.name) for shape in (*then.shapes, *now.shapes))}
            values, size = {name: value for value, name in enumerate(names)}, then.size or (0, 0)
            (old, ours), (new, theirs) = base.painted(copy, then, size, values), base.painted(path, now, size, values)
            return np.array_equal(old, new) and len(ours) == len(theirs)
        except InputError:  # the picture was added since, or reading in full will name the fault
            return False

    def place(self, picture: Path) -> Path:
        return PICTURES / picture

    def is_placed(self, picture: Path) -> bool:
        return PICTURES in picture.parents

    def files(self, pictures: Sequence[Path]) -> list[Path]:
        return [FILE, AS_WRITTEN]

    def write(self, predictions: Iterable[Predicted], names: Sequence[str]) -> Iterator[tuple[Path, bytes]]:
        images: list[Any] = []
        annotations: list[Any] = []
        for number, each in enumerate(predictions, 1):
            name, (height, width) = each.picture.relative_to(PICTURES).as_posix(), each.mask.shape
            images.append({"id": number, "file_name": name, "height": height, "width": width})
            for item in each.items():
                annotations.append({"id": len(annotations) + 1, "image_id": number} | _annotation(item, each.boxes))
        categories = [{"id": index, "name": name} for index, name in enumerate(names) if index]
        if images:
            content = base.as_json({"info": {}, "images": images, "annotations": annotations, "categories": categories})
            yield from ((AS_WRITTEN, content), (FILE, content))


def is_empty_export(path: Path) -> bool:
    """A COCO file that lists no picture, or a blank file with the name of one."""
    if path.suffix.lower() not in Coco.suffixes or not path.is_file():
        return False
    try:
        text = base.text_of(path)
    except InputError:  # a stray file stops nothing
        return False
    if text.strip() in ("", "{}", "[]"):
        return bool(re.search("annotation|instances|coco", fold(path.name)))
    return all(re.search(rf'"{key}"\s*:\s*\[\s*\]', text) for key in ("images", "annotations"))


def _annotation(item: Item, as_box: bool) -> dict[str, Any]:
    """An outline is a polygon, since Label Studio reads no RLE."""
    pixels = item.patch[1]
    rings = [] if as_box else [shapely.get_coordinates(ring_around(item.patch))[:-1].round(2).ravel().tolist()]
    return {
        "category_id": item.class_index,
        "iscrowd": 0,
        "area": pixels.size if as_box else int(pixels.sum()),
        "bbox": [*item.corners[0].tolist(), *pixels.shape[::-1]],
        "segmentation": rings,
        "score": round(item.confidence, 3),
    }


def _index(path: Path) -> Index:
    return _stamped_index(path, path.stat().st_size, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=256)  # each picture would otherwise parse the whole file
def _stamped_index(path: Path, *stamp: int) -> Index:
    content, by_image = base.json_of(path), defaultdict(list)
    with naming(path):
        if not isinstance(content, dict):
            raise ValueError("it is a list of results, without images and categories")
        listed, annotations = content["images"], content["annotations"]
        categories: dict[str, Any] = {}
        for each in content["categories"]:
            if (first := categories.setdefault(str(each["id"]), each["name"])) != each["name"]:
                raise InputError(
                    f"{path} gives the category id {each['id']} to both '{first}' and '{each['name']}', "
                    "as happens when two files are joined: give each category an id of its own."
                )
        if any("segments_info" in each for each in annotations):
            raise InputError(f"{path} is panoptic COCO, which holds no outlines: convert it to COCO's instances.")
        drawn = (each.get("segmentation") or [each.get("bbox")] for each in annotations)
        base.refuse_shares(path, (part for parts in drawn if isinstance(parts, list) for part in parts))
    for place, each in enumerate(annotations, 1):
        with naming(path, f"annotation {each.get('id', f'number {place}')}"):
            by_image[str(each["image_id"])].append(each)
    images, ids = {}, set()
    for place, each in enumerate(listed, 1):
        with naming(path, f"image number {place}"):
            if each["file_name"] in images or str(each["id"]) in ids:
                raise ValueError(f"its id {each['id']} or its file_name {each['file_name']} is listed twice")
            ids.add(str(each["id"]))
            size = (int(each["height"]), int(each["width"])) if each.get("height") else None
            images[each["file_name"]] = size, by_image.pop(str(each["id"]), [])
    for image, (each, *_) in by_image.items():
        with naming(path, f"annotation {each.get('id', 'without id')}"):
            raise ValueError(f"its image_id {image} is not among the images")
    return Index(images, base.Endings(images), categories)


def _corners(box: Any, size: Size) -> np.ndarray:
    if not box or len(box) != 4:
        raise ValueError("it has neither a segmentation nor a bbox of four numbers")
    corner, sides = np.array(box, float).reshape(2, 2)
    if sides.min() < 0:
        raise ValueError("its bbox has a negative width or height")
    return base.points_of([corner, corner + sides], size)


def _draw(segmentation: Any, size: Size) -> Patch:
    if isinstance(segmentation, dict):
        return _from_runs(segmentation, size)
    parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
    # Tools leave parts of one or two points, which have no area, and which pycocotools would take for boxes.
    rings = [base.points_of(part, size, 3) for part in [part for part in parts if len(part) > 4] or parts]
    rows, columns = box = box_around(np.concatenate(rings), size, 1)
    within = [(ring - (columns.start, rows.start)).ravel().tolist() for ring in rings]
    coded = runs.frPyObjects(within, rows.stop - rows.start, columns.stop - columns.start)
    return box, runs.decode(runs.merge(coded)) > 0


def _from_runs(coded: Any, size: Size) -> Patch:
    if tuple(coded["size"]) != size:
        cause = ": the height must come first" if tuple(coded["size"]) == size[::-1] else ""
        raise ValueError(f"its RLE has the size {coded['size']}, and its picture {list(size)}{cause}")
    if isinstance(counts := coded["counts"], list):
        whole = sum(counts) == size[0] * size[1]
        coded = runs.frPyObjects(coded, *size)
    pixels = runs.decode(coded)
    if not isinstance(counts, list):
        whole = counts.startswith(runs.encode(pixels)["counts"].decode())
    if not whole:  # pycocotools leaves what follows the last run undefined
        raise ValueError("its RLE does not fill its picture")
    left, top, width, height = runs.toBbox(coded).astype(int)
    box = slice(top, top + height), slice(left, left + width)
    return box, pixels[box] > 0
