"""Finished runs arranged as rows (a method under some conditions) by held-out set and seed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from farfield.report.statistics import LEVEL, Difference, paired_difference
from farfield.study.records import RUN_FILE, SHIFT, RunRecord, RunResult, StudyRecord, variant_name


def score_of(run: RunResult, metric: str, split: str = "test", domain: str = "") -> float:
    matches = (each.value for each in run.scores if (each.split, each.domain, each.metric) == (split, domain, metric))
    return next(matches, float("nan"))


@dataclass(eq=False)
class Row:
    method: str
    conditions: dict[str, str]
    swept: str | None = None
    runs: dict[tuple[str, int], RunResult] = field(default_factory=dict)  # by held-out set and seed

    @property
    def label(self) -> str:
        return f"{self.method} ({variant_name(self.conditions)})" if self.conditions else self.method

    def at(self, target: str) -> list[RunResult]:
        return [run for (name, _), run in self.runs.items() if name == target]

    def seeds(self, targets: Sequence[str]) -> list[int]:
        """Those that are finished for every one of the targets."""
        return sorted({seed for _, seed in self.runs if all((target, seed) in self.runs for target in targets)})

    def without(self, condition: str | None) -> dict[str, str]:
        return {name: value for name, value in self.conditions.items() if name != condition}


@dataclass
class Sweep:
    """One method's rows over a swept setting."""

    setting: str
    rows: list[Row]

    def pick(self, targets: Sequence[str]) -> Row | None:
        """The value with the best source validation. Held-out scores have no say."""
        scores = {
            row: np.mean([score_of(run, run.metric, "val") for target in targets for run in row.at(target)])
            for row in self.rows
            if row.seeds(targets)
        }
        return max((row for row in scores if not np.isnan(scores[row])), key=scores.__getitem__, default=None)

    def picked_row(self, targets: Sequence[str]) -> Row:
        """Each held-out set under the value that its own sources pick: other folds validate on its domain."""
        row = Row(self.rows[0].method, self.rows[0].conditions | {self.setting: "picked"}, self.setting)
        for target in targets:
            if picked := self.pick([target]):
                row.runs |= {(target, run.spec.seed): run for run in picked.at(target)}
        return row


class Summary:
    def __init__(self, folder: Path, study: StudyRecord, results: Sequence[RunResult], baseline: str) -> None:
        self.folder, self.study, self.results, self.baseline = folder, study, results, baseline
        self.targets = list(dict.fromkeys(run.spec.target_name for run in results))
        metrics = [run.metric for run in results]
        self.metric = "balanced_accuracy" if "balanced_accuracy" in metrics else metrics[0]
        rows: dict[tuple[str, str], Row] = {}
        for run in results:
            spec = run.spec
            row = rows.setdefault((spec.method, spec.variant), Row(spec.method, spec.conditions, spec.swept))
            row.runs[spec.target_name, spec.seed] = run
        self.rows = list(rows.values())
        sweeps: dict[tuple[str, str, str], Sweep] = {}
        for row in self.rows:
            if row.swept:
                key = row.method, row.swept, variant_name(row.without(row.swept))
                sweeps.setdefault(key, Sweep(row.swept, [])).rows.append(row)
        self.sweeps = list(sweeps.values())

    @property
    def unit(self) -> float:
        return 1 if self.metric == "dice" else 100

    @property
    def metric_name(self) -> str:
        return "Dice" if self.metric == "dice" else f"{self.metric.replace('_', ' ')} (%)"

    @property
    def most_seeds(self) -> int:
        return max(len(row.at(target)) for row in self.rows for target in self.targets)

    def number(self, fraction: float, sign: str = "") -> str:
        return "–" if np.isnan(fraction) else f"{fraction * self.unit:{sign}.{3 if self.unit == 1 else 1}f}"

    def record(self, run: RunResult) -> RunRecord:
        return RunRecord.read(self.folder / run.spec.folder / RUN_FILE)

    def by_seed(self, row: Row, targets: Sequence[str], split: str = "test") -> list[float]:
        """For each seed, the mean over the targets."""
        return [float(np.mean(self._scores(row, targets, seed, split))) for seed in row.seeds(targets)]

    def mean(self, row: Row, targets: Sequence[str], split: str = "test") -> float:
        return float(np.mean(self.by_seed(row, targets, split) or [np.nan]))

    def _scores(self, row: Row, targets: Sequence[str], seed: int, split: str = "test") -> list[float]:
        return [score_of(row.runs[target, seed], self.metric, split) for target in targets]

    def reference(self, row: Row, method: str | None = None) -> Row | None:
        """The baseline's row under the same conditions, as far as they apply to it."""
        fitting = [
            each
            for each in self.rows
            if each.method == (method or self.baseline)
            and each is not row
            and each.conditions.items() <= row.conditions.items()
            and each.conditions.get(SHIFT) == row.conditions.get(SHIFT)
        ]
        return max(fitting, key=lambda each: len(each.conditions), default=None)

    def difference(
        self, row: Row, other: Row | None, targets: Sequence[str], level: float = LEVEL
    ) -> Difference | None:
        seeds = sorted(set(row.seeds(targets)) & set(other.seeds(targets))) if other else []
        if other is None or not seeds:
            return None
        ours, theirs = ([self._scores(each, targets, seed) for seed in seeds] for each in (row, other))
        return paired_difference(ours, theirs, level)

    def published(self, row: Row, targets: Sequence[str]) -> float:
        paper = self.study.published
        for each in paper.rows if paper else ():
            if paper and (each.method, each.conditions) == (row.method, row.conditions):
                if "" in each.scores and set(targets) == set(paper.targets):
                    return each.scores[""]
                return float(np.mean([each.scores.get(target, np.nan) for target in targets]))
        return float("nan")
