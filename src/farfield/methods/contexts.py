"""What a method's hooks receive during training."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from farfield.geometry.batches import Batch
from farfield.models.network import Network, Output
from farfield.nn import TAFCal
from farfield.nn.attachment import Layer

Log = Callable[[str, Tensor | float], None]
Batches = Callable[[int], Iterator[Batch]]


def _ignore(*arguments: Any) -> None:
    pass


class TrainingOnly(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, maps: Tensor) -> Tensor:
        return self.layer(maps) if self.training else maps


class Teacher(nn.Module):
    """Holds a `module` that takes no gradient and stays in evaluation mode."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = module.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)


@dataclass(frozen=True)
class SetupContext:
    """A run before its first step. Everything is still on the CPU.

    Example:
        def setup(self, context):
            self.critic = torch.nn.Linear(context.network.width, context.domains)
    """

    network: Network
    class_counts: Tensor  # (domains, classes) training samples; for masks, the samples that hold the class
    steps: int
    saved_layers: dict[str, TAFCal] = field(default_factory=dict)
    trained_apart: dict[nn.Module, float] = field(default_factory=dict)

    @property
    def domains(self) -> int:
        return self.class_counts.shape[0]

    @property
    def classes(self) -> int:
        return self.class_counts.shape[1]

    def attach(self, stage: int | str, layer: Layer) -> Layer:
        """Run a layer on a stage's (N, C, H, W) maps. Only `nn.TAFCal` acts at prediction; all others train only."""
        is_saved = type(layer) is TAFCal
        self.network.attach(stage, layer if is_saved else TrainingOnly(layer))
        if is_saved and isinstance(layer, TAFCal) and layer.tau > 0:
            self.saved_layers[self.network.module_name(stage)] = layer
        return layer

    def teacher(self, module: nn.Module | None = None) -> Teacher:
        """A frozen copy of the module, by default of the network. Keep it as an attribute of the method."""
        return Teacher(copy.deepcopy(self.network if module is None else module))

    def train_apart(self, module: Layer, *, lr_factor: float = 1.0) -> Layer:
        """Give a module an optimizer of its own, which only `StepContext.descend` steps. Keep it as an attribute.

        The optimizer has the run's settings and schedule, with the rate times `lr_factor`.
        """
        self.trained_apart[module] = lr_factor
        return module


@dataclass(frozen=True)
class PlanContext:
    """A run that is about to be announced.

    Example:
        def notices(self, context):
            return ["This method needs 1,000 steps or more."] if context.steps < 1000 else []
    """

    steps: int
    competes_from: float  # the progress before which some method rules checkpoints out


@dataclass(frozen=True)
class RunContext:
    """The time between two steps.

    Example:
        def after_step(self, context):
            context.log("head norm", context.network.head.weight.norm())
    """

    network: Network
    step: int  # steps done
    steps: int
    steps_per_epoch: int
    competes_from: float  # the progress before which some method rules checkpoints out
    batches: Batches  # so many training batches, the same on every rank
    validation_loss: Callable[[], float]  # of the network as it is; it costs a pass over the validation data
    restart_optimizer: Callable[[], None] = _ignore  # forget its momentum, as when the loss changes its scale
    log: Log = _ignore  # a named scalar; each validation records its mean since the one before

    @property
    def progress(self) -> float:
        return self.step / self.steps

    @property
    def starts_epoch(self) -> bool:
        return self.step % self.steps_per_epoch == 0


@dataclass(frozen=True)
class BatchContext:
    """A batch before the network sees it.

    Example:
        def transform(self, context):
            return dataclasses.replace(context.batch, images=1 - context.batch.images)
    """

    batch: Batch
    progress: float  # from 0 to 1


