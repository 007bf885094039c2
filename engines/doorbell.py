"""Telling a coroutine that a reply has changed, no more often than it wants to hear."""

import asyncio
import contextlib

from engines.reply import Reply


class Doorbell:
    """While the reader rests, a change costs the writer one assignment, and the event loop sleeps on."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung = asyncio.Event()
        self._changed = False
        self._listening = False
        self._begun = False

    def ring(self, reply: Reply | None = None) -> None:
        """From any thread. The first text, the last reply and the end of the stream (`None`) cut a rest short."""
        self._changed = True
        urgent = reply is None or reply.finish_reason or (reply and not self._begun)
        self._begun = self._begun or bool(reply)
        if urgent or self._listening:
            self._listening = False
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._rung.set)

    async def wait(self, rest: float) -> None:
        if rest:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rest):
                    await self._rung.wait()
        self._listening = True
        while not self._changed:
            await self._rung.wait()
            self._rung.clear()
            self._listening = True
        self._rung.clear()
        self._changed = self._listening = False
