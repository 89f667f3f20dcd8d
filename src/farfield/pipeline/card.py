"""The model folder: `model.json` and `model.safetensors`. It needs no download, no data and no pickle."""

import errno
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from farfield.core.errors import InputError
from farfield.core.names import fold
from farfield.core.settings import TaskName
from farfield.data.preprocessing import Preprocessing
from farfield.metrics.metric import LEAST_SKILL, METRICS, Estimate
from farfield.models.architecture import Architecture
from farfield.models.backbones import Builder
from farfield.models.network import Network
from farfield.models.predictor import Predictor
from farfield.models.transformers import under_todays_names
from farfield.nn import TAFCal
from farfield.pipeline.familiarity import Familiarity
from farfield.storage.files import file_digest, replacing
from farfield.storage.records import Record, Stored
from farfield.tasks import Task, task_named
from farfield.tasks.clusters import Clusters
from farfield.tasks.source_statistics import SourceStatistics
from farfield.tasks.steps import Review, Step

CARD, WEIGHTS = "model.json", "model.safetensors"
UNPROVEN = "is not shown to work"


class Calibration(Stored):
    """A TAF-Cal layer that acts at prediction."""

    after: str
    tau: float
    softening: float


class MemberCard(Stored):
    """One of the networks whose probabilities are averaged."""

    architecture: Architecture
    calibration: list[Calibration] = []


class Parent(Stored):
    """The model that this one started from."""

    folder: str
    digest: str
    method: str


class Adaptation(Stored):
    """What `adapt` did to the parent."""

    method: str | None  # None if it kept the parent's weights


class Verdict(Stored):
    """What is known of how well a model works. It goes wherever the model does."""

    score: Estimate
    on: str  # where it was measured, to follow "on": "sites that were left out of training"
    next_site: tuple[float, float] | None = None  # holds the score at a new site four times in five
    is_borrowed: bool = False  # that range comes from other data sets, as no site could be left out
    ranking: Estimate | None = None  # the AUC within each of those sites

    @property
    def only_ranks(self) -> bool:
        """Whether the order of its scores holds at a new site though its answers do not."""
        return not self.score.works and bool(self.ranking and self.ranking.works)

    def __str__(self) -> str:
        return self.of("model")

    def of(self, subject: str) -> str:
        score, metric = self.score, METRICS[self.score.metric]
        found = f"{score.title} on {self.on} is {score}"
        if score.works:
            return f"The {subject}'s {found}. {score.against_guessing} {self.at_next_site}".strip()
        if self.only_ranks:
            return (
                f"At a new site this {subject} still ranks the samples, but its scores shift: "
                f"its mean AUC within sites is {self.ranking}, while its {found} "
                f"and guessing reaches {metric.text(score.guessing)}. "
                "`farfield adapt` corrects that shift from the new site's pictures."
            )
        doubt = "does not work" if metric.skill(score.value, score.guessing) < LEAST_SKILL else UNPROVEN
        return f"This {subject} {doubt}: its {found}, and guessing reaches {metric.text(score.guessing)}."

    @property
    def at_next_site(self) -> str:
        """A sentence that tells the range for a new site from the score's own interval. Empty without that range."""
        if not self.next_site:
            return ""
        low, high = map(METRICS[self.score.metric].text, self.next_site)
        if self.is_borrowed:
            return f"Going by other data sets, four new sites in five should score between {low} and {high}."
        return f"Sites differ, so four new sites in five should score between {low} and {high}."


class ModelCard(Record):
    task: TaskName
    members: list[MemberCard] = Field(min_length=1)
    steps: list[Step] = []
    classes: list[str]
    preprocessing: Preprocessing
    method: str
    method_settings: dict[str, dict[str, Any]]
    source_domains: list[str]
    parent: Parent | None = None
    review: Review | None = None
    familiarity: Familiarity | None = None
    metric: str | None = None  # by which it was chosen
    verdict: Verdict | None = None
    source_statistics: SourceStatistics | None = None
    clusters: list[Clusters | None] = []  # of its scores at the sources, for each contest that shows any
    adaptation: Adaptation | None = None
    learned: str = ""  # the marks of the samples that taught it, between spaces: they must not score it
    digest: str | None = None  # of the weights' file

    @model_validator(mode="after")
    def _has_a_name_for_each_class(self) -> Self:
        if not len(self.classes) == len(set(map(fold, self.classes))) == self.architecture.classes:
            raise ValueError(f"the network has {self.architecture.classes} classes, and each needs a name of its own")
        return self

    @property
    def architecture(self) -> Architecture:
        return self.members[0].architecture

    def make_task(self) -> Task:
        return task_named(self.task)(self.classes, self.preprocessing, self.steps, self.review)


