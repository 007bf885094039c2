"""The page, the API and the gate as one object, to be launched or mounted."""

import contextlib
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import gradio as gr
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from chatspace.api.routes import build_api
from chatspace.engines import Engine, InvalidRequest, is_zero_gpu
from chatspace.hosting.space import PROXIES, on_a_space
from chatspace.service import Service
from chatspace.settings import Settings
from chatspace.ui.look import Look, Theme
from chatspace.ui.page import Page
from chatspace.web.errors import HANDLERS
from chatspace.web.gate import Gate
from chatspace.web.listener import Listener
from chatspace.web.root_path import RootPath

log = logging.getLogger("chatspace")

SECONDS_TO_CLOSE = 3
SECONDS_TO_TELL = 1
"""For an open page to hear why the model didn't load."""


class App:
    """Takes the settings by their Python names. `engine` may also be an `Engine`, or a list of them, which
    stay yours to close, and `tools` may hold functions. `theme` is a Gradio theme."""

    def __init__(self, *, theme: Theme | None = None, **settings: Any) -> None:
        engine = settings.pop("engine") if isinstance(settings.get("engine"), Engine | list | tuple) else None
        self.settings = Settings.read(**settings)
        self.url = ""
        """Where it listens, once it is launched."""
        self._look = Look(self.settings, theme)
        self.service = Service(self.settings, engine)
        self._page = Page(self.service, self._look, self.launch)
        self._origins = list(self.settings.allow_origin)
        self._listener: Listener | None = None
        self._built = self._started = False

    @property
    def demo(self) -> gr.Blocks:
        """The page. Serve it with `launch` or `mount`: without them it has neither a model nor a password."""
        return self._page.blocks

    @contextlib.contextmanager
    def tab(self, name: str) -> Iterator[None]:
        """The Gradio components that are made in this block go into a tab beside the chat."""
        if self._built:
            raise InvalidRequest("Add tabs before launch() or mount().")
        with self._page.tab(name):
            yield

    def mount(self, app: FastAPI, path: str = "/") -> None:
        """Serve under `path` of your own app. The gate guards only what lies there."""
        if self.settings.share or self.settings.root_path:
            raise InvalidRequest("share and root_path are for launch(): a mounted chat has its host's address.")
        inner, host_lifespan = self._build(None, shared=False), app.router.lifespan_context

        @contextlib.asynccontextmanager
        async def lifespan(host: FastAPI) -> AsyncIterator[Any]:
            async with host_lifespan(host) as state:
                self._start()
                try:
                    yield state
                finally:
                    self._close()

        app.router.lifespan_context = lifespan
        app.mount("/" + path.strip("/"), inner)

    def launch(self, *, block: bool = True) -> None:
        """Listen, and load the model meanwhile. Without `block` it returns at once, and `stop` ends it."""
        settings = self.settings
        host = settings.host or os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1")
        self.service.raises_failure = block
        shared = settings.share and not on_a_space()
        self._listener = Listener(self._build(host, shared), host, settings.port, self._start)
        self.url = self._listener.url + settings.root_path
        log.info("Chat at %s", self.url)
        if shared and (link := self._listener.share()):
            self._origins.append(link)
        if block:
            self._serve_until_stopped()

    def stop(self) -> None:
        """End the open replies, and stop listening."""
        self.service.close()
        deadline = time.monotonic() + SECONDS_TO_CLOSE
        while self.service.open_replies and time.monotonic() < deadline:
            time.sleep(0.05)
        self._close()
        if self._listener:
            self._listener.close()

    def _build(self, host: str | None, shared: bool) -> ASGIApp:
        if self._built:
            raise InvalidRequest("This App is already launched or mounted: make another.")
        self._built = True
        routes = FastAPI(openapi_url=None, exception_handlers=HANDLERS)
        routes.include_router(self._page.routes, prefix=self._page.PREFIX)
        api = build_api(self.service)
        self._page.mount(routes)
        self._gate = Gate(api, routes, self.service, host, self._origins, self._page.has_tabs, self._look.image_origins)
        app: ASGIApp = self._gate
        if is_zero_gpu():
            from chatspace.hosting.zero_gpu import prepare

            app = prepare(self.service, app)
        proxies = list(self.settings.trusted_proxy)
        if on_a_space():
            proxies += PROXIES
        if shared:
            proxies.append("127.0.0.1")
        app = ProxyHeadersMiddleware(app, proxies)  # type: ignore[arg-type,assignment]
        app = RootPath(app, self.settings.root_path, self._page.owns)

        async def started(scope: Scope, receive: Receive, send: Send) -> None:
            self._start()  # for a host that is itself mounted, and so has no lifespan
            await app(scope, receive, send)

        return started

    def _start(self) -> None:
        """On the event loop."""
        if not self._started:
            self._started = True
            self._page.start()
            self.service.load_in_background()

    def _close(self) -> None:
        self.service.close()
        self._page.close()

    def _serve_until_stopped(self) -> None:
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        try:
            while not (self.service.ready or self.service.closing):
                if self.service.failure:
                    time.sleep(SECONDS_TO_TELL)
                    raise self.service.failure
                time.sleep(0.1)
            sys.setswitchinterval(0.001)  # each step of the model takes the interpreter lock many times
            gc.freeze()  # or each full collection would walk all the libraries, and hold every reply up meanwhile
            while not self.service.closing:
                time.sleep(1)
        except KeyboardInterrupt:
            pass
        finally:
            self.stop()
