"""The openai engine: a chat page in front of any OpenAI-compatible server."""

import asyncio
import json
import os
import re
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import httpx2
import openai

from ..contract import HEARTBEAT_SECONDS, Engine, Prompt, Visitor, as_batch, as_conversation
from ..errors import Busy, ChatspaceError, ContextOverflow, EngineError, InvalidRequest, LoadError
from ..options import EngineOptions
from ..parsing.reasoning import split_reasoning
from ..prompting.messages import check_messages
from ..reply import LogprobsSoFar, Reply, TokenLogprob
from ..sampling import Sampling
from ..sources.disk_cache import digest

SILENCE_SECONDS = 120
"""How long the server may say nothing."""
AT_ONCE = 16
SENT_IF_GIVEN = ("presence_penalty", "frequency_penalty", "seed", "stop", "logit_bias", "response_format")
NOT_OPENAIS = ("top_k", "min_p", "repetition_penalty")
"""Sent only when they are on, since OpenAI's own servers refuse them."""


class _Transcript:
    """The chunks of one upstream reply, put together as a local model would have written them."""

    def __init__(self, dropped_messages: int) -> None:
        self.text = ""
        self.finish_reason: str | None = None
        self._facts: dict[str, Any] = {"completion_tokens": 0, "dropped_messages": dropped_messages}
        self._started = time.perf_counter()
        self._thinking = False
        self._calls: dict[int, list[str]] = {}
        self._logprobs: list[TokenLogprob] = []

    def add(self, chunk: Any) -> None:
        for choice in (chunk.choices or [])[:1]:
            self.finish_reason = choice.finish_reason or self.finish_reason
            delta = getattr(choice, "delta", None)
            reasoning = getattr(delta, "reasoning_content", None) or getattr(delta, "reasoning", None) or ""
            answer = getattr(delta, "content", None) or getattr(choice, "text", None) or ""
            if reasoning and (self._thinking or not self.text):
                self.text, self._thinking = (self.text or "<think>") + reasoning, True
            if answer:
                self.text, self._thinking = self.text + "</think>" * self._thinking + answer, False
            for call in getattr(delta, "tool_calls", None) or []:
                parts = self._calls.setdefault(call.index, ["", ""])
                parts[0] = parts[0] or call.function.name or ""
                parts[1] += call.function.arguments or ""
            self._logprobs += map(_logprob, getattr(choice.logprobs, "content", None) or [])
            if reasoning or answer:
                self._facts["completion_tokens"] += 1  # until the server sends its own count
                self._facts.setdefault("first_token_seconds", time.perf_counter() - self._started)
        if usage := chunk.usage:
            cached = getattr(usage.prompt_tokens_details, "cached_tokens", None) or 0
            self._facts.update(
                prompt_tokens=usage.prompt_tokens, completion_tokens=usage.completion_tokens, cached_tokens=cached
            )

    def reply(self, *, last: bool = False) -> Reply:
        facts = {**self._facts, "seconds": time.perf_counter() - self._started}
        if not last:
            return Reply(self.text, logprobs=LogprobsSoFar(self._logprobs), **facts)
        calls = "".join(
            f'<tool_call>{{"name": {json.dumps(name)}, "arguments": {arguments or "{}"}}}</tool_call>'
            for name, arguments in self._calls.values()
        )
        text = self.text + "</think>" * bool(self._thinking and calls) + calls
        reason = "length" if self.finish_reason == "length" else "stop"
        return Reply(text, finish_reason=reason, logprobs=tuple(self._logprobs), **facts)


def _logprob(entry: Any) -> TokenLogprob:
    top = tuple(map(_logprob, getattr(entry, "top_logprobs", None) or []))
    return TokenLogprob(bytes(entry.bytes) if entry.bytes else entry.token.encode(), entry.logprob, top)


