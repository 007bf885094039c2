"""Following several replies at once."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import Self

from chatspace.engines import Reply


class Streams:
    """Reads each stream in a task of its own, and keeps only its latest reply: a reader who stalls costs nothing.

    Use it in a `with` block. Leaving the block cancels the work.
    """

    def __init__(self, streams: Sequence[AsyncGenerator[Reply, None]], changed: asyncio.Event | None = None) -> None:
        self._streams = streams
        self._latest: dict[int, Reply] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self.changed = changed or asyncio.Event()
        self.error: Exception | None = None

    def __enter__(self) -> Self:
        self._tasks = [asyncio.create_task(self._follow(*entry)) for entry in enumerate(self._streams)]
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()

    async def _follow(self, index: int, stream: AsyncGenerator[Reply, None]) -> None:
        try:
            async with contextlib.aclosing(stream):
                async for self._latest[index] in stream:
                    self.changed.set()
        except Exception as error:
            self.error = self.error or error
            self.changed.set()

    @property
    def replies(self) -> list[Reply]:
        return [self._latest.get(index, Reply()) for index in range(len(self._streams))]

    @property
    def accepted(self) -> bool:
        """Every stream has yielded, so none was refused."""
        return len(self._latest) == len(self._streams)

    @property
    def over(self) -> bool:
        return self.error is not None or all(reply.finish_reason for reply in self.replies)

    async def wait(self, timeout: float | None = None) -> None:
        """Until something changes."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.changed.wait()
        self.changed.clear()
