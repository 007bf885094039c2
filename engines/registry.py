"""The models of one server or command, by name. Each is loaded when it is first needed."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .catalog import Listed
from .contract import Engine
from .errors import LoadError, NotFound
from .loading import open_engine
from .local_models import Host
from .on_demand import OnDemand
from .options import Report
from .residents import Resident, Residents
from .sampling import Sampling
from .system import machine
from .system.fifo_lock import FifoLock

SHARE_OF_MEMORY = 0.6
"""For weights, by default. The rest is for chats' caches."""


class _SharedHost(Host):
    """For opening one model. It keeps a hold on the weights that this model runs on."""

    shares = True

    def __init__(self, residents: Residents, turns: FifoLock) -> None:
        self._residents, self.turns = residents, turns
        self.held: Resident | None = None

    def weights(self, key: Hashable, size: int, start: Callable[[], Any]) -> Any:
        self.held = self._residents.load(key, size, start)
        return self.held.engine

    def let_go(self, engine: Engine | None = None) -> None:
        if self.held:
            self._residents.release(self.held)
            self.held = None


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
        turns = FifoLock()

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