class RemoteEngine(Engine):
    name = "openai"
    supports = frozenset({*Sampling.model_fields, "completion", "tools"} - {"repetition_window"})

    def __init__(self, options: EngineOptions) -> None:
        address = urlsplit(options.base_url or "")
        if address.scheme not in ("http", "https") or not address.hostname:
            raise LoadError("The openai engine needs a server: give --base-url, such as http://localhost:8000/v1.")
        variable = "HF_TOKEN" if address.hostname == "router.huggingface.co" else "OPENAI_API_KEY"
        self._key = os.environ.get(variable, "").strip()
        self._salt = os.urandom(16)
        self._client = openai.AsyncOpenAI(
            base_url=options.base_url,
            api_key=self._key or "none",
            timeout=httpx2.Timeout(SILENCE_SECONDS, connect=10),
            max_retries=0,
        )
        # Requests run as tasks, because only a task can be cancelled while it waits for the server.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="chatspace-remote", daemon=True).start()
        self.model = options.model
        if "model" not in options.model_fields_set:
            self.model = asyncio.run_coroutine_threadsafe(self._only_model(variable), self._loop).result()

    async def _only_model(self, variable: str) -> str:
        try:
            names = [model.id async for model in self._client.models.list()]
        except Exception as error:
            raise LoadError(f"{self._explain(error)} Check --base-url and {variable}.") from None
        if len(names) != 1:
            raise LoadError(f"The server has {len(names)} models: pick one with --model, such as {names[:3]}.")
        return names[0]

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[Reply, None, None]:
        """Only the server can count tokens. When it finds a chat too long, ever more of the oldest turns are left out."""
        create, body = self._request(prompt, (sampling or Sampling()).over(self.defaults), visitor)
        chat, messages = as_conversation(prompt), body.get("messages", [])
        starts = [at for at, message in enumerate(messages) if message["role"] == "user"]
        turns = dropped = 0
        while True:
            try:
                return (yield from self._attempt(create, body, _Transcript(dropped)))
            except ContextOverflow:
                if not (chat and chat.drop_old_turns) or turns >= len(starts) - 1:
                    raise
                turns = min(2 * turns or 1, len(starts) - 1)
                body["messages"] = messages[: starts[0]] + messages[starts[turns] :]
                dropped = starts[turns] - starts[0]

    def _attempt(self, create: Any, body: dict[str, Any], transcript: _Transcript) -> Generator[Reply, None, None]:
        changed = threading.Event()
        task = asyncio.run_coroutine_threadsafe(self._read(create, body, transcript, changed.set), self._loop)
        task.add_done_callback(lambda _: changed.set())
        try:
            while True:
                changed.wait(HEARTBEAT_SECONDS)
                changed.clear()
                ended = task.done()
                if transcript.text or not ended:
                    yield transcript.reply()  # before any error, so that the text so far is kept
                if ended:
                    break
            if error := task.exception():
                raise self._explain(error) from None
            if transcript.finish_reason is None:
                raise EngineError("The model's server cut the reply short.")
            yield transcript.reply(last=True)
        finally:
            task.cancel()

    def generate_batch(self, prompts: Iterable[Prompt], sampling: Sampling | None = None) -> list[Reply]:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            return list(pool.map(lambda prompt: self.generate(prompt, sampling), as_batch(prompts)))

    def close(self) -> None:
        if self._loop.is_running():
            asyncio.run_coroutine_threadsafe(self._client.close(), self._loop).result()

    @staticmethod
    async def _read(create: Any, body: dict[str, Any], transcript: _Transcript, notify: Callable[[], None]) -> None:
        async with await create(**body, stream=True, stream_options={"include_usage": True}) as chunks:
            async for chunk in chunks:
                transcript.add(chunk)
                notify()

    def _request(self, prompt: Prompt, sampling: Sampling, visitor: Visitor | None) -> tuple[Any, dict[str, Any]]:
        values = sampling.model_dump(mode="json", exclude_defaults=True)
        extra = {name: values[name] for name in (*SENT_IF_GIVEN, *NOT_OPENAIS) if name in values}
        if "repetition_penalty" in extra:
            extra["repeat_penalty"] = extra["repetition_penalty"]  # llama.cpp's name for it
        body = {
            "model": self.model,
            "extra_body": extra,
            **sampling.model_dump(include={"temperature", "top_p", "max_tokens"}),
        }
        if visitor:
            body["user"] = digest(self._salt, visitor)
        if not (chat := as_conversation(prompt)):
            if not isinstance(prompt, str):
                raise InvalidRequest("The openai engine takes text, not token ids.", "prompt")
            return self._client.completions.create, {**body, "prompt": prompt}
        if chat.continue_last:
            raise InvalidRequest("The openai engine can't continue a reply.", "messages")
        check_messages(chat.messages)
        body["messages"] = [
            {**message, "content": split_reasoning(message.get("content") or "").answer}
            if message["role"] == "assistant"
            else message
            for message in chat.messages
        ]
        extra |= {"tools": list(chat.tools)} if chat.tools else {}
        extra |= {"chat_template_kwargs": dict(chat.template_options)} if chat.template_options else {}
        extra |= {"logprobs": True, "top_logprobs": sampling.top_logprobs} if sampling.logprobs else {}
        return self._client.chat.completions.create, body

    def _explain(self, error: BaseException) -> ChatspaceError:
        """In words that are safe to show a visitor."""
        if isinstance(error, openai.APITimeoutError | httpx2.TimeoutException):
            return EngineError("The model's server timed out.")
        if isinstance(error, openai.AuthenticationError | openai.PermissionDeniedError):
            return EngineError("The model's server refused this demo's key.")  # its own words may quote the key
        if isinstance(error, openai.RateLimitError):
            return Busy("The model's server is busy, or this demo's quota is used up. Try again shortly.")
        if isinstance(error, openai.APIConnectionError | httpx2.TransportError):
            return EngineError("The connection to the model's server failed or was cut short.")
        body = getattr(error, "body", None)
        words = str(body.get("message", body) if isinstance(body, dict) else body or error)
        words = (words.replace(self._key, "[key]") if self._key else words)[:400]
        if re.search(r"context[ _](length|size|window)|maximum (model )?length", words, re.IGNORECASE):
            return ContextOverflow(f"This is too long for the model: {words}", "messages")
        if isinstance(error, openai.BadRequestError | openai.UnprocessableEntityError):
            return InvalidRequest(f"The model's server refused the request: {words}")
        return EngineError(f"The model's server failed: {words}")
