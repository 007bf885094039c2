"""Several replies from one generator, each followed as a stream of its own."""

import threading
from collections.abc import Generator
from typing import Any

from chatspace.engines import Engine, EngineError, Reply


class SharedCall:
    """Whichever side has seen the latest replies asks for the next. When one side is cancelled, they all are."""

    def __init__(self, call: Generator[list[Reply]]) -> None:
        self._call = call
        self._latest: list[Reply] = []
        self._error: Exception | None = None
        self._lock = threading.Lock()

    def side(self, index: int) -> Engine:
        return _Side(self, index)

    def follow(self, index: int) -> Generator[Reply]:
        seen: list[Reply] = []
        try:
            while not (seen and seen[index].finish_reason):
                seen = self._after(seen)
                yield seen[index]
        finally:
            if not (seen and seen[index].finish_reason):
                with self._lock:
                    self._call.close()

    def _after(self, seen: list[Reply]) -> list[Reply]:
        # Without the lock, so that news never waits for a side that is itself waiting for the next.
        while (latest := self._latest) == [] or latest is seen:
            if self._error:
                raise self._error
            if self._lock.acquire(timeout=0.02):
                try:
                    if self._latest is latest:
                        self._advance()
                finally:
                    self._lock.release()
        return latest

    def _advance(self) -> None:
        try:
            replies = next(self._call)
            if all(reply.finish_reason for reply in replies):
                for _ in self._call:  # so that the call ends by itself, and its worker can be used again
                    pass
            self._latest = replies
        except StopIteration:
            self._error = self._error or EngineError("The reply was cancelled with the other side of its comparison.")
        except Exception as error:
            self._error = error


class _Side(Engine):
    """Only for `Engine.astream`, which takes a stream to the event loop."""

    def __init__(self, call: SharedCall, index: int) -> None:
        self._call, self._index = call, index

    def stream(self, *_: Any, **__: Any) -> Generator[Reply]:
        return self._call.follow(self._index)
