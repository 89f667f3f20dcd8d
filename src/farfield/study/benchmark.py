"""A benchmark: plan every run, refuse other work, and run what is missing."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from pydantic_core import to_jsonable_python

from farfield.core.assignments import by_section, flatten
from farfield.core.console import say, warn
from farfield.core.errors import InputError, abridge, unknown
from farfield.core.random import stream
from farfield.core.search import SearchRange, draw
from farfield.data.entries import Data
from farfield.storage.files import locked
from farfield.storage.outputs import Guard
from farfield.study.adapted_trial import adapted_trial
from farfield.study.cluster import own_share
from farfield.study.dry_run import announce
from farfield.study.planner import Fold, Planner, Variant, make_folds
from farfield.study.protocols import ProtocolPreset
from farfield.study.records import (
    COLUMNS,
    LEFT_OUT,
    STUDY_FILE,
    TRIAL,
    Provenance,
    Published,
    RunSpec,
    Select,
    StudyRecord,
    refuse_other_kinds,
)
from farfield.study.request import Names
from farfield.study.runner import Runner, chains
from farfield.study.trial import Trial


@dataclass(frozen=True)
class Benchmark:
    """What a benchmark compares."""

    title: str
    variants: Sequence[Variant]
    targets: Sequence[Names]
    seeds: int
    baseline: str | None = None
    search: int = 1  # trials of each variant
    select: Select | None = None  # this and the protocol are by default the folder's own
    protocol: str | None = None
    adapt: bool = False  # each run's model is also adapted to its held-out site
    published: Published | None = None


def run_benchmark(planner: Planner, runner: Runner, benchmark: Benchmark, out: Path, share: str | None) -> list[Trial]:
    """Returns this worker's trials."""
    stored = _stored_study(out)
    benchmark = _checked(benchmark, stored, out)
    worker, workers = own_share(share, stored.slurm_tasks if stored else ())
    folds = make_folds(planner.dataset, benchmark.targets, planner.chosen_sources)
    combinations = [variant.combination for variant in benchmark.variants]
    if benchmark.baseline not in (None, *(each.name for each in combinations), *(stored.arguments if stored else ())):
        raise InputError(f"The baseline '{benchmark.baseline}' is not among the methods: add it to --methods.")
    conditions = {"sources": "+".join(planner.chosen_sources)} if planner.chosen_sources else {}
    places = [(variant.under(conditions, {}), fold) for fold in folds for variant in benchmark.variants]
    if benchmark.select == "left-out":
        places += [each for place in places for each in _leaving_out(*place)]
    published = benchmark.published
    if protocol := ProtocolPreset.named(benchmark.protocol) if benchmark.protocol else None:
        planner.request = protocol.request(planner.request, planner.dataset.task, folds)
        published = protocol.beside(planner.dataset, planner.request, planner.resolve(combinations), folds)
    guard = planner.guard(combinations)
    claim_report(out, guard)
    data, shared = planner.read(combinations)
    if stored:
        stored.provenance.refuse_changes(shared, out)

    earlier = {spec.folder: spec for spec in stored.runs} if stored else {}
    maker = _TrialMaker(planner, out, data, shared, protocol, earlier)
    searches = [maker.search(*place, seed, benchmark.search) for seed in range(benchmark.seeds) for place in places]
    if fixed := sorted({search[0].spec.method for search in searches if len(search) < benchmark.search}):
        warn(f"{abridge(fixed)} has nothing to search, as each setting with a range is given: it runs once.")
    # Trial by trial, so that an interrupted search has treated all methods alike and a longer one keeps its shares.
    trials = sorted(itertools.chain(*searches), key=lambda trial: trial.spec.trial)
    trials += [adapted_trial(trial, out) for trial in trials if benchmark.adapt]
    trials = [replace(trial, published_splits=published is not None) for trial in trials]
    for trial in trials:
        trial.claim(guard)
    own = [trial for chain in chains(trials)[worker :: max(1, len(workers))] for trial in chain]
    if len(workers) > 1:
        say(f"This is share {worker + 1} of {len(workers)} of the benchmark's {len(trials)} runs.")
    announce(own, shared.settings, runner.device)
    asked = StudyRecord(
        title=benchmark.title,
        data_path=str(planner.path),
        task=planner.dataset.task,
        modalities=list(planner.dataset.modalities),
        provenance=shared,
        runs=[trial.spec for trial in trials],
        arguments={trial.combination.name: trial.combination.text for trial in trials},
        baseline=benchmark.baseline or (stored.baseline if stored else "erm"),
        published=published,
        select=benchmark.select or "validation",
        protocol=protocol.record() if protocol else None,
        slurm_tasks=[] if share else workers,
    )
    _add_to_record(asked, out)
    runner.run(own)
    return own


