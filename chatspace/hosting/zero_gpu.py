"""Running on ZeroGPU, where replies are written in a forked worker that has a GPU for a short while."""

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
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from datetime import timedelta
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from chatspace.engines import (
    FACTS,
    HEARTBEAT_SECONDS,
    LONGEST_REPLY,
    Busy,
    ChatspaceError,
    Engine,
    EngineError,
    Job,
    Listed,
    LoadError,
    Prompt,
    Registry,
    Rendered,
    Reply,
    Report,
    Sampling,
    Visitor,
    as_conversation,
)
from chatspace.hosting.shared_call import SharedCall
from chatspace.hosting.space import may_use_transformers
from chatspace.service import Service

FIRST_GUESS_TOKENS_PER_SECOND = 25
MARGIN = 1.25
SECONDS_TO_START = 3
SECONDS_TO_FINISH = 2
SECONDS_PER_PICTURE = 1
SHORTEST_SECONDS, LONGEST_SECONDS = 8, 60
"""A call is refused when it asks for more than the visitor has left, which may be two minutes a day."""
SECONDS_BETWEEN_UPDATES = 0.03
WORKERS_PER_ADDRESS = 2
NO_GPU_NOW = (
    spaces.zero.ZeroGPUQuotaExceeded,
    spaces.zero.ZeroGPUPendingCreditsExceeded,
    spaces.zero.ZeroGPUQueueTimeout,
)

type Requests = Sequence[tuple[str, Prompt, Sampling]]
"""For a worker, which has the models already: each starts with the name of one."""


def _duration_for(seconds: int) -> int:
    """`spaces` multiplies what it is given by a factor for the GPU's model, as if we had timed an older one."""
    factor = spaces.zero.client.get_duration_seconds(timedelta(seconds=100), None) / 100
    return int(seconds / factor)


def _written_together(jobs: Sequence[Job], visitor: Visitor, deadline: float) -> Generator[list[Reply]]:
    """An engine writes all its open replies while any one is read. Few updates are sent, since each is pickled whole."""
    with contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(contextlib.closing(engine.replies(prompt, sampling, visitor=visitor)))
            for engine, prompt, sampling in jobs
        ]
        replies, sent = [Reply()] * len(streams), -math.inf
        while not all(reply.finish_reason for reply in replies):
            replies = [old if old.finish_reason else next(stream) for old, stream in zip(replies, streams, strict=True)]
            now = time.monotonic()
            if now > deadline:  # end cleanly, so that they can be continued
                replies = [reply.with_fields(finish_reason=reply.finish_reason or "length") for reply in replies]
            if now > sent + SECONDS_BETWEEN_UPDATES or all(reply.finish_reason for reply in replies):
                sent = now
                yield replies


