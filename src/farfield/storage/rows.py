"""An array that lies in a temporary file, so that memory does not grow with the data."""

import copy
import tempfile
from collections.abc import Iterable
from typing import Self

import numpy as np

from farfield.storage.files import cache_folder


class Rows:
    """Indexing it with a slice or with an array of row numbers reads those rows. It is for one thread."""

    def __init__(self, parts: Iterable[np.ndarray] = ()) -> None:
        cache_folder().mkdir(parents=True, exist_ok=True)  # the system's temporary folder may lie in memory
        self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115 (it lives as long as the rows)
        self._places, self._like = np.zeros(0, int), np.zeros(0)
        for part in parts:
            self.append(part)

    def append(self, part: np.ndarray) -> None:
        self._file.seek(0, 2)
        self._file.write(np.ascontiguousarray(part).data)
        self._places, self._like = np.arange(len(self) + len(part)), part[:0].copy()

    def only(self, places: np.ndarray) -> Self:
        """Some of the rows, without reading them."""
        some = copy.copy(self)
        some._places = self._places[places]
        return some

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._like.shape[1:]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, places: slice | np.ndarray) -> np.ndarray:
        wanted = self._places[places].tolist()
        rows = np.empty((len(wanted), *self._like.shape[1:]), self._like.dtype)
        for number, place in enumerate(wanted):
            row = rows[number : number + 1]
            self._file.seek(place * row.nbytes)
            self._file.readinto(row.data)
        return rows
