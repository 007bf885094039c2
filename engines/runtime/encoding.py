"""Encoding pictures a slice at a time, so that other people's replies go on meanwhile."""

import logging
import threading
import time
from collections.abc import Sequence

from ..errors import ChatspaceError, EngineError
from ..prompting.pictures import Picture
from .request import Request
from .vision import Vision

log = logging.getLogger("chatspace")

SLICE_SECONDS = 0.12
PREPARING_WAIT_SECONDS = 0.02


class _Cancelled(BaseException):
    pass


class _Job:
    """A coroutine on a thread, since it has to pause deep inside a library. It only runs while `advance` waits."""

    def __init__(self, vision: Vision, picture: Picture) -> None:
        self.picture, self.progress = picture, 0.0
        self.error: Exception | None = None
        self.done = self._prepared = self._cancelled = False
        self._deadline = 0.0
        self._turn, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._work, args=[vision], name="chatspace-picture", daemon=True).start()

    def _work(self, vision: Vision) -> None:
        try:
            prepared = vision.prepare(self.picture)
            self._pause(0)
            self.picture.features = vision.encode(self.picture, prepared, self._pause)
        except _Cancelled:
            pass
        except Exception as error:
            self.error = error
        finally:
            self.done = True
            self._paused.release()

    def _pause(self, progress: float) -> None:
        self.progress = max(self.progress, progress)
        if time.monotonic() > self._deadline:
            self._paused.release()
            self._turn.acquire()
        if self._cancelled:
            raise _Cancelled

    def advance(self, wait: float | None) -> None:
        """`wait` is how long to wait for the pixels to be prepared."""
        self._prepared = self._prepared or self._paused.acquire(timeout=wait)
        if self._prepared and not self.done:
            self._deadline = time.monotonic() + SLICE_SECONDS
            self._turn.release()
            self._paused.acquire()

    def cancel(self) -> None:
        self._cancelled = True
        self.advance(wait=None)


class Encoder:
    """One picture at a time, for the request that has had fewest done."""

    def __init__(self, vision: Vision) -> None:
        self._vision = vision
        self._job: _Job | None = None

    def advance(self, requests: Sequence[Request], others_wait: bool) -> None:
        """`requests` are those with pictures to encode, the most deserving first."""
        if self._job and not any(self._job.picture in request.unencoded for request in requests):
            self.close()
        if not requests:
            return
        if not self._job:
            first = min(requests, key=lambda request: request.new_pictures - len(request.unencoded))
            self._job = _Job(self._vision, first.unencoded[0])
        job = self._job
        waiting = [request for request in requests if job.picture in request.unencoded]
        job.advance(0 if others_wait else PREPARING_WAIT_SECONDS)
        if job.done:
            self._job = None
        if job.error and not isinstance(job.error, ChatspaceError):
            log.error("The model failed on a picture", exc_info=job.error)
            job.error = EngineError(f"The model failed on a picture: {type(job.error).__name__}: {job.error}")
        for request in waiting:
            if isinstance(job.error, ChatspaceError):
                request.fail(job.error)
            else:
                request.share_of_picture = 0 if job.done else job.progress
                request.publish()

    def close(self) -> None:
        if self._job:
            self._job.cancel()
            self._job = None
