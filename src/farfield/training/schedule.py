"""The length of a run, when it validates, and its optimizer with the rate as a pure function of the step."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch

from farfield.core.settings import OptimizerSettings, TrainSettings
from farfield.training.learner import Learner

LEAST_VALIDATIONS = 10


@dataclass(frozen=True)
class Schedule:
    steps: int
    steps_per_epoch: int
    validation_steps: frozenset[int]

    @classmethod
    def of(cls, settings: TrainSettings, inputs: int) -> Self:
        per_epoch = math.ceil(inputs / settings.batch_size)
        epochs = 0 if settings.steps else settings.epochs or 1
        steps = settings.steps or epochs * per_epoch
        count = min(steps, settings.validations or max(LEAST_VALIDATIONS, epochs))
        return cls(steps, per_epoch, frozenset(steps * number // count for number in range(1, count + 1)))


def make_optimizer(learner: Learner, settings: OptimizerSettings) -> torch.optim.Optimizer:
    in_backbone = {id(each) for network in learner.networks for each in network.backbone.parameters()}
    trained = [each for each in learner.parameters() if each.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [each for each in trained if id(each) in in_backbone], "factor": 1.0},
        {"params": [each for each in trained if id(each) not in in_backbone], "factor": settings.head_lr_factor},
    ]
    options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": True}
    if settings.name == "sgd":
        nesterov = settings.nesterov and settings.momentum > 0
        return torch.optim.SGD(groups, momentum=settings.momentum, nesterov=nesterov, **options)
    return (torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam)(groups, **options)


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    warm = min(1.0, (step + 1) / (settings.warmup * steps)) if settings.warmup else 1.0
    return settings.lr * warm * (0.1 if step >= settings.decay_at * steps else 1)
