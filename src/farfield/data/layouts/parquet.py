"""Parquet as the Hugging Face Hub stores pictures. They are unpacked into the cache, so that all else sees files."""

import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from farfield.core.console import progress
from farfield.core.errors import InputError, import_extra
from farfield.core.settings import DataSettings
from farfield.data import cache_space
from farfield.data.dataset import ONLY_DOMAIN, SPLIT_WORDS, Dataset, Sample, splits_named
from farfield.data.layouts import labels
from farfield.data.layouts.columns import ROLES, assign_columns, column_for
from farfield.data.layouts.layout import Listing
from farfield.data.layouts.words import splits_in
from farfield.formats.files import Locator
from farfield.storage.files import cache_folder, locked, replacing

SHARD = re.compile(r"(^|[-_.])(\d+-of-\d+|(part|shard|chunk|batch)[-_]?\d|\d{3}|(?<![a-z][-_])\d+$|[0-9a-f]{16}).*")
SPLIT = re.compile(rf"(?i)(^|[-_.])(partial-)?({'|'.join(SPLIT_WORDS)})([-_.]?\d*$|[-_.])")


def matches(listing: Listing) -> bool:
    return listing.is_unsorted and bool(_files(listing))


def _files(listing: Listing) -> list[Path]:
    return [file for file in listing.others if file.suffix.lower() == ".parquet"]


def read(listing: Listing) -> Dataset:
    root, settings, files = listing.root, listing.settings, _files(listing)
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    dataset = Dataset("Parquet", [])
    for file, place in zip(files, _places(root, files, settings), strict=True):
        try:
            with file.open("rb") as opened:
                _read_table(file, parquet.ParquetFile(opened), place, settings, dataset)
        except arrow.ArrowException as error:
            raise InputError(f"{file} is not readable Parquet ({error}): download it again.") from error
    dataset.notices = list(dict.fromkeys(dataset.notices))
    if listing.labelled and not dataset.samples and dataset.unlabelled:
        raise InputError(f"{files[0]} has no labels: name the classes' column with --set data.label=COLUMN.")
    cells = [each.label or "" for each in dataset.samples]
    classes = labels.classes(root, cells, as_classes=settings.as_classes, known=settings.classes or ())
    samples = [replace(each, label=classes[each.label or ""]) for each in dataset.samples]
    dataset.samples = [each for each in samples if each.label]
    dataset.unlabelled += [_unlabelled(each, each.name) for each in samples if not each.label]
    return dataset


def _unlabelled(sample: Sample, row: str) -> tuple[Sample, str | None]:
    """The Hub's test splits often keep their labels back."""
    return sample, None if sample.splits == ("test",) else f"{row} has no label: fill it in or remove it."


def _places(root: Path, files: list[Path], settings: DataSettings) -> list[dict[str, str]]:
    """What each file's path says of its rows: their split and domain, or any column as in `domain=photo/`."""
    places, rests = [], []
    for file in files:
        relative = file.relative_to(root)
        folders = [unquote(name) for name in relative.parts[:-1]]
        names = [*(name for name in folders if "=" not in name), SHARD.sub("", file.stem)]
        split = next(filter(None, map(splits_in, (*names[::-1], root.name if splits_named(root.name) else ""))), ("",))
        columns = {key: value for key, _, value in (name.partition("=") for name in folders if "=" in name)}
        chosen = {role: columns.get(column_for(role, file, list(columns), settings) or "") for role in ROLES}
        places.append({"name": relative.as_posix(), "split": split[0]} | {k: v for k, v in chosen.items() if v})
        rests.append([rest for name in names if (rest := SPLIT.sub("", name))])
    for level in zip(*rests, strict=False):
        if len(set(level)) > 1:
            return [{"domain": domain} | place for domain, place in zip(level, places, strict=True)]
    return places


def _read_table(file: Path, table: Any, place: dict[str, str], settings: DataSettings, dataset: Dataset) -> None:
    schema = table.schema_arrow
    in_folders = {
        role: DataSettings.model_fields[role].default
        for role in ROLES
        if role in place and getattr(settings, role) not in schema.names
    }
    settings = settings.model_copy(update=in_folders)
    columns = assign_columns(file, schema.names, settings, "image")
    dataset.notices += columns.notices
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    folder = _unpack(file, table, columns.images[0])
    unpacked = {int(path.name.split("-")[1]): path for path in folder.iterdir()}
    rows = table.read(list(columns.roles.values())).to_pylist() if columns.roles else [{}] * table.metadata.num_rows
    for number, row in enumerate(rows, 1):
        cells = {role: _text(row[name], features.get(name, {}).get("names")) for role, name in columns.roles.items()}
        cells = place | cells
        if cells.get("domain") == "" or number not in unpacked:
            lacking = "domain" if number in unpacked else "image"
            dataset.problems.append(f"{file}, row {number} has no {lacking}: fill it in or remove it.")
            continue
        sample = Sample(
            name=f"{place['name']}/{unpacked[number].name}",
            images=(unpacked[number],),
            domain=cells.get("domain", ONLY_DOMAIN),
            label=cells.get("label") or None,
            group=cells.get("group") or None,
            splits=splits_named(cells["split"]),
        )
        if sample.label:
            dataset.samples.append(sample)
        else:
            dataset.unlabelled.append(_unlabelled(sample, f"{file}, row {number}"))


def _text(value: Any, names: list[str] | None) -> str:
    if names and isinstance(value, int):
        return names[value] if 0 <= value < len(names) else ""
    return "" if value is None else str(value).strip()


def _unpack(file: Path, table: Any, column: str) -> Path:
    status = file.stat()
    key = hashlib.sha256(repr((file.resolve(), status.st_size, status.st_mtime_ns, column)).encode()).hexdigest()[:16]
    folder = cache_folder() / "parquet" / key / file.name
    cache_space.mark_used(folder.parent)
    with locked(folder.parent, wait=True):
        if folder.exists():
            return folder
        with replacing(folder) as partial:
            partial.mkdir()
            cells = (cell for batch in table.iter_batches(64, columns=[column]) for cell in batch.column(0).to_pylist())
            for number, cell in enumerate(progress(cells, f"Unpacking {file.name}", table.metadata.num_rows), 1):
                name, content = _picture(cell, file.parent)
                if content is not None:
                    (partial / f"row-{number}-{name}").write_bytes(content)
    return folder


def _picture(cell: Any, folder: Path) -> tuple[str, bytes | None]:
    """A cell holds the bytes, or only the path of a file beside the table."""
    if not isinstance(cell, dict):
        cell = {"bytes" if isinstance(cell, bytes) else "path": cell}
    path, content = str(cell.get("path") or "picture"), cell.get("bytes")
    if content is None and (found := Locator(folder).find(path)):
        content = found.read_bytes()
    return re.sub(r"[^\w.]", "_", path)[-60:], content
