"""Results as text for standard output. `--help` imports this, so what is slow to import waits for its use."""

import json
from pathlib import Path
from typing import Any

from farfield.display.tables import Table, plain, wrapped


def as_json(value: Any) -> str:
    return json.dumps(value, indent=1, default=str)


def _table(title: str, header: list[str], rows: list[list[Any]], text_columns: int = 1) -> str:
    return plain(Table("", title, header, [list(map(str, row)) for row in rows], text_columns=text_columns))


def evaluation(scores: dict[str, Any]) -> str:
    """A table of the sites, and for a segmenter one of the classes, whose scores are named `<score>/<class>`."""
    from farfield.metrics.detection import SHARES
    from farfield.metrics.metric import Estimate
    from farfield.report import evidence_tables as evidence

    names = [name for name, value in scores.items() if isinstance(value, float | None) and name not in SHARES]
    metrics = [name for name in names if "/" not in name]
    by_class = [name.split("/", 1) for name in names if "/" in name]

    def cell(figures: dict[str, Any], metric: str) -> str:
        undefined = f" ({figures['undefined'][metric]} undefined)" if metric in figures["undefined"] else ""
        return ("–" if figures[metric] is None else f"{figures[metric]:.3f}") + undefined

    parts = [*scores["domains"].items(), *([("all samples pooled", scores)] if len(scores["domains"]) > 1 else [])]
    main = scores["estimate"]["metric"]
    metrics.remove(main)
    rows = [[name, Estimate(**each["estimate"]), *(cell(each, metric) for metric in metrics)] for name, each in parts]
    verdict = " ".join(each for each in scores["verdict"] if each not in scores["cautions"])  # those were warnings
    tables = [wrapped(verdict), _table("Scores", ["Site", main, *metrics], rows, 2)]
    if by_class:
        metrics, classes = (list(dict.fromkeys(column)) for column in zip(*by_class, strict=True))
        rows = [
            [name, domain, *(cell(each, f"{metric}/{name}") for metric in metrics)]
            for name in classes
            for domain, each in parts
        ]
        tables.append(_table("Each class", ["Class", "Site", *metrics], rows, 2))
    tables += map(plain, [*evidence.main_tables(scores), *evidence.group_table(scores)])
    return "\n\n".join(tables)


def trained(model: Path) -> str:
    from farfield.study.records import RESULT_FILE, RunResult

    result = RunResult.read(model.parent / RESULT_FILE)
    names = {"val": "source validation", "test": f"held out ({result.spec.target_name})"}
    scores = (each for each in result.scores if not each.domain)
    main = {(split, each.metric): each for split, each in result.estimates.items()}
    rows = [[names[e.split], e.metric, main.get((e.split, e.metric), f"{e.value:.3f} (n = {e.n:,})")] for e in scores]
    title = f"{result.spec.method}: kept step {result.chosen_step} ({result.selection})"
    return f"{_table(title, ['Data', 'Metric', 'Value'], rows, 3)}\n\nModel: {model}"


def methods(listed: list[dict[str, Any]]) -> str:
    families: dict[str, list[list[str]]] = {}
    for each in listed:
        needs = "yes" if each["needs_domains"] else "no"
        row = [each["name"], ", ".join(each["tasks"]), needs, f"{each['cost']:.1f}×", each["idea"]]
        families.setdefault(each["family"], []).append(row)
    first = ",".join(each["name"] for each in listed if each["try_first"])
    lines = [f"Try first: --methods {first}. Combine methods with +.", ""]
    for family, rows in families.items():
        lines += [_table(family, ["Name", "Tasks", "Needs domains", "Cost", "Idea"], rows, 5), ""]
    for each in listed:
        settings = ", ".join(f"{name}={field['default']}" for name, field in each["settings"].items())
        lines.append(wrapped(f"{each['name']}: {each['citation'] or 'no citation'}. Settings: {settings or 'none'}."))
    return "\n".join(lines)


def recipes(listed: dict[str, str]) -> str:
    title = "Recipes: farfield reproduce NAME --data DATA --out DIR"
    return _table(title, ["Name", "Experiment"], [[*each] for each in listed.items()], 2)
