"""From settings to all that builds a network again."""

from typing import Any, Literal

from farfield.core.errors import InputError
from farfield.core.settings import ModelSettings
from farfield.models import weights
from farfield.models.transformers import Colour, read_config, read_normalization
from farfield.storage.records import Stored

OWN_BACKBONE = "own"
LEAST_SIDE = 32  # that most backbones can take
Head = Literal["linear", "bottleneck", "sigmoid", "kernel", "decoder"]
Precision = Literal["float32", "bfloat16", "int8"]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Architecture(Stored):
    """All that builds a network again, with no download."""

    dense: bool  # it answers for each pixel
    backbone: str
    size: int
    channels: int
    classes: int
    head: Head
    normalize: Literal["fixed", "window"]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    widths: tuple[int, ...] = ()
    frozen: bool = False  # the backbone, whose features can then be stored
    bgr: bool = False  # the backbone takes blue first
    transformers_config: dict[str, Any] | None = None
    class_token_pooling: bool = False  # a transformers model is pooled as if it had a class token
    dropout: float = 0
    revision: str | None = None  # of the downloaded weights that training started from
    parts: tuple["Architecture", ...] = ()  # of a joined backbone
    columns: int | None = None  # of a window that is not square
    oblong_grid: bool = False  # a transformer's tokens are laid out in the proportions of such a window
    slices: int | None = None  # of a 3D network's window; a 2D network has neighbouring slices among its channels
    flat_levels: int = 0
    keeps_air: bool = False  # standardizing a scan's window is bounded
    pooling: Literal["own", "stages"] = "own"
    crop: Literal["none", "centre", "object"] = "none"
    side: int | None = None  # at which the backbone sees the input, if not at its size
    precision: Precision = "float32"  # of a frozen backbone's linear layers, on a CPU that has it
    depth: bool = False  # an output after the classes' says how deep each pixel lies in its object

    @property
    def outputs(self) -> int:
        return self.classes + self.depth

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.channels, *([self.slices] if self.slices else []), self.size, self.columns or self.size

    @property
    def bag(self) -> int | None:
        """For one answer a scan: so many slices pass a 2D backbone, and their features are pooled."""
        return None if self.dense else self.slices


def describe(
    settings: ModelSettings, *, dense: bool, channels: int, classes: int, head: Head, standardized: bool
) -> Architecture:
    name, names = settings.backbone.removeprefix("timm/"), weights.parts_of(settings.backbone)
    if name == "unet" and (settings.frozen or not dense):
        raise InputError("The backbone 'unet' only segments, and cannot be frozen: choose another --backbone.")
    if dense and len(names) > 1:
        raise InputError(f"The joined backbone '{name}' cannot do segmentation: choose one part.")
    deep = settings.dimensions == 3
    if deep and dense and name not in ("unet", OWN_BACKBONE):
        raise InputError(f"The backbone '{name}' is 2D: give --backbone unet, or --set model.dimensions=2.")
    channels *= 1 if deep else settings.slices
    if dense and head == "bottleneck":
        raise InputError("model.head=bottleneck is for classification: leave it out to segment.")
    if dense and settings.frozen and head != "decoder":
        raise InputError("A frozen backbone segments with a decoder of its own: give --method decoder.")
    if dense and settings.crop == "centre":
        raise InputError("model.crop=centre would leave the border without a mask: leave it out to segment.")
    looks = settings.pooling != "own" or settings.crop == "object" or settings.resolution != 1
    if looks and (dense or not settings.frozen or len(names) > 1):
        raise InputError(
            "model.pooling, model.crop=object and model.resolution are for one frozen backbone that gives one answer a "
            "sample: give --preset frozen, or leave them out."
        )
    plain = Architecture(
        dense=dense,
        backbone=name,
        size=settings.size,
        channels=channels,
        classes=classes,
        head=head,
        normalize="fixed",
        mean=(0.0,) * channels,
        std=(1.0,) * channels,
        widths=tuple(settings.widths) if dense else (),
        frozen=settings.frozen,
        dropout=settings.dropout,
        columns=settings.columns,
        oblong_grid=settings.columns is not None and not deep,
        slices=settings.slices if deep else None,
        flat_levels=settings.flat_levels if deep else 0,
        keeps_air=standardized and settings.normalize == "window",
        pooling=settings.pooling,
        crop=settings.crop,
        side=max(min(LEAST_SIDE, settings.size), round(settings.resolution * settings.size)) if looks else None,
    )
    if len(names) == 1:
        return _with_backbone(plain, settings.backbone, settings, standardized)
    if not settings.frozen:
        raise InputError(f"The joined backbone '{name}' cannot be trained: give --preset frozen, or choose one part.")
    if "" in names or len(set(names)) < len(names):
        raise InputError(f"The backbone '{name}' has an empty or repeated part: join different ones, as in a+b.")
    parts = tuple(_with_backbone(plain, each, settings, standardized) for each in names)
    return plain.model_copy(update={"parts": parts})


def _with_backbone(plain: Architecture, backbone: str, settings: ModelSettings, standardized: bool) -> Architecture:
    name, source = backbone.removeprefix("timm/"), weights.resolve_weights(backbone, settings.weights)
    fields: dict[str, Any] = {"backbone": name, "normalize": settings.normalize, "revision": weights.revision(source)}
    if weights.is_transformers(backbone):
        fields["transformers_config"] = read_config(name)
        mean, std, bgr = read_normalization(name) or (*IMAGENET, False)
    else:
        (mean, std), bgr = _timm_normalization(name, source), False
    if theirs := weights.stored_architecture(source):
        mean, std, bgr = tuple(theirs["mean"][:3]), tuple(theirs["std"][:3]), theirs.get("bgr", False)
    if not standardized:
        fields |= {"mean": mean * (plain.channels // 3), "std": std * (plain.channels // 3), "bgr": bgr}
    return plain.model_copy(update=fields)


def _timm_normalization(backbone: str, source: str) -> tuple[Colour, Colour]:
    """That of the weights, or else of the backbone's tag, or else of its usual weights."""
    published = weights.published_config(source).get("pretrained_cfg", {})
    if "mean" in published and "std" in published:
        return tuple(published["mean"]), tuple(published["std"])
    names = [source, f"timm/{backbone}", f"timm/{backbone.split('.')[0]}"]
    entry = next(filter(None, map(weights.timm_entry, names)), None)
    return (entry.mean, entry.std) if entry else IMAGENET
