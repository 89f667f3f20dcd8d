"""Calibrating a site: the offset that it gives a model's scores is taken from the heads' biases."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from scipy import special

from farfield.adaptation.shift import UNKNOWN, Shift, find_shift
from farfield.adaptation.site import SiteModel
from farfield.core.errors import abridge
from farfield.metrics.metric import percent
from farfield.pipeline.card import ModelCard
from farfield.tasks import Task
from farfield.tasks.calibrator import ContestCalibrator
from farfield.tasks.clusters import Clusters
from farfield.tasks.steps import Step, Thresholds

UNKNOWN_MIX, KNOWN_MIX = 2, 25  # the prior on the mix is worth so many samples a class
LEAST_PRIOR = 0.05


@torch.no_grad()
def centre_logits(model: SiteModel) -> None:
    """Take the site's offset out of the model's scores.

    Each network's own offset goes too, so that none outvotes the others by being sure of one class throughout.
    """
    task, taught = model.task, {entry.info.digest for entry in model.labelled}
    entries = [*model.labelled, *(entry for entry in model.entries if entry.info.digest not in taught)]
    heads, received = [each.head for each in model.networks], model.read(entries).at_heads
    logits = np.stack([head(each).cpu().numpy() for head, each in zip(heads, received, strict=True)])
    targets = np.array([task.target(entry, None) for entry in model.labelled])
    model.shifts = site_shifts(model.card, logits.mean(0) / task.temperature, model.mix, targets)
    offset = task.temperature * contests_of(task).of_outputs([each.offset for each in model.shifts])
    for head, own in zip(heads, logits.mean(1) - logits.mean((0, 1)), strict=True):
        head.bias -= torch.from_numpy(offset + own).float().to(head.bias.device)


def contests_of(task: Task) -> ContestCalibrator:
    calibrator = task.calibrator
    assert isinstance(calibrator, ContestCalibrator)
    return calibrator


def site_shifts(
    card: ModelCard, logits: np.ndarray, mix: Mapping[str, float], targets: np.ndarray | None = None
) -> list[Shift]:
    """Estimate the shift of each contest, from a site's (N, outputs) logits and the `targets` of its first samples."""
    calibrator = contests_of(card.make_task())
    contests = calibrator.contests(logits)
    winners = np.full(contests.shape[:2], UNKNOWN)
    if targets is not None and len(targets):
        winners[:, : len(targets)] = calibrator.winners(targets)
    shifts = []
    for place, (scores, known) in enumerate(zip(contests, winners, strict=True)):
        sources = _clusters_of(card, place, scores)
        shares = calibrator.shares_in(place, mix)
        worth, shares = (UNKNOWN_MIX, calibrator.usual_shares(sources)) if shares is None else (KNOWN_MIX, shares)
        # A class that no source had has a fixed score far below the others, and so takes no part.
        live = np.flatnonzero(scores.std(0) > 0 if scores.shape[1] > 2 and len(scores) > 1 else np.ones(len(shares)))
        shifts.append(_among(live, scores, sources, worth * len(shares) * shares + LEAST_PRIOR, known))
    return shifts


def _among(live: np.ndarray, scores: np.ndarray, sources: Clusters, prior: np.ndarray, winners: np.ndarray) -> Shift:
    offset, mix = np.zeros((2, len(prior)))
    if len(live) < 2:
        return Shift(offset, 1, 1, prior / prior.sum())
    own = sources if len(live) == len(prior) else Clusters.guessed(scores[:, live])
    places = np.where(np.isin(winners, live), np.searchsorted(live, winners), UNKNOWN)
    found = find_shift(scores[:, live], own, prior[live], places)
    offset[live], mix[live] = found.offset, found.mix
    return Shift(offset, found.scale, found.spread, mix)


def _clusters_of(card: ModelCard, contest: int, scores: np.ndarray) -> Clusters:
    stored = card.clusters[contest] if card.clusters else None
    return stored if stored and len(stored.centre) == scores.shape[1] else Clusters.guessed(scores)


def with_moved_thresholds(card: ModelCard, shifts: Sequence[Shift]) -> list[Step]:
    """Return the card's steps for scores that have been centred, but still lie closer together than at the sources.

    A threshold for a wanted sensitivity keeps its place within the cluster of what is to be found.
    """
    calibrator = contests_of(card.make_task())

    def moved(name: str, threshold: float, keeps_sensitivity: bool) -> float:
        contest, found = calibrator.place_of(name)
        if not (sources := card.clusters[contest] if card.clusters else None):
            return threshold
        shift, middle = shifts[contest], sources.centre[found] - sources.centre[1 - found]
        distance = special.logit(threshold) - middle
        within = shift.scale * sources.lead + shift.spread * (distance - sources.lead)
        return float(special.expit(middle + (within if keeps_sensitivity else shift.scale * distance)))

    def changed(step: Thresholds) -> Thresholds:
        values = {name: moved(name, value, bool(step.sensitivity)) for name, value in step.values.items()}
        return step.model_copy(update={"values": values})

    return [changed(step) if isinstance(step, Thresholds) and shifts else step for step in card.steps]


def assumption(task: Task, shifts: Sequence[Shift], is_given: bool) -> str:
    """Say in a sentence which mix of classes the calibration assumed."""
    shares = {
        name: shifts[place[0]].mix[place[1]] for name in task.classes if (place := contests_of(task).place_of(name))
    }
    listed = abridge([f"{percent(shares[name])} {name}" for name in sorted(shares, key=lambda each: -shares[each])], 6)
    if is_given:
        return f"From your --mix and the pictures, it took the site to hold about {listed}."
    return f"It took the site to hold about {listed}. If you know that to be far off, give the shares with --mix."
