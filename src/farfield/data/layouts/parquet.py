"""Parquet as the Hugging Face Hub stores pictures. They are unpacked into the cache, so that all else sees files."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from farfield.core.console import progress
from farfield.core.errors import InputError, import_extra
from farfield.core.files import cache_folder, locked, replacing
from farfield.core.settings import DataSettings
from farfield.data.dataset import ONLY_DOMAIN, Dataset, Sample, splits_named
from farfield.data.files import Locator
from farfield.data.layouts.columns import assign_columns


def read(files: list[Path], settings: DataSettings) -> Dataset:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    dataset = Dataset("Parquet", [])
    for file in files:
        try:
            _read_table(file, parquet.ParquetFile(file), settings, dataset)
        except arrow.ArrowException as error:
            raise InputError(f"{file} is not readable Parquet ({error}): download it again.") from error
    dataset.notices = list(dict.fromkeys(dataset.notices))
    return dataset


def _read_table(file: Path, table: Any, settings: DataSettings, dataset: Dataset) -> None:
    schema = table.schema_arrow
    columns = assign_columns(file, schema.names, settings, "image")
    if "label" not in columns.roles:
        raise InputError(f"{file} has no column 'label': name the classes' column with --set data.label=COLUMN.")
    dataset.notices += columns.notices
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    folder = _unpack(file, table, columns.images[0])
    unpacked = {int(path.name.split("-")[1]): path for path in folder.iterdir()}
    file_split = splits_named(re.split(r"[-_.]", file.name)[0])
    for number, row in enumerate(table.read(list(columns.roles.values())).to_pylist(), 1):
        cells = {role: _text(row[name], features.get(name, {}).get("names")) for role, name in columns.roles.items()}
        empty = [role for role in ("label", "domain") if cells.get(role) == ""]
        if empty or number not in unpacked:
            dataset.problems.append(f"{file}, row {number} has no {(empty or ['image'])[0]}: fill it in or remove it.")
            continue
        sample = Sample(
            name=f"{file.name}/{unpacked[number].name}",
            images=(unpacked[number],),
            domain=cells.get("domain", ONLY_DOMAIN),
            label=cells["label"],
            group=cells.get("group") or None,
            splits=splits_named(cells["split"]) if "split" in cells else file_split,
        )
        dataset.samples.append(sample)


def _text(value: Any, names: list[str] | None) -> str:
    if names and isinstance(value, int):
        return names[value] if 0 <= value < len(names) else ""
    return "" if value is None else str(value).strip()


def _unpack(file: Path, table: Any, column: str) -> Path:
    status = file.stat()
    key = hashlib.sha256(repr((file.resolve(), status.st_size, status.st_mtime_ns, column)).encode()).hexdigest()[:16]
    folder = cache_folder() / "parquet" / key / file.name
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
