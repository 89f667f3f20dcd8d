"""Vision models of the transformers library as backbones. The library is slow to import, so that waits for a use."""

import copy
import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn

from farfield.core.console import warn
from farfield.core.errors import InputError
from farfield.functional.random import seeded
from farfield.models import hub
from farfield.models.backbones import Backbone, five_stages

TOKENS_BEFORE_PATCHES = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
PROBE_COLOURS = ((0, 0, 0), (255, 255, 255), (200, 120, 30), (60, 20, 170))
Colour = tuple[float, ...]


def read_config(name: str) -> dict[str, Any]:
    """The configuration of the model, or of its vision tower if it has several."""
    from transformers import AutoConfig

    folder = hub.folder(name)
    try:
        with _quiet():
            whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"'{name}' is not a model that transformers knows: choose another --backbone.") from error
    config = (getattr(whole, "vision_config", None) or whole).to_dict()
    if config["model_type"] == "vit_mae":
        config["mask_ratio"] = 0.0
    return {key: value for key, value in config.items() if key not in ("id2label", "label2id", "_name_or_path")}


def read_normalization(name: str) -> tuple[Colour, Colour, bool] | None:
    """The mean and deviation of each colour, and whether blue comes first, from what the processor does to probes."""
    from transformers import AutoImageProcessor

    folder = hub.folder(name)
    if not any(folder.glob("*processor_config.json")):
        _warn_of_no_processor(name)
        return None
    refusal = f"Farfield cannot prepare pictures as the image processor of '{name}' does"
    try:
        with _quiet():
            processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            pixels = processor([Image.new("RGB", (64, 64), each) for each in PROBE_COLOURS], return_tensors="pt")
            found = pixels["pixel_values"].double()
    except (OSError, ValueError, TypeError, KeyError, ImportError) as error:
        raise InputError(f"{refusal} ({str(error).partition('. ')[0]}): choose another --backbone.") from error
    if found.ndim == 4 and found.shape[1] == 3:
        middle = found[:, :, found.shape[2] // 2, found.shape[3] // 2]
        for bgr, colours in ((False, middle), (True, middle.flip(1))):
            std = 1 / (colours[1] - colours[0])
            mean = -colours[0] * std
            if torch.allclose(colours * std + mean, torch.tensor(PROBE_COLOURS).double() / 255, atol=1e-4):
                return _rounded(mean), _rounded(std), bgr
    raise InputError(f"{refusal} ({type(processor).__name__} does more than scale colours): choose another --backbone.")


@functools.cache  # so that it warns once
def _warn_of_no_processor(name: str) -> None:
    warn(f"'{name}' has no preprocessor_config.json, so it gets ImageNet's normalization: save its processor with it.")


def _rounded(values: Tensor) -> Colour:
    return tuple(float(f"{each:.6g}") for each in values.tolist())


class Transformers(Backbone):
    body: Any

    def __init__(self, config: dict[str, Any], channels: int, *, class_token_pooling: bool, blank: bool) -> None:
        from transformers import AutoConfig, AutoModel
        from transformers.initialization import no_init_weights

        self.channels, self.published_channels = channels, config.get("num_channels", 3)
        if channels != self.published_channels:
            config = config | {"num_channels": channels}
        try:
            with no_init_weights() if blank else nullcontext():
                body = AutoModel.from_config(AutoConfig.for_model(**config)).float()
            arguments = set(inspect.signature(body.forward).parameters)
        except ValueError:
            arguments = set()
        if "pixel_values" not in arguments or "spatial_shapes" in arguments:  # NaFlex takes rows of patches
            raise InputError(
                f"A {config['model_type']} model does not encode pictures as they are: choose another --backbone."
            )
        rows = [(name, len(module)) for name, module in body.named_modules() if isinstance(module, nn.ModuleList)]
        super().__init__(body, five_stages([f"{name}.{index}" for name, count in rows[:1] for index in range(count)]))
        self.class_token_pooling = class_token_pooling
        self.options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in arguments else {}
        self.shuffles_patches = config["model_type"] == "vit_mae" and not config["mask_ratio"]
        self.leading_tokens = sum(
            parameter.shape[:-1].numel()
            for name, parameter in body.named_parameters()
            if name.endswith(TOKENS_BEFORE_PATCHES) and "embeddings." in name
        )
        self.patch = config["patch_size"] if isinstance(config.get("patch_size"), int) else 1

    def encode(self, images: Tensor) -> Tensor:
        options: dict[str, Any] = dict(self.options)
        if self.shuffles_patches:  # ViT-MAE sorts them by noise, even when it masks none
            patches = (images.shape[2] // self.patch) * (images.shape[3] // self.patch)
            options["noise"] = torch.arange(patches, device=images.device).float().expand(images.shape[0], -1)
        return self.body(pixel_values=images, **options).last_hidden_state

    def pool_encoded(self, maps: Tensor) -> Tensor:
        """The model's own pooling, but for a plain class token: that goes beside the patches' mean."""
        if self.class_token_pooling:
            return super().pool_encoded(maps)
        tower = getattr(self.body, "vision_model", self.body)
        if maps.ndim == 4:
            return getattr(tower, "layernorm", nn.Identity())(maps.mean((2, 3)))  # ConvNeXt has one
        if hasattr(tower, "head"):  # SigLIP attends to its patches
            # torch's attention puts the tokens first, and multiplies them one by one unless they lie so in memory.
            return tower.head(maps.transpose(0, 1).contiguous().transpose(0, 1))
        if not self.leading_tokens:
            return tower.pooler(maps) if tower.config.model_type == "hiera" else maps.mean(1)
        if hasattr(tower, "post_layernorm"):  # CLIP
            return tower.post_layernorm(maps[:, 0])
        return torch.cat([maps[:, 0], maps[:, self.leading_tokens :].mean(1)], dim=1)

    def pretrained_state(self, source: Path | dict[str, Tensor], channels: int) -> dict[str, Tensor]:
        """This model's part of a checkpoint, under today's names. What the checkpoint lacks is left out."""
        folder, state = (source, None) if isinstance(source, Path) else (None, source)
        config = copy.deepcopy(self.body.config)
        config.num_channels = channels
        try:
            with _quiet(), seeded("unused pooler"):
                model, report = type(self.body).from_pretrained(
                    folder, state_dict=state, config=config, dtype=torch.float32, output_loading_info=True
                )
        except (OSError, SafetensorError, json.JSONDecodeError) as error:
            raise InputError(f"The weights in {folder} are damaged: download or copy them again.") from error
        # A classifier's checkpoint has no pooler and no mask token, and we use neither.
        lacking = {key for key in report["missing_keys"] if "pooler." not in key and "mask_token" not in key}
        return {key: value for key, value in model.state_dict().items() if key not in lacking}


def under_todays_names(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A model's stored weights. The library renames layers between its versions, as it did DINOv2's in 5.18."""
    renamed = dict(state)
    for name, backbone in model.named_modules():
        prefix = f"{name}.body."
        if isinstance(backbone, Transformers) and not backbone.body.state_dict(prefix=prefix).keys() <= state.keys():
            own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
            renamed |= {prefix + key: each for key, each in backbone.pretrained_state(own, backbone.channels).items()}
    return renamed


@contextmanager
def _quiet() -> Iterator[None]:
    """Without the library's notes on a text tower that we do not use."""
    from transformers import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:  # the switch also covers the Hub's downloads
            logging.enable_progress_bar()
