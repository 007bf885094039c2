"""Compiling the forward pass once per CPU and per version of the kernels."""

import atexit
import contextlib
import logging
import threading
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba import types
from numba.core import event

from ...sources.disk_cache import SEAL, digest, is_intact, seal, writable_folder
from .kernels.forward import Model, Scratch, Step, forward
from .kernels.tile import TARGET
from .kernels.vectors import KERNEL
from .shape import Shape

SOURCES = digest([path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))])
BUILD = digest(SOURCES, TARGET, numba.__version__, __name__)
"""Numba's own cache doesn't notice a change to a function in another file, so each build has its own folder."""

log = logging.getLogger("chatspace")

THREAD = "chatspace-compile"
_lock, _exiting = threading.Lock(), threading.Event()


def _arrays(*kinds: tuple[Any, int]) -> list[Any]:
    return [types.Array(dtype, dimensions, "C") for dtype, dimensions in kinds]


def _signature() -> Any:
    f4, i1, i4, i8 = types.float32, types.int8, types.int32, types.int64
    model = [*_arrays((i8, 2), (f4, 3), (i8, 2), (f4, 2)), types.float64]
    step = _arrays((i8, 2), (i8, 2), (i8, 1), (i8, 2), *[(f4, 2)] * 5, (i1, 1), (f4, 1))
    scratch = _arrays((f4, 2), (i4, 3), (i1, 3), (f4, 2), (f4, 3), (types.uint8, 3), *[(f4, 3)] * 3)
    shape = types.NamedUniTuple(i8, len(Shape._fields), Shape)
    tuples = map(types.NamedTuple, (model, step, scratch), (Model, Step, Scratch))
    return (i8, *_arrays((i8, 2)), types.UniTuple(i8, 2), shape, *tuples)


@cache
def _compile() -> Any:
    folder = writable_folder(f"kernels/{BUILD}")
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        compiled = numba.njit(**KERNEL, cache=True)(forward)
    finally:
        numba.config.CACHE_DIR = usual
    # A full disk only loses the saved copy.
    with contextlib.suppress(OSError), FileLock(folder / "lock").acquire(cancel_check=_exiting.is_set):
        intact = is_intact(folder)
        if not intact:  # Numba would crash on a damaged file, or run it
            if (folder / SEAL).exists():
                log.warning("The kernels in %s are damaged: compiling them again.", folder)
            for saved in folder.rglob("*.nb[ic]"):
                saved.unlink()
        compiled.compile(_signature())
        if not intact or compiled.stats.cache_misses:
            seal(folder)
    compiled.compile(_signature())
    compiled.disable_compile()
    return compiled


class _UntilExit(event.Listener):
    """Ends a compilation between two passes. Interrupted anywhere else, llvmlite can free memory twice."""

    def on_start(self, _: object = None) -> None:
        if _exiting.is_set():
            raise SystemExit

    on_end = on_start


@atexit.register
def _stop() -> None:
    _exiting.set()
    for thread in threading.enumerate():
        if thread.name == THREAD and thread.is_alive():
            thread.join()


def compile_in_background() -> "Future[Any]":
    """Gives the compiled forward pass."""
    compiled, until_exit = Future[Any](), _UntilExit()

    def work() -> None:
        try:
            with _lock, event.install_listener("numba:run_pass", until_exit):
                until_exit.on_start()
                compiled.set_result(_compile())
        except BaseException as error:
            compiled.set_exception(error)

    threading.Thread(target=work, name=THREAD, daemon=True).start()
    return compiled
