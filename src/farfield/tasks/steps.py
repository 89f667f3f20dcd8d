"""What a model does around its networks. Each is fitted where a site was left out, and stored in the card."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import PositiveFloat

from farfield.storage.records import Stored


class AnyStep(Stored):
    looks_again: ClassVar[bool] = False  # it shows the networks other inputs, so stored features cannot serve it


class Temperature(AnyStep):
    """The logits are divided by `value`."""

    kind: Literal["temperature"] = "temperature"
    value: PositiveFloat


class Mirror(AnyStep):
    """A segmenter's probabilities are averaged with those for the window's mirror image."""

    kind: Literal["mirror"] = "mirror"
    looks_again: ClassVar[bool] = True


class RemoveSmall(AnyStep):
    """An object that is smaller than this share of the largest of its class becomes background."""

    kind: Literal["remove-small"] = "remove-small"
    share: float = 0.1
    across_classes: bool = False  # all foreground counts as one class


class DropUnsure(AnyStep):
    """A mask becomes empty if the mean confidence of its foreground is below this."""

    kind: Literal["drop-unsure"] = "drop-unsure"
    confidence: float = 0.8


class CloserLook(AnyStep):
    """A segmenter of whole pictures looks again at a crop around what it found, and both answers are averaged."""

    kind: Literal["closer-look"] = "closer-look"
    looks_again: ClassVar[bool] = True


class Thresholds(AnyStep):
    """A label is found where its probability reaches its value."""

    kind: Literal["thresholds"] = "thresholds"
    values: dict[str, float]
    sensitivity: float | None = None  # that each is to reach; if None, its sum with the specificity is the greatest
    unbacked: list[str] = []  # the labels whose samples were too few to show that it does
    decides: bool = False  # between two classes; if not, the answer stays the likelier class and is only flagged


class Margin(AnyStep):
    """A number's interval runs `width` below and above it, to hold this `share` of the true values."""

    kind: Literal["margin"] = "margin"
    width: float
    share: float


Step = Temperature | Mirror | RemoveSmall | DropUnsure | CloserLook | Thresholds | Margin


def with_step(steps: Sequence[Step], step: Step) -> list[Step]:
    """Return the steps with this one in place of any of its kind."""
    return [*(each for each in steps if each.kind != step.kind), step]


class Review(Stored):
    """A person should look at predictions that are less confident than `below`. Above 1, that is all of them."""

    below: float
    accuracy: float  # that the others are meant to reach; 0 where nothing is promised
