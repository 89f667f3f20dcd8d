"""A candidate at one effort, as trials: one for each fold, and one on all sites."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from farfield.automl.pool import Pool
from farfield.automl.portfolio import Candidate
from farfield.data.entries import Data
from farfield.methods.registry import combine
from farfield.storage.records import Stored
from farfield.study.planner import Fold, Variant
from farfield.study.records import FAILURE_FILE, RunFailure
from farfield.study.trial import Trial

TRIALS_FOLDER = "trials"


class Effort(Stored):
    pictures: int  # the most of each site
    steps: int | None = None  # None on a frozen backbone
    fit_steps: int | None = None  # on a frozen backbone, in place of the method's own number

    def __str__(self) -> str:
        steps = self.steps or self.fit_steps
        return f"up to {self.pictures:,} samples a site" + (f", {steps:,} steps" if steps else "")


@dataclass(eq=False)
class Attempt:
    pool: Pool
    out: Path
    candidate: Candidate
    effort: Effort
    seconds: float = 0.0
    remark: str = ""  # why it did not finish

    @functools.cached_property
    def folds(self) -> list[Trial]:
        data = self.pool.data_in_folds(self.effort.pictures)
        return [replace(self._trial(fold, data), model=None) for fold in self.pool.folds]

    @functools.cached_property
    def final(self) -> Trial:
        return self._trial(Fold((), self.pool.sites), self.pool.data(self.effort.pictures))

    def _trial(self, fold: Fold, data: Data) -> Trial:
        """Validation within the sites says little of the next, and so does their mix of classes."""
        candidate, pool = self.candidate, self.pool
        recipe = {"train.select": "last", "train.metric": pool.metric, "train.class_weights": "balanced"}
        planner = pool.planner.with_recipe(candidate.preset, recipe | candidate.settings)
        efforts = {name: str(value) for name, value in self.effort if value}
        lengths = {"train.steps": self.effort.steps, f"{candidate.method}.steps": self.effort.fit_steps}
        length = {key: steps for key, steps in lengths.items() if steps}
        variant = Variant(combine(candidate.method), {candidate.name: ""} | efforts, length)
        spec = fold.spec(variant, pool.seed)
        name = f"without-{spec.folder.parent.name}" if fold.target else "all"
        folder = self.out / TRIALS_FOLDER / candidate.name / "-".join(efforts.values()) / name
        shared = planner.provenance([variant.combination], planner.resolve([variant.combination]), data)
        return replace(planner.trial(variant, spec, folder, data, shared), serves_auto=True)


def why_unfinished(trials: list[Trial]) -> str:
    files = (trial.folder / FAILURE_FILE for trial in trials)
    return next((f"it failed: {RunFailure.read(file).message}" for file in files if file.exists()), "the time ran out")
