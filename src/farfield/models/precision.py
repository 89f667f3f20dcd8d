"""A faster forward pass on a CPU: a frozen backbone's linear layers in 8-bit integers or in bfloat16.

Those layers are nearly all of a transformer's or a ConvNeXt's work. All else stays in float32, and so do the stored
weights. A device that lacks a precision computes in float32 instead.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from farfield.models.architecture import Precision
from farfield.models.network import Network

NARROWEST = 192  # a layer with fewer inputs would spend longer on rounding them than it saves
ROUND_ROWS = "embedding_bag_byte_prepack"  # torch plans to move its quantized operators elsewhere
GELU_SLOPE = math.sqrt(8 / math.pi)
Product = Callable[[Tensor], Tensor]

_products: weakref.WeakKeyDictionary[nn.Module, dict[Precision, dict[int, Product]]] = weakref.WeakKeyDictionary()


def lower_precisions(where: torch.device) -> list[Precision]:
    """Those that this device has instructions for, and that may therefore be faster than float32."""
    if where.type != "cpu" or not _is_x86("AVX2", "AVX512") or not hasattr(torch.ops.quantized, ROUND_ROWS):
        return []
    return ["int8", "bfloat16"] if torch.cpu._is_avx512_bf16_supported() else ["int8"]


def precision_of(network: Network) -> Precision:
    """The precision in which the network's backbone predicts on the device where it is now."""
    wanted = network.architecture.precision
    return wanted if wanted in lower_precisions(network.mean.device) else "float32"


class FastPass(TorchFunctionMode):
    """Within it, the networks' backbones compute in their own precision. It is for passes without gradients.

    Other float32 products go to oneDNN, as torch's own choice is slower on AMD's processors with AVX-512.
    """

    def __init__(self, networks: Iterable[Network] = ()) -> None:
        super().__init__()
        self.products: dict[int, Product] = {}  # by the identity of a layer's weight
        for network in networks:
            self.products |= _products_of(network.backbone, precision_of(network))

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and _is_plain(args[0]):
            x, weight, bias = (*args, None)[:3]
            if product := self.products.get(id(weight)):
                return product(args[0])
            if _is_x86("AVX512"):
                return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        if function is F.gelu and kwargs == {"approximate": "tanh"} and _is_plain(args[0]):
            return _tanh_gelu(args[0])
        return function(*args, **kwargs or {})


def _tanh_gelu(x: Tensor) -> Tensor:
    """SigLIP's activation, written with the sigmoid: torch's own tanh is several times slower."""
    return x.square().mul_(0.044715 * GELU_SLOPE).add_(GELU_SLOPE).mul_(x).sigmoid_().mul_(x)


def _is_plain(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))


def _is_x86(*levels: str) -> bool:
    return torch.backends.cpu.get_cpu_capability() in levels and torch.backends.mkldnn.is_available()


def forget_rounded_weights(network: Network) -> None:
    _products.pop(network.backbone, None)


def _products_of(backbone: nn.Module, precision: Precision) -> dict[int, Product]:
    """A frozen backbone never changes, so its weights are rounded once. Only the latest precision is kept."""
    if precision == "float32":
        return {}
    if (known := _products.get(backbone, {}).get(precision)) is None:
        layers = [each for each in backbone.modules() if isinstance(each, nn.Linear) and each.in_features >= NARROWEST]
        known = {id(each.weight): (_in_int8 if precision == "int8" else _in_bfloat16)(each) for each in layers}
        _products[backbone] = {precision: known}
    return known


@torch.no_grad()
def _in_int8(layer: nn.Linear) -> Product:
    """Each output has a scale of its own, and each token a range: a few tokens are far larger than the others.

    A token's mean goes past the integers, whose weights sum to zero. Otherwise the many inputs that an activation
    leaves near zero would all be rounded alike, and their errors would add up.
    """
    totals, centred = layer.weight.sum(1), layer.weight - layer.weight.mean(1, keepdim=True)
    # Without VNNI, pairs of products are summed in 16 bits, which weights up to 127 would overflow.
    scales = centred.abs().amax(1).clamp_min(1e-12) / (126 if torch.cpu._is_vnni_supported() else 62)
    weight = centred.div_(scales[:, None]).round_()
    excess = weight.sum(1, keepdim=True)
    weight -= excess.sign() * (torch.arange(layer.in_features) < excess.abs())
    weight = F.pad(weight, (0, 8))  # zeros for the bytes that follow a row's levels, which spares a copy without them
    packed, zeros = torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None), torch.zeros_like(scales).long()
    bias = zeros.float() if layer.bias is None else layer.bias.detach()

    def product(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        # In one pass: each row's levels from 0 to 255, and then the bytes of its step and of its least value.
        rounded = getattr(torch.ops.quantized, ROUND_ROWS)(rows)
        steps = rounded[:, -8:-4].contiguous().view(torch.float32)
        sums = torch.ops.onednn.qlinear_pointwise(
            rounded, 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(bias, sums, steps, out=sums).addr_(rows.mean(1), totals).view(*x.shape[:-1], -1)

    return product


@torch.no_grad()
def _in_bfloat16(layer: nn.Linear) -> Product:
    weight, bias = (None if each is None else each.bfloat16() for each in (layer.weight, layer.bias))
    return lambda x: F.linear(x.bfloat16(), weight, bias).float()
