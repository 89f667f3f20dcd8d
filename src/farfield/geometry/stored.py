"""Inputs on a frozen backbone, whose features are computed once for all runs."""

import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from farfield.core.random import stream
from farfield.core.settings import AugmentSettings
from farfield.data.cache import CachedSample
from farfield.data.preprocessing import Preprocessing
from farfield.geometry.augmentation import DRAWS, augment
from farfield.geometry.base import Geometry, as_input, chunks
from farfield.geometry.batches import Batch
from farfield.geometry.sizes import resize
from farfield.geometry.whole import WholePictures, by_sample
from farfield.geometry.windows import Windows
from farfield.models.bank import FeatureBank, Pictures, Row
from farfield.models.predictor import Predictor, PredictorOutput

TIMED_PICTURES = 16


class StoredGeometry(Geometry):
    """View 0 of a sample is the whole picture as it is. Each later one is augmented, the same way every time."""

    augments = False

    def __init__(self, preprocessing: Preprocessing, banks: Sequence[FeatureBank]) -> None:
        """There is a bank for each of a model's backbones. Training has one."""
        super().__init__(preprocessing)
        self.banks, self.bank = banks, banks[0]

    def prepare(self, entries: Sequence[CachedSample]) -> list[CachedSample]:
        entries = super().prepare(entries)
        for bank in self.banks:
            bank.fill(entries, self.pictures)
        return entries

    def seconds_to_prepare(self, entries: Sequence[CachedSample]) -> float:
        missing = self.bank.missing(entries)
        start = time.perf_counter()
        done = self.prepare(missing[:TIMED_PICTURES])
        return (time.perf_counter() - start) * (len(missing) - len(done)) / max(1, len(done))

    def count_inputs(self, entries: Sequence[CachedSample], *, slices: int | None = None) -> int:
        return len(entries)

    def pictures(self, entries: Sequence[CachedSample]) -> Tensor:
        return torch.cat([resize(as_input(entry.read()), list(self.preprocessing.window)) for entry in entries])

    def view(self, entries: Sequence[CachedSample], labels: Tensor, number: int, settings: AugmentSettings) -> Batch:
        batch = Batch(self.pictures(entries), labels, torch.zeros(len(entries)))
        draws = np.stack([stream("view", number, each.info.digest).random(DRAWS, dtype=np.float32) for each in entries])
        return augment(batch, torch.from_numpy(draws), settings, colour=batch.images.shape[1] == 3) if number else batch

    def read(self, entries: Sequence[CachedSample], number: int, settings: AugmentSettings) -> Row:
        return self.bank.read(entries, self._pictures_of(number, settings), _view_name(number, settings))

    def keep(self, entries: Sequence[CachedSample], number: int, settings: AugmentSettings, rows: Row) -> None:
        self.bank.keep(entries, _view_name(number, settings), rows)

    def fill(self, entries: Sequence[CachedSample], number: int, settings: AugmentSettings) -> None:
        self.bank.fill(entries, self._pictures_of(number, settings), _view_name(number, settings))

    def _pictures_of(self, number: int, settings: AugmentSettings) -> Pictures:
        return lambda entries: self.view(entries, torch.zeros(len(entries)), number, settings).images

    def missing(self, entries: Sequence[CachedSample], number: int, settings: AugmentSettings) -> list[CachedSample]:
        """The entries whose view of this number is not in the bank yet."""
        return self.bank.missing(entries, _view_name(number, settings))

    def stored(self, predictor: Predictor, entries: Sequence[CachedSample]) -> tuple[list[Tensor], Tensor]:
        """The features for each of the predictor's networks, and the styles of the first."""
        banks = (
            next(each for each in self.banks if each.architecture == own.architecture) for own in predictor.members
        )
        features, styles = zip(*(bank.read(entries, self.pictures) for bank in banks), strict=True)
        return list(map(torch.from_numpy, features)), torch.from_numpy(styles[0])


def _view_name(number: int, settings: AugmentSettings) -> str:
    return f"{number} {settings}" if number else ""


class StoredFeatures(StoredGeometry, WholePictures):
    def _input(self, entry: CachedSample) -> np.ndarray:
        return self.bank.read([entry], self.pictures)[0][0]

    def all_inputs(self, entries: Sequence[CachedSample], where: torch.device, room: float) -> Tensor | None:
        features = torch.from_numpy(self.bank.read(entries, self.pictures)[0])
        return features.to(where) if where.type == "cpu" or features.nbytes <= room else None

    def apply_to_cached(
        self, predictor: Predictor, entries: Sequence[CachedSample], *, slices: int | None = None
    ) -> Iterator[Iterable[PredictorOutput]]:
        for chunk in chunks(entries):
            yield from by_sample(predictor.read_stored(*self.stored(predictor, chunk)))


class StoredMaps(StoredGeometry, Windows):
    def apply_to_cached(
        self, predictor: Predictor, entries: Sequence[CachedSample], *, slices: int | None = None
    ) -> Iterator[Iterable[PredictorOutput]]:
        for entry in entries:
            if not self.shows_whole(entry.info, entry.sample.name):
                yield from Windows.apply_to_cached(self, predictor, [entry])
                continue
            output = predictor.read_stored(*self.stored(predictor, [entry]), self.pictures([entry]))
            probabilities = resize(output.probabilities, list(entry.info.shape[2:]))
            yield [PredictorOutput(probabilities[0], output.features[0], output.style[0])]
