"""Brief training on a few labels, near the parent.

A classifier first takes the cheaper methods. Its surest answers on the other pictures then serve as labels too, under
augmentation, as in FixMatch (Sohn et al., NeurIPS 2020).
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from farfield.adaptation import batch_norm
from farfield.adaptation.decoder import refit_decoder
from farfield.adaptation.head import refit_head
from farfield.adaptation.objections import few_classes, too_few
from farfield.adaptation.prototypes import use_prototypes
from farfield.adaptation.short_training import PICTURES, WINDOWS, batch_of, drawn, tune, windows_of_a_step
from farfield.adaptation.site import SiteModel
from farfield.core.settings import TrainSettings
from farfield.data.cache import CachedSample
from farfield.models.network import Network

PICTURE_STEPS, PICTURE_BATCH, PICTURE_RATE = 60, 16, 2e-3  # the batch is so many labelled and so many guessed
WINDOW_STEPS, WINDOW_RATE = 200, 1e-2
LEAST_PASSES, MOST_STEPS = 3, 500  # where there are many labels
GUESSED_SHARE = 0.6


def fine_tune(model: SiteModel) -> None:
    if model.is_frozen:
        return refit_decoder(model)
    where = model.predictor.device
    if batch_norm.layers(model.predictor):
        batch_norm.blend_batch_norm(model)
    task_loss: nn.Module
    if model.task.single_label:
        if len(model.entries) >= 2 * len(model.labelled) and not (too_few(model) or few_classes(model)):
            use_prototypes(model)
        refit_head(model)
        pools, task_loss = [model.labelled, _guessed(model)], nn.CrossEntropyLoss()
        steps, size, rate, augment = PICTURE_STEPS, PICTURE_BATCH, PICTURE_RATE, PICTURES
        # A class of which no picture is shown must not be taught away.
        absent = torch.where(model.task.class_counts([*pools[0], *pools[1]]).sum(0) > 0, 0, -1e4).to(where)
    else:
        pools, task_loss = [model.labelled], model.task.make_loss(model.labelled, TrainSettings())
        steps, size, rate, augment = WINDOW_STEPS, windows_of_a_step(model), WINDOW_RATE, WINDOWS
        absent = torch.zeros((), device=where)
    steps = int(np.clip(LEAST_PASSES * len(model.labelled) / size, steps, MOST_STEPS))

    def loss(network: Network, step: int) -> Tensor:
        entries = [entry for place, pool in enumerate(pools) if pool for entry in drawn(pool, size, place, step)]
        batch = batch_of(model, entries, augment, step)
        return task_loss(network(batch.images).logits + absent, batch.labels)

    seconds = model.seconds_left / len(model.networks)
    for network in model.networks:
        tune(network, partial(loss, network), steps=steps, rate=rate, seconds=seconds)
    model.forget_features()


def _guessed(model: SiteModel) -> list[CachedSample]:
    """Return the surest of the unlabelled pictures in each class, labelled with the model's answer."""
    probabilities = model.probabilities()
    known = {entry.info.digest for entry in model.labelled}
    free = np.array([entry.info.digest not in known for entry in model.entries])
    guessed = []
    for index, name in enumerate(model.card.classes):
        places = np.flatnonzero(free & (probabilities.argmax(1) == index))
        for place in places[np.argsort(-probabilities[places, index])][: round(GUESSED_SHARE * len(places))]:
            entry = model.entries[place]
            guessed.append(replace(entry, sample=replace(entry.sample, label=name)))
    return guessed
