"""A trained model, and the one path from inputs to answers."""

import copy
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from farfield.core.console import progress, warn
from farfield.core.errors import InputError, abridge, by_note, raise_problems
from farfield.core.settings import DataSettings
from farfield.core.threads import map_ahead
from farfield.data.cache import CachedSample, or_problem, reading_threads
from farfield.data.dataset import Sample, sites_in_words
from farfield.data.decoder import Decoded, decode
from farfield.data.inputs import Inputs, as_list, find_samples
from farfield.display.notebook import PredictionList, as_html
from farfield.display.previews import previews
from farfield.display.tables import Table
from farfield.geometry.base import Distance, Image
from farfield.models.predictor import Predictor
from farfield.models.weights import licence
from farfield.pipeline.card import ModelCard
from farfield.pipeline.heat_maps import HeatMap, claim_heat_maps, explained_geometry, make_heat_map
from farfield.storage.files import PathLike
from farfield.storage.outputs import Guard
from farfield.tasks.outcomes import Answer, Outcome

Answers = Iterator[tuple[Sample, Decoded, Answer]]


class Model:
    """A trained model, as `farfield.load` returns it. Several threads may use one at once.

    Attributes:
        classes: the class names, in the order of the probabilities.
        module: a torch module from (N, C, H, W) images between 0 and 1, at the training size, to probabilities:
            (N, classes), or (N, classes, H, W) for a segmenter. A 3D one has slices before H and W.

    Example:
        model = farfield.load("runs/a/model")
        for prediction in model.predict(["new-site", PIL.Image.open("x.jpg")]):
            print(prediction.path, prediction.label)
    """

    def __init__(self, card: ModelCard, module: Predictor, files: Sequence[Path] = ()) -> None:
        self.card, self.module, self.files = card, module, list(files)
        self.classes, self.task = card.classes, card.make_task()
        self.sizing: DataSettings | None = None  # what `data.scale` and `data.pixel_size` say of all its inputs

    def __str__(self) -> str:
        return str(self.files[0].parent) if self.files else "the model"

    def __repr__(self) -> str:
        return f"<{self.card.task} model {str(self)!r}>" if self.files else f"<{self.card.task} model>"

    def _repr_html_(self) -> str:
        facts = Table("facts", str(self), ["", ""], [[*each] for each in self.facts().items()], text_columns=2)
        return as_html([str(self.card.verdict)] if self.card.verdict else [], [facts])

    def at_threshold(self, threshold: float | None, *, positive: str | None = None) -> "Model":
        """Return the same model, which answers `positive`, or each of several labels, from this probability on.

        `positive` is needed only where neither training nor the two classes' names tell which is to be found.
        """
        if (steps := self.task.steps_at(threshold, positive)) == self.task.steps:
            return self
        model, changes = copy.copy(self), dict[str, Any](steps=steps)
        if threshold is not None:  # what was measured and promised holds for the old answers
            review = self.card.review and self.card.review.model_copy(update={"accuracy": 0})
            changes |= {"verdict": None, "review": review}
        model.card = self.card.model_copy(update=changes)
        model.task = model.card.make_task()
        return model

    def predict(self, paths: Inputs) -> list[Any]:
        """Predict each picture or scan, and return a list such as of `Prediction` or `MaskPrediction`.

        It takes one input or several: files, folders (searched at any depth), manifests, Pillow images, open binary
        files, (H, W), (H, W, C) or (N, H, W, C) arrays, and (C, H, W) or (N, C, H, W) tensors.
        Bad ones raise one `InputError` that names them all.
        """
        samples, problems = find_samples(paths, self.card.preprocessing)
        predictions = PredictionList(each for _, each in self._predictions(self.answers(samples, problems)))
        raise_problems(problems)
        return predictions

    def embed(self, paths: Inputs) -> np.ndarray:
        """Return the (N, width) features that the last layer receives for each input, in the order of `predict`.

        For a segmenter, they are the mean of its last feature map.
        """
        samples, problems = find_samples(paths, self.card.preprocessing)
        features = [answer.features for _, _, answer in self.answers(samples, problems)]
        raise_problems(problems)
        return np.array(features, dtype=np.float32).reshape(-1, self.module.first.width)

    def explain(self, paths: Inputs) -> list[HeatMap]:
        """Return a `HeatMap` for each input, in the order of `predict`. A segmenter has none."""
        explained_geometry(self.task)
        samples, problems = find_samples(paths, self.card.preprocessing)
        heat_maps = [self.heat_map(*each) for each in self.answers(samples, problems)]
        raise_problems(problems)
        return heat_maps

    def write_predictions(
        self,
        paths: Inputs,
        *,
        out: PathLike,
        format: str | None = None,
        explain: PathLike | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write a CSV table or a folder of masks for the good files, then raise `InputError` for any bad ones.

        `explain` is a folder for their heat maps.
        """
        if explain:
            explained_geometry(self.task)
        given, output = as_list(paths), self.task.output.in_format(format) if format else self.task.output
        samples, problems = find_samples(given, self.card.preprocessing)
        known = len(problems)
        if samples:
            read = [*given, *self.files, *(file for sample in samples for file in sample.files)]
            guard = Guard([Path(each) for each in read if isinstance(each, str | os.PathLike)], overwrite)
            write, answers = output.claim(Path(out), samples, guard), self.answers(samples, problems)
            if explain:
                answers = self._explaining(answers, claim_heat_maps(Path(explain), samples, guard))
            write(self._predictions(answers))
        written = len(problems) - known < len(samples)
        raise_problems(problems, f"The results for any other files are in {out}." if written else "")

    def _explaining(self, answers: Answers, write: Callable[[Sample, HeatMap], None]) -> Answers:
        for sample, decoded, answer in answers:
            write(sample, self.heat_map(sample, decoded, answer))
            yield sample, decoded, answer

    def _predictions(self, answers: Answers) -> Iterator[tuple[Sample, Any]]:
        unfamiliar, count = [], 0
        for sample, decoded, answer in answers:
            count += 1
            if strange := self.is_unfamiliar(answer):
                unfamiliar.append(sample.name)
            yield sample, self.task.output.prediction(sample, answer, strange, decoded)
        if self.card.familiarity and self.card.familiarity.threshold is None:
            warn("Whether these inputs are unfamiliar is not known: the model learned from too few patients to tell.")
        if unfamiliar:
            warn(
                f"{len(unfamiliar)} of {count} inputs are unfamiliar: they look unlike the training sites' pictures, "
                f"so check their results: {abridge(unfamiliar)}."
            )

    @property
    def _distance(self) -> Distance | None:
        return self.card.familiarity.distances if self.card.familiarity else None

    def is_unfamiliar(self, answer: Answer) -> bool:
        """A model that learned from too few patients to tell flags nothing."""
        return bool(self.card.familiarity and self.card.familiarity.is_unfamiliar(answer.style))

    def answers(self, samples: Sequence[Sample], problems: list[str]) -> Answers:
        """`run`, with progress and warnings. What is wrong with a sample is added to `problems`."""
        answered, notes = self.run(samples, lambda _, problem: problems.append(problem)), []
        for sample, decoded, answer in progress(answered, "Predicting", len(samples)):
            notes += [(sample.name, note) for note in decoded.info.notes]
            yield sample, decoded, answer
        for message in by_note(notes):
            warn(message)

    def run(
        self,
        samples: Sequence[Sample],
        refuse: Callable[[Sample, str], object],
        pause: Callable[[], None] | None = None,
    ) -> Answers:
        """Decode, cut, run the networks, and answer. It prints nothing, and gives each bad sample to `refuse`.

        `pause` is called before each pass through the networks, and may end the work by raising.
        """
        preprocessing, waiting = self.card.preprocessing, deque[tuple[Sample, Decoded]]()

        def read(sample: Sample) -> Decoded:
            decoded = decode(sample.sized_by(self.sizing) if self.sizing else sample, preprocessing.decoding)
            preprocessing.zoom(decoded.info, sample.name)  # refuses a voxel size that is far from the sources'
            return decoded

        def images() -> Iterator[Image]:
            ahead = 0 if preprocessing.takes_scans or len(samples) == 1 else reading_threads()  # scans are large
            for sample, decoded in zip(samples, map_ahead(or_problem(read), samples, ahead), strict=True):
                if isinstance(decoded, InputError):
                    refuse(sample, str(decoded))
                else:
                    pixels = decoded.arrays["image"]
                    info = self.task.geometry.settled(
                        self.module, sample.name, decoded.info, pixels.view, self._distance
                    )
                    waiting.append((sample, replace(decoded, info=info)))
                    yield Image(sample.name, info, pixels)

        for outputs in self.task.geometry.apply(_pausing(self.module, pause) if pause else self.module, images()):
            yield *waiting.popleft(), self.task.answer(outputs)

    def previews(self, sample: Sample, decoded: Decoded, answer: Answer | None) -> dict[str, bytes]:
        """JPEGs by caption, of the sample at its own size. Without an answer they give nothing of it away."""
        pixels = self.at_own_size(sample, decoded)
        return self.task.output.previews(pixels, answer) if answer else previews(pixels)

    def heat_map(self, sample: Sample, decoded: Decoded, answer: Answer) -> HeatMap:
        """Show where the evidence lies for an answer that `run` gave."""
        return make_heat_map(self.task, self.module, sample.name, decoded, self.at_own_size(sample, decoded), answer)

    def at_own_size(self, sample: Sample, decoded: Decoded) -> np.ndarray:
        """The sample's (slices, rows, columns, channels). A picture that was resized for the model is read again."""
        decoding = self.card.preprocessing.decoding
        is_resized = decoding.size and not decoded.grid
        return (decode(sample, replace(decoding, size=None, cleaning=None)) if is_resized else decoded).arrays["image"]

    def assess(
        self, entries: Sequence[CachedSample], title: str = "Scoring", *, thorough: bool = True
    ) -> list[Outcome]:
        """The same steps for labelled samples, which are decoded into the cache and then judged."""
        prepared = self.task.geometry.prepare(entries)
        settled = self.task.geometry.at_settled_scales(self.module, prepared, self._distance)
        pairs = zip(prepared, settled, strict=True)
        for message in by_note(
            (e.sample.name, note) for was, e in pairs for note in e.info.notes[len(was.info.notes) :]
        ):
            warn(message)
        outcomes = self.task.assess(self.module, settled, thorough=thorough)
        return list(progress(outcomes, title, len(entries)))

    def on_stored_features(self) -> "Model":
        """The same model. If its backbones are frozen, `assess` keeps their features in the bank."""
        model = Model(self.card, self.module, self.files)
        model.task = model.task.with_features_of(self.module.members, self.module.device)
        return model

    def facts(self) -> dict[str, str]:
        """Describe the model for its page: its backbone, training sites, classes, speed and size."""
        card, architectures = self.card, [each.architecture for each in self.card.members]
        for _ in range(2):  # the first warms up
            start = time.perf_counter()
            self.module.read(torch.zeros(1, *card.architecture.input_shape))
        seconds = time.perf_counter() - start
        return {
            "Backbone": ", ".join(dict.fromkeys(f"{each.backbone} at {each.size} pixels" for each in architectures)),
            "Licence of the backbone's usual weights": "; ".join({licence(each.backbone) for each in architectures}),
            "Method": card.method,
            "Trained on": sites_in_words(card.source_domains),
            "Classes": abridge(card.classes, 30),
            **(
                {"Every picture is cleaned by": card.preprocessing.cleaning.in_words()}
                if card.preprocessing.cleaning
                else {}
            ),
            "Time for one input": f"{1000 * seconds:.0f} ms here, on the {self.module.device.type.upper()}",
            "Size": f"{sum(each.nbytes for each in self.module.state_dict().values()) / 1e6:.1f} MB",
        }


def _pausing(predictor: Predictor, pause: Callable[[], None]) -> Predictor:
    """A stand-in that shares the networks, so that other threads' use of them is not touched."""

    def read(*arguments: Any, **options: Any) -> Any:
        pause()
        return predictor.read(*arguments, **options)

    stand_in = copy.copy(predictor)
    vars(stand_in)["read"] = read
    return stand_in
