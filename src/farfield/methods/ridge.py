from collections.abc import Iterator
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat

from farfield.core.search import LogUniform
from farfield.methods.base import Family, FitContext, Method
from farfield.methods.linear import ABSENT
from farfield.models.least_squares import Block, feature_scale, least_squares

SHARPNESS = 8  # the logit that a sample's class is fitted to; the others' is 0
CENTRING = 0.8  # of each source's mean is removed. The rest tells apart classes that never share a site
SAMPLES_AT_ONCE = 256


class Ridge(Method):
    """It learns mostly from what tells samples apart within a site, and from what augmentation leaves unchanged."""

    idea = "Least squares on a frozen backbone's features, centred by site and steady under augmentation"
    citation = "Hoerl and Kennard, Ridge Regression: Biased Estimation for Nonorthogonal Problems, Technometrics 1970"
    family = Family.FROZEN
    tasks = ("classification", "multilabel", "regression")
    works_in_3d = True
    head = "linear"
    reads_in_parts = True

    class Settings(Method.Settings):
        penalty: Annotated[PositiveFloat, LogUniform(0.03, 10)] = Field(
            0.7, description="Weight of the head's squared norm, beside the summed squares"
        )
        invariance: NonNegativeFloat = Field(4, description="Weight of the squared differences among a sample's views")

    def fit(self, context: FitContext) -> None:
        head = context.network.head
        weight, bias = np.zeros(head.weight.shape), np.zeros(len(head.weight))
        if (targets := context.logits) is None:
            absent = np.bincount(context.labels, minlength=len(bias)) == 0
            targets = np.where(absent, np.nan, SHARPNESS * np.eye(len(bias))[context.labels])
            bias[absent] = ABSENT
        known = ~np.isnan(targets)
        for rows in np.unique(known[:, known.any(0)], axis=1).T:  # outputs known for the same samples share a solve
            outputs = (rows[:, None] == known).all(0)
            weight[outputs], bias[outputs] = self._solve(context, np.flatnonzero(rows), targets[:, outputs])
        head.load_state_dict({"weight": torch.from_numpy(weight).float(), "bias": torch.from_numpy(bias).float()})

    def _solve(self, context: FitContext, rows: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights and the bias, from these rows. It reads the features twice, a few samples at a time."""
        samples = np.arange(len(targets)) if context.samples is None else context.samples
        rows = rows[np.argsort(samples[rows], kind="stable")]
        _, starts, views = np.unique(samples[rows], return_index=True, return_counts=True)
        targets, weights = targets[rows[starts]], context.weights[rows[starts]] / context.weights[rows[starts]].mean()
        sites = np.unique(context.domains[rows[starts]], return_inverse=True)[1]
        in_site = (sites == np.arange(sites.max() + 1)[:, None]) * weights
        site_shares = in_site.sum(1) / weights.sum()
        in_site /= in_site.sum(1, keepdims=True)

        def parts() -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
            """Some samples, the features of all their views, and each sample's mean."""
            for some in (slice(at, at + SAMPLES_AT_ONCE) for at in range(0, len(starts), SAMPLES_AT_ONCE)):
                first = starts[some][0]
                features = context.features[rows[first : first + views[some].sum()]]
                own = np.split(features, starts[some][1:] - first)
                yield some, features, np.stack([each.mean(0) for each in own])

        def centres(site_means: np.ndarray) -> np.ndarray:
            return (CENTRING * site_means + (1 - CENTRING) * site_shares @ site_means).astype(np.float32)

        origin = context.features[rows[:1]][0]  # squares about a point amid the data lose no digits
        site_means, total, squares = (np.zeros((count, len(origin))) for count in (len(in_site), 1, 1))
        for some, features, means in parts():
            site_means += in_site[:, some] @ means
            total += (features := features - origin).sum(0)
            squares += np.square(features).sum(0)
        variance = squares[0] / len(rows) - (total[0] / len(rows)) ** 2
        scale, of_inputs = feature_scale(np.sqrt(variance.clip(0))).astype(np.float32), centres(site_means)
        wanted = targets - centres(in_site @ targets)[sites]

        def blocks() -> Iterator[Block]:
            for some, features, means in parts():
                yield (means - of_inputs[sites[some]]) / scale, wanted[some], weights[some]
                # Each view's departure from its sample's mean should change no logit.
                owners = np.repeat(np.arange(len(means)), views[some])
                if (varied := views[some][owners] > 1).any():
                    importance = (self.settings.invariance * weights[some] / views[some])[owners[varied]]
                    departures = (features[varied] - means[owners[varied]]) / scale
                    yield departures, np.zeros((len(departures), targets.shape[1])), importance

        weight = least_squares(blocks(), self.settings.penalty) / scale
        return weight, np.average(targets, 0, weights) - weight @ (site_shares @ site_means)
