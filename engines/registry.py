"""The models of one server or command, by name. Each is loaded when it is first needed."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator, Hashable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from .catalog import Listed
from .contract import FACTS, HEARTBEAT_SECONDS, Engine, Prompt, Rendered, Visitor
from .errors import ChatspaceError, LoadError, NotFound
from .loading import Host, open_engine
from .options import Report
from .reply import Reply
from .residents import Resident, Residents
from .sampling import Sampling
from .system import machine
from .system.turns import Turns

log = logging.getLogger("chatspace")

SHARE_OF_MEMORY = 0.6
"""For weights, by default. The rest is for chats' caches."""
SECONDS_BETWEEN_TRIES = 20
"""At a model that failed to load."""


class _SharedHost(Host):
    """For opening one model. It keeps a hold on the weights that this model runs on."""

    shares = True

    def __init__(self, residents: Residents, turns: Turns) -> None:
        self._residents, self.turns = residents, turns
        self.held: Resident | None = None

    def weights(self, key: Hashable, size: int, start: Callable[[], Any]) -> Any:
        self.held = self._residents.load(key, size, start)
        return self.held.engine

    def let_go(self, engine: Engine | None = None) -> None:
        if self.held:
            self._residents.release(self.held)
            self.held = None


class OnDemand(Engine):
    """A model that may have to make way for others, and comes back when it is used. Its facts stay known."""

    def __init__(self, listed: Listed, open_it: Callable[[], Resident], residents: Residents) -> None:
        self.model, self.known = listed.name, False
        self._open_it, self._residents = open_it, residents
        self._opening = threading.Lock()
        self._failure, self._failed_at = "", -math.inf

    def load(self) -> Engine:
        """On this thread. The engine itself is returned, and may leave again at any time."""
        resident = self._take()
        self._residents.release(resident)
        return resident.engine

    def _take(self) -> Resident:
        with self._opening:
            if resident := self._residents.take(self.model):
                return resident
            if time.monotonic() < self._failed_at + SECONDS_BETWEEN_TRIES:
                raise LoadError(self._failure)
            try:
                resident = self._open_it()
            except Exception as error:
                cause = error if isinstance(error, ChatspaceError) else f"{type(error).__name__}: {error}"
                self._failure, self._failed_at = f"{self.model} couldn't be loaded. {cause}", time.monotonic()
                log.error("%s", self._failure, exc_info=not isinstance(error, ChatspaceError))
                raise LoadError(self._failure) from None
            if not self.known:
                vars(self).update({name: getattr(resident.engine, name) for name in FACTS})
                self.known = True
            return resident

    @contextlib.contextmanager
    def taken(self) -> Iterator["Future[Resident]"]:
        """It stays in memory until the block ends. A load is not given up with the caller that began it."""
        future = Future[Resident]()
        future.set_running_or_notify_cancel()

        def take() -> None:
            try:
                future.set_result(self._take())
            except ChatspaceError as error:
                future.set_exception(error)

        def release(done: "Future[Resident]") -> None:
            if not done.exception():
                self._residents.release(done.result())

        if self.known and (resident := self._residents.take(self.model)):
            future.set_result(resident)
        else:
            threading.Thread(target=take, name="chatspace-load", daemon=True).start()
        try:
            yield future
        finally:
            future.add_done_callback(release)

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[Reply, None, None]:
        with self.taken() as future:
            while not futures.wait([future], HEARTBEAT_SECONDS).done:
                yield Reply(waiting_for="the model to load")
            sampling = (sampling or Sampling()).over(self.defaults)
            yield from future.result().engine.replies(prompt, sampling, visitor=visitor)

    async def astream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        visitor: Visitor | None = None,
        rest: Callable[[], float] = lambda: 0.0,
    ) -> AsyncGenerator[Reply, None]:
        with self.taken() as future:
            engine = (await asyncio.wrap_future(future)).engine
            sampling = (sampling or Sampling()).over(self.defaults)
            async with contextlib.aclosing(engine.astream(prompt, sampling, visitor=visitor, rest=rest)) as replies:
                async for reply in replies:
                    yield reply

    def render(self, prompt: Prompt, sampling: Sampling | None = None) -> Rendered:
        with self.taken() as future:
            return future.result().engine.render(prompt, sampling)

    def count_tokens(self, text: str) -> int | None:
        """No model is loaded just for this."""
        if not (resident := self._residents.take(self.model)):
            return None
        try:
            return resident.engine.count_tokens(text)
        finally:
            self._residents.release(resident)

    def fingerprint(self) -> str:
        with self.taken() as future:
            return future.result().engine.fingerprint()


