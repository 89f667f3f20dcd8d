"""A classifier's head, refitted to a few labels by least squares, with the calibrated head as its prior."""

import numpy as np
import torch

from farfield.adaptation.centring import centre_logits
from farfield.adaptation.site import SiteModel
from farfield.methods.ridge import SHARPNESS
from farfield.models.least_squares import feature_scale, least_squares
from farfield.tasks.clusters import centred

TRUST = 0.3  # the earlier logits get this spread at the site, beside targets of 0 and 1
PENALTY = 0.5  # on the change's squared norm, beside the summed squares, for features of unit norm
BIAS = 0.25  # the constant feature; below 1, the bias changes less readily than the weights


@torch.no_grad()
def refit_head(model: SiteModel) -> None:
    """Refit the last layer to the site's labels.

    Only the classes that have labels compete, or else the model would unlearn the others.
    """
    centre_logits(model)
    present, labels = np.unique([model.task.target(entry, None) for entry in model.labelled], return_inverse=True)
    sizes = np.bincount(labels)
    weights = np.ones(len(labels)) if model.metric == "accuracy" else (sizes.mean() / sizes)[labels]
    labelled = model.read(model.labelled).at_heads
    for network, features, everything in zip(model.networks, labelled, model.features.at_heads, strict=True):
        head, at_site = network.head, everything.cpu().numpy()
        mean, scale = at_site.mean(0), feature_scale(at_site.std(0) + 1e-6)
        spread = np.sqrt(centred(head(everything)[:, head.weight.any(1)].cpu().numpy()).var(0).sum())
        trust = TRUST / max(spread, 1e-6)
        missed = centred(np.eye(len(present))[labels] - trust * head(features).cpu().numpy()[:, present])
        inputs = np.pad((features.cpu().numpy() - mean) / scale, ((0, 0), (0, 1)), constant_values=BIAS)
        change = least_squares([(inputs, missed, weights)], PENALTY)
        weight = change[:, :-1] / scale
        for own, added in ((head.weight, weight), (head.bias, BIAS * change[:, -1] - weight @ mean)):
            own.mul_(SHARPNESS * trust)[present.tolist()] += SHARPNESS * torch.from_numpy(added).float().to(own.device)
