"""What a run and a benchmark store about themselves."""

import hashlib
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, Self

import torch

from farfield.core.errors import InputError, abridge
from farfield.core.settings import TaskName
from farfield.metrics.metric import Estimate
from farfield.storage.files import write_csv
from farfield.storage.records import Figure, Record, Stored
from farfield.study.resolution import Resolved
from farfield.tasks.outcomes import Score
from farfield.training.selection import Validation

RUN_FILE, RESULT_FILE, STUDY_FILE = "run.json", "result.json", "study.json"
CHECKPOINT_FILE, FAILURE_FILE, SUMMARY_FILE = "checkpoint.pt", "failure.json", "summary.json"
COLUMNS = ("method", "variant", "target", "seed", "split", "domain", "metric", "value", "n")
SHIFT, TRIAL, LEFT_OUT = "shift", "trial", "left-out"  # conditions; a left-out source's scores have that split too
ORACLE_VAL, ORACLE_TEST = "oracle-val", "oracle-test"
Select = Literal["validation", "left-out", "oracle"]
ADAPTED = "adapted"  # the condition of a run that has seen its held-out pictures


class RunSpec(Stored):
    method: str
    conditions: dict[str, str] = {}  # whatever else sets the run apart, such as {"tafcal.tau": "0.3"}
    swept: str | None = None  # the conditions that sweeps vary, between commas
    target: tuple[str, ...]
    sources: tuple[str, ...]
    seed: int  # of the split
    initial_seed: int | None = None  # of the weights, batches and methods; by default the same
    drawn: dict[str, Any] = {}  # the settings that a search drew

    @property
    def trial(self) -> int:
        """Its place in a search. The first has the defaults, and is the run of a plain benchmark."""
        return int(self.conditions.get(TRIAL, 0))

    @property
    def left_out(self) -> str | None:
        """The source that it is scored on, in place of the held-out domains."""
        return self.conditions.get(LEFT_OUT)

    @property
    def swept_names(self) -> list[str]:
        return self.swept.split(",") if self.swept else []

    @property
    def variant(self) -> str:
        return variant_name(self.conditions)

    @property
    def target_name(self) -> str:
        return "+".join(self.target)

    @property
    def title(self) -> str:
        held_out = f"{self.target_name} held out" if self.target else "nothing held out"
        return ", ".join(filter(None, [self.method, self.variant, held_out, f"seed {self.seed}"]))

    @property
    def folder(self) -> Path:
        row = f"{self.method}-{self.variant}" if self.variant else self.method
        return Path("runs", _file_name(row), _file_name(self.target_name), f"seed{self.seed}")


