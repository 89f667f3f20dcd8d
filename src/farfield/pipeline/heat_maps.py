"""Heat maps, as arrays on a sample's own grid, as pictures and as files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from farfield.core.errors import InputError
from farfield.data.dataset import Sample
from farfield.data.decoder import Decoded
from farfield.display.previews import heat_preview, side_by_side
from farfield.formats.files import is_image, is_scan, output_places
from farfield.formats.scans import Grid
from farfield.geometry.sizes import resize
from farfield.geometry.whole import WholePictures
from farfield.models.attribution import evidence
from farfield.models.predictor import Predictor
from farfield.storage.files import make_output_folder, output_file, write_output
from farfield.storage.outputs import Guard
from farfield.tasks import Task
from farfield.tasks.base import SHOWN_SLICES
from farfield.tasks.outcomes import Answer


@dataclass(frozen=True)
class HeatMap:
    """Where in one picture or scan the evidence for a model's answer lies.

    Attributes:
        path: the file, or a name such as "image 1" for a picture in memory.
        values: the heat from 0 to 1, under the name of the class that was answered, of each label that was found, or
            "value" for what raises a number. It is (H, W) for a picture, and in a scan's own shape and axis order.
        pictures: JPEGs by caption, with the heat laid over the picture or over a scan's hottest slices.

    Example:
        (heat_map,) = farfield.load("runs/a/model").explain("x.jpg")
        for name, heat in heat_map.values.items():
            print(name, np.unravel_index(heat.argmax(), heat.shape))
    """

    path: str
    values: dict[str, np.ndarray] = field(repr=False)
    pictures: dict[str, bytes] = field(repr=False)
    grid: Grid | None = field(default=None, repr=False)


def explained_geometry(task: Task) -> WholePictures:
    if not isinstance(task.geometry, WholePictures):
        raise InputError("Heat maps are for models that give one answer a sample. A mask shows its place by itself.")
    return task.geometry


def make_heat_map(
    task: Task, predictor: Predictor, name: str, decoded: Decoded, pixels: np.ndarray, answer: Answer
) -> HeatMap:
    """`pixels` are the sample's (slices, rows, columns, channels) at its own size."""
    geometry, directions = explained_geometry(task), task.output.directions(answer)
    image = geometry.input_of(decoded.arrays["image"]).to(predictor.device)
    weights = torch.from_numpy(np.stack(list(directions.values()))).to(image)
    heats = evidence(list(predictor.networks), image, weights).cpu()  # type: ignore[arg-type]
    slabs, values, pictures = geometry.slabs(len(pixels)), {}, {}
    middles = np.array([(slab.start + slab.stop) // 2 for slab in slabs])
    for label, cells in zip(directions, heats, strict=True):
        heat = resize(cells[None], list(pixels.shape[1:3]))[0].numpy().clip(0)
        heat /= max(heat.max(), 1e-12)
        stack = np.zeros(pixels.shape[:3], np.float32)
        for slab, plane in zip(slabs, heat, strict=True):
            stack[slab] = np.maximum(stack[slab], plane)
        values[label] = decoded.grid.from_stack(stack) if decoded.grid else stack[0]
        hottest = list(dict.fromkeys(middles[np.argsort(-heat.max((1, 2)), kind="stable")].tolist()))
        for at in sorted(hottest[:SHOWN_SLICES]):
            caption = f"{label}, slice {at + 1} of {len(pixels)}" if len(pixels) > 1 else label
            pictures[caption] = heat_preview(pixels[at], stack[at])
    return HeatMap(name, values, pictures, decoded.grid)


def claim_heat_maps(folder: Path, samples: Sequence[Sample], guard: Guard) -> Callable[[Sample, HeatMap], None]:
    """Return what writes a sample's PNG, and for a scan also a volume of the heat in percent, on the scan's grid."""
    if is_image(folder) or folder.suffix.lower() == ".csv" or folder.is_file():
        raise InputError(f"--explain takes a folder, and {folder} is a file's name: give --explain heat-maps/.")
    images = [sample.images[0] for sample in samples]
    places, suffixes = output_places(images), [".png", ".nii.gz"] if is_scan(images[0]) else [".png"]
    guard.claim(folder / f"{place}{suffix}" for place in places.values() for suffix in suffixes)
    make_output_folder(folder)

    def write(sample: Sample, heat_map: HeatMap) -> None:
        place = folder / places[sample.images[0]]
        write_output(Path(f"{place}.png"), side_by_side(heat_map.pictures))
        if heat_map.grid:
            with output_file(Path(f"{place}.nii.gz")) as partial:
                heat_map.grid.write_mask(partial, np.rint(100 * np.max(list(heat_map.values.values()), 0)))

    return write
