"""Compiling each operation when a model first needs it: once per CPU and per version of the kernels."""

import atexit
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba import types
from numba.core import event

from ...sources.disk_cache import SEAL, digest, digest_of_code, is_intact, seal, writable_folder
from .kernels.forward import OPERATIONS, PHASE, forward
from .kernels.linear import round_columns
from .kernels.narrow_tile import multiply_for, multiply_narrow
from .kernels.records import SCRATCH, STEP, record_type
from .kernels.tile import MULTIPLY, TARGET
from .kernels.vectors import KERNEL
from .program import KINDS

KERNELS = digest_of_code(Path(__file__).parent.glob("kernels/*.py"))
BUILD = digest(KERNELS, TARGET, numba.__version__, __name__)
"""Numba's own cache doesn't notice a change to a function in another file, so each build has its own folder."""

log = logging.getLogger("chatspace")

COMMON = ("forward", "multiply8", multiply_for(1), "Round", "LoraDown", "Project", "WriteKV", "Attend")
"""What every model needs."""
ON_INTEGERS = {**MULTIPLY, "multiply_narrow": multiply_narrow, "round_columns": round_columns}
THREAD = "chatspace-compile"
_lock, _exiting = threading.Lock(), threading.Event()


def _compile_forward(cached: bool) -> Any:
    phases, step, scratch = (numba.from_dtype(kind)[::1] for kind in (PHASE, STEP, SCRATCH))
    i8 = types.int64
    signature = (i8, i8[:, ::1], types.UniTuple(i8, 2), phases, i8[::1], i8, step, scratch)
    return numba.njit([signature], **KERNEL, cache=cached)(forward)


def _compile_function(name: str, cached: bool) -> Any:
    if name == "forward":
        return _compile_forward(cached)
    if name in ON_INTEGERS:
        function, arguments = ON_INTEGERS[name], [types.int64] * ON_INTEGERS[name].__code__.co_argcount
    else:
        own, step, scratch = map(numba.from_dtype, (record_type(KINDS[name]), STEP, SCRATCH))
        function, arguments = OPERATIONS[KINDS[name]], [own, step, types.int64, types.int64, scratch]
    return numba.cfunc(types.void(*arguments), **KERNEL | {"no_cfunc_wrapper": False}, cache=cached)(function)


@cache
def _compile(name: str) -> Any:
    folder = writable_folder(f"kernels/{BUILD}/{name}")
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        with FileLock(folder / "lock").acquire(cancel_check=_exiting.is_set):
            if not is_intact(folder):  # Numba would crash on a damaged file, or run it
                if (folder / SEAL).exists():
                    log.warning("The kernels in %s are damaged: compiling them again.", folder)
                for saved in folder.rglob("*.nb[ic]"):
                    saved.unlink()
            compiled = _compile_function(name, cached=True)
            if not is_intact(folder):
                seal(folder)
            return compiled
    except OSError:  # a full disk only loses the saved copy
        return _compile_function(name, cached=False)
    finally:
        numba.config.CACHE_DIR = usual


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


def compile_in_background(names: Sequence[str] = COMMON) -> "Future[dict[str, Any]]":
    compiled, until_exit = Future[dict[str, Any]](), _UntilExit()

    def work() -> None:
        try:
            with _lock, event.install_listener("numba:run_pass", until_exit):
                until_exit.on_start()
                compiled.set_result({name: _compile(name) for name in names})
        except BaseException as error:
            compiled.set_exception(error)

    threading.Thread(target=work, name=THREAD, daemon=True).start()
    return compiled
