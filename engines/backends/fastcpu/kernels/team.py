"""How threads share one step.

A step is a list of phases, and a phase is a range of tasks. Each thread starts on its own part of the range and
then helps with the others' parts. A phase ends when its tasks are done, not when all threads arrive, so a thread
that has lost its core to the web server holds up at most the task it has in hand.
"""

import ctypes
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .tile import LINE, TARGET, fetch
from .vectors import I32, I64, address_of, call, inline

SPINS = 4000
"""About a tenth of a millisecond. A longer wait means that a thread needs a core, so the waiter gives up its own."""
FETCH_WHILE_WAITING = 256 * 1024

_SLEEP = ctypes.windll.kernel32.Sleep if sys.platform == "win32" else ctypes.CDLL(None).usleep  # type: ignore[attr-defined,unused-ignore]
NAP = (ctypes.cast(_SLEEP, ctypes.c_void_p).value, 0 if sys.platform == "win32" else 20)
"""A C function that gives up the core for a moment, and its argument."""


@intrinsic
def _add(_: Any, address: Any, amount: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], I64.as_pointer()), args[1], "acq_rel")

    return types.int64(types.intp, types.int64), generate


@intrinsic
def _read(_: Any, address: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], I64.as_pointer()), "acquire", 8, typ=I64)

    return types.int64(types.intp), generate


@intrinsic
def _pause(_: Any) -> Any:
    def generate(_: Any, builder: Any, *__: Any) -> None:
        if TARGET[0].startswith("x86"):
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), generate


@intrinsic
def _nap(_: Any, function: Any, argument: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I32]).as_pointer()), [args[1]])

    return types.void(types.intp, types.int32), generate


@inline
def first_task(counters: Any, thread: int, tasks: int) -> int:
    return tasks * thread // (len(counters) - 1)


@inline
def claim(counters: Any, phase: int, thread: int, tasks: int) -> int:
    """A task that nobody else will get, or -1. `counters` is [threads + 1, phases]: claims, then tasks done."""
    threads = len(counters) - 1
    for turn in range(threads):
        owner = (thread + turn) % threads
        first, end = first_task(counters, owner, tasks), first_task(counters, owner + 1, tasks)
        counter = address_of(counters[owner]) + 8 * phase
        if first + _read(counter) < end:
            task = first + _add(counter, 1)
            if task < end:
                return task
    return -1


@inline
def finish(counters: Any, phase: int, done: int, tasks: int, ahead: int, fetched: int, nap: Any) -> int:
    """Count this thread's tasks and wait for the rest, fetching the weights at `ahead`. Says how far it got."""
    counter = address_of(counters[-1]) + 8 * phase
    if done:
        _add(counter, done)
    spins = 0
    while _read(counter) < tasks:
        spins += 1
        if fetched < FETCH_WHILE_WAITING:
            for _ in range(8):
                fetch(ahead + fetched)
                fetched += LINE
        elif spins < SPINS:
            _pause()
        else:
            _nap(nap[0], nap[1])
    return fetched


class Team:
    """The calling thread and its helpers. Between steps the helpers sleep."""

    def __init__(self, threads: int) -> None:
        self.size = threads
        self._inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(threads - 1)]
        self._helpers = [
            threading.Thread(target=_help, args=place, name="chatspace-kernel", daemon=True)
            for place in enumerate(self._inboxes, 1)
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, work: Callable[..., None], phases: int, *args: Any) -> None:
        """Call `work(thread, counters, NAP, *args)` on each thread.

        The counters are new each time, so a helper that comes too late finds every task taken and touches nothing.
        """
        counters = np.zeros((len(self._inboxes) + 2, phases), np.int64)
        for inbox in self._inboxes:
            inbox.put((work, counters, NAP, *args))
        work(0, counters, NAP, *args)

    def close(self) -> None:
        """Waits for the helpers: after an interrupted step, they may still be reading the weights."""
        for inbox, helper in zip(self._inboxes, self._helpers, strict=True):
            inbox.put(None)
            helper.join()


def _help(thread: int, inbox: "queue.SimpleQueue[Any]") -> None:
    while job := inbox.get():
        if inbox.empty():
            job[0](thread, *job[1:])
