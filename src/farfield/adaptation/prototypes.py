"""A head from class prototypes, the site's mean features of each predicted class (Iwasawa and Matsuo, NeurIPS 2021).

Two things differ from their T3A. Directions in which the site varies within its classes count less, as in linear
discriminant analysis. And each class keeps the share that it has at the site, so a rare or absent one does not grow.
"""

import numpy as np
import torch
from scipy import special

from farfield.adaptation.site import SiteModel

ROUNDS = 2
SHRINKAGE = 3  # of the covariance, in mean variances
PARENT_SAMPLES = 5  # the parent's head counts as much as so many samples a class


@torch.no_grad()
def use_prototypes(model: SiteModel) -> None:
    probabilities = model.probabilities(temperature=1)  # a high one would blur the classes
    count, classes = probabilities.shape
    for network, features in zip(model.networks, model.features.at_heads, strict=True):
        head = network.head
        assert head.bias is not None
        fitted = prototype_head(features.cpu().numpy(), probabilities)
        weight, bias = (torch.from_numpy(each).float().to(features.device) for each in fitted)
        # Its own labels always look well apart, so the new head is made no surer than the old one.
        scale = _lead(head(features)) / _lead(features @ weight.T + bias).clamp_min(1e-6)
        share = count / (count + PARENT_SAMPLES * classes)
        head.weight.lerp_(scale * weight, share)
        head.bias.lerp_(scale * bias, share)


def _lead(logits: torch.Tensor) -> torch.Tensor:
    """Return the usual lead of the first class over the second."""
    first, second = logits.topk(2).values.T
    return (first - second).mean()


def prototype_head(features: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (classes, width) weight and the bias, from (N, width) features and a model's (N, classes) answers."""
    mean = features.mean(0, dtype=np.float64)
    centred, count = features - mean, len(features)
    for _ in range(ROUNDS):
        shares = probabilities.astype(np.float64) + 1e-6
        prototypes = shares.T @ centred / shares.sum(0)[:, None]
        within = centred - prototypes[probabilities.argmax(1)]
        ridge = SHRINKAGE * np.mean(within**2) + 1e-12
        # The prototypes times the inverse of (covariance + ridge), by Woodbury's identity: features can be very wide.
        gram = within @ within.T + count * ridge * np.eye(count)
        weight = (prototypes - np.linalg.solve(gram, within @ prototypes.T).T @ within) / ridge
        bias = np.log(shares.mean(0)) - (weight * prototypes).sum(1) / 2
        probabilities = special.softmax(centred @ weight.T + bias, axis=1)
    return weight, bias - weight @ mean
