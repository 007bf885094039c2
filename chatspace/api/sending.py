"""Sending the replies to one request, as an event stream or as one JSON body."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol

from fastapi.sse import KEEPALIVE_COMMENT
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from chatspace.engines import ChatspaceError, Reply
from chatspace.streams import Streams
from chatspace.web.errors import response_for

KEEP_ALIVE_SECONDS = 15
Encoding = Callable[[Callable[[], bytes]], Awaitable[bytes]]
"""Runs a function that encodes, on a thread if that may take long."""
EVENT_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Writer(Protocol):
    """Puts one request's replies into the words of a dialect."""

    def whole(self, replies: Sequence[Reply]) -> bytes:
        """The JSON body for finished replies."""

    def events(self, replies: Sequence[Reply], error: ChatspaceError | None) -> bytes:
        """What is new since the last call. The stream ends with an error, or once all replies are finished."""


class Completion(Response):
    """The status line waits until the engine has accepted the request. A client that leaves cancels the work."""

    def __init__(self, streams: Streams, writer: Writer, encoding: Encoding, *, streamed: bool) -> None:
        super().__init__()
        self._streams, self._writer, self._encoding, self._streamed = streams, writer, encoding, streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self._streams:
            tasks = [asyncio.create_task(job) for job in (self._answer(scope, receive, send), disconnected())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                for task in tasks:
                    task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        streams = self._streams
        while not (streams.over or (self._streamed and streams.accepted)):
            await streams.wait()
        if self._streamed and streams.accepted:
            return await self._send_events(send)
        if error := self._error():
            return await response_for(error)(scope, receive, send)
        body = await self._encoding(partial(self._writer.whole, streams.replies))
        await Response(body, media_type=JSONResponse.media_type)(scope, receive, send)

    def _error(self) -> ChatspaceError | None:
        assert isinstance(self._streams.error, ChatspaceError | None), "the service words every error"
        return self._streams.error

    async def _send_events(self, send: Send) -> None:
        streams = self._streams
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
        last_sent = time.monotonic()
        while True:
            over = streams.over
            body = await self._encoding(partial(self._writer.events, streams.replies, self._error()))
            if body or time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
                last_sent = time.monotonic()
                await send({"type": "http.response.body", "body": body or KEEPALIVE_COMMENT, "more_body": not over})
            if over:
                return
            await streams.wait(KEEP_ALIVE_SECONDS)
