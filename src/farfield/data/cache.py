"""Decoded samples on disk, one file each, so that runs share them and memory does not grow with the data."""

import hashlib
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import joblib
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from farfield.core.console import progress
from farfield.core.errors import InputError
from farfield.core.threads import map_ahead
from farfield.data import cache_space
from farfield.data.dataset import Sample
from farfield.data.decoder import Decoded, Decoding, SampleInfo, decode
from farfield.formats.files import is_scan, readable
from farfield.formats.objects import LabelledObjects
from farfield.storage.files import cache_folder, replacing

DECODER_VERSION = 7  # raise it when `decode` changes its result
HELD_BYTES = 2 * 2**30
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class CachedSample:
    sample: Sample
    info: SampleInfo
    decoding: Decoding | None = None  # None where only the info was wanted
    file: str = ""
    held: dict[str, np.ndarray] | None = field(default=None, compare=False, repr=False)  # see `held_in_memory`

    def read(self, name: str = "image", part: Any = slice(None)) -> np.ndarray:
        """The caller must not change the result."""
        if self.held is None:
            return self._read_file(name, part)
        if name not in self.held:
            self.held[name] = self._read_file(name, slice(None))
        return self.held[name][part]

    def objects(self) -> LabelledObjects | None:
        """Those of its labels, if these tell objects apart."""
        names = LabelledObjects._fields
        return LabelledObjects(*(self.read(f"object_{name}") for name in names)) if self.info.census else None

    def part(self, rows: slice, columns: slice) -> "CachedSample":
        """Some of a labelled picture, in memory, as a sample to learn from."""
        names = ["image", "mask", *(["depth"] if self.info.census else [])]
        held = {name: self.read(name, (slice(None), rows, columns)).copy() for name in names}
        shape, digest = (*self.info.shape[:2], *held["mask"].shape[1:]), f"{self.info.digest} {rows} {columns}"
        return replace(self, info=self.info.model_copy(update={"shape": shape, "digest": digest}), held=held)

    def _read_file(self, name: str, part: Any) -> np.ndarray:
        try:
            with safe_open(self.file, "numpy") as file:
                return file.get_tensor(name) if part == slice(None) else file.get_slice(name)[part]
        except (FileNotFoundError, SafetensorError):  # the cache was cleared under a running command
            if self.decoding is None or Path(self.file) != _file(self.sample, self.decoding):
                raise
            return _decode_and_store(self.sample, self.decoding).arrays[name][part]


def held_in_memory(entries: Sequence[CachedSample]) -> list[CachedSample]:
    """For samples that are read again and again: as many as fit keep their arrays once they are read."""
    held, size = [], 0
    for entry in entries:
        slices, channels, rows, columns = entry.info.shape
        size += slices * rows * columns * (channels * (2 if entry.info.spacing else 1) + bool(entry.sample.mask))
        size += 5 * rows * columns * bool(entry.info.census)
        held.append(replace(entry, held={}) if size <= HELD_BYTES else entry)
    return held


def cached(sample: Sample, decoding: Decoding) -> CachedSample:
    file = _file(sample, decoding)
    info = _intact_info(file, _stamps(sample)) or _decode_and_store(sample, decoding).info
    return CachedSample(sample, info, decoding, str(file))


def _file(sample: Sample, decoding: Decoding) -> Path:
    paths = [str(path.absolute()) for path in sample.files]
    rules = [decoding, decoding.cleaning] if decoding.cleaning else [decoding]
    reading = sample.named_values, sample.recoding, sample.boxed, sample.pixel_size, sample.scale
    return cache_file("samples", DECODER_VERSION, paths, *reading, *rules)


def _intact_info(file: Path, stamp: str) -> SampleInfo | None:
    try:
        with safe_open(file, "numpy") as stored:
            metadata = stored.metadata() or {}
            arrays = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118 (it is no dict)
    except (FileNotFoundError, SafetensorError, TypeError):
        return None
    facts = metadata.get("facts", "")
    if metadata.get("stamp") != stamp or metadata.get("checksum") != _checksum(arrays, facts):
        return None
    return SampleInfo.model_validate_json(facts)


def _decode_and_store(sample: Sample, decoding: Decoding) -> Decoded:
    stamp, decoded = _stamps(sample), decode(sample, decoding)
    facts = decoded.info.model_dump_json()
    metadata = {"stamp": stamp, "facts": facts, "checksum": _checksum(decoded.arrays, facts)}
    with replacing(_file(sample, decoding)) as partial:
        partial.write_bytes(save(decoded.arrays, metadata))
    return decoded


def _checksum(arrays: dict[str, np.ndarray], facts: str) -> str:
    total = zlib.crc32(facts.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(array.data, zlib.crc32(repr((name, array.shape, array.dtype.str)).encode(), total))
    return f"{total:08x}"


def cache_file(kind: str, *key: Any) -> Path:
    """Where an entry lies or is to lie. Asking counts as using it."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    file = cache_folder() / kind / name[:2] / f"{name}.safetensors"
    cache_space.mark_used(file)
    return file


def _stamps(sample: Sample) -> str:
    return repr([_stamp(path) for path in sample.files])


def _stamp(path: Path) -> tuple[int, int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}): restore or remove it.") from error
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def or_problem(read: Callable[[Sample], Result]) -> Callable[[Sample], Result | InputError]:
    def attempt(sample: Sample) -> Result | InputError:
        try:
            return read(sample)
        except InputError as error:
            return error

    return attempt


def reading_threads(samples: Sequence[Sample] = ()) -> int:
    """Fewer for scans, each of which may take two gigabytes while it is decoded."""
    return min(2 if samples and is_scan(samples[0].images[0]) else 8, joblib.cpu_count())


def read_all(
    samples: Sequence[Sample], decoding: Decoding, *, store: bool = True
) -> tuple[list[CachedSample], list[str]]:
    """The readable samples, and a message for each of the others."""

    def read(sample: Sample) -> CachedSample:
        return cached(sample, decoding) if store else CachedSample(sample, decode(sample, decoding).info)

    entries, problems, start = [], [], time.time()
    for result in progress(map_ahead(or_problem(read), samples, reading_threads(samples)), "Reading", len(samples)):
        if isinstance(result, InputError):
            problems.append(readable(str(result)))
        else:
            entries.append(result)
    if store:
        cache_space.prune(start)
    return entries, problems
