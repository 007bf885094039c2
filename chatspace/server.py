"""Putting the page, the API and the gate on one port, and keeping them up until it is time to stop."""

import contextlib
import io
import logging
import os
import signal
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

import gradio as gr
import qrcode

from chatspace.api.routes import build_api
from chatspace.engines import Engine, LoadError, is_zero_gpu
from chatspace.service import Service
from chatspace.settings import Settings, on_a_space
from chatspace.ui.page import Page
from chatspace.web.gate import Gate

log = logging.getLogger("chatspace")

SPACES_PROXIES = ("127.0.0.1", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10")
SECONDS_TO_CLOSE = 3


class Server:
    def __init__(self, settings: Settings, engine: Engine | None = None) -> None:
        self.settings = settings
        self.service = Service(settings, engine)
        self.host = settings.host or os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1")
        self.url = ""
        if is_zero_gpu():  # there, the model must be loaded before the launch
            self.service.load()
            self._raise_failure()
        self._gate = Gate(settings, self.host, build_api(self.service))
        self._page = Page(self.service)
        self.demo = self._page.blocks
        # Whoever launches `demo` must get the gate with it, or --auth would protect nothing.
        self.demo.launch = self._launch

    def _launch(self, prevent_thread_lock: bool = False, **options: Any) -> Any:
        @contextlib.asynccontextmanager
        async def gated(app: Any) -> AsyncIterator[None]:
            # Middleware given to Gradio would sit inside its own CORS layer, which trusts other sites.
            app.middleware_stack = self._gate.around(app.middleware_stack)
            yield

        share = options.pop("share", self.settings.share) and not on_a_space()
        proxies = [*self.settings.trusted_proxy, *SPACES_PROXIES * on_a_space(), *["127.0.0.1"] * share]
        os.environ["FORWARDED_ALLOW_IPS"] = ",".join(proxies)  # read by uvicorn, which else trusts this machine
        options = {"server_name": self.host, "server_port": self.settings.port, **self._page.looks(), **options}
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                launched = gr.Blocks.launch(
                    self.demo,
                    app_kwargs={"lifespan": gated, "routes": self._page.routes},
                    prevent_thread_lock=True,
                    share=False,
                    ssr_mode=False,
                    run_history=False,
                    enable_monitoring=False,
                    mcp_server=False,
                    pwa=False,
                    state_session_capacity=100,  # each page load costs 70 KB here, and we keep no state in it
                    **options,
                )
        except OSError:
            place = f"{self.host}:{self.settings.port or 7860}"
            raise LoadError(f"Can't listen on {place}: is it in use? Pick another with --port or --host.") from None
        self.url = launched[1].rstrip("/")
        log.info("Chat at %s", self.url)
        self.service.load_in_background()
        if share:
            self._share()
        if not prevent_thread_lock:
            self._serve_until_stopped()
        return launched

    def start(self) -> None:
        """Listen, and return while the model loads."""
        self._launch(prevent_thread_lock=True)

    def _share(self) -> None:
        demo = self.demo
        try:
            link = gr.networking.setup_tunnel(demo.server_name, demo.server_port, demo.share_token, None, None)
        except Exception as error:
            log.error(
                "No share link (%s). To share on the local network instead, start with --host 0.0.0.0 "
                "and give out http://<this machine's address>:%s",
                " ".join(str(error).split())[:300] or type(error).__name__,
                demo.server_port,
            )
            return
        link = "https://" + link.partition("://")[2].rstrip("/")
        self._gate.origins.append(link)
        code, picture = qrcode.QRCode(border=2), io.StringIO()
        code.add_data(link)
        code.print_ascii(picture, invert=True)
        log.info("Public link: %s\n%s", link, picture.getvalue())

    def _raise_failure(self) -> None:
        if self.service.failure:
            raise self.service.failure

    def _serve_until_stopped(self) -> None:
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        try:
            while True:
                self._raise_failure()
                time.sleep(1 if self.service.ready else 0.1)
        except KeyboardInterrupt:
            pass
        finally:
            self.stop()

    def stop(self) -> None:
        self.service.close()
        deadline = time.monotonic() + SECONDS_TO_CLOSE
        while self.service.open_replies and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(0.2)  # for the last messages to be sent
        self._page.close()
        self.demo.close(verbose=False)
