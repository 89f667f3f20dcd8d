"""The one way in which a model, however it was made, is saved and scored into a run's folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save

from farfield.core.errors import RunError
from farfield.core.random import stream
from farfield.core.settings import AugmentSettings
from farfield.data.cache import CachedSample
from farfield.data.splits import Sources
from farfield.geometry.base import as_input
from farfield.pipeline.card import Verdict, write_model
from farfield.pipeline.familiarity import LEAST_PATIENTS, Familiarity
from farfield.pipeline.model import Model
from farfield.storage.files import write_bytes
from farfield.tasks.outcomes import Outcome

VIEWS_FILE = "views.safetensors"
POINTS_PER_SPLIT = 250
SHOWN_CHANNELS = 16


def save_and_score(
    model: Model, folder: Path, model_folder: Path | None, sources: Sources, test: Sequence[CachedSample], title: str
) -> dict[str, list[Outcome]]:
    """Save the model, and only then look at the `test` samples. Tables and views go into `folder`.

    Returns the outcomes of `val` and `test`, where they have samples.
    """
    card, task, val = model.card, model.task, model.assess(sources.val, title)
    if not all(np.isfinite([each.loss, *each.features, *each.style]).all() for each in val):
        raise RunError("The trained network's output is NaN or infinite: try a lower optimizer.lr in a new --out.")
    if val:
        card.steps = task.steps = task.calibrator.cutoffs(*task.arrays(val))
        card.source_statistics, card.clusters = task.calibrator.source_statistics(val), task.calibrator.clusters([val])
        score = task.estimate(val, card.metric or task.metrics[0])
        card.verdict = card.verdict or Verdict(score=score, on="validation data of its training sites")
    if model_folder and val:
        wanted = task.style_samples if card.preprocessing.takes_scans else max(task.style_samples, 2 * LEAST_PATIENTS)
        train = model.assess(_some(sources.train, wanted), title, thorough=False)
        card.familiarity = Familiarity.fit(train, val)
    if model_folder:
        write_model(model_folder, card, model.module)

    outcomes = {split: part for split, part in {"val": val, "test": model.assess(test, title)}.items() if part}
    for split, part in outcomes.items():
        task.output.write_outcomes(folder / f"predictions-{split}.csv", part)
    if outcomes:
        shown = test or sources.val
        task.output.illustrate(folder, model.module, shown, outcomes["test" if test else "val"])
        _write_views(model, folder / VIEWS_FILE, task.geometry.prepare(shown[:1])[0], outcomes)
    return outcomes


def _write_views(model: Model, path: Path, entry: CachedSample, outcomes: dict[str, list[Outcome]]) -> None:
    """What the report draws, so that it needs neither the data nor the model."""
    points = [outcome for part in outcomes.values() for outcome in _some(part, POINTS_PER_SPLIT)]
    arrays = {"features": np.stack([point.features for point in points]).clip(-6e4, 6e4).astype(np.float16)}
    names = {"domains": [each.sample.domain for each in points], "labels": [each.sample.label for each in points]}
    metadata = {
        key: "\n".join(each or "" for each in values).encode(errors="replace").decode() for key, values in names.items()
    }
    random, share = stream("view"), AugmentSettings().foreground
    pixels, _ = model.task.geometry.cut(entry, random, lambda: model.task.focus(entry, random, share))
    image = as_input(torch.as_tensor(pixels)[None])
    if image.ndim >= 4:  # a frozen backbone's runs hold no pictures
        with torch.no_grad():
            maps = model.module.look(image.to(model.module.device))[1].cpu()
        image, maps = (each[:, :, each.shape[2] // 2] if each.ndim == 5 else each for each in (image, maps))
        maps = maps[len(maps) // 2]  # a bag has maps for each slice
        liveliest = maps.flatten(1).std(1).argsort(descending=True)[:SHOWN_CHANNELS]
        arrays |= {"image": image[0, :3].contiguous().numpy(), "maps": maps[liveliest].contiguous().numpy()}
    write_bytes(path, save(arrays, metadata))


def _some(items: Sequence[Any], count: int) -> list[Any]:
    return [items[index] for index in sorted(stream("some").permutation(len(items))[:count])]
