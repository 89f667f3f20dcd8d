"""TAF-Cal as its paper writes it: the oracle of the tests and the baseline of the benchmarks."""

import torch


def with_amplitude(x, change):
    spectrum = torch.fft.fft2(x)
    amplitude, phase = change(spectrum.abs()), spectrum.angle()
    return torch.fft.ifft2(torch.complex(amplitude * phase.cos(), amplitude * phase.sin())).real


def mix(x, partner, delta):
    delta = delta.view(-1, 1, 1, 1)
    return with_amplitude(x, lambda amplitude: delta * amplitude + (1 - delta) * amplitude[partner])


def calibrate(x, prototype, strength):
    """The prototype covers the full spectrum: (C, H, W)."""
    return with_amplitude(x, lambda amplitude: strength * prototype + (1 - strength) * amplitude)


def prototype_of(x):
    return torch.fft.fft2(x).abs().mean(0)


def half(prototype):
    return prototype[..., : prototype.shape[-1] // 2 + 1]
