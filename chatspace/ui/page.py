"""The Blocks page, and how its components are wired to its script.

The script talks to the server itself (routes.py) and hands what it gets to the components. So a lost connection is
nothing that Gradio notices, and never reloads the page.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import gradio as gr
from fastapi import FastAPI
from fastapi.exceptions import FastAPIDeprecationWarning

from chatspace.chats.feedback import Feedback
from chatspace.chats.votes import DEFAULT_FILE
from chatspace.chats.win_rates import NEEDS_LIBRARY, can_rank
from chatspace.engines import InvalidRequest
from chatspace.hosting.space import on_a_space
from chatspace.service import Service
from chatspace.ui.about import about, title_of
from chatspace.ui.ballots import Ballots
from chatspace.ui.chat_settings import default_values
from chatspace.ui.choices import modes
from chatspace.ui.client_api import chat_function
from chatspace.ui.client_files import upload_route, without_files
from chatspace.ui.gradio_queue import BoundedQueue
from chatspace.ui.handlers import Handlers
from chatspace.ui.layout import Layout
from chatspace.ui.look import Look
from chatspace.ui.presets import read_presets
from chatspace.ui.routes import STATIC_PATH, build_routes

log = logging.getLogger("chatspace")
# The owner can do nothing about how Gradio calls FastAPI.
warnings.filterwarnings("ignore", category=FastAPIDeprecationWarning, module=r"gradio\.")

ELSEWHERE = "This page can't be served without its App: use app.launch(), or app.mount(fastapi_app, path)."


class _Blocks(gr.Blocks):
    """Served any other way than by its `App`, it would be a dead page with no password."""

    mounting = False
    launch_app: Callable[..., None]

    def launch(self, prevent_thread_lock: bool = False, **options: Any) -> None:  # type: ignore[override]
        if options:
            raise InvalidRequest(f"launch() doesn't take {min(options)}: give settings to chatspace.App().")
        self.launch_app(block=not prevent_thread_lock)

    def validate_queue_settings(self) -> None:
        """Gradio calls this first when it is asked to serve."""
        if not self.mounting:
            raise InvalidRequest(ELSEWHERE)
        super().validate_queue_settings()

    async def preprocess_data(self, block_fn: Any, inputs: list[Any], *args: Any, **options: Any) -> Any:
        inputs = without_files(inputs) if block_fn.api_name == "chat" else inputs
        return await super().preprocess_data(block_fn, inputs, *args, **options)

    def render(self) -> NoReturn:
        raise InvalidRequest(f"{ELSEWHERE} Your own components go into app.tab(name).")


class Page:
    PREFIX = "/chatspace"

    def __init__(self, service: Service, look: Look, launch: Callable[..., None]) -> None:
        settings = service.settings
        presets = read_presets(settings.presets)
        self._look, self.has_tabs = look, False
        self._upload = upload_route(service)
        if settings.arena and not settings.feedback and on_a_space():
            raise InvalidRequest("A Space's disk is wiped, and the arena's votes with it: give --feedback a dataset.")
        if settings.arena and len(service.names) > 2 and not can_rank():
            log.warning(
                "Votes will be saved, but the page can show their results only for two models. %s", NEEDS_LIBRARY
            )
        self._feedback = Feedback(settings.feedback or DEFAULT_FILE) if settings.feedback or settings.arena else None
        self.handlers = Handlers(service, Ballots(self._feedback) if self._feedback else None)
        defaults = default_values(settings.sampling_defaults(), settings.system_prompt) | {"mode": modes(settings)[0]}
        main = f"window.gradio_config.root + '{self.PREFIX}{STATIC_PATH}/main.js'"
        script = f"import(new URL(new URL({main}).pathname, location.href)).then(m => m.start(trigger))"
        self.blocks = _Blocks(title=title_of(service), fill_width=True, analytics_enabled=False)
        self.blocks.launch_app = launch
        with self.blocks:
            self._layout = Layout(settings, defaults, script, look.logo, several=len(service.names) > 1)
            self._wire()
            gr.api(chat_function(service, lambda session: self._queue.lags(session)), api_name="chat")
        controls = list(self._layout.controls)
        describe = partial(about, service, look, presets, controls)
        self.routes = build_routes(service, self.handlers, self._feedback if settings.feedback else None, describe)

    def _wire(self) -> None:
        """The script triggers an event on the bridge, and the components then take what it holds for them."""
        layout = self._layout
        bridge, controls = layout.bridge, list(layout.controls.values())
        outputs: list[tuple[Any, list[Any], str]] = [
            (bridge.submit, [layout.history], "history"),
            (bridge.input, layout.sides, "sides"),
            (bridge.select, controls, "controls"),
            (bridge.clear, [layout.welcome], "welcome"),
        ]
        for event, components, name in outputs:
            event(None, None, components, js=f"() => window.chatspace.valuesFor('{name}')", trigger_mode="multiple")

    @contextlib.contextmanager
    def tab(self, name: str) -> Iterator[None]:
        self.has_tabs = True
        with self.blocks, self._layout.tab(name):
            yield

    def owns(self, path: str) -> bool:
        """Whether `path` is one of the script's routes."""
        return any(path == self.PREFIX + getattr(route, "path", "") for route in self.routes.routes) or path.startswith(
            self.PREFIX + STATIC_PATH
        )

    def mount(self, app: FastAPI) -> None:
        self._queue = BoundedQueue(self.blocks)
        if not self.has_tabs:
            self.blocks.state_session_capacity = 100  # each costs 70 KB, and we keep no state there
            app.include_router(self._upload)  # the owner's components need Gradio's own
        self.blocks.mounting = True
        off = dict.fromkeys(["ssr_mode", "run_history", "enable_monitoring", "mcp_server", "pwa", "show_error"], False)
        gr.mount_gradio_app(app, self.blocks, "", **off, **self._look.for_gradio())
        self.blocks.mounting = False

    def start(self) -> None:
        self.blocks.run_startup_events()

    def close(self) -> None:
        self._queue.close()
        if self._feedback:
            self._feedback.close()
