"""An engine whose model is loaded when it is used."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Future

from .catalog import Listed
from .contract import FACTS, HEARTBEAT_SECONDS, Engine, Prompt, Rendered, Visitor, generate_concurrently
from .errors import ChatspaceError, LoadError
from .reply import Reply
from .residents import Resident, Residents
from .sampling import Sampling

log = logging.getLogger("chatspace")

SECONDS_BETWEEN_TRIES = 20
"""At a model that failed to load."""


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

    def _forces_calls_by_schema(self) -> bool:
        return False  # the inner engine does

    def generate_batch(self, prompts: Iterable[Prompt], sampling: Sampling | None = None) -> list[Reply]:
        return generate_concurrently(self, prompts, sampling)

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
