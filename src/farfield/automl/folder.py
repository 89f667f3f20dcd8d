"""One call of `auto` in its folder: what it finds there, and what it leaves."""

import json
import math
import shutil
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from farfield.automl.clock import Clock
from farfield.automl.entrant import TRIALS_FOLDER, Effort, Member
from farfield.automl.final_model import FinalModel, final_model
from farfield.automl.pool import Pool
from farfield.automl.portfolio import shortlist
from farfield.automl.search import Search
from farfield.automl.summary import AutoSummary, add_candidates, add_findings
from farfield.automl.suspects import SUSPECTS_FILE
from farfield.core.console import say, warn
from farfield.core.errors import InputError, abridge, unknown
from farfield.core.settings import AutoSettings
from farfield.data.entries import read_data
from farfield.data.splits import held_out, marks_of, unseen
from farfield.evidence.operating_point import operating_point_in_words
from farfield.pipeline.card import CARD, is_whole, write_model
from farfield.pipeline.model import Model
from farfield.pipeline.to_outline import worth_outlining
from farfield.storage.files import remove_partial_files, write_csv
from farfield.study.planner import Planner
from farfield.study.records import SUMMARY_FILE, refuse_other_kinds
from farfield.study.runner import Runner

READING_SHARE, LEAST_READING = 0.25, 10  # of the minutes, and in seconds
RANKING_SHARE, COMPARED = 0.03, 40  # of the minutes; outlined pictures that the others are held against
PAGE_FILE, TARGET_FILE, OUTLINE_FILE = "report.html", "predictions-test.csv", "to-outline.csv"
FIT_FOLDERS = f"*/{'[0-9a-f]' * 12}"


class _Saved(NamedTuple):
    members: dict[str, Member]
    efforts: dict[str, Effort]
    final: FinalModel
    folded: int  # how many candidates' folds it knew of


def earlier_summary(planner: Planner, sources: tuple[str, ...], seed: int, out: Path) -> AutoSummary | None:
    """Return the summary that an earlier call left in `out`, if any, and check that the folder may be written to."""
    refuse_other_kinds(out, SUMMARY_FILE)
    earlier = AutoSummary.read(out / SUMMARY_FILE) if AutoSummary.is_at(out / SUMMARY_FILE) else None
    files = [out / each for each in (SUMMARY_FILE, PAGE_FILE, TARGET_FILE, SUSPECTS_FILE, OUTLINE_FILE)]
    planner.guard().claim(files, folders=[out / "model", out / TRIALS_FOLDER], ours=lambda path: bool(earlier))
    if earlier and (tuple(earlier.sources), earlier.seed) != (sources, seed):
        raise _other_work(out, f"on {abridge(earlier.sources)} with the seed {earlier.seed}")
    return earlier


def _other_work(out: Path, how: str) -> InputError:
    return InputError(f"{out} holds other work, {how}: choose a new --out.")


def new_search(
    planner: Planner,
    sites: tuple[str, ...],
    seed: int,
    out: Path,
    runner: Runner,
    clock: Clock,
    own: AutoSettings,
    read: int,
) -> Search:
    """Set up a search and say what is to be learned.

    It reads at least `read` samples of each site, and writes nothing.
    """
    pool = Pool(planner, sites, seed, max(LEAST_READING, READING_SHARE * clock.seconds), read, own.balance)
    info, given = pool.entries[0].info, planner.request.given
    plain = info.spacing is None and info.shape[1] == 3
    candidates = shortlist(planner.task.family, runner.kind, own.candidates, given, plain_pictures=plain)
    if not (own.candidates or planner.task.takes_augmentation):  # the answer may be a size or a place
        candidates = [each for each in candidates if each.settings.get("model.crop") != "object"]
    areas = ([math.prod(each.info.shape[2:]) for each in pool.entries if each.sample.domain == site] for site in sites)
    side = math.sqrt(min(median(each) for each in areas if each))  # what the coarsest site shows is enough
    search = Search(pool, [each.for_pictures(side) for each in candidates], out, runner, clock, own)
    where = f" at {len(sites)} sites ({abridge(sites)})" if len(sites) > 1 else ""
    say(f"Learning {search.task.in_words()} from {pool.readable:,} samples{where}.")
    for notice in search.task.notices(pool.entries):
        say(notice)
    return search


