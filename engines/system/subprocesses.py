"""Running a job in another process: to be rid of its libraries and memory afterwards, or to be able to end it.

`multiprocessing` won't do: it imports the main script again, and app.py loads a model when it is imported.
"""

import atexit
import contextlib
import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from ..errors import ChatspaceError, InvalidRequest, LoadError
from .exiting import on_exit

LIMITED_JOB_BYTES = 2**30
MOST_IDLE = 2


class _Worker:
    def __init__(self) -> None:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment["OPENBLAS_NUM_THREADS"] = "1"  # each of its threads sets memory aside on import
        command, pipe = [sys.executable, "-P", "-c", f"import {__name__} as module; module.serve()"], subprocess.PIPE
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment)
        self.timed_out = False

    def call(self, function: str, args: tuple[Any, ...], seconds: float | None) -> Any:
        """Raises `EOFError` if the process ends first."""
        assert self.process.stdin and self.process.stdout
        # The process limits its own CPU time, where it can. This is for where it can't, and for a job that sleeps.
        deadline = threading.Timer(10 + 3 * seconds if seconds else threading.TIMEOUT_MAX, self._time_out)
        deadline.daemon = True
        deadline.start()
        try:
            with on_exit(self.process.kill):
                pickle.dump((function, args, seconds), self.process.stdin)
                self.process.stdin.flush()
                return pickle.load(self.process.stdout)
        except (OSError, pickle.UnpicklingError):
            raise EOFError from None
        finally:
            deadline.cancel()

    def _time_out(self) -> None:
        self.timed_out = True
        self.process.kill()

    def last_words(self) -> str:
        if self.process.wait() == -9:
            return "it was killed, most likely for lack of memory"
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        with contextlib.suppress(OSError), self._log, self.process:
            self.process.kill()


_idle: list[_Worker] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def _close_idle_workers() -> None:
    while _idle:
        _idle.pop().close()


def _idle_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).process.poll() is not None:
            worker.close()
        return worker
    return _Worker()


def run_in_subprocess(function: str, *args: Any, doing: str, seconds: float | None = None, reuse: bool = False) -> Any:
    """Call `module:function`. `doing` names the job in an error, as in "Packing the model".

    `seconds` is for a job on a visitor's input, which then gets that much CPU time and `LIMITED_JOB_BYTES`.
    With `reuse`, the process stays for the next such job.
    """
    worker, keep = _idle_worker() if reuse else _Worker(), False
    try:
        result = worker.call(function, args, seconds)
        keep = reuse and len(_idle) < MOST_IDLE
    except EOFError:
        if not seconds:
            raise LoadError(f"{doing} failed: {worker.last_words()}.") from None
        if worker.timed_out or -worker.process.wait() == getattr(signal, "SIGPROF", None):
            raise InvalidRequest(f"{doing} takes longer than the limit of {seconds} seconds.") from None
        raise InvalidRequest(f"{doing} failed: it is too large or too deeply nested.") from None
    finally:
        if keep:
            _idle.append(worker)
        else:
            worker.close()
    if isinstance(result, Exception):
        raise result
    return result


def limit_cpu_time(seconds: float) -> None:
    """Inside a job: end its process after this much more CPU time. 0 lifts the limit."""
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _limit_memory() -> None:
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (LIMITED_JOB_BYTES, LIMITED_JOB_BYTES))


def _read_job() -> Any:
    try:
        return pickle.load(sys.stdin.buffer)
    except BaseException:  # the parent is gone
        os._exit(1)


def _jobs() -> Iterator[Any]:
    """Read on a thread, so that the process ends with its parent even in the middle of a job."""
    if sys.platform == "win32":  # there, a blocked read of the input stalls the loading of libraries
        return iter(_read_job, None)
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read() -> None:
        while True:
            jobs.put(_read_job())

    threading.Thread(target=read, daemon=True).start()
    return iter(jobs.get, None)


def serve() -> None:
    """The other process's main loop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not mix with the answers
    try:
        for function, args, seconds in _jobs():
            module, name = function.split(":")
            job = getattr(importlib.import_module(module), name)
            if seconds:
                _limit_memory()
                limit_cpu_time(seconds)
            try:
                result = job(*args)
            except (ChatspaceError, OSError) as error:
                result = error
            limit_cpu_time(0)
            pickle.dump(result, answers)
            answers.flush()
    except Exception:
        traceback.print_exc()
        os._exit(1)  # a usual exit would wait for the thread that reads
