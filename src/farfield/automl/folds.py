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

TRIED_INPUTS = 1000  # large scans are tried on fewer samples, or that would take longer than the fold's training
TRIED_ON_THE_BANK = 10  # times as many samples, for a step that needs no further pass through a backbone


@dataclass
class Evidence:
    """What the folds of some candidates showed."""

    columns: dict[Members, list[Outcome]] = field(default_factory=lambda: defaultdict(list))
    step_gains: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # at each fold, by kind
    examples: dict[str, bytes] = field(default_factory=dict)  # only a fold's own networks can draw on its samples

    def add(self, entrant: Entrant, fold: Fold, networks: Mapping[str, Network], teams: Iterable[Members]) -> None:
        """Score these teams of a fold's networks. Each network answers once, however many teams it is in."""
        entries, teams = [entrant.entries[place] for place in fold.score], list(teams)
        task = entrant.task.with_features_of(list(networks.values()), entrant.runner.device.where)
        answers = (task.geometry.apply_to_cached(task.predictor([each]).eval(), entries) for each in networks.values())
        for entry, *outputs in progress(zip(entries, *answers, strict=True), f"Scoring {fold.name}", len(entries)):
            # A scan's slices come one at a time, and only a network that stands alone answers for those.
            own = dict(zip(networks, outputs if len(outputs) == 1 else map(list, outputs), strict=True))
            named = entry if fold.sites else replace(entry, sample=replace(entry.sample, domain=fold.name))
            for team in teams:
                means = map(_mean, zip(*(own[name] for name in team), strict=True))
                self.columns[team].append(task.judge(named, means, slice(None), True))

    def try_steps(self, entrant: Entrant, fold: Fold, networks: Mapping[str, Network], metric: str, folds: int) -> None:
        """Note what each step that may follow the networks gains, on a few samples of the fold that was added last."""
        task, entries = entrant.task, [entrant.entries[place] for place in fold.score]
        plain, members = self.columns[tuple(networks)][-len(entries) :], list(networks.values())
        for step in task.calibrator.optional_steps():
            changed = type(task)(task.classes, task.preprocessing, [*task.steps, step])
            stored = changed.with_features_of(members, entrant.runner.device.where)
            some = _few(task, entries, TRIED_SAMPLES * (1 if stored is changed else TRIED_ON_THE_BANK) // folds)
            outcomes = list(stored.assess(changed.predictor(members).eval(), some, thorough=False))
            gain = task.score(outcomes, metric) - task.score(plain[: len(some)], metric)
            self.step_gains[step.kind].append(METRICS[metric].sign * gain)

    def draw(self, entrant: Entrant, fold: Fold, networks: Mapping[str, Network], most: int) -> None:
        """Add pictures of the answers in the fold that was added last, until there are `most`."""
        task, entries = entrant.task, [entrant.entries[place] for place in fold.score]
        if (room := most - len(self.examples)) > 0:
            predictor, outcomes = task.predictor(list(networks.values())).eval(), self.columns[tuple(networks)]
            self.examples |= task.output.examples(predictor, entries, outcomes[-len(entries) :], room)


def teams_of(names: Members) -> list[Members]:
    """All of them, each alone, each start of the list, and all but one."""
    others = (tuple(each for each in names if each != name) for name in names)
    starts = (names[:count] for count in range(2, len(names)))
    return list(dict.fromkeys(filter(None, [names, *((name,) for name in names), *starts, *others])))


def _mean(outputs: Sequence[PredictorOutput]) -> PredictorOutput:
    """Without the features, which would fill the memory."""
    probabilities = torch.stack([each.probabilities for each in outputs]).mean(0)
    return PredictorOutput(probabilities, torch.zeros(0), torch.zeros(0))


def _few(task: Task, entries: list[CachedSample], count: int) -> list[CachedSample]:
    some = entries[: max(task.least_validation, count)]
    while len(some) > task.least_validation and task.geometry.count_inputs(some) > TRIED_INPUTS:
        some.pop()
    return some
