"""The service's routes."""

import math
import os
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

import farfield
from farfield.api.models import opened
from farfield.core.assignments import flatten, setting_names, take_section
from farfield.core.errors import unknown
from farfield.display.html import render
from farfield.geometry.whole import WholePictures
from farfield.models.backbones import Builder
from farfield.pipeline.model import Model
from farfield.server.answering import answers, as_json
from farfield.server.asking import asking_routes
from farfield.server.gate import TOKEN_VARIABLE, Gate, Patience
from farfield.server.labelling import Labelling
from farfield.server.labelling_page import labelling_routes
from farfield.server.meters import Meters, timing
from farfield.server.receiving import remove_orphans
from farfield.server.settings import ServeSettings
from farfield.server.worker import Worker
from farfield.storage.files import PathLike

FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
BODY = {"multipart/form-data": {"schema": {"type": "object", "properties": {"files": FILES}, "required": ["files"]}}}
REFUSALS: dict[int | str, dict[str, Any]] = {
    413: {"description": "Too many files, bytes or pixels"},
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
    app.state.patience = Patience()
    app.add_middleware(Gate, os.environ.get(TOKEN_VARIABLE, ""), settings, app.state.patience)
    app.add_middleware(timing, meters)
    app.add_exception_handler(ClientDisconnect, lambda request, error: Response(status_code=400))
    worker = Worker(model, settings.recent, meters)
    meters.shift.set_function(lambda: worker.drift()["shift"] or math.nan)
    remove_orphans()

    @app.post("/predict", openapi_extra={"requestBody": {"required": True, "content": BODY}}, responses=REFUSALS)
    async def predict(request: Request) -> Response:
        """One item for each picture or scan, as `farfield predict` answers."""
        return await answers(request, worker, settings)

    app.include_router(asking_routes(worker, settings))

    @app.get("/health")
    async def health() -> dict[str, str]:
        """It answers once the model is loaded."""
        return {"status": "ok"}

    @app.get("/model")
    def card() -> Response:
        """The model's card, without the marks of the samples and patients that it learned from."""
        return as_json(worker.model.card.model_dump(mode="json", exclude={"learned"}))

    @app.get("/drift")
    def drift() -> Response:
        """What `farfield check` finds in the latest inputs."""
        return as_json(worker.drift())

    @app.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(meters.registry), media_type=CONTENT_TYPE_LATEST)

    if labelling:
        app.include_router(labelling_routes(labelling, worker))  # its page comes first, and so takes the root

    @app.get("/", include_in_schema=False)
    @app.get("/predict", include_in_schema=False)
    def page() -> HTMLResponse:
        values = {"model": worker.model, "settings": settings, "labelling": bool(labelling)}
        values["explains"] = isinstance(worker.model.task.geometry, WholePictures)
        return HTMLResponse(render("server/predict.html", title="Ask the model", **values))

    return app
