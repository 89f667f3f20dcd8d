"""Tensor mathematics without state."""

from farfield.functional.fourier import amplitude, restyle
from farfield.functional.losses import feature_norm_loss, mimicry_loss

__all__ = ["amplitude", "feature_norm_loss", "mimicry_loss", "restyle"]
