"""One upload, from its body to its reply."""

import asyncio
import functools
from collections import deque
from collections.abc import Callable

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from farfield.formats.dicom_headers import forget_headers
from farfield.server.receiving import private_folder, receive
from farfield.server.settings import ServeSettings
from farfield.server.uploads import Upload, in_own_names, stage
from farfield.server.worker import Item, Job, Worker, failure, status_of


async def answers(
    request: Request,
    worker: Worker,
    settings: ServeSettings,
    for_page: Callable[..., Item] | None = None,
    *,
    among_others: bool = False,
    is_repeat: bool = False,
) -> Response:
    """`for_page` is given the request's folder, and then what the worker gives an `Extra`."""
    model = worker.model
    with private_folder() as folder:
        files = await receive(request, folder, settings.files)
        staged = await asyncio.to_thread(stage, folder, files, model.card.preprocessing, among_others)
        uploads = [each for each in staged if isinstance(each, Upload)]
        if (millions := sum(each.pixels for each in uploads) / 1e6) > settings.megapixels:
            raise HTTPException(
                413,
                f"These files hold {millions:,.4g} million pixels, and a request may hold {settings.megapixels:g} "
                "million: send fewer or smaller ones, or set serve.megapixels.",
            )
        job = Job(model, deque(uploads), functools.partial(for_page, folder) if for_page else None, is_repeat)
        worker.submit(job)
        await _finished(job, request)
    forget_headers()
    answered = iter(job.items)
    items = [next(answered) if isinstance(each, Upload) else failure(each.name, each.cause) for each in staged]
    for item, each in zip(items, staged, strict=True):
        worker.meters.inputs.labels(status_of(item)).inc(not is_repeat)
        if status_of(item) != 200:
            item["error"] = in_own_names(item["error"], folder, each)
    return as_json(items, max(map(status_of, items)))


async def _finished(job: Job, request: Request) -> None:
    """Wait for the job, which is given up if the client hangs up."""

    async def listen() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        job.abandoned = True

    listening = asyncio.create_task(listen())
    try:
        await asyncio.wrap_future(job.done)
    except asyncio.CancelledError:  # which is how some ASGI servers tell of a hang-up
        job.abandoned = True
        raise
    finally:
        listening.cancel()
    if job.abandoned:
        raise ClientDisconnect


def as_json(content: Item | list[Item], status: int = 200) -> Response:
    return Response(
        to_json(content, inf_nan_mode="null", fallback=lambda each: each.tolist()),
        status,
        media_type="application/json",
    )