def variant_name(conditions: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" if value else name for name, value in conditions.items())


def without(conditions: dict[str, str], *names: str) -> dict[str, str]:
    return {name: value for name, value in conditions.items() if name not in names}


def _file_name(text: str) -> str:
    safe = re.sub(r"[^\w+=.-]", "_", text)[:80].strip(".")
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


class Provenance(Stored):
    """All that must be the same for stored work to count as the work asked for."""

    settings: Resolved
    data: dict[str, str]  # a fingerprint of each domain
    files: dict[str, str]  # a fingerprint of each of the user's method files, of a weights file and of an own network

    def refuse_changes(self, now: Self, folder: Path) -> None:
        before, after, origins = self.settings.values, now.settings.values, now.settings.origins
        changes = [
            f"{key} was {before[key]} and is now {after[key]} (from {origins[key]})"
            for key in before
            if key in after and before[key] != after[key] and not key.startswith("run.")
        ]
        changes += [
            f"the data of {domain} was ({self.data.get(domain, 'absent')}) "
            f"and is now ({now.data.get(domain, 'absent')})"
            for domain in self.data | now.data
            if self.data.get(domain) != now.data.get(domain)
        ]
        changes += [
            f"the file of {name} was edited"
            for name in self.files
            if now.files.get(name, self.files[name]) != self.files[name]
        ]
        if changes:
            raise InputError(f"{folder} holds other work: {abridge(changes)}; undo that, or choose a new --out.")

    def joined(self, other: Self) -> Self:
        settings = self.settings.joined(other.settings)
        return other.model_copy(update={"settings": settings, "files": self.files | other.files})


class RunRecord(Record):
    """`run.json`, written before the first step."""

    provenance: Provenance
    spec: RunSpec
    skipped: list[str]


class RunResult(Record):
    """`result.json`, written last: a run is finished if it has this and the model that this names."""

    spec: RunSpec
    scores: list[Score]
    estimates: dict[str, Estimate] = {}  # of its own metric, by split
    overlap: int = 0  # held-out samples that were not scored, as the sources have their picture or patient
    history: list[Validation]
    chosen_step: int
    selection: str  # how that step was chosen, in words
    metric: str
    train_samples: int
    feature_norms: dict[str, Figure]  # by domain: the sources' validation data, and the held-out data
    unfamiliar: dict[str, float]  # by split, the share of samples that `predict` would warn of
    seconds: float
    environment: dict[str, str]
    model_digest: str | None = None
    val_mean: Literal["samples", "domains"] = "samples"
    oracle: list[Score] = []  # under DomainBed's splits, the last step's scores on both parts of the held-out domains


class RunFailure(Record):
    """`failure.json`: why a run stopped. The same command tries it again."""

    spec: RunSpec
    message: str


class PublishedRow(Stored):
    method: str
    conditions: dict[str, str] = {}
    scores: dict[str, float]  # fractions by held-out set; under "" where only the mean over all was printed


class Published(Stored):
    """A paper's figures, and how this study differs from the paper."""

    source: str
    targets: list[str]
    rows: list[PublishedRow]
    differences: list[str]
    claims: list[tuple[str, str]] = []  # that the first row beats the second


class Protocol(Stored):
    """Another testbed's protocol that a benchmark follows, and the size of its own studies."""

    key: str  # as given to --protocol
    name: str
    seeds: int
    trials: int


class StudyRecord(Record):
    """`study.json`: a benchmark's shared settings, and every run that was ever asked of it."""

    provenance: Provenance
    title: str
    data_path: str
    task: TaskName
    modalities: list[str] = []
    runs: list[RunSpec]
    arguments: dict[str, str]  # the argument that finds each method again
    baseline: str
    published: Published | None = None
    slurm_tasks: list[int] = []  # of the job array that shares out the runs
    select: Select = "validation"
    protocol: Protocol | None = None


def environment(device: torch.device) -> dict[str, str]:
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type}"
    versions = {name: version(name) for name in ("farfield", "torch", "timm", "numpy")}
    return versions | {"python": platform.python_version(), "device": hardware, "threads": str(torch.get_num_threads())}


def refuse_other_kinds(folder: Path, own_file: str) -> None:
    """A folder holds one kind of work, which its record tells."""
    for file, kind, work in ((RUN_FILE, RunRecord, "a single run"), (STUDY_FILE, StudyRecord, "a benchmark")):
        if file != own_file and kind.is_at(folder / file):
            raise InputError(f"{folder} holds {work}: choose a new --out.")


def read_study(folder: Path) -> tuple[StudyRecord, list[RunResult]]:
    """A benchmark's record, and those of its runs that are finished."""
    if not (folder / STUDY_FILE).is_file():
        raise InputError(f"{folder} has no {STUDY_FILE}: give the --out folder of benchmark, reproduce or demo.")
    study = StudyRecord.read(folder / STUDY_FILE)
    files = (folder / spec.folder / RESULT_FILE for spec in study.runs)
    return study, [RunResult.read(file) for file in files if file.exists()]


def read_failures(folder: Path, study: StudyRecord) -> list[RunFailure]:
    files = (folder / spec.folder / FAILURE_FILE for spec in study.runs)
    return [RunFailure.read(file) for file in files if file.exists()]


def has_outcome(results: Sequence[RunResult], failures: Sequence[RunFailure]) -> bool:
    """Whether a table would have a row. The runs that leave a source out make none."""
    return not all(each.spec.left_out for each in results) or not all(each.spec.left_out for each in failures)


def result_rows(results: Sequence[RunResult], *, oracle: bool = False) -> list[dict[str, Any]]:
    return [
        {"method": run.spec.method, "variant": run.spec.variant, "target": run.spec.target_name, "seed": run.spec.seed}
        | score.model_dump()
        for run in results
        for score in (run.scores + run.oracle if oracle else run.scores)
    ]


def write_results(folder: Path, rows: Sequence[dict[str, Any]]) -> None:
    write_csv(folder / "results.csv", COLUMNS, ([row[column] for column in COLUMNS] for row in rows))
