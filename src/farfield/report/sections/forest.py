"""The forest plot of the groups' scores."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from farfield.display.figures import Figure, panel
from farfield.metrics.metric import METRICS, Estimate
from farfield.report.evidence_tables import capital
from farfield.report.sections.classes import BLUE, GREY, ORANGE

MOST_ROWS, LONGEST_NAME = 50, 28


def forest_plot(groups: Sequence[Mapping[str, Any]], overall: Mapping[str, float]) -> Figure:
    """`overall` has the score of all samples by each metric."""
    panels, notes = [], []
    for name, value in overall.items():
        rows = [each for each in groups if each["metric"] == name]
        if len(rows) > MOST_ROWS:
            notes = [f"Only the first {MOST_ROWS} groups are drawn."]
        draw = partial(_draw, rows[:MOST_ROWS], name, value)
        panels.append(panel(capital(METRICS[name].title), draw, (2.4, 0.5 + 0.27 * len(rows[:MOST_ROWS]))))
    caption = (
        "Each dot is a group's score, with its 95% interval and its number of samples. The dashed line is the score "
        "of all samples. An orange diamond differs from the other samples by more than chance."
    )
    return Figure("Does any group stand out?", caption, panels, notes=notes)


def _draw(rows: Sequence[Mapping[str, Any]], metric: str, overall: float, axes: Axes) -> None:
    axes.axvline(overall, linestyle="--", color=GREY, linewidth=1)
    for place, row in enumerate(rows):
        score = Estimate(**{name: row[name] for name in Estimate.model_fields})
        colour, marker = (ORANGE, "D") if row["gap"] else (BLUE, "o")
        if score.value == score.value:
            axes.plot([score.low, score.high], [place, place], color=colour, alpha=0.55, linewidth=2.5)
            axes.plot(score.value, place, marker, color=colour, markersize=5)
        if place and row["by"] != rows[place - 1]["by"]:
            axes.axhline(place - 0.5, color="0.85", linewidth=1)
    axes.set_yticks(range(len(rows)), [f"{_short(row['by'] + ' ' + row['group'])} ({row['n']:,})" for row in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5))
    axes.locator_params("x", nbins=4)
    if METRICS[metric].in_percent:
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")


def _short(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME // 2 - 1]}…{name[-LONGEST_NAME // 2 :]}"
