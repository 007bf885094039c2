"""A program that leaves without closing its engine still ends quietly, with its own exit code."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from engines.runtime.model_thread import ModelThread

pytestmark = pytest.mark.slow

QUIET = (0, "")


def leave(*arguments, **environment):
    command = [sys.executable, "-m", "tests.engines.leaving", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=180)
    return ended.returncode, ended.stderr


@pytest.mark.parametrize("engine", ["fastcpu", "transformers", "llama-cpp", "mlx"])
def test_in_mid_reply(engine, small_model, small_gguf):
    assert leave("in_mid_reply", small_gguf if engine == "llama-cpp" else small_model, engine) == QUIET


@pytest.mark.parametrize(
    "moment", ["while_loading", "while_packing", "while_compiling", "while_another_start_compiles"]
)
def test_before_the_model_is_ready(moment, tmp_path):
    assert leave(moment, HF_ASSETS_CACHE=str(tmp_path)) == QUIET


def test_while_mlx_loads(small_model):
    assert leave("while_mlx_loads", small_model) == QUIET


def test_a_model_that_finishes_loading_after_ctrl_c_is_freed():
    interrupted, freed = threading.Event(), threading.Event()

    class Backend:
        sibling = None

        def __init__(self):
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait(10)

        def close(self):
            freed.set()

    with pytest.raises(KeyboardInterrupt):
        ModelThread(Backend)
    interrupted.set()
    assert freed.wait(10)
