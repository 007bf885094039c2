"""Slow work for a visitor runs on threads, so many at once, so that it holds up neither the event loop nor others."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary


class Lane:
    """Each kind of work has threads of its own, and one address can take only some of them."""

    def __init__(self, name: str, threads: int, per_address: int) -> None:
        self._pool = ThreadPoolExecutor(threads, f"chatspace-{name}")
        self._per_address = per_address
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run[T](self, address: str, work: Callable[..., T], *args: Any) -> T:
        turn = self._turns.setdefault(address, asyncio.Semaphore(self._per_address))
        await turn.acquire()
        running = asyncio.wrap_future(self._pool.submit(work, *args))

        def give_turn_back(_: object) -> None:
            turn.release()
            running.exception()  # counts as seen, should the visitor have left

        running.add_done_callback(give_turn_back)  # so leaving doesn't give it back before the thread is free
        return await asyncio.shield(running)
