"""Carrying out the plan: it does each piece of work, and notes what that measured."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from farfield.automl.clock import Clock
from farfield.automl.entrant import Effort, Entrant, Member
from farfield.automl.folds import Evidence, teams_of
from farfield.automl.frozen_entrant import FrozenEntrant
from farfield.automl.plan import Fill, Learn, LeaveOut, Members, Open, Progress, Skip, Work, next_work
from farfield.automl.pool import Fold, Pool
from farfield.automl.portfolio import Candidate
from farfield.automl.table import LeftOutTable
from farfield.automl.trained_entrant import TrainedEntrant
from farfield.core.console import warn
from farfield.core.errors import InputError, RunError
from farfield.core.settings import AutoSettings
from farfield.geometry.base import chunks
from farfield.models.architecture import Precision
from farfield.models.network import Network
from farfield.models.weights import fetch
from farfield.study.runner import Runner

HEAD_START = 0.05  # of a preferred network, whose folds are far shorter than its training on all sites


@dataclass
class Folded:
    """The folds of the frozen team, or of one trained network."""

    efforts: dict[str, Effort]
    left_out: Evidence = field(default_factory=Evidence)
    within: Evidence = field(default_factory=Evidence)  # folds of patients, where they cost little
    seconds: float = 0
    remark: str = ""  # why it did not finish


class Search:
    def __init__(
        self, pool: Pool, candidates: list[Candidate], out: Path, runner: Runner, clock: Clock, settings: AutoSettings
    ) -> None:
        """Set up the search. Bad settings or data stop it here, before anything is written."""
        self.pool, self.out, self.runner, self.clock, self.settings = pool, out, runner, clock, settings
        self.candidates, self.entrants = {each.name: each for each in candidates}, dict[str, Entrant]()
        self.task = self._entrant(candidates[0].name).task
        self.metric = self.task.choose_metric(pool.given, pool.planner.request.given.get("train.metric", "auto"))
        self.known = Progress(clock.seconds, len(pool.entries), 0, runner.width)
        self.use(pool.pictures)
        self.folded: list[Folded] = []
        self.table: LeftOutTable | None = None
        self.precisions: dict[str, Precision] = {}  # that an earlier call chose
        self.examples = 0  # pictures to draw for the page
        self.save: Callable[[dict[str, Member], dict[str, Effort]], None] = lambda members, efforts: None

    def use(self, pictures: int) -> None:
        """From now on, every candidate learns from at most so many samples of each site."""
        self.pictures, count = pictures, self.pool.count(pictures)
        self.folds = self.pool.site_folds(count) or self.pool.patient_folds(count)
        self.known.samples, self.known.folds = count, len(self.folds)

    @property
    def leaves_sites_out(self) -> bool:
        return bool(self.folds and self.folds[0].sites)

    def run(self) -> None:
        """Follow the plan until the time or the work is out."""
        while work := next_work(list(self.candidates.values()), self.known, self.clock.left):
            self._do(work)
        if not self.known.learned:
            raise RunError(f"No candidate gave a model. {'; '.join(map(': '.join, self.known.skipped.items()))}.")

    def replay(self, folded: list[dict[str, Effort]], members: dict[str, Effort]) -> None:
        """Do an earlier search's work again, however long it takes here."""
        self.use(max(each.pictures for each in members.values()))
        for efforts in folded:
            self._leave_out(self._ready(efforts))
        self._learn(self._ready(members))

    def _ready(self, efforts: dict[str, Effort]) -> dict[str, Effort]:
        """Open the candidates of a replay, and give them all the same samples."""
        for name, effort in efforts.items():
            if name not in self.known.paces:
                self._open(name, effort.precision)
            if name in self.known.skipped:
                raise RunError(f"The plan cannot be followed, as {name} is ruled out: {self.known.skipped[name]}.")
        return {name: each.model_copy(update={"pictures": self.pictures}) for name, each in efforts.items()}

    def _do(self, work: Work) -> None:
        try:
            match work:
                case Open(name):
                    self._open(name, self.precisions.get(name))
                case Skip(name, why):
                    self._skip(name, why)
                case Fill(name, view, seconds):
                    self._fill(name, view, seconds)
                case LeaveOut(members, steps):
                    self._leave_out(self._efforts(members, steps))
                case Learn(members, steps, early):
                    self._learn(self._efforts(members, steps), early=early)
        except RunError as error:  # such as a device that is out of memory; another candidate may still work
            for name in work.members if isinstance(work, LeaveOut | Learn) else [work.name]:
                warn(f"Going on without {name}. {error}")
                self._skip(name, str(error).rstrip("."))
            self._tabulate()

    def _entrant(self, name: str) -> Entrant:
        if name not in self.entrants:
            candidate = self.candidates[name]
            shared = next((each.task for each in self.entrants.values() if each.candidate.frozen), None)
            kind, task = (FrozenEntrant, shared) if candidate.frozen else (TrainedEntrant, None)
            self.entrants[name] = kind(candidate, self.pool, self.runner, self.out, task)
        return self.entrants[name]

    def _efforts(self, members: Members, steps: int | None) -> dict[str, Effort]:
        return {name: self.entrants[name].effort(self.pictures, steps) for name in members}

    def _skip(self, name: str, why: str) -> None:
        self.known.skipped[name] = why
        self.known.team = tuple(each for each in self.known.team if each != name)
        self.entrants.pop(name, None)

    def _open(self, name: str, precision: Precision | None) -> None:
        entrant, known = self._entrant(name), self.known
        if entrant.candidate.frozen and entrant.task.preprocessing.cuts_windows:  # its pace would be far off
            return self._skip(name, "the pictures are too large to be resized whole")
        try:
            with self.clock.stopped():
                if (model := entrant.settings.model).weights != "none":
                    fetch(model.backbone)
        except InputError as error:
            warn(f"Going on without {model.backbone}. {error}")
            return self._skip(name, f"{model.backbone} could not be downloaded")
        known.paces[name] = pace = entrant.open(precision)
        beside = [known.paces[each] for each in known.team] if entrant.candidate.frozen else []
        if 1000 * sum(each.sample for each in [pace, *beside]) > (self.settings.milliseconds or math.inf):
            return self._skip(name, "slower than auto.milliseconds allows")
        if isinstance(entrant, FrozenEntrant):
            known.missing[name] = entrant.missing(known.samples)
            if beside and not pace.step:  # a wider backbone's head takes longer too, by about as much
                known.paces[name] = replace(pace, row=beside[0].row * pace.sample / beside[0].sample)

    def _fill(self, name: str, view: int, seconds: float) -> None:
        entrant, known = self.entrants[name], self.known
        assert isinstance(entrant, FrozenEntrant)
        if missing := known.missing[name][view]:
            shown = f"augmented view {view} of {missing:,} samples" if view else f"{missing:,} samples"
            self.clock.say(f"Computing the features of {name} for {shown}.")
        if each := entrant.fill(known.samples, view, seconds):
            known.paces[name] = replace(known.paces[name], view=each)
        if not known.team and (banked := entrant.banked(known.samples, 0)) < known.samples:
            self.use(max(self.pool.least_pictures, self.pool.pictures_within(banked)))
            entrant.fill(known.samples, 0)
        known.missing[name] = entrant.missing(known.samples)
        if name not in known.team and not known.missing[name][0]:
            known.team += (name,)

    def _leave_out(self, efforts: dict[str, Effort]) -> None:
        """Fit and score these candidates with each site left out. Stop a rival early if it is clearly behind."""
        names, folded, start = tuple(efforts), Folded(efforts), time.monotonic()
        first, parts = self.entrants[names[0]], "each site" if self.leaves_sites_out else "a third of the data"
        self.clock.say(f"Testing {'+'.join(names)}, with {parts} left out in turn.")
        for folds in chunks(self.folds, 1 if first.candidate.frozen else self.runner.width):
            for fold, networks in zip(folds, self._fit(efforts, folds), strict=True):
                folded.left_out.add(first, fold, networks, teams_of(names))
                folded.left_out.try_steps(first, fold, networks, self.metric, len(self.folds))
                folded.left_out.draw(first, fold, networks, self.examples)
            if folds[-1] is not self.folds[-1] and self._is_behind(folded):
                folded.remark = f"dropped, as it was clearly behind at {folds[-1].name}"
                break
        if self.leaves_sites_out and not first.candidate.steps:
            for fold in self.pool.patient_folds(self.known.samples):
                (networks,) = self._fit(efforts, [fold])
                folded.within.add(first, replace(fold, sites=self.pool.sites), networks, teams_of(names))
        folded.seconds = time.monotonic() - start
        self.folded.append(folded)
        self.known.folded |= set(names)
        self._tabulate()

    def _fit(self, efforts: Mapping[str, Effort], folds: list[Fold]) -> list[dict[str, Network]]:
        fitted = {
            name: self._timed_fit(name, effort, [each.teach for each in folds]) for name, effort in efforts.items()
        }
        return [{name: members[place].network for name, members in fitted.items()} for place in range(len(folds))]

    def _timed_fit(self, name: str, effort: Effort, parts: list[list[int]]) -> list[Member]:
        """Fit a candidate and note its pace, which a whole fit tells better than its first few steps did."""
        start, entrant, pace = time.monotonic(), self.entrants[name], self.known.paces[name]
        members = entrant.fit(effort, parts)
        seconds, rows = time.monotonic() - start, len(parts[0]) * (1 + (effort.views or 0) / self.known.samples)
        if not effort.steps:
            self.known.paces[name] = replace(pace, row=seconds / rows)
        elif (step := seconds / effort.steps) > pace.step / 2:  # else an earlier call had done it
            self.known.paces[name] = replace(pace, step=step)
        return members

    def _is_behind(self, rival: Folded) -> bool:
        (name, *_), table = rival.efforts, self.table
        if not table or self._is_preferred(name):
            return False
        both = replace(table, columns={**table.columns, **rival.left_out.columns})
        return both.is_clearly_better(table.choice, (name,), table.sites)

    def _is_preferred(self, name: str) -> bool:
        entrant = self.entrants[name]
        return self.leaves_sites_out and entrant.settings.model.backbone == entrant.candidate.preferred_with

    def _tabulate(self) -> None:
        """Fill the table of outcomes. The whole team is the usual choice, and only left-out sites can drop a member."""
        finished = [
            each for each in self.folded if not each.remark and self.known.skipped.keys().isdisjoint(each.efforts)
        ]
        self.table, self.known.choice = None, ()
        if not finished:
            return
        options = sorted((tuple(each.efforts) for each in finished), key=lambda each: not self._is_preferred(each[0]))
        columns = {members: column for each in finished for members, column in each.left_out.columns.items()}
        head_start = HEAD_START if self._is_preferred(options[0][0]) else 0
        # Parts of one site do not show which member travels worst, and outcomes keep no masks to average anew.
        drops = self.leaves_sites_out and not self.task.dense
        table = LeftOutTable(self.task, self.metric, columns, options[0], options[1:], head_start, drops)
        if table.sites:
            self.table, self.known.choice = table, table.choice

    def _learn(self, efforts: dict[str, Effort], *, early: bool = False) -> None:
        known, first = self.known, next(iter(efforts.values()))
        if not early:
            steps = f", for {first.steps:,} steps" if first.steps else ""
            self.clock.say(f"Training {'+'.join(efforts)} on {known.samples:,} samples{steps}.")
        everything = [list(range(known.samples))]
        self.save({name: self._timed_fit(name, each, everything)[0] for name, each in efforts.items()}, efforts)
        known.has_model, known.learned = True, () if early else tuple(efforts)

    def evidence_of(self, members: Members) -> Folded | None:
        """Return the folds that speak for a model of these members."""
        return next((each for each in self.folded if not each.remark and each.efforts.keys() >= set(members)), None)