class Registry:
    """With one model, or with engines that are already loaded, `get` gives the engines themselves."""

    def __init__(self, engines: Sequence[Engine], default: str | None = None, residents: Residents | None = None):
        self._engines = {engine.model: engine for engine in engines}
        if len(self._engines) < len(engines):
            raise LoadError("Two engines have the same name: give each its own, in its attribute `model`.")
        self.names, self._residents = list(self._engines), residents
        self.default = default or self.names[0]

    @classmethod
    def open(
        cls, models: Sequence[Listed], defaults: Sampling, report: Report, megabytes: float | None = None
    ) -> "Registry":
        """A lone model is loaded at once. `megabytes` is for the weights of all that are in memory together."""

        def open_one(listed: Listed, host: Host | None = None) -> Engine:
            engine = open_engine(listed.options, defaults, report, host)
            if host or listed.name != listed.options.model:
                engine.model = listed.name
            return engine

        if len(models) == 1:
            return cls([open_one(models[0])])
        residents = Residents(megabytes * 2**20 if megabytes else SHARE_OF_MEMORY * machine.memory_for_models())
        turns = Turns()

        def on_demand(listed: Listed) -> OnDemand:
            def open_it() -> Resident:
                host = _SharedHost(residents, turns)
                try:
                    return residents.add(listed.name, open_one(listed, host), host.held)
                except BaseException:
                    host.let_go()
                    raise

            return OnDemand(listed, open_it, residents)

        default = next(listed.name for listed in models if listed.is_default)
        return cls(list(map(on_demand, models)), default, residents)

    @property
    def several(self) -> bool:
        return len(self.names) > 1

    def find(self, name: str | None) -> str:
        """With one model, any name stands for it."""
        if not name or not self.several:
            return self.default
        if name not in self._engines:
            raise NotFound(f"There is no model {name[:200]} here. Use one of: {', '.join(self.names)}.", "model")
        return name

    def known(self, name: str | None) -> Engine | None:
        """Its engine, if it has been loaded before."""
        engine = self._engines[self.find(name)]
        return None if isinstance(engine, OnDemand) and not engine.known else engine

    def get(self, name: str | None = None) -> Engine:
        """The first time, this waits for it to load."""
        engine = self._engines[self.find(name)]
        if isinstance(engine, OnDemand) and not engine.known:
            engine.load()
        return engine

    async def aget(self, name: str | None) -> Engine:
        engine = self._engines[self.find(name)]
        if isinstance(engine, OnDemand) and not engine.known:
            with engine.taken() as future:
                await asyncio.wrap_future(future)
        return engine

    def all_loaded(self) -> list[Engine]:
        """The engines themselves, for a registry whose budget holds them all."""
        return [engine.load() if isinstance(engine, OnDemand) else engine for engine in self._engines.values()]

    def other_than(self, name: str) -> str:
        """What it is first compared with: its base if that is served, or else the first of the others."""
        engine = self.known(name)
        if engine and engine.base_model in self._engines:
            return str(engine.base_model)
        return next((other for other in self.names if other != name), name)

    def close(self) -> None:
        if self._residents:
            self._residents.close()
        for engine in self._engines.values():
            engine.close()
