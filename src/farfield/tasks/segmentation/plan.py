"""A segmenter's settings from the sizes of the sources' images and objects, and from the memory at hand."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from farfield.core.settings import DataSettings, Settings
from farfield.data import mask_meaning
from farfield.data.cache import CachedSample
from farfield.data.dataset import Dataset
from farfield.data.decoder import SampleInfo
from farfield.data.preprocessing import Counting
from farfield.formats.mask_values import MaskCoding

UNET, ENCODER = "unet", "resnet18"
THIN = 4  # pixels; a class that is no wider than this keeps the full resolution
LEAST_WIDTH = 2  # pixels that the thinnest class keeps where a whole picture is resized to the window
MOST_COARSENING = 3
LEAST_SLICES = 16  # of a scan that is worth a 3D network
FAR_SLICES = 8  # times a pixel's side; slices so far apart say little about each other
PROBED_MASKS = 60
MOST_SHRINKING = 2.5  # of a whole picture, beyond the scale that its objects need
MANY_OBJECTS, OFTEN_TOUCHING = 5, 0.02  # of one class in a picture; a share of all objects
NNUNET_BYTES, NNUNET_VOXELS = 10 * 2**30, 128**3  # a card of this size takes two such windows


@dataclass(frozen=True)
class Budget:
    """What a step may cost. On a CPU time sets it, and it fits in any laptop's memory."""

    on_gpu: bool = False
    voxels: int = 100_000  # of a 3D window
    side: int = 128  # of a 2D window
    thin_side: int = 64  # of one on thin objects, which need little around them
    whole_sides: tuple[int, int] = (128, 192)  # the least and the greatest for a whole picture
    ample_width: int = 8  # pixels; a class that is wider than this may be scaled down to it
    thickest: float = 2  # slices of a 3D network, as a multiple of a pixel's side
    levels: int = 4
    multiple: int = 8  # of a window's sides

    @classmethod
    def of(cls, gpu_bytes: int) -> Self:
        if not gpu_bytes:
            return cls()
        share = min(1, gpu_bytes / NNUNET_BYTES)
        side = max(128, int(512 * math.sqrt(share)) // 32 * 32)
        return cls(True, int(share * NNUNET_VOXELS), side, side, (min(256, side), side), 32, FAR_SLICES, 6, 16)

    def rounded(self, length: float, least: int = 16) -> int:
        return max(least, math.ceil(round(length) / self.multiple) * self.multiple)


@dataclass
class Plan:
    """The values so far. What the user has fixed stays out of them, and later decisions follow it."""

    budget: Budget
    fixed: Mapping[str, Any]
    values: dict[str, Any] = field(default_factory=dict)

    def decide(self, key: str, value: Any) -> Any:
        if key not in self.fixed:
            self.values[key] = value
        return self.fixed.get(key, value)


def planned_settings(
    sources: Sequence[CachedSample], dataset: Dataset, settings: Settings, fixed: Mapping[str, Any], gpu_bytes: int
) -> dict[str, Any]:
    infos = [entry.info for entry in sources]
    coding = mask_meaning.decide(infos, dataset, settings.data)
    plan = plan_for(infos, coding, gpu_bytes, fixed) if settings.model.planned else {}
    if "augment.flip" not in fixed and has_left_and_right(sources, coding):
        plan["augment.flip"] = 0
    return plan


def plan_for(
    infos: Sequence[SampleInfo], coding: MaskCoding, gpu_bytes: int = 0, fixed: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Plan a segmenter, and return its settings under their dotted names. `infos` are the sources' alone."""
    plan = Plan(Budget.of(gpu_bytes), fixed or {})
    if infos[0].spacing:
        _for_scans(plan, infos, coding)
    else:
        _for_pictures(plan, infos, coding)
    return plan.values


def scale_for_tiles(infos: Sequence[SampleInfo], coding: MaskCoding, window: int) -> float | None:
    """Return the scale at which to cut pictures into tiles, if shrinking them whole would lose their objects."""
    scale = round(min(1.0, Budget().ample_width / thinnest(infos, coding, [1] * len(infos))), 2) or 0.01
    side = np.median([math.sqrt(info.shape[2] * info.shape[3]) for info in infos])
    return scale if side * scale > MOST_SHRINKING * window else None


def counting_for(infos: Sequence[SampleInfo], coding: MaskCoding, settings: DataSettings) -> Counting | None:
    """Decide whether the labels hold objects to tell apart.

    A few outlines that never touch are regions, as organs are.
    """
    if infos[0].spacing or settings.instances is False:
        return None
    if coding.instances:
        return Counting()
    marked = [info for info in infos if info.census and info.census.count]
    censuses = [(each.count, each.touching, each.boxes) for info in marked if (each := info.census)]
    count, touching, boxes = np.reshape(censuses, (-1, 3)).sum(0)
    kinds = sum(np.count_nonzero(coding.classes_of(info.mask_values) > 0) for info in marked)
    if count and (2 * boxes > count or touching >= OFTEN_TOUCHING * count or count >= MANY_OBJECTS * kinds):
        return Counting(boxes=bool(2 * boxes > count))
    return None


def has_left_and_right(entries: Sequence[CachedSample], coding: MaskCoding) -> bool:
    """Say whether one class lies to the left of another in most masks, as the lungs do.

    A flip would confuse the two.
    """
    probed = [each for each in entries[:: 1 + len(entries) // PROBED_MASKS] if not each.info.sagittal]
    spans: dict[int, dict[int, np.ndarray]] = defaultdict(dict)  # by class and mask: where its middle half lies
    for number, entry in enumerate(probed if len(coding.values) > 2 else ()):
        axis = 1 if entry.info.spacing else 2  # a scan's rows run from left to right, as a picture's columns do
        places = entry.read("anchors")[..., axis] / entry.info.shape[axis + 1]
        for index, own in zip(coding.classes_of(entry.info.mask_values).tolist(), places, strict=True):
            spans[index][number] = np.percentile(own, [25, 75])
    enough = len(probed) / 4  # a rare class may lie on one side by chance
    usual = [own for index, own in spans.items() if index > 0 and len(own) >= enough]
    for left, right in itertools.permutations(usual, 2):
        together = [(left[number], right[number]) for number in left if number in right]
        pairs = together if len(together) >= enough else itertools.product(left.values(), right.values())
        if np.mean([one[1] < other[0] for one, other in pairs]) >= 0.8:
            return True
    return False


def thinnest(infos: Sequence[SampleInfo], coding: MaskCoding, units: Sequence[float]) -> float:
    """Return the median width of the thinnest class. `units` is the size of each sample's pixel."""
    widths = defaultdict(list)
    for info, unit in zip(infos, units, strict=True):
        if info.survey:
            for index, width in zip(coding.classes_of(info.mask_values).tolist(), info.survey.widths, strict=True):
                if index > 0:
                    widths[index].append(width * unit)
    return min((float(np.median(each)) for each in widths.values()), default=min(units))


def _for_pictures(plan: Plan, infos: Sequence[SampleInfo], coding: MaskCoding) -> None:
    budget, sides = plan.budget, [math.sqrt(info.shape[2] * info.shape[3]) for info in infos]
    side, width = float(np.median(sides)), thinnest(infos, coding, [1] * len(infos))
    needed = LEAST_WIDTH / thinnest(infos, coding, [1 / each for each in sides])
    thin, (least, most) = width <= THIN, budget.whole_sides
    whole = plan.decide("model.whole", not thin and needed <= most and "model.scale" not in plan.fixed)
    if whole:
        size = budget.rounded(min(most, max(needed, min(least, 2 * side))))
    else:
        scale = plan.decide("model.scale", round(min(1.0, budget.ample_width / width), 2) or 0.01)
        size = min(budget.thin_side if thin else budget.side, budget.rounded(side * scale))
    _flat_network(plan, UNET if thin else ENCODER, size)
    # Faint lines on uneven lighting are easier to find in a window that is standardized by itself.
    plan.decide("model.normalize", "window" if thin else "fixed")
    # Sites differ in magnification and in stain or lighting.
    changes = {"scale": 0.6 if whole else 0.3, "crop": [0.4 if whole else 1, 1], "gamma": 2, "hue": 0.05}
    for name, value in changes.items():
        plan.decide(f"augment.{name}", value)


def _for_scans(plan: Plan, infos: Sequence[SampleInfo], coding: MaskCoding) -> None:
    budget, spacings = plan.budget, np.array([info.spacing for info in infos])
    usual = np.median(spacings, axis=0)
    extent = np.median(spacings * [np.delete(info.shape, 1) for info in infos], axis=0)  # in millimetres
    width = thinnest(infos, coding, spacings[:, 1:].mean(1).tolist())
    # Coarser voxels show more of the scan: as far as the objects allow, and no further than it takes to show all.
    excess = (np.prod(extent / usual) / budget.voxels) ** (1 / 3)
    factor = np.clip(min(width / usual[1:].mean() / budget.ample_width, excess), 1, MOST_COARSENING)
    coarser = usual * factor
    coarser[0] = np.clip(coarser[1:].min(), usual[0], coarser[0])  # thick slices get no thicker
    spacing = np.array(plan.decide("model.spacing", coarser.round(4).tolist()) or usual)
    shape, thickness = extent / spacing, spacing[0] / spacing[1:].min()

    deep = shape[0] >= LEAST_SLICES and thickness < budget.thickest and plan.fixed.get("model.backbone", UNET) == UNET
    if plan.decide("model.dimensions", 3 if deep else 2) == 3:
        _deep_network(plan, shape, spacing)
    else:
        plan.decide("model.slices", 3 if shape[0] >= 3 and thickness < FAR_SLICES else 1)
        thin = width / spacing[1:].mean() <= THIN
        side = budget.thin_side if thin else budget.side
        # Small lesions show by their local contrast, but Hounsfield units mean the same everywhere.
        plan.decide("model.normalize", "window" if thin and not any(infos[0].ct) else "fixed")
        _flat_network(plan, UNET, min(side, budget.rounded(shape[1:].max())))


def _flat_network(plan: Plan, backbone: str, size: int) -> None:
    budget = plan.budget
    pretrained, size = plan.decide("model.backbone", backbone) != UNET, plan.decide("model.size", size)
    if pretrained:
        plan.decide("model.widths", [32, 64, 128, 256] if budget.on_gpu else [16, 16, 32, 64])
    else:
        plan.decide("model.widths", _widths(budget, size, first=16))
    batch = int(np.clip(12 * budget.side**2 // size**2, 2, 32)) if budget.on_gpu else 8
    _training(plan, batch, cpu_steps=600 if size > budget.thin_side else 1500, pretrained=pretrained)


def _deep_network(plan: Plan, shape: np.ndarray, spacing: np.ndarray) -> None:
    """Plan a 3D network and its window.

    From the whole of a usual scan, the side that is longest in millimetres shrinks until the window fits.
    """
    budget, keys, least = plan.budget, ("model.slices", "model.size", "model.columns"), (plan.budget.multiple, 16, 16)
    given = [plan.fixed.get(key) for key in keys]
    given[2] = given[2] or given[1]  # --size alone means a square
    window = [each or budget.rounded(length, low) for each, length, low in zip(given, shape, least, strict=True)]
    while math.prod(window) > budget.voxels:
        free = [axis for axis in range(3) if not given[axis] and window[axis] > least[axis]]
        if not free:
            break
        window[max(free, key=lambda axis: window[axis] * spacing[axis])] -= budget.multiple
    plan.decide("model.backbone", UNET)
    for key, length in zip(keys, window, strict=True):
        plan.decide(key, length)
    plan.decide("model.widths", _widths(budget, min(window[1:]), first=8))
    plan.decide("model.flat_levels", max(0, math.floor(math.log2(spacing[0] / spacing[1:].min()))))
    batch = int(np.clip(2 * budget.voxels // math.prod(window), 2, 8)) if budget.on_gpu else 2
    _training(plan, batch, cpu_steps=600, pretrained=False)


def _widths(budget: Budget, side: int, *, first: int) -> list[int]:
    """Return the U-Net's widths, with a level for each halving that leaves four pixels. On a GPU they are nnU-Net's."""
    levels = min(budget.levels, int(math.log2(side / 4)) + 1)
    return [min(320, (32 if budget.on_gpu else first) * 2**level) for level in range(levels)]


def _training(plan: Plan, batch: int, *, cpu_steps: int, pretrained: bool) -> None:
    on_gpu = plan.budget.on_gpu
    plan.decide("train.batch_size", batch)
    if not plan.fixed.get("train.epochs"):
        plan.decide("train.steps", 20_000 if on_gpu else cpu_steps)
    # Long runs and pretrained weights each want a lower rate.
    from_scratch, fine_tuning = (1e-3, 3e-4) if on_gpu else (3e-3, 1e-3)
    plan.decide("optimizer.lr", fine_tuning if pretrained else from_scratch)