def assemble(card: ModelCard, networks: Sequence[Network], state: Mapping[str, Tensor]) -> Predictor:
    """Fresh networks with the card's layers and their part of `state`. What served training alone stays behind."""
    for member, network in zip(card.members, networks, strict=True):
        for layer in member.calibration:
            network.attach(layer.after, TAFCal(tau=layer.tau, softening=layer.softening))
    predictor = card.make_task().predictor(networks)
    state = under_todays_names(predictor, state)
    predictor.load_state_dict({key: state[key] for key in predictor.state_dict()})
    return predictor.eval()


def write_model(folder: Path, card: ModelCard, predictor: Predictor) -> None:
    """Replace the two files, and nothing else that the folder holds. The card gets the weights' digest."""
    state = {key: value.cpu().contiguous() for key, value in predictor.state_dict().items()}
    owners = {value.untyped_storage().data_ptr(): key for key, value in state.items()}
    # safetensors refuses shared memory, and a copy of everything would double the peak.
    state |= {key: each.clone() for key, each in state.items() if owners[each.untyped_storage().data_ptr()] != key}
    # The card takes its place first, so that a folder whose writer was killed still says whose it is.
    with replacing(folder / WEIGHTS) as weights_file, replacing(folder / CARD) as card_file:
        try:
            save_file(state, weights_file)
        except SafetensorError as error:  # such as a full disk
            raise OSError(errno.EIO, str(error), str(weights_file)) from error
        with weights_file.open("rb+") as file:
            os.fsync(file.fileno())
        card.digest = file_digest(weights_file)
        card.write(card_file)
        shutil.copymode(card_file, weights_file)  # safetensors leaves its file readable to the owner alone


def find_model(folder: Path) -> Path:
    if (folder / "model" / CARD).is_file():  # the run's folder, as given to --out
        folder = folder / "model"
    for name in (CARD, WEIGHTS):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}: give the model/ folder that `farfield auto` or `train` wrote.")
    return folder


def model_files(folder: Path) -> list[Path]:
    return [find_model(folder) / name for name in (CARD, WEIGHTS)]


def is_whole(folder: Path, digest: str | None) -> bool:
    """Whether the folder holds a model, and the one with this digest if there is one."""
    present = ModelCard.is_at(folder / CARD) and (folder / WEIGHTS).is_file()
    return present and (
        digest is None or digest == file_digest(folder / WEIGHTS) == ModelCard.read(folder / CARD).digest
    )


def as_parent(weights_file: Path | None) -> Parent | None:
    """The model that a file of weights belongs to, if it belongs to one."""
    if weights_file is None or weights_file.name != WEIGHTS or not ModelCard.is_at(weights_file.with_name(CARD)):
        return None
    card, digest = ModelCard.read(weights_file.with_name(CARD)), file_digest(weights_file)
    _check_digest(weights_file, card, digest)
    return Parent(folder=str(weights_file.parent), digest=digest, method=card.method)


def read_model(folder: Path, builder: Builder | None = None) -> tuple[ModelCard, Predictor]:
    folder = find_model(folder)
    card = ModelCard.read(folder / CARD)
    _check_digest(folder / WEIGHTS, card, file_digest(folder / WEIGHTS))
    try:
        networks = [Network.blank(member.architecture, builder=builder) for member in card.members]
        return card, assemble(card, networks, load((folder / WEIGHTS).read_bytes()))
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{folder / WEIGHTS} is damaged or belongs to another network ({str(error)[:200]}): copy the folder again."
        ) from error


def _check_digest(file: Path, card: ModelCard, digest: str) -> None:
    if card.digest not in (None, digest):
        raise InputError(f"{file} is damaged or belongs to another model, as {CARD} tells: copy the folder again.")
