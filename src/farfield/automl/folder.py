"""One call of `auto` in its folder: what it finds there, and what it leaves."""

import math
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from farfield.automl.attempts import TRIALS_FOLDER, Attempt, Effort
from farfield.automl.pace import Clock
from farfield.automl.pool import Pool
from farfield.automl.portfolio import Candidate, shortlist
from farfield.automl.search import Search
from farfield.automl.summary import AutoSummary, Tried, add_estimate, progress_of
from farfield.core.console import say, warn
from farfield.core.errors import InputError, abridge, unknown
from farfield.core.settings import AutoSettings
from farfield.data.entries import read_data
from farfield.data.splits import held_out, marks_of, unseen
from farfield.pipeline.card import CARD, ModelCard
from farfield.pipeline.model import Model
from farfield.study.planner import Fold, Planner
from farfield.study.records import SUMMARY_FILE, refuse_other_kinds
from farfield.study.runner import Runner
from farfield.tasks.outcomes import Outcome

READING_SHARE = 0.1  # of the minutes
PAGE_FILE, TARGET_FILE = "report.html", "predictions-test.csv"


def earlier_summary(planner: Planner, sources: tuple[str, ...], seed: int, out: Path) -> AutoSummary | None:
    """It also makes sure that the folder may be written to."""
    refuse_other_kinds(out, SUMMARY_FILE)
    earlier = AutoSummary.read(out / SUMMARY_FILE) if AutoSummary.is_at(out / SUMMARY_FILE) else None
    files, folders = (
        [out / each for each in (SUMMARY_FILE, PAGE_FILE, TARGET_FILE)],
        [out / "model", out / TRIALS_FOLDER],
    )
    planner.guard().claim(files, folders=folders, ours=lambda path: bool(earlier))
    if earlier and (tuple(earlier.sources), earlier.seed) != (sources, seed):
        raise InputError(
            f"{out} holds other work, on {abridge(earlier.sources)} with the seed {earlier.seed}: choose a new --out."
        )
    return earlier


def new_search(
    planner: Planner, fold: Fold, seed: int, out: Path, runner: Runner, clock: Clock, own: AutoSettings, read: int
) -> Search:
    """It reads at least `read` samples of each site, and writes nothing."""
    pool = Pool(planner, fold.sources, seed, READING_SHARE * clock.seconds, read)
    info = pool.data(1).entries[0].info
    plain = info.spacing is None and info.shape[1] == 3
    candidates = shortlist(
        planner.task.family, runner.kind, own.candidates, planner.request.given, plain_pictures=plain
    )
    some = pool.data(pool.sizes[0]).entries
    areas = ([math.prod(each.info.shape[2:]) for each in some if each.sample.domain == site] for site in pool.sites)
    side = math.sqrt(min(median(each) for each in areas if each))  # what the coarsest site shows is enough

    def suited(candidate: Candidate) -> Candidate:
        if not (candidate.preferred_with and pool.leaves_sites_out):
            return candidate.for_pictures(side)
        planned = Attempt(pool, out, candidate, Effort(pictures=pool.sizes[-1])).final.settings.model
        return candidate.model_copy(update={"preferred": planned.backbone == candidate.preferred_with})

    return Search(pool, list(map(suited, candidates)), out, runner, clock, own)


def run_search(search: Search, replayed: AutoSummary | None) -> AutoSummary:
    """Call it while holding the folder's lock."""
    pool, known, by_name = search.pool, list[Tried](), {each.name: each for each in search.candidates}

    def attempt(name: str, effort: Effort) -> Attempt:
        if name not in by_name:
            raise unknown("candidate", name, by_name)
        return search.attempt(by_name[name], effort)

    earlier = earlier_summary(pool.planner, pool.sites, pool.seed, search.out)
    if earlier and not replayed:
        search.earlier_steps = {name: each.steps or each.fit_steps or 0 for name, each in earlier.members.items()}
        for tried in (each for each in earlier.tried if each.name in by_name):
            again = replace(attempt(tried.name, tried.effort), seconds=tried.seconds, remark=tried.remark)
            if tried.remark.startswith("dropped") or all(trial.finished for trial in again.folds):
                search.record(again)
                known.append(tried)
    search.on_progress = lambda: progress_of(search, known).write(search.out / SUMMARY_FILE)
    if not earlier:
        search.on_progress()
    if replayed:
        attempts = [attempt(each.name, each.effort) for each in replayed.tried if not each.remark]
        search.replay(attempts, [attempt(name, effort) for name, effort in replayed.members.items()])
    else:
        search.run()
    summary = progress_of(search, known)
    add_estimate(summary, search, ModelCard.read(search.out / "model" / CARD).verdict)
    return summary


def left_out_outcomes(search: Search, model: Model, most: int) -> tuple[list[Outcome], dict[str, bytes]]:
    """Those of the model's members under its calibration, and pictures of some."""
    if not search.table.columns:
        return [], {}
    outcomes = model.task.calibrator.averaged(search.table.aligned(tuple(each.candidate.name for each in search.model)))
    # Only a fold's own network can draw on a site that it left out.
    if drawn := [file for trial in search.evidence[0].folds for file in sorted(trial.folder.glob("*.png"))]:
        return outcomes, {str(file): file.read_bytes() for file in drawn[:most]}
    entries = {each.sample.name: each for each in search.pool.data(search.pool.sizes[-1]).entries}
    return outcomes, model.task.output.examples(
        model.module, [entries[each.sample.name] for each in outcomes], outcomes, most
    )


def score_target(search: Search, model: Model, target: tuple[str, ...], summary: AutoSummary) -> None:
    """The first and only look at the held-out site, once the model is saved. The summary gains its score."""
    start, pool, planner = time.monotonic(), search.pool, search.pool.planner
    samples = [sample for sample in planner.dataset.samples if sample.domain in target]
    dataset = replace(planner.dataset, samples=samples, problems=[], notices=[])
    data = read_data(
        planner.path, dataset, planner.data_settings, model.card.preprocessing.size, model.card.preprocessing.masks
    )
    given = held_out(data.entries, target)
    entries = unseen(given, marks_of(pool.data(pool.sizes[-1]).entries))
    summary.target, summary.target_overlap = list(target), len(given) - len(entries)
    if not entries:
        return warn(f"{'+'.join(target)} is not scored, as the sources have all its pictures or patients.")
    for notice in model.task.notices(entries):
        say(notice)
    outcomes = model.assess(entries, f"Scoring {'+'.join(target)}")
    model.task.output.write_outcomes(search.out / TARGET_FILE, outcomes)
    summary.target_score = model.task.estimate(outcomes, pool.metric)
    summary.target_minutes = round((time.monotonic() - start) / 60, 2)
