"""Running on ZeroGPU, where each reply is written in a forked worker that has a GPU for a short while."""

# isort: off
import spaces  # before torch, which it patches
# isort: on

import contextlib
import html
import math
import os
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Generator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import gradio as gr
from fastapi import Request
from gradio.context import LocalContext
from starlette.types import ASGIApp, Receive, Scope, Send

from chatspace.engines import (
    HEARTBEAT_SECONDS,
    LONGEST_REPLY,
    Busy,
    ChatspaceError,
    Engine,
    EngineError,
    EngineOptions,
    LoadError,
    Prompt,
    Rendered,
    Reply,
    Report,
    Sampling,
    Visitor,
    as_conversation,
    open_engine,
)
from chatspace.service import Service

FIRST_GUESS_TOKENS_PER_SECOND = 25
MARGIN = 1.25
SECONDS_TO_START = 3
SECONDS_TO_FINISH = 2
SECONDS_PER_PICTURE = 1
SHORTEST_SECONDS, LONGEST_SECONDS = 8, 60
"""A call is refused when it asks for more than the visitor has left, which may be two minutes a day."""
WORKERS_PER_ADDRESS = 2
FROM_THE_INNER_ENGINE = (
    *("name", "model", "revision", "precision", "context"),
    *("defaults", "system_prompt", "supports", "thinks_by_default", "end_tokens", "why_no_pictures"),
)


def _duration_for(seconds: int) -> int:
    """`spaces` multiplies what it is given by a factor for the GPU's model, as if we had timed an older one."""
    factor = spaces.zero.client.get_duration_seconds(timedelta(seconds=100), None) / 100
    return int(seconds / factor)


class ZeroGpuEngine(Engine):
    """Wraps an engine that has no thread of its own. Checks and turn-taking stay in the parent process."""

    def __init__(self, inner: Engine) -> None:
        self._inner = inner
        self._workers: Counter[str] = Counter()
        self._turns = threading.Condition()
        self._speeds: deque[float] = deque(maxlen=8)
        for name in FROM_THE_INNER_ENGINE:
            setattr(self, name, getattr(inner, name))

        def write(
            seconds: int, prompt: Prompt, sampling: Sampling, visitor: Visitor
        ) -> Generator[Reply | ChatspaceError]:
            """Runs in the worker. Errors are yielded, since one that is raised comes back as a bare class name."""
            deadline = time.monotonic() + seconds - SECONDS_TO_START - SECONDS_TO_FINISH / 2
            try:
                for reply in inner.replies(prompt, sampling, visitor=visitor):
                    if time.monotonic() > deadline:  # end cleanly, so that it can be continued
                        yield reply.with_fields(finish_reason=reply.finish_reason or "length")
                        return
                    yield reply
            except ChatspaceError as error:
                yield error

        self._write = spaces.GPU(duration=lambda seconds, *_: _duration_for(seconds))(write)

    def _seconds_for(self, tokens: int, pictures: int) -> int:
        """At the speed of the slowest recent reply."""
        speed = min(self._speeds) / MARGIN if self._speeds else FIRST_GUESS_TOKENS_PER_SECOND
        needed = SECONDS_TO_START + pictures * SECONDS_PER_PICTURE + math.ceil(tokens / speed) + SECONDS_TO_FINISH
        return max(SHORTEST_SECONDS, min(needed, LONGEST_SECONDS))

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[Reply, None, None]:
        sampling, visitor = (sampling or Sampling()).over(self.defaults), visitor or Visitor()
        chat = as_conversation(prompt)
        self.check_pictures(chat)
        prompt = chat or prompt  # so that the worker gets its pictures as they have been read here
        rendered = self.render(prompt, sampling)  # a bad request costs no quota
        waiting = Reply(prompt_tokens=len(rendered.tokens), dropped_messages=rendered.dropped_messages)
        while not self._take_turn(visitor.address):
            yield waiting.with_fields(queue_position=1)
        try:
            yield waiting.with_fields(waiting_for="a GPU")
            room = (self.context or LONGEST_REPLY) - len(rendered.tokens)
            seconds = self._seconds_for(min(sampling.max_tokens, room), len(chat.images) if chat else 0)
            yield from self._on_a_gpu(seconds, prompt, sampling, visitor)
        finally:
            with self._turns:
                self._workers -= Counter([visitor.address])
                self._turns.notify_all()

    def _on_a_gpu(self, seconds: int, *request: Any) -> Generator[Reply, None, None]:
        try:
            with contextlib.closing(self._write(seconds, *request)) as replies:
                for reply in replies:
                    if isinstance(reply, ChatspaceError):
                        raise reply
                    if reply.finish_reason and reply.completion_tokens >= 16:
                        self._speeds.append(reply.tokens_per_second)
                    yield reply
        except gr.Error as error:
            words = html.unescape(re.sub("<[^>]*>", "", error.message))
            left = re.search(r"(\d+)s left", words)
            if not (left and SHORTEST_SECONDS <= int(left[1]) < seconds):
                raise (Busy(words, 600) if "quota" in (error.title + words).lower() else EngineError(words)) from None
            yield from self._on_a_gpu(int(left[1]), *request)  # most replies need far less than max_tokens

    def _take_turn(self, address: str) -> bool:
        with self._turns:
            free = self._turns.wait_for(lambda: self._workers[address] < WORKERS_PER_ADDRESS, HEARTBEAT_SECONDS)
            self._workers[address] += free
            return free

    def render(self, prompt: Prompt, sampling: Sampling | None = None) -> Rendered:
        return self._inner.render(prompt, sampling)

    def count_tokens(self, text: str) -> int | None:
        return self._inner.count_tokens(text)


def _open(options: EngineOptions, defaults: Sampling, report: Report) -> Engine:
    if options.engine not in ("auto", "transformers") or options.base_url:
        raise LoadError("ZeroGPU only runs the transformers engine: leave out --engine, or pick CPU hardware.")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would not survive the fork
    return ZeroGpuEngine(open_engine(options.model_copy(update={"engine": "transformers"}), defaults, report))


def prepare(service: Service, demo: gr.Blocks, app: ASGIApp) -> ASGIApp:
    """Load the model and announce it, which must come before the first request. Returns `app`, fit for ZeroGPU."""
    if not service.ready:
        service.load(_open)
    if service.failure:
        raise service.failure
    spaces.zero.startup()

    async def as_in_a_gradio_event(scope: Scope, receive: Receive, send: Send) -> None:
        """From there `spaces` takes the caller's quota token, and the port whose connections a worker must close."""
        if scope["type"] == "http":
            demo.server = SimpleNamespace(config=SimpleNamespace(port=scope["server"][1]))  # type: ignore[assignment]
            LocalContext.blocks.set(demo)
            LocalContext.request.set(gr.Request(Request(scope)))
        await app(scope, receive, send)

    return as_in_a_gradio_event
