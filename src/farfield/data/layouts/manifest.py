"""A CSV, TSV or Excel table that lists the samples."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

from farfield.core.errors import InputError, abridge
from farfield.core.settings import DataSettings
from farfield.data.dataset import ONLY_DOMAIN, Dataset, Sample, splits_named
from farfield.data.layouts import class_folders, labels
from farfield.data.layouts.answers import one_hot_columns, read_answers
from farfield.data.layouts.asides import without_asides
from farfield.data.layouts.cells import Row, Table, read_cells
from farfield.data.layouts.columns import Columns, assign_columns, column_for, image_columns
from farfield.data.layouts.layout import Listing
from farfield.data.layouts.named_files import Finder, finder
from farfield.data.layouts.repeated_rows import LabelledRow, add_merged
from farfield.data.layouts.rows import Rows
from farfield.formats.files import is_scan

METADATA = "metadata.csv"  # as WILDS and Hugging Face's image folders call their table
ROLES = ("label", "mask", "group", "split")


def matches(listing: Listing) -> bool:
    """A table in a folder is the data only where the folders themselves say less than it does."""
    tables, root = _candidates(listing), listing.root
    if not tables or not listing.images:
        return bool(tables) and not any(file.suffix.lower() == ".parquet" for file in listing.others)
    known = tables[0].name == METADATA or _names_images(tables[0], listing.settings)
    under_one_folder = len({image.parts[len(root.parts)] for image in listing.images}) < 2
    if len(tables) == 1 and ((known and under_one_folder) or (listing.is_unsorted and listing.labelled)):
        return True
    # Beside a table, one level of folders with scans more likely names sites or patients than classes.
    return known and all(
        is_scan(each.images[0]) and each.domain == ONLY_DOMAIN
        for each in class_folders.read(replace(listing, labelled=False)).samples
    )


def read(listing: Listing) -> Dataset:
    tables = _candidates(listing)
    if len(tables) != 1:
        found = abridge([table.name for table in tables]) or "no CSV, TSV or .xlsx file"
        raise InputError(f"{listing.root} holds {found}: give one manifest as the data.")
    return read_table(tables[0], listing.settings, labelled=listing.labelled)


def _candidates(listing: Listing) -> list[Path]:
    if not listing.images and [file.suffix.lower() for file in listing.others] == [".txt"]:
        return listing.others
    return [table for table in listing.tables if _names_images(table, listing.settings)] or listing.tables


def _names_images(file: Path, settings: DataSettings) -> bool:
    try:
        return bool(image_columns(read_cells(file, settings).header, settings, "path"))
    except InputError:
        return False


def read_table(source: Path | Rows, settings: DataSettings, *, labelled: bool = True) -> Dataset:
    table = read_cells(source, settings)
    file, header = table.file, table.header
    columns = assign_columns(file, header, settings, "path")
    table = without_asides(table, columns.images)
    if not columns.has_answers and (one_hot := one_hot_columns(table.records, columns.unused)):
        columns = assign_columns(file, header, settings.model_copy(update={"labels": one_hot}), "path")
    if labelled and not columns.has_answers:
        raise InputError(
            f"{file} has no column 'label' or 'mask' (its columns are {', '.join(header)}): name it with --set "
            "data.label=COLUMN or data.mask=COLUMN, numbers with data.value=COLUMN, or columns of 0 and 1 with "
            "data.labels=A,B,C."
        )
    dataset = _dataset(table, columns, settings, labelled)
    if any(
        each.images[1:] and each.is_labelled and not (each.mask or is_scan(each.images[0])) for each in dataset.samples
    ):
        raise InputError(
            f"{file} has several image columns, which only segmentation and scans take: --set data.path=COLUMN."
        )
    return dataset


def _dataset(table: Table, columns: Columns, settings: DataSettings, labelled: bool = False) -> Dataset:
    file, records, answers = table.file, table.records, read_answers(table, columns, settings, labelled)
    notices = [*table.notices, *columns.notices, *answers.notices]
    dataset = Dataset("manifest", [], notices=notices, named_task=answers.task)
    if len(columns.images) > 1:
        dataset.modalities = tuple(re.sub(r"(?i)^path[ _-]", "", name) for name in columns.images)
    answer = columns.roles.get("label") or columns.roles.get("mask") or columns.roles.get("value")
    finders = {
        column: finder(table, [row[column] for row in records], notices, masks=column == answer)
        for column in (*columns.images, columns.roles.get("mask"))
        if column
    }
    answered = []
    for (place, cells), row in zip(table.rows, records, strict=True):
        try:
            if any(cells[len(table.header) :]):
                raise InputError("it has more cells than the header; put quotes around a cell that holds a separator.")
            sample = replace(_sample(row, columns, finders, table.folder), **answers.of_row(row))
        except InputError as error:
            dataset.problems.append(f"{file}, {place}: {error}")
            continue
        dataset.cells.setdefault(sample.name, row)
        if sample.mask or not columns.has_answers:
            dataset.samples.append(sample)
        elif sample.is_labelled:
            answered.append(LabelledRow(place, row.get(columns.reader, ""), sample))
        elif not answer or (answers.blanks_are_meant and not row[answer]):
            dataset.unlabelled.append((sample, None))
        else:
            fault = f"{row[answer]}, which means no label" if row[answer] else "empty"
            dataset.unlabelled.append(
                (sample, f"{file}, {place}: '{answer}' is {fault}; fill it in or remove the row.")
            )
    add_merged(dataset, file, answered)
    if patients := columns.roles.get("group"):
        notices += _doubtful_patients(file, [row[patients] for row in records])
    return dataset


def _doubtful_patients(file: Path, ids: list[str]) -> list[str]:
    notices = []
    if lacking := sum(map(labels.is_missing, ids)):
        notices.append(f"{file}: {lacking} rows name no patient, so each counts as a patient of its own.")
    if rounded := [each for each in ids if re.fullmatch(r"\d[.,]\d+E\+\d+", labels.whole(each))]:
        notices.append(
            f"{file}: a spreadsheet may have rounded {len(rounded)} patient ids, such as {rounded[0]}, and so joined "
            "patients. Format that column as text, and fill it in again."
        )
    return notices


def read_images(source: Path | Rows) -> Dataset:
    """With their patients, where one column plainly names them, and whatever the other columns hold."""
    settings = DataSettings()
    table = read_cells(source, settings)
    file, header = table.file, table.header
    wanted = image_columns(header, settings, "path")
    if not wanted:
        raise InputError(f"{file} has no column 'path' (its columns are {abridge(header, 12)}): rename the images'.")
    table = without_asides(table, wanted)
    with contextlib.suppress(InputError):  # predicting needs no patients
        wanted += filter(None, [column_for("group", file, header, settings)])
    return _dataset(table, assign_columns(file, wanted, settings, "path"), settings)


def _sample(row: Row, columns: Columns, finders: dict[str, Finder], folder: Path) -> Sample:
    def required(column: str) -> str:
        if not row.get(column):
            raise InputError(f"'{column}' is empty; fill it in or remove the row.")
        if re.search(r"[\x00-\x1f]", row[column]):
            raise InputError(f"'{column}' holds a line break or control character; remove it, or close the quote.")
        return row[column]

    def existing(column: str) -> Path:
        path = finders[column](required(column))
        if path is None:
            suffix = "" if Path(row[column]).suffix else ", with its suffix"
            raise InputError(
                f"{row[column]} does not exist; write its path from the folder {folder.absolute()}{suffix}."
            )
        return path

    roles, name = columns.roles, required(columns.images[0])
    label, mask, group, split = (row.get(roles[role], "") if role in roles else "" for role in ROLES)
    domain = required(roles["domain"]) if "domain" in roles else ONLY_DOMAIN
    mask, group, split = ("" if labels.is_missing(cell) else cell for cell in (mask, group, split))
    domain, group = labels.whole(domain), labels.whole(group)
    if split and not splits_named(split):
        raise InputError(f"the split is '{split}'; write train, val or test, or leave it empty.")
    return Sample(
        name=name.replace("\\", "/"),
        images=tuple(map(existing, columns.images)),
        domain=domain,
        label=required(roles["label"]) if label else None,
        mask=existing(roles["mask"]) if mask else None,
        group=group or None,
        splits=splits_named(split),
    )
