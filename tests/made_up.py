"""Small data sets that the tests draw, and small helpers around runs."""

import csv
import json
import zlib
from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
FLOAT32 = {"train.precision": "float32"}
TINY = {"preset": "demo", "steps": 2, "batch_size": 8, "device": "cpu"}
TINY_FLAGS = ["--preset", "demo", "--steps", "2", "--batch-size", "8", "--device", "cpu"]
UNET = FLOAT32 | {"model.widths": [4, 8, 8], "optimizer.lr": 0.02}
TINY_UNET = {"preset": "quick", "steps": 2, "size": 16, "batch_size": 4, "device": "cpu", "settings": UNET}


def random_for(*keys):
    return np.random.default_rng(zlib.crc32(repr(keys).encode()))


def pixels(domain, kind, number, size=32):
    """Stripes whose direction tells the class, under the domain's tint."""
    random = random_for(domain, kind, number)
    rows, columns = np.indices((size, size))
    stripes = np.sin([rows, columns, 0 * rows + 9 * (rows > size / 2)][kind % 3] * (0.8 + kind // 3) + random.random())
    tint = random_for(domain).uniform(70, 180, 3)
    return (tint + 60 * stripes[..., None] + random.normal(0, 12, (size, size, 3))).clip(0, 255).astype(np.uint8)


def save(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(path, **options)
    return path


def write_pictures(root, domains="abc", classes=("cat", "dog"), count=8):
    for domain in domains:
        for kind, name in enumerate(classes):
            for number in range(count):
                save(root / domain / name / f"{number}.png", pixels(domain, kind, number))
    return root


def blobs(*keys, shape=(24, 28)):
    """A picture with a bright square, and where that is."""
    random = random_for(*keys)
    mask = np.zeros(shape, bool)
    top, left = random.integers(2, np.subtract(shape, 9))
    mask[top : top + 7, left : left + 7] = True
    return (random.normal(70, 10, (*shape, 3)) + 110 * mask[..., None]).astype(np.uint8), mask


def write_masked_pictures(root, domains="abc", count=4, encode=lambda mask: mask.astype(np.uint8) * 255, name="{}.png"):
    for domain in domains:
        for number in range(count):
            image, mask = blobs(domain, number, shape=(24 + number, 28))
            save(root / domain / "images" / f"{number}.png", image)
            save(root / domain / "masks" / name.format(number), encode(mask))
    return root


AFFINE = np.array([[1, 0, 0, -9], [0, 1, 0, 4], [0, 0, 3, 20], [0, 0, 0, 1.0]])


def scan(*keys):
    """A head with a bright lesion (1) and other pathology (2)."""
    random = random_for(*keys)
    labels = np.zeros((20, 24, 4), np.float32)
    x, y = random.integers(4, 11, 2)
    labels[x : x + 4, y : y + 5, 1:3] = 1
    labels[15:17, 19:21, 0] = 2
    volume = np.zeros(labels.shape, np.float32)
    volume[2:-2, 2:-2] = random.normal(100, 6, (16, 20, 4))
    return volume + 90 * (labels > 0), labels


def save_scan(path, volume, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(volume, affine), path)
    return path


def write_wmh(root, modalities=("FLAIR", "T1"), subjects=3):
    for site in ("Utrecht", "Singapore", "Amsterdam/GE3T"):
        for number in range(subjects):
            folder = root / "training" / site / str(number)
            volume, labels = scan(site, number)
            for modality in modalities:
                save_scan(folder / "pre" / f"{modality}.nii.gz", volume if modality == "FLAIR" else np.sqrt(volume))
                save_scan(folder / "orig" / f"{modality}.nii.gz", volume[:5])
            save_scan(folder / "wmh.nii.gz", labels)
    return root


def weights(model):
    """Comparable bit for bit with ==."""
    return {name: tensor.numpy().tobytes() for name, tensor in load_file(Path(model) / "model.safetensors").items()}


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def with_settings(options, settings):
    return options | {"settings": options.get("settings", {}) | settings}