def _checked(benchmark: Benchmark, stored: StudyRecord | None, out: Path) -> Benchmark:
    """With the rule and the protocol that the folder remembers."""
    if benchmark.seeds < 1 or not benchmark.variants:
        raise InputError("There is nothing to run: give --methods at least one name, and --seeds 1 or more.")
    if benchmark.search < 1:
        raise InputError(f"--search cannot be {benchmark.search}: give the number of settings to try, 1 or more.")
    if benchmark.select not in (None, *get_args(Select)):
        raise unknown("rule of selection", str(benchmark.select), get_args(Select))
    if stored:
        asked, protocol = benchmark.protocol, stored.protocol.key if stored.protocol else None
        if asked not in (None, protocol):
            raise InputError(f"{out} holds other work: it did not follow --protocol {asked}; choose a new --out.")
        benchmark = replace(benchmark, select=benchmark.select or stored.select, protocol=protocol)
    if benchmark.adapt and (benchmark.search > 1 or benchmark.select not in (None, "validation")):
        raise InputError("--adapt takes neither --search nor --select: search first, and give its choice with --set.")
    return benchmark


@dataclass(frozen=True)
class _TrialMaker:
    planner: Planner
    out: Path
    data: Data
    shared: Provenance
    protocol: ProtocolPreset | None
    stored: dict[Path, RunSpec]  # by folder

    def search(self, variant: Variant, fold: Fold, seed: int, count: int) -> list[Trial]:
        """The run with the defaults, and then the drawn ones. It stands alone if there is nothing to draw."""
        request = self.planner.request
        usual, ranges = self.protocol.for_sources(request, len(fold.sources)) if self.protocol else ({}, {})
        given = request.given | variant.settings
        variant = replace(variant, settings=usual | variant.settings)
        trials = [self._trial(variant, fold.spec(variant, seed))]
        for number in range(1, count):
            later = variant.under({TRIAL: str(number)}, {})
            spec = fold.spec(later, seed)
            # A stored trial keeps what it drew, even if a later release has other ranges.
            earlier = self.stored.get(spec.folder)
            drawn = earlier.drawn if earlier else drawn_settings(trials[0], number, ranges)
            if drawn := {key: value for key, value in drawn.items() if key not in given}:
                trials.append(self._trial(later.under({}, drawn), spec.model_copy(update={"drawn": drawn})))
        return trials

    def _trial(self, variant: Variant, spec: RunSpec) -> Trial:
        trial = self.planner.trial(variant, spec, self.out / spec.folder, self.data, self.shared)
        if variant.reuses is not None:
            trial = replace(trial, reuses=self.out / spec.model_copy(update={"conditions": variant.reuses}).folder)
        return replace(trial, model=None) if spec.trial or spec.left_out else trial


def drawn_settings(first: Trial, number: int, in_place: Mapping[str, SearchRange]) -> dict[str, Any]:
    """Those of a search's later trial: each that has a range, declared or given `in_place` of that.

    Every section draws from its own stream of (seed, number), so methods are paired in what they share.
    """
    methods, seed = first.combination.methods, first.spec.seed
    usual = by_section(first.record.provenance.settings.values)
    takes_steps = not any(method.overrides("fit") for method in methods)
    sections = first.combination.sections if takes_steps else {method.name: method.Settings for method in methods}
    own = {name: draw(kind, stream(seed, "search", number, name), usual[name]) for name, kind in sections.items()}
    drawn = flatten(own)
    if takes_steps:
        drawn |= {key: within.draw(stream(seed, "search", number, key), None) for key, within in in_place.items()}
    return to_jsonable_python(drawn)


def _leaving_out(variant: Variant, fold: Fold) -> list[tuple[Variant, Fold]]:
    """For each source, the run that trains on the others and is scored on it."""
    if len(fold.sources) < 2:
        raise InputError(
            f"--select left-out leaves each source out in turn, and {fold.sources[0]} is the only one: "
            "add a source, or use --select validation."
        )
    needy = [method.name for method in variant.combination.methods if method.needs_domains]
    if needy and len(fold.sources) < 3:
        raise InputError(
            f"{needy[0]} needs two source domains, and --select left-out leaves it one of "
            f"{' and '.join(fold.sources)}: add a source, or use --select validation."
        )
    others = {source: tuple(each for each in fold.sources if each != source) for source in fold.sources}
    return [(variant.under({LEFT_OUT: source}, {}), Fold(fold.target, rest)) for source, rest in others.items()]


def _stored_study(out: Path) -> StudyRecord | None:
    refuse_other_kinds(out, STUDY_FILE)
    return StudyRecord.find(out / STUDY_FILE)


def claim_report(out: Path, guard: Guard) -> None:
    def is_ours(path: Path) -> bool:
        reworked = path.name == "results.csv" and path.read_bytes().splitlines()[0] != ",".join(COLUMNS).encode()
        return StudyRecord.is_at(out / STUDY_FILE) and not reworked

    files = [out / STUDY_FILE, out / "report.html", out / "results.csv", *out.glob("tables/*.*")]
    guard.claim(files, folders=[out / "tables"], ours=is_ours)


def _add_to_record(study: StudyRecord, out: Path) -> None:
    with locked(out, wait=True):  # the tasks of a job array all come through here
        if stored := _stored_study(out):
            stored.provenance.refuse_changes(study.provenance, out)
            study.provenance = stored.provenance.joined(study.provenance)
            study.runs = list({spec.folder: spec for spec in [*stored.runs, *study.runs]}.values())
            study.arguments = stored.arguments | study.arguments
            study.published = study.published or stored.published
            study.slurm_tasks = study.slurm_tasks or stored.slurm_tasks
        study.write(out / STUDY_FILE)
