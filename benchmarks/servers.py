"""Starting a server as a process of its own, on this machine."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import httpx2

ROOT = Path(__file__).parent.parent


class Running(NamedTuple):
    url: str
    process: "subprocess.Popen[bytes]"
    seconds_to_start: float
    output: IO[bytes]

    def log(self) -> str:
        return Path(self.output.name).read_text(errors="replace")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(
    command: Sequence[object], env: Mapping[str, str] = {}, ready: str = "/health", cwd: Path = ROOT, port: int = 0
) -> Iterator[Running]:
    """`{port}` in the command or the environment stands for a free port."""
    port, started = port or free_port(), time.perf_counter()
    url, arguments = f"http://127.0.0.1:{port}", [str(part).replace("{port}", str(port)) for part in command]
    environment = {**os.environ, **{name: value.replace("{port}", str(port)) for name, value in env.items()}}
    with tempfile.NamedTemporaryFile() as output, httpx2.Client(timeout=30) as client:
        process = subprocess.Popen(arguments, env=environment, cwd=cwd, stdout=output, stderr=output)
        try:
            while True:
                server = Running(url, process, time.perf_counter() - started, output)
                with contextlib.suppress(httpx2.TransportError):
                    if client.get(url + ready).is_success:
                        break
                if process.poll() is not None or server.seconds_to_start > 900:
                    raise RuntimeError(f"{arguments} didn't start:\n{server.log()[-3000:]}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()
            process.wait()


def chatspace(*flags: object, env: Mapping[str, str] = {}) -> "contextlib.AbstractContextManager[Running]":
    return running([sys.executable, ROOT / "app.py", "--port", "{port}", *flags], env)
