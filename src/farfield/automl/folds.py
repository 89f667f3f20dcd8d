"""Fitting candidates without a part of the samples, and scoring them on that part."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from farfield.automl.entrant import TRIED_SAMPLES, Entrant
from farfield.automl.plan import Members
from farfield.automl.pool import Fold
from farfield.core.console import progress
from farfield.data.cache import CachedSample
from farfield.metrics.metric import METRICS
from farfield.models.network import Network
from farfield.models.predictor import PredictorOutput
from farfield.tasks import Task
from farfield.tasks.outcomes import Outcome
from farfield.tasks.steps import Step

TRIED_INPUTS = 1000  # large scans are tried on fewer samples, or that would take longer than the fold's training


@dataclass
class Evidence:
    """What the folds of some candidates showed."""

    columns: dict[Members, list[Outcome]] = field(default_factory=lambda: defaultdict(list))
    after_step: dict[str, list[Outcome]] = field(default_factory=lambda: defaultdict(list))  # by the step's kind
    step_gains: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # at each fold
    examples: dict[str, bytes] = field(default_factory=dict)  # only a fold's own networks can draw on its samples

    def add(self, entrant: Entrant, fold: Fold, networks: Mapping[str, Network], teams: Iterable[Members]) -> None:
        """Score these teams of a fold's networks, of which the first has all."""
        entries, teams = [entrant.entries[place] for place in fold.score], list(teams)
        task = entrant.task.with_features_of(list(networks.values()), entrant.runner.device.where)
        answers = (task.geometry.apply_to_cached(task.predictor([each]).eval(), entries) for each in networks.values())
        # A step that only changes an answer is tried on every sample, where the answers are whole in memory.
        steps = [] if task is entrant.task else task.calibrator.optional_steps()
        changed = {step.kind: _with(task, step) for step in steps if not step.looks_again}
        for entry, *outputs in progress(zip(entries, *answers, strict=True), f"Scoring {fold.name}", len(entries)):
            # A scan's slices come one at a time, and only a network that stands alone answers for those.
            own = dict(zip(networks, outputs if task is entrant.task else map(list, outputs), strict=True))
            named = entry if fold.sites else replace(entry, sample=replace(entry.sample, domain=fold.name))
            judged = [(self.columns[team], task, team) for team in teams]
            for column, judge, team in judged + [(self.after_step[kind], changed[kind], teams[0]) for kind in changed]:
                means = map(_mean, zip(*(own[name] for name in team), strict=True))
                column.append(judge.judge(named, means, slice(None), True))

    def try_steps(self, entrant: Entrant, fold: Fold, networks: Mapping[str, Network], metric: str, folds: int) -> None:
        """Note what each step that may follow the networks gains in the fold that was added last."""
        task, entries = entrant.task, [entrant.entries[place] for place in fold.score]
        plain = self.columns[tuple(networks)][-len(entries) :]
        for step in task.calibrator.optional_steps():
            if not (outcomes := self.after_step.get(step.kind, [])[-len(entries) :]):
                changed, some = _with(task, step), _few(task, entries, TRIED_SAMPLES // folds)
                outcomes = list(changed.assess(changed.predictor(list(networks.values())).eval(), some, thorough=False))
            gain = task.score(outcomes, metric) - task.score(plain[: len(outcomes)], metric)
            self.step_gains[step.kind].append(METRICS[metric].sign * gain)

    def draw(self, entrant: Entrant, fold: Fold, networks: Mapping[str, Network], most: int) -> None:
        """Add pictures of the answers in the fold that was added last, until there are `most`."""
        task, entries = entrant.task, [entrant.entries[place] for place in fold.score]
        if (room := most - len(self.examples)) > 0:
            predictor, outcomes = task.predictor(list(networks.values())).eval(), self.columns[tuple(networks)]
            self.examples |= task.output.examples(predictor, entries, outcomes[-len(entries) :], room)


def teams_of(names: Members) -> list[Members]:
    """The averages that the page shows: all of them, each alone, and each start of the list."""
    return list(
        dict.fromkeys([names, *((name,) for name in names), *(names[:count] for count in range(2, len(names)))])
    )


def _with(task: Task, step: Step) -> Task:
    return type(task)(task.classes, task.preprocessing, [*task.steps, step])


def _mean(outputs: Sequence[PredictorOutput]) -> PredictorOutput:
    """Average the networks' outputs. The features are dropped, as they would fill the memory."""
    probabilities = torch.stack([each.probabilities for each in outputs]).mean(0)
    return PredictorOutput(probabilities, torch.zeros(0), torch.zeros(0))


def _few(task: Task, entries: list[CachedSample], count: int) -> list[CachedSample]:
    some = entries[: max(task.least_validation, count)]
    while len(some) > task.least_validation and task.geometry.count_inputs(some) > TRIED_INPUTS:
        some.pop()
    return some
