"""Writing a benchmark's `results.csv`, tables and `report.html`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farfield.core.errors import InputError, unknown
from farfield.display.html import write_page
from farfield.display.notebook import as_html
from farfield.display.tables import Table, latex, markdown, plain, wrapped
from farfield.report.advice import Advice, advise
from farfield.report.results import Results
from farfield.report.run_figures import run_figures
from farfield.report.score_figures import score_figures
from farfield.report.tables import all_tables
from farfield.storage.files import locked, write_output
from farfield.study.records import has_outcome, read_failures, read_study, result_rows, write_results

OF_A_RULE = {"left-out", "oracle", "oracle-search", "oracle-sweep"}  # tables that go when --select changes


@dataclass(frozen=True)
class Report:
    """A benchmark's report. Printing it gives the tables and the recommendation.

    Attributes:
        path: the page.
        results: the rows of results.csv.
        recommended: a method's name, or None if no run finished.

    Example:
        report = farfield.benchmark("my-data", out="runs/compare", seeds=3)
        print(report.recommended, report.results[0]["value"])
    """

    path: Path
    results: list[dict[str, Any]]
    _tables: list[Table]
    _advice: Advice

    @property
    def recommended(self) -> str | None:
        return self._advice.method

    def __str__(self) -> str:
        advice = self._advice
        tables = [plain(table) for table in self._tables if table.headline]
        recommendation = wrapped(f"{advice.headline}. {advice.reasons}")
        command = [f"{advice.command_title}\n  {advice.command}"] if advice.command else []
        return "\n\n".join([*tables, recommendation, *command, f"Report: {self.path}"])

    def _repr_html_(self) -> str:
        sentences = [f"{self._advice.headline}. {self._advice.reasons}", f"Report: {self.path}"]
        return as_html(sentences, [table for table in self._tables if table.headline])

    def __repr__(self) -> str:
        return f"Report({str(self.path)!r})"


def write_report(folder: Path, baseline: str | None = None) -> Report:
    read_study(folder)  # a wrong folder is refused before a lock file is made in it
    with locked(folder, wait=True):  # so the last task of a job array writes the full table
        study, runs = read_study(folder)
        failures = read_failures(folder, study)
        causes = {failure.spec.folder: failure.message for failure in failures}
        if not has_outcome(runs, failures):
            raise InputError(f"{folder} has no finished run: run its benchmark command again to continue it.")
        if baseline is not None and baseline not in study.arguments:
            raise unknown("baseline", baseline, study.arguments)
        rows = result_rows(runs, oracle=study.select == "oracle")
        write_results(folder, rows)
        study.baseline = baseline or study.baseline
        results = Results(folder, study, runs, causes)
        tables, advice = all_tables(results), advise(results)
        for suffix, written in {"md": markdown, "tex": latex}.items():
            for table in tables:
                write_output(folder / "tables" / f"{table.name}.{suffix}", written(table).encode())
            for name in OF_A_RULE - {table.name for table in tables}:
                (folder / "tables" / f"{name}.{suffix}").unlink(missing_ok=True)
        figures = [*score_figures(results), *run_figures(results)] if results.trained_rows else []
        content = {"advice": advice, "tables": tables, "figures": figures, "facts": _facts(results)}
        write_page(folder / "report.html", "report/benchmark.html", title=study.title, **content)
    return Report(folder / "report.html", rows, tables, advice)


def _facts(results: Results) -> list[tuple[str, str]]:
    provenance, runs = results.study.provenance, results.runs
    environments = dict.fromkeys(", ".join(map(" ".join, run.environment.items())) for run in runs)
    return [
        ("Data", results.study.data_path),
        *((f"Fingerprint of {name}", fingerprint) for name, fingerprint in provenance.data.items()),
        *((f"Fingerprint of the file of {name}", fingerprint) for name, fingerprint in provenance.files.items()),
        *(("Run with", environment) for environment in environments),
        *(("Skipped", problem) for run in runs[:1] for problem in results.record(run).skipped),
    ]
