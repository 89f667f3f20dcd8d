"""The task of drawing a mask."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor, nn

from farfield.core.errors import InputError, abridge
from farfield.core.settings import IGNORED, Settings, TrainSettings
from farfield.data.cache import CachedSample
from farfield.data.dataset import Dataset
from farfield.data.decoder import ANCHORS
from farfield.data.preprocessing import Preprocessing
from farfield.data.window_shape import Windowing
from farfield.formats.mask_values import MaskCoding, value_name
from farfield.functional.losses import dice_loss
from farfield.geometry.base import Window
from farfield.geometry.closer_look import CloserWindows
from farfield.geometry.stored import StoredMaps
from farfield.geometry.windows import Windows
from farfield.metrics import dice, wmh_scores
from farfield.metrics.segmentation import blind_dices, class_scores, millilitres
from farfield.models.network import Network
from farfield.models.predictor import Predictor, PredictorOutput
from farfield.tasks.base import Task, refuse_settings
from farfield.tasks.calibrator import Calibrator
from farfield.tasks.outcomes import Answer, Doubt, Outcome, by_domain
from farfield.tasks.segmentation.measurements import measure
from farfield.tasks.segmentation.output import MaskOutput
from farfield.tasks.segmentation.plan import planned_settings, thinnest
from farfield.tasks.steps import CloserLook, Mirror, RemoveSmall, Step


class MaskCalibrator(Calibrator):
    def optional_steps(self) -> list[Step]:
        return [*([CloserLook()] if self.task.preprocessing.windows.whole else []), Mirror(), RemoveSmall()]


class Segmentation(Task):
    name = family = "segmentation"
    metrics = ("dice",)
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
        if model.frozen and (not model.whole or model.columns or model.size % 4):
            raise InputError(
                "A frozen backbone segments whole pictures, at a size that 4 divides: give --preset frozen."
            )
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
        return cls(preprocessing.masks.names, preprocessing.model_copy(update={"windows": windows, "spacing": spacing}))

    def make_geometry(self) -> Windows:
        return (CloserWindows if CloserLook() in self.steps else Windows)(self.preprocessing)

    @property
    def coding(self) -> MaskCoding:
        assert self.preprocessing.masks
        return self.preprocessing.masks

    @property
    def data_settings(self) -> dict[str, Any]:
        """A class without a name goes by its value. Where it is the only one, any name will do."""
        coding = self.coding
        classes = list(zip(coding.names, coding.values, strict=True))[1:] if len(coding.values) > 2 else []
        unnamed = [f"{name}={name}" for name, value in classes if name == value_name(value)]
        if coding.labels and not coding.given_names:
            return super().data_settings
        return super().data_settings | {"data.names": [*coding.given_names, *unnamed] or None}

    def _classes(self, entry: CachedSample) -> np.ndarray:
        """The class of each value that the entry's mask holds."""
        return self.coding.classes_of(entry.info.mask_values)

    def classes_in(self, entry: CachedSample) -> list[int]:
        return [index for index in self._classes(entry).tolist() if index != IGNORED]

    def focus(self, entry: CachedSample, random: np.random.Generator, share: float) -> np.ndarray | None:
        """Lesions are so rare that windows placed at random would teach the network to predict none."""
        foreground = np.flatnonzero(self._classes(entry) > 0)
        if not len(foreground) or random.random() >= share:
            return None
        return entry.read("anchors")[random.choice(foreground), random.integers(ANCHORS)]

    def target(self, entry: CachedSample, window: Window | None) -> Tensor:
        assert window is not None
        return window.fitted(self._classes(entry).take(entry.read("mask", window.region)), outside=IGNORED)

    def reference(self, entry: CachedSample) -> np.ndarray:
        return self._classes(entry)[entry.read("mask")]

    def make_loss(self, entries: Sequence[CachedSample], settings: TrainSettings) -> nn.Module:
        return DiceLoss(settings.cross_entropy)

    def object_size(self, entries: Sequence[CachedSample]) -> float | None:
        """In millimetres for scans, and else as a share of the picture's side."""
        assert self.preprocessing.masks
        infos = [entry.info for entry in entries]
        units = [each.spacing[1] if each.spacing else (each.shape[2] * each.shape[3]) ** -0.5 for each in infos]
        return thinnest(infos, self.preprocessing.masks, units)

    def predictor(self, networks: Sequence[Network]) -> Predictor:
        """It mirrors left and right, which training flips too: a scan's rows and a picture's columns."""
        axis = -2 if self.preprocessing.takes_scans else -1
        return Predictor(networks, activation=self.activation, mirror_axis=axis if Mirror() in self.steps else None)

    @property
    def removals(self) -> list[RemoveSmall]:
        return [step for step in self.steps if isinstance(step, RemoveSmall)]

    def answer(self, outputs: Iterable[PredictorOutput]) -> Answer:
        """Only one slice's probabilities are held at a time."""
        slices = (
            (each.probabilities.numpy().argmax(0).astype(np.int16), each.features.numpy(), each.style.numpy())
            for each in outputs
        )
        masks, features, styles = zip(*slices, strict=True)
        mask = functools.reduce(without_small_objects, self.removals, np.stack(masks))
        return Answer(mask, np.mean(features, 0), np.mean(styles, 0))

    def judge(self, entry: CachedSample, outputs: Iterable[PredictorOutput], slices: slice, thorough: bool) -> Outcome:
        reference, losses = self.reference(entry)[slices], []

        def with_losses() -> Iterator[PredictorOutput]:
            for output, labels in zip(outputs, reference, strict=True):
                logits = output.probabilities.clamp_min(1e-12).log()
                losses.append(dice_loss(logits[None], torch.from_numpy(labels)[None]).item())
                yield output

        answer = self.answer(with_losses())
        mask = np.where(reference == IGNORED, 0, answer.values)
        details = self._details(mask, reference, entry.info.spacing) if thorough else {}
        findings = {"result": dice(mask, reference), "reference": blind_dices(reference), "details": details}
        return Outcome.of(entry, answer, loss=float(np.mean(losses)), **findings)

    def _details(self, mask: np.ndarray, reference: np.ndarray, spacing: Sequence[float] | None) -> dict[str, float]:
        """The WMH challenge's scores for a scan with one class, and each class's own as `<score>/<class>`."""
        scores = {}
        if spacing and len(self.classes) == 2:
            scores = wmh_scores(mask.T, np.where(reference == IGNORED, np.uint8(2), reference > 0).T, spacing[::-1])
            del scores["dice"]
        measured = zip(measure(mask, self.classes), measure(reference, self.classes), strict=True)
        for index, (name, (ours, theirs)) in enumerate(zip(self.classes[1:], measured, strict=True), 1):
            found, true = mask == index, reference == index
            own = class_scores(found, true, spacing or (1, 1, 1))
            own |= {"ml": millilitres(found, spacing), "reference_ml": millilitres(true, spacing)} if spacing else {}
            for measurement in ("objects",) if spacing else ("pixels", "objects"):
                own |= {measurement: ours[measurement], f"reference_{measurement}": theirs[measurement]}
            scores |= {f"{metric}/{name}": value for metric, value in own.items()}
        return scores

    def doubts(self, outcomes: Sequence[Outcome]) -> list[Doubt]:
        """The score is how far a sample's Dice lies below the median of its site, as a share of that median.

        A site where the model finds little therefore does not fill the list.
        """
        found = []
        for part in by_domain(outcomes).values():
            usual = float(np.median([each.result for each in part]))
            for each in part:
                score = max(0, float(usual - each.result) / max(usual, 0.5))
                found.append(Doubt(each.sample, str(each.sample.mask), "", score))
        return found

    def least_unlabelled(self) -> int:
        return 3

    def in_words(self) -> str:
        return f"masks of {abridge(self.classes[1:], 10)}"

    def labels_to_ask(self) -> int:
        return 5

    def notices(self, entries: Sequence[CachedSample]) -> list[str]:
        odd = [entry.sample.name for entry in entries if self._classes(entry).max() >= len(self.classes)]
        unknown = [f"The masks of {abridge(odd, 3)} hold values that no source has; they count as errors."]
        return [self.coding.describe(), *(unknown if odd else [])]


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
