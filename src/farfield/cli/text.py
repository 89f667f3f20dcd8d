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
    from farfield.report.evidence_tables import printed_tables

    verdict = " ".join(each for each in scores["verdict"] if each not in scores["cautions"])  # those were warnings
    return "\n\n".join([wrapped(verdict), *map(plain, printed_tables(scores))])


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
