"""Backbones turn normalized images into a pyramid of maps and a last feature map, and pool that into a vector."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from farfield.core.errors import InputError, unknown
from farfield.nn.attachment import Arrangement, Layer, Layout, attach, layout_of

Builder = Callable[[], nn.Module]
Listener = Callable[[nn.Module, Any, bool], None]


class _Listeners(threading.local):
    """Threads share a network's modules and hooks, so each thread's calls report to its own listeners."""

    current: tuple[Listener, ...] = ()


_listeners = _Listeners()


def _report(module: nn.Module, inputs: Any, output: Any, *, after_layers: bool) -> None:
    for listener in _listeners.current:
        listener(module, output, after_layers)


class Backbone(nn.Module):
    """`stages` names the stem and then, as a rule, four modules from early to late. Their maps are the pyramid.

    With a `decoder`, the last feature map is what that makes of the images and their pyramid.
    """

    width: int  # of the pooled features. `measure` finds this and the next two
    stage_widths: tuple[int, ...]
    has_last_map: bool  # as (N, C, H, W)
    patch = 1  # the side of a transformers model's patches

    def __init__(self, body: nn.Module, stages: list[str], *, leading_tokens: int = 0) -> None:
        super().__init__()
        self.body, self.stages, self.leading_tokens = body, stages, leading_tokens
        self.decoder: nn.Module | None = None
        self.layout: Layout = layout_of(body)
        self.grids: dict[str, tuple[int, int] | None] = {}  # of the stages' tokens; by default a square
        for module in map(body.get_submodule, set(stages)):
            module.register_forward_hook(partial(_report, after_layers=False), prepend=True)
            module.register_forward_hook(partial(_report, after_layers=True))

    def forward(self, images: Tensor) -> Tensor:
        return self.decoder(images, self.pyramid(images)) if self.decoder else self.encode(images)

    def pool(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3)) if self.decoder else self.pool_encoded(maps)

    def encode(self, images: Tensor) -> Tensor:
        return self.body(images)

    def pool_encoded(self, maps: Tensor) -> Tensor:
        if maps.ndim == 3:  # tokens: the class token beside the mean of the others, as DINOv2 is probed
            return torch.cat([maps[:, 0], maps[:, 1:].mean(1)], dim=1)
        return maps.mean(tuple(range(2, maps.ndim))) if maps.ndim > 3 else maps

    def pyramid(self, images: Tensor) -> list[Tensor]:
        """Each stage's (N, C, H, W) maps, after any attached layers. A transformer's all have one size."""
        with self.watching(range(len(self.stages)), after_layers=True) as maps:
            self.encode(self.in_whole_patches(images))
        return [maps[number] for number in range(len(self.stages))]

    def in_whole_patches(self, images: Tensor) -> Tensor:
        """Stretched, so that the pyramid reaches their far edges."""
        sides = [math.ceil(side / self.patch) * self.patch for side in images.shape[2:]]
        return images if sides == list(images.shape[2:]) else F.interpolate(images, sides, mode="bilinear")

    @contextmanager
    def watching(self, numbers: Iterable[int], *, after_layers: bool = False) -> Iterator[dict[int, Tensor]]:
        """Part of the pyramid, from a pass that this thread makes anyway."""
        maps: dict[int, Tensor] = {}
        modules = {number: self.body.get_submodule(self.stages[number]) for number in numbers}

        def note(module: nn.Module, output: Any, after: bool) -> None:
            for number, watched in modules.items():
                if module is watched and after == after_layers:
                    name = self.stages[number]
                    maps[number] = Arrangement(name, self.grids.get(name), self.layout).read(output)

        with _listening(note):
            yield maps

    @contextmanager
    def tracing(self, names: Sequence[str]) -> Iterator[dict[str, tuple[Tensor, Arrangement]]]:
        """The outputs of these stages, by which all that follows can be differentiated, and how to read them."""
        outputs, modules = {}, {self.body.get_submodule(name): name for name in names}

        def note(module: nn.Module, output: Any, after: bool) -> None:
            if after and (name := modules.get(module)):
                tensor = output if isinstance(output, Tensor) else output[0]
                if (
                    not tensor.requires_grad
                ):  # a frozen backbone's graph starts here; a leaf would refuse changes in place
                    tensor.add_(tensor.new_zeros((), requires_grad=True))
                outputs[name] = tensor, Arrangement(name, self.grids.get(name), self.layout)

        with _listening(note):
            yield outputs

    def attach(self, name: str, layer: Layer) -> Layer:
        attach(self.body, name, layer, grid=self.grids.get(name), layout=self.layout)
        if name in self.stages:  # the last report counts
            self.body.get_submodule(name).register_forward_hook(partial(_report, after_layers=True))
        return layer

    @torch.no_grad()
    def measure(self, example: Tensor, *, oblong_grid: bool) -> Tensor:
        """Try the backbone on an input of its size, and return the last feature map."""
        names, (rows, columns) = {self.body.get_submodule(name): name for name in self.stages}, example.shape[-2:]
        grids = [(whole(rows / step), whole(columns / step)) for step in range(1, 65) for whole in (math.ceil, int)]

        def find_grid(module: nn.Module, output: Any, after: bool) -> None:
            if oblong_grid and (tokens := output if isinstance(output, Tensor) else output[0]).ndim == 3:
                patches = tokens.shape[1] - self.leading_tokens
                self.grids[names[module]] = next((grid for grid in grids if math.prod(grid) == patches), None)

        with _listening(find_grid), self.watching(range(len(self.stages))) as stages:
            maps = self.eval()(example)
        self.width, self.has_last_map = self.pool(maps).shape[1], maps.ndim == 4 and self.layout == "NCHW"
        self.stage_widths = tuple(stages[number].shape[1] for number in range(len(self.stages)))
        return maps


@contextmanager
def _listening(listener: Listener) -> Iterator[None]:
    others, _listeners.current = _listeners.current, (*_listeners.current, listener)
    try:
        yield
    finally:
        _listeners.current = others


class Joined(Backbone):
    """Several backbones side by side, each with its own normalization. The stages are the first one's."""

    body: Any

    def __init__(self, parts: dict[str, Backbone], normalizations: Sequence[nn.Module]) -> None:
        super().__init__(nn.ModuleList(parts.values()), [])  # the parts have their hooks already
        first = self.body[0]
        self.stages, self.stage_widths = [f"0.body.{stage}" for stage in first.stages], first.stage_widths
        self.names, self.normalizations, self.layout = list(parts), nn.ModuleList(normalizations), first.layout
        self.width, self.has_last_map = sum(part.width for part in self.body), False

    def encode(self, images: Tensor) -> Tensor:
        pairs = zip(self.body, self.normalizations, strict=True)
        return torch.cat([part.pool(part(normalize(images))) for part, normalize in pairs], dim=1)


