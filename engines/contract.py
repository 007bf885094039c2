"""The outer seam: all that the page, the API, the terminal and `Chat` know of a model."""

import contextlib
import contextvars
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

from .errors import EngineError, InvalidRequest
from .messages import Message, read_messages
from .notifier import Notifier
from .parsing.forms import reasoning_forms
from .parsing.parser import ReplyParser, Start
from .parts import Image
from .reply import Reply
from .sampling import Sampling, SamplingDefaults, schema_format
from .schemas import Functions, schema_of_call
from .sources.disk_cache import checksum, digest

ABILITIES = ("completion", "token_ids", "continue", "tools", "tool_choice", "thinking", "render", "images")
"""An engine may take text to continue, token ids, a reply to go on with, tools, the demand to call one, the
template option `enable_thinking` and pictures, and may show its prompts."""

FACTS = (
    *("name", "model", "revision", "base_model", "precision", "context", "defaults", "system_prompt"),
    *("open_defaults", "supports", "thinks_by_default", "end_tokens", "why_no_pictures"),
)
"""The attributes that an engine takes over from the one that it stands for."""

HEARTBEAT_SECONDS = 0.25
"""A stream that is waiting still yields this often, so that it can always be closed."""


@dataclass(frozen=True)
class Conversation:
    """A chat, with everything else that its template reads."""

    messages: Sequence[Message]
    """Dictionaries in OpenAI's shape may be given too."""
    tools: Sequence[Mapping[str, Any]] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)
    continue_last: bool = False
    """Go on with the last message, which is the assistant's. The reply holds only the new text."""
    drop_old_turns: bool = True
    """Leave out the oldest turns of a chat that outgrows the context, instead of raising `ContextOverflow`."""
    tool_choice: str | None = None
    """The word "required", or the name of the function that must be called. By default the model chooses."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", read_messages(self.messages))
        if self.continue_last and not (self.messages and self.messages[-1].role == "assistant"):
            raise InvalidRequest("Only a chat that ends with the assistant's message can be continued.", "messages")
        if self.tool_choice and not self.functions:
            lacking = "there are no tools" if self.tool_choice == "required" else "that is not in tools"
            raise InvalidRequest(f"tool_choice is {self.tool_choice!r}, but {lacking}.", "tool_choice")

    @property
    def functions(self) -> Functions:
        """Those that the reply may call."""
        described = [tool.get("function", tool) for tool in self.tools]
        return {
            function["name"]: function.get("parameters") or {}
            for function in described
            if "name" in function and self.tool_choice in (None, "required", function["name"])
        }

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]

    @property
    def finished_messages(self) -> Sequence[Message]:
        """All but the one to go on with."""
        return self.messages[:-1] if self.continue_last else self.messages

    @property
    def begun(self) -> Message | None:
        """The message to go on with."""
        return self.messages[-1] if self.continue_last and self.messages[-1].parts else None

    def reply_parser(self) -> ReplyParser:
        """For an engine that doesn't know its model's markers."""
        if self.begun is None:
            return ReplyParser(self.functions)
        form = reasoning_forms()[0] if self.begun.thinking else None
        return ReplyParser(self.functions, Start(form, self.begun.thinking, continued=True))

    def check_schema(self, sampling: Sampling) -> None:
        """Refuse what can't give valid JSON."""
        if self.tool_choice and sampling.json_schema is not None:
            raise InvalidRequest(
                "tool_choice demands a call, which can't follow response_format too: leave out one of them.",
                "response_format",
            )
        if self.begun and self.begun.text and (self.tool_choice or sampling.json_schema is not None):
            raise InvalidRequest("An answer that has begun can't be held to a schema or a tool.", "response_format")

    def held_to_tools(self, sampling: Sampling) -> Sampling:
        """With the schema that enforces `tool_choice`, or that leaves a call possible beside the answer's schema."""
        self.check_schema(sampling)
        if not self.functions or not (self.tool_choice or sampling.json_schema is not None):
            return sampling
        schema = schema_of_call(self.functions, sampling.json_schema)
        return Sampling(response_format=schema_format(schema)).over(sampling)


Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Conversation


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
    anonymous: bool = False
    """Several people may be behind it, so its cache is reused only in whole messages."""


class Rendered(NamedTuple):
    """Exactly what the model is given for a prompt."""

    text: str
    tokens: Sequence[int]
    dropped_messages: int = 0
    stops: Sequence[str] = ()
    """Stop strings that its prompt format adds."""


class Job(NamedTuple):
    """One reply to write."""

    engine: "Engine"
    prompt: Prompt
    sampling: Sampling


