"""What stands between a browser and the server."""

import asyncio
import contextlib
import re
import socket
import struct
import threading
from urllib.parse import urlsplit

from benchmarks.servers import free_port


class TcpProxy:
    """It can hold bytes back, reset its connections, and take a prefix off each request's path."""

    def __init__(self, target, strip=""):
        self._target, self._strip, self._port = urlsplit(target).port, strip.encode(), free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._loop, self._flowing, self._down, self._writers = asyncio.new_event_loop(), asyncio.Event(), False, set()
        self._flowing.set()

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        listening = asyncio.start_server(self._serve, "127.0.0.1", self._port)
        self._server = asyncio.run_coroutine_threadsafe(listening, self._loop).result(10)
        return self

    def __exit__(self, *_):
        async def close():
            self._server.close()
            self._reset()
            self._flowing.set()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(close(), self._loop).result(10)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @contextlib.contextmanager
    def stalled(self):
        self._loop.call_soon_threadsafe(self._flowing.clear)
        yield
        self._loop.call_soon_threadsafe(self._flowing.set)

    @contextlib.contextmanager
    def down(self):
        self._down = True
        self._loop.call_soon_threadsafe(self._reset)
        yield
        self._down = False

    def _reset(self):
        for writer in self._writers:
            with contextlib.suppress(OSError):
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            writer.transport.abort()

    async def _serve(self, from_client, to_client):
        if self._down:
            return to_client.transport.abort()
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target)
        self._writers |= {to_client, to_server}
        await asyncio.gather(self._copy(from_client, to_server), self._copy(from_server, to_client))
        self._writers -= {to_client, to_server}

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                await self._flowing.wait()
                if self._strip:
                    data = re.sub(rb"\A(GET|HEAD|POST) " + self._strip + b"/?", rb"\1 /", data)
                writer.write(data)
        writer.close()
