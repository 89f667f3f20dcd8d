"""Gathering finished runs into `results.csv`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from farfield.core.errors import InputError
from farfield.core.files import write_csv
from farfield.study.records import RESULT_FILE, STUDY_FILE, RunResult, StudyRecord

COLUMNS = ("method", "variant", "target", "seed", "split", "domain", "metric", "value", "n")


def read_study(folder: Path) -> tuple[StudyRecord, list[RunResult]]:
    """A benchmark's record, and those of its runs that are finished."""
    if not (folder / STUDY_FILE).is_file():
        raise InputError(f"{folder} has no {STUDY_FILE}: give the --out folder of benchmark, reproduce or demo.")
    study = StudyRecord.read(folder / STUDY_FILE)
    files = (folder / spec.folder / RESULT_FILE for spec in study.runs)
    return study, [RunResult.read(file) for file in files if file.exists()]


def result_rows(results: Sequence[RunResult]) -> list[dict[str, Any]]:
    return [
        {"method": run.spec.method, "variant": run.spec.variant, "target": run.spec.target_name, "seed": run.spec.seed}
        | score.model_dump()
        for run in results
        for score in run.scores
    ]


def write_results(folder: Path, results: Sequence[RunResult]) -> None:
    write_csv(folder / "results.csv", COLUMNS, ([row[column] for column in COLUMNS] for row in result_rows(results)))
