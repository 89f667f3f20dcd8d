"""The routes of the page on which people label a new site. The page's script is their only client."""

import io
import threading
from collections.abc import Callable
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.routing import APIRoute
from PIL import Image
from pydantic import BaseModel, Field

from farfield.api.site import PAGE
from farfield.core.errors import InputError
from farfield.display.html import data_uri, render
from farfield.display.pictures import THUMBNAIL
from farfield.display.previews import jpegs
from farfield.metrics.metric import METRICS
from farfield.server.labelling import Labelling
from farfield.server.worker import Worker


class Action(BaseModel):
    kind: Literal["label", "other", "skip", "undo"]
    sample: str
    version: str = ""
    given: list[str] = []


class Turn(BaseModel):
    """What a tab says every few seconds, and with each action."""

    tab: str = Field(pattern=r"^\w{1,32}$")
    labeller: str = Field("", pattern=r"^[^\x00-\x1f]{0,60}$")
    holding: list[str] = []
    correcting: str | None = None
    action: Action | None = None


class TryAgainRoute(APIRoute):
    """A table that cannot be read or saved gets 503, upon which the page keeps its labels and tries again."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        handle = super().get_route_handler()

        async def handled(request: Request) -> Response:
            try:
                return await handle(request)
            except InputError as error:
                return JSONResponse({"detail": str(error)}, 503)
            except OSError as error:
                return JSONResponse({"detail": f"{error}. If a spreadsheet has the file open, close it."}, 503)

        return handled


def labelling_routes(labelling: Labelling, worker: Worker) -> APIRouter:
    router, choosing = APIRouter(include_in_schema=False, route_class=TryAgainRoute), threading.Lock()
    labels, rounds = labelling.labels, labelling.rounds

    def known(sample: str) -> str:
        if sample not in labels.samples:
            raise HTTPException(404, f"{sample} is no sample of this site.")
        return sample

    def part(name: str, **values: Any) -> str:
        return render("server/labelling_parts.html", part=name, labelling=labelling, metrics=METRICS, **values)

    @router.get("/")
    def page() -> HTMLResponse:
        title = f"Label {labels.site.absolute().name}"
        html = render("server/labelling.html", title=title, labelling=labelling, model=rounds.model)
        return HTMLResponse(html.encode(errors="replace"))

    @router.post("/labels/turn")
    def turn(turn: Turn) -> dict[str, Any]:
        hand, problem = labelling.deal(turn.tab, turn.holding), None
        if action := turn.action:
            try:
                if action.kind == "undo":
                    labelling.undo(turn.tab, action.sample)
                    hand.insert(0, action.sample)
                elif action.sample not in labels.samples:
                    raise InputError(f"Your answer was not saved, as {action.sample} is no longer at the site.")
                else:
                    given, other = None if action.kind == "skip" else action.given, action.kind == "other"
                    labelling.answer(
                        turn.tab, action.sample, action.version, given, other=other, labeller=turn.labeller
                    )
            except InputError as error:
                problem = str(error)
        with labelling.lock:
            hand, changes = labelling.deal(turn.tab, hand), labelling.tabs[turn.tab].changes
            watched = [each for each in (*hand, turn.correcting) if each in labels.samples]
            return {
                "problem": problem,
                "hand": hand,
                "versions": {each: labelling.version(each) for each in filter(None, watched)},
                "elsewhere": len(labelling.shown()) - len(hand),
                "last": {"sample": changes[-1].path, "label": changes[-1].after.label} if changes else None,
                "choices": labelling.choices(),
                "labelled": sum(bool(mark.label) for mark in labels.marks().values()),
                "revision": labelling.revision(),
                "model": str(rounds.model),
                "notices": labels.notices,
            }

    @router.post("/labels/leave")
    def leave(turn: Turn) -> None:
        labelling.leave(turn.tab)

    @router.get("/labels/card")
    def card(sample: str) -> dict[str, Any]:
        card = labelling.card(known(sample))
        return card | {"pictures": [(caption, data_uri(jpeg, "jpeg")) for caption, jpeg in card["pictures"].items()]}

    @router.get("/labels/slices")
    def slices(sample: str) -> list[str]:
        pixels, mask = labelling.view(known(sample))
        return [data_uri(jpeg, "jpeg") for jpeg in jpegs(pixels, range(len(pixels)), mask)]

    @router.get("/labels/thumbnail")
    def thumbnail(sample: str) -> Response:
        if not (shown := list(labelling.card(known(sample))["pictures"].values())):
            raise HTTPException(404, f"{sample} cannot be read.")
        picture, content = Image.open(io.BytesIO(shown[len(shown) // 2])), io.BytesIO()
        picture.thumbnail((THUMBNAIL, THUMBNAIL))
        picture.save(content, "JPEG", quality=85)
        return Response(content.getvalue(), media_type="image/jpeg")

    @router.get("/labels/overview")
    def overview() -> dict[str, Any]:
        with_outlines = labelling.form.kind == "file"
        gallery = [
            (heading, [(path, labelling.version(path) if with_outlines else "", mark.label) for path, mark in members])
            for heading, members in labelling.gallery().items()
        ]
        return {"gallery": gallery, "rounds": part("rounds")}

    @router.get("/labels/score")
    def score(last: str = "") -> dict[str, Any]:
        """With the model's answer for the sample that was labelled `last`."""
        tells = labels.mark(last).label and labelling.form.kind != "file"
        said = labelling.scorer.answer_in_words(labels.samples[last]) if tells else None
        return {"score": part("score", scored=labelling.score()), "said": said}

    @router.post("/labels/rounds")
    def start_round() -> None:
        labelling.start_round()

    @router.post("/labels/rounds/{number}/use")
    def use(number: int) -> None:
        with choosing:
            labelling.use(number)
            worker.use(rounds.model)

    @router.get("/labels/rounds/{number}/report")
    def report(number: int) -> Response:
        if not (file := rounds.folder(number) / PAGE).is_file():
            raise HTTPException(404, f"Round {number} has no report.")
        return HTMLResponse(file.read_bytes())

    @router.get("/labels/model")
    def model() -> str:
        return str(rounds.model)

    return router
