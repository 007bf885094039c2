"""A reply belongs to a run, not to a connection: it is started, followed any number of times, and cancelled."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncGenerator, Awaitable, Callable

from chatspace import limits
from chatspace.engines import Busy, NotFound
from chatspace.memory_budget import Hold

UNREAD_SECONDS = 120
"""How long a run goes on with nobody following it."""
KEPT_SECONDS = 600
"""How long its end waits to be fetched."""
PULSE_SECONDS = 1
"""A follower hears something this often, so that it can tell a dead connection."""
MOST_FOLLOWERS = 3


class Run[S]:
    """The work changes `state` and calls `publish`. Only the latest state counts, so catching up costs nothing."""

    def __init__(self, state: S, hold: Hold) -> None:
        self.state, self.hold = state, hold
        self.cancelled = self.done = False
        self.wake = asyncio.Event()
        """For the work to wait on. It is set when the run is cancelled."""
        self._followers: list[asyncio.Event] = []
        self._unread = asyncio.get_running_loop().call_later(UNREAD_SECONDS, self.cancel)

    def publish(self) -> None:
        for changed in self._followers:
            changed.set()

    def cancel(self) -> None:
        self.cancelled = True
        self.wake.set()

    def end(self) -> None:
        self.done = True
        self._unread.cancel()
        self.publish()

    async def follow(self) -> AsyncGenerator[bool, None]:
        """Yields whether the run is done: now, after each change, and at each pulse. Old followers make way for new."""
        changed = asyncio.Event()
        self._followers = [*self._followers, changed][-MOST_FOLLOWERS:]
        self._unread.cancel()
        try:
            while changed in self._followers:
                changed.clear()
                yield (done := self.done)
                if done:
                    return
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PULSE_SECONDS):
                        await changed.wait()
        finally:
            self._followers = [other for other in self._followers if other is not changed]
            if not self._followers and not self.done:
                self._unread.cancel()
                self._unread = asyncio.get_running_loop().call_later(UNREAD_SECONDS, self.cancel)


class Runs[S]:
    """Used only on the event loop. A run's key is a secret that its owner made up, since an address can change."""

    def __init__(self) -> None:
        self._runs: dict[str, Run[S]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._cancelled_early: OrderedDict[str, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._runs)

    def start(self, key: str, state: S, hold: Hold, work: Callable[[Run[S]], Awaitable[None]]) -> Run[S]:
        """A start that is sent again, because its answer was lost, gets the run that it began."""
        if key not in self._runs:
            if len(self._runs) >= limits.KEPT_RUNS:
                raise Busy("Too many replies are waiting. Try again shortly.")
            self._runs[key] = run = Run(state, hold.take_over(limits.ANSWER_BYTES))
            if key in self._cancelled_early:
                run.cancel()
            self._tasks[key] = asyncio.create_task(self._keep(key, run, work))
        return self._runs[key]

    async def _keep(self, key: str, run: Run[S], work: Callable[[Run[S]], Awaitable[None]]) -> None:
        try:
            try:
                await work(run)
            finally:
                run.end()
            await asyncio.sleep(KEPT_SECONDS)
        finally:
            del self._runs[key], self._tasks[key]
            run.hold.release()

    def get(self, key: str) -> Run[S]:
        if key not in self._runs:
            raise NotFound("The server no longer has this reply.")
        return self._runs[key]

    def cancel(self, key: str) -> None:
        """It may overtake the start that it is meant for."""
        if key in self._runs:
            return self._runs[key].cancel()
        self._cancelled_early[key] = None
        if len(self._cancelled_early) > limits.KEPT_RUNS:
            self._cancelled_early.popitem(last=False)

    def forget(self, key: str) -> None:
        """Its owner has its end."""
        if key in self._runs and self._runs[key].done:
            self._tasks[key].cancel()
