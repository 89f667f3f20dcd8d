"""Pretrained weights: from the Hugging Face Hub, from torchvision or from a file."""

import functools
import re
import sys
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

from farfield.core.errors import InputError, import_extra
from farfield.models.backbones import Backbone, Transformers

TORCHVISION_ALEXNET = "torchvision/alexnet"
# microsoft/resnet-18 appears to hold torchvision's first ImageNet weights, which fine-tune better than timm's default.
USUAL_WEIGHTS = {"resnet18": "microsoft/resnet-18", "alexnet": TORCHVISION_ALEXNET}
CLASSIFIERS = ("fc.", "head.", "head_dist.", "classifier.")
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def is_transformers(backbone: str) -> bool:
    return ("/" in backbone and not backbone.startswith("timm/")) or (Path(backbone) / "config.json").is_file()


def resolve_weights(backbone: str, weights: str) -> str:
    """The full name or absolute path of the weights, or "none"."""
    if weights.lower() == "none":
        return "none"
    if weights != "auto":
        if Path(weights).exists():
            return str(Path(weights).resolve())
        return f"timm/{weights}" if "/" not in weights and timm.is_model(weights) else weights
    if is_transformers(backbone):
        return backbone
    name = backbone.removeprefix("timm/")
    defaults = timm.get_pretrained_cfg(name.split(".")[0]) if timm.is_model(name) else None
    if defaults and "." in name:
        return f"timm/{name}"
    return USUAL_WEIGHTS.get(name) or (defaults and defaults.hf_hub_id) or "none"


@functools.cache
def transformers_files(name: str) -> tuple[dict[str, Any], tuple[float, ...], tuple[float, ...]]:
    """A transformers model's configuration, and the mean and deviation that it expects."""
    transformers = import_extra("transformers", "transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name).to_dict()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot get the transformers model '{name}': check its name and the network.") from error
    try:
        processor = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:
        processor = {}
    config = {key: value for key, value in config.items() if key not in ("id2label", "label2id", "_name_or_path")}
    return config, processor.get("image_mean", IMAGENET[0]), processor.get("image_std", IMAGENET[1])


def timm_normalization(backbone: str, weights: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    tagged = weights.removeprefix("timm/")
    name = tagged if timm.is_model(tagged) and tagged in timm.list_pretrained() else backbone.split(".")[0]
    defaults = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    return (defaults.mean, defaults.std) if defaults else IMAGENET


def load_weights(backbone: Backbone, weights: str) -> None:
    if weights == "none":
        return
    body = backbone.body
    misfit = f"The weights '{weights}' do not fit the backbone: name theirs with --backbone, or use --weights none."
    state = _read(weights, isinstance(backbone, Transformers))
    adapt = getattr(sys.modules[type(body).__module__], "checkpoint_filter_fn", None)  # resizes timm's embeddings
    try:
        missing, unexpected = body.load_state_dict(adapt(state, body) if adapt else state, strict=False)
    except (RuntimeError, KeyError) as error:
        raise InputError(misfit) from error
    if missing or not all(key.startswith(CLASSIFIERS) for key in unexpected):
        raise InputError(misfit)


def _read(weights: str, with_transformers: bool) -> dict[str, Tensor]:
    path = Path(weights)
    if path.is_file():
        return _read_file(path)
    if path.is_absolute() != path.is_dir() or path.suffix in (".safetensors", ".pt", ".pth", ".bin"):
        raise InputError(f"The weights file {weights} does not exist: check the path, or use --weights none.")
    try:
        if weights == TORCHVISION_ALEXNET:
            return dict(torchvision.models.AlexNet_Weights.IMAGENET1K_V1.get_state_dict())
        if with_transformers:
            transformers = import_extra("transformers", "transformers")
            transformers.logging.disable_progress_bar()
            return transformers.AutoModel.from_pretrained(weights).state_dict()
        file = path / "model.safetensors" if path.is_dir() else _download(weights)
    except Exception as error:  # the clients' errors for no network, no access and no such name share no other base
        home = "torchvision's model page" if weights == TORCHVISION_ALEXNET else f"huggingface.co/{weights}"
        raise InputError(
            f"Cannot get the weights '{weights}' ({type(error).__name__}): check the name and the network, "
            f"or download them from {home} and give --weights FILE."
        ) from error
    return _read_file(file)


@functools.cache
def _download(repository: str) -> Path:
    return Path(hf_hub_download(repository, "model.safetensors"))


def _read_file(path: Path) -> dict[str, Tensor]:
    try:
        state: Any = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        state = state.get("state_dict", state)
        return {_timm_key(key.removeprefix("module.")): value for key, value in state.items()}
    except Exception as error:  # unpickling a file of another kind can raise nearly anything
        raise InputError(f"{path} does not hold weights: give a state dict as .safetensors or .pth.") from error


def _timm_key(key: str) -> str:
    """Rename a key of transformers' ResNet to timm's; other keys pass."""
    parts = {"convolution": ("conv", 0), "normalization": ("bn", 1)}
    if match := re.fullmatch(r"resnet\.embedder\.embedder\.(\w+)\.(\w+)", key):
        return f"{parts[match[1]][0]}1.{match[2]}"
    if match := re.fullmatch(
        r"resnet\.encoder\.stages\.(\d)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut)\.(\w+)\.(\w+)", key
    ):
        kind, place = parts[match[4]]
        module = f"{kind}{int(match[3]) + 1}" if match[3] else f"downsample.{place}"
        return f"layer{int(match[1]) + 1}.{match[2]}.{module}.{match[5]}"
    return key
