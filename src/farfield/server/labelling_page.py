"""The page on which a person labels a new site. It is plain forms, with a script only for the keys."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Form, HTTPException, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from farfield.api.site import PAGE
from farfield.core.errors import InputError, RunError
from farfield.display.html import render
from farfield.metrics.metric import METRICS
from farfield.server.labelling import ADAPTED, Labelling
from farfield.server.worker import Worker

KEYS = "1234567890abcdefghijklmnopqrtvwxyz"  # s skips and u undoes


def labelling_routes(labelling: Labelling, worker: Worker) -> APIRouter:
    router, lock = APIRouter(include_in_schema=False), threading.Lock()

    @router.get("/")
    def page() -> Response:
        with lock:
            return _page(labelling, [])

    @router.post("/")
    def act(
        action: Annotated[str, Form()] = "label",
        sample: Annotated[str, Form()] = "",
        label: Annotated[list[str] | None, Form()] = None,
    ) -> Response:
        with lock:
            problems: list[str] = []
            with _noting(problems):
                if action == "adapt":
                    labelling.start_adapting()
                elif action == "undo":
                    table = labelling.table()
                    table.undo()
                    table.save()
                else:
                    labelling.answer(sample, (label or []) if action == "label" else None)
            return _page(labelling, problems) if problems else RedirectResponse("./", 303)

    @router.get("/report")
    def report() -> Response:
        if not (file := labelling.out / ADAPTED / PAGE).is_file():
            raise HTTPException(404, "No model has been adapted yet.")
        return HTMLResponse(file.read_bytes())

    return router


@contextlib.contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except (InputError, RunError, OSError) as error:
        problems.append(str(error))


def _page(labelling: Labelling, problems: list[str]) -> HTMLResponse:
    status, adaptation = 422 if problems else 200, labelling.adaptation
    shown: dict[str, Any] = dict.fromkeys(["table", "path", "seen", "previous", "score", "adapted"])
    shown["adapting"] = adaptation is not None and not adaptation.done()
    if not shown["adapting"]:
        with _noting(problems):
            shown["adapted"] = adaptation and adaptation.result()
        with _noting(problems):
            shown["table"] = labelling.table()
    if table := shown["table"]:
        path = shown["path"] = labelling.next(table)
        with _noting(problems):
            shown["seen"] = path and labelling.look(path)
        with _noting(problems):
            shown["score"] = labelling.score(table)
        if latest := table.latest():
            earlier, label = latest[table.images[0]], latest[table.label]
            previous = shown["previous"] = {"path": earlier, "label": label, "words": None}
            with _noting(problems):
                previous["words"] = label and earlier in labelling.drawn and labelling.look(earlier)["words"]
    values = {"labelling": labelling, "problems": problems, "keys": KEYS, "metrics": METRICS} | shown
    page = render("server/labelling.html", title=f"Label {labelling.site.absolute().name}", **values)
    return HTMLResponse(page.encode(errors="replace"), status)
