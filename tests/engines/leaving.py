"""Programs that exit while a library is at work on another thread. test_exit.py runs them."""

import atexit
import ctypes
import sys
import threading
import time

import chatspace
from engines.apart import run_apart
from engines.runtime.model_thread import ModelThread


class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.5)


def in_mid_reply(model, engine):
    """Libraries clean up after a thread when Python has seen it end. As on a busy machine, that comes late here."""
    libc, usual = ctypes.CDLL(None), ModelThread._main

    def main(*args):
        usual(*args)
        if sys.platform == "linux":
            libc.__cxa_thread_atexit_impl(libc.usleep, ctypes.c_void_p(250_000), libc.usleep)

    ModelThread._main = main
    sampling = chatspace.Sampling(max_tokens=100, temperature=0, logit_bias={70: 100})
    stream = chatspace.load(model, engine).stream("Once upon a time", sampling)
    next(reply for reply in stream if reply.completion_tokens)
    sys.slow_exit = SlowExit()
    return stream


def _while_building(work):
    begun = threading.Event()

    def build():
        while True:
            work()
            begun.set()

    threading.Thread(target=ModelThread, args=[build], daemon=True).start()
    begun.wait(1)


def while_loading():
    import torch

    _while_building(lambda: torch.ones(300, 300) @ torch.ones(300, 300))


def while_packing():
    _while_building(lambda: run_apart("time:sleep", 1000, doing="Sleeping"))


def while_compiling():
    def check():
        assert isinstance(compiled.exception(0), SystemExit)

    atexit.register(check)  # before the import, so that it runs last
    from engines.fastcpu.compiling import compile_in_background

    compiled = compile_in_background()
    time.sleep(0.5)


kept = globals()[sys.argv[1]](*sys.argv[2:])
