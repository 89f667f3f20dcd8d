"""A few steps of training that stay near the parent, for the methods that change a whole network."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from farfield.adaptation.site import SiteModel
from farfield.core.console import progress
from farfield.core.random import stream
from farfield.core.settings import AugmentSettings
from farfield.data.cache import CachedSample
from farfield.geometry.base import as_input, stacked
from farfield.geometry.batches import Batch
from farfield.models.network import Network

WARMUP_STEPS = 5
PULL = 0.01  # share of its way from the parent that a weight gives back at each step
# Nothing is flipped: a model does not record whether left and right matter to it.
PICTURES = AugmentSettings(crop=(0.6, 1), flip=0, jitter=0.3, hue=0, rotate=10)
WINDOWS = AugmentSettings(crop=(1, 1), flip=0, jitter=0.2, hue=0, rotate=15, scale=0.1, foreground=0.7)


def tune(network: Network, loss: Callable[[int], Tensor], *, steps: int, rate: float, seconds: float) -> None:
    """Train the network for a few steps, near its present weights.

    `loss` is called with the step's number. `rate` is a share of each tensor's own size, so that one value suits any
    network.

    If the `seconds` pass sooner than the steps, the rate follows the clock.
    The network stays in evaluation mode: a few samples would give batch norm poor statistics.
    """
    weights = [each for each in network.parameters() if each.requires_grad]
    starts = [each.detach().clone() for each in weights]
    sizes = torch.stack([each.square().mean().sqrt() for each in starts]).clamp_min(0.01).tolist()
    optimizer = torch.optim.Adam([{"params": [each]} for each in weights])
    start = time.monotonic()
    for step in progress(range(steps), "Fine-tuning", steps):
        done = max(step / steps, (time.monotonic() - start) / max(seconds, 1e-9) if step else 0)
        if done >= 1:
            break
        for group, size in zip(optimizer.param_groups, sizes, strict=True):
            group["lr"] = rate * size * min(1, (step + 1) / WARMUP_STEPS, 2 * (1 - done))
        loss(step).backward()
        optimizer.step()
        network.zero_grad()
        with torch.no_grad():
            for weight, first in zip(weights, starts, strict=True):
                weight.lerp_(first, PULL)


def batch_of(model: SiteModel, entries: Sequence[CachedSample], settings: AugmentSettings, *keys: int | str) -> Batch:
    """Return one augmented input of each entry, as a function of the `keys`.

    An entry without a label gets the label 0.
    """
    task, where, examples = model.task, model.predictor.device, []
    for row, entry in enumerate(entries):
        random = stream("adaptation", *keys, row)
        if entry.sample.is_labelled:
            examples.append(task.example(entry, random, settings))
        else:
            examples.append((task.geometry.cut(entry, random, lambda: None)[0], 0, task.geometry.draws(entry, random)))
    images = stacked(image for image, *_ in examples)
    labels, draws = default_collate([others for _, *others in examples])
    batch = Batch(as_input(images, where), labels.to(where).long(), torch.zeros(len(entries), dtype=torch.long))
    return task.geometry.augment(batch, draws, settings)


def windows_of_a_step(model: SiteModel) -> int:
    return 2 if model.task.preprocessing.windows.dimensions == 3 else 8


def drawn(entries: Sequence[CachedSample], count: int, *keys: int | str) -> list[CachedSample]:
    """Draw entries at random, and none twice before all have had their turn."""
    return [entries[place] for place in np.resize(stream("drawn", *keys).permutation(len(entries)), count).tolist()]
