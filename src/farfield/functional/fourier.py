"""Reading and replacing the Fourier amplitude of feature maps."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from farfield.core.errors import InputError
from farfield.functional import dft
from farfield.functional.losses import at_least_float32

EPSILON = 1e-12
LEAST_POWER = 1e-30  # keeps the gradient of the square root finite


@dataclass(frozen=True)
class Blend:
    """New amplitude = (1 - strength) * mixing @ amplitude + strength * prototype."""

    mixing: Tensor | None = None  # (N, N); each row sums to 1
    prototype: Tensor | None = None  # (C, H, W // 2 + 1)
    strength: float | Tensor = 0.5
    softening: float = 1e-3

    @property
    def changes_nothing(self) -> bool:
        return self.mixing is None and self.prototype is None

    def gain(self, amplitude: Tensor) -> Tensor:
        """The factor that gives a spectrum of this amplitude the new one."""
        new = amplitude
        if self.mixing is not None:
            new = (self.mixing.to(new) @ new.flatten(1)).view(new.shape)
        if self.prototype is not None:
            new = torch.lerp(new, self.prototype.detach().to(new), self.strength)
        # Where the spectrum is nearly zero its phase is noise, so the softening term holds the gain back.
        return new * (amplitude.square() + (self.softening * new.detach()).square() + EPSILON).rsqrt()


def amplitude(x: Tensor) -> Tensor:
    """Return `abs(rfft2(x))` of (N, C, H, W) maps: (N, C, H, W // 2 + 1), in float32 or better.

    Example:
        prototype = amplitude(source_maps).mean(0)
    """
    _check_maps(x)
    with torch.autocast(x.device.type, enabled=False):
        return _magnitude(*dft.rfft(at_least_float32(x)))


def restyle(
    x: Tensor,
    partner: Tensor | None = None,
    delta: Tensor | None = None,
    prototype: Tensor | None = None,
    strength: float = 0.5,
    softening: float = 1e-3,
) -> Tensor:
    """Give (N, C, H, W) maps a new amplitude and keep their phase. It mixes, then calibrates.

    Args:
        partner: (N,) indices of the samples to mix with.
        delta: (N,) share of its own amplitude that each sample keeps. Without it, amplitudes are swapped.
        prototype: (C, H, W // 2 + 1) amplitude to move towards.
        strength: the prototype's share.
        softening: frequencies weaker than this share of their new amplitude are not raised in full.

    Gradients flow to `x` alone. The result has the dtype and memory layout of `x`.

    Example:
        swapped = restyle(maps, partner=torch.randperm(len(maps)))
        calibrated = restyle(maps, prototype=amplitude(source_maps).mean(0), strength=0.5)
    """
    _check_maps(x)
    if partner is None and delta is not None:
        raise InputError("delta weighs a mix with another sample: give partner too.")
    for name, values in (("partner", partner), ("delta", delta)):
        if values is not None and values.shape != x.shape[:1]:
            raise InputError(f"{name} has shape {tuple(values.shape)}: give one value for each of {len(x)} samples.")
    expected = (x.shape[1], x.shape[2], x.shape[3] // 2 + 1)
    if prototype is not None and prototype.shape != expected:
        raise InputError(
            f"The prototype has shape {tuple(prototype.shape)}, but maps of {tuple(x.shape[1:])} need {expected}: "
            "use the input size that the prototype was made at."
        )
    mixing = None if partner is None else mixing_matrix(partner, delta)
    blend = Blend(mixing, prototype, strength, softening)
    return x if blend.changes_nothing else apply_blend(x, blend)[0]


def mixing_matrix(partner: Tensor, delta: Tensor | None = None) -> Tensor:
    others = F.one_hot(partner.long(), len(partner))
    if delta is None:
        return others
    own = delta.detach().to(others.device)
    return torch.diag(own) + (1 - own)[:, None] * others


def apply_blend(x: Tensor, blend: Blend) -> tuple[Tensor, Tensor]:
    """The restyled maps, and their amplitude before the change, without gradient. In 3D it has D × H rows."""
    with torch.autocast(x.device.type, enabled=False):
        real, imaginary = dft.rfft(at_least_float32(x))
        old = _magnitude(real, imaginary).flatten(2, -2)
        if blend.changes_nothing:
            return x, old.detach()
        gain = blend.gain(old).reshape(real.shape)
        result = dft.irfft(real * gain, imaginary * gain, x.shape[2:])
    channels_last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    layout = channels_last if x.stride(1) == 1 else torch.contiguous_format
    return result.to(x.dtype).contiguous(memory_format=layout), old.detach()


def _magnitude(real: Tensor, imaginary: Tensor) -> Tensor:
    return (real.square() + imaginary.square()).clamp_min(LEAST_POWER).sqrt()


def _check_maps(x: Tensor) -> None:
    if x.ndim != 4 or not x.is_floating_point():
        raise InputError(f"Expected floating-point maps of shape (N, C, H, W), but got {x.dtype} {tuple(x.shape)}.")
