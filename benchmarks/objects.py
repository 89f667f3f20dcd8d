"""Objects at left-out sites, and pictures of another size. Linux only.

python benchmarks/objects.py sites nuclei/instances.csv runs/nuclei
python benchmarks/objects.py scale runs/nuclei nuclei/instances.csv MoNuSeg
python benchmarks/objects.py large runs/unet nuclei/instances.csv MoNuSeg 5 20 80
"""

import math
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import typer
from PIL import Image

import farfield
from farfield.core.settings import DataSettings
from farfield.data.entries import read_entries
from farfield.data.layouts import read_dataset
from farfield.metrics import dice
from farfield.metrics.objects import tally
from farfield.tasks.segmentation import scoring

app = typer.Typer()


def entries_of(model, data, site):
    dataset = read_dataset(data, DataSettings())
    dataset.samples = [each for each in dataset.samples if each.domain == site]
    return model.card.preprocessing.prepare(read_entries(dataset, DataSettings(), None)[0])


@app.command()
def sites(data: Path, out: Path, steps: int = 600):
    """Each site as `auto` scores it when it is left out, beside the connected regions of the same masks."""
    findings, tallies = scoring.findings, defaultdict(dict)

    def noting(task, entry, answer, reference, thorough):
        if thorough:  # a picture's last thorough scoring is that of its fold
            true = entry.objects()
            known = true, task.coding.classes_of(true.values.tolist()), len(task.classes)
            both = [tally(task.objects(each), *known) for each in (answer, replace(answer, depth=None))]
            tallies[entry.sample.domain][entry.sample.name] = both
        return findings(task, entry, answer, reference, thorough)

    settings = {"auto.candidates": ["dinov2-small-decoder"], "decoder.steps": steps, "train.views": 1}
    with mock.patch.object(scoring, "findings", noting):
        print(result := farfield.auto(data, out=out, minutes=30, settings=settings))
    classes = list(enumerate(farfield.load(result.model).classes))[1:]
    for site, own in sorted(tallies.items()):
        for name, counts in zip(("separated", "regions"), np.swapaxes(list(own.values()), 0, 1), strict=True):
            matched, found, true = counts.sum(0)
            print(f"{site}, {name}: object F1 {2 * matched.sum() / (found + true).sum():.3f}")
            for index, kind in classes if name == "separated" else ():
                error = np.abs(counts[:, 1, index] - counts[:, 2, index]).sum() / true[index]
                tallied = f"{found[index]} for {true[index]}, {matched[index]} of them matched"
                print(f"  {kind}: {tallied}; a picture's count is off by {error:.1%}")


def tiles_of(model, data, site):
    """The pictures of the site's usual size, each with its classes."""
    entries = entries_of(model, data, site)
    shapes = [entry.info.shape for entry in entries]
    usual = max(sorted(set(shapes)), key=shapes.count)
    return [(each.read()[0], model.task.reference(each)[0]) for each in entries if each.info.shape == usual]


def mosaic(tiles, rows, columns):
    parts = np.resize(np.array(tiles), (rows, columns, *tiles[0].shape))
    return np.concatenate(np.concatenate(parts, 1), 1)


@app.command()
def scale(folder: Path, data: Path, site: str, side: int = 4):
    """Dice of a mosaic beside that of its tiles put together, and of four enlarged pictures beside their own."""
    model = farfield.load(folder)
    values = np.array(model.task.coding.values)
    images, classes = zip(*tiles_of(model, data, site)[: side**2], strict=True)
    masks, found = [values[each] for each in classes], [each.mask for each in model.predict(list(images))]
    true, (whole,) = mosaic(masks, side, side), model.predict(mosaic(images, side, side))
    print(f"{site}: tiles {dice(mosaic(found, side, side), true):.3f}, mosaic {dice(whole.mask, true):.3f}")
    large = model.predict([Image.fromarray(each).resize((4 * each.shape[1], 4 * len(each))) for each in images[:4]])
    own = np.mean([dice(ours, theirs) for ours, theirs in zip(found[:4], masks, strict=False)])
    enlarged = np.mean([dice(e.mask, mask.repeat(4, 0).repeat(4, 1)) for e, mask in zip(large, masks, strict=False)])
    print(f"{site}: pictures {own:.3f}, enlarged fourfold {enlarged:.3f}")


@app.command()
def large(folder: Path, data: Path, site: str, megapixels: list[float]):
    """User CPU time and peak memory of `farfield predict` on a mosaic of nearly so many million pixels."""
    images = [image for image, _ in tiles_of(farfield.load(folder), data, site)]
    for size in megapixels:
        count = 1e6 * size / images[0][..., 0].size
        rows = math.isqrt(int(count))
        with tempfile.TemporaryDirectory() as temporary:
            picture = Image.fromarray(mosaic(images, rows, int(count / rows)))
            picture.save(file := Path(temporary, "mosaic.png"), compress_level=1)
            pixels, out = math.prod(picture.size), Path(temporary, "out")
            del picture
            command = ["predict", folder, file, "--out", out]
            _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "farfield", *command]).pid, 0)
            if status:
                sys.exit("predict failed")
            objects = len((out / "objects.csv").read_text().splitlines()) - 1
        seconds, gigabytes = usage.ru_utime, usage.ru_maxrss * 1024 / 1e9
        print(f"{pixels / 1e6:.1f} million pixels: {seconds:.0f} CPU s, {gigabytes:.2f} GB, {objects:,} objects")


app()
