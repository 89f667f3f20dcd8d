"""A segmenter's predictions, as objects, replies and pictures."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from farfield.core.names import match_name
from farfield.data.cache import CachedSample
from farfield.data.dataset import Sample
from farfield.data.decoder import Decoded
from farfield.display.outlines import Outlines
from farfield.display.pictures import overlay
from farfield.formats.annotations import FORMATS, Annotations
from farfield.formats.files import mask_suffix, stem
from farfield.formats.mask_values import value_name
from farfield.geometry.base import Image
from farfield.metrics.segmentation import millilitres
from farfield.models.predictor import Predictor
from farfield.storage.files import write_bytes
from farfield.storage.outputs import Guard
from farfield.tasks.label_form import LabelForm
from farfield.tasks.outcomes import Answer, Outcome
from farfield.tasks.output import Output, Predictions, Reading
from farfield.tasks.segmentation.files import MaskPrediction, claim_masks
from farfield.tasks.segmentation.measurements import measure, measure_objects
from farfield.tasks.segmentation.scoring import dice_of

if TYPE_CHECKING:
    from farfield.tasks.segmentation.task import Segmentation


class MaskOutput(Output):
    task: "Segmentation"
    run_files = ("overlay-1.png", "overlay-2.png", "overlay-3.png")
    usual_out = "masks"
    written_as: Annotations | None = None  # see `in_format`

    def prediction(
        self, sample: Sample, answer: Answer, unfamiliar: bool, decoded: Decoded | None = None
    ) -> MaskPrediction:
        assert decoded
        values = np.array(self.task.coding.values, dtype=np.int32)[answer.values]
        mask = decoded.grid.from_stack(values) if decoded.grid else values[0]
        spacing, foreground = decoded.info.spacing, enumerate(self.task.classes[1:], 1)
        volumes = {name: millilitres(answer.values == index, spacing) for index, name in foreground} if spacing else {}
        found, names, image = self.task.objects(answer), self.task.classes, decoded.arrays["image"]
        real: Sequence[float] = decoded.info.pixel_size or ()
        if grid := decoded.grid:  # places are given along the file's own axes
            numbered, image = grid.from_stack(found.numbered), np.atleast_3d(grid.from_stack(image[..., 0]))[..., None]
            real = grid.own_spacing
        else:
            numbered, image = found.numbered[0], image[0]
        objects = measure_objects(replace(found, numbered=numbered.reshape(image.shape[:-1])), names, image, real)
        rows = measure(answer.values, objects, names, spacing[len(answer.values) == 1 :] if spacing else real)
        if self.boxes:
            objects, rows = ([row | {"area": "estimate"} for row in each] for each in (objects, rows))
        return MaskPrediction(sample.name, mask, grid, unfamiliar, volumes, rows, objects, numbered)

    @property
    def boxes(self) -> bool:
        return bool(self.task.preprocessing.objects and self.task.preprocessing.objects.boxes)

    def reply(self, sample: Sample, prediction: MaskPrediction) -> dict[str, Any]:
        name, suffix = stem(Path(PureWindowsPath(sample.name).name)), mask_suffix(sample.images[0])  # either slash
        mask = {"mask": prediction._as_file(suffix), "mask_name": name + suffix}
        return {"path": prediction.path, **mask, "measurements": prediction.measurements, "objects": prediction.objects}

    def in_words(self, prediction: MaskPrediction) -> str:
        counts = {row["class"]: row["objects"] for row in prediction.measurements if row["objects"]}
        word = "object" if self.task.preprocessing.objects else "region"
        found = (f"{self._title(name)}: {n:,} {word}{'s' * (n > 1)}" for name, n in counts.items())
        return "; ".join(found) or "Nothing was found"

    def _title(self, name: str) -> str:
        """A class without a name goes by its value in the masks, which by itself would read as a count."""
        if name not in map(value_name, self.task.coding.values):
            return name
        return "foreground" if len(self.task.classes) == 2 else f"class {name}"

    def reading(self, prediction: MaskPrediction) -> Reading:
        rows = prediction.measurements
        size = sum(row.get("ml", row.get("mm2", row["pixels"])) for row in rows)
        return Reading(
            [f"With {self._title(row['class'])}" for row in rows if row["objects"]] or ["Nothing found"],
            size,
            rows=rows,
        )

    @property
    def figure_name(self) -> str:
        return "outlined size"

    def marks(self, answer: Answer, slices: int) -> tuple[np.ndarray, Outlines]:
        numbered = self.task.objects(answer).numbered if self.task.preprocessing.objects else None
        return (answer.values > 0).sum((1, 2)), Outlines(
            answer.values, list(map(self._title, self.task.classes)), numbered
        )

    def label_form(self) -> LabelForm:
        return LabelForm("file")

    def steps_after(self) -> list[str]:
        return [
            f"Take the likeliest class of each pixel; their values in a mask are {list(self.task.coding.values)}.",
            *(
                ["Objects that touch stay merged: only Farfield separates them."]
                if self.task.preprocessing.objects
                else []
            ),
            *(
                [f"Empty the mask if the mean probability of its foreground's classes is below {least:g}."]
                if (least := self.task.least_confidence)
                else []
            ),
            *(
                f"Remove each object that is smaller than {step.share:.0%} of the largest"
                f"{'' if step.across_classes else ' of its class'}; corners connect."
                for step in self.task.removals
            ),
        ]

    def in_format(self, name: str) -> Self:
        output, kinds = copy.copy(self), {each.name: each for each in FORMATS}
        output.written_as = kinds[match_name("format", name, list(kinds))]
        return output

    def claim(self, out: Path, samples: Sequence[Sample], guard: Guard) -> Callable[[Predictions], None]:
        return claim_masks(out, samples, guard, self.task.preprocessing, self.written_as)

    def outcome_row(self, outcome: Outcome) -> dict[str, Any]:
        return {
            "path": outcome.sample.name,
            "domain": outcome.sample.domain,
            "dice": dice_of(outcome),
        } | outcome.details

    def illustrate(
        self, folder: Path, predictor: Predictor, entries: Sequence[CachedSample], outcomes: Sequence[Outcome]
    ) -> None:
        overlays = self.examples(predictor, entries, outcomes, len(self.run_files))
        for name, content in zip(self.run_files, overlays.values(), strict=False):
            write_bytes(folder / name, content)

    def examples(
        self, predictor: Predictor, entries: Sequence[CachedSample], outcomes: Sequence[Outcome], most: int
    ) -> dict[str, bytes]:
        """Draw the worst, the middle and the best sample, each at the slice with the most foreground."""
        ranking, drawn = np.argsort(list(map(dice_of, outcomes))), {}
        for place in ranking[np.unique(np.linspace(0, len(entries) - 1, min(most, 3)).astype(int))]:
            (entry,) = self.task.geometry.prepare([entries[place]])
            entry = replace(entry, info=entry.info.model_copy(update={"scale": outcomes[place].sample.scale}))
            reference = self.task.reference(entry)
            index = int((reference > 0).sum((1, 2)).argmax())
            image = Image(entry.sample.name, entry.info, entry.read(), slice(index, index + 1))
            _, found = self.marks(self.task.answer(next(self.task.geometry.apply(predictor, [image]))), 1)
            labelled = entry.objects() if self.task.preprocessing.objects else None
            true = Outlines(reference[index : index + 1], found.names, labelled and labelled.numbered(reference.shape))
            where = f"slice {index + 1} of {len(reference)}; " if len(reference) > 1 else ""
            title = [entry.sample.name, f"{where}Dice {dice_of(outcomes[place]):.3f}"]
            drawn[entry.sample.name] = overlay(image.pixels[index], found, true, title)
        return drawn