class Gpu:
    """The way to a worker, for engines that have no thread of their own. Checks and turn-taking stay in the parent."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        by_name = {engine.model: engine for engine in engines}
        self._workers: Counter[str] = Counter()
        self._turns = threading.Condition()
        self._speeds: deque[float] = deque(maxlen=8)

        def write(seconds: int, requests: Requests, visitor: Visitor) -> Generator[list[Reply] | ChatspaceError]:
            """Runs in the worker. Errors are yielded, since one that is raised comes back as a bare class name."""
            deadline = time.monotonic() + seconds - SECONDS_TO_START - SECONDS_TO_FINISH / 2
            try:
                yield from _written_together(
                    [Job(by_name[name], prompt, sampling) for name, prompt, sampling in requests], visitor, deadline
                )
            except ChatspaceError as error:
                yield error

        self._write = spaces.GPU(duration=lambda seconds, *_: _duration_for(seconds))(write)

    def _seconds_for(self, tokens: int, pictures: int) -> int:
        """At the speed of the slowest recent reply."""
        speed = min(self._speeds) / MARGIN if self._speeds else FIRST_GUESS_TOKENS_PER_SECOND
        needed = SECONDS_TO_START + pictures * SECONDS_PER_PICTURE + math.ceil(tokens / speed) + SECONDS_TO_FINISH
        return max(SHORTEST_SECONDS, min(needed, LONGEST_SECONDS))

    def call(self, jobs: Sequence[Job], visitor: Visitor) -> Generator[list[Reply]]:
        requests, waiting, tokens, pictures = [], [], 0, set()
        for engine, prompt, own in jobs:
            chat, sampling = as_conversation(prompt), own.over(engine.defaults)
            engine.check_pictures(chat)
            requests.append((engine.model, chat or prompt, sampling))  # with its pictures as they have been read
            rendered = engine.render(chat or prompt, sampling)  # a bad request costs no quota
            waiting.append(Reply(prompt_tokens=len(rendered.tokens), dropped_messages=rendered.dropped_messages))
            tokens = max(tokens, min(sampling.max_tokens, (engine.context or LONGEST_REPLY) - len(rendered.tokens)))
            pictures |= {image.digest for image in chat.images} if chat else set()
        while not self._take_turn(visitor.address):
            yield [reply.with_fields(queue_position=1) for reply in waiting]
        try:
            yield [reply.with_fields(waiting_for="a GPU") for reply in waiting]
            yield from self._on_a_gpu(self._seconds_for(tokens, len(pictures)), requests, visitor)
        finally:
            with self._turns:
                self._workers -= Counter([visitor.address])
                self._turns.notify_all()

    def _on_a_gpu(self, seconds: int, *request: Any) -> Generator[list[Reply]]:
        try:
            with contextlib.closing(self._write(seconds, *request)) as updates:
                for replies in updates:
                    if isinstance(replies, ChatspaceError):
                        raise replies
                    if all(reply.finish_reason for reply in replies):
                        self._speeds.extend(one.tokens_per_second for one in replies if one.completion_tokens >= 16)
                    yield replies
        except spaces.zero.ZeroGPUException as error:
            words = html.unescape(re.sub("<[^>]*>", "", error.detail["message"]))
            left = re.search(r"(\d+)s left", words)
            if not (left and SHORTEST_SECONDS <= int(left[1]) < seconds):
                raise (Busy(words, 600) if isinstance(error, NO_GPU_NOW) else EngineError(words)) from None
            yield from self._on_a_gpu(int(left[1]), *request)  # most replies need far less than max_tokens

    def _take_turn(self, address: str) -> bool:
        with self._turns:
            free = self._turns.wait_for(lambda: self._workers[address] < WORKERS_PER_ADDRESS, HEARTBEAT_SECONDS)
            self._workers[address] += free
            return free


class ZeroGpuEngine(Engine):
    def __init__(self, inner: Engine, gpu: Gpu) -> None:
        self._inner, self._gpu = inner, gpu
        for name in FACTS:
            setattr(self, name, getattr(inner, name))

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[Reply, None, None]:
        job = Job(self, prompt, sampling or Sampling())
        with contextlib.closing(self._gpu.call([job], visitor or Visitor())) as call:
            for [reply] in call:
                yield reply

    def astreams(
        self, jobs: Sequence[Job], *, visitor: Visitor, rest: Callable[[], float]
    ) -> list[AsyncGenerator[Reply, None]]:
        """They share one call, and so one wait and one share of the quota."""
        if len(jobs) < 2:
            return super().astreams(jobs, visitor=visitor, rest=rest)
        call = SharedCall(self._gpu.call(jobs, visitor))
        return [call.side(index).astream("", rest=rest) for index in range(len(jobs))]

    def render(self, prompt: Prompt, sampling: Sampling | None = None) -> Rendered:
        return self._inner.render(prompt, sampling)

    def count_tokens(self, text: str) -> int | None:
        return self._inner.count_tokens(text)


def _open(models: Sequence[Listed], defaults: Sampling, report: Report, megabytes: float | None) -> Registry:
    """All at once, and on this thread: `spaces` takes to a GPU only the tensors that it has seen made there."""
    if not all(may_use_transformers(listed.options) for listed in models):
        raise LoadError("ZeroGPU only runs the transformers engine: leave out --engine, or pick CPU hardware.")
    if megabytes:
        raise LoadError("On ZeroGPU all models are loaded at the start: leave out --model-memory.")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would not survive the fork
    models = [one._replace(options=one.options.model_copy(update={"engine": "transformers"})) for one in models]
    registry = Registry.open(models, defaults, report, math.inf)
    gpu = Gpu(engines := registry.all_loaded())
    return Registry([ZeroGpuEngine(engine, gpu) for engine in engines], registry.default)


def prepare(service: Service, app: ASGIApp) -> ASGIApp:
    """Load the model and announce it, which must come before the first request. Returns `app`, fit for ZeroGPU."""
    if not service.ready:
        service.load(_open)
    if service.failure:
        raise service.failure
    spaces.zero.zerogpu_startup()

    async def with_the_callers_quota(scope: Scope, receive: Receive, send: Send) -> None:
        """`spaces` takes the caller's token, and the port whose connections a worker must close. It isn't told of a
        lost connection, at which it would give up a run's place in the queue."""
        middleware = spaces.zero.ZeroGPUMiddleware(lambda *_: app(scope, receive, send), skip_zerogpu_startup=True)
        await middleware(scope, receive, send)

    return with_the_callers_quota
