"""Predicted masks as files, and as overlays to look at."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from farfield.core.errors import InputError
from farfield.core.files import make_output_folder, replacing
from farfield.data import pictures
from farfield.data.dataset import Sample
from farfield.data.files import is_image, is_scan, stem
from farfield.data.scans import Grid

FOUND, FALSE, MISSED = (240, 228, 66), (213, 94, 0), (86, 180, 233)  # yellow, red, blue; safe for colour blindness
OVERLAY_SIDE = 512


@dataclass(frozen=True)
class MaskPrediction:
    path: str
    mask: np.ndarray  # the training masks' values, in the input's own shape and axis order
    grid: Grid | None = field(default=None, repr=False)
    unfamiliar: bool = False

    def save(self, path: str | Path) -> None:
        """Write a PNG for a picture, or NIfTI with the scan's own affine."""
        with replacing(Path(path)) as partial:
            (self.grid.write_mask if self.grid else pictures.write_mask)(partial, self.mask)


def write_masks(out: Path, samples: Sequence[Sample], predictions: Iterable[MaskPrediction]) -> None:
    if is_image(out) or out.suffix.lower() == ".csv":
        raise InputError(f"This model segments, and {out} is not a folder: give --out masks/.")
    files = _mask_files(out, samples)
    inputs = {image.resolve() for sample in samples for image in sample.images}
    if clash := next((file for file in files.values() if file.resolve() in inputs), None):
        raise InputError(f"A mask would overwrite the input {clash}: choose another folder for --out.")
    make_output_folder(out)
    for prediction in predictions:
        prediction.save(files[prediction.path])


def _mask_files(out: Path, samples: Sequence[Sample]) -> dict[str, Path]:
    """Masks mirror the inputs' folders, since scans of different subjects often share one name."""
    images = {sample.name: Path(os.path.abspath(sample.images[0])) for sample in samples}  # noqa: PTH100 (keeps links)
    common = os.path.commonpath([image.parent for image in images.values()])
    namesakes = Counter((image.parent, stem(image).lower()) for image in images.values())
    files = {}
    for name, image in images.items():
        base = stem(image) if namesakes[image.parent, stem(image).lower()] == 1 else image.name
        files[name] = out / image.parent.relative_to(common) / (base + (".nii.gz" if is_scan(image) else ".png"))
    return files


def write_overlay(path: Path, image: np.ndarray, prediction: np.ndarray, reference: np.ndarray) -> None:
    """One slice: found foreground in yellow, false in red, missed in blue. `image` is channels last."""
    if image.dtype == np.uint8:
        rgb = image[..., :3].copy()
    else:
        grey = np.interp(image[..., 0], np.percentile(image[..., 0].astype(np.float32), [1, 99.8]), [0, 255])
        rgb = np.repeat(grey.astype(np.uint8)[..., None], 3, axis=2)
    rgb[reference > 0] = MISSED
    rgb[(prediction > 0) & (reference >= 0)] = FALSE
    rgb[(prediction > 0) & (prediction == reference)] = FOUND
    overlay = Image.fromarray(rgb if image.dtype == np.uint8 else np.rot90(rgb))  # scans: the front at the top
    overlay.thumbnail((OVERLAY_SIDE, OVERLAY_SIDE))
    with replacing(path) as partial:
        overlay.save(partial)
