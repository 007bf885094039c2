"""The Blocks page: which event calls which handler."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

import gradio as gr
from pydantic import ValidationError
from pygments.formatters import HtmlFormatter
from starlette.routing import Mount

from chatspace import limits
from chatspace.chats.feedback import Feedback
from chatspace.engines import InvalidRequest, Sampling, split_name
from chatspace.service import Service
from chatspace.ui import markdown
from chatspace.ui.chat_settings import MODES, SAMPLING, as_values, default_values, needs
from chatspace.ui.client_api import chat_function
from chatspace.ui.handlers import Asked, Handlers
from chatspace.ui.layout import SLIDERS, Layout, slider_range
from chatspace.ui.presets import read_presets
from chatspace.ui.routes import STATIC, STATIC_PATH, build_routes
from chatspace.ui.transcript import PARTS

MOUNT = "chatspace"
QUEUE_POLL_SECONDS = 0.04
INNER: dict[str, Any] = {"api_visibility": "undocumented", "show_progress": "hidden"}


class Page:
    def __init__(self, service: Service) -> None:
        self._service, settings = service, service.settings
        self._handlers = Handlers(service)
        self._presets = read_presets(settings.presets)
        self._feedback = Feedback(settings.feedback) if settings.feedback else None
        self._title = settings.title or Path(split_name(settings.model)[0]).name
        self.routes = [Mount(f"/{MOUNT}", build_routes(service, self._handlers, self._feedback))]
        defaults = default_values(settings.sampling_defaults(), settings.system_prompt)
        script = f"import(new URL('{MOUNT}{STATIC_PATH}/main.js', document.baseURI)).then(m => m.start({{props, trigger, watch}}))"
        with gr.Blocks(title=self._title, fill_width=True, analytics_enabled=False) as self.blocks:
            self._layout = Layout(settings, defaults, script)
            self._wire()
        self.blocks.queue(default_concurrency_limit=None, max_size=2 * limits.OPEN_REPLIES)
        # By default Gradio's queue wakes every millisecond, which takes a core from the model each time.
        queue = self.blocks._queue
        queue.sleep_when_free, queue.progress_update_sleep_when_free = QUEUE_POLL_SECONDS, 5

    def looks(self) -> dict[str, Any]:
        """The arguments of `launch` that belong to the page."""
        fonts: Any = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "Consolas", "monospace"]}
        styles = [(STATIC / name).read_text(encoding="utf-8") for name in ("page.css", "transcript.css", "icons.css")]
        for style, scope in (("xcode", ".code"), ("github-dark", ".dark .code")):
            styles += HtmlFormatter(style=style).get_token_style_defs(scope)
        theme = gr.themes.Base(primary_hue="indigo", neutral_hue="zinc", **fonts)
        # In the head, since Gradio rewrites the selectors of what it is given as `css`, and main.js comes too late.
        framed = "<script>document.documentElement.classList.toggle('framed', top !== self)</script>"
        return {"theme": theme, "head": f"{framed}<style>{''.join(styles)}</style>", "footer_links": []}

    def close(self) -> None:
        if self._feedback:
            self._feedback.close()

    def _wire(self) -> None:
        layout = self._layout
        bridge, controls = layout.bridge, list(layout.controls.values())
        views = [bridge, layout.history, *layout.sides]
        # The script asks for these by triggering an event on the bridge. Gradio sends the chat as text.
        send = "(_, ...values) => [window.chatspace.request(values), ...values.map(() => null)]"
        acted = bridge.submit(
            self._act, [bridge, *controls], views, js=send, preprocess=False, trigger_mode="multiple", **INNER
        )
        acted.then(None, bridge, js="(news) => { window.chatspace.ended(news) }")
        bridge.select(None, None, controls, js="() => window.chatspace.controlValues()")
        gr.on(
            [control.change for control in controls],
            None,
            controls,
            js="(...values) => { window.chatspace?.controlsChanged(values) }",
            trigger_mode="always_last",
        )
        self.blocks.load(self._about, None, [layout.about, layout.welcome, *controls], **INNER)
        layout.about.change(
            None, layout.about, js="(about) => { window.chatspaceAbout = about; window.chatspace?.learn(about) }"
        )
        gr.api(chat_function(self._service), api_name="chat")

    async def _act(self, request: gr.Request, payload: str, *_: Any) -> AsyncGenerator[list[Any], None]:
        try:
            asked = Asked.model_validate_json(payload)
        except (ValidationError, InvalidRequest) as error:
            reason = InvalidRequest.from_validation(error) if isinstance(error, ValidationError) else error
            yield [{"done": True, "error": f"This chat can't be read. {reason}"}, *[gr.skip()] * 3]
            return
        visitor = self._service.visitor(request.request, asked.visitor)  # type: ignore[arg-type]
        async with contextlib.aclosing(self._handlers.act(asked, visitor)) as views:
            async for view in views:
                sides = [gr.skip()] * 2 if view.sides is None else [*view.sides, [], []][:2]
                yield [view.news, gr.skip() if view.history is None else view.history, *sides]

    async def _about(self) -> AsyncGenerator[list[Any], None]:
        """Says what loading is doing, then fits the page to the engine."""
        service, controls = self._service, self._layout.controls
        while not service.ready and not service.closing:
            yield [self._facts(), self._welcome(), *[gr.skip()] * len(controls)]
            said = service.status
            for _ in range(20):
                if service.status == said and not service.ready:
                    await asyncio.sleep(0.1)
        if service.ready:
            yield [self._facts(), self._welcome(), *map(self._fitted, controls)]

    def _facts(self) -> dict[str, Any]:
        service, settings = self._service, self._service.settings
        engine = service.engine if service.ready else None
        sampling: Sampling = engine.defaults if engine else settings.sampling_defaults()
        return {
            "ready": service.ready,
            "context": engine and engine.context,
            "controls": list(self._layout.controls),
            "defaults": default_values(sampling, engine.system_prompt if engine else settings.system_prompt),
            "kinds": {"system": ["system"], "sampling": SAMPLING},
            "presets": {
                "system": {name: {"system": text} for name, text in self._presets.system.items()},
                "sampling": {
                    name: as_values(one.model_dump(exclude_unset=True)) for name, one in self._presets.sampling.items()
                },
            },
            "limits": {"upload": limits.UPLOAD_BYTES, "body": limits.BODY_BYTES},
        }

    def _welcome(self) -> str:
        service, settings = self._service, self._service.settings
        engine = service.engine if service.ready else None
        link = f"https://huggingface.co/{split_name(engine.model)[0]}" if engine and engine.revision else None
        title = settings.title or (Path(split_name(engine.model)[0]).name if engine else self._title)
        examples = settings.examples or self._presets.examples
        return str(PARTS.welcome(title, markdown.render(settings.description), engine, link, service.status, examples))

    def _fitted(self, name: str) -> Any:
        engine, plain = self._service.engine, name.removeprefix("b_")
        update: dict[str, Any] = {"visible": needs(name) in (None, *engine.supports)}
        if plain in SLIDERS:
            update |= slider_range(plain, getattr(engine.defaults, plain))
        if plain == "max_tokens" and engine.context:
            update["maximum"] = max(min(engine.context, limits.REPLY_TOKENS), engine.defaults.max_tokens)
        if name == "mode":
            update["choices"] = [mode for mode in MODES if mode != "Completion" or "completion" in engine.supports]
        return gr.update(**update)
