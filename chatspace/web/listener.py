"""Listening on a port, on a thread of its own, and through a share link."""

import asyncio
import io
import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable

import gradio as gr
import qrcode
import uvicorn
from starlette.types import ASGIApp

from chatspace.engines import LoadError

log = logging.getLogger("chatspace")

PORTS_TO_TRY = 100


def _listen(host: str, port: int | None) -> socket.socket:
    first = port or int(os.environ.get("GRADIO_SERVER_PORT", 7860))
    for candidate in range(first, first + (1 if port else PORTS_TO_TRY)):
        try:
            return socket.create_server((host, candidate), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, OverflowError):
            continue
    raise LoadError(f"Can't listen on {host}:{first}: is it in use? Pick another with --port or --host.")


class Listener:
    """The port is open once this is made, so nothing has to wait for the server, or give up on a busy machine."""

    def __init__(self, app: ASGIApp, host: str, port: int | None, on_start: Callable[[], None]) -> None:
        self._host = host.strip("[]")
        listening = _listen(self._host, port)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio leaves it off on such a socket
        self._port = listening.getsockname()[1]
        name = {"0.0.0.0": "localhost", "::": "localhost"}.get(self._host, self._host)
        self.url = f"http://[{name}]:{self._port}" if ":" in name else f"http://{name}:{self._port}"
        config = uvicorn.Config(
            app,
            log_level="warning",
            lifespan="off",
            proxy_headers=False,
            interface="asgi3",
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)

        async def serve() -> None:
            on_start()
            await self._server.serve([listening])

        self._thread = threading.Thread(target=lambda: asyncio.run(serve()), name="chatspace-web", daemon=True)
        self._thread.start()

    def share(self) -> str | None:
        """The public link, if one could be opened."""
        try:
            link = gr.networking.setup_tunnel(self._host, self._port, secrets.token_urlsafe(32), None, None)
        except Exception as error:
            log.error(
                "No share link (%s). To share on the local network instead, start with --host 0.0.0.0 "
                "and give out http://<this machine's address>:%s",
                " ".join(str(error).split())[:300] or type(error).__name__,
                self._port,
            )
            return None
        link = "https://" + link.partition("://")[2].rstrip("/")
        code, picture = qrcode.QRCode(border=2), io.StringIO()
        code.add_data(link)
        code.print_ascii(picture, invert=True)
        log.info("Public link: %s\n%s", link, picture.getvalue())
        return link

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(5)
