"""The data of `gpu.sh` besides PACS: drawn pictures and scans with masks, and the tables that `adapt` is given.

python benchmarks/gpu_data.py PACS OUT
"""

import argparse
from collections import Counter
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

from farfield.core.random import stream
from farfield.core.settings import DataSettings
from farfield.data.layouts import read_dataset
from farfield.storage.files import write_csv

CONTRASTS = {"north": 90, "south": 60, "west": 120, "new": 30}
LABELS = 5  # of each class, or masks


def ellipsoid(random, shape, contrast):
    """An image with as many axes as the shape, and its mask."""
    places = np.ix_(*(np.linspace(0, 1, side) for side in shape))
    mask = sum(((each - random.uniform(0.3, 0.7)) / random.uniform(0.1, 0.25)) ** 2 for each in places) < 1
    return (random.normal(80, 15, shape) + contrast * mask).clip(1, 255).astype(np.uint8), mask.astype(np.uint8)


def save(file, values):
    file.parent.mkdir(parents=True, exist_ok=True)
    if values.ndim == 3:
        nibabel.Nifti1Image(values, np.eye(4)).to_filename(file)
    else:
        Image.fromarray(values).save(file)


def draw(folder, shape, count):
    names = [f"{number}.{'nii' if len(shape) == 3 else 'png'}" for number in range(count)]
    for site, contrast in CONTRASTS.items():
        for name in names:
            image, mask = ellipsoid(stream(site, name), shape, contrast)
            save(folder / site / "images" / f"{site}{name}", image)
            save(folder / site / "masks" / f"{site}{name}", mask)
    rows = [
        [folder / f"new/images/new{name}", folder / f"new/masks/new{name}" if place < LABELS else ""]
        for place, name in enumerate(names)
    ]
    write_csv(folder.with_name(f"{folder.name}-labelled.csv"), ["path", "mask"], rows)


def list_sketches(pacs, out, count):
    sketches = [each for each in read_dataset(pacs, DataSettings()).samples if each.domain == "sketch"]
    seen, rows = Counter(), []
    for sample in (sketches[place] for place in stream("sketches").permutation(len(sketches))[:count]):
        seen[sample.label] += 1
        rows.append([sample.images[0].absolute(), sample.label if seen[sample.label] <= LABELS else ""])
    write_csv(out / "sketch.csv", ["path"], [row[:1] for row in rows])
    write_csv(out / "sketch-labelled.csv", ["path", "label"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pacs", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--side", type=int, default=256, help="Of a picture. A scan's is a quarter of it.")
    parser.add_argument("--count", type=int, default=40, help="Pictures of a site. It has a quarter as many scans.")
    given = parser.parse_args()
    draw(given.out.absolute() / "masks", (given.side,) * 2, given.count)
    draw(given.out.absolute() / "scans", (given.side // 4,) * 3, given.count // 4)
    list_sketches(given.pacs, given.out, 10 * given.count)
