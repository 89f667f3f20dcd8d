"""A table, as Markdown, LaTeX and plain text. Names stay text in each. `inspect` prints with it: keep it light."""

import re
import textwrap
from dataclasses import dataclass, field

from rich.cells import cell_len

LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "–": "--"}
)


@dataclass
class Table:
    name: str  # of its files
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: int = 1  # the rest hold numbers
    headline: bool = True  # also printed in the terminal


def markdown(table: Table) -> str:
    def text(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", cell).replace("&", "&amp;").replace("<", "&lt;")

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    rule = ["---" if column < table.text_columns else "---:" for column in range(len(table.header))]
    header, *rows = (line([text(cell) for cell in cells]) for cells in (table.header, *table.rows))
    return (
        "\n\n".join([f"**{text(table.title)}**", "\n".join([header, line(rule), *rows]), *map(text, table.notes)])
        + "\n"
    )


def latex(table: Table) -> str:
    header, *rows = (
        " & ".join(cell.translate(LATEX) for cell in cells) + r" \\" for cells in (table.header, *table.rows)
    )
    columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{' '.join([table.title + '.', *table.notes]).translate(LATEX)}}}",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def plain(table: Table) -> str:
    """Aligned columns that no terminal width cuts short."""
    widths = [max(map(cell_len, column)) for column in zip(table.header, *table.rows, strict=True)]

    def line(cells: list[str]) -> str:
        padded = ((cell, " " * (width - cell_len(cell))) for cell, width in zip(cells, widths, strict=True))
        return "  ".join(
            "".join(pair if n < table.text_columns else pair[::-1]) for n, pair in enumerate(padded)
        ).rstrip()

    rule = ["-" * width for width in widths]
    lines = [table.title, *map(line, (table.header, rule, *table.rows))] if table.rows else []
    return "\n".join([*lines, *map(wrapped, table.notes)])


def wrapped(text: str) -> str:
    return textwrap.fill(text, 110, break_long_words=False, break_on_hyphens=False)
