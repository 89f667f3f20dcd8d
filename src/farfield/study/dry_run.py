"""Trying every run briefly before any starts, so that bad settings fail early and the time can be estimated."""

import statistics
import time
from collections.abc import Sequence

from farfield.core.console import say
from farfield.core.errors import import_extra
from farfield.data.dataset import sites_in_words
from farfield.data.splits import Sources
from farfield.formats import hounsfield
from farfield.functional.random import seeded
from farfield.methods.base import PlanContext
from farfield.study.records import LEFT_OUT, RESULT_FILE, TRIAL, variant_name, without
from farfield.study.resolution import Resolved
from farfield.study.trial import Trial
from farfield.training.device import Device
from farfield.training.loop import Trainer
from farfield.training.schedule import Schedule

PREDICTION_COST = 0.35  # of an input, beside training on it


def announce(trials: Sequence[Trial], shared: Resolved, device: Device) -> None:
    settings, missing = shared.settings(), [trial for trial in trials if not trial.finished]
    seconds, notices = dry_run(missing, device)
    estimate = f"; about {in_words(seconds)} here" if missing else ""
    finished = len(trials) - len(missing)
    setup = f"{shared.describe()}, {settings.optimizer.name}, {settings.train.precision}."
    if settings.model.planned:
        plans = (
            f"\nPlan from {sites_in_words(each.spec.sources)}: {each.record.provenance.settings.describe_plan()}"
            for each in trials
        )
        setup = "--set overrides any part of a plan." + "".join(dict.fromkeys(plans))
    say(
        f"Preset {shared.preset} on {device.where}: {setup}\n"
        f"{len(trials)} {'run' if len(trials) == 1 else 'runs'}, {finished} finished already{estimate}."
    )
    for notice in notices:
        say(notice)


def dry_run(trials: Sequence[Trial], device: Device) -> tuple[float, list[str]]:
    """The estimated seconds of all the trials, and what the user should know about them."""
    seconds, sample_seconds, notices = 0.0, dict[tuple[str, str], float](), list[str]()
    for trial in trials:
        spec, train = trial.spec, trial.settings.train
        if (trial.folder / RESULT_FILE).exists():
            notices.append(f"The model of {trial.folder} is missing or damaged, so it is trained again.")
        if trial.settings.run.tensorboard:
            import_extra("torch.utils.tensorboard", "tensorboard")
        (task, sources), (test, _, overlap) = trial.split(), trial.scored()
        if overlap:
            site = spec.left_out or spec.target_name
            notices.append(
                f"{overlap:,} samples of {site} are not scored, as the sources have their picture or patient."
            )
        if trial.record.provenance.settings.plan.get("augment.flip") == 0:
            notices.append("Nothing is flipped, as two classes keep to their sides; --set augment.flip=0.5 flips.")
        notices += task.notices(test) + hounsfield.notices(task.preprocessing.ct_windows)
        if train.select == "best" and len(sources.val) < task.least_validation:
            notices.append(
                f"The validation data ({len(sources.val)} samples) is too small to choose by, so the last step is kept."
            )
        schedule = Schedule.of(train, task.geometry.count_inputs(sources.train))
        # A search's trials and its left-out runs take as long for a sample as their first run does.
        variant = spec.method, variant_name(without(spec.conditions, TRIAL, LEFT_OUT))
        if variant not in sample_seconds:
            one_of_each_domain = list({entry.sample.domain: entry for entry in sources.train}.values())
            trainer = trial.assembly.trainer(task, Sources(one_of_each_domain, []), spec.seed, device)
            if not sample_seconds:
                to_prepare = trainer.task.geometry.seconds_to_prepare(sources.train)
                seconds += to_prepare * len(trial.data.entries) / len(sources.train)
            sample_seconds[variant] = time_a_step(trainer) / train.batch_size
            plan = PlanContext(schedule.steps, trainer.learner.competes_from)
            notices += [notice for method in trainer.learner.members[0].methods for notice in method.notices(plan)]
        validated = task.geometry.count_inputs(sources.val, slices=train.val_slices) * len(schedule.validation_steps)
        scored = 2 * task.geometry.count_inputs(sources.val + test)  # in full precision
        trained = 0 if trial.reuses else schedule.steps * train.batch_size + PREDICTION_COST * validated
        seconds += sample_seconds[variant] * (trained + PREDICTION_COST * scored)
    return seconds, list(dict.fromkeys(notices))


def time_a_step(trainer: Trainer, steps: int = 2) -> float:
    seconds = []
    with seeded("rehearsal"):
        for step in range(min(steps, trainer.schedule.steps)):
            start = time.perf_counter()
            trainer.take_step(trainer.learner, next(trainer.loader.batches(range(step, step + 1))), step)
            trainer.device.wait()
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:] or seconds)  # the first warms up


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(5, round(seconds / 5) * 5)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
