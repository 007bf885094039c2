"""Sending the replies to one request, as an event stream or as one JSON body."""

import asyncio
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from chatspace.api.choices import ChatChoice, Choice, Json, usage
from chatspace.api.requests import Common
from chatspace.engines import ChatspaceError
from chatspace.streams import Streams
from chatspace.web.errors import describe, response_for

KEEP_ALIVE_SECONDS = 15
EVENT_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Completion(Response):
    """The status line waits until the engine has accepted the request. A client that leaves cancels the work."""

    def __init__(self, request: Common, model: str, streams: Streams, choices: Sequence[Choice]) -> None:
        super().__init__()
        self._request, self._streams, self._choices = request, streams, choices
        chat = isinstance(choices[0], ChatChoice)
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * request.stream if chat else "text_completion",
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
        choices = [choice.whole(reply) for choice, reply in zip(self._choices, streams.replies, strict=True)]
        body = {**self._head, "choices": choices, "usage": usage(streams.replies, self._request.n)}
        await Response(json.dumps(body), media_type=JSONResponse.media_type)(scope, receive, send)

    def _error(self) -> ChatspaceError:
        assert isinstance(self._streams.error, ChatspaceError), "the service words every error"
        return self._streams.error

    async def _send_events(self, send: Send) -> None:
        streams, with_usage = self._streams, self._request.stream_options.include_usage
        head: Json = {**self._head, **({"usage": None} if with_usage else {})}
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
        last_sent = time.monotonic()
        while True:
            over, replies = streams.over, streams.replies
            pieces = [choice.piece(reply) for choice, reply in zip(self._choices, replies, strict=True)]
            events: list[Any] = [{**head, "choices": [piece]} for piece in pieces if piece]
            if streams.error:
                events.append(describe(self._error())[1])
            elif over and with_usage:
                events.append({**head, "choices": [], "usage": usage(replies, self._request.n)})
            text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n" * over
            if text or time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
                body, last_sent = (text or ": waiting\n\n").encode(), time.monotonic()
                await send({"type": "http.response.body", "body": body, "more_body": not over})
            if over:
                return
            await streams.wait(KEEP_ALIVE_SECONDS)
