"""What the page for dropped files needs beyond an answer: words, pictures, and the files that `predict` would write."""

import base64
import csv
import tempfile
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import FiniteFloat

from farfield.adaptation.findings import site_shift
from farfield.data.dataset import Sample
from farfield.data.decoder import Decoded
from farfield.display.pictures import grey_window
from farfield.display.previews import heat_preview, jpegs
from farfield.formats.files import mask_suffix, stem
from farfield.formats.scans import Grid
from farfield.pipeline.heat_maps import make_heat_map
from farfield.pipeline.model import Model
from farfield.server.answering import answers
from farfield.server.settings import ServeSettings
from farfield.server.worker import Worker
from farfield.storage.files import LEDGER
from farfield.storage.outputs import Guard
from farfield.tasks.outcomes import Answer
from farfield.tasks.output import Output

LEAST_FOR_A_SITE = 5  # samples
ENDS = ("LR", "PA", "IS")  # of each axis of RAS space


def asking_routes(worker: Worker, settings: ServeSettings) -> APIRouter:
    """The page sends the digest of the `model` that it names, so that it never mixes the answers of two."""
    router = APIRouter(prefix="/page", include_in_schema=False)

    def check(digest: str) -> Model:
        if digest != (worker.model.card.digest or ""):
            raise HTTPException(409, "Another model answers now: download what you have, then reload this page.")
        return worker.model

    @router.post("/answers")
    async def ask(request: Request, model: str, among_others: bool = False) -> Response:
        check(model)
        return await answers(request, worker, settings, _for_page, among_others=among_others)

    @router.post("/heat-maps")
    async def explain(request: Request, model: str, among_others: bool = False) -> Response:
        """They take longer than answers, so the page sends a sample again when its heat map is wanted."""
        check(model)
        return await answers(request, worker, settings, _heat_maps, among_others=among_others, is_repeat=True)

    @router.post("/site")
    def site(styles: list[list[FiniteFloat]], model: str) -> dict[str, bool]:
        """As `check` judges the page's own samples. /drift would count those of other clients too."""
        card = check(model).card
        if not card.familiarity or len(styles) < LEAST_FOR_A_SITE:
            return {"differs": False}
        if {len(style) for style in styles} != {len(card.familiarity.mean)}:
            raise HTTPException(422, "These styles are not this model's.")
        return {"differs": (site_shift(card, np.array(styles), np.arange(len(styles))) or 0) > 1}

    return router


def _for_page(
    folder: Path, model: Model, sample: Sample, decoded: Decoded, answer: Answer, prediction: Any
) -> dict[str, Any]:
    """`folder` is the request's own."""
    output, pixels = model.task.output, model.at_own_size(sample, decoded)
    weights, mask = output.marks(answer, len(pixels))
    return {
        "words": output.in_words(prediction),
        **asdict(output.reading(prediction)),
        "slices": [_encoded(jpeg) for jpeg in jpegs(pixels, range(len(pixels)), mask)],
        "marked": np.flatnonzero(weights),
        "first_slice": int(weights.argmax()) if weights.any() else len(pixels) // 2,
        **_placement(decoded.grid),
        "style": answer.style.astype(float).round(5),
        **_written(folder, output, sample, prediction),
    }


def _heat_maps(
    folder: Path, model: Model, sample: Sample, decoded: Decoded, answer: Answer, prediction: Any
) -> dict[str, Any]:
    """Each map's name, with a JPEG of every slice."""
    pixels, grid, maps = model.at_own_size(sample, decoded), decoded.grid, []
    window = grey_window(pixels) if grid else None
    for name, heat in make_heat_map(model.task, model.module, sample.name, decoded, pixels, answer).values.items():
        planes = grid.as_stack(np.atleast_3d(heat)) if grid else heat[None]
        maps.append((name, [_encoded(heat_preview(*each, window)) for each in zip(pixels, planes, strict=True)]))
    return {"heat_maps": maps}


def _placement(grid: Grid | None) -> dict[str, Any]:
    """A shown pixel's width over its height, and the patient's `sides` at the left, right, bottom and top."""
    if not grid:
        return {"stretch": 1, "sides": ""}
    is_placed = grid.scan.header["sform_code"] or grid.scan.header["qform_code"]
    return {
        "stretch": grid.spacing[1] / grid.spacing[2],
        "sides": ENDS[grid.axes[1]] + ENDS[grid.axes[2]] if is_placed else None,
    }


def _written(folder: Path, output: Output, sample: Sample, prediction: Any) -> dict[str, Any]:
    """The `tables` and the `mask` that `predict` writes for this sample alone. The page joins those of all samples."""
    tables, mask = {}, None
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output.claim(Path(scratch, output.usual_out), [sample], Guard([]))([(sample, prediction)])
        for file in sorted(Path(scratch).rglob("*")):
            if file.suffix == ".csv":
                with file.open(newline="", encoding="utf-8") as text:
                    tables[file.name] = list(csv.reader(text))
            elif file.is_file() and file.name != LEDGER:
                name = stem(Path(PurePosixPath(sample.name).name))
                mask = {"stem": name, "suffix": mask_suffix(sample.images[0]), "content": _encoded(file.read_bytes())}
    return {"tables": tables, "mask": mask}


def _encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()
