"""What `auto` does next: a pure function of what has been measured so far, and of the time that is left.

The data comes first: the first frozen backbone sees every sample, for as long as a model can still be fitted.
Then come the folds that give the estimate, further backbones on the same samples, augmented views, longer fits, and
last the networks that are trained whole. A shortage of time cuts that list from its end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from farfield.automl.pool import FOLD_SAMPLES, PATIENT_FOLDS
from farfield.automl.portfolio import Candidate

CLOSING_SECONDS = 5.0  # for the card and the page
SAVED_MEGABYTES = 250  # in a second
OPENING_SECONDS = 10.0  # with less to spare, no further backbone is even loaded
LEAST_FILL = 1.0  # seconds
FOLDS_SHARE = 0.3  # of the time
EARLY_SHARE = 0.04  # of the time that is left, for a first model that will be replaced
STEPS_A_SAMPLE = 0.4  # beyond the least: a decoder learns little from samples that it hardly draws
USUAL_LENGTH = 4  # times the least steps: a fit gets so many before anything is added to the model
NO_TIME, NOTHING_TO_BEAT = "too little time", "no other candidate has a score to compare it with"

Members = tuple[str, ...]  # the names of candidates whose answers are averaged


@dataclass(frozen=True)
class Pace:
    """A candidate's measured seconds, and its size."""

    sample: float  # to predict one from its pixels
    view: float = 0  # to put one view of a sample into the bank
    row: float = 0  # for a fit to take in one view from the bank
    step: float = 0  # of a fit or a training
    answer: float = 0  # to score one left-out sample
    trying: float = 0  # to try the steps that may follow the network, over all folds
    closing: float = 0  # to learn the sources' style
    megabytes: float = 0


@dataclass
class Progress:
    """All that has happened so far."""

    seconds: float  # of the whole call
    samples: int  # that every candidate learns from
    folds: int
    at_once: int = 1  # networks that can be trained side by side
    paces: dict[str, Pace] = field(default_factory=dict)  # of the candidates that were opened
    missing: dict[str, list[int]] = field(default_factory=dict)  # by view, the samples that the bank lacks
    skipped: dict[str, str] = field(default_factory=dict)
    team: Members = ()  # the frozen candidates whose plain view of every sample is in the bank
    folded: set[str] = field(default_factory=set)  # those whose folds are done
    choice: Members = ()  # what the folds favour
    has_model: bool = False
    learned: Members = ()  # of the model in the folder, once it is no longer an early one


@dataclass(frozen=True)
class Open:
    """Load a candidate, and measure its pace."""

    name: str


@dataclass(frozen=True)
class Skip:
    name: str
    why: str


@dataclass(frozen=True)
class Fill:
    """Put one view of the samples into the bank, for at most so long."""

    name: str
    view: int
    seconds: float


@dataclass(frozen=True)
class LeaveOut:
    """Fit and score the folds."""

    members: Members
    steps: int | None


@dataclass(frozen=True)
class Learn:
    """Fit on every sample, and save the model."""

    members: Members
    steps: int | None
    early: bool = False


Work = Open | Skip | Fill | LeaveOut | Learn


def next_work(candidates: Sequence[Candidate], known: Progress, left: float) -> Work | None:
    """Return the next piece of work, or None when nothing more is worth the seconds that are `left`."""
    plan = Plan(known, left)
    waiting = [each for each in candidates if each.name not in known.skipped]
    if (frozen := [each for each in waiting if each.frozen]) and not known.learned:
        too_dear = any(known.skipped.get(each.name) == NO_TIME for each in candidates if each.frozen)
        return (None if known.folded else plan.gather(frozen, too_dear)) or plan.finish(frozen)
    return plan.train([each for each in waiting if not each.frozen])


def minutes_for_an_estimate(members: Sequence[Candidate], known: Progress, used: float) -> int:
    """Return the minutes with which a call like this one, which took `used` seconds, could test at left-out sites."""
    folds = Plan(known, 0).folds_seconds(members, members[0].fold_steps)
    return math.ceil(1.1 * max(folds / FOLDS_SHARE, used + folds) / 60)


