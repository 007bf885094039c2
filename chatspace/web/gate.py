"""The outermost layer of the server: which sites, people and sizes get in, and to which app."""

import ipaddress
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chatspace import limits
from chatspace.engines import ChatspaceError
from chatspace.hosting.space import on_a_space
from chatspace.memory_budget import Hold
from chatspace.service import Service
from chatspace.web.errors import refusal, response_for
from chatspace.web.root_path import route_path
from chatspace.web.sign_in import SignIn

API = re.compile(r"/(v1(/.*)?|health|metrics)", re.DOTALL)
POSTS = re.compile(r"/(v1/.*|chatspace/.*|login/?|gradio_api/(queue/join|call/.*|cancel|reset/?))", re.DOTALL)
FILES = re.compile(r"/(gradio_api/)?(upload|file)")
"""Gradio's routes for files. Attachments go through memory, so only the owner's own tabs need them."""
UNUSED = re.compile(r"/(gradio_api/)?(proxy|process_recording|deep_link|run-history|vibe|undo-vibe|startup-events)")
UPLOAD = "/gradio_api/upload"
NOT_PARSED_HERE = ("/chatspace/attach", "/chatspace/picture", "/chatspace/import", UPLOAD)
CHATS = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens")
WITH_PICTURES = (*CHATS, "/chatspace/attach", UPLOAD)
GRADIO_EVENTS = re.compile(r"/gradio_api/(queue/join|call/.*)")
POLICY = "img-src 'self' data: blob:{}; media-src 'self' blob:; form-action 'self'; object-src 'none'"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class Gate:
    """`host` is the address that we listen on, if we know it. `origins` are other addresses that this server goes by
    or serves; a share link joins them later. With `files`, Gradio's components may send and fetch files.
    `image_origins` are the sites that the owner's own images come from."""

    def __init__(
        self,
        api: ASGIApp,
        page: ASGIApp,
        service: Service,
        host: str | None,
        origins: Sequence[str],
        files: bool,
        image_origins: Sequence[str] = (),
    ) -> None:
        self.api, self.page = api, page
        self._service, self._host, self._origins, self._files = service, host, origins, files
        self._policy = POLICY.format("".join(f" {origin}" for origin in image_origins))
        self._sign_in = SignIn(service.settings)
        allowed = ["*"] if on_a_space() else list(origins)
        self._cors = CORSMiddleware(
            self._serve, allowed, allow_methods=["*"], allow_headers=["*"], expose_headers=["Retry-After"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        await self._cors(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message.setdefault("headers", [])
                MutableHeaders(scope=message).update({"Content-Security-Policy": self._policy})
            await send(message)

        path = route_path(scope)
        most_bytes = _most_bytes(path, self._service.takes_pictures)
        with self._service.memory.hold(self._service.visitor(Request(scope)).address) as hold:
            request = Request(scope, _counted(receive, hold, most_bytes))
            try:
                response = self._refuse_other_sites(request)
                if not response:
                    limits.check_body_size(int(request.headers.get("content-length", 0)), most_bytes)
                    response = await self._sign_in.refuse(request) or self._refuse_unused(request.method, path)
                body = b"" if response else await request.body()
                if path not in NOT_PARSED_HERE:
                    hold.grow(limits.parsed_size(body, _most_items(path)))
            except ChatspaceError as error:
                response = response_for(error)
            except ClientDisconnect:
                return None
            if response:
                return await response(scope, receive, send_with_policy)
            unread = [{"type": "http.request", "body": body}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            app = self.api if API.fullmatch(path) else self.page
            await app({**scope, "chatspace.hold": hold}, replay, send_with_policy)

    def _refuse_unused(self, method: str, path: str) -> Response | None:
        unused = bool(UNUSED.match(path))
        is_picture = (method, path) == ("POST", UPLOAD) and self._service.takes_pictures
        if not self._files and not is_picture:
            unused |= bool(FILES.match(path)) or (method == "POST" and not POSTS.fullmatch(path))
        return refusal(404, "Not found.") if unused else None

    def _refuse_other_sites(self, request: Request) -> Response | None:
        """Any website that the owner has open can send requests to localhost, or point its own name at it."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin", "").lower()
        name = re.sub(r":\d+$", "", host)
        private = is_loopback(self._host or (request.scope.get("server") or [""])[0]) and not on_a_space()
        if private and not is_loopback(name) and name not in (urlsplit(one).hostname for one in self._origins):
            return refusal(403, f"This server doesn't go by the name {name}. Its owner can add --allow-origin.")
        if origin and origin.partition("://")[2] != host and origin not in self._origins and not on_a_space():
            return refusal(403, f"{origin} may not use this server. Its owner can add --allow-origin.")
        return None


def _most_bytes(path: str, takes_pictures: bool) -> int:
    """Whatever the engine, a chat with pictures can be imported."""
    if path == "/chatspace/picture" or (takes_pictures and path in WITH_PICTURES):
        return limits.BODY_BYTES_WITH_PICTURES
    if takes_pictures and GRADIO_EVENTS.fullmatch(path):
        return limits.GRADIO_BODY_BYTES_WITH_PICTURES
    return limits.BODY_BYTES


def _most_items(path: str) -> int:
    if path.startswith("/chatspace/"):
        return limits.BODY_ITEMS
    return limits.API_BODY_ITEMS if API.fullmatch(path) else limits.GRADIO_BODY_ITEMS


def _counted(receive: Receive, hold: Hold, most_bytes: int) -> Receive:
    """A body need not declare its length."""

    async def counting() -> Message:
        message = await receive()
        size = len(message.get("body", b""))
        limits.check_body_size(hold.size + size, most_bytes)
        hold.grow(size)
        return message

    return counting
