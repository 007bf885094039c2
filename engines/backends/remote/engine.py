"""The `Engine` over a remote server."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

from ...contract import HEARTBEAT_SECONDS, Conversation, Engine, Prompt, Visitor, as_conversation, generate_concurrently
from ...errors import Busy, ContextOverflow, InvalidRequest, LoadError
from ...options import EngineOptions
from ...reply import Reply
from ...sampling import Sampling, SamplingDefaults
from ...sources.disk_cache import digest
from .bodies import Body, CacheKeys, chat_fields, sampling_fields
from .connection import Connection
from .failures import explain
from .servers import key_for
from .transcript import Transcript

SECONDS_BETWEEN_TRIES = (0.5, 1.5)
"""While the server is busy."""
ABLE = frozenset(
    {*Sampling.model_fields, "completion", "tools", "tool_choice", "continue", "images"}
    - {"repetition_window", "prompt_logprobs"}
)


class RemoteEngine(Engine):
    name = "openai"
    open_defaults = frozenset(SamplingDefaults.model_fields) - {"seed", "stop"}

    def __init__(self, options: EngineOptions) -> None:
        self._base_url = options.base_url or ""
        address = urlsplit(self._base_url)
        if address.scheme not in ("http", "https") or not address.hostname:
            raise LoadError("The openai engine needs a server: give --base-url, such as http://localhost:8000/v1.")
        self._key, variable = key_for(self._base_url)
        self._connection, self._cache_keys = Connection(self._base_url, self._key), CacheKeys()
        # Requests run as tasks, because only a task can be cancelled while it waits for the server.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="chatspace-remote", daemon=True).start()
        self.model = options.model
        named = "model" in options.model_fields_set
        listing = self._run(self._connection.models())
        if (error := listing.exception()) and not named:
            raise LoadError(f"{explain(error, self._key)} Check --base-url and {variable}.")
        if not named:
            if len(names := listing.result()) != 1:
                raise LoadError(f"The server has {len(names)} models: pick one with --model, such as {names[:3]}.")
            self.model = names[0]
        self._servers_model = self.model
        """What the server calls it, whatever name it is given here."""
        self.why_no_pictures = f"{self.model} is a text model, and can't see pictures."
        self._learn_abilities()

    def _learn_abilities(self) -> None:
        self.supports = ABLE - self._connection.kind.lacks
        if not self._run(self._connection.may_see(self._servers_model)).result():
            self.supports -= {"images"}

    def _run[T](self, job: Coroutine[Any, Any, T]) -> "Future[T]":
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[Reply, None, None]:
        """Only the server can count tokens. When it finds a chat too long, ever more of the oldest turns are left out."""
        sampling, chat = (sampling or Sampling()).over(self.defaults), as_conversation(prompt)
        self._check(prompt, chat, sampling)
        kind = self._connection.kind
        body = {"model": self._servers_model, **sampling_fields(sampling, kind, chat=chat is not None)}
        if visitor:
            body |= self._cache_keys.fields(visitor, chat, kind)
        starts = [at for at, message in enumerate(chat.messages) if message.role == "user"] if chat else []
        most_turns = len(starts) - 1 if chat and chat.drop_old_turns else 0
        turns, pauses = 0, list(SECONDS_BETWEEN_TRIES)
        while True:
            dropped = starts[turns] - starts[0] if turns else 0
            body |= chat_fields(chat, kind, starts[turns] if turns else 0) if chat else {"prompt": prompt}
            transcript = Transcript(chat, sampling, dropped, shows_cache=kind.salts_caches or visitor is None)
            try:
                return (yield from self._attempt(body, transcript))
            except Busy:
                if transcript.tokens or not pauses:
                    raise
                yield from _pause(pauses.pop(0))
            except ContextOverflow:
                # Some servers count max_tokens against the context. Without it they write until that is full.
                limits = [name for name in ("max_tokens", "max_completion_tokens") if name in body]
                unlimit = limits and (turns >= most_turns or sampling.max_tokens > Sampling().max_tokens)
                if transcript.tokens or not (unlimit or turns < most_turns):
                    raise
                if unlimit:
                    del body[limits[0]]
                else:
                    turns = min(2 * turns or 1, most_turns)

    def _check(self, prompt: Prompt, chat: Conversation | None, sampling: Sampling) -> None:
        if not self._connection.reached:  # it wasn't up when we started
            self._run(self._connection.models()).exception()
            self._learn_abilities()
        self.check_pictures(chat)
        if chat is None and not isinstance(prompt, str):
            raise InvalidRequest("The openai engine takes text, not token ids.", "prompt")
        if sampling.prompt_logprobs:
            raise InvalidRequest("The openai engine doesn't support prompt_logprobs.", "prompt_logprobs")
        if chat and "tool_choice" in self.supports:
            chat.check_schema(sampling)
        if lacking := sorted(self._connection.kind.lacks & sampling.model_dump(exclude_defaults=True).keys()):
            raise InvalidRequest(f"{self._connection.kind.name} doesn't support {lacking[0]}.", lacking[0])

    def _attempt(self, body: Body, transcript: Transcript) -> Generator[Reply, None, None]:
        changed, latest = threading.Event(), transcript.reply()

        def publish(reply: Reply) -> None:
            nonlocal latest
            latest = reply
            changed.set()

        task = self._run(self._read(body, transcript, publish))
        task.add_done_callback(lambda _: changed.set())
        try:
            ended = False
            while not ended:
                changed.wait(HEARTBEAT_SECONDS)
                changed.clear()
                ended = task.done()
                if latest.begun or not ended:
                    yield latest  # before any error, so that the text so far is kept
            if error := task.exception():
                raise explain(error, self._key) from None
            yield transcript.last_reply()
        finally:
            task.cancel()

    async def _read(self, body: Body, transcript: Transcript, publish: Callable[[Reply], None]) -> None:
        if "response_format" not in body and await self._connection.opens_reasoning(body):
            transcript.start_in_reasoning()
        async with contextlib.aclosing(self._connection.chunks(body)) as chunks:
            async for chunk in chunks:
                transcript.add(chunk)
                publish(transcript.reply())
                if transcript.tokens > transcript.most_tokens:
                    transcript.finish_reason = "length"
                    return

    def generate_batch(self, prompts: Iterable[Prompt], sampling: Sampling | None = None) -> list[Reply]:
        return generate_concurrently(self, prompts, sampling)

    def fingerprint(self) -> str:
        return digest(self._base_url, self._servers_model, sorted(self.defaults.model_fields_set))

    def close(self) -> None:
        if self._loop.is_running():
            self._run(self._connection.close()).result()


def _pause(seconds: float) -> Generator[Reply, None, None]:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        time.sleep(HEARTBEAT_SECONDS)
        yield Reply(waiting_for="the model's server, which is busy")
