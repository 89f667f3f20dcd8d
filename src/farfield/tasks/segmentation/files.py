"""A segmenter's predictions, as objects and as files."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from farfield.core.console import say
from farfield.core.errors import InputError
from farfield.data.dataset import Sample
from farfield.data.preprocessing import Preprocessing
from farfield.display.notebook import mask_picture
from farfield.formats import pictures
from farfield.formats.annotations.base import Annotations, Predicted
from farfield.formats.files import is_image, is_scan, mask_suffix, output_places, stem
from farfield.formats.objects import FoundObjects
from farfield.formats.scans import Grid
from farfield.storage.files import PathLike, make_output_folder, output_file, replacing, write_csv, write_output
from farfield.storage.outputs import Guard
from farfield.tasks.output import Predictions

MEASUREMENTS_FILE, OBJECTS_FILE = "measurements.csv", "objects.csv"
OBJECT_COLUMNS = "path class confidence x y left top right bottom pixels length width intensity"
VOLUMES_FILE, VOLUME_COLUMNS = "volumes.csv", ("path", "class", "ml")


@dataclass(frozen=True)
class MaskPrediction:
    """What a segmenter says of one picture or scan.

    Attributes:
        path: the file, or a name such as "image 1" for a picture in memory.
        mask: the training masks' values, (H, W) for a picture and in a scan's own shape and axis order.
        unfamiliar: its colours and textures are unlike those of the training sites.
        volumes: of each foreground class in a scan, in millilitres.
        measurements: for each foreground class, its `class`, `objects`, `pixels`, and `mm2` or `ml` if they are known.
        objects: a row for each object, as in `objects.csv`. `numbered` is like `mask`, with 1 in the first, and so on.

    Example:
        (prediction,) = farfield.load("runs/a/model").predict("scan.nii.gz")
        prediction.save("mask.nii.gz")
    """

    path: str
    mask: np.ndarray
    grid: Grid | None = field(default=None, repr=False)
    unfamiliar: bool = False
    volumes: dict[str, float] = field(default_factory=dict)
    measurements: list[dict[str, Any]] = field(default_factory=list)
    objects: list[dict[str, Any]] = field(default_factory=list, repr=False)
    numbered: np.ndarray | None = field(default=None, repr=False)

    def save(self, path: PathLike) -> None:
        """Write a PNG for a picture, and NIfTI, NRRD or MetaImage on a scan's own grid. It replaces what is there."""
        with replacing(Path(path)) as partial:
            self._write(partial)

    def _repr_png_(self) -> bytes:
        return mask_picture(self.mask)

    def _as_file(self, suffix: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:  # the writers of scans need a path
            self._write(path := Path(folder, f"mask{suffix}"))
            return path.read_bytes()

    def _write(self, path: Path) -> None:
        (self.grid.write_mask if self.grid else pictures.write_mask)(path, self.mask)


Masks = Iterator[tuple[Path, MaskPrediction]]  # each with its image


def claim_masks(
    out: Path, samples: Sequence[Sample], guard: Guard, model: Preprocessing, kind: Annotations | None
) -> Callable[[Predictions], None]:
    """Check that `out` may be written to, and return a function that writes the masks and their measurements.

    If `out` names a table, that gets the measurements, and a folder beside it the rest.
    """
    if is_image(out):
        raise InputError(f"This model segments, and {out} is not a folder: give --out masks/.")
    table = out / MEASUREMENTS_FILE
    if out.suffix.lower() == ".csv":
        table, out = out, out.with_name(f"{out.stem}-masks")
    if held := next((sample for sample in samples if not isinstance(sample.images[0], Path)), None):
        raise InputError(f"{held.name} has no file name to give its mask: use predict() and the result's save().")
    images = [sample.images[0] for sample in samples]
    write = _claim_annotations(out, images, guard, model, kind) if kind else _claim_images(out, images, guard)
    guard.claim([table, out / OBJECTS_FILE, *([out / VOLUMES_FILE] if is_scan(images[0]) else [])])
    rows: list[dict[str, Any]] = []
    objects: list[dict[str, Any]] = []
    volumes: list[tuple[str, str, float]] = []

    def noting(predictions: Predictions) -> Masks:
        for sample, prediction in predictions:
            rows.extend({"path": sample.name} | row for row in prediction.measurements)
            objects.extend({"path": sample.name} | row for row in prediction.objects)
            volumes.extend((sample.name, name, round(ml, 3)) for name, ml in prediction.volumes.items())
            yield sample.images[0], prediction

    def write_all(predictions: Predictions) -> None:
        make_output_folder(out)
        write(noting(predictions))
        if rows:
            _write_table(table, rows)
            _write_table(out / OBJECTS_FILE, objects, OBJECT_COLUMNS.split())
        if volumes:
            write_csv(out / VOLUMES_FILE, VOLUME_COLUMNS, volumes)
        if table.parent != out:
            say(f"The masks are in {out}, and {table} has their sizes.")
        elif rows and model.objects:
            say(f"{out / OBJECTS_FILE} lists what was found, {len(objects):,} in all, and {table} has the counts.")

    return write_all


def _write_table(path: Path, rows: list[dict[str, Any]], first: Sequence[str] = ()) -> None:
    columns = list(dict.fromkeys([*first, *(name for row in rows for name in row)]))
    write_csv(path, columns, ([row.get(name, "") for name in columns] for row in rows))


def _claim_images(out: Path, images: list[Path], guard: Guard) -> Callable[[Masks], None]:
    files = {image: out / f"{place}{mask_suffix(image)}" for image, place in output_places(images).items()}
    guard.claim(files.values())

    def write(masks: Masks) -> None:
        for image, prediction in masks:
            with output_file(files[image]) as partial:
                prediction._write(partial)

    return write


def _claim_annotations(
    out: Path, images: list[Path], guard: Guard, model: Preprocessing, kind: Annotations
) -> Callable[[Masks], None]:
    """Do the same for a labelling tool's files.

    With copies of the pictures, the folder is a data set for the tool and for `adapt`.
    """
    for image in images:
        kind.refuse(image)
    places = {}
    for image, bare in output_places(images, out).items():
        place = Path(f"{bare}{image.name[len(stem(image)) :]}")
        stays = (out / place).exists() and (out / place).samefile(image) and kind.is_placed(place)
        places[image] = place if stays else kind.place(place)
    copies = {image: out / place for image, place in places.items() if kind.copies_pictures}
    copies = {image: copy for image, copy in copies.items() if not (copy.exists() and copy.samefile(image))}
    guard.claim([*copies.values(), *(out / file for file in kind.files(list(places.values())))])
    coding, boxes = model.masks, bool(model.objects and model.objects.boxes)
    assert coding
    order = np.argsort(coding.values).astype(np.int16)

    def copying(masks: Masks) -> Iterator[Predicted]:
        for image, prediction in masks:
            if image in copies:
                write_output(copies[image], image.read_bytes())
            assert prediction.numbered is not None
            classes = np.array([coding.names.index(row["class"]) for row in prediction.objects], int)
            found = FoundObjects(
                prediction.numbered, classes, np.array([row["confidence"] for row in prediction.objects])
            )
            mask = order[np.searchsorted(sorted(coding.values), prediction.mask)]
            yield Predicted(image, places[image], mask, found, boxes)

    def write(masks: Masks) -> None:
        for file, content in kind.write(copying(masks), coding.names):
            write_output(out / file, content)

    return write
