"""Adversarial adaptation of a segmenter's output, the comparator of the TAF-Cal paper (Li et al., 2020).

A discriminator tells the sources' predicted masks and their edges from the new site's. The segmenter learns to fool
it, while it keeps its loss on the sources.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from farfield.adaptation.short_training import WINDOWS, batch_of, drawn, tune, windows_of_a_step
from farfield.adaptation.site import SiteModel
from farfield.core.settings import TrainSettings
from farfield.functional.random import seeded
from farfield.models.network import Network

STEPS, RATE = 300, 3e-3
FOOLING_WEIGHT, DISCRIMINATOR_RATE = 0.01, 1e-4
SOBEL = ((1.0, 0.0, -1.0), (2.0, 0.0, -2.0), (1.0, 0.0, -1.0))


def align_masks(model: SiteModel) -> None:
    for place, network in enumerate(model.networks):
        _align(network, model.given(1 / (len(model.networks) - place)))
    model.forget_features()


def _align(network: Network, model: SiteModel) -> None:
    classes = network.architecture.classes
    with seeded("discriminator"):
        critic = _discriminator(2 * classes).to(model.predictor.device)
    optimizer = torch.optim.Adam(critic.parameters(), DISCRIMINATOR_RATE, betas=(0.9, 0.99))
    task_loss, size = model.task.make_loss(model.sources, TrainSettings()), windows_of_a_step(model)

    def loss(step: int) -> Tensor:
        source = batch_of(model, drawn(model.sources, size, "source", step), WINDOWS, "source", step)
        new = batch_of(model, drawn(model.entries, size, "new", step), WINDOWS, "new", step)
        logits = network(source.images).logits
        theirs, ours = with_edges(logits[:, :classes]), with_edges(network(new.images).logits[:, :classes])
        optimizer.zero_grad()
        (F.softplus(-critic(theirs.detach())).mean() + F.softplus(critic(ours.detach())).mean()).backward()
        optimizer.step()
        return task_loss(logits, source.labels) + FOOLING_WEIGHT * F.softplus(-critic(ours)).mean()

    tune(network, loss, steps=STEPS, rate=RATE, seconds=model.seconds_left)


def with_edges(logits: Tensor) -> Tensor:
    """Return the probabilities and the size of their Sobel gradient, as (N, 2 × classes, H, W). 3D windows count by
    slice.
    """
    masks = (logits.transpose(1, 2).flatten(0, 1) if logits.ndim == 5 else logits).softmax(1)
    across = torch.tensor(SOBEL, device=masks.device) / 4
    planes = F.pad(masks.flatten(0, 1)[:, None], (1, 1, 1, 1), mode="replicate")
    slopes = F.conv2d(planes, torch.stack([across, across.T])[:, None])
    return torch.cat([masks, (slopes.square().sum(1) + 1e-8).sqrt().reshape(masks.shape)], dim=1)


def _discriminator(channels: int) -> nn.Module:
    """Build a network that gives a logit for each patch, positive for the sources."""
    layers: list[nn.Module] = []
    for before, after in pairwise([channels, 32, 64, 128]):
        layers += [nn.Conv2d(before, after, 4, stride=2, padding=1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(128, 1, 3, padding=1))
