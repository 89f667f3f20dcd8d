"""The matrix form with a hand-written backward pass, a few samples at a time so that they stay in the CPU's cache.

With Z the spectrum, A = |Z|, B the new amplitude and q = 1 / sqrt(A² + softening term), the new spectrum is Z·B·q.
For its gradient G and r = Re(conj(G)·Z):   dB = r·q,   dZ = G·B·q + Z·(dA / A − r·B·q³).
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from farfield.functional import dft
from farfield.functional.forms import EPSILON, LEAST_POWER, Blend, matrix_form
from farfield.functional.losses import at_least_float32

CHUNK_ELEMENTS = 610_000  # six samples of 128×28×28


def chunked_form(x: Tensor, blend: Blend) -> tuple[Tensor, Tensor]:
    if blend.changes_nothing:
        m = dft.matrices(x.shape[2], x.shape[3], x)
        return x, torch.cat([_amplitude(_spectrum(x[rows].detach(), m)) for rows in _chunks(x)])
    if blend.prototype is not None:  # channels innermost, as in the amplitudes that it is blended with
        blend = replace(blend, prototype=blend.prototype.permute(1, 2, 0).contiguous().permute(2, 0, 1))
    return _Restyle.apply(x if torch.is_grad_enabled() else x.detach(), blend)


def _chunks(x: Tensor) -> list[slice]:
    size = max(1, CHUNK_ELEMENTS // x[0].numel())
    return [slice(start, start + size) for start in range(0, len(x), size)]


def _spectrum(x: Tensor, m: dft.Matrices) -> Tensor:
    return dft.transform(at_least_float32(x).permute(0, 2, 3, 1).contiguous(), m)


def _mix(mixing: Tensor | None, amplitude: Tensor) -> Tensor:
    """Each sample has one or two partners, so the matrix is sparse."""
    if mixing is None:
        return amplitude
    return torch.sparse.mm(mixing.to(amplitude).to_sparse(), amplitude.flatten(1)).view(amplitude.shape)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, 0] * b[:, 0]).addcmul_(a[:, 1], b[:, 1])


def _amplitude(spectrum: Tensor) -> Tensor:
    return _dot(spectrum, spectrum).clamp_min_(LEAST_POWER).sqrt_()


def _q(old: Tensor, new: Tensor, softening: float) -> Tensor:
    return old.square().addcmul_(new, new, value=softening**2).add_(EPSILON).rsqrt_()


class _Restyle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, blend: Blend) -> tuple[Tensor, Tensor]:
        m, (count, channels, height, width) = dft.matrices(x.shape[2], x.shape[3], x), x.shape
        old = m.down.new_empty(count, height, width // 2 + 1, channels)

        def analyse(rows: slice) -> tuple[slice, Tensor]:
            spectrum = _spectrum(x[rows], m)
            old[rows] = _amplitude(spectrum)
            return rows, spectrum

        # Mixing needs every sample's amplitude first. Without it, a chunk is done while it is still in the cache.
        analysed = map(analyse, _chunks(x)) if blend.mixing is None else [analyse(rows) for rows in _chunks(x)]
        mixed, result, spectra = _mix(blend.mixing, old), torch.empty_like(x), []
        for rows, spectrum in analysed:
            new = blend.calibrate(mixed[rows])
            gain = _q(old[rows], new, blend.softening).mul_(new).mul_(m.to_inverse)
            result[rows] = dft.adjoint(spectrum * gain[:, None], m).permute(0, 3, 1, 2)
            if ctx.needs_input_grad[0]:
                spectra.append(spectrum)
        ctx.blend, ctx.matrices = blend, m
        ctx.save_for_backward(x, old, mixed, *spectra)
        ctx.mark_non_differentiable(old)
        ctx.set_materialize_grads(False)
        return result, old

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, None]:
        x, old, mixed, *spectra = ctx.saved_tensors
        grad, blend, m, chunks = grads[0], ctx.blend, ctx.matrices, _chunks(x)
        if grad is None:
            return None, None
        with torch.autocast("cpu", enabled=False):
            if torch.is_grad_enabled():  # a second derivative is wanted, which autograd can give
                return torch.autograd.grad(matrix_form(x, blend)[0], x, grad, create_graph=True)[0], None

            grad_amplitude, grad_spectra = torch.empty_like(old), []
            for rows, spectrum in zip(chunks, spectra, strict=True):
                g = _spectrum(grad[rows], m)
                new = blend.calibrate(mixed[rows])
                q = _q(old[rows], new, blend.softening)
                weighted_q = q * m.to_inverse
                grad_new = torch.mul(_dot(g, spectrum), weighted_q, out=grad_amplitude[rows])
                g.mul_(weighted_q.mul_(new)[:, None])
                grad_spectra.append(g.addcmul_(spectrum, q.square_().mul_(new).mul_(grad_new)[:, None], value=-1))
            grad_amplitude = _mix(None if blend.mixing is None else blend.mixing.T, grad_amplitude)

            own_share = 1 if blend.prototype is None else 1 - blend.strength
            result = torch.empty_like(x)
            for rows, spectrum, g in zip(chunks, spectra, grad_spectra, strict=True):
                g.addcmul_(spectrum, grad_amplitude[rows].div_(old[rows])[:, None], value=own_share)
                result[rows] = dft.adjoint(g, m).permute(0, 3, 1, 2)
        return result, None
