"""A tool, wherever it runs."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from typing import Any

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    start: Callable[[Arguments], Future[str]]
    """Never blocks, and the future never raises: a failure is a result too. Cancelling it stops what can be stopped."""
    asks_first: bool = False

    @property
    def described(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@cache
def _event_loop(name: str) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"chatspace-{name}", daemon=True).start()
    return loop


_starting = threading.Lock()


def in_background[T](name: str, work: Coroutine[Any, Any, T]) -> Future[T]:
    """Each name has an event loop of its own, so work that blocks its loop holds up neither the server nor others."""
    with _starting:
        return asyncio.run_coroutine_threadsafe(work, _event_loop(name))
