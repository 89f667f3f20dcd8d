"""The feature bank: a frozen backbone's features, computed once for each view of a sample and kept on disk."""

import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load, save
from torch import Tensor

from farfield.core.console import progress
from farfield.data.cache import CachedSample, cache_file
from farfield.data.preprocessing import Preprocessing
from farfield.models.backbones import Joined
from farfield.models.frozen import backbone_digest
from farfield.models.network import Network
from farfield.models.precision import FastPass, precision_of
from farfield.models.predictor import rounds, style_of, style_stage
from farfield.storage.files import replacing

FEATURES_VERSION = 1  # raise it when `embed` changes its result by more than rounding
# On a CPU, a batch whose activations stay near the processor's cache is the fastest.
CPU_BATCH_PIXELS, DEVICE_BATCH_PIXELS = 6 * 224**2, 64 * 224**2
LARGEST_BATCH = 64
Pictures = Callable[[Sequence[CachedSample]], Tensor]
Row = tuple[np.ndarray, np.ndarray]  # features and style


class FeatureBank:
    """The features and styles of a network's backbone, a file for each sample and view. Nothing stays in memory.

    A `view` is a name for what `pictures` makes of a sample, and is empty for the sample as it is.
    A joined backbone's parts are each stored alone.
    """

    def __init__(self, network: Network, preprocessing: Preprocessing, where: torch.device, precision: str) -> None:
        """`precision` is that of torch's autocast, for a network that has no lower one of its own."""
        self.architecture, networks = network.architecture, [network]
        if isinstance(network.backbone, Joined):
            parts = zip(network.architecture.parts, network.backbone.body, strict=True)
            networks = [Network(architecture, backbone=backbone) for architecture, backbone in parts]
        self._shelves = [_Shelf(each.to(where), preprocessing, precision) for each in networks]

    def missing(self, entries: Sequence[CachedSample], view: str = "") -> list[CachedSample]:
        return [entry for entry in entries if not all(shelf.file(entry, view).exists() for shelf in self._shelves)]

    def fill(self, entries: Sequence[CachedSample], pictures: Pictures, view: str = "") -> None:
        for shelf in self._shelves:
            shelf.compute([entry for entry in entries if not shelf.file(entry, view).exists()], pictures, view)

    def read(self, entries: Sequence[CachedSample], pictures: Pictures, view: str = "") -> Row:
        """Each entry's features and style. Missing and damaged ones are computed first."""
        features, styles = zip(*(shelf.read(entries, pictures, view) for shelf in self._shelves), strict=True)
        return features[0] if len(features) == 1 else np.concatenate(features, axis=1), styles[0]

    def keep(self, entries: Sequence[CachedSample], view: str, rows: Row) -> None:
        """Add what `read` gave on another machine, for a backbone that is not joined."""
        (shelf,) = self._shelves
        for entry, features, style in zip(entries, *rows, strict=True):
            if not (file := shelf.file(entry, view)).exists():
                _write_row(file, features, style)


class _Shelf:
    """What the bank holds for one backbone."""

    def __init__(self, network: Network, preprocessing: Preprocessing, precision: str) -> None:
        self.network, self.preprocessing, self.precision = network, preprocessing, precision
        each = network.architecture
        reading = (
            each.size,
            each.normalize,
            each.mean,
            each.std,
            each.bgr,
            each.class_token_pooling,
            each.dense,
            *([each.side, each.crop, each.pooling] if each.side or each.crop != "none" else []),
            *([each.bag, preprocessing.ct_windows] if each.bag else []),
            f"linear {precision_of(network)}" if rounds([network]) else precision,
        )
        self.key = repr((FEATURES_VERSION, backbone_digest(network.backbone), reading))

    def file(self, entry: CachedSample, view: str) -> Path:
        return cache_file("features", self.key, self.preprocessing.pixels_key(entry) + view)

    def read(self, entries: Sequence[CachedSample], pictures: Pictures, view: str) -> Row:
        rows = [_read_row(self.file(entry, view)) for entry in entries]
        self.compute([entry for entry, row in zip(entries, rows, strict=True) if row is None], pictures, view)
        found = [row or _read_row(self.file(entry, view)) for entry, row in zip(entries, rows, strict=True)]
        features, styles = zip(*found, strict=True)
        return np.stack(features), np.stack(styles)

    def compute(self, entries: Sequence[CachedSample], pictures: Pictures, view: str) -> None:
        if not entries:
            return
        architecture, where = self.network.architecture, self.network.mean.device
        by_file = {self.file(entry, view): entry for entry in entries}
        waiting = progress(by_file, f"Features of {architecture.backbone}", len(by_file))
        size = max(1, batch_size(where, architecture.side or architecture.size) // (architecture.bag or 1))
        while files := list(islice(waiting, size)):
            images = pictures([by_file[file] for file in files]).to(where)
            computed = embed(self.network, images, view_precision(where) if view else self.precision)
            for file, features, style in zip(files, *(each.cpu().numpy() for each in computed), strict=True):
                _write_row(file, features, style)


def view_precision(where: torch.device) -> str:
    """Augmented views only teach and are never scored, so their rounding costs nothing."""
    if where.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(where) >= (8, 0) else "float32"
    return "bfloat16" if where.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"


def batch_size(where: torch.device, side: int) -> int:
    pixels = CPU_BATCH_PIXELS if where.type == "cpu" else DEVICE_BATCH_PIXELS
    return min(LARGEST_BATCH, max(1, pixels // side**2))


def embed(network: Network, images: Tensor, precision: str = "float32") -> tuple[Tensor, Tensor]:
    """What `Network.encode` gives, and the styles of (N, C, H, W) images, computed where the images are.

    A batch that does not fit in the device's memory is halved.
    """
    is_rounded = rounds([network.to(images.device)])
    if len(images) == 1:
        return _embed(network, images, "float32" if is_rounded else precision)
    if not is_rounded:
        with suppress(torch.OutOfMemoryError):
            return _embed(network, images, precision)
    features, styles = zip(*(embed(network, half, precision) for half in images.chunk(2)), strict=True)
    return torch.cat(features), torch.cat(styles)


@torch.no_grad()
def _embed(network: Network, images: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    early = network.backbone.eval().watching(style_stage(network))
    lower = None if precision == "float32" else getattr(torch, precision)
    with torch.autocast(images.device.type, lower, enabled=bool(lower)), early as seen, FastPass([network]):
        features = network.encode(images)
    style = style_of(next(iter(seen.values()), images), len(images))
    return features.half() if network.dense else features.float(), style.float()  # maps are large


def _write_row(file: Path, features: np.ndarray, style: np.ndarray) -> None:
    with replacing(file) as partial:
        partial.write_bytes(save({"features": features, "style": style, "checksum": _checksum(features, style)}))


def _read_row(file: Path) -> Row | None:
    try:
        stored = load(file.read_bytes())
        row = stored["features"], stored["style"]
        if stored["checksum"].tobytes() != _checksum(*row).tobytes():
            return None
    except (OSError, SafetensorError, KeyError):
        return None
    with suppress(OSError):  # a shared cache may be read-only
        os.utime(file)
    return row


def _checksum(features: np.ndarray, style: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(features.tobytes()), zlib.crc32(style.tobytes())], np.uint32)
