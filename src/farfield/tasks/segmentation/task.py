"""The task of drawing a mask."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor, nn

from farfield.core.errors import InputError, abridge
from farfield.core.settings import IGNORED, Settings, TrainSettings
from farfield.data.cache import CachedSample
from farfield.data.dataset import Dataset, Sample
from farfield.data.decoder import ANCHORS
from farfield.data.picture_scale import SourceScale
from farfield.data.preprocessing import Preprocessing
from farfield.data.window_shape import Windowing
from farfield.formats.annotations import annotations_in
from farfield.formats.mask_values import MaskCoding, value_name
from farfield.formats.objects import DEEPEST, FoundObjects
from farfield.functional.depth import depth_loss, packed, probabilities_and_depth, unpacked
from farfield.functional.losses import dice_loss
from farfield.geometry.base import Window
from farfield.geometry.closer_look import CloserWindows
from farfield.geometry.stored import StoredMaps
from farfield.geometry.windows import Windows
from farfield.metrics.objects import OBJECT_METRICS
from farfield.models.network import Network
from farfield.models.predictor import Predictor, PredictorOutput
from farfield.tasks.base import Task, refuse_settings
from farfield.tasks.calibrator import Calibrator
from farfield.tasks.outcomes import Answer, Doubt, Outcome, by_domain
from farfield.tasks.segmentation import scoring
from farfield.tasks.segmentation.output import MaskOutput
from farfield.tasks.segmentation.plan import counting_for, planned_settings, scale_for_tiles, thinnest
from farfield.tasks.segmentation.separation import separated
from farfield.tasks.steps import CloserLook, DropUnsure, Mirror, RemoveSmall, Step


class MaskCalibrator(Calibrator):
    def optional_steps(self) -> list[Step]:
        if self.task.preprocessing.objects:  # the other steps suit a few large things
            return [Mirror()]
        closer = [CloserLook()] if self.task.preprocessing.windows.whole else []
        return [*closer, Mirror(), RemoveSmall(), DropUnsure()]

    def remarks(self, outcomes: Sequence[Outcome]) -> list[str]:
        if not (self.task.preprocessing.objects and outcomes and scoring.have_objects(outcomes)):
            return self._on_empty_masks(outcomes)
        error, dice = (self.task.estimate(outcomes, metric) for metric in ("count_error", "dice"))
        remarks = [f"Its counts are off by {error}, as a share of the true counts. Its Dice is {dice}."]
        if len(self.task.classes) > 2 and (missed := scoring.missed_classes(outcomes, self.task.classes[1:])):
            remarks.append(f"Whatever the overall score, it finds under half of {abridge(missed, 6)}.")
        return remarks

    def _on_empty_masks(self, outcomes: Sequence[Outcome]) -> list[str]:
        """They raise the mean Dice, and say nothing of how well it outlines."""
        empty = [each for each in outcomes if scoring.shows_nothing(each)]
        others = [each for each in outcomes if not scoring.shows_nothing(each)]
        if not (empty and others):
            return []
        right = sum(scoring.dice_of(each) == 1 for each in empty)
        return [
            f"There is nothing to outline in {len(empty):,} of the {len(outcomes):,} samples. It rightly draws nothing "
            f"in {right:,} of them, which counts as a Dice of 1. On the samples with something to outline, its Dice is "
            f"{self.task.estimate(others, 'dice')}."
        ]


class Segmentation(Task):
    name = family = "segmentation"
    metrics = ("dice", *OBJECT_METRICS)
    dense = True
    stored_geometry_kind = StoredMaps
    least_validation = 2
    style_samples = 8
    output_kind, calibrator_kind = MaskOutput, MaskCalibrator
    planned_settings = staticmethod(planned_settings)
    label_column = "mask"
    adaptations = ("finetune", "batch-norm", "uda")
    site_samples = 100
    least_labels = 2
    ranked_unlabelled = 200

    @classmethod
    def from_sources(cls, entries: Sequence[CachedSample], dataset: Dataset, settings: Settings) -> Self:
        model = settings.model
        preprocessing = Preprocessing.from_sources(entries, dataset, settings.data, model.size)
        if preprocessing.takes_scans:
            refuse_settings(model, ("scale", "whole"), "pictures with masks")
        else:
            refuse_settings(model, ("dimensions", "slices", "spacing"), "scans")
        if model.dimensions == 2 and model.slices % 2 == 0:
            raise InputError(f"A 2D window has a slice amid its neighbours: make model.slices={model.slices} odd.")
        if model.frozen and (preprocessing.takes_scans or model.columns or model.size % 4):
            raise InputError("A frozen backbone segments pictures, at a size that 4 divides: give --preset frozen.")
        thickness = None
        if model.dimensions == 3:
            if model.slices == 1:
                raise InputError(
                    "A 3D window needs several slices: add --set model.slices=32, or use --preset planned."
                )
            usual = float(np.median([entry.info.spacing[0] for entry in entries if entry.info.spacing]))
            thickness = model.spacing[0] if model.spacing else usual
        windows = Windowing(thickness=thickness, **model.model_dump(include=set(Windowing.model_fields)))
        spacing = model.spacing[1:] if model.spacing else preprocessing.spacing
        assert preprocessing.masks
        infos = [entry.info for entry in entries]
        if model.frozen and model.whole and (scale := scale_for_tiles(infos, preprocessing.masks, model.size)):
            windows = windows.model_copy(update={"whole": False, "scale": scale})
        decided = {
            "windows": windows,
            "spacing": spacing,
            "objects": counting_for(infos, preprocessing.masks, settings.data),
            "sources": None if preprocessing.takes_scans else SourceScale.of(entries),
        }
        return cls(preprocessing.masks.names, preprocessing.model_copy(update=decided))

    def choose_metric(self, samples: Sequence[Sample], asked: str = "auto") -> str:
        """Choose the main metric.

        It is that of objects only where the model separates them and the labels hold them.
        """
        told_apart, objects = self._tell_objects_apart(samples), self.preprocessing.objects
        if asked in OBJECT_METRICS and not told_apart:
            raise InputError(f"train.metric={asked} needs labels that tell objects apart: use dice for these masks.")
        return super().choose_metric(samples, "object_f1" if asked == "auto" and told_apart and objects else asked)

    def metric_for(self, samples: Sequence[Sample], chosen: str | None) -> str:
        return super().metric_for(samples, chosen if self._tell_objects_apart(samples) else None)

    def _tell_objects_apart(self, samples: Sequence[Sample]) -> bool:
        numbered = self.preprocessing.decoding.numbering
        return all(each.mask and (numbered or annotations_in(each.mask)) for each in samples)

    def make_geometry(self) -> Windows:
        return (CloserWindows if CloserLook() in self.steps else Windows)(self.preprocessing)

    @property
    def coding(self) -> MaskCoding:
        assert self.preprocessing.masks
        return self.preprocessing.masks

    @property
    def data_settings(self) -> dict[str, Any]:
        """Return the settings that read other masks as the model's were read.

        A class without a name goes by its value. Where it is the only one, any name will do.
        """
        coding = self.coding
        classes = list(zip(coding.names, coding.values, strict=True))[1:] if len(coding.values) > 2 else []
        unnamed = [f"{name}={name}" for name, value in classes if name == value_name(value)]
        if coding.labels and not coding.given_names:
            return super().data_settings
        return super().data_settings | {"data.names": [*coding.given_names, *unnamed] or None}

    def _classes(self, entry: CachedSample) -> np.ndarray:
        """Return the class of each value that the entry's mask holds."""
        return self.coding.classes_of(entry.info.mask_values)

    def classes_in(self, entry: CachedSample) -> list[int]:
        return [index for index in self._classes(entry).tolist() if index != IGNORED]

    def focus(self, entry: CachedSample, random: np.random.Generator, share: float) -> np.ndarray | None:
        """Pick a place on the foreground for a training window.

        Lesions are so rare that windows placed at random would teach the network to predict none.
        """
        foreground = np.flatnonzero(self._classes(entry) > 0)
        if not len(foreground) or random.random() >= share:
            return None
        return entry.read("anchors")[random.choice(foreground), random.integers(ANCHORS)]

    def target(self, entry: CachedSample, window: Window | None) -> Tensor:
        assert window is not None
        classes = window.fitted(self._classes(entry).take(entry.read("mask", window.region)), outside=IGNORED)
        if self.preprocessing.objects and entry.info.census:
            return packed(classes, window.fitted(entry.read("depth", window.region), outside=0))
        return classes

    def reference(self, entry: CachedSample) -> np.ndarray:
        return self._classes(entry)[entry.read("mask")]

    def make_loss(self, entries: Sequence[CachedSample], settings: TrainSettings) -> nn.Module:
        return (ObjectLoss if self.preprocessing.objects else DiceLoss)(settings.cross_entropy)

    def object_size(self, entries: Sequence[CachedSample]) -> float | None:
        """Return the objects' usual size: in millimetres for scans, and else as a share of the picture's side."""
        assert self.preprocessing.masks
        infos = [entry.info for entry in entries]
        units = [each.spacing[1] if each.spacing else (each.shape[2] * each.shape[3]) ** -0.5 for each in infos]
        return thinnest(infos, self.preprocessing.masks, units)

    def predictor(self, networks: Sequence[Network]) -> Predictor:
        """Build the module that predicts.

        It mirrors left and right, which training flips too: a scan's rows and a picture's columns.
        """
        axis = -2 if self.preprocessing.takes_scans else -1
        activation = probabilities_and_depth if self.preprocessing.objects else self.activation
        return Predictor(networks, activation=activation, mirror_axis=axis if Mirror() in self.steps else None)

    @property
    def removals(self) -> list[RemoveSmall]:
        return [step for step in self.steps if isinstance(step, RemoveSmall)]

    @property
    def least_confidence(self) -> float | None:
        return next((step.confidence for step in self.steps if isinstance(step, DropUnsure)), None)

    def answer(self, outputs: Iterable[PredictorOutput]) -> Answer:
        """Turn the outputs into a mask.

        Only the probabilities of one slice, or of one band of a large picture, are held at a time.
        """
        masks, confidences, depths, features, styles = zip(*map(self._decided, outputs), strict=True)
        join = functools.partial(np.concatenate, axis=0 if self.preprocessing.takes_scans else 1)
        mask, confidence = join(masks), join(confidences)
        if self.least_confidence and mask.any() and confidence.mean(where=mask > 0) < 255 * self.least_confidence:
            mask = np.zeros_like(mask)
        mask = functools.reduce(without_small_objects, self.removals, mask)
        depth = None if depths[0] is None else join(depths)
        return Answer(mask, np.mean(features, 0), np.mean(styles, 0), confidence=confidence, depth=depth)

    def _decided(self, output: PredictorOutput) -> tuple[Any, ...]:
        values, count = output.probabilities.numpy()[:, None], len(self.classes)
        mask, confidence = values[:count].argmax(0).astype(np.int16), (255 * values[:count].max(0)).round()
        depth = (DEEPEST * values[count]).round().astype(np.uint8) if len(values) > count else None
        return mask, confidence.astype(np.uint8), depth, output.features.numpy(), output.style.numpy()

    def objects(self, answer: Answer) -> FoundObjects:
        """Return an answer's objects, on its (slices, rows, columns).

        Without a depth, they are its connected regions.
        """
        if answer.objects:
            return answer.objects
        if answer.depth is None:
            found = FoundObjects.regions_of(answer.values)
        else:
            found = separated(answer.values[0], answer.depth[0])
            found = replace(found, numbered=found.numbered[None])
        if answer.confidence is None:
            return found
        means = [answer.confidence[box].mean(where=pixels) / 255 for box, pixels in found.patches()]
        return replace(found, confidences=np.array(means))

    def judge(
        self,
        entry: CachedSample,
        outputs: Iterable[PredictorOutput],
        slices: slice,
        thorough: bool,
        objects: FoundObjects | None = None,
    ) -> Outcome:
        reference, losses = self.reference(entry)[slices], []

        def with_losses() -> Iterator[PredictorOutput]:
            rest = reference.reshape(-1, reference.shape[2])
            for output in outputs:
                labels, rest = np.split(rest, [output.probabilities.shape[1]])
                logits = output.probabilities[: len(self.classes)].clamp_min(1e-12).log()
                losses.append(dice_loss(logits[None], torch.from_numpy(labels)[None]).item())
                yield output

        answer = self.answer(with_losses())
        scored = replace(answer, values=np.where(reference == IGNORED, 0, answer.values), objects=objects)
        findings = scoring.findings(self, entry, scored, reference, thorough)
        entry = replace(entry, sample=replace(entry.sample, scale=entry.info.scale))  # as it was settled
        return Outcome.of(entry, answer, loss=float(np.mean(losses)), **findings)

    def metrics_of(self, outcomes: Sequence[Outcome]) -> Sequence[str]:
        return self.metrics if scoring.have_objects(outcomes) else self.metrics[:1]

    def leading_metrics(self, metric: str) -> list[str]:
        return [metric] if metric == "dice" else list(dict.fromkeys([metric, *OBJECT_METRICS, "dice"]))

    def doubts(self, outcomes: Sequence[Outcome]) -> list[Doubt]:
        """Return the masks that the model doubts.

        The score is how far a sample's Dice lies below the median of its site, as a share of that median.

        A site where the model finds little therefore does not fill the list.
        """
        found = []
        for part in by_domain(outcomes).values():
            usual = float(np.median([scoring.dice_of(each) for each in part]))
            for each in part:
                score = max(0, (usual - scoring.dice_of(each)) / max(usual, 0.5))
                found.append(Doubt(each.sample, str(each.sample.mask), "", score))
        return found

    def least_unlabelled(self) -> int:
        return 3

    def in_words(self) -> str:
        named = not all(each.isdecimal() for each in self.classes[1:])  # or else a notice gives the masks' values
        return f"masks of {abridge(self.classes[1:], 10)}" if named else "masks"

    def labels_to_ask(self) -> int:
        return 5

    def notices(self, entries: Sequence[CachedSample]) -> list[str]:
        odd = [entry.sample.name for entry in entries if self._classes(entry).max() >= len(self.classes)]
        unknown = [f"The masks of {abridge(odd, 3)} hold values that no source has; they count as errors."]
        notices = [self.coding.describe(), *(unknown if odd else [])]
        if objects := self.preprocessing.objects:
            boxes = " It learns each box as the ellipse that fills it, so its areas are estimates." * objects.boxes
            notices.append(f"The model separates objects that touch.{boxes}")
        return notices


def without_small_objects(mask: np.ndarray, step: RemoveSmall) -> np.ndarray:
    regions = [mask > 0] if step.across_classes else [mask == each for each in np.unique(mask[mask > 0])]
    for region in filter(np.any, regions):
        objects = ndimage.label(region, np.ones((3,) * mask.ndim))[0]
        sizes = np.bincount(objects[region])
        mask = np.where(region & (sizes < step.share * sizes.max())[objects], 0, mask)
    return mask


class DiceLoss(nn.Module):
    def __init__(self, cross_entropy: float) -> None:
        super().__init__()
        self.cross_entropy = cross_entropy

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = dice_loss(logits, labels)
        if self.cross_entropy:
            loss = loss + self.cross_entropy * F.cross_entropy(logits.float(), labels, reduction="none").mean()
        return loss


class ObjectLoss(DiceLoss):
    """The loss of a network whose last output is each pixel's depth in its object."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        classes, depths, known = unpacked(labels)
        return super().forward(logits[:, :-1], classes) + depth_loss(logits[:, -1], depths, known)
