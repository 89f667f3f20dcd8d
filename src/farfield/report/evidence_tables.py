"""What `evaluate` returned, as sentences and tables. The terminal and the page show the same ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from farfield.core.errors import abridge
from farfield.data.dataset import ONLY_DOMAIN
from farfield.display.tables import Table
from farfield.evidence.comparison import LEAST_PATIENTS, Difference
from farfield.metrics.detection import SHARES
from farfield.metrics.metric import METRICS, Estimate
from farfield.report.mask_words import DETAILS, MEANINGS

Scores = Mapping[str, Any]
POOLED = "all samples pooled"
TOO_FEW = "too few cases to tell"


def capital(title: str) -> str:
    return title[0].upper() + title[1:]


def _parts(scores: Scores) -> list[tuple[str, Scores]]:
    sites = [("all samples" if site == ONLY_DOMAIN else site, each) for site, each in scores["domains"].items()]
    return [*sites, (POOLED, scores)] if len(sites) > 1 else sites


def printed_tables(scores: Scores) -> list[Table]:
    """Return the tables that a terminal or a notebook shows."""
    return [*_score_tables(scores), *main_tables(scores), *group_table(scores)]


def _score_tables(scores: Scores) -> list[Table]:
    """Return a table of the sites, and for a segmenter one of the classes, whose scores are named `<score>/<class>`."""
    names = [name for name, value in scores.items() if isinstance(value, float | None) and name not in SHARES]
    metrics = [name for name in names if "/" not in name]
    by_class = [name.split("/", 1) for name in names if "/" in name]
    unit = "mm" if any(kind == "ml" for kind, _ in by_class) else "pixels"

    def cell(figures: Scores, name: str) -> str:
        if (value := figures[name]) is None:
            return "–"
        kind = name.split("/")[0]
        text = METRICS[kind].text(value) if kind in METRICS else f"{value:,.{(abs(value) < 100) + (abs(value) < 10)}f}"
        return f"{text} (n = {figures['n'] - count:,})" if (count := figures["undefined"].get(name)) else text

    def table(name: str, title: str, first: list[str], metrics: list[str], rows: list[list[str]]) -> Table:
        known = {key: each.title for key, each in METRICS.items()}
        known |= {key: each.format(unit=unit) for key, each in DETAILS.items()}
        titles = [capital(known.get(each, each.replace("_", " "))) for each in metrics]
        fewer = any("(n = " in each for row in rows for each in row[2:])
        notes = ["Where n is given, the score is undefined for the other samples, as for two empty masks."] * fewer
        notes += [MEANINGS[each].format(unit=unit) for each in metrics if each in MEANINGS]
        return Table(name, title, [*first, *titles], rows, notes, text_columns=2)

    parts, main = _parts(scores), scores["estimate"]["metric"]
    metrics.remove(main)
    rows = [
        [name, str(Estimate(**each["estimate"])), *(cell(each, metric) for metric in metrics)] for name, each in parts
    ]
    tables = [table("scores", "Scores", ["Site"], [main, *metrics], rows)]
    if by_class:
        metrics, classes = (list(dict.fromkeys(column)) for column in zip(*by_class, strict=True))
        rows = [
            [name, domain, *(cell(each, f"{metric}/{name}") for metric in metrics)]
            for name in classes
            for domain, each in parts
        ]
        tables.append(table("classes", "Each class", ["Class", "Site"], metrics, rows))
    return tables


def main_tables(scores: Scores) -> list[Table]:
    return [*_operating_table(scores), *_patient_table(scores), *_comparison_tables(scores)]


def _operating_table(scores: Scores) -> list[Table]:
    """A row for each site, or where there are several things to find, for each of them."""
    if not (point := scores.get("operating_point")):
        return []
    (name, only), several = next(iter(point.items())), len(point) > 1
    rows = point.items() if several else [(site, each["operating_point"][name]) for site, each in _parts(scores)]
    header = ["Label" if several else "Site", "Sensitivity", "Specificity", "PPV", "NPV"]
    cells = [[row, *(Estimate(**each[share]).brief for share in SHARES)] for row, each in rows]
    if only["promised"]:
        header.append(f"Aim of {100 * only['promised']:g}%")
        cells = [[*row, each["promise"]] for row, (_, each) in zip(cells, rows, strict=True)]
    at = "by its own decisions" if only["threshold"] is None else f"at a threshold of {only['threshold']:.3g}"
    title = "How often is each label's answer right?" if several else f"How well is {name} found {at}?"
    note = (
        "Sensitivity is the share of the true cases that are found. Specificity is the share of the other samples "
        "that are rightly called negative. PPV is the share of the positive answers that are right, and NPV is the "
        "share of the negative answers that are right. PPV and NPV hold only where cases are as common as here."
    )
    promise = "The aim is held or broken where the whole interval says so, and otherwise reached or missed."
    return [Table("operating", title, header, cells, [note, *([promise] if only["promised"] else [])])]


def _patient_table(scores: Scores) -> list[Table]:
    if not (found := scores.get("by_patient")):
        return []
    estimates = [Estimate(**each) for each in found["scores"].values()]
    note = (
        "Each patient has one true answer, and gets the mean of their samples' probabilities or numbers."
        if found["averaged"]
        else "Each patient has one vote, which their samples share, so one with many samples counts no more."
    )
    rows = [[capital(each.title), f"{each.patients:,}", each.brief] for each in estimates]
    return [Table("patients", "How good is it by patient?", ["Score", "Patients", "Value"], rows, [note])]


def group_table(scores: Scores) -> list[Table]:
    rows: dict[tuple[str, str], list[str]] = {}
    if not (groups := scores.get("groups")):
        return []
    for each in groups:
        text = Estimate(**{name: each[name] for name in Estimate.model_fields}).brief
        row = rows.setdefault(
            (each["by"], each["group"]), [each["by"], each["group"], f"{each['n']:,}", f"{each['patients']:,}"]
        )
        row.append(f"{each['gap']}: {text}" if each["gap"] else text)
    titles = [capital(METRICS[name].title) for name in dict.fromkeys(each["metric"] for each in groups)]
    note = (
        "A group is marked as better or worse than the other samples only if the gap survives the number of "
        "comparisons in this table. That does not tell its cause: groups may also differ in their sites or cases."
    )
    lines = [["Column", "Group", "Samples", "Patients", *titles], *rows.values()]
    if all(each["patients"] == each["n"] for each in groups):  # as when the data names no patients
        lines = [[*line[:3], *line[4:]] for line in lines]
    return [Table("groups", "How good is it in each group?", lines[0], lines[1:], [note], text_columns=2)]


def gaps_in_words(groups: Sequence[Scores]) -> list[str]:
    """A column of two groups has one gap, which is told from the side of the worse one."""
    worse = {each["by"] for each in groups if each["gap"] == "worse"}
    gaps = [
        f"its {METRICS[each['metric']].title} is {each['gap']} where {each['by']} is {each['group']}"
        for each in groups
        if each["gap"] == "worse" or (each["gap"] and each["by"] not in worse)
    ]
    if gaps:
        return [f"The groups differ by more than chance: {abridge(gaps, 4)}."]
    return ["No gap between the groups is shown, which does not prove that there is none."] if groups else []


def _gain(difference: Difference) -> str:
    if math.isnan(difference.value):
        return "–"
    metric, numbers = METRICS[difference.metric], (difference.value, difference.low, difference.high)
    value, low, high = (
        metric.points(each, "+") if metric.in_percent else format(each, "+.3f" if metric.perfect else "+.3g")
        for each in numbers
    )
    value += " points" * metric.in_percent
    # Where all samples differ alike, resampling them gives no width, which would read as certainty.
    return f"{value} ({low} to {high})" if difference.low < difference.high else value


def differences_in_words(differences: Sequence[Difference], other: str) -> str:
    """The first is that of the main score, which can hide that cases found were traded for false alarms."""

    def both(each: Difference) -> str:
        return " against ".join(map(METRICS[each.metric].text, (each.ours, each.theirs)))

    main, *rest = differences
    verdict = f"{main.shown} than" if main.shown else "not shown to differ from"
    text = (
        f"Its {METRICS[main.metric].title} is {verdict} that of {other}: on the same {main.n:,} samples it is "
        f"{both(main)}, a difference of {_gain(main)}."
    )
    if main.rests_on_few:
        text += " The two differ on too few patients to trust that interval."
    if further := [f"its {METRICS[e.metric].title} is {e.shown} ({both(e)})" for e in rest if e.shown]:
        text += f" {capital(', and '.join(further))}."
    return text


def _comparison_tables(scores: Scores) -> list[Table]:
    if "difference" not in scores:
        return []
    sites = [(site, each["difference"]) for site, each in _parts(scores) if "difference" in each]
    found = [(site, Difference(**each)) for site, each in sites]
    found += [(sites[-1][0], Difference(**each)) for each in list(scores["differences"].values())[1:]]
    rows = [
        [
            site,
            METRICS[e.metric].title,
            f"{e.n:,}",
            *map(METRICS[e.metric].text, (e.ours, e.theirs)),
            _gain(e),
            e.shown or (TOO_FEW if e.rests_on_few else "not shown to differ"),
        ]
        for site, e in found
    ]
    note = (
        "Both answered for the same samples. The difference is this one's score less the other's, with its 95% "
        "interval over patients. Each row stands alone, so among many rows one may differ by chance."
    )
    few = (
        f"Where it says '{TOO_FEW}', the two differ on under {LEAST_PATIENTS} patients, and the interval is too narrow."
    )
    notes = [note, few] if any(each.rests_on_few for _, each in found) else [note]
    header = ["Site", "Score", "Samples", "This", "Other", "Difference", "This is"]
    tables = [Table("differences", f"Is it better than {scores['against']}?", header, rows, notes, text_columns=2)]
    if worst := scores["disagreements"]:
        columns = {"path": "Sample", "reference": "Reference", "answer": "This", "other": "Other"}
        keys = [key for key in columns if worst[0][key]]
        cells = [[each[key] for key in keys] for each in worst]
        tables.append(
            Table(
                "disagreements",
                "Where do the two disagree most?",
                [columns[key] for key in keys],
                cells,
                text_columns=4,
            )
        )
    return tables