def run_search(
    search: Search, given: dict[str, object], replayed: AutoSummary | None
) -> tuple[AutoSummary, FinalModel]:
    """Run or replay the search, and save its model.

    Call it while holding the folder's lock. `given` are the user's settings.
    """
    pool, out, saved = search.pool, search.out, list[_Saved]()
    summary = AutoSummary(
        sources=list(pool.sites),
        seed=pool.seed,
        metric=search.metric,
        settings=json.loads(json.dumps(given, default=str)),
        data=pool.fingerprints(pool.pictures_read),
        pictures=pool.pictures_read,
        samples_given=pool.readable,
    )
    minutes = (replayed and replayed.minutes_given) or min(search.clock.seconds / 60, 1e9)
    if earlier := earlier_summary(pool.planner, pool.sites, pool.seed, out):
        _refuse_changes(earlier, summary, pool, out)
        search.known.has_model = is_whole(out / "model", None)
        search.precisions = {name: effort.precision for name, effort in earlier.members.items() if earlier.data}
        if not replayed and (earlier.minutes_given or 0) >= minutes and _asks_the_same(earlier, summary):
            replayed, minutes = earlier, earlier.minutes_given or 0  # fewer minutes must not undo what more have done
    else:
        summary.write(out / SUMMARY_FILE)

    def save(members: dict[str, Member], efforts: dict[str, Effort]) -> None:
        saved[:] = [_Saved(members, efforts, final := final_model(search, members), len(search.folded))]
        remove_partial_files(out / "model")
        write_model(out / "model", final.model.card, final.model.module)
        add_findings(summary, search, final, efforts)
        add_candidates(summary, search)
        summary.write(out / SUMMARY_FILE)

    search.save = save
    _replay(search, replayed) if replayed else search.run()
    members, efforts, final, folded = saved[0]
    if folded < len(search.folded):  # a rival that lost overall may be what some sites would have chosen
        digest, final = final.model.card.digest, final_model(search, members)
        final.model.card.digest = digest
        final.model.card.write(out / "model" / CARD)
        add_findings(summary, search, final, efforts)
    add_candidates(summary, search)
    summary.skipped, summary.minutes_given = (replayed or summary).skipped, minutes
    kept = {folder for entrant in search.entrants.values() for folder in entrant.kept}
    for folder in set((out / TRIALS_FOLDER).glob(FIT_FOLDERS)) - kept:
        shutil.rmtree(folder)
    return summary, final


def _refuse_changes(earlier: AutoSummary, now: AutoSummary, pool: Pool, out: Path) -> None:
    """Raise an error if the folder holds other work.

    Its model may be in use, so only more of the same work may replace it.
    """
    if earlier.settings is None or now.settings is None or not earlier.members:
        return
    keys = (key for key in earlier.settings | now.settings if not key.startswith(("auto.", "page.", "run.")))
    if changed := [key for key in keys if earlier.settings.get(key) != now.settings.get(key)]:
        raise _other_work(out, f"with another {abridge(changed)}")
    if earlier.data != pool.fingerprints(earlier.pictures) or (now.samples_given or 0) > (earlier.samples_given or 0):
        raise _other_work(out, "on other samples or labels")


def _asks_the_same(earlier: AutoSummary, now: AutoSummary) -> bool:
    before, after = (each.settings or {} for each in (earlier, now))
    return all(before.get(key) == after.get(key) for key in ("auto.candidates", "auto.milliseconds"))


def _replay(search: Search, replayed: AutoSummary) -> None:
    finished = {each.name: each.effort for each in replayed.tried if not each.remark}
    for name in (finished | replayed.members).keys() - search.candidates.keys():
        raise unknown("candidate", name, search.candidates)
    team = {name: effort for name, effort in finished.items() if search.candidates[name].frozen}
    networks = [{name: effort} for name, effort in finished.items() if name not in team]
    search.replay([team] * bool(team) + networks, replayed.members)


def ask_for_outlines(search: Search, model: Model) -> list[str]:
    """Write which of the sources' unlabelled pictures to outline next, and return a sentence on it."""
    pool, most = search.pool, model.task.ranked_unlabelled
    samples = (sample.sized_by(pool.planner.data_settings) for sample, _ in pool.planner.dataset.unlabelled)
    waiting = [each for each in samples if each.domain in pool.sites and each.splits != ("test",)]
    if not (most and waiting) or model.card.preprocessing.takes_scans:
        return []
    known = model.assess(pool.entries[: min(COMPARED, search.known.samples)], "Comparing pictures", thorough=False)
    ranked = worth_outlining(model, waiting, known, RANKING_SHARE * search.clock.seconds)
    write_csv(
        search.out / OUTLINE_FILE, ["path", "domain"], ([each.images[0].absolute(), each.domain] for each in ranked)
    )
    count = "1 picture has" if len(waiting) == 1 else f"{len(waiting):,} pictures have"
    first = ", ".join(each.name for each in ranked[:3])
    return [
        f"{count} no mask. To improve the model, outline these first: {first}. {OUTLINE_FILE} has the order."
    ] * bool(ranked)


def score_target(search: Search, model: Model, target: tuple[str, ...], summary: AutoSummary) -> None:
    """Score the saved model at the held-out site, and add that to the summary. This is the only look at that site."""
    start, pool, planner = time.monotonic(), search.pool, search.pool.planner
    samples = [sample for sample in planner.dataset.samples if sample.domain in target]
    dataset = replace(planner.dataset, samples=samples, problems=[], notices=[])
    data = read_data(
        planner.path, dataset, planner.data_settings, model.card.preprocessing.size, model.card.preprocessing.masks
    )
    given = held_out(data.entries, target)
    entries = unseen(given, marks_of(pool.entries))
    summary.target, summary.target_overlap = list(target), len(given) - len(entries)
    if not entries:
        return warn(f"{'+'.join(target)} is not scored, as all its pictures or patients were used in training.")
    for notice in set(model.task.notices(entries)) - set(search.task.notices(pool.entries)):
        say(notice)
    outcomes = model.assess(entries, f"Scoring {'+'.join(target)}")
    model.task.output.write_outcomes(search.out / TARGET_FILE, outcomes)
    summary.target_score = model.task.estimate(outcomes, search.metric)
    summary.target_remarks = operating_point_in_words(model.task, outcomes) if model.task.thresholds else []
    summary.target_minutes = round((time.monotonic() - start) / 60, 2)