class _CumulativeParser:
    """Parses what each of a plug-in's texts adds to the one before. A text that was rewritten is parsed afresh."""

    def __init__(self, new_parser: Callable[[], ReplyParser]) -> None:
        self._new_parser = new_parser
        self._parser, self._read = new_parser(), ""

    def __call__(self, reply: Reply) -> Reply:
        text = reply.whole
        if not text.startswith(self._read):
            self._parser, self._read = self._new_parser(), ""
        parser = self._parser
        parser.feed(text[len(self._read) :])
        self._read = text
        if reply.finish_reason:
            parser.finish()
            self._parser, self._read = self._new_parser(), ""
        return reply.with_fields(parsed=parser.parsed)


class Engine(ABC):
    """A model that writes replies. A plug-in needs only `stream`."""

    name: str = "custom"
    model: str = ""
    revision: str | None = None
    base_model: str | None = None
    """The model that it is a fine-tune of, where that is known."""
    weight_bytes: int = 0
    """The memory that closing it would free, apart from caches."""
    precision: str = ""
    context: int | None = None
    """The most tokens that a prompt and its reply may take together, where that is known."""
    defaults: Sampling = Sampling()
    system_prompt: str | None = None
    """The one that new chats start with. `stream` doesn't add it."""
    open_defaults: frozenset[str] = frozenset()
    """`Sampling` fields that, unless somebody sets them, are left to a server whose values we don't know."""
    end_tokens: frozenset[str] = frozenset()
    """The texts of the tokens that end a reply, where they are known."""
    thinks_by_default: bool = True
    """Where it supports `thinking`: whether that is on when nobody says."""
    supports: frozenset[str] = frozenset(SamplingDefaults.model_fields)
    """The `Sampling` fields it honours, and its `ABILITIES`."""

    @cached_property
    def why_no_pictures(self) -> str:
        """What a person who sends a picture is told, unless it supports `images`. An engine may set its own."""
        return f"The {self.name} engine can't see pictures."

    def check_pictures(self, chat: Conversation | None) -> None:
        """Refuse a chat with pictures, unless the model can see them."""
        if chat and "images" not in self.supports and chat.images:
            raise InvalidRequest(self.why_no_pictures, "messages")

    @abstractmethod
    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[str, None, None]:
        """Yield the whole text so far, again and again, as `Reply` or as plain strings. Closing it cancels the work."""

    def replies(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[Reply, None, None]:
        """`stream`, evened out for callers: each item is a parsed `Reply`, and the last has a `finish_reason`."""
        sampling, chat = (sampling or Sampling()).over(self.defaults), as_conversation(prompt)
        self.check_pictures(chat)
        if chat and chat.tool_choice and self._forces_calls_by_schema():
            sampling = chat.held_to_tools(sampling)
        texts = self.stream(prompt, sampling, visitor=visitor)
        if isinstance(texts, str):
            raise EngineError(f"The {self.name} engine's stream must yield its text, not return it.")
        parse = _CumulativeParser(chat.reply_parser if chat else ReplyParser)
        reply = Reply()
        try:
            for text in texts:
                reply = text if isinstance(text, Reply) else Reply(text)
                yield reply if "parsed" in vars(reply) else parse(reply)
        finally:
            if isinstance(texts, Generator):
                texts.close()
        if reply.finish_reason is None:
            last = reply.with_fields(finish_reason="stop")
            yield last if "parsed" in vars(last) else parse(last)

    def _forces_calls_by_schema(self) -> bool:
        return "tool_choice" not in self.supports and "response_format" in self.supports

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

    def astreams(
        self, jobs: Sequence[Job], *, visitor: Visitor, rest: Callable[[], float]
    ) -> list[AsyncGenerator[Reply, None]]:
        """`astream` for jobs that start and are cancelled together, as Compare's sides are. The first is this engine's."""
        return [engine.astream(prompt, sampling, visitor=visitor, rest=rest) for engine, prompt, sampling in jobs]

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

    def fingerprint(self) -> str:
        """Changes with whatever, besides the prompt and the sampling, decides an answer."""
        source = getattr(sys.modules[type(self).__module__], "__file__", None)
        return digest(self.name, self.model, self.revision, self.context, source and checksum(Path(source)))

    def close(self) -> None:  # noqa: B027 - most engines hold nothing
        """End every open stream and free the model."""


def generate_concurrently(engine: Engine, prompts: Iterable[Prompt], sampling: Sampling | None) -> list[Reply]:
    """`generate_batch` for an engine that passes its work on to one that may batch it."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda prompt: engine.generate(prompt, sampling), as_batch(prompts)))
