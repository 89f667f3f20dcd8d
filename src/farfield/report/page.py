"""Writing a benchmark's `results.csv`, tables and `report.html`."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from farfield.core.errors import InputError, unknown
from farfield.core.files import locked, write_bytes
from farfield.report import formats
from farfield.report.advice import Advice, advise
from farfield.report.model_figures import model_figures
from farfield.report.score_figures import score_figures
from farfield.report.summary import Summary
from farfield.report.tables import Table, all_tables
from farfield.study.results import read_study, result_rows, write_results


@dataclass(frozen=True)
class Report:
    """`path` is the page, `results` the rows of results.csv, and `recommended` a method's name."""

    path: Path
    results: list[dict[str, Any]]
    _tables: list[Table]
    _advice: Advice

    @property
    def recommended(self) -> str:
        return self._advice.method

    def __str__(self) -> str:
        advice = self._advice
        tables = [formats.plain(table) for table in self._tables if table.headline]
        recommendation = formats.wrapped(f"{advice.headline}. {' '.join(advice.reasons)}")
        return "\n\n".join(
            [*tables, recommendation, f"To train it on all domains:\n  {advice.command}", f"Report: {self.path}"]
        )

    def __repr__(self) -> str:
        return f"Report({str(self.path)!r})"


def write_report(folder: Path, baseline: str | None = None) -> Report:
    read_study(folder)  # a wrong folder is refused before a lock file is made in it
    with locked(folder, wait=True):  # so the last task of a job array writes the full table
        study, results = read_study(folder)
        if not results:
            raise InputError(f"{folder} has no finished run: run its benchmark command again to continue it.")
        if baseline is not None and baseline not in study.arguments:
            raise unknown("baseline", baseline, study.arguments)
        write_results(folder, results)
        summary = Summary(folder, study, results, baseline or study.baseline)
        tables, advice = all_tables(summary), advise(summary)
        for table in tables:
            write_bytes(folder / "tables" / f"{table.name}.md", formats.markdown(table).encode())
            write_bytes(folder / "tables" / f"{table.name}.tex", formats.latex(table).encode())
        template = jinja2.Template((files("farfield.report") / "page.html").read_text("utf-8"), autoescape=True)
        page = template.render(
            study=study,
            advice=advice,
            tables=tables,
            figures=[figure for figure in (*score_figures(summary), *model_figures(summary)) if figure.panels],
            environments=dict.fromkeys(", ".join(map(" ".join, run.environment.items())) for run in results),
            skipped=summary.record(results[0]).skipped,
        )
        write_bytes(folder / "report.html", page.encode(errors="replace"))
    return Report(folder / "report.html", result_rows(results), tables, advice)
