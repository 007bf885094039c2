"""What an engine yields."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from .parsing.parser import Parsed, parse
from .parts import ToolCall

FinishReason = Literal["stop", "length"]


class TokenLogprob(NamedTuple):
    """A token with its log-probability under the model itself, before any sampling setting."""

    data: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class LogprobsSoFar(Sequence[TokenLogprob]):
    """What a growing list holds now. A copy for every reply would cost more with each token."""

    def __init__(self, growing: list[TokenLogprob]) -> None:
        self._growing, self._places = growing, range(len(growing))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, where: Any) -> Any:
        if isinstance(where, slice):
            return tuple(self._growing[place] for place in self._places[where])
        return self._growing[self._places[where]]


class Reply(str):
    """All the text so far, with what is known about it."""

    finish_reason: FinishReason | None = None
    """`None` until the last reply of a stream."""
    stop_string: str | None = None
    """The stop string that ended it, where the engine knows."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    read_tokens: int = 0
    """How much of the prompt the model has read, cached tokens included."""
    picture_progress: float | None = None
    """While the prompt's new pictures are being encoded: the share of them that is done, from 0 to 1."""
    queue_position: int = 0
    """1 for the next in line; 0 once the request runs."""
    dropped_messages: int = 0
    """How many of the oldest messages after the system prompt were left out to fit the context."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    logprobs: Sequence[TokenLogprob] = ()
    prompt_logprobs: Sequence[TokenLogprob] = ()
    """Of the prompt's last tokens, once all are known. A prompt's very first token has NaN."""
    opening: str = ""
    """A reasoning marker, such as `<think>`, that the template wrote itself, so that the text starts inside it."""
    waiting_for: str = ""
    """What must come before the model can start, in words that follow "Waiting for"."""

    def __new__(cls, text: str = "", **fields: Any) -> Self:
        reply = super().__new__(cls, text)
        vars(reply).update(fields)
        return reply

    def with_fields(self, **fields: Any) -> "Reply":
        return Reply(self, **vars(self) | fields)

    @cached_property
    def parsed(self) -> Parsed:
        """Engines set this as they go. For a reply that was made by hand, it is worked out from the text."""
        return parse(self.whole)

    @property
    def reasoning(self) -> str:
        return self.parsed.reasoning

    @property
    def answer(self) -> str:
        """The text without reasoning, tool calls and their markers."""
        return self.parsed.answer

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.parsed.tool_calls

    @property
    def begun(self) -> bool:
        """The model has written something. A remote server's reasoning and calls are not in the text."""
        return bool(self or self.completion_tokens)

    @property
    def whole(self) -> str:
        """The text, once there is any, behind its `opening`."""
        return self.opening + self if self else ""

    @property
    def tokens_per_second(self) -> float:
        """The speed of writing, counted from the first token."""
        writing = self.seconds - self.first_token_seconds
        return (self.completion_tokens - 1) / writing if writing > 0 and self.completion_tokens > 1 else 0.0
