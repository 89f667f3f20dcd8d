"""Carrying out trials: train on the sources, save the model, and only then score it on the held-out domain."""

import functools
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from farfield.core.console import say, warn
from farfield.core.errors import InputError, RunError, import_extra
from farfield.pipeline.card import read_model
from farfield.pipeline.run_files import save_and_score
from farfield.storage.files import locked, remove_partial_files
from farfield.study.adapted_trial import adapt_and_score
from farfield.study.records import (
    ADAPTED,
    CHECKPOINT_FILE,
    FAILURE_FILE,
    LEFT_OUT,
    ORACLE_TEST,
    ORACLE_VAL,
    RESULT_FILE,
    RUN_FILE,
    RunFailure,
    RunResult,
    environment,
    refuse_other_kinds,
)
from farfield.study.trial import Trial
from farfield.tasks.outcomes import feature_norms
from farfield.training.checkpoint import TrainingState
from farfield.training.device import Device
from farfield.training.loop import Trainer
from farfield.training.selection import Validation

Result = TypeVar("Result")


class Runner:
    """Runs trials in this process. It is also the hardware for which their settings are resolved."""

    width = 1  # trials that run at once

    def __init__(self, device: Device) -> None:
        self.device = device
        self.kind = self.call(lambda there: there.kind)
        self.gpu_memory = functools.cache(lambda: self.call(lambda there: there.gpu_memory()))
        self.best_precision = functools.cache(lambda size: self.call(lambda there: there.best_precision(size)))

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Where a trial would run, with the device there as the last argument."""
        return function(*arguments, self.device)

    def map(self, function: Callable[..., Result], calls: Sequence[Sequence[Any]]) -> list[Result]:
        """`call` with each of these lists of arguments, side by side where that can be."""
        return [self.call(function, *arguments) for arguments in calls]

    def run(self, trials: Sequence[Trial]) -> None:
        """A trial that fails is recorded, and the others go on."""
        for chain in chains(trials):
            run_chain(chain, self.device)


def chains(trials: Sequence[Trial]) -> list[list[Trial]]:
    """A run, followed by those that score its weights again: they must go to one worker."""
    found: dict[Path, list[Trial]] = defaultdict(list)
    for trial in sorted(trials, key=lambda trial: trial.reuses is not None):
        found[trial.reuses or trial.folder].append(trial)
    return list(found.values())


def run_chain(chain: Sequence[Trial], device: Device) -> None:
    for place, trial in enumerate(chain):
        try:
            execute(trial, device)
        except (InputError, OSError):  # the user must mend these, and the other runs would meet them too
            raise
        except Exception as error:
            if not isinstance(error, RunError):
                traceback.print_exc()
            record_failure(chain[place:], str(error) if isinstance(error, RunError) else repr(error))
            return


def record_failure(trials: Sequence[Trial], message: str) -> None:
    for trial in trials:
        warn(f"{trial.spec.title} failed: {message}")
        if not trial.is_recorded:
            _begin(trial)
        RunFailure(spec=trial.spec, message=message).write(trial.folder / FAILURE_FILE)


def execute(trial: Trial, device: Device) -> None:
    spec = trial.spec
    with locked(trial.folder) if device.writes else nullcontext():
        refuse_other_kinds(trial.folder, RUN_FILE)  # another command may have begun since the trial was planned
        trial.refuse_other_work()
        if trial.finished:
            return
        if ADAPTED in spec.conditions:
            _begin(trial)
            adapt_and_score(trial, device)
            return
        seed = spec.seed if spec.initial_seed is None else spec.initial_seed
        trainer = trial.assembly.trainer(*trial.split(), seed, device)
        if device.writes:
            _begin(trial)
        device.gather([])  # no rank looks for a checkpoint before a stranger's is cleared
        if trial.reuses:
            history = RunResult.read(trial.reuses / RESULT_FILE).history
            state = TrainingState(history=history, best=read_model(trial.reuses, trial.builder)[1].state_dict())
        else:
            with _at_validations(trial, trainer) as log:
                state = trainer.fit(trial.folder / CHECKPOINT_FILE, spec.title, log)
        if device.writes:
            _finish(trial, trainer, state)


def _begin(trial: Trial) -> None:
    """Without a record, a checkpoint in the folder belongs to no run that we know."""
    remove_partial_files(trial.folder)
    for name in (RESULT_FILE, FAILURE_FILE, *([] if trial.is_recorded else [CHECKPOINT_FILE])):
        (trial.folder / name).unlink(missing_ok=True)
    trial.record.write(trial.folder / RUN_FILE)


def _finish(trial: Trial, trainer: Trainer, state: TrainingState) -> None:
    spec, assembly, title = trial.spec, trial.assembly, f"{trial.spec.title}: scoring"
    card = assembly.card(trainer, list(spec.sources))
    model = assembly.model(card, state.best, trainer.device)
    task, (test, aside, overlap) = model.task, trial.scored()
    outcomes = save_and_score(model, trial.folder, trial.model, trainer.sources, test, title)
    if spec.left_out and test:
        outcomes[LEFT_OUT] = outcomes.pop("test")
    oracle = {}
    if aside:
        last = assembly.model(card, state.best | state.last, trainer.device) if state.last else model
        oracle = {ORACLE_VAL: last.assess(aside), ORACLE_TEST: last.assess(test) if state.last else outcomes["test"]}
    best = trainer.chosen(state)
    assert best is not None  # the last step always competes
    result = RunResult(
        spec=spec,
        scores=[score for split, part in outcomes.items() for score in task.scores(split, part)],
        estimates={split: task.estimate(part, trainer.metric) for split, part in outcomes.items()},
        overlap=overlap,
        history=state.history,
        chosen_step=best.step,
        selection=trainer.selection_rule,
        metric=trainer.metric,
        train_samples=len(trainer.sources.train),
        feature_norms=feature_norms([outcome for part in outcomes.values() for outcome in part]),
        unfamiliar={
            split: float(np.mean([bool(card.familiarity.is_unfamiliar(outcome.style)) for outcome in part]))
            for split, part in outcomes.items()
            if card.familiarity and card.familiarity.threshold
        },
        seconds=state.seconds,
        environment=environment(trainer.device.where),
        model_digest=card.digest,
        val_mean=trial.settings.train.val_mean,
        oracle=[score for split, part in oracle.items() for score in task.scores(split, part)],
    )
    result.write(trial.folder / RESULT_FILE)
    (trial.folder / CHECKPOINT_FILE).unlink(missing_ok=True)
    scores = [f"{split} {estimate}" for split, estimate in result.estimates.items()]
    kept = f"kept step {best.step}; " if trainer.schedule.steps > 1 else ""
    say(f"{spec.title}: {kept}{result.metric} {', '.join(scores) or 'not scored'}.")


@contextmanager
def _at_validations(trial: Trial, trainer: Trainer) -> Iterator[Callable[[Validation], None]]:
    """What follows each validation: the curves for TensorBoard."""
    with ExitStack() as stack:
        writer = None
        if trial.settings.run.tensorboard and trainer.device.writes:
            tensorboard = import_extra("torch.utils.tensorboard", "tensorboard")
            writer = stack.enter_context(tensorboard.SummaryWriter(trial.folder / "tensorboard"))

        def log(validation: Validation) -> None:
            values = {"train/loss": validation.train_loss, "val/score": validation.score} | validation.logged
            values |= {f"feature_norm/{domain}": norm for domain, norm in validation.feature_norms.items()}
            for name, value in values.items():
                if writer and value is not None:
                    writer.add_scalar(name, value, validation.step)

        yield log
