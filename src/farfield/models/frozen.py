"""Frozen backbones, which a process builds, loads and digests once, and all its networks share."""

import hashlib
import json
import re
import weakref
from collections import deque
from pathlib import Path

import torch
from torch import nn

from farfield.functional.random import seeded
from farfield.models.architecture import Architecture
from farfield.models.backbones import Backbone, Builder
from farfield.models.network import Network, build_backbone, join
from farfield.models.transformers import Transformers
from farfield.models.weights import load_weights, resolve_weights

_digests: weakref.WeakKeyDictionary[Backbone, str] = weakref.WeakKeyDictionary()
_in_use: weakref.WeakValueDictionary[tuple[object, ...], Backbone] = weakref.WeakValueDictionary()
_latest: deque[Backbone] = deque(maxlen=2)  # these outlive a run, for the next one


def frozen_network(architecture: Architecture, weights: str, *, seed: int, builder: Builder | None = None) -> Network:
    """A fresh neck and head on the shared backbone. Copy the network before you change its backbone in any way."""
    if architecture.parts:
        backbone = join(architecture, [_shared(each, weights, builder) for each in architecture.parts])
    else:
        backbone = _shared(architecture, weights, builder)
    return Network(architecture, seed=seed, backbone=backbone)


def _shared(architecture: Architecture, weights: str, builder: Builder | None) -> Backbone:
    weights = resolve_weights(architecture.backbone, weights)
    head = "decoder" if architecture.dense else "linear"
    plain = {"classes": 1, "depth": False, "head": head, "dropout": 0, "precision": "float32"}
    headless = architecture.model_copy(update=plain)
    key = headless.model_dump_json(), weights, _last_change(Path(weights)), builder
    if (backbone := _in_use.get(key)) is None:
        backbone = build_backbone(headless, builder, blank=weights != "none")
        load_weights(backbone, weights)
        _in_use[key], _digests[backbone] = backbone, backbone_digest(backbone)
        _latest.append(backbone)
    return backbone


def _last_change(path: Path) -> int:
    files = [path, *path.glob("*"), *path.glob("model/*")]
    return max((file.stat().st_mtime_ns for file in files if file.is_file()), default=0)


def backbone_digest(backbone: Backbone) -> str:
    if backbone in _digests:
        return _digests[backbone]
    if isinstance(backbone, Transformers):  # its modules do not show such things as the number of heads
        config = backbone.body.config.to_diff_dict() | {"transformers_version": None, "dtype": None}
        return _digest(json.dumps(config, sort_keys=True), backbone.body)
    return _digest(_structure(backbone.body), backbone.body)


def builder_digest(builder: Builder) -> str:
    """A fingerprint of a user's network: its modules, and the weights that it starts from under a fixed seed."""
    with seeded(0, "backbone"):
        module = builder()
    return _digest(_structure(module), module)


def _structure(module: nn.Module) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(module))  # a function's address differs between processes


def _digest(structure: str, module: nn.Module) -> str:
    digest = hashlib.sha256(structure.encode())
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor):
            digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:24]
