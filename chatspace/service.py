"""The one way from the page and the API to the models."""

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
    InvalidRequest,
    Job,
    Listed,
    LoadError,
    NotReady,
    Registry,
    Reply,
    Report,
    Sampling,
    Visitor,
    adopt_engine,
    as_conversation,
    digest,
)
from chatspace.hosting.space import check_hardware
from chatspace.memory_budget import MemoryBudget
from chatspace.metrics import Metrics
from chatspace.settings import Settings
from chatspace.tools.loop import ToolLoop
from chatspace.tools.toolbox import Toolbox

log = logging.getLogger("chatspace")

CLOSING = "The server is shutting down. Try again shortly."
NO_RIVAL = "--arena needs two models or more: give --model again, or a training run's folder."

Opener = Callable[[Sequence[Listed], Sampling, Report, float | None], Registry]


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
    """Holds the models, loads them, and applies the server's limits to every request."""

    def __init__(self, settings: Settings, engines: Engine | Sequence[Engine] | None = None) -> None:
        self.settings = settings
        self.status = "Starting"
        self.failure: ChatspaceError | None = None
        self.raises_failure = False
        """Whoever launched it waits, and will raise `failure`. Otherwise that is logged."""
        self.metrics = Metrics()
        self.memory = MemoryBudget()
        self.listed = settings.models()
        for listed in self.listed:
            check_hardware(listed.options)
        self._owns_models = engines is None
        self._models = None if engines is None else self._adopted([engines] if isinstance(engines, Engine) else engines)
        if settings.arena and len(self.names) < 2:
            raise InvalidRequest(NO_RIVAL)
        self.documents = Documents(settings.documents) if settings.documents else None
        self.toolbox = Toolbox.of(settings)
        self._open: set[_Open] = set()
        self.closing = False
        self.metrics.queued.set_function(lambda: sum(bool(one.reply.queue_position) for one in self._open))
        self.metrics.running.set_function(lambda: sum(not one.reply.queue_position for one in self._open))

    def _adopted(self, engines: Sequence[Engine]) -> Registry:
        if len(self.listed) > 1 or not engines or not all(isinstance(engine, Engine) for engine in engines):
            raise InvalidRequest("Give either models by name in model=, or a list of loaded engines in engine=.")
        options, defaults = self.listed[0].options, self.settings.sampling_defaults()
        return Registry([adopt_engine(engine, options, defaults) for engine in engines])

    @property
    def ready(self) -> bool:
        return self._models is not None and not self.closing

    @property
    def names(self) -> list[str]:
        """Of the models, also before they are ready."""
        return self._models.names if self._models else [listed.name for listed in self.listed]

    @property
    def default(self) -> str:
        return self._models.default if self._models else next(one.name for one in self.listed if one.is_default)

    @property
    def takes_pictures(self) -> bool:
        """Some model can see, or may turn out to."""
        if not self.ready or self.settings.lock:
            return False
        return any(engine is None or "images" in engine.supports for engine in map(self.models.known, self.names))

    def check_takes_pictures(self) -> None:
        """Before any work is spent on one."""
        if self.settings.lock:
            raise InvalidRequest("This demo doesn't take pictures.", "messages")
        if not self.takes_pictures:
            raise InvalidRequest(self.engine.why_no_pictures, "messages")

    def why_no_pictures(self, engine: Engine) -> str:
        """Of several models, it says which."""
        return f"{engine.model}: {engine.why_no_pictures}" if self.models.several else engine.why_no_pictures

    @property
    def open_replies(self) -> int:
        return len(self._open)

    @property
    def models(self) -> Registry:
        if self.failure:
            raise NotReady(self.status)
        if self._models is None or self.closing:
            raise NotReady(CLOSING if self.closing else f"The model isn't ready yet. {self.status}.")
        return self._models

    @property
    def engine(self) -> Engine:
        """The default model's."""
        return self.models.get()

    def known_engine(self, name: str) -> Engine | None:
        """For what a model can do. The default stands in for one that has never been loaded."""
        return (self.models.known(name) or self.engine) if self.ready else None

    def load(self, opener: Opener = Registry.open) -> None:
        """The default model, that is. Sets `failure` instead of raising."""
        try:
            models = opener(self.listed, self.settings.sampling_defaults(), self._report, self.settings.model_memory)
            models.get()
            self._models = models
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
        if self._models is None:
            threading.Thread(target=self.load, name="chatspace-load", daemon=True).start()

    def _report(self, status: str) -> None:
        self.status = status
        log.info("%s", status)

    def close(self) -> None:
        """End the open streams, and refuse new ones."""
        self.closing = True
        if not self.failure:
            self.status = "Shutting down"
        if self._models and self._owns_models:
            self._models.close()
        self.toolbox.close()

    @staticmethod
    def visitor(request: HTTPConnection, *keys: str | None, anonymous: bool = False) -> Visitor:
        """Who sent `request`. `keys` tell apart the people behind one address, unless it is `anonymous`."""
        address = request.client.host if request.client else ""
        with contextlib.suppress(ValueError):
            ip = ipaddress.IPv6Address(address)  # one household has a whole /64
            address = str(ip.ipv4_mapped or ipaddress.IPv6Network((ip, 64), strict=False))
        return Visitor(address, digest(keys), anonymous)

    def check(self, job: Job) -> None:
        """Refuse what is over a limit, or what the engine would silently ignore."""
        engine, prompt, sampling = job
        limits.check(prompt, sampling.over(engine.defaults))
        asked = {name: name for name, value in sampling.given().items() if value != getattr(engine.defaults, name)}
        if not (chat := as_conversation(prompt)):
            asked["completion" if isinstance(prompt, str) else "token_ids"] = "prompt"
        else:
            if chat.images and "images" not in engine.supports:
                raise InvalidRequest(self.why_no_pictures(engine), "messages")
            if chat.begun:
                asked["continue"] = "messages"
            if chat.tool_choice and "response_format" not in engine.supports:
                asked["tool_choice"] = "tool_choice"
        if lacking := sorted(asked.keys() - engine.supports):
            raise InvalidRequest(f"The {engine.name} engine doesn't support {lacking[0]}.", asked[lacking[0]])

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

    def stream(self, job: Job, visitor: Visitor, pace: Pace) -> AsyncGenerator[Reply, None]:
        """The replies to a job that has passed `check`. Close it to cancel the work."""
        return self.streams([job], visitor, pace)[0]

    def streams(self, jobs: Sequence[Job], visitor: Visitor, pace: Pace) -> list[AsyncGenerator[Reply, None]]:
        """`stream` for jobs that start together and are cancelled together."""
        clamped = [job._replace(sampling=limits.clamped(job.sampling, job.engine.defaults)) for job in jobs]
        streams = jobs[0].engine.astreams(clamped, visitor=visitor, rest=lambda: self.rest(pace))
        return [self._counted(replies, visitor) for replies in streams]

    def rest(self, pace: Pace) -> float:
        """The seconds that a stream should now leave between updates."""
        return max(1 / pace.alone, min(len(self._open) / pace.shared, 2))

    def with_tools(self, job: Job) -> Job:
        """What the model is first given in one of `turns`."""
        if self.toolbox and isinstance(job.prompt, Conversation):
            return job._replace(prompt=self.toolbox.offered(job.prompt, job.engine))
        return job

    def turns(self, jobs: Sequence[Job], visitor: Visitor, pace: Pace) -> list[AsyncGenerator[Reply, None]]:
        """`streams` for a person's chat, in which the model may call the owner's tools."""

        def turn(job: Job, first: AsyncGenerator[Reply, None]) -> AsyncGenerator[Reply, None]:
            def write(chat: Conversation) -> AsyncGenerator[Reply, None]:
                self.check(next_round := job._replace(prompt=chat))
                return self.stream(next_round, visitor, pace)

            if not (self.toolbox and isinstance(job.prompt, Conversation)):
                return first
            return ToolLoop(self.toolbox, job.engine, job.prompt).areplies(first, write)

        firsts = self.streams(list(map(self.with_tools, jobs)), visitor, pace)
        return [turn(job, first) for job, first in zip(jobs, firsts, strict=True)]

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
