"""From the fitted members to the model, with all that their folds tell of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from farfield.automl.entrant import Member
from farfield.automl.folds import Evidence
from farfield.automl.next_site import borrowed, next_site
from farfield.automl.plan import Members
from farfield.automl.search import Folded, Search
from farfield.data.cache import CachedSample
from farfield.data.splits import marks_of
from farfield.metrics.metric import Estimate, mean_of_sites
from farfield.pipeline.card import ModelCard, Verdict
from farfield.pipeline.familiarity import LEAST_PATIENTS, Familiarity
from farfield.pipeline.model import Model
from farfield.tasks import Task
from farfield.tasks.outcomes import Outcome
from farfield.tasks.steps import CloserLook, Step

LEFT_OUT, OWN_SITES = "sites that were left out of training", "other samples of its training sites"
LEAST_GAIN, MOST_LOSS = 0.002, 0.02  # of a step after the network: on average, and at any one site


@dataclass
class FinalModel:
    """The finished model, with its outcomes at left-out sites under its own temperature and thresholds."""

    model: Model
    left_out: list[Outcome] = field(default_factory=list)
    within: list[Outcome] = field(default_factory=list)  # of models that had learned from the sample's own site
    sites: dict[str, Estimate] = field(default_factory=dict)
    examples: Mapping[str, bytes] = field(default_factory=dict)


def final_model(search: Search, members: Mapping[str, Member]) -> FinalModel:
    names, networks = tuple(members), [each.network for each in members.values()]
    first = search.entrants[names[0]]
    task, entries = first.task, first.entries[: search.known.samples]
    card = ModelCard(
        task=task.name,
        members=[each.card for each in members.values()],
        steps=task.steps,
        classes=task.classes,
        preprocessing=task.preprocessing,
        method=first.assembly.combination.name,
        method_settings=first.settings.methods,
        source_domains=list(search.pool.sites),
        metric=search.metric,
        learned=" ".join(sorted(marks_of(entries))),
    )
    plain = Model(card, task.predictor(networks[:1]).eval()).on_stored_features()  # the first network gives the style
    card.familiarity = _familiarity(plain, entries)
    found = FinalModel(plain)
    if (folded := search.evidence_of(names)) and search.table:
        _calibrate(card, found, search, folded, names)
    found.model = Model(card, card.make_task().predictor(networks).eval()).on_stored_features()
    return found


def _familiarity(model: Model, entries: Sequence[CachedSample]) -> Familiarity | None:
    """Fit the warning for unfamiliar input.

    A third of the patients set its threshold, and the others define the usual style.
    """
    task = model.task
    wanted = task.style_samples if task.preprocessing.takes_scans else max(task.style_samples, 2 * LEAST_PATIENTS)
    outcomes = model.assess(entries[:wanted], "Learning what the training sites look like", thorough=False)
    apart = set(sorted({each.patient for each in outcomes})[1::3])
    parts = [[each for each in outcomes if (each.patient in apart) == is_apart] for is_apart in (False, True)]
    return Familiarity.fit(*parts) if apart else None


def _calibrate(card: ModelCard, found: FinalModel, search: Search, folded: Folded, names: Members) -> None:
    """Give the card its steps, its threshold for review and its verdict."""
    assert search.table
    task = _calibrated_task(search, folded, names)
    card.steps, card.review = task.steps, task.review
    found.left_out, found.examples = _outcomes_under(task, folded.left_out, names), folded.left_out.examples
    found.within = _outcomes_under(task, folded.within, names) if search.leaves_sites_out else found.left_out

    def calibrated(members: Members) -> tuple[Task, list[Outcome]]:
        if members == names or not (theirs := search.evidence_of(members)):
            return task, found.left_out
        own = _calibrated_task(search, theirs, members)
        return own, _outcomes_under(own, theirs.left_out, members)

    card.source_statistics = task.calibrator.source_statistics(found.within or found.left_out)
    familiar = folded.within if folded.within.columns else folded.left_out
    card.clusters = task.calibrator.clusters([familiar.columns[(name,)] for name in names])
    found.sites = search.table.estimates(calibrated)
    if search.leaves_sites_out:
        sites, ranking = list(found.sites.values()), task.calibrator.ranking(found.left_out)
        score = mean_after_choosing(sites, had_options=bool(search.table.options or search.table.usual[1:]))
        card.verdict = Verdict(score=score, on=LEFT_OUT, next_site=next_site(sites), ranking=ranking)
    else:
        score = task.estimate(found.left_out, search.metric)
        interval = borrowed(score)[1] if score.works else None
        card.verdict = Verdict(score=score, on=OWN_SITES, next_site=interval, is_borrowed=score.works)


def _calibrated_task(search: Search, folded: Folded, names: Members) -> Task:
    """Return the members' task with the steps and the threshold for review that their folds back."""
    task, columns = search.entrants[names[0]].task, [folded.left_out.columns[(name,)] for name in names]
    steps, review = task.calibrator.fit(columns, search.settings.review_accuracy, one_site=not search.leaves_sites_out)
    steps = [*steps, *steps_that_gain(task.calibrator.optional_steps(), folded.left_out.step_gains)]
    return type(task)(task.classes, task.preprocessing, steps, review)


def _outcomes_under(task: Task, evidence: Evidence, names: Members) -> list[Outcome]:
    """Return the folds' outcomes for this task.

    Of the steps that were tried on every sample, they include the one that gained most.
    """
    kept = [step.kind for step in task.steps if step.kind in evidence.after_step]
    if kept and names == next(iter(evidence.columns)):
        return evidence.after_step[max(kept, key=lambda kind: np.mean(evidence.step_gains[kind]))]
    if not evidence.columns or (task.temperature == 1 and names in evidence.columns):
        return evidence.columns.get(names, [])
    return task.calibrator.averaged([evidence.columns[(name,)] for name in names])


def steps_that_gain(steps: Sequence[Step], gains: Mapping[str, list[float]]) -> list[Step]:
    """Return the steps that help at the left-out sites.

    A closer look only has to do no harm: it does nothing where objects are large, as they may be at every source.
    """
    least = {step.kind: -LEAST_GAIN if step == CloserLook() else LEAST_GAIN for step in steps}
    return [e for e in steps if np.mean(gains[e.kind]) >= least[e.kind] and min(gains[e.kind]) > -MOST_LOSS]


def mean_after_choosing(sites: Sequence[Estimate], *, had_options: bool) -> Estimate:
    """Return the mean of the sites' scores.

    If the sites chose the model for one another, they share their luck, so the variance is doubled.
    """
    mean, wider = mean_of_sites(sites), np.sqrt(2 if had_options else 1)
    low = max(min(each.low for each in sites), mean.value - wider * (mean.value - mean.low))
    high = min(max(each.high for each in sites), mean.value + wider * (mean.high - mean.value))
    return mean.model_copy(update={"low": float(low), "high": float(high)})
