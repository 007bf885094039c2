"""Sending the replies to one request, as an event stream or as one JSON body."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from chatspace.api.choices import ChatChoice, Choice, Json, encode, usage
from chatspace.api.requests import Common
from chatspace.engines import ChatspaceError, Reply
from chatspace.streams import Streams
from chatspace.web.errors import describe, response_for

KEEP_ALIVE_SECONDS = 15
Encoding = Callable[[Callable[[], bytes]], Awaitable[bytes]]
"""Runs a function that encodes, on a thread if that may take long."""
EVENT_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Completion(Response):
    """The status line waits until the engine has accepted the request. A client that leaves cancels the work."""

    def __init__(
        self, request: Common, model: str, streams: Streams, choices: Sequence[Choice], encoding: Encoding
    ) -> None:
        super().__init__()
        self._request, self._streams, self._choices = request, streams, choices
        self._encoding = encoding
        chat = isinstance(choices[0], ChatChoice)
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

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
        while not (streams.over or (self._request.stream and streams.accepted)):
            await streams.wait()
        if self._request.stream and streams.accepted:
            return await self._send_events(send)
        if streams.error:
            return await response_for(self._error())(scope, receive, send)
        await Response(await self._encoding(self._whole), media_type=JSONResponse.media_type)(scope, receive, send)

    def _whole(self) -> bytes:
        replies = self._streams.replies
        choices = [choice.whole(reply) for choice, reply in zip(self._choices, replies, strict=True)]
        return encode({**self._head, "choices": choices, "usage": usage(replies, self._request.n)}).encode()

    def _error(self) -> ChatspaceError:
        assert isinstance(self._streams.error, ChatspaceError), "the service words every error"
        return self._streams.error

    async def _send_events(self, send: Send) -> None:
        streams = self._streams
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
        last_sent = time.monotonic()
        while True:
            over, failed = streams.over, streams.error is not None
            body = await self._encoding(partial(self._events, streams.replies, over, failed))
            if body or time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
                last_sent = time.monotonic()
                await send({"type": "http.response.body", "body": body or KEEPALIVE_COMMENT, "more_body": not over})
            if over:
                return
            await streams.wait(KEEP_ALIVE_SECONDS)

    def _events(self, replies: Sequence[Reply], over: bool, failed: bool) -> bytes:
        with_usage = self._request.stream_options.include_usage
        head: Json = {**self._head, **({"usage": None} if with_usage else {})}
        pieces = [choice.piece(reply) for choice, reply in zip(self._choices, replies, strict=True)]
        events = [encode({**head, "choices": [piece]}) for piece in pieces if piece]
        if failed:
            events.append(encode(describe(self._error())[1]))
        elif over and with_usage:
            events.append(encode({**head, "choices": [], "usage": usage(replies, self._request.n)}))
        if over:
            events.append("[DONE]")
        return b"".join(format_sse_event(data_str=event) for event in events)
