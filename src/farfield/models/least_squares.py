"""The one solver of linear heads: weighted least squares, with a penalty on the distance from a prior."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

Block = tuple[np.ndarray, np.ndarray, np.ndarray]  # (N, width) inputs, (N, outputs) targets and (N,) weights


def least_squares(blocks: Iterable[Block], penalty: float) -> np.ndarray:
    """The (outputs, width) W with the least sum of weight × |W·input − target|², plus penalty × |W|².

    For a prior other than zero, give what the prior's answers miss as the targets, and add the result to it.
    Memory is bounded by the width, however many rows come.
    """
    held: list[tuple[Tensor, Tensor]] = []
    products: list[Tensor] = []  # of the inputs with themselves and with the targets
    for inputs, targets, weights in blocks:
        root = np.sqrt(weights, dtype=np.float32)[:, None]
        held.append((torch.from_numpy(root * inputs).float(), torch.from_numpy(root * targets).float()))
        width, outputs = inputs.shape[1], targets.shape[1]
        if not products and sum(len(each) for each, _ in held) > width:
            products = [torch.zeros(width, width), torch.zeros(width, outputs)]
        while products and held:
            rows, wanted = held.pop()
            products[0].addmm_(rows.T, rows)
            products[1].addmm_(rows.T, wanted)
    if products:
        return _solved(products[0], products[1], penalty).T.numpy()
    rows, wanted = (torch.cat(each) for each in zip(*held, strict=True))  # fewer rows than columns: the dual form
    held.clear()
    return (_solved(rows @ rows.T, wanted, penalty).T @ rows).numpy()


def _solved(square: Tensor, right: Tensor, penalty: float) -> Tensor:
    square.diagonal().add_(penalty)
    return torch.cholesky_solve(right, torch.linalg.cholesky(square))


def feature_scale(deviation: np.ndarray) -> np.ndarray:
    """What to divide centred features by for a mean squared norm of about one, so that one penalty suits any backbone.

    The floor keeps a feature that hardly varies here from deciding alone at another site.
    """
    return (deviation + 0.1 * deviation.mean() + 1e-12) * np.sqrt(len(deviation))
