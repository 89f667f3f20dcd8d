"""A run's model, adapted to its held-out site without that site's labels, as a run of its own."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from farfield.adaptation.adapted_model import adapted_model
from farfield.adaptation.choice import choose
from farfield.adaptation.site import SiteModel
from farfield.core.console import say
from farfield.data.splits import Sources
from farfield.pipeline.card import model_files, read_model
from farfield.pipeline.model import Model
from farfield.pipeline.run_files import save_and_score
from farfield.study.records import ADAPTED, RESULT_FILE, RunResult, environment
from farfield.study.trial import Trial
from farfield.tasks.outcomes import feature_norms
from farfield.training.device import Device


def adapted_trial(trial: Trial, out: Path) -> Trial:
    spec = trial.spec.model_copy(update={"conditions": trial.spec.conditions | {ADAPTED: ""}})
    record, folder = trial.record.model_copy(update={"spec": spec}), out / spec.folder
    return replace(trial, record=record, folder=folder, model=folder / "model", reuses=trial.folder)


def adapt_and_score(trial: Trial, device: Device) -> None:
    """The validation scores stay the parent's, so that a sweep picks the same values for both rows."""
    assert trial.reuses is not None
    start, test = time.monotonic(), trial.scored()[0]
    card, predictor = read_model(trial.reuses, trial.builder)
    parent = Model(card, device.place(predictor), model_files(trial.reuses))
    before, choice = RunResult.read(trial.reuses / RESULT_FILE), choose(SiteModel.of(parent, test))
    model, seconds = adapted_model(choice, parent).on_stored_features(), time.monotonic() - start
    card, task = model.card, model.task
    outcomes = save_and_score(model, trial.folder, trial.model, Sources([], []), test, trial.spec.title)["test"]
    known = card.familiarity
    strange = [bool(known.is_unfamiliar(each.style)) for each in outcomes] if known and known.threshold else []
    changes = {
        "spec": trial.spec,
        "scores": [*(each for each in before.scores if each.split == "val"), *task.scores("test", outcomes)],
        "estimates": before.estimates | {"test": task.estimate(outcomes, before.metric)},
        "oracle": [],
        "feature_norms": before.feature_norms | feature_norms(outcomes),
        "unfamiliar": {"test": float(np.mean(strange))} if strange else {},
        "seconds": before.seconds + seconds,
        "environment": environment(device.where),
        "model_digest": card.digest,
    }
    before.model_copy(update=changes).write(trial.folder / RESULT_FILE)
    say(f"{trial.spec.title}: {' '.join(choice.verdict[:2])}")
