"""Programs that exit while a library is at work on another thread. test_exit.py runs them."""

import atexit
import contextlib
import ctypes
import sys
import threading
import time

from filelock import FileLock

import chatspace
from engines.runtime.model_thread import ModelThread
from engines.sources import checkpoints
from engines.sources.disk_cache import writable_folder
from engines.system.subprocesses import run_in_subprocess


class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.5)


def _clean_up_late():
    """Libraries clean up after a thread when Python has seen it end. As on a busy machine, that comes late here."""
    usual = ModelThread._main

    def main(*args):
        usual(*args)
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            libc.__cxa_thread_atexit_impl(libc.usleep, ctypes.c_void_p(250_000), libc.usleep)

    ModelThread._main, sys.slow_exit = main, SlowExit()


def in_mid_reply(model, engine):
    _clean_up_late()
    sampling = chatspace.Sampling(max_tokens=100, temperature=0, logit_bias={70: 100})
    stream = chatspace.load(model, engine).stream("Once upon a time", sampling)
    next(reply for reply in stream if reply.completion_tokens)
    return stream


def _in_background(load, *args):
    """As the server loads its model."""

    def main():
        with contextlib.suppress(chatspace.LoadError):
            load(*args)

    threading.Thread(target=main, daemon=True).start()


def _while_building(work):
    begun = threading.Event()

    def build():
        while True:
            work()
            begun.set()

    _in_background(ModelThread, build)
    begun.wait(1)


def while_loading():
    import torch

    _while_building(lambda: torch.ones(300, 300) @ torch.ones(300, 300))


def while_mlx_loads(model):
    def read_for_ever(_):
        weights_read.set()
        while True:
            time.sleep(0.01)

    _clean_up_late()
    weights_read, checkpoints.read_tokenizer = threading.Event(), read_for_ever
    _in_background(chatspace.load, model, "mlx")
    assert weights_read.wait(120)


def while_packing():
    _while_building(lambda: run_in_subprocess("time:sleep", 1000, doing="Sleeping"))


def while_compiling():
    def check():
        assert isinstance(compiled.exception(0), SystemExit)

    atexit.register(check)  # before the import, so that it runs last
    from engines.backends.fastcpu.compiling import compile_in_background

    compiled = compile_in_background()
    time.sleep(0.5)


def while_another_start_compiles():
    from engines.backends.fastcpu.compiling import BUILD, compile_in_background

    (lock := FileLock(writable_folder(f"kernels/{BUILD}/forward") / "lock")).acquire()
    compile_in_background()
    time.sleep(0.5)
    return lock


kept = globals()[sys.argv[1]](*sys.argv[2:])
