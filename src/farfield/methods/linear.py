import warnings
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveFloat

from farfield.core.search import LogUniform
from farfield.methods.base import Family, FitContext, Method
from farfield.models.least_squares import feature_scale

USUAL_PENALTY = 0.1
ABSENT = -1e4  # the logit of a class that no training sample has


class Linear(Method):
    """The problem is convex, so the head depends on no seed, rate or number of steps."""

    idea = "Logistic regression on a frozen backbone's features"
    citation = "Cox, The Regression Analysis of Binary Sequences, JRSS B 1958"
    family = Family.FROZEN
    tasks = ("classification",)
    works_in_3d = True
    head = "linear"

    class Settings(Method.Settings):
        penalty: Annotated[PositiveFloat, LogUniform(1e-3, 10)] = Field(
            USUAL_PENALTY, description="Weight of half the head's squared norm, beside the summed loss"
        )

    def fit(self, context: FitContext) -> None:
        fit_head(context, context.features, self.settings.penalty)


def fit_head(context: FitContext, features: np.ndarray, penalty: float = USUAL_PENALTY) -> None:
    """Set the network's head from the (N, width) features that it receives for the training samples."""
    from sklearn.linear_model import LogisticRegression  # slow to import, and every command imports every method

    mean, scale = features.mean(0, dtype=np.float64), feature_scale(features.std(0, dtype=np.float64))
    head, present = context.network.head, np.unique(context.labels)
    weight, bias = np.zeros(head.weight.shape), np.full(len(head.weight), ABSENT)
    bias[present] = 0
    if len(present) > 1:
        solver = LogisticRegression(C=1 / penalty, max_iter=500)
        with warnings.catch_warnings(action="ignore"):  # of few samples a class, and of the last digits' convergence
            solver.fit(
                (features - mean) / scale, context.labels, sample_weight=context.weights / context.weights.mean()
            )
        rows = present[-len(solver.coef_) :]  # for two classes it gives only the second's row
        weight[rows] = solver.coef_ / scale
        bias[rows] = solver.intercept_ - weight[rows] @ mean
    head.load_state_dict({"weight": torch.from_numpy(weight).float(), "bias": torch.from_numpy(bias).float()})
