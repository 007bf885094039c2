"""The outermost layer of the server: which sites, people and sizes get in, and to which app."""

import ipaddress
import re
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chatspace import limits
from chatspace.settings import Settings, on_a_space
from chatspace.web.errors import refusal
from chatspace.web.sign_in import SignIn

OURS = re.compile(r"/(v1(/.*)?|health|metrics)", re.DOTALL)
UNUSED = re.compile(r"/(gradio_api/)?(upload|file|proxy|process_recording|deep_link|run-history|vibe|undo-vibe)")
"""Gradio's routes that write or read files. Attachments go through memory, so none is needed."""
STARTUP = "/gradio_api/startup-events"
POLICY = "img-src 'self' data: blob:; media-src 'self' blob:; form-action 'self'; object-src 'none'"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class Gate:
    def __init__(self, settings: Settings, host: str, api: ASGIApp) -> None:
        self.origins = list(settings.allow_origin)
        """Other addresses that this server goes by or serves. A share link is added once it exists."""
        self._api = api
        self._private = is_loopback(host)
        self._sign_in = SignIn(settings)
        self._started = False

    def around(self, page: ASGIApp) -> ASGIApp:
        self._page = page
        origins = ["*"] if on_a_space() else list(self.origins)
        return CORSMiddleware(
            self._serve, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["Retry-After"]
        )

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] == "lifespan" or (scope["path"] == STARTUP and not self._started):
            self._started = True  # Gradio calls this route once, while it launches
            return await self._page(scope, receive, send)

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message.setdefault("headers", [])
                MutableHeaders(scope=message).update({"Content-Security-Policy": POLICY})
            await send(message)

        request = Request(scope, receive)
        try:
            response = self._refuse_other_sites(request) or _refuse_size(request)
            request = Request(scope, _Limited(receive))
            response = response or await self._sign_in.refuse(request)
            body = b"" if response else await request.body()
        except _TooLarge:
            response = _too_large()
        except ClientDisconnect:
            return None
        if response is None and UNUSED.match(scope["path"]):
            response = refusal(404, "Not found.")
        if response:
            return await response(scope, receive, send_with_policy)
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await (self._api if OURS.fullmatch(scope["path"]) else self._page)(scope, replay, send_with_policy)

    def _refuse_other_sites(self, request: Request) -> Response | None:
        """Any website that the owner has open can send requests to localhost, or point its own name at it."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin", "").lower()
        name = re.sub(r":\d+$", "", host)
        if self._private and not is_loopback(name) and name not in (urlsplit(one).hostname for one in self.origins):
            return refusal(403, f"This server doesn't go by the name {name}. Its owner can add --allow-origin.")
        if origin and origin.partition("://")[2] != host and origin not in self.origins and not on_a_space():
            return refusal(403, f"{origin} may not use this server. Its owner can add --allow-origin.")
        return None


class _TooLarge(Exception):
    pass


class _Limited:
    """For a body that doesn't declare its length."""

    def __init__(self, receive: Receive) -> None:
        self._receive, self._size = receive, 0

    async def __call__(self) -> Message:
        message = await self._receive()
        self._size += len(message.get("body", b""))
        if self._size > limits.BODY_BYTES:
            raise _TooLarge
        return message


def _too_large() -> Response:
    return refusal(413, f"The request is larger than the limit of {limits.BODY_BYTES // 2**20} MB.")


def _refuse_size(request: Request) -> Response | None:
    return _too_large() if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES else None
