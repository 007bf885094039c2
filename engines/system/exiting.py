"""Getting background threads out of native libraries before Python exits, which would otherwise crash."""

import atexit
import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def on_exit(act: Callable[[], object]) -> Iterator[None]:
    """Call `act` if Python exits while another thread is in this block."""
    atexit.register(act)
    try:
        yield
    finally:
        atexit.unregister(act)


@contextlib.contextmanager
def interrupted_on_exit() -> Iterator[None]:
    """An exit ends this block as Ctrl-C would on the main thread: once the native call in hand has returned."""
    thread, left = threading.current_thread(), threading.Event()

    def interrupt() -> None:
        sys.unraisablehook = lambda _: None  # a C callback swallows the exception, and would print it
        while thread.is_alive() and not left.is_set():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
            left.wait(1)

    try:
        with on_exit(interrupt):
            yield
    finally:
        left.set()
