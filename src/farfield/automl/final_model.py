"""From the chosen candidates to the model in the folder, with what their folds tell of it."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from farfield.automl.attempts import Attempt
from farfield.automl.table import LeftOutTable, next_site
from farfield.pipeline.card import CARD, ModelCard, Verdict, read_model, write_model
from farfield.study.runner import Runner
from farfield.tasks.steps import CloserLook

LEAST_GAIN, MOST_LOSS = 0.002, 0.02  # of a step after the network: on average, and at any one site


def train_members(members: Sequence[Attempt], folder: Path, runner: Runner, deadline: float | None) -> bool:
    """Whether the folder now holds their model. Otherwise it holds what it did."""
    if len(members) == 1:
        members[0].final = replace(members[0].final, model=folder)
    trials = [each.final for each in members]
    runner.run(trials, deadline=deadline)
    if not all(trial.finished for trial in trials):
        return False
    if len(members) > 1:
        cards, predictors = zip(*(read_model(trial.folder) for trial in trials), strict=True)
        card = cards[0].model_copy(update={"members": [member for each in cards for member in each.members]})
        write_model(folder, card, card.make_task().predictor([each.first for each in predictors]))
        for trial in trials:  # heads are quick to fit again, and backbones are large
            shutil.rmtree(trial.folder / "model")
    return True


def calibrate(
    folder: Path, members: Sequence[Attempt], evidence: Sequence[Attempt], table: LeftOutTable, review_accuracy: float
) -> None:
    """Give the card its steps, its threshold for review, its verdict, and what adapting gained at left-out sites."""
    card, pool = ModelCard.read(folder / CARD), members[0].pool
    if not table.columns:
        return
    results = [trial.result for trial in evidence[0].folds if trial.finished]
    card.steps, card.review = table.task.calibrator.fit(
        table.aligned(tuple(e.candidate.name for e in members)), review_accuracy
    )
    for step in card.make_task().calibrator.optional_steps():
        gains = [each.step_gains[step.kind] for each in results]
        # A closer look is idle where objects are large, as they may be at every source, so it only has to do no harm.
        if np.mean(gains) >= (-LEAST_GAIN if step == CloserLook() else LEAST_GAIN) and min(gains) > -MOST_LOSS:
            card.steps.append(step)
    task, sites = card.make_task(), list(table.estimate().values())
    if validated := task.calibrator.averaged([each.final.outcomes("val", task) for each in members]):
        card.source_statistics = task.calibrator.source_statistics(validated)
    card.verdict = Verdict(score=table.score(), on="other samples of its training sites")
    if pool.leaves_sites_out:
        card.verdict.on, card.verdict.next_site = "sites that were left out of training", next_site(sites)
        gained = [each.rehearsed for each in results]
        card.rehearsed = {method: [each[method] for each in gained if method in each] for method in gained[0]}
    card.write(folder / CARD)
