"""The 2D real Fourier transform as two real matrix products, with channels innermost.

Maps are (N, H, W, C). Spectra are (N, 2, H, K, C): real and imaginary parts, with K = W // 2 + 1.
Feature maps are small enough for this to beat an FFT, and it needs no complex tensor, which ONNX lacks.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Matrices(NamedTuple):
    across: Tensor  # (2K, W): along a row
    down: Tensor  # (2H, 2H): along a column, in complex arithmetic
    to_inverse: Tensor  # (K, 1): the inverse transform is the adjoint after this weighting


def matrices(height: int, width: int, like: Tensor) -> Matrices:
    """Made in NumPy, so that an exported graph holds them as constants."""
    half = width // 2 + 1
    cos, sin = _waves(half, width)
    across = np.concatenate([cos, -sin])
    cos, sin = _waves(height, height)
    down = np.concatenate([np.stack([cos, sin], -1), np.stack([-sin, cos], -1)]).reshape(2 * height, 2 * height)
    # A column of the half spectrum stands for its mirror image too, unless it is its own.
    copies = np.array([[1.0 if 2 * column % width == 0 else 2.0] for column in range(half)])
    dtype = np.float64 if like.dtype == torch.float64 else np.float32
    parts = (across, down, copies / (height * width))
    return Matrices(*(torch.from_numpy(part.astype(dtype)).to(like.device) for part in parts))


def _waves(frequencies: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    angle = np.outer(np.arange(frequencies), np.arange(length)) % length * (2 * math.pi / length)
    return np.cos(angle), np.sin(angle)


def transform(maps: Tensor, m: Matrices) -> Tensor:
    _, height, _, channels = maps.shape
    half = m.across.shape[0] // 2
    rows = (m.across @ maps).reshape(-1, 2 * height, half * channels)
    return (m.down @ rows).reshape(-1, 2, height, half, channels)


def adjoint(spectrum: Tensor, m: Matrices) -> Tensor:
    _, _, height, half, channels = spectrum.shape
    rows = m.down.T @ spectrum.reshape(-1, 2 * height, half * channels)
    return m.across.T @ rows.reshape(-1, height, 2 * half, channels)