def five_stages(names: list[str]) -> list[str]:
    """Four levels have the first as their stem too; a long row of blocks is cut into quarters."""
    if len(names) > 5:
        return [names[0], *(names[len(names) * quarter // 4 - 1] for quarter in (1, 2, 3, 4))]
    return names if len(names) == 5 else names[:1] + names


class Timm(Backbone):
    body: Any

    def __init__(self, name: str, size: int | tuple[int, ...], **further: Any) -> None:
        if not timm.is_model(name):
            raise unknown("backbone", name, ["resnet18", "resnet50", "alexnet", "tiny", "unet", *timm.list_models()])
        defaults = timm.get_pretrained_cfg(name.split(".")[0])
        options: dict[str, Any] = {"img_size": size} if defaults and defaults.fixed_input_size else {}
        options |= {"num_classes": 0, **further}
        body = timm.create_model(name.split(".")[0], **options)
        names = [stage["module"] for stage in getattr(body, "feature_info", [])]
        stages = five_stages([name for name in names if name in dict(body.named_modules())])
        super().__init__(body, stages, leading_tokens=getattr(body, "num_prefix_tokens", 0))
        self.options = options

    def encode(self, images: Tensor) -> Tensor:
        return self.body.forward_features(images)

    def pool_encoded(self, maps: Tensor) -> Tensor:
        return self.body.forward_head(maps, pre_logits=True)


class AlexNet(Backbone):
    body: Any

    def __init__(self, channels: int, *, dense: bool) -> None:
        body = torchvision.models.alexnet()
        body.classifier = nn.Sequential() if dense else body.classifier[:-1]
        if channels != 3:
            body.features[0] = nn.Conv2d(channels, 64, 11, stride=4, padding=2)
        super().__init__(body, [f"features.{index}" for index in (1, 2, 5, 9, 12)])

    def encode(self, images: Tensor) -> Tensor:
        return self.body.features(images)

    def pool_encoded(self, maps: Tensor) -> Tensor:
        return self.body.classifier(self.body.avgpool(maps).flatten(1))


def conv_block(channels_in: int, channels_out: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(channels_in, channels_out, 3, stride, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(channels_out), nn.ReLU(inplace=True)]


def tiny(channels: int) -> Backbone:
    """Five convolutions: enough for the demo and for tests, in seconds."""
    body = nn.Sequential()
    shapes = {"stem": (16, 2), "layer1": (16, 1), "layer2": (32, 2), "layer3": (64, 2), "layer4": (64, 1)}
    for name, (width, stride) in shapes.items():
        body.add_module(name, nn.Sequential(*conv_block(channels, width, stride)))
        channels = width
    return Backbone(body, list(shapes))


def own(build: Builder | None, example: Tensor) -> Backbone:
    """A user's module. Its stages are those of its children that give maps."""
    if build is None:
        raise InputError("This model has a network of your own: pass its builder, as in load(path, network=build).")
    body = build().eval()
    names, stages = {module: name for name, module in body.named_children()}, []

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == example.ndim and next(module.parameters(), None) is not None:
            stages.append(names[module])

    hooks = [module.register_forward_hook(note) for module in names]
    with torch.no_grad():
        body(example)
    for hook in hooks:
        hook.remove()
    return Backbone(body, five_stages(stages[-5:]))
