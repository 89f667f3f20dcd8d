"""The tables of a report, as plain text cells."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from farfield.report.statistics import LEVEL, Difference
from farfield.report.summary import Row, Summary, score_of
from farfield.study.records import SHIFT, RunResult

ONE_SEED = (
    "One seed has no spread: whether a difference is real or the luck of that seed cannot be known. Run --seeds 3."
)
SCORE_NAMES = {"dice": "Dice", "h95": "H95 (mm)", "avd": "AVD (%)", "recall": "Lesion recall", "f1": "Lesion F1"}


@dataclass
class Table:
    name: str  # of its files
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: int = 1  # the rest hold numbers
    headline: bool = True  # also printed in the terminal


def all_tables(summary: Summary) -> list[Table]:
    makers = (
        scores,
        differences,
        published,
        category_shift,
        sweeps,
        by_domain,
        all_metrics,
        validation,
        protocol,
        settings,
    )
    return [table for table in (make(summary) for make in makers) if table.rows]


def _columns(summary: Summary) -> dict[str, list[str]]:
    """Each held-out set, and their mean."""
    return {target: [target] for target in summary.targets} | ({"Mean": summary.targets} if summary.targets[1:] else {})


def _with_spread(summary: Summary, values: Sequence[float]) -> str:
    spread = f" ± {summary.number(float(np.std(values, ddof=1)))}" if len(values) > 1 else ""
    return summary.number(float(np.mean(values))) + spread if values else "–"


def _with_interval(summary: Summary, difference: Difference | None) -> str:
    if difference is None:
        return "–"
    interval = difference.interval and " [{}, {}]".format(*(summary.number(end, "+") for end in difference.interval))
    return summary.number(difference.mean, "+") + (interval or "")


def scores(summary: Summary) -> Table:
    columns, study, targets = _columns(summary), summary.study, summary.targets
    table = Table("scores", f"Held-out {summary.metric_name}", ["Method", *columns], [])
    with_paper = any(not np.isnan(summary.published(row, targets)) for row in summary.rows)
    table.header += ["Range"] * (len(targets) > 1) + ["Published"] * with_paper
    for row in summary.rows:
        cells = [row.label, *(_with_spread(summary, summary.by_seed(row, each)) for each in columns.values())]
        if len(targets) > 1:
            means = [summary.mean(row, [target]) for target in targets]
            cells.append(f"{summary.number(np.nanmin(means))} to {summary.number(np.nanmax(means))}")
        table.rows.append(cells + [summary.number(summary.published(row, targets))] * with_paper)

    values = study.provenance.settings.values
    length = f"{values['train.steps']} steps" if values["train.steps"] else f"{values['train.epochs']} epochs"
    sizes = {run.spec.target_name: _count(run, "test") for run in summary.results}
    tried = "; ".join(dict.fromkeys(f"{len(each.rows)} values of {each.setting}" for each in summary.sweeps))
    table.notes = [
        "Protocol: each column's domains are held out, and the others train. "
        f"Preset {study.provenance.settings.preset}: "
        f"{values['model.backbone']} (weights: {values['model.weights']}), {values['model.size']} pixels, {length} of "
        f"{values['train.batch_size']}, {values['optimizer.name']}. "
        f"Kept: {'; or '.join(dict.fromkeys(run.selection for run in summary.results))}.",
        f"Held-out samples: {', '.join(f'{target} {size:,}' for target, size in sizes.items())}. "
        f"Settings tried: {tried + '; otherwise ' if tried else ''}one for each row.",
        f"± is the standard deviation over up to {summary.most_seeds} seeds." if summary.most_seeds > 1 else ONE_SEED,
    ]
    if values["model.frozen"] and "dinov2" in values["model.backbone"]:
        table.notes.append("DINOv2 saw far more pictures in pretraining than the papers' ImageNet backbones did.")
    if study.modalities == ["T1"]:
        table.notes.append(
            "These scans are T1 only. Lesions show far better on FLAIR, so scores lie well below published ones."
        )
    if study.published and with_paper:
        table.notes.append(
            f"Published: {study.published.source}, under another protocol. {' '.join(study.published.differences)}"
        )
    elif study.published:
        table.notes.append(f"Beside {study.published.source}: {' '.join(study.published.differences)}")
    if missing := len(study.runs) - len(summary.results):
        table.notes.append(f"{missing} of {len(study.runs)} runs are not finished.")
    return table


def _count(run: RunResult, split: str) -> int:
    return max((score.n for score in run.scores if score.split == split), default=0)


def differences(summary: Summary) -> Table:
    columns = _columns(summary)
    rows = [
        [row.label, *(_with_interval(summary, summary.difference(row, other, each)) for each in columns.values())]
        for row in summary.rows
        if (other := summary.reference(row))
    ]
    note = f"Paired by seed and domain, with Student's {LEVEL:.0%} interval over seeds, for these domains only."
    notes = [note if summary.most_seeds > 1 else "Paired by domain. With one seed there is no interval."]
    return Table("differences", f"Difference from {summary.baseline}", ["Method", *columns], rows, notes)


def published(summary: Summary) -> Table:
    rows = [
        [
            row.label,
            name,
            _with_spread(summary, summary.by_seed(row, each)),
            summary.number(summary.published(row, each)),
        ]
        for row in summary.rows
        for name, each in _columns(summary).items()
        if not np.isnan(summary.published(row, each))
    ]
    notes = [f"Published: {paper.source}.", *paper.differences] if (paper := summary.study.published) else []
    header = ["Method", "Held out", "Here", "Published"]
    return Table("published", "Beside the paper", header, rows, notes, text_columns=2, headline=False)


def category_shift(summary: Summary) -> Table:
    def unshifted(row: Row) -> Row | None:
        return next((r for r in summary.rows if (r.method, r.conditions) == (row.method, row.without(SHIFT))), None)

    rows = [
        [
            row.label,
            name,
            _with_spread(summary, summary.by_seed(row, each)),
            _with_interval(summary, summary.difference(row, unshifted(row), each)),
            _with_interval(summary, summary.difference(row, summary.reference(row), each)),
        ]
        for row in summary.rows
        if SHIFT in row.conditions
        for name, each in _columns(summary).items()
    ]
    header = ["Method", "Held out", summary.metric_name.capitalize(), "Degraded accuracy", "Transfer gain"]
    note = (
        f"Degraded accuracy: minus the same method without the shift. Transfer gain: minus {summary.baseline} under it."
    )
    return Table("category-shift", "Category shift", header, rows, [note], text_columns=2)


def sweeps(summary: Summary) -> Table:
    rows = [
        [
            row.label,
            target,
            "picked" if row is sweep.pick([target]) else "",
            *(_with_spread(summary, summary.by_seed(row, [target], split)) for split in ("val", "test")),
        ]
        for sweep in summary.sweeps
        for target in summary.targets
        for row in sweep.rows
    ]
    header = ["Method", "Held out", "Choice", "Source validation", "Held-out score"]
    note = "Each held-out set's value is picked on its own sources' validation data, never on the held-out score."
    return Table("sweep", "Sweep", header, rows, [note], text_columns=3)


def by_domain(summary: Summary) -> Table:
    rows = [
        [
            row.label,
            target,
            domain,
            _with_spread(summary, [score_of(run, summary.metric, "test", domain) for run in runs]),
        ]
        for row in summary.rows
        for target in summary.targets
        if (runs := row.at(target)) and len(runs[0].spec.target) > 1
        for domain in runs[0].spec.target
    ]
    header = ["Method", "Held out", "Domain", summary.metric_name.capitalize()]
    return Table("domains", "Each domain of a held-out set", header, rows, ["Elsewhere their samples are pooled."], 3)


def all_metrics(summary: Summary) -> Table:
    metrics = list(dict.fromkeys(score.metric for run in summary.results for score in run.scores))

    def cell(runs: list[RunResult], metric: str) -> str:
        found = [
            each
            for run in runs
            for each in run.scores
            if (each.split, each.domain, each.metric) == ("test", "", metric)
        ]
        defined = [each.value for each in found if each.n]
        undefined = sum(_count(run, "test") for run in runs) - sum(each.n for each in found)
        mean = f"{np.mean(defined):.{1 if metric in ('h95', 'avd') else 3}f}" if defined else "–"
        return f"{mean} ({undefined} undefined)" if undefined else mean

    rows = [
        [row.label, target, *(cell(row.at(target), metric) for metric in metrics)]
        for row in summary.rows
        for target in summary.targets
        if row.at(target) and len(metrics) > 1
    ]
    header = ["Method", "Held out", *(SCORE_NAMES.get(metric, metric) for metric in metrics)]
    notes = [
        "Means over subjects and seeds. H95 is undefined where either mask is empty, and AVD where the reference is."
    ]
    challenge = "h95" in metrics
    return Table("metrics", "All held-out scores", header, rows, notes if challenge else [], 2, headline=challenge)


def validation(summary: Summary) -> Table:
    columns = _columns(summary)
    rows = [
        [row.label, *(_with_spread(summary, summary.by_seed(row, each, "val")) for each in columns.values())]
        for row in summary.rows
    ]
    note = "The sources' own validation data, when the column's domains are held out. It chose the checkpoint."
    return Table(
        "validation", f"Source validation {summary.metric_name}", ["Method", *columns], rows, [note], headline=False
    )


def protocol(summary: Summary) -> Table:
    def listed(values: Sequence[object]) -> str:
        return ", ".join(dict.fromkeys(map(str, values)))

    rows = [
        [
            row.label,
            target,
            listed(runs[0].spec.sources),
            listed([run.train_samples for run in runs]),
            *(listed([_count(run, split) for run in runs]) for split in ("val", "test")),
            ", ".join(str(run.chosen_step) for run in runs),
            f"{np.mean([run.unfamiliar.get('test', np.nan) for run in runs]):.0%}".replace("nan%", "–"),
        ]
        for row in summary.rows
        for target in summary.targets
        if (runs := row.at(target))
    ]
    header = ["Method", "Held out", "Sources", "Train", "Validation", "Test", "Kept step by seed", "Unfamiliar"]
    note = "Unfamiliar: the share of held-out samples that `predict` would warn of."
    return Table("protocol", "Samples and checkpoints", header, rows, [note], text_columns=3, headline=False)


def settings(summary: Summary) -> Table:
    sections: dict[str, list[str]] = {}
    for key, value in summary.study.provenance.settings.values.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, []).append(f"{name}={value}")
    rows = [[section, ", ".join(values)] for section, values in sections.items()]
    note = "A row's own conditions stand in its name, and each run's run.json has all its values."
    return Table("settings", "Settings", ["Section", "Values"], rows, [note], text_columns=2, headline=False)
