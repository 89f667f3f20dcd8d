"""The model's outlines as files, which a person corrects in a tool of their own."""

import functools
import threading
from dataclasses import replace
from pathlib import Path

from farfield.adaptation.drafts import remember_draft
from farfield.adaptation.samples import read_sample
from farfield.adaptation.to_label import digest_of, stamps_of
from farfield.api.models import settings_for
from farfield.core.errors import InputError, raise_problems
from farfield.core.names import match_name
from farfield.data.cache import CachedSample
from farfield.data.dataset import Dataset, Sample
from farfield.data.layouts.segments import name_segments
from farfield.formats.annotations import FORMATS
from farfield.formats.files import mask_suffix, stem
from farfield.pipeline.model import Model
from farfield.storage.files import output_file
from farfield.storage.outputs import Guard


class Outlines:
    def __init__(self, folder: Path, parent: Model, format: str | None) -> None:
        self.folder, self.task, self.settings = folder, parent.task, settings_for(parent.card, None, skip_bad=False)
        self.output = parent.task.output.in_format(format) if format else None  # which refuses a wrong name
        kinds = {each.name: each for each in FORMATS}
        self.kind = kinds[match_name("format", format, list(kinds))] if format else None
        self._drawing, self._read = threading.Lock(), functools.cache(self._read_anew)

    def file(self, sample: Sample) -> Path:
        """Where a sample's outline lies or is to lie."""
        image = sample.images[0]
        if self.kind:
            return self._home(sample) / self.kind.files([self.kind.place(Path(image.name))])[0]
        return self._home(sample) / f"{stem(image)}{mask_suffix(image)}"

    def _home(self, sample: Sample) -> Path:
        """It is named for the content, as other pictures may have the same name."""
        return self.folder / "-".join([digest_of(sample)[-10:], *([self.kind.name] if self.kind else [])])

    def draw(self, sample: Sample, model: Model) -> None:
        """Write the model's outline, unless there is a file already. A tool's format comes with a copy of the image."""
        with self._drawing:
            if (file := self.file(sample)).exists():
                return
            problems: list[str] = []
            answered = list(model.run([sample], lambda _, problem: problems.append(problem)))
            raise_problems(problems)
            ((_, decoded, answer),) = answered
            prediction = model.task.output.prediction(sample, answer, False, decoded)
            if self.output:
                self.output.claim(self._home(sample), [sample], Guard(sample.files))([(sample, prediction)])
            else:
                with output_file(file) as partial:
                    prediction.save(partial)
            remember_draft(self.read(sample, file), self.task)

    def read(self, sample: Sample, file: Path) -> CachedSample:
        """The sample with this outline, as `adapt` would learn it. It raises if `adapt` could not use it."""
        if not file.exists():
            raise InputError(f"{file} is missing: put it back, or skip this sample.")
        return self._read(replace(sample, mask=file), stamps_of([*sample.images, file]))

    def _read_anew(self, sample: Sample, *stamps: object) -> CachedSample:
        dataset = Dataset("manifest", [sample])
        name_segments(dataset, self.settings)
        return read_sample(dataset.samples[0], self.task)
