"""The one model contract: normalization, a backbone with named stages, features and a head."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from farfield.core.errors import InputError
from farfield.functional.random import seeded
from farfield.models import backbones
from farfield.models.architecture import OWN_BACKBONE, Architecture
from farfield.models.backbones import Backbone, Builder
from farfield.models.light_decoder import ENCODER_SIDE, LightDecoder, joined_stages
from farfield.models.necks import NECKS
from farfield.models.normalization import Normalization
from farfield.models.object_crop import object_crop
from farfield.models.stage_pooling import pool_stages, pooled_width
from farfield.models.transformers import Transformers
from farfield.models.unet import Decoder, unet
from farfield.nn.attachment import Layer


@dataclass(frozen=True)
class Output:
    logits: Tensor  # (N, classes), (N, classes, H, W) or (N, classes, D, H, W)
    features: Tensor  # (N, width): what the classifier receives, pooled for segmentation
    maps: Tensor  # the backbone's last feature map
    slices: Tensor | None = None  # (N, slices, width): the features of a bag, before they are pooled


class Network(nn.Module):
    def __init__(
        self,
        architecture: Architecture,
        *,
        seed: int = 0,
        builder: Builder | None = None,
        backbone: Backbone | None = None,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.dense = architecture.dense
        self.normalized = Normalization(architecture)
        self.backbone = backbone or build_backbone(architecture, builder, seed=seed)
        self.has_last_map, width = self.backbone.has_last_map, self.backbone.width
        if architecture.pooling == "stages":
            if not self.backbone.stages:
                raise InputError(f"The backbone '{architecture.backbone}' has no stages: leave model.pooling out.")
            width = pooled_width(self.backbone.stage_widths)
        with seeded(seed, "head"):
            self.neck = NECKS.get(architecture.head, nn.Identity)(width)
            self.width: int = getattr(self.neck, "out_features", width)
            self.dropout = nn.Dropout(architecture.dropout) if architecture.dropout else nn.Identity()
            conv, classes = nn.Conv3d if architecture.slices else nn.Conv2d, architecture.outputs
            self.head: Any
            if architecture.head == "decoder":
                self.head = LightDecoder(self.backbone.stage_widths, architecture.channels, classes, architecture.depth)
                self.width = self.head.project.in_features
            else:
                self.head = conv(width, classes, 1) if self.dense else nn.Linear(self.width, classes)
        if architecture.frozen:
            self.backbone.requires_grad_(False)
        self.train()

    @classmethod
    def blank(cls, architecture: Architecture, *, builder: Builder | None = None) -> Self:
        """A network for a stored state to fill. It is quick to build, and its weights are arbitrary until then."""
        return cls(architecture, backbone=build_backbone(architecture, builder, blank=True))

    @property
    def mean(self) -> Tensor:
        return self.normalized.mean

    @property
    def std(self) -> Tensor:
        return self.normalized.std

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.architecture.frozen:
            self.backbone.eval()
        return self

    def encode(self, images: Tensor) -> Tensor:
        """All that a head needs of a frozen backbone: pooled features, or the maps for a decoder."""
        images = self._prepared(images)
        if not self.dense:
            return self._pool(self._last(images))[0]
        side = min(ENCODER_SIDE, images.shape[-1])
        return joined_stages(self.backbone.pyramid(nn.functional.interpolate(images, side, mode="bilinear")))

    def forward(self, images: Tensor, maps: Tensor | None = None) -> Output:
        """What `encode` gave beforehand may be given: features in place of the images, or `maps` beside them."""
        if images.ndim == 2:
            return self._decide(images, images)
        if self.architecture.head == "decoder":
            maps = self.encode(images) if maps is None else maps.float()
            return Output(self.head(images, maps), maps.mean((1, 2)), maps)
        return self.classify(self._last(self._prepared(images)))

    def _prepared(self, images: Tensor) -> Tensor:
        images = self.normalized(images)
        images = images.transpose(1, 2).flatten(0, 1) if self.architecture.bag else images
        if self.architecture.crop == "centre" and not self.backbone.training:  # training crops as much, anywhere
            margin = self.architecture.size // 16
            middle = images[..., margin:-margin, margin:-margin]
            images = nn.functional.interpolate(middle, images.shape[-2:], mode="bilinear")
        if side := self.architecture.side:
            whole = self.architecture.crop != "object"
            return nn.functional.interpolate(images, side, mode="bilinear") if whole else object_crop(images, side)
        return images

    def _last(self, images: Tensor) -> Tensor:
        """The backbone's last map, or the features themselves where several stages make them."""
        by_stages = self.architecture.pooling == "stages"
        return pool_stages(self.backbone.pyramid(images)) if by_stages else self.backbone(images)

    def _pool(self, maps: Tensor) -> tuple[Tensor, Tensor | None]:
        pooled = maps if self.architecture.pooling == "stages" else self.backbone.pool(maps)
        bag = self.architecture.bag
        slices = pooled.unflatten(0, (-1, bag)) if bag else None
        return pooled if slices is None else pool_slices(slices), slices

    def classify(self, maps: Tensor) -> Output:
        """The part of `forward` that follows the last feature map."""
        pooled, slices = self._pool(maps)
        return replace(self._decide(pooled, maps), slices=slices)

    def _decide(self, pooled: Tensor, maps: Tensor) -> Output:
        features = self.neck(pooled)
        return Output(self.head(self.dropout(maps if self.dense else features)), features, maps)

    def module_name(self, stage: int | str) -> str:
        """A stage is its number (0 is the stem) or the dotted name of any module of the backbone."""
        stages = self.backbone.stages
        if isinstance(stage, str):
            return stage
        if not 0 <= stage < len(stages):
            raise InputError(
                f"The backbone '{self.architecture.backbone}' has no stage {stage}: "
                f"choose a number below {len(stages)}, or the name of one of its modules."
            )
        return stages[stage]

    @property
    def stage_numbers(self) -> range:
        return range(len(self.backbone.stages))

    def stage_width(self, stage: int) -> int:
        self.module_name(stage)  # refuses a stage that is not there
        return self.backbone.stage_widths[stage]

    def attach(self, stage: int | str, layer: Layer) -> Layer:
        return self.backbone.attach(self.module_name(stage), layer)

    def watching(self, *numbers: int) -> AbstractContextManager[dict[int, Tensor]]:
        """Collect the stages' (N, C, H, W) maps, as they are before any attached layer. By default, all stages."""
        return self.backbone.watching(numbers or self.stage_numbers)


