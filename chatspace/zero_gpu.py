"""Running on ZeroGPU, where each reply is written in a forked worker that has a GPU for a short while."""

# isort: off
import spaces  # before torch, which it patches
# isort: on

import html
import math
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Generator
from typing import Any

import gradio as gr

from chatspace.engines import (
    HEARTBEAT_SECONDS,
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
    open_engine,
)

SLOWEST_TOKENS_PER_SECOND = 25
LONGEST_SECONDS = 60
"""A call is refused when it asks for more than the visitor has left, which may be two minutes a day."""
SECONDS_TO_FINISH = 2
WORKERS_PER_ADDRESS = 2


def seconds_for(max_tokens: int) -> int:
    return min(LONGEST_SECONDS, 5 + math.ceil(max_tokens / SLOWEST_TOKENS_PER_SECOND))


class ZeroGpuEngine(Engine):
    """Wraps an engine that has no thread of its own. Checks and turn-taking stay in the parent process."""

    def __init__(self, inner: Engine) -> None:
        self._inner = inner
        self._workers: Counter[str] = Counter()
        self._turns = threading.Condition()
        for fact in ("name", "model", "revision", "precision", "context", "defaults", "system_prompt", "supports"):
            setattr(self, fact, getattr(inner, fact))

        def write(prompt: Prompt, sampling: Sampling, visitor: Visitor) -> Generator[Reply | ChatspaceError]:
            """Runs in the worker. Errors are yielded, since one that is raised comes back as a bare class name."""
            deadline = time.monotonic() + seconds_for(sampling.max_tokens) - SECONDS_TO_FINISH
            try:
                for reply in inner.replies(prompt, sampling, visitor=visitor):
                    if time.monotonic() > deadline:  # end cleanly, so that it can be continued
                        yield Reply(reply, **vars(reply) | {"finish_reason": reply.finish_reason or "length"})
                        return
                    yield reply
            except ChatspaceError as error:
                yield error

        self._write = spaces.GPU(duration=lambda _, sampling, __: seconds_for(sampling.max_tokens))(write)

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[Reply, None, None]:
        sampling, visitor = (sampling or Sampling()).over(self.defaults), visitor or Visitor()
        rendered = self.render(prompt, sampling)  # a bad request costs no quota
        facts: dict[str, Any] = {"prompt_tokens": len(rendered.tokens), "dropped_messages": rendered.dropped_messages}
        while not self._take_turn(visitor.address):
            yield Reply(queue_position=1, **facts)
        try:
            yield Reply(**facts)
            for reply in self._write(prompt, sampling, visitor):
                if isinstance(reply, ChatspaceError):
                    raise reply
                yield reply
        except gr.Error as error:
            words = html.unescape(re.sub("<[^>]*>", "", error.message))
            raise (Busy(words, 600) if "quota" in (error.title + words).lower() else EngineError(words)) from None
        finally:
            with self._turns:
                self._workers -= Counter([visitor.address])
                self._turns.notify_all()

    def _take_turn(self, address: str) -> bool:
        with self._turns:
            free = self._turns.wait_for(lambda: self._workers[address] < WORKERS_PER_ADDRESS, HEARTBEAT_SECONDS)
            self._workers[address] += free
            return free

    def render(self, prompt: Prompt, sampling: Sampling | None = None) -> Rendered:
        return self._inner.render(prompt, sampling)

    def count_tokens(self, text: str) -> int | None:
        return self._inner.count_tokens(text)


def open_on_zero_gpu(options: EngineOptions, defaults: Sampling, report: Report) -> Engine:
    if options.engine not in ("auto", "transformers") or options.base_url:
        raise LoadError("ZeroGPU only runs the transformers engine: leave out --engine, or pick CPU hardware.")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would not survive the fork
    return ZeroGpuEngine(open_engine(options.model_copy(update={"engine": "transformers"}), defaults, report))
