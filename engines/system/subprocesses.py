"""Running one heavy job in a process of its own, so that its libraries and memory go when it ends.

`multiprocessing` won't do: it imports the main script again, and app.py loads a model when it is imported.
"""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from typing import Any

from ..errors import ChatspaceError, InvalidRequest, LoadError
from .exiting import on_exit


def run_in_subprocess(function: str, *args: Any, doing: str, seconds: float | None = None) -> Any:
    """Call `module:function`, for at most `seconds`. `doing` names the job in an error, as in "Packing the model"."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment) as child,
        on_exit(child.kill),
    ):
        assert child.stdin and child.stdout
        pickle.dump((function, args), child.stdin)
        child.stdin.flush()
        deadline = threading.Timer(seconds or threading.TIMEOUT_MAX, child.kill)
        deadline.daemon = True
        deadline.start()
        outcome = child.stdout.read()
        deadline.cancel()
        if seconds and not outcome:
            raise InvalidRequest(f"{doing} takes longer than the limit of {seconds} seconds.")
        if not outcome:
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = "it was killed, most likely for lack of memory" if child.wait() == -9 else last_words
            raise LoadError(f"{doing} failed: {cause}.")
    if isinstance(result := pickle.loads(outcome), Exception):
        raise result
    return result


def _main() -> None:
    function, args = pickle.load(sys.stdin.buffer)
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not mix with the answer

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    if sys.platform != "win32":  # there, a blocked read of the input stalls the loading of libraries
        threading.Thread(target=end_with_parent, daemon=True).start()
    module, name = function.split(":")
    try:
        result = getattr(importlib.import_module(module), name)(*args)
    except (ChatspaceError, OSError) as error:
        result = error
    with answer:
        pickle.dump(result, answer)
    os._exit(0)


if __name__ == "__main__":
    _main()