@dataclass(frozen=True)
class LossContext:
    """A batch after its forward pass.

    `output` has `logits` (N, classes) or (N, classes, H, W), `features` (N, width) and the last `maps`.

    Example:
        def penalty(self, context):
            size = context.output.features.square().mean()
            context.log("feature size", size)
            return 0.01 * size
    """

    network: Network
    batch: Batch
    progress: float
    output: Output
    stages: dict[int, Tensor]  # each stage's (N, C, H, W) maps; 0 is the stem
    peers: list[Output]  # of the other networks, if several train together
    task_loss: Callable[[Tensor, Tensor], Tensor]  # of logits and labels
    log: Log = _ignore  # a named scalar; each validation records its mean since the one before

    def forward(self, images: Tensor, *, parameters: Mapping[str, Tensor] | None = None) -> Output:
        """Another pass, perhaps with substitute parameters. It leaves batch norm and the prototype untouched."""
        with untracked(self.network):
            return torch.func.functional_call(self.network, dict(parameters or {}), (images,))

    def classify(self, maps: Tensor) -> Output:
        """Another pass from the last feature map on, likewise without a trace."""
        with untracked(self.network):
            return self.network.classify(maps)

    def source_losses(self) -> dict[int, Tensor]:
        """The task's loss on each source that the batch holds."""
        logits, labels = self.output.logits, self.batch.labels
        return {domain: self.task_loss(logits[rows], labels[rows]) for domain, rows in self.batch.rows().items()}

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """For passes that are compared with each other."""
        layers = [module for module in self.network.modules() if isinstance(module, nn.Dropout) and module.training]
        try:
            for layer in layers:
                layer.eval()
            yield
        finally:
            for layer in layers:
                layer.train()


@dataclass(frozen=True)
class FitContext:
    """A frozen backbone's features of all the sources, for a method that is fitted in one go.

    Example:
        def fit(self, context):  # each class's mean feature as its row of the head
            means = [context.features[context.labels == each].mean(0) for each in np.unique(context.labels)]
            context.network.head.weight.copy_(torch.from_numpy(np.stack(means)))
    """

    network: Network
    features: np.ndarray  # (N, width) of the training samples
    labels: np.ndarray  # (N,) class indices
    domains: np.ndarray  # (N,) indices into the sources
    weights: np.ndarray  # (N,) the weight of each sample's class in the loss
    validation_score: Callable[[], float]  # of the network as it is, to choose among a method's own settings
    images: np.ndarray | None = None  # to segment: (N, C, H, W) bytes, with maps as `features` and masks as `labels`
    logits: np.ndarray | None = None  # (N, outputs) to fit where `labels` are not classes; NaN is unknown
    samples: np.ndarray | None = None  # (N,) the sample that each row is a view of; by default, one of its own


class StepContext(Protocol):
    """One step of optimization. Precision, clipping, the rate's schedule and other ranks are taken care of.

    Example:
        def optimization_step(self, context):  # two updates on every batch
            for _ in range(2):
                loss = context.backward()
                context.update()
            return loss
    """

    network: Network
    batch: Batch
    progress: float
    task_loss: Callable[[Tensor, Tensor], Tensor]  # of logits and labels
    log: Log  # a named scalar; each validation records its mean since the one before
    batches: Batches  # so many further batches, which no other step sees. Ask once in a step

    def backward(self, batch: Batch | None = None, *, traceless: bool = False) -> Tensor:
        """Run `transform`, `loss` and `penalty` of all combined methods, set each `.grad`, and return the loss.

        By default on the step's batch. If `traceless`, batch norm and the prototype stay untouched.
        """

    def update(self) -> None:
        """Step the run's optimizer along the gradients of the last `backward`."""

    def descend(self, loss: Tensor, module: nn.Module) -> None:
        """Step a module from `SetupContext.train_apart` down this loss. Nothing else gets a gradient."""

    def forward(self, images: Tensor) -> Output:
        """A pass of the network that leaves batch norm and the prototype untouched."""
        with untracked(self.network):
            return self.network(images)


@contextmanager
def untracked(network: nn.Module) -> Iterator[None]:
    tracking: list[Any] = [module for module in network.modules() if getattr(module, "track_running_stats", False)]
    for module in tracking:
        module.track_running_stats = False
    try:
        yield
    finally:
        for module in tracking:
            module.track_running_stats = True
