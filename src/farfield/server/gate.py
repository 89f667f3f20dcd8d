"""What a request must pass before the service looks at it: who sent it, and how much it brings."""

import asyncio
import base64
import contextlib
import ipaddress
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
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src 'self' data:; style-src 'unsafe-inline'; "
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


class Gate:
    """ASGI middleware. Its counts need no lock, as one event loop runs it."""

    def __init__(self, app: ASGIApp, token: str, settings: ServeSettings) -> None:
        self.app, self.token, self.settings = app, token, settings
        self.uploads = self.bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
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
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise HTTPException(403, "Requests from the pages of other sites are refused.")
        if not self.token:
            # The name stops a page whose own name was pointed at this machine; the address, another ASGI server's.
            name, (address, _) = re.sub(r":\d+$", "", host).strip("[]"), scope.get("client") or ("localhost", 0)
            if not is_loopback(name) or not is_loopback(address):
                raise HTTPException(403, f"Only localhost is served without a token: set {TOKEN_VARIABLE}.")
        elif scope["path"] != "/health" and not secrets.compare_digest(_token_in(headers), self.token.encode()):
            raise HTTPException(
                401,
                "Send the token as 'Authorization: Bearer TOKEN', or in a browser as the password.",
                {"WWW-Authenticate": 'Basic realm="Farfield"'},
            )

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        most, received = self.settings.megabytes * 1e6, 0
        too_large = f"A request may hold {self.settings.megabytes:g} MB: send fewer files, or set serve.megabytes."
        busy = "The queue is full: try again in a moment."

        async def counted() -> Message:
            nonlocal received
            try:
                async with asyncio.timeout(SILENT_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, "The upload stalled: send it again.") from None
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


def _token_in(headers: Headers) -> bytes:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(given).partition(b":")[2]
    return given.encode("latin-1")
