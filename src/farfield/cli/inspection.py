"""What `inspect` prints. It stands apart from the other printing so that it need not wait for torch."""

import json
from itertools import zip_longest
from typing import Any

import numpy as np

from farfield.core.errors import by_cause
from farfield.display.tables import Table, plain


def print_inspection(found: dict[str, Any], *, as_json: bool) -> None:
    print(json.dumps(found, indent=1) if as_json else _as_text(found))


def _as_text(found: dict[str, Any]) -> str:
    counts, domains = found["counts"], found["domains"]
    names = list(next(iter(counts.values()), {}))
    rows = [[name, *(counts.get(domain, {}).get(name, 0) for domain in domains)] for name in names]
    rows.append(["all samples", *domains.values()])
    title = f"Layout: {found['layout']}. Task: {found['task']}. Readable samples: {found['samples']:,}."
    title += "".join(f" In {split}: {count:,}." for split, count in found["splits"].items())
    title += f" Without a label: {found['unlabelled']:,}." if found["unlabelled"] else ""
    remarks = [f"Problem: {each}" for each in by_cause(found["problems"])]
    remarks += [f"Note: {each}" for each in by_cause(found["warnings"])]
    cache = found["cache"]
    space = f"Cache: {cache['folder']} holds {cache['bytes'] / 1e9:.2f} GB, of at most {cache['limit'] / 1e9:g}."
    table = Table("", title, ["Class", *domains], [list(map(str, row)) for row in rows])
    tables = [plain(table)]
    if values := [[site, *(f"{number:.7g}" for number in each.values())] for site, each in found["values"].items()]:
        tables.append(plain(Table("", "Values to predict.", ["Site", "Least", "Median", "Greatest"], values)))
    tables += _measure_tables(found["measures"])
    return "\n".join(["\n\n".join(tables), "", *(remarks or ["No problems found."]), space])


def _measure_tables(sites: dict[str, dict[str, Any]]) -> list[str]:
    images, objects = [], []
    for site, each in sites.items():
        ranges = [f"{low:.5g} to {high:.5g}" for low, high in each["intensities"]]
        ranges = [f"{text} HU" if ct else text for text, ct in zip_longest(ranges, each["ct"])]
        spacing = _spread(each["spacing"]) if each["spacing"] else "none"
        images.append([site, spacing, _spread(each["shape"]), "; ".join(ranges)])
        objects += [
            [site, name, f"{sizes['count']:,}", f"{_spread(sizes)} {each['object_unit']}"]
            for name, sizes in each["objects"].items()
        ]
    tables = [
        ("Images: the median, and the range.", ["Site", "Spacing, mm", "Shape", "Intensities"], images),
        ("Objects: as labelled, or else connected parts.", ["Site", "Class", "Count", "Size"], objects),
    ]
    return [plain(Table("", title, header, rows)) for title, header, rows in tables if rows]


def _spread(figures: dict[str, Any]) -> str:
    least, median, most = (
        "×".join(f"{number:.3g}" if number < 100 else f"{number:.0f}" for number in np.atleast_1d(figures[name]))
        for name in ("least", "median", "most")
    )
    return median if least == most else f"{median} ({least} to {most})"
