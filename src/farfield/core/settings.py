"""Every setting that is not a method's own. Each is reached as `--set section.name=value`."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from farfield.core.search import LogUniform


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("give the lower end first")
    return ends


def _in_fours(shares: tuple[float, ...]) -> tuple[float, ...]:
    if len(shares) % 4 or any(shares[at] >= shares[at + 2] for at in range(len(shares)) if at % 4 < 2):
        raise ValueError("give left, top, right and bottom for each box, such as 0,0,0.2,0.1")
    return shares


def _in_millimetres(length: Any) -> Any:
    if not isinstance(length, str):
        return length
    match = re.fullmatch(r"([\d.e-]+) *([^\W\d]*)", length.strip())
    if not match or (match[2] and match[2] not in MILLIMETRES):
        raise ValueError("give a number and nm, um, mm, cm or m, as in 0.25um")
    return float(match[1]) * MILLIMETRES[match[2] or "mm"]


MILLIMETRES = {"nm": 1e-6, "mm": 1, "cm": 10, "m": 1000} | dict.fromkeys(("um", "µm", "μm", "micron", "microns"), 1e-3)
IGNORED = -100  # the label that neither trains nor scores: torch's own default
COLOUR = 1 << 24  # added to the 0xRRGGBB of a colour mask, to keep it apart from plain numbers
TaskName = str
Fraction = Annotated[float, Field(ge=0, le=1)]
AS_LIST = BeforeValidator(
    lambda value: [part.strip() for part in value.split(",")] if isinstance(value, str) else value
)
Stage = Annotated[NonNegativeInt | str, Field(union_mode="left_to_right")]
Names = Annotated[list[str], AS_LIST]
MaskValue = Annotated[
    int, BeforeValidator(lambda value: COLOUR + int(value[1:], 16) if str(value).startswith("#") else value)
]
Bands = Annotated[
    tuple[PositiveInt, ...],
    Field(min_length=1, max_length=3),
    BeforeValidator(lambda value: [value] if isinstance(value, int) else value),
    AS_LIST,
]
Boxes = Annotated[tuple[Fraction, ...], AfterValidator(_in_fours), AS_LIST]
PictureScale = Literal["auto", "wider", "finer"] | Annotated[float, Field(ge=1 / 8, le=100)]
Interval = Annotated[tuple[float, float], AfterValidator(_rising), AS_LIST]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class DataSettings(Section):
    layout: str | None = Field(
        None,
        description="classes, masks, annotations, manifest, parquet, split-lists or wmh. Default: detected",
    )
    path: Names | None = Field(None, description="Column or folder of the images; several for modalities")
    label: str | None = Field(None, description="Manifest column of the classes")
    labels: Names | None = Field(None, description="Manifest columns of 0 and 1, for several labels a sample")
    multilabel: bool | None = Field(None, description="A sample may have several labels. Default: detected")
    blanks: Literal["negative", "unknown"] | None = Field(
        None, description="What an empty cell means among several labels. Default: what the table shows"
    )
    classes: Names | None = Field(None, description="Labels such as NA that are classes. Default: a model's own")
    value: str | None = Field(None, description="Manifest column of the numbers to predict")
    decimal: Literal["point", "comma"] | None = Field(
        None, description="Decimal mark of those numbers. Default: detected"
    )
    keep_outliers: bool = Field(False, description="Accept numbers that lie very far from all others")
    mask: str | None = Field(None, description="Manifest column of the masks, or a word in their folder or names")
    domain: str | None = Field("auto", description="Manifest column of the domains, or none; auto goes by its name")
    group: str | None = Field("auto", description="Manifest column of the patients, or none; auto goes by its name")
    global_ids: bool | None = Field(None, description="One id at two sites is one patient. Default: detected")
    split: str | None = Field(None, description="Manifest column that says train, val or test")
    group_pattern: str | None = Field(None, description="Regular expression that finds the patient in a file's name")
    modalities: Names | None = Field(None, description="The modalities to use. Default: all that are found")
    as_classes: bool = Field(False, description="Take folders and labels as classes, whatever else they look like")
    accept_drafts: bool = Field(False, description="`adapt` also learns from predicted masks that nobody changed")
    bands: Bands | None = Field(None, description="Up to three of a picture's bands or pages, counted from 1")
    hide: Boxes = Field((), description="Boxes to blank: left,top,right,bottom of each, as shares of the picture")
    hide_border: float = Field(0, ge=0, lt=0.5, description="Share of the picture to blank on each of its sides")
    hide_background: bool = Field(False, description="Blank the colour of a picture's edge, where that is plain")
    grey: bool = Field(False, description="Turn every picture grey")
    even_colours: bool = Field(False, description="Give each picture's colours the same mean and contrast")
    detail: Annotated[int, Field(ge=8, le=2048)] | None = Field(
        None, description="Shrink every picture to this side first, so that none is sharper than another"
    )
    ct: bool | None = Field(None, description="The scans are CT, in Hounsfield units. Default: detected")
    ct_window: Interval | None = Field(
        None, description="Range of Hounsfield units to see, as -150,250. Default: that of the masks, or -1000,400"
    )
    pixel_size: Annotated[PositiveFloat, BeforeValidator(_in_millimetres)] | None = Field(
        None, description="Size of a pixel in pictures to segment, such as 0.25um or 2mm. Default: what the file says"
    )
    scale: PictureScale = Field(
        "auto", description="A segmenter takes a picture as a wider field, a finer photograph, or so many times finer"
    )
    ignore: MaskValue | Literal["auto"] | None = Field("auto", description="Mask value that neither trains nor scores")
    background: MaskValue | None = Field(None, description="Mask value or #rrggbb of the background. Default: detected")
    names: Names | None = Field(
        None, description="Names for mask values, as 128=cytoplasm,255=nucleus. Other annotations become background"
    )
    instances: bool | None = Field(
        None, description="Mask values number the objects of one class; false also learns outlines as mere regions"
    )
    palette: Literal["auto", "index", "colour"] = Field(
        "auto", description="Whether a palette's indices or its colours are a mask's classes"
    )
    recode: Literal["ask"] | Names | None = Field(
        "ask", description="A site's mask values to change, as south:0=255,south:255=0; none takes all as they are"
    )
    val_share: float = Field(0.1, ge=0, lt=1, description="Share of each source that validates, if the data names none")
    splitting: Literal["stratified", "domainbed"] = Field(
        "stratified", description="domainbed: split every domain at random, the held-out too, whatever the data names"
    )
    shifted_classes: NonNegativeInt = Field(0, description="Category shift: classes left in one source only")
    skip_bad: bool = Field(False, description="Go on without unreadable files")


class ModelSettings(Section):
    backbone: str = Field(
        "resnet18",
        description="A timm name, alexnet, tiny, unet or a transformers model (org/name); a+b joins frozen ones",
    )
    weights: str = Field("auto", description="auto, none, a timm or Hugging Face name, a file or a Farfield model")
    size: int = Field(224, ge=16, le=2048, description="Side of the input, or of a window in segmentation")
    planned: bool = Field(False, description="Segmentation: draw the settings that are not given from the sources")
    dimensions: Literal[2, 3] = Field(2, description="Whether a segmenter works in 2D, or in 3D for scans")
    slices: PositiveInt = Field(
        1, description="Slices of a scan in one input. In 2D they become channels, and must be odd in number"
    )
    columns: Annotated[int, Field(ge=16, le=2048)] | None = Field(
        None, description="Width of a window that is not square"
    )
    spacing: Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], AS_LIST] | None = Field(
        None, description="Millimetres between slices (in 3D only), rows and columns. Default: the sources' median"
    )
    scale: PositiveFloat = Field(1, description="Segmentation: 0.5 halves each picture before windows are cut")
    whole: bool = Field(False, description="Segmentation: resize each picture to the window")
    head: Literal["auto", "linear", "bottleneck"] = Field("auto", description="auto: bottleneck for fnn and cfnn")
    widths: list[PositiveInt] = Field([64, 128, 256, 512], min_length=2, description="Channels of the U-Net's levels")
    flat_levels: NonNegativeInt = Field(0, description="The 3D U-Net's first levels that stay within thick slices")
    normalize: Literal["fixed", "window"] = Field("fixed", description="window: standardize each input by itself")
    dropout: float = Field(0, ge=0, lt=1, description="Share of the features that training drops before the head")
    frozen: bool = Field(False, description="Compute the backbone's features once, and train only the head")
    pooling: Literal["own", "stages"] = Field("own", description="Frozen: stages keeps small things and their places")
    crop: Literal["none", "centre", "object"] = Field(
        "none", description="centre predicts from the middle 7/8; object (frozen) shows what stands out in colour"
    )
    resolution: float = Field(1, ge=0.25, le=1, description="Frozen: share of the size at which the backbone sees")


class OptimizerSettings(Section):
    name: Literal["adamw", "adam", "sgd"] = Field("adamw", description="The optimizer")
    lr: Annotated[PositiveFloat, LogUniform(0.2, 5, relative=True)] = Field(1e-4, description="Learning rate")
    head_lr_factor: PositiveFloat = Field(1, description="Multiplies the rate of all but the backbone")
    momentum: float = Field(0.9, ge=0, lt=1, description="For sgd")
    nesterov: bool = Field(False, description="For sgd")
    weight_decay: Annotated[NonNegativeFloat, LogUniform(0.01, 100, relative=True)] = Field(
        5e-4, description="Weight decay"
    )
    clip: PositiveFloat | None = Field(None, description="Largest norm of the gradient")
    warmup: Fraction = Field(0, description="Share of the run over which the rate rises")
    decay_at: Fraction = Field(0.8, description="Share of the run after which the rate is a tenth; 1 for never")


class AugmentSettings(Section):
    crop: tuple[Annotated[float, Field(gt=0, le=1)], Annotated[float, Field(gt=0, le=1)]] = Field(
        (0.8, 1), description="Least and greatest share of the area that a random crop keeps"
    )
    stretch: float = Field(4 / 3, ge=1, description="Greatest aspect ratio of the crop")
    flip: Fraction = Field(0.5, description="Probability of a left-right flip")
    jitter: Fraction = Field(0.4, description="Change of brightness and contrast, and of a picture's saturation")
    hue: float = Field(0.4, ge=0, le=0.5, description="Turn of the hue, as a share of the circle")
    gamma: float = Field(1, ge=1, description="2 raises each colour channel to a power of its own, from 1/2 to 2")
    grey: Fraction = Field(0, description="Probability of turning grey")
    rotate: NonNegativeFloat = Field(0, description="Degrees")
    scale: float = Field(0, ge=0, lt=1, description="0.1 scales by 0.9 to 1.1")
    shear: float = Field(0, ge=0, lt=90, description="Degrees")
    foreground: Fraction = Field(0.5, description="Segmentation: share of windows placed on the foreground")


class TrainSettings(Section):
    batch_size: int = Field(32, ge=2, description="Samples of a step, over all processes")
    equal_domains: bool = Field(False, description="A batch holds the sources in equal numbers, not by their size")
    frozen_batch_norm: bool = Field(False, description="The backbone's batch norm keeps its pretrained statistics")
    compile: bool = Field(False, description="Use torch.compile: slow to start, and with other random draws")
    epochs: PositiveInt | None = Field(30, description="Length of the run, unless steps is set")
    steps: PositiveInt | None = Field(None, description="Length of the run")
    validations: int | None = Field(None, ge=10, description="Default: one an epoch, and at least ten")
    validate_every: PositiveInt | None = Field(None, description="Steps between validations, unless validations is set")
    val_mean: Literal["samples", "domains"] = Field("samples", description="domains: each source counts the same")
    val_slices: PositiveInt | None = Field(
        None, description="Slices of a scan that choose the checkpoint. Default: all"
    )
    select: Literal["best", "last"] = Field("best", description="Keep the best checkpoint on validation, or the last")
    metric: str = Field(
        "auto",
        description="Score that chooses the model, such as dice. auto is balanced for uneven classes",
    )
    views: NonNegativeInt = Field(
        0, description="For a method that is fitted in one go: augmented views of each sample, beside the plain one"
    )
    class_weights: Literal["auto", "none", "balanced"] = Field("auto", description="auto: balanced if very uneven")
    sensitivity: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        None, description="Share of the true cases to find, for each label or one of two classes"
    )
    positive: str | None = Field(None, description="The one of two classes that is to be found. Default: by its name")
    cross_entropy: NonNegativeFloat = Field(0, description="Segmentation: weight of cross-entropy beside the Dice loss")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="auto: bfloat16 where it is native, float16 on older GPUs"
    )


class RunSettings(Section):
    """These change no result, so they may differ when a run is resumed."""

    workers: NonNegativeInt | None = Field(
        None, description="Threads that read batches. Default: 0 if the data lies on the device, else 4"
    )
    checkpoint_minutes: NonNegativeFloat = Field(3, description="Longest time between checkpoints")
    tensorboard: bool = Field(False, description="Log the curves for TensorBoard in the run's folder")


class AutoSettings(Section):
    """Of `auto` as a whole, so no run stores them."""

    candidates: Names | None = Field(None, description="Try only these, in this order. Default: all that suit")
    balance: str | None = Field(
        None, description="site, or a manifest's column: leave out samples until it says nothing of the class"
    )
    review_accuracy: float = Field(
        0.95, gt=0, le=1, description="Accuracy to aim at among the answers not marked for review"
    )
    milliseconds: PositiveFloat | None = Field(
        None, description="Longest time that the model may take for one input here"
    )


class PageSettings(Section):
    """Of a model's page."""

    mistakes: NonNegativeInt = Field(12, description="So many confident mistakes are shown as pictures; 0 for none")


class Settings(Section):
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    augment: AugmentSettings = AugmentSettings()
    train: TrainSettings = TrainSettings()
    run: RunSettings = RunSettings()
    methods: dict[str, dict[str, Any]] = {}

    def dotted(self) -> dict[str, Any]:
        """All values under the names that `--set` takes."""
        sections = self.model_dump(mode="json")
        sections |= sections.pop("methods")
        return {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}


SECTIONS: dict[str, type[Section]] = {
    name: type(field.default) for name, field in Settings.model_fields.items() if name != "methods"
}
