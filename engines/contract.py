"""The outer seam: all that the page, the API, the terminal and `Chat` know of a model."""

import contextlib
import contextvars
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from .errors import EngineError, InvalidRequest
from .notifier import Notifier
from .reply import Reply
from .sampling import Sampling, SamplingDefaults

Message = Mapping[str, Any]
"""OpenAI's shape, with `content` a string: role, content, and perhaps reasoning_content, tool_calls, tool_call_id."""

ABILITIES = ("completion", "token_ids", "continue", "tools", "thinking", "render")
"""An engine may take text to continue, token ids, a reply to go on with, tools and the template option
`enable_thinking`, and may show its prompts."""

HEARTBEAT_SECONDS = 0.25
"""A stream that is waiting still yields this often, so that it can always be closed."""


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


def as_batch(prompts: Iterable[Prompt]) -> list[Prompt]:
    """One prompt in place of several would be taken apart, and each letter or message answered."""
    batch = None if isinstance(prompts, str | Conversation) else list(prompts)
    if batch is None or any(isinstance(prompt, Mapping | int) for prompt in batch):
        raise InvalidRequest("generate_batch takes a list of prompts. For one, use generate.", "prompts")
    return batch


class Visitor(NamedTuple):
    """Who is asking. Caches are kept apart by the whole of it; fairness goes by address, then by id."""

    address: str = ""
    id: str = ""


class Rendered(NamedTuple):
    """Exactly what the model is given for a prompt."""

    text: str
    tokens: Sequence[int]
    dropped_messages: int = 0
    stops: Sequence[str] = ()
    """Stop strings that its prompt format adds."""


class Engine(ABC):
    """A model that writes replies. A plug-in needs only `stream`."""

    name: str = "custom"
    model: str = ""
    revision: str | None = None
    precision: str = ""
    context: int | None = None
    """The most tokens that a prompt and its reply may take together, where that is known."""
    defaults: Sampling = Sampling()
    system_prompt: str | None = None
    """The one that new chats start with. `stream` doesn't add it."""
    supports: frozenset[str] = frozenset(SamplingDefaults.model_fields)
    """The `Sampling` fields it honours, and its `ABILITIES`."""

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
        if isinstance(texts, str):
            raise EngineError(f"The {self.name} engine's stream must yield its text, not return it.")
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
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        visitor: Visitor | None = None,
        rest: Callable[[], float] = lambda: 0.0,
    ) -> AsyncGenerator[Reply, None]:
        """`replies` for an event loop, which gets the latest reply, not each one.

        `rest` gives the seconds to leave between replies. The first text and the last reply never wait.
        """
        notifier, pumped = Notifier(), Future[None]()
        latest: Reply | None = None

        def pump() -> None:
            nonlocal latest
            try:
                with contextlib.closing(self.replies(prompt, sampling, visitor=visitor)) as replies:
                    for reply in replies:
                        if pumped.cancelled():
                            return
                        notifier.notify(latest := reply)
                pumped.set_result(None)
            except Exception as error:
                with contextlib.suppress(InvalidStateError):  # the reader has left
                    pumped.set_exception(error)
            notifier.notify()

        # A thread of its own, so that a flood of streams can't use up the web server's pool.
        threading.Thread(target=contextvars.copy_context().run, args=[pump], daemon=True).start()
        sent, ended = None, False
        try:
            while not ended:
                await notifier.wait(0 if sent is None else rest())
                ended = pumped.done()
                if latest is not None and latest is not sent:
                    yield (sent := latest)
            pumped.result()
        finally:
            pumped.cancel()

    def generate(self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None) -> Reply:
        """The finished reply."""
        last = Reply()
        for reply in self.replies(prompt, sampling, visitor=visitor):
            last = reply
        return last

    def generate_batch(self, prompts: Iterable[Prompt], sampling: Sampling | None = None) -> list[Reply]:
        """The finished replies, in the order of `prompts`."""
        return [self.generate(prompt, sampling) for prompt in as_batch(prompts)]

    def render(self, prompt: Prompt, sampling: Sampling | None = None) -> Rendered:
        """What the model would be given. Raises what `stream` would raise for the same prompt."""
        raise InvalidRequest(f"The {self.name} engine can't show its prompts.")

    def count_tokens(self, text: str) -> int | None:
        """The length of plain text in tokens, or `None` for an engine with no tokenizer."""
        return None

    def close(self) -> None:  # noqa: B027 - most engines hold nothing
        """End every open stream and free the model."""