@dataclass(frozen=True)
class Plan:
    known: Progress
    left: float

    def gather(self, frozen: Sequence[Candidate], too_dear: bool) -> Work | None:
        """Return the next work on the bank. Once one backbone is `too_dear`, so are the later and larger ones."""
        known, team = self.known, list[Candidate]()
        for candidate in frozen:
            if candidate.name not in known.team:
                return self._admit(candidate, team, too_dear)
            team.append(candidate)
            least = _steps_of(candidate)[0]
            if not known.has_model and self.fit_seconds(team, least) - CLOSING_SECONDS < EARLY_SHARE * self.left:
                return Learn(known.team, least, early=True)
            if work := self._add_views(self._team(frozen), [candidate], candidate.first_views):
                return work
        return self._add_views(team, team, max(len(known.missing[each.name]) for each in team) - 1)

    def _admit(self, candidate: Candidate, team: list[Candidate], too_dear: bool) -> Work:
        name, known = candidate.name, self.known
        if name not in known.paces:
            return Skip(name, NO_TIME) if team and (too_dear or self.spare(team) < OPENING_SECONDS) else Open(name)
        pace = known.paces[name]
        if not team:
            fitting = self.fit_seconds([candidate], _steps_of(candidate)[0]) - self._rows(candidate) * pace.row
            each = pace.view + pace.row + STEPS_A_SAMPLE * pace.step
            return Fill(name, 0, (self.left - fitting) * pace.view / each)
        spare = self.spare([*team, candidate])
        fits = pace.view * sum(known.missing[name][: 1 + candidate.first_views]) <= spare
        return Fill(name, 0, spare + CLOSING_SECONDS) if fits else Skip(name, NO_TIME)

    def _add_views(self, team: Sequence[Candidate], takers: Sequence[Candidate], most: int) -> Work | None:
        """Return the work of computing a further view.

        Each taker gets a view before any gets its next. Part of a view is of use too.
        """
        spare, fits = self.spare(team), 1 + self.known.folds + PATIENT_FOLDS
        for view in range(1, most + 1) if spare > LEAST_FILL else ():
            for name in (each.name for each in takers):
                if any(self.known.missing[name][view : view + 1]):
                    pace = self.known.paces[name]
                    return Fill(name, view, spare * pace.view / (pace.view + fits * pace.row))
        return None

    def finish(self, frozen: Sequence[Candidate]) -> Work:
        """Return the team's next work: its folds if there is time for them, and then its fit on every sample."""
        known, team = self.known, self._team(frozen)
        first, (least, most) = team[0], _steps_of(team[0])
        if known.folds and not known.folded and self._wants_folds(first):
            room = self.left - self.fit_seconds(team, least) - self.folds_seconds(team, first.fold_steps)
            if not first.steps or room > 0:
                steps = self._fold_steps(team, FOLDS_SHARE * self.left)
                return LeaveOut(known.team, most and min(most, max(first.fold_steps or 0, steps)))
        chosen = [each for each in team if each.name in (known.choice or known.team)]
        return Learn(tuple(each.name for each in chosen), self._final_steps(chosen))

    def train(self, networks: Sequence[Candidate]) -> Work | None:
        """Return the next work for networks that are trained whole: each one's folds, then the chosen one's fit."""
        known = self.known
        for candidate in networks:
            name, (least, most) = candidate.name, _steps_of(candidate)
            assert least and most
            is_rival = bool(known.learned or known.folded)
            if name in {*known.folded, *known.learned} or (is_rival and candidate.on == "offline"):
                continue
            if is_rival and not known.choice:
                return Skip(name, NOTHING_TO_BEAT)
            if name not in known.paces:
                return Skip(name, NO_TIME) if is_rival and FOLDS_SHARE * self.left < OPENING_SECONDS else Open(name)
            # A rival's short folds can only make it lose. A first candidate's would give a false estimate.
            steps = self._fold_steps([candidate], FOLDS_SHARE * self.left) if known.folds else 0
            if steps >= (least if is_rival else candidate.fold_steps or least):
                return LeaveOut((name,), min(most, steps))
            return Skip(name, NO_TIME) if is_rival else Learn((name,), self._final_steps([candidate]))
        chosen = [each for each in networks if (each.name,) == known.choice != known.learned]
        return Learn(known.choice, self._final_steps(chosen)) if chosen else None

    def _team(self, frozen: Sequence[Candidate]) -> list[Candidate]:
        return [each for each in frozen if each.name in self.known.team]

    def _wants_folds(self, first: Candidate) -> bool:
        return not first.steps or self.folds_seconds([first], first.fold_steps) <= FOLDS_SHARE * self.known.seconds

    def spare(self, team: Sequence[Candidate]) -> float:
        """Return the seconds that are left after this team's shortest folds and a fit of the usual length."""
        least, most = _steps_of(first := team[0])
        folds = self.folds_seconds(team, first.fold_steps) if self._wants_folds(first) else 0
        return self.left - folds - self.fit_seconds(team, least and most and min(most, USUAL_LENGTH * least))

    def fit_seconds(self, members: Sequence[Candidate], steps: int | None) -> float:
        """Estimate the seconds of a fit on every sample, with the saving of its model."""
        paces = [(self.known.paces[each.name], self._rows(each)) for each in members]
        own = (rows * e.row + (steps or 0) * e.step + e.closing + e.megabytes / SAVED_MEGABYTES for e, rows in paces)
        return CLOSING_SECONDS + sum(own)

    def folds_seconds(self, members: Sequence[Candidate], steps: int | None) -> float:
        known, seconds = self.known, 0.0
        share = min(1, FOLD_SAMPLES / known.samples)
        for candidate in members if known.folds else ():
            pace = known.paces[candidate.name]
            fits = known.folds + (0 if candidate.steps else PATIENT_FOLDS)
            rounds = fits if candidate.frozen else math.ceil(fits / known.at_once)
            seconds += share * ((fits - 1) * self._rows(candidate) * pace.row + known.samples * pace.answer)
            seconds += rounds * (steps or 0) * pace.step + pace.trying
        return seconds

    def _rows(self, candidate: Candidate) -> int:
        """Count the rows of features: the plain view of every sample, and the further views that the bank has."""
        further = self.known.missing.get(candidate.name, [0])[1:]
        return self.known.samples * (1 + len(further)) - sum(further)

    def _fold_steps(self, members: Sequence[Candidate], seconds: float) -> int:
        fixed = self.folds_seconds(members, 0)
        return _whole_steps(seconds - fixed, self.folds_seconds(members, 1) - fixed)

    def _final_steps(self, members: Sequence[Candidate]) -> int | None:
        least, most = _steps_of(members[0])
        fixed = self.fit_seconds(members, 0)
        steps = _whole_steps(self.left - fixed, self.fit_seconds(members, 1) - fixed)
        return least and most and min(most, max(least, steps))


def _steps_of(candidate: Candidate) -> tuple[int, int] | tuple[None, None]:
    return candidate.steps or (None, None)


def _whole_steps(seconds: float, step: float) -> int:
    """Return the steps that fit in the seconds.

    They are rounded down to two digits, so that a later call is likely to find the same work done.
    """
    steps = int(max(0, min(1e9, seconds / max(step, 1e-9))))
    return steps - steps % 10 ** max(0, len(str(steps)) - 2)
