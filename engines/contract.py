"""The outer seam: all that the page, the API, the terminal and `Chat` know of a model."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, cast

from engines.errors import InvalidRequest
from engines.sampling import Sampling, SamplingDefaults

Message = Mapping[str, Any]
"""OpenAI's shape, with `content` a string: role, content, and perhaps reasoning_content, tool_calls, tool_call_id."""

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Conversation:
    """A chat, with everything else that its template reads."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)
    continue_last: bool = False
    """Go on with the last message, which is the assistant's. The reply holds only the new text."""
    drop_old_turns: bool = True
    """Leave out the oldest turns of a chat that outgrows the context, instead of raising `ContextOverflow`."""


Prompt = str | Sequence[int] | Sequence[Message] | Conversation


def as_conversation(prompt: Prompt) -> Conversation | None:
    """The prompt as a chat, or `None` where it is text or token ids to continue."""
    if isinstance(prompt, Conversation):
        return prompt
    if not isinstance(prompt, str) and len(prompt) > 0 and isinstance(prompt[0], Mapping):
        return Conversation(cast(Sequence[Message], prompt))
    return None


class Visitor(NamedTuple):
    """Who is asking. Caches are kept apart by the whole of it; fairness goes by address, then by id."""

    address: str = ""
    id: str = ""


class TokenLogprob(NamedTuple):
    """A token with its log-probability under the model itself, before any sampling setting."""

    data: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class Reply(str):
    """All the text so far, with what is known about it."""

    finish_reason: FinishReason | None = None
    """`None` until the last reply of a stream."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    read_tokens: int = 0
    """How much of the prompt the model has read, cached tokens included."""
    queue_position: int = 0
    """1 for the next in line; 0 once the request runs."""
    dropped_messages: int = 0
    """How many of the oldest messages after the system prompt were left out to fit the context."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    logprobs: Sequence[TokenLogprob] = ()
    opening: str = ""
    """A reasoning marker, such as `<think>`, that the template wrote itself, so that the text starts inside it."""

    def __new__(cls, text: str = "", **facts: Any) -> Self:
        reply = super().__new__(cls, text)
        vars(reply).update(facts)
        return reply

    @property
    def tokens_per_second(self) -> float:
        """The speed of writing, counted from the first token."""
        writing = self.seconds - self.first_token_seconds
        return (self.completion_tokens - 1) / writing if writing > 0 and self.completion_tokens > 1 else 0.0


class Rendered(NamedTuple):
    """Exactly what the model is given for a prompt."""

    text: str
    tokens: Sequence[int]
    dropped_messages: int = 0


class Engine(ABC):
    """A model that writes replies. A plug-in needs only `stream`."""

    name: str = "custom"
    model: str = ""
    revision: str | None = None
    precision: str = ""
    context: int | None = None
    """The most tokens that a prompt and its reply may take together, where that is known."""
    defaults: Sampling = Sampling()
    supports: frozenset[str] = frozenset(SamplingDefaults.model_fields)
    """The `Sampling` fields it honours, and any of: "completion" (text to continue), "token_ids", "continue",
    "tools" (its template or server takes them), "thinking" (the template option `enable_thinking`), "render"."""

    @abstractmethod
    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[str, None, None]:
        """Yield the whole text so far, again and again, as `Reply` or as plain strings. Closing it cancels the work."""

    def replies(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[Reply, None, None]:
        """`stream`, evened out for callers: each item is a `Reply`, and the last has a `finish_reason`."""
        texts = self.stream(prompt, (sampling or Sampling()).over(self.defaults), visitor=visitor)
        reply = Reply()
        try:
            for text in texts:
                reply = text if isinstance(text, Reply) else Reply(text)
                yield reply
        finally:
            if isinstance(texts, Generator):
                texts.close()
        if reply.finish_reason is None:
            yield Reply(reply, **vars(reply) | {"finish_reason": "stop"})

    async def astream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> AsyncGenerator[Reply, None]:
        """`replies` for an event loop. A reader that falls behind gets the latest reply, not each one."""
        loop = asyncio.get_running_loop()
        changed = asyncio.Event()
        latest: Reply | None = None
        wanted = True

        def pump() -> None:
            nonlocal latest
            replies = self.replies(prompt, sampling, visitor=visitor)
            for latest in replies:  # noqa: B020, B007 - the loop publishes each reply
                if not wanted:
                    return replies.close()
                loop.call_soon_threadsafe(changed.set)

        # A thread of its own, so that a flood of streams can't use up the web server's pool.
        thread = ThreadPoolExecutor(1, "chatspace-stream")
        pumping = loop.run_in_executor(thread, pump)
        pumping.add_done_callback(lambda _: changed.set())
        sent = None
        try:
            while True:
                await changed.wait()
                changed.clear()
                ended = pumping.done()
                if latest is not None and latest is not sent:
                    yield (sent := latest)
                if ended:
                    pumping.result()
                    return
        finally:
            wanted = False
            thread.shutdown(wait=False)

    def generate(self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None) -> Reply:
        """The finished reply."""
        last = Reply()
        for reply in self.replies(prompt, sampling, visitor=visitor):
            last = reply
        return last

    def generate_batch(self, prompts: Iterable[Prompt], sampling: Sampling | None = None) -> list[Reply]:
        """The finished replies, in the order of `prompts`."""
        return [self.generate(prompt, sampling) for prompt in prompts]

    def render(self, prompt: Prompt, sampling: Sampling | None = None) -> Rendered:
        """What the model would be given. Raises what `stream` would raise for the same prompt."""
        raise InvalidRequest(f"The {self.name} engine can't show its prompts.")

    def count_tokens(self, text: str) -> int | None:
        """The length of plain text in tokens, or `None` for an engine with no tokenizer."""
        return None

    def close(self) -> None:  # noqa: B027 - most engines hold nothing
        """End every open stream and free the model."""
