"""Which models are in memory: those in use, and as many of the others as one budget holds."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from .contract import Engine
from .errors import NotReady


@dataclass(eq=False)
class Resident:
    engine: Engine
    parent: "Resident | None" = None
    """The one whose weights it runs on."""
    users: int = 0
    draining: bool = False
    """Its room is wanted, so it takes no new users."""

    @property
    def with_parent(self) -> list["Resident"]:
        return [self, self.parent] if self.parent else [self]


class Residents:
    """Whoever is given a resident uses it until they `release` it. The least recently used idle one leaves first."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._by_key: OrderedDict[Hashable, Resident] = OrderedDict()  # the least recently used first
        self._sizes: dict[Hashable, int] = {}
        self._changed, self._loading = threading.Condition(), threading.Lock()
        self._closed = False

    def take(self, key: Hashable) -> Resident | None:
        with self._changed:
            resident = self._by_key.get(key)
            if resident is None or any(one.draining for one in resident.with_parent):
                return None
            for one in resident.with_parent:
                one.users += 1
            return resident

    def release(self, resident: Resident) -> None:
        with self._changed:
            for one in resident.with_parent:
                one.users -= 1
                for key in [key for key, other in self._by_key.items() if other is one]:
                    self._by_key.move_to_end(key)
            self._changed.notify_all()

    def load(self, key: Hashable, guess: int, start: Callable[[], Engine]) -> Resident:
        """Waits for room. `guess` stands for its size until it has been loaded once. Alone, any model fits."""
        if resident := self.take(key):
            return resident
        with self._loading:
            if resident := self.take(key):
                return resident
            self._make_room(self._sizes.get(key, guess), wait=True)
            return self.add(key, start())

    def add(self, key: Hashable, engine: Engine, parent: Resident | None = None) -> Resident:
        """The caller's use of `parent` becomes part of its use of the result."""
        with self._changed:
            self._by_key[key] = resident = Resident(engine, parent, users=1)
            self._sizes[key] = engine.weight_bytes
            is_late = self._closed
        if is_late:
            self.close()
            raise NotReady("The server is shutting down.")
        self._make_room(0, wait=False)
        return resident

    def _make_room(self, size: int, wait: bool) -> None:
        evicted = []
        with self._changed:
            while not self._closed:
                holding = [one for one in self._by_key.values() if one.engine.weight_bytes]
                if not holding or size + sum(one.engine.weight_bytes for one in holding) <= self._budget:
                    break
                if idle := [one for one in holding if not one.users]:
                    self._remove(idle[0])
                    evicted.append(idle[0])
                elif wait:
                    if not any(one.draining for one in holding):  # or a popular model would never make way
                        (holding[0].parent or holding[0]).draining = True
                    self._changed.wait()
                else:
                    break
            if wait:
                for one in self._by_key.values():
                    one.draining = False
        _close(evicted)

    def _remove(self, resident: Resident) -> None:
        for key in [key for key, one in self._by_key.items() if resident in one.with_parent]:
            del self._by_key[key]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            evicted = list(self._by_key.values())
            self._by_key.clear()
            self._changed.notify_all()
        _close(evicted)


def _close(evicted: list[Resident]) -> None:
    """Without the lock, since it waits for the model's thread."""
    for resident in evicted:
        if not resident.parent:
            resident.engine.close()
