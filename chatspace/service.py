"""The one way from the page and the API to the engine."""

import contextlib
import ipaddress
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field

from starlette.requests import HTTPConnection

from chatspace import limits
from chatspace.documents.folder import Documents
from chatspace.engines import (
    Busy,
    ChatspaceError,
    Conversation,
    Engine,
    EngineError,
    EngineOptions,
    InvalidRequest,
    LoadError,
    NotReady,
    Prompt,
    Reply,
    Report,
    Sampling,
    Visitor,
    adopt_engine,
    as_conversation,
    digest,
    open_engine,
)
from chatspace.memory_budget import MemoryBudget
from chatspace.metrics import Metrics
from chatspace.settings import Settings
from chatspace.tools.loop import ToolLoop
from chatspace.tools.toolbox import Toolbox

log = logging.getLogger("chatspace")

CLOSING = "The server is shutting down. Try again shortly."


@dataclass(frozen=True)
class Pace:
    """Updates cost the CPU that the model needs, so open streams share a budget of them."""

    alone: float
    """Updates a second for one stream."""
    shared: float
    """Updates a second for all streams together."""


@dataclass(eq=False)
class _Open:
    visitor: Visitor
    reply: Reply = field(default_factory=Reply)


class Service:
    """Holds the engine, loads it, and applies the server's limits to every request."""

    def __init__(self, settings: Settings, engine: Engine | None = None) -> None:
        self.settings = settings
        self.status = "Starting"
        self.failure: ChatspaceError | None = None
        self.raises_failure = False
        """Whoever launched it waits, and will raise `failure`. Otherwise that is logged."""
        self.metrics = Metrics()
        self.memory = MemoryBudget()
        self._owns_engine = engine is None
        self._engine = engine and adopt_engine(engine, settings.engine_options(), settings.sampling_defaults())
        self.documents = Documents(settings.documents) if settings.documents else None
        self.toolbox = Toolbox.of(settings)
        self._open: set[_Open] = set()
        self.closing = False
        self.metrics.queued.set_function(lambda: sum(bool(one.reply.queue_position) for one in self._open))
        self.metrics.running.set_function(lambda: sum(not one.reply.queue_position for one in self._open))

    @property
    def ready(self) -> bool:
        return self._engine is not None and not self.closing

    @property
    def takes_pictures(self) -> bool:
        return self.ready and "images" in self.engine.supports and not self.settings.lock

    def check_takes_pictures(self) -> None:
        """Before any work is spent on one."""
        if self.settings.lock:
            raise InvalidRequest("This demo doesn't take pictures.", "messages")
        if "images" not in self.engine.supports:
            raise InvalidRequest(self.engine.why_no_pictures, "messages")

    @property
    def open_replies(self) -> int:
        return len(self._open)

    @property
    def engine(self) -> Engine:
        if self.failure:
            raise NotReady(self.status)
        if self._engine is None or self.closing:
            raise NotReady(CLOSING if self.closing else f"The model isn't ready yet. {self.status}.")
        return self._engine

    def load(self, opener: Callable[[EngineOptions, Sampling, Report], Engine] = open_engine) -> None:
        """Sets `failure` instead of raising."""
        try:
            self._engine = opener(self.settings.engine_options(), self.settings.sampling_defaults(), self._report)
        except ChatspaceError as error:
            self.failure = error
        except Exception as error:
            log.exception("Loading failed")
            self.failure = LoadError(f"Loading failed with {type(error).__name__}: {error}")
        if self.failure:
            self.status = f"The model couldn't be loaded. {self.failure}"
            if not self.raises_failure:
                log.error("%s", self.failure)

    def load_in_background(self) -> None:
        if self._engine is None:
            threading.Thread(target=self.load, name="chatspace-load", daemon=True).start()

    def _report(self, status: str) -> None:
        self.status = status
        log.info("%s", status)

    def close(self) -> None:
        """End the open streams, and refuse new ones."""
        self.closing = True
        if not self.failure:
            self.status = "Shutting down"
        if self._engine and self._owns_engine:
            self._engine.close()
        self.toolbox.close()

    @staticmethod
    def visitor(request: HTTPConnection, *keys: str | None, anonymous: bool = False) -> Visitor:
        """Who sent `request`. `keys` tell apart the people behind one address, unless it is `anonymous`."""
        address = request.client.host if request.client else ""
        with contextlib.suppress(ValueError):
            ip = ipaddress.IPv6Address(address)  # one household has a whole /64
            address = str(ip.ipv4_mapped or ipaddress.IPv6Network((ip, 64), strict=False))
        return Visitor(address, digest(keys), anonymous)

    def check(self, prompt: Prompt, sampling: Sampling) -> None:
        """Refuse what is over a limit, or what the engine would silently ignore."""
        engine = self.engine
        limits.check(prompt, sampling.over(engine.defaults))
        asked = {name: name for name, value in sampling.given().items() if value != getattr(engine.defaults, name)}
        if not (chat := as_conversation(prompt)):
            asked["completion" if isinstance(prompt, str) else "token_ids"] = "prompt"
        else:
            engine.check_pictures(chat)
            if chat.begun:
                asked["continue"] = "messages"
            if chat.tool_choice and "response_format" not in engine.supports:
                asked["tool_choice"] = "tool_choice"
        for ability in asked.keys() - engine.supports:
            raise InvalidRequest(f"The {engine.name} engine doesn't support {ability}.", asked[ability])

    def _admit(self, visitor: Visitor) -> _Open:
        others = [one.visitor for one in self._open]
        if (
            len(others) >= limits.OPEN_REPLIES
            or sum(other.address == visitor.address for other in others) >= limits.OPEN_REPLIES_PER_ADDRESS
            or others.count(visitor) >= limits.OPEN_REPLIES_PER_VISITOR
        ):
            self.metrics.requests.labels("busy").inc()
            raise Busy("Too many requests are waiting. Try again shortly.")
        self._open.add(entry := _Open(visitor))
        return entry

    def stream(self, prompt: Prompt, sampling: Sampling, visitor: Visitor, pace: Pace) -> AsyncGenerator[Reply, None]:
        """The engine's replies to a request that has passed `check`. Close it to cancel the work."""
        return self.streams([(prompt, sampling)], visitor, pace)[0]

    def streams(
        self, requests: Sequence[tuple[Prompt, Sampling]], visitor: Visitor, pace: Pace
    ) -> list[AsyncGenerator[Reply, None]]:
        """`stream` for requests that start together and are cancelled together."""

        def rest() -> float:
            return max(1 / pace.alone, min(len(self._open) / pace.shared, 2))

        engine = self.engine
        clamped = [(prompt, limits.clamped(sampling, engine.defaults)) for prompt, sampling in requests]
        return [self._counted(replies, visitor) for replies in engine.astreams(clamped, visitor=visitor, rest=rest)]

    def with_tools(self, prompt: Prompt) -> Prompt:
        """What the model is first given in one of `turns`."""
        return (
            self.toolbox.offered(prompt, self.engine) if self.toolbox and isinstance(prompt, Conversation) else prompt
        )

    def turns(
        self, requests: Sequence[tuple[Prompt, Sampling]], visitor: Visitor, pace: Pace
    ) -> list[AsyncGenerator[Reply, None]]:
        """`streams` for a person's chat, in which the model may call the owner's tools."""

        def turn(prompt: Prompt, sampling: Sampling, first: AsyncGenerator[Reply, None]) -> AsyncGenerator[Reply, None]:
            def write(chat: Conversation) -> AsyncGenerator[Reply, None]:
                self.check(chat, sampling)
                return self.stream(chat, sampling, visitor, pace)

            if not (self.toolbox and isinstance(prompt, Conversation)):
                return first
            return ToolLoop(self.toolbox, self.engine, prompt).areplies(first, write)

        firsts = self.streams([(self.with_tools(prompt), sampling) for prompt, sampling in requests], visitor, pace)
        return [turn(*request, first) for request, first in zip(requests, firsts, strict=True)]

    async def _counted(self, replies: AsyncGenerator[Reply, None], visitor: Visitor) -> AsyncGenerator[Reply, None]:
        entry, outcome = self._admit(visitor), "cancelled"
        try:
            async with contextlib.aclosing(replies):
                async for entry.reply in replies:
                    yield entry.reply
                    if self.closing:
                        raise NotReady(CLOSING)
        except Exception as error:
            outcome = "invalid" if isinstance(error, InvalidRequest) else "error"
            if self.closing:
                raise NotReady(CLOSING) from None
            if isinstance(error, ChatspaceError):
                raise
            log.exception("The engine failed")
            raise EngineError(f"The engine failed with {type(error).__name__}. The server's log has more.") from None
        finally:
            self._open.remove(entry)
            self.metrics.record(entry.reply, entry.reply.finish_reason or outcome)
