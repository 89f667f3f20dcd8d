"""Running the service until it is told to stop."""

import contextlib
import functools
import logging
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any, cast

import uvicorn
from fastapi import FastAPI

from farfield.api.models import SIZING, opened, sized
from farfield.core.assignments import flatten
from farfield.core.console import say, warn
from farfield.core.errors import InputError
from farfield.models.backbones import Builder
from farfield.pipeline.model import Model
from farfield.server.application import application, serve_settings
from farfield.server.gate import TOKEN_VARIABLE, is_loopback
from farfield.server.labelling import Labelling
from farfield.storage.files import PathLike, locked


class Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A signal is how a service ends, so it is not raised again. A second one does not wait."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        cast(FastAPI, self.config.app).state.patience.run_out()
        await super().shutdown(sockets)


def serve(
    model: Model | PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    site: PathLike | None = None,
    out: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    network: Builder | None = None,
    device: str = "auto",
) -> None:
    """Answer over HTTP until SIGINT or SIGTERM. With `site`, the page labels its files into `out`/to-label.csv.

    Any `host` but this machine's own needs a token in the variable FARFIELD_TOKEN. Port 0 takes a free one.

    Example:
        threading.Thread(target=farfield.serve, args=["runs/a/model"], daemon=True).start()
    """
    if not is_loopback(host) and not os.environ.get(TOKEN_VARIABLE):
        raise InputError(f"At '{host}' other machines could reach the model: set {TOKEN_VARIABLE} to a long secret.")
    if (site is None) != (out is None):
        raise InputError("Labelling needs both --site, the new site's files, and --out, a folder for the labels.")
    given = flatten(settings or {})
    sizing = {name: given.pop(name) for name in SIZING if name in given}
    chosen, model = serve_settings(given), sized(opened(model, network, device), sizing)
    if model.card.verdict and not model.card.verdict.score.works:
        warn(str(model.card.verdict))
    logging.getLogger("tifffile").disabled = True  # it names the files that it doubts
    with _listening(host, port) as listener, contextlib.ExitStack() as stack:
        labelling = None
        if site is not None and out is not None:
            stack.enter_context(locked(Path(out)))
            load = functools.partial(opened, network=network, device=device)
            labelling = Labelling(model, Path(site), Path(out), chosen.format, load)
            stack.callback(labelling.close)
            model = labelling.rounds.model
        config = uvicorn.Config(application(model, chosen, labelling), log_level="warning", ws="none")
        say(f"Serving {model} at http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/")
        Server(config).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen at {host}, port {port} ({error}): choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does so only for sockets of its own
    return listener
