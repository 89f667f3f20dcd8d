"""What a request must pass before the service looks at it: who sent it, and how much it brings."""

import asyncio
import base64
import contextlib
import ipaddress
import math
import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from farfield.server.settings import ServeSettings

TOKEN_VARIABLE = "FARFIELD_TOKEN"
LARGEST_AT_ONCE = 4  # uploads of the greatest size
SILENT_SECONDS = 30  # after which a stalled upload gives up its place
LEAST_RATE = 5_000  # bytes a second, below which an upload counts as stalled
LAST_SECONDS = 5  # that uploads get to arrive once the service is told to stop
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src 'self' data: blob:; style-src 'unsafe-inline'; "
    "script-src 'unsafe-inline'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # pages show patients' pictures
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Patience:
    """How long the service waits for an upload's next bytes."""

    def __init__(self) -> None:
        self.end, self.waits = math.inf, set[asyncio.Timeout]()

    def run_out(self) -> None:
        """The service is stopping."""
        self.end = asyncio.get_running_loop().time() + LAST_SECONDS
        for wait in self.waits:
            if not wait.expired():
                wait.reschedule(min(self.end, wait.when() or math.inf))

    async def next_message(self, receive: Receive, began: float, received: int) -> Message:
        now = asyncio.get_running_loop().time()
        wait = asyncio.timeout_at(min(self.end, SILENT_SECONDS + min(now, began + received / LEAST_RATE)))
        try:
            async with wait:
                self.waits.add(wait)
                return await receive()
        except TimeoutError:
            if self.end < math.inf:
                raise HTTPException(503, "The service is stopping: send it again later.") from None
            raise HTTPException(408, "The upload stalled: send it again.") from None
        finally:
            self.waits.discard(wait)


class Gate:
    """ASGI middleware. Its counts need no lock, as one event loop runs it."""

    def __init__(self, app: ASGIApp, token: str, settings: ServeSettings, patience: Patience) -> None:
        self.app, self.token, self.settings, self.patience = app, token, settings, patience
        self.uploads = self.bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                # While the service stops, a page that polls must not keep its connection alive.
                closing = {"Connection": "close"} if self.patience.end < math.inf else {}
                MutableHeaders(scope=message).update(HEADERS | closing)
            await send(message)

        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            self._check_sender(scope)
            await (self._admit if scope["method"] == "POST" else self.app)(scope, receive, send_with_headers)
        except HTTPException as refusal:
            await JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)(scope, receive, send)

    def _check_sender(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        origin = headers["origin"].partition("://")[2].lower() if "origin" in headers else host
        # A proxy may change the host. Then the browser must vouch for the page, by the header that only it can set,
        # or by one that it lets no other site's page add without asking us.
        if origin != host and headers.get("sec-fetch-site") != "same-origin" and "x-requested-with" not in headers:
            raise HTTPException(403, "Requests from the pages of other sites are refused.")
        if not self.token:
            # The names stop a page whose own name was pointed at this machine; the address, another ASGI server's.
            names = [re.sub(r":\d+$", "", each).strip("[]") for each in (host, origin)]
            address, _ = scope.get("client") or ("localhost", 0)
            if not all(map(is_loopback, [*names, address])):
                raise HTTPException(403, f"Only localhost is served without a token: set {TOKEN_VARIABLE}.")
        elif not _asks_for_health(scope) and not secrets.compare_digest(_token_in(headers), self.token.encode()):
            raise HTTPException(
                401,
                "Send the token as 'Authorization: Bearer TOKEN', or in a browser as the password.",
                {"WWW-Authenticate": 'Basic realm="Farfield"'},
            )

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        most, received = self.settings.megabytes * 1e6, 0
        began, arrived = asyncio.get_running_loop().time(), False
        too_large = f"A request may hold {self.settings.megabytes:g} MB: send fewer files, or set serve.megabytes."
        busy = "The queue is full: try again in a moment."

        async def counted() -> Message:
            nonlocal received, arrived
            if arrived:  # it now listens only for a hang-up
                return await receive()
            message = await self.patience.next_message(receive, began, received)
            arrived = not message.get("more_body")
            size = len(message.get("body", b""))
            received, self.bytes = received + size, self.bytes + size
            if received > most:
                raise HTTPException(413, too_large)
            if self.bytes > LARGEST_AT_ONCE * most:
                raise HTTPException(503, busy, {"Retry-After": "1"})
            return message

        if int(Headers(scope=scope).get("content-length", 0)) > most:
            raise HTTPException(413, too_large)
        if self.uploads >= self.settings.queue:
            raise HTTPException(503, busy, {"Retry-After": "1"})
        self.uploads += 1
        try:
            await self.app(scope, counted, send)
        finally:
            self.uploads, self.bytes = self.uploads - 1, self.bytes - received


def _asks_for_health(scope: Scope) -> bool:
    """Also where the application is mounted under a prefix."""
    return scope["path"] in ("/health", scope.get("root_path", "") + "/health")


def _token_in(headers: Headers) -> bytes:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(given).partition(b":")[2]
    return given.encode("latin-1")