def pool_slices(features: Tensor) -> Tensor:
    """Of (N, slices, width). The greatest finds what one slice shows, and the mean counts what many do."""
    return (features.mean(1) + features.amax(1)) / 2


def join(architecture: Architecture, parts: list[Backbone]) -> Backbone:
    named = {each.backbone: part for each, part in zip(architecture.parts, parts, strict=True)}
    return backbones.Joined(named, [Normalization(each) for each in architecture.parts])


def build_backbone(
    architecture: Architecture, builder: Builder | None = None, *, seed: int = 0, blank: bool = False
) -> Backbone:
    if architecture.parts:
        return join(architecture, [build_backbone(each, builder, blank=blank) for each in architecture.parts])
    if architecture.bag:
        architecture = architecture.model_copy(update={"slices": None})
    if architecture.side:
        architecture = architecture.model_copy(update={"size": architecture.side})
    if architecture.head == "decoder":  # the backbone is a classifier's
        architecture = architecture.model_copy(update={"dense": False, "size": min(ENCODER_SIDE, architecture.size)})
    name, example = architecture.backbone, torch.zeros(1, *architecture.input_shape)
    with seeded(0 if architecture.frozen else seed, "backbone"):  # all runs share a frozen one
        backbone = _encoder(architecture, builder, example, blank)
        example = backbone.in_whole_patches(example) if architecture.dense else example
        try:
            maps = backbone.measure(example, oblong_grid=architecture.oblong_grid)
        except InputError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"The backbone '{name}' cannot take {architecture.size} pixels ({error}): choose another --size."
            ) from error
        answers_each_pixel = name in ("unet", OWN_BACKBONE) and maps.shape[2:] == example.shape[2:]
        if architecture.dense and not answers_each_pixel:
            if not backbone.stages or architecture.slices:
                raise InputError(f"The backbone '{name}' has no 2D stages for a decoder to read: choose another.")
            backbone.decoder = Decoder(architecture.channels, backbone.stage_widths, architecture.widths)
            backbone.width, backbone.has_last_map = architecture.widths[0], True
    return backbone


def _encoder(architecture: Architecture, builder: Builder | None, example: Tensor, blank: bool) -> Backbone:
    channels, size, columns = architecture.channels, architecture.size, architecture.columns
    if config := architecture.transformers_config:
        return Transformers(config, channels, class_token_pooling=architecture.class_token_pooling, blank=blank)
    match architecture.backbone:
        case "own":
            return backbones.own(builder, example)
        case "unet":
            return unet(channels, architecture.widths, slices=architecture.slices, flat_levels=architecture.flat_levels)
        case "tiny":
            return backbones.tiny(channels)
        case "alexnet":
            return backbones.AlexNet(channels, dense=architecture.dense)
        case name:
            return backbones.Timm(name, (size, columns) if columns else size, in_chans=channels)
