"""The service's routes."""

import asyncio
import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import farfield
from farfield.api.models import opened
from farfield.core.assignments import flatten, setting_names, take_section
from farfield.core.errors import unknown
from farfield.data.dataset import Sample
from farfield.display.html import render
from farfield.formats.dicom_headers import forget_headers
from farfield.models.backbones import Builder
from farfield.pipeline.model import Model
from farfield.server.gate import TOKEN_VARIABLE, Gate
from farfield.server.labelling import Labelling
from farfield.server.labelling_page import labelling_routes
from farfield.server.meters import Meters, timing
from farfield.server.settings import ServeSettings
from farfield.server.uploads import stage, without_folder
from farfield.server.worker import Item, Worker, failure, status_of
from farfield.storage.files import PathLike

FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
BODY = {"multipart/form-data": {"schema": {"type": "object", "properties": {"files": FILES}, "required": ["files"]}}}
REFUSALS: dict[int | str, dict[str, Any]] = {
    413: {"description": "Too many files or bytes"},
    422: {"description": "The same list, in which each bad file has an `error`"},
    503: {"description": "The queue is full"},
}


def asgi_app(
    model: Model | PathLike,
    *,
    settings: Mapping[str, Any] | None = None,
    network: Builder | None = None,
    device: str = "auto",
) -> FastAPI:
    """What `serve` runs, for any other ASGI server. It answers other machines only if FARFIELD_TOKEN is set.

    Example:
        app = farfield.asgi_app("runs/a/model", settings={"serve.queue": 16})
    """
    return application(opened(model, network, device), serve_settings(settings))


def serve_settings(settings: Mapping[str, Any] | None) -> ServeSettings:
    given = flatten(settings or {})
    chosen = take_section(given, "serve", ServeSettings)
    for name in given:
        raise unknown("setting", name, setting_names({"serve": ServeSettings}))
    return chosen


def application(model: Model, settings: ServeSettings, labelling: Labelling | None = None) -> FastAPI:
    # FastAPI's own pages on the schema would load scripts from the network.
    app, meters = FastAPI(title="Farfield", version=farfield.__version__, docs_url=None, redoc_url=None), Meters()
    app.add_middleware(Gate, os.environ.get(TOKEN_VARIABLE, ""), settings)
    app.add_middleware(timing, meters)
    app.add_exception_handler(ClientDisconnect, lambda request, error: Response(status_code=400))
    worker, preprocessing = Worker(model, settings.recent, meters), model.card.preprocessing
    meters.shift.set_function(lambda: worker.drift()["shift"] or math.nan)

    @app.post("/predict", openapi_extra={"requestBody": {"required": True, "content": BODY}}, responses=REFUSALS)
    async def predict(request: Request, for_page: bool = False) -> Response:
        """One item for each picture or scan, as `farfield predict` answers. `for_page` adds words and pictures."""
        with tempfile.TemporaryDirectory(prefix="farfield-") as folder:
            staged = await _staged(request, Path(folder), model, settings.files)
            samples = [each for each in staged if isinstance(each, Sample)]
            answers = iter(await asyncio.wrap_future(worker.submit(samples, for_page)))
        forget_headers()
        items = [next(answers) if isinstance(each, Sample) else failure(each.name, each.cause) for each in staged]
        for item in items:
            meters.inputs.labels(status_of(item)).inc()
            if status_of(item) != 200:
                item["error"] = without_folder(item["error"], Path(folder))
        return _json(items, max(map(status_of, items)))

    @app.get("/health")
    async def health() -> dict[str, str]:
        """It answers once the model is loaded."""
        return {"status": "ok"}

    @app.get("/model")
    def card() -> Response:
        """The model's card, without the marks of the samples and patients that it learned from."""
        return _json(worker.model.card.model_dump(mode="json", exclude={"learned"}))

    @app.get("/drift")
    def drift() -> Response:
        """What `farfield check` finds in the latest inputs."""
        return _json(worker.drift())

    @app.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(meters.registry), media_type=CONTENT_TYPE_LATEST)

    if labelling:
        app.include_router(labelling_routes(labelling, worker))  # its page comes first, and so takes the root

    @app.get("/", include_in_schema=False)
    @app.get("/predict", include_in_schema=False)
    def page() -> HTMLResponse:
        together = preprocessing.takes_scans or len(preprocessing.modalities) > 1
        values = {"card": worker.model.card, "settings": settings, "together": together, "labelling": bool(labelling)}
        return HTMLResponse(render("server/predict.html", title="Ask the model", model=worker.model, **values))

    return app


async def _staged(request: Request, folder: Path, model: Model, most: int) -> list[Any]:
    try:
        async with request.form(max_files=most, max_fields=16) as form:
            files = [(each.filename or "", each.file) for each in form.getlist("files") if isinstance(each, UploadFile)]
            if not files:
                raise HTTPException(400, "Send the files themselves, as multipart form data under the name 'files'.")
            return await asyncio.to_thread(stage, folder, files, model.card.preprocessing)
    except HTTPException as error:
        if error.detail.startswith("Too many files"):  # Starlette calls that a 400
            raise HTTPException(413, f"A request may hold {most} files: send fewer, or set serve.files.") from error
        raise


def _json(content: Item | list[Item], status: int = 200) -> Response:
    return Response(
        to_json(content, inf_nan_mode="null", fallback=lambda each: each.tolist()),
        status,
        media_type="application/json",
    )
