"""The light decoder of a frozen backbone, fitted further to a site's masks on their stored maps."""

import copy
import math
import time

from farfield.adaptation.site import SiteModel
from farfield.core.settings import AugmentSettings
from farfield.functional.random import seeded
from farfield.methods.decoder import Decoder
from farfield.models.network import Network
from farfield.training.fitter import StoredViews

STEPS, RATE, TIMED_STEPS = 150, 3e-3, 3
ALL_VIEWS, MOST_VIEWS = 40, 8  # of all masks together, and of one
VIEWS = AugmentSettings(crop=(0.5, 1), flip=0, rotate=45, scale=0.3, jitter=0.2, hue=0)


def refit_decoder(model: SiteModel) -> None:
    plain = model.card.model_copy(update={"steps": []}).make_task()
    count = min(MOST_VIEWS, math.ceil(ALL_VIEWS / len(model.labelled)))
    for place, network in enumerate(model.networks):
        task = plain.with_features_of([network], model.predictor.device)
        views = StoredViews.of(task, model.labelled, (count - 1) * len(model.labelled), VIEWS)
        before, start = copy.deepcopy(network.head.state_dict()), time.monotonic()
        _fit(network, views, TIMED_STEPS)
        affordable = TIMED_STEPS * model.seconds_left / (len(model.networks) - place) / (time.monotonic() - start)
        if affordable > TIMED_STEPS:
            network.head.load_state_dict(before)
            _fit(network, views, int(min(STEPS, affordable)))


def _fit(network: Network, views: StoredViews, steps: int) -> None:
    with seeded("decoder"):
        views.fit(Decoder(Decoder.Settings(steps=steps, lr=RATE)), network)
