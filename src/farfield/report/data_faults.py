"""What `auto` found wrong with the data, as a part of its verdict and page: shortcuts, and labels that look wrong."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from farfield.automl.shortcuts.finding import Finding
from farfield.automl.suspects import LIKELY
from farfield.display.tables import Table
from farfield.metrics.metric import percent
from farfield.report.model_page import ModelPage
from farfield.tasks.outcomes import Doubt

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from farfield.display.figures import Figure

SHOWN_LABELS = 10
TITLES = {
    "mark": "a mark at a fixed place",
    "frame": "a frame",
    "background": "the background",
    "size": "the files' size",
    "format": "the files' format",
    "column": "a column of the manifest",
    "site": "the site",
}


def with_data_faults(
    page: ModelPage, findings: Sequence[Finding] | None, doubts: Sequence[Doubt], file: Path, examples: int
) -> ModelPage:
    """`file` lists the doubts. Without `examples`, the page shows no single sample's picture.

    `findings` is None where no search could be made.
    """
    clean = [] if findings or findings is None else ["No shortcut was found, though the search cannot see every kind."]
    findings = findings or []
    first, *rest = page.verdict
    if findings:
        first += " The model may have learned a shortcut, and would then do worse than its scores say."
    shortcuts = [f"Possible shortcut: {each.shortcut}" for each in findings]
    likely = [each for each in doubts if each.score >= LIKELY and page.works]  # else it doubts what it cannot learn
    count = "One label" if len(likely) == 1 else f"{len(likely):,} labels"
    labels = [f"{count} may be wrong, or only hard to learn: see the top of {file}."] if likely else []
    sections: list[Table | Figure] = [_figure(each, bool(examples)) for each in findings]
    sections += [_table(likely, file)] if likely else []
    verdict = [first, *rest[:-1], *shortcuts, *clean, *labels, *rest[-1:]]  # the next step ends it
    return replace(page, verdict=verdict, works=page.works and not findings, tables=[*sections, *page.tables])


def _table(doubts: Sequence[Doubt], file: Path) -> Table:
    rows = [
        [each.sample.name, each.label, each.suggested or "–", f"{each.score:.2f}"] for each in doubts[:SHOWN_LABELS]
    ]
    note = (
        "Models that had not learned from these samples disagree with their labels, the more so the nearer the score "
        f"is to 1. Some are only hard cases, so look at each before you change it. {file.name} has the whole list."
    )
    return Table("suspects", "Which labels look wrong?", ["Sample", "Label", "Suggested", "Score"], rows, [note], 3)


def _figure(finding: Finding, with_examples: bool) -> "Figure":
    from farfield.display.figures import Figure, panel  # only a page needs matplotlib

    shortcut = finding.shortcut
    names, notes = [f"Labelled {shortcut.label}", finding.others.removeprefix("those ")], [shortcut.advice]
    names[1] = names[1][0].upper() + names[1][1:]
    panels = [
        panel(name, lambda axes, own=pictures: _strip(axes, own if with_examples else own[:1], finding), (7, 2))  # type: ignore[misc]
        for name, pictures in zip(names, finding.pictures, strict=False)
    ] or [panel("", lambda axes: _bars(axes, names, [shortcut.with_label, shortcut.without_label]), (6, 1))]
    return Figure(f"Possible shortcut: {TITLES[shortcut.kind]}", shortcut.description, panels, True, notes)


def _strip(axes: "Axes", pictures: np.ndarray, finding: Finding) -> None:
    """The mean picture and the examples in a row, with the place outlined."""
    for number, picture in enumerate(pictures):
        start = 1.04 * number
        axes.imshow(picture, extent=(start, start + 1, 1, 0))
        axes.text(start + 0.5, 1.03, "an example" if number else "their average", ha="center", va="top")
        if finding.shortcut.box:
            left, top, right, bottom = finding.shortcut.box
            columns = start + np.array([left, right, right, left, left])
            axes.plot(columns, [top, top, bottom, bottom, top], color="#e69f00", linewidth=1.5)
    axes.set(xlim=(-0.02, 1.04 * 4), ylim=(1.12, -0.02))
    axes.set_axis_off()


def _bars(axes: "Axes", names: Sequence[str], shares: Sequence[float]) -> None:
    axes.bar_label(axes.barh(names[::-1], shares[::-1]), [percent(each) for each in shares[::-1]], padding=3)
    axes.set(xlim=(0, 1.1), xticks=[], xlabel="Share of the samples that have it")
