"""What a reply did before its answer."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Annotated

from pydantic import Field

from chatspace.engines import Message, Reasoning, Text, ToolCall, ToolResult

NO_RESULT = "No result: the reply was stopped first."
REFUSED = "Not run: the user didn't allow it."
REPEATED = "Not run: the same call was just made. Answer in words, with its result above."
NO_MORE_ROUNDS = "Not run: no more tools can be called for this message. Answer in words, with what you have."


@dataclass(frozen=True)
class Round:
    """A message that calls tools, and the results that have come so far, in the order of its calls."""

    parts: Annotated[
        tuple[Annotated[Reasoning | Text | ToolCall, Field(discriminator="type")], ...], Field(fail_fast=True)
    ]
    results: Annotated[tuple[str, ...], Field(fail_fast=True)] = ()

    @property
    def message(self) -> Message:
        return Message("assistant", *self.parts)

    @property
    def calls(self) -> list[tuple[ToolCall, str | None]]:
        calls = self.message.tool_calls
        return list(zip_longest(calls, self.results[: len(calls)]))

    @property
    def messages(self) -> list[Message]:
        """For the model. Templates and servers want a result for every call."""
        results = [
            Message("tool", ToolResult(NO_RESULT if result is None else result, call.id), extra={"name": call.name})
            for call, result in self.calls
        ]
        return [self.message, *results]
