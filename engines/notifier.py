"""Telling a coroutine that a reply has changed, no more often than it wants to hear."""

import asyncio
import contextlib

from .reply import Reply


class Notifier:
    """While the reader rests, a change costs the writer one assignment, and the event loop sleeps on."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()
        self._changed = False
        self._listening = False
        self._begun = False

    def notify(self, reply: Reply | None = None) -> None:
        """From any thread. The first text, the last reply and the end of the stream (`None`) cut a rest short."""
        self._changed = True
        urgent = reply is None or reply.finish_reason or (reply.begun and not self._begun)
        self._begun = self._begun or (reply is not None and reply.begun)
        if urgent or self._listening:
            self._listening = False
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self, rest: float) -> None:
        if rest:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rest):
                    await self._event.wait()
        self._listening = True
        while not self._changed:
            await self._event.wait()
            self._event.clear()
            self._listening = True
        self._event.clear()
        self._changed = self._listening = False
