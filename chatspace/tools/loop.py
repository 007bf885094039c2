"""One turn with tools: the model writes, its calls are run, and it writes again.

`_steps` is the loop. It only says what to wait for, so that it serves threads and event loops alike. Nothing is run
but a call that the engine has just written: the calls in a chat's history are only read by the model.
"""

import asyncio
import concurrent.futures
import contextlib
import json
import secrets
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from chatspace import limits
from chatspace.engines import Conversation, Engine, Message, Parsed, Reply, ToolCall
from chatspace.tokens import context_of, shortened, tokens_in
from chatspace.tools.rounds import NO_MORE_ROUNDS, REFUSED, REPEATED, Round
from chatspace.tools.toolbox import Toolbox

LEAST_RESULT_TOKENS = 64


@dataclass(frozen=True)
class Approval:
    """A call that waits for a person's yes or no."""

    call: ToolCall
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    allowed: Future[bool] = field(default_factory=Future)

    def answer(self, allowed: bool) -> None:
        with contextlib.suppress(InvalidStateError):  # the first answer counts
            self.allowed.set_result(allowed)


class TurnReply(Reply):
    """The message that is being written, after the `rounds` before it. While tools run, it is empty."""

    rounds: tuple[Round, ...] = ()
    approval: Approval | None = None


class _Wait(NamedTuple):
    future: Future[Any]
    seconds: float


class ToolLoop:
    def __init__(self, toolbox: Toolbox, engine: Engine, chat: Conversation) -> None:
        self._toolbox, self._engine, self._chat = toolbox, engine, chat
        self._rounds: tuple[Round, ...] = ()
        self._reply = Reply()
        self._approval: Approval | None = None
        self._tokens_left = context_of(engine) // 2

    def replies(self, write: Callable[[Conversation], Generator[Reply]]) -> Generator[TurnReply]:
        """Only the last has a `finish_reason`. Whoever gets one with an `approval` must answer it."""
        with contextlib.closing(self._steps()) as steps:
            for step in steps:
                if self._rounds:
                    yield self._so_far()
                if isinstance(step, _Wait):
                    concurrent.futures.wait([step.future], step.seconds)
                    continue
                with contextlib.closing(write(step)) as replies:
                    for self._reply in replies:
                        yield self._so_far()
        yield self._so_far(finished=True)

    async def areplies(
        self, first: AsyncGenerator[Reply], write: Callable[[Conversation], AsyncGenerator[Reply]]
    ) -> AsyncGenerator[TurnReply]:
        """`replies` for an event loop. `first` is the stream for the chat as the toolbox has `offered` it."""
        with contextlib.closing(self._steps()) as steps:
            for step in steps:
                if self._rounds:
                    yield self._so_far()
                if isinstance(step, _Wait):
                    await asyncio.wait([asyncio.wrap_future(step.future)], timeout=step.seconds)
                    continue
                async with contextlib.aclosing(write(step) if self._rounds else first) as replies:
                    async for self._reply in replies:
                        yield self._so_far()
        yield self._so_far(finished=True)

    def _so_far(self, finished: bool = False) -> TurnReply:
        fields = vars(self._reply) | {"finish_reason": self._reply.finish_reason if finished else None}
        return TurnReply(self._reply, **fields, rounds=self._rounds, approval=self._approval)

    def _steps(self) -> Generator[Conversation | _Wait]:
        chat, refusal = self._chat, None
        while True:
            yield self._toolbox.offered(chat, self._engine)
            reply, begun = self._reply, chat.begun or Message("assistant")
            if reply.finish_reason != "stop" or not reply.tool_calls or refusal:
                return
            calls = reply.tool_calls[: limits.CALLS_PER_ROUND]
            refusal = self._reason_to_run_none(calls)
            said = Parsed(begun.reasoning + reply.reasoning, begun.text + reply.answer, calls)
            self._rounds += (Round(tuple(said.parts)),)  # type: ignore[arg-type]  # a reply has no pictures
            self._reply = Reply("", **vars(reply) | {"parsed": Parsed(), "logprobs": ()})
            for call in calls:
                result = refusal or self._truncated((yield from self._result_of(call)))
                *earlier, last = self._rounds
                self._rounds = (*earlier, replace(last, results=(*last.results, result)))
            chat = replace(chat, messages=[*chat.finished_messages, *self._rounds[-1].messages], continue_last=False)

    def _reason_to_run_none(self, calls: Sequence[ToolCall]) -> str | None:
        """A model that is stuck makes its calls again, and they may have effects. One that failed may be tried again,
        but not one that took too long, which may still be running."""
        if len(self._rounds) >= self._toolbox.rounds:
            return NO_MORE_ROUNDS
        before = self._rounds[-1].calls if self._rounds else []
        made = [(call.name, call.arguments) for call, result in before if not str(result).startswith("Error:")]
        return REPEATED if all((call.name, call.arguments) in made for call in calls) else None

    def _result_of(self, call: ToolCall) -> Generator[_Wait, None, str]:
        if not (tool := self._toolbox.tools.get(call.name)):
            return f"Error: there is no such tool. Use one of: {', '.join(self._toolbox.tools)}."
        try:
            arguments = json.loads(call.arguments)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return "Error: the arguments must be a JSON object."
        if tool.asks_first:
            self._approval = Approval(call)
            allowed = yield from _outcome(self._approval.allowed, limits.APPROVAL_SECONDS)
            self._approval = None
            if not allowed:
                return REFUSED
        result = yield from _outcome(tool.start(arguments), self._toolbox.timeout)
        if result is None:
            return f"No result: {call.name} didn't finish within {self._toolbox.timeout:g} seconds."
        return str(result) or "The tool returned nothing."

    def _truncated(self, result: str) -> str:
        """A turn's results share half of the context, and each may take half of what is left."""
        room = max(self._tokens_left // 2, LEAST_RESULT_TOKENS)
        kept = shortened(self._engine, result[: limits.TOOL_RESULT_CHARACTERS].encode(errors="replace").decode(), room)
        self._tokens_left -= tokens_in(self._engine, kept)
        return kept if len(kept) == len(result) else f"{kept}\n[Cut off: it has {len(result):,} characters in all.]"


def _outcome(future: Future[Any], seconds: float) -> Generator[_Wait, None, Any]:
    """`None` if it takes too long."""
    try:
        yield _Wait(future, seconds)
        return future.result() if future.done() and not future.cancelled() else None
    finally:
        future.cancel()
