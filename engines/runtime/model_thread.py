"""The one thread that builds a back end and ever calls it."""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

from ..errors import EngineError
from ..system.exiting import interrupted_on_exit
from ..system.fifo_lock import FifoLock
from .backend import Backend
from .request import Request
from .scheduler import Scheduler

CLOSED = "The engine has been shut down."
TIDY_SECONDS = 3


class ModelThread:
    def __init__(self, build: Callable[[], Backend], turns: FifoLock | None = None) -> None:
        """Waits for `build`, and raises what it raises. Its steps take `turns` with those of other models."""
        self._turns = turns or contextlib.nullcontext()
        self._inbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._scheduler: Future[Scheduler | None] = Future()
        self._open = True
        self._lock = threading.Lock()
        built: Future[Backend] = Future()
        self._thread = threading.Thread(target=self._main, args=(build, built), name="chatspace-model", daemon=True)
        self._thread.start()
        try:
            self.backend = built.result()
        except BaseException:  # after Ctrl-C the build may still finish, and must then be freed
            self._scheduler.set_result(None)
            raise

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler.set_result(scheduler)

    def submit(self, request: Request) -> None:
        if not self._thread.is_alive() and self._open:
            raise EngineError("An engine doesn't survive a fork. Load it in the process that uses it.")
        with self._lock:
            if not self._open:
                raise EngineError(CLOSED)
            self._inbox.put(request)

    def close(self) -> None:
        with self._lock:
            self._open = False
            self._inbox.put(None)
            if not self._scheduler.done():
                self._scheduler.set_result(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _main(self, build: Callable[[], Backend], built: "Future[Backend]") -> None:
        try:
            with interrupted_on_exit():
                backend = build()
        except BaseException as error:
            return built.set_exception(error)
        built.set_result(backend)
        if scheduler := self._scheduler.result():
            self._serve(scheduler)
            scheduler.close()
            for request in scheduler.requests:
                request.fail(EngineError(CLOSED))
        if backend.sibling:
            backend.sibling.backend.close()
        backend.close()

    def _serve(self, scheduler: Scheduler) -> None:
        while True:
            while self._inbox.empty() and scheduler.prepare():
                pass
            while not scheduler.requests or not self._inbox.empty():
                try:
                    request = self._inbox.get(timeout=TIDY_SECONDS if scheduler.holds_idle_caches else None)
                except queue.Empty:
                    scheduler.tidy()
                    break
                if request is None:
                    return
                scheduler.add(request)
            if scheduler.requests:
                with self._turns:
                    scheduler.step()
