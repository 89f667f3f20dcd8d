"""From settings and methods to a trainer, and from what it chose to the model that is deployed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from farfield.core.errors import InputError
from farfield.core.random import derive_seed
from farfield.core.settings import Settings
from farfield.data.cache import held_in_memory
from farfield.data.splits import Sources, marks_of
from farfield.methods.base import SetupContext
from farfield.methods.registry import Combination
from farfield.models.architecture import Architecture, describe
from farfield.models.backbones import Builder
from farfield.models.frozen import frozen_network
from farfield.models.network import Network
from farfield.models.weights import load_weights, weights_file
from farfield.pipeline.card import CARD, Calibration, MemberCard, ModelCard, as_parent, assemble
from farfield.pipeline.model import Model
from farfield.tasks import Task
from farfield.training.device import Device
from farfield.training.fitter import Fitter
from farfield.training.learner import Learner, Member, MethodChoice
from farfield.training.loop import Trainer
from farfield.training.schedule import Schedule


@dataclass(frozen=True)
class Assembly:
    settings: Settings
    combination: Combination
    builder: Builder | None = None

    def trainer(self, task: Task, sources: Sources, seed: int, device: Device) -> Trainer:
        """`seed` decides the initial weights, the batches and the methods' draws."""
        settings, kinds = self.settings, self.combination.methods
        if settings.train.batch_size < 2 * device.ranks:
            raise InputError(f"Each process needs two samples of a batch: raise --batch-size to {2 * device.ranks}.")
        fitted = any(kind.overrides("fit") for kind in kinds)
        inputs = task.geometry.count_inputs(sources.train)
        schedule = Schedule(1, 1, frozenset([1])) if fitted else Schedule.of(settings.train, inputs)
        architecture, class_counts = self.architecture(task), task.class_counts(sources.train)
        choices = [MethodChoice(kind, settings.methods.get(kind.name, {})) for kind in kinds]
        members = []
        for number in range(max(kind.networks for kind in kinds)):
            network = self._network(architecture, derive_seed(seed, "network", number))
            setup = SetupContext(network, class_counts, schedule.steps)
            members.append(Member(setup, choices, derive_seed(seed, "methods", number)))
        learner = Learner(members, task.make_loss(sources.train, settings.train))
        task = task.with_features_of([members[0].network], device.where, settings.train.precision)
        held = held_in_memory(task.geometry.prepare([*sources.val, *sources.train]))
        sources = Sources(train=held[len(sources.val) :], val=held[: len(sources.val)])
        return (Fitter if fitted else Trainer)(learner, task, sources, schedule, settings, seed, device)

    def architecture(self, task: Task) -> Architecture:
        head = self.settings.model.head
        wishes = [kind.head for kind in self.combination.methods if kind.head and (kind.needs_frozen or not task.dense)]
        return describe(
            self.settings.model,
            dense=task.dense,
            channels=task.preprocessing.channels,
            classes=len(task.classes),
            head=next(iter(wishes), "linear") if head == "auto" else head,
            standardized=task.preprocessing.takes_scans,
        ).model_copy(update={"depth": bool(task.preprocessing.objects)})

    def _network(self, architecture: Architecture, seed: int) -> Network:
        if architecture.frozen:
            return frozen_network(architecture, self.settings.model.weights, seed=seed, builder=self.builder)
        network = Network(architecture, seed=seed, builder=self.builder)
        load_weights(network.backbone, self.settings.model.weights)
        return network

    def card(self, trainer: Trainer, source_domains: list[str]) -> ModelCard:
        learner = trainer.learner
        members = [
            MemberCard(
                architecture=member.network.architecture,
                calibration=[
                    Calibration(after=name, tau=layer.tau, softening=layer.softening)
                    for name, layer in member.saved_layers.items()
                ],
            )
            for member in (learner.members if learner.predicts_together else learner.members[:1])
        ]
        parent = as_parent(weights_file(self.settings.model.weights))
        inherited = ModelCard.read(Path(parent.folder, CARD)).learned.split() if parent else []
        return ModelCard(
            task=trainer.task.name,
            members=members,
            steps=trainer.task.steps,
            classes=trainer.task.classes,
            preprocessing=trainer.task.preprocessing,
            method=self.combination.name,
            method_settings={each.name: each.settings.model_dump(mode="json") for each in learner.members[0].methods},
            source_domains=source_domains,
            metric=trainer.metric,
            learned=" ".join(sorted(marks_of(trainer.sources.train + trainer.sources.val).union(inherited))),
            parent=parent,
        )

    def model(self, card: ModelCard, state: Mapping[str, Tensor], device: Device) -> Model:
        """The card's networks in the `state` that training chose."""
        networks = [
            self._network(each, 0) if each.frozen else Network.blank(each, builder=self.builder)
            for each in (member.architecture for member in card.members)
        ]
        return Model(card, device.place(assemble(card, networks, state))).on_stored_features()
