"""The tables of a benchmark, as plain text cells."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from farfield.core.assignments import assignment, by_section
from farfield.display.tables import Table
from farfield.metrics.intervals import LEVEL
from farfield.metrics.metric import METRICS
from farfield.report.claims import claims
from farfield.report.mask_words import DETAILS
from farfield.report.notes import failure_notes, protocol_notes
from farfield.report.results import Results, samples_in
from farfield.study.comparison import RULE, Row
from farfield.study.records import SHIFT, RunResult, without
from farfield.study.selection_rules import score_of

WMH_TITLES = {name: DETAILS[name].format(unit="mm") for name in ("h95", "avd", "recall", "f1")}
WMH_NOTE = "Means over subjects and seeds. H95 is undefined where either mask is empty, and AVD where the reference is."
SEEN = (
    "These figures have seen the held-out domain: they overstate what a new site would give, and are never recommended."
)


def all_tables(results: Results) -> list[Table]:
    if not results.runs:
        return [scores(results), settings(results)]
    makers = [scores, differences, claims, published, category_shift, searches, sweeps]
    makers += [by_domain, all_metrics, validation, left_out, protocol, settings]
    tables = [make(results) for make in makers] + (oracle_tables(results.oracle) if results.oracle else [])
    return [table for table in tables if table.rows]


def _by_target(
    results: Results, rows: Iterable[Row], cell: Callable[[Row, Sequence[str]], str]
) -> tuple[list[str], list[list[str]]]:
    """The header and the lines of a table with one column for each held-out set, and one for their mean."""
    header = ["Algorithm" if results.study.protocol else "Method", *results.columns(results.rows[0])]
    return header, [[row.label, *(cell(row, each) for each in results.columns(row).values())] for row in rows]


def _score(results: Results, row: Row, targets: Sequence[str]) -> str:
    values, failed = results.by_seed(row, targets), sum(spec.target_name in targets for spec in row.failed)
    if failed and not values:
        return "failed" if len(targets) == 1 else "–"
    if values and results.study.protocol and targets[1:]:  # DomainBed's average has no error
        values = [float(np.mean(values))]
    return results.with_spread(values) + (f" ({failed} failed)" if failed else "")


def _heading(name: str) -> str:
    return name[0].upper() + name[1:]


def scores(results: Results) -> Table:
    header, lines = _by_target(results, results.rows, partial(_score, results))
    if len(results.targets) > 1 and not results.study.protocol:
        header.append("Range")
        for row, line in zip(results.rows, lines, strict=True):
            means = [results.mean(row, [target]) for target in results.targets if row.at(target)]
            line.append(f"{results.number(min(means))} to {results.number(max(means))}" if means else "–")
    papers = [results.published(row, results.targets_of(row)) for row in results.rows]
    if with_paper := not np.isnan(papers).all():
        header.append("Published")
        lines = [[*line, results.number(paper)] for line, paper in zip(lines, papers, strict=True)]
    notes = failure_notes(results) + (protocol_notes(results, with_paper) if results.runs else [])
    return Table("scores", f"Held-out {results.metric_name}", header, lines, notes)


def _difference(results: Results, row: Row, targets: Sequence[str]) -> str:
    return results.with_interval(results.difference(row, results.reference(row), targets))


def differences(results: Results) -> Table:
    cells = _by_target(results, filter(results.reference, results.rows), partial(_difference, results))
    note = f"Paired by seed and domain, with Student's {LEVEL:.0%} interval over seeds, for these domains only."
    notes = [note if results.most_seeds > 1 else "Paired by domain. With one seed there is no interval."]
    return Table("differences", f"Difference from {results.baseline}", *cells, notes)


def validation(results: Results) -> Table:
    cells = _by_target(results, results.rows, partial(results.cell, split="val"))
    note = "The sources' own validation data, when the column's domains are held out. It chose the checkpoint."
    return Table("validation", f"Source validation {results.metric_name}", *cells, [note], headline=False)


def left_out(results: Results) -> Table:
    rows = results.rows if results.rule.name == "left-out" else []
    cells = _by_target(results, rows, partial(results.cell, split=RULE))
    note = "The mean over runs that each leave one source out and are scored on it. None sees the column's domains."
    return Table("left-out", f"Left-out sources' {results.metric_name}", *cells, [note], headline=False)


def oracle_tables(oracle: Results) -> list[Table]:
    how = "Settings are picked by the very scores that stand here; checkpoints by source validation."
    if any(run.oracle for run in oracle.runs):
        how = "Settings are picked on a part of the held-out domain that is kept aside. Scores are the last step's."
    title = f"Oracle: held-out {oracle.metric_name}, having seen the held-out domain"
    picks = [
        replace(each, name=f"oracle-{each.name}", title=f"Oracle: {each.title.lower()}", notes=[SEEN], headline=False)
        for each in (searches(oracle), sweeps(oracle))
    ]
    return [Table("oracle", title, *_by_target(oracle, oracle.rows, partial(_score, oracle)), [SEEN, how]), *picks]


def published(results: Results) -> Table:
    lines = [
        [row.label, name, results.cell(row, each), results.number(paper)]
        for row in results.rows
        for name, each in results.columns(row).items()
        if not np.isnan(paper := results.published(row, each))
    ]
    source = results.study.published and results.study.published.source
    note = f"Published: {source}. The table of held-out scores says how its protocol differs."
    header = ["Method", "Held out", "Here", "Published"]
    return Table("published", "Beside the paper", header, lines, [note], text_columns=2, headline=False)


def category_shift(results: Results) -> Table:
    def degraded(row: Row, targets: Sequence[str]) -> str:
        unshifted = (
            r for r in results.rows if (r.method, r.conditions) == (row.method, without(row.conditions, SHIFT))
        )
        return results.with_interval(results.difference(row, next(unshifted, None), targets))

    lines = [
        [row.label, name, results.cell(row, each), degraded(row, each), _difference(results, row, each)]
        for row in results.rows
        if SHIFT in row.conditions
        for name, each in results.columns(row).items()
    ]
    header = ["Method", "Held out", _heading(results.metric_name), "Degraded accuracy", "Transfer gain"]
    note = (
        f"Degraded accuracy: minus the same method without the shift. Transfer gain: minus {results.baseline} under it."
    )
    return Table("category-shift", "Category shift", header, lines, [note], text_columns=2)


def searches(results: Results) -> Table:
    lines = [
        [row.label, target, str(run.spec.seed), str(run.spec.trial), _drawn(run)]
        + [results.number(results.score(run, split)) for split in (RULE, "test")]
        for row, target, runs in _finished(results, results.searches)
        for run in sorted(runs, key=lambda run: run.spec.seed)
    ]
    header = ["Method", "Held out", "Seed", "Trial", "Settings", _heading(results.rule.words), "Held-out score"]
    note = f"Each seed draws its own trials. {_how_picked(results)}"
    note += " In results.csv, trial K has the variant trial=K, and trial 0 has none."
    return Table("search", "Chosen settings", header, lines, [note], text_columns=5)


def _drawn(run: RunResult) -> str:
    values = (f"{key}={value:g}" if type(value) is float else f"{key}={value}" for key, value in run.spec.drawn.items())
    return ", ".join(values) or "the defaults"


def sweeps(results: Results) -> Table:
    lines = [
        [row.label, target, "picked" if row is sweep.pick([target]) else ""]
        + [results.cell(row, [target], split) for split in (RULE, "test")]
        for sweep in results.sweeps.values()
        for target in results.targets_of(sweep.rows[0])
        for row in sweep.rows
    ]
    header = ["Method", "Held out", "Choice", _heading(results.rule.words), "Held-out score"]
    return Table("sweep", "Sweep", header, lines, [f"Each held-out set has its own pick. {_how_picked(results)}"], 3)


def _how_picked(results: Results) -> str:
    blind = "" if results.rule.name == "oracle" else ", never on the held-out score"
    return f"The pick is made on {results.rule.words}{blind}. Of equals, or without such a score, the first is taken."


def _finished(results: Results, rows: Iterable[Row]) -> list[tuple[Row, str, list[RunResult]]]:
    """Each row and held-out set that has runs, with those."""
    return [(row, target, runs) for row in rows for target in results.targets if (runs := row.at(target))]


def by_domain(results: Results) -> Table:
    lines = [
        [row.label, target, domain, results.with_spread([score_of(run, results.metric, domain=domain) for run in runs])]
        for row, target, runs in _finished(results, results.rows)
        if len(runs[0].spec.target) > 1
        for domain in runs[0].spec.target
    ]
    header = ["Method", "Held out", "Domain", _heading(results.metric_name)]
    return Table("domains", "Each domain of a held-out set", header, lines, ["Elsewhere their samples are pooled."], 3)


def all_metrics(results: Results) -> Table:
    """Of the scores for each class, which are named `<score>/<class>`, only those of the main metric."""
    every = dict.fromkeys(score.metric for run in results.runs for score in run.scores)
    by_class = [name for name in every if name.startswith(f"{results.metric.name}/")]
    names = [name for name in every if "/" not in name] + (by_class if len(by_class) > 1 else [])

    def cell(runs: list[RunResult], name: str) -> str:
        found = [e for run in runs for e in run.scores if (e.split, e.domain, e.metric) == ("test", "", name)]
        defined = [each.value for each in found if each.n]
        undefined = sum(samples_in(run, "test") for run in runs) - sum(each.n for each in found)
        decimals = 1 if name in ("h95", "avd") else max(3, results.decimals)
        mean = f"{np.mean(defined):.{decimals}f}" if defined else "–"
        return f"{mean} ({undefined} undefined)" if undefined else mean

    lines = [
        [row.label, target, *(cell(runs, name) for name in names)]
        for row, target, runs in _finished(results, results.rows)
        if len(names) > 1
    ]
    titles = WMH_TITLES | {name: _heading(metric.title) for name, metric in METRICS.items()}
    header, notes = ["Method", "Held out", *map(titles.get, names, names)], [WMH_NOTE] if "h95" in names else []
    return Table("metrics", "All held-out scores", header, lines, notes, text_columns=2, headline=bool(notes))


def protocol(results: Results) -> Table:
    def listed(values: Sequence[object]) -> str:
        return ", ".join(dict.fromkeys(map(str, values)))

    lines = [
        [
            row.label,
            target,
            listed(runs[0].spec.sources),
            listed([run.train_samples for run in runs]),
            *(listed([samples_in(run, split) for run in runs]) for split in ("val", "test")),
            ", ".join(str(run.chosen_step) for run in runs),
            f"{np.mean([run.unfamiliar.get('test', np.nan) for run in runs]):.0%}".replace("nan%", "–"),
        ]
        for row, target, runs in _finished(results, results.trained_rows)
    ]
    header = ["Method", "Held out", "Sources", "Train", "Validation", "Test", "Kept step by seed", "Unfamiliar"]
    note = "Unfamiliar: the share of held-out samples that the model would warn of."
    return Table("protocol", "Samples and checkpoints", header, lines, [note], text_columns=3, headline=False)


def settings(results: Results) -> Table:
    values = results.study.provenance.settings.values
    rows = [[section, ", ".join(map(assignment, own, own.values()))] for section, own in by_section(values).items()]
    note = "A row's conditions and a search's draws replace these. Each run's run.json has all its values."
    if values.get("model.planned"):
        note = f"The plan that each run draws from its sources replaces many of these. {note}"
    return Table("settings", "Settings", ["Section", "Values"], rows, [note], text_columns=2, headline=False)
