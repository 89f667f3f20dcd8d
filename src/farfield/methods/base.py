"""The hooks through which a method changes training."""

from enum import StrEnum
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from farfield.core.settings import Section, TaskName
from farfield.geometry.batches import Batch
from farfield.methods.contexts import (
    BatchContext,
    FitContext,
    LossContext,
    PlanContext,
    RunContext,
    SetupContext,
    StepContext,
)
from farfield.models.architecture import Head
from farfield.models.network import Network
from farfield.tasks.base import TASKS


class Family(StrEnum):
    """The headings of `farfield methods`, in their order."""

    BASELINE = "Baseline"
    STYLE = "Changing the style of features"
    AUGMENTATION = "Changing the images"
    AVERAGING = "Averaging weights"
    REGULARIZATION = "Regularizing features"
    ALIGNMENT = "Aligning the sources"
    RISK = "Evening out the sources' losses"
    META = "Meta-learning"
    DECOMPOSITION = "Separating what is shared"
    FROZEN = "On frozen features"
    OWN = "Your own"


class Method(nn.Module):
    """A way to train. Override the hooks that you need; each takes one context object.

    A method owns no loop, optimizer, device or file. It keeps its state in parameters and buffers, and draws from
    `self.random`, which is seeded anew for every step. Resume, mixed precision and `+` then work by themselves.
    Where several networks train together, each gets its own instance.

    Example:
        class Shrink(farfield.Method):
            class Settings(farfield.Method.Settings):
                weight: Annotated[float, farfield.LogUniform(1e-3, 1)] = 0.01

            def penalty(self, context):
                return self.settings.weight * context.output.logits.square().mean()  # logits are (N, classes)
    """

    name: ClassVar[str] = ""  # by default, the class's name in lower case
    idea: ClassVar[str] = ""
    citation: ClassVar[str] = ""
    family: ClassVar[str] = Family.OWN
    tasks: ClassVar[tuple[TaskName, ...]] = tuple(TASKS)  # by default all, even one that is added later
    works_in_3d: ClassVar[bool] = False  # its hooks take (N, C, D, H, W) images and maps too
    needs_domains: ClassVar[bool] = False
    needs_backbone: ClassVar[bool] = False  # it works on images or maps, so not on a frozen backbone's features
    needs_frozen: ClassVar[bool] = False  # it works on a frozen backbone's features only, as any that has `fit`
    reads_in_parts: ClassVar[bool] = False  # its `fit` only indexes features, images and masks, so they stay on disk
    shapes_features: ClassVar[bool] = False  # it acts on the features alone, so something before them must train
    cost: ClassVar[float] = 1.0  # a step's time over ERM's
    head: ClassVar[Head | None] = None  # the head that `model.head = "auto"` gives a classifier
    networks: ClassVar[int] = 1
    saves_all_networks: ClassVar[bool] = False  # predict with their mean, not with the best one
    claims: ClassVar[tuple[str, ...]] = ()  # what only one method of a combination may do

    class Settings(Section):
        """Typed fields with defaults, reached as `--set name.field=value`."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name") or cls.__name__.lower()
        cls.needs_frozen = cls.needs_frozen or cls.fit is not Method.fit

    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.settings = settings
        self.random = np.random.default_rng(0)
        self.competes_from = 0.0  # the progress after which checkpoints may be chosen

    def setup(self, context: SetupContext) -> None:
        """Attach layers, and create modules and buffers. Raise `InputError` if the method cannot work here."""

    def notices(self, context: PlanContext) -> list[str]:
        """Return what the user should know before such a run starts."""
        return []

    def fit(self, context: FitContext) -> None:
        """Set the network's head in one go, in place of all steps. Such a method neither resumes nor combines."""

    def before_step(self, context: RunContext) -> None:
        """Update state before a step, without gradients."""

    def optimization_step(self, context: StepContext) -> Tensor:
        """Take the step, and return its loss for the curves. One method of a combination may replace it."""
        loss = context.backward()
        context.update()
        return loss

    def transform(self, context: BatchContext) -> Batch:
        """Return the batch that the network sees."""
        return context.batch

    def loss(self, context: LossContext) -> Tensor:
        """Return the main loss. One method of a combination may replace it."""
        return context.task_loss(context.output.logits, context.batch.labels)

    def penalty(self, context: LossContext) -> Tensor | float:
        """Return a term to add to the main loss."""
        return 0.0

    def after_step(self, context: RunContext) -> None:
        """Update state after a step, without gradients."""

    def before_validation(self, context: RunContext) -> None:
        """Update state before the network is scored, without gradients."""

    def contender(self, context: RunContext) -> Network | None:
        """Return the network that competes at this validation, or None for none. The last step needs one.

        One method of a combination may replace it.
        """
        return context.network

    @classmethod
    def overrides(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Method, hook)
