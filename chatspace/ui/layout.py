"""The page's components. Wiring is in page.py, and behaviour in handlers.py."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gradio as gr

from chatspace.engines import DEFAULT_CONTEXT, Sampling
from chatspace.settings import Settings
from chatspace.ui.chat_settings import SIDES, Values
from chatspace.ui.choices import modes
from chatspace.ui.markdown import LATEX_DELIMITERS
from chatspace.ui.transcript import PARTS

SLIDERS = {
    "temperature": ("Temperature", 0, 2, 0.05),
    "top_p": ("Top-p", 0, 1, 0.01),
    "max_tokens": ("Max tokens", 1, DEFAULT_CONTEXT, 1),
    "top_k": ("Top-k", 0, 200, 1),
    "min_p": ("Min-p", 0, 1, 0.01),
    "repetition_penalty": ("Repetition penalty", 1, 2, 0.01),
    "repetition_window": ("Repetition window", 0, 512, 1),
    "presence_penalty": ("Presence penalty", -2, 2, 0.05),
    "frequency_penalty": ("Frequency penalty", -2, 2, 0.05),
}


def _static(html: str, **options: Any) -> gr.HTML:
    """Only for our own markup: Gradio runs `${...}` in a template as JavaScript."""
    return gr.HTML(html_template=str(html), js_on_load=None, apply_default_css=False, **options)


def _chatbot(elem_id: str, label: str) -> gr.Chatbot:
    """It shows HTML from transcript.py, where all text has been escaped."""
    return gr.Chatbot(
        elem_id=elem_id,
        label=label,
        show_label=False,
        container=False,
        height=None,
        autoscroll=False,
        buttons=[],
        layout="panel",
        render_markdown=False,
        sanitize_html=False,
        group_consecutive_messages=False,
        latex_delimiters=LATEX_DELIMITERS,
        min_width=0,
    )


def slider_range(name: str, value: float) -> dict[str, Any]:
    """Wide enough for the default, whatever the owner or the model has made it."""
    _, low, high, _ = SLIDERS[name]
    return {"minimum": min(low, value), "maximum": max(high, value)}


class Layout:
    def __init__(self, settings: Settings, defaults: Values, script: str, logo: str, several: bool) -> None:
        self.controls: dict[str, Any] = {}
        self._defaults, self._several = defaults, several
        with gr.Row(elem_id="app"):
            with gr.Column(elem_id="chats", elem_classes="panel-side"):
                _static(PARTS.chats())
            with gr.Column(elem_id="main", min_width=0) as self._main:
                self._conversation(settings, logo)
            with gr.Column(elem_id="settings", elem_classes="panel-side"):
                self._settings(settings)
        # It starts the page's script and carries its events, and shows nothing.
        self.bridge = gr.HTML(html_template="", js_on_load=script, elem_id="bridge")

    @contextlib.contextmanager
    def tab(self, name: str) -> Iterator[None]:
        with self._main, gr.Column(elem_classes="own-tab"):
            gr.HTML(str(PARTS.tab_name(name)), js_on_load=None, apply_default_css=False, elem_classes="tab-name")
            yield

    def _conversation(self, settings: Settings, logo: str) -> None:
        _static(PARTS.header(logo, self._several, settings.arena))
        with gr.Column(elem_id="chatbot"):
            self.welcome = gr.HTML(elem_id="welcome", js_on_load=None, apply_default_css=False)
            self.history = _chatbot("history", "Conversation")
            with gr.Row(elem_id="live"):
                self.sides = [_chatbot("side-a", "Reply"), _chatbot("side-b", "Second reply")]
        with gr.Column(elem_id="composer"):
            _static(PARTS.ballot() + PARTS.above_box())
            with gr.Row(elem_id="box"):
                if not settings.lock:
                    _static(PARTS.attach(), elem_id="attach")
                gr.Textbox(
                    elem_id="message",
                    label="Message",
                    placeholder="Type a message",
                    show_label=False,
                    container=False,
                    max_lines=8,
                    min_width=0,
                    interactive=True,
                )
                gr.Button("Send", elem_id="send", variant="primary", scale=0, min_width=0)
                gr.Button("Stop", elem_id="stop", scale=0, min_width=0)
            _static(PARTS.below_box())

    def _add(self, name: str, kind: Any, **options: Any) -> None:
        options.setdefault("elem_id", name.replace("_", "-"))
        self.controls[name] = kind(
            value=self._defaults[name], interactive=True, elem_classes=f"control-{name}", **options
        )

    def _settings(self, settings: Settings) -> None:
        locked, compared = settings.lock, "models or settings" if self._several else "settings"
        _static(PARTS.settings_head())
        if not locked:
            with gr.Row(elem_id="sides"):
                for side, letter in zip(SIDES, "ab", strict=True):
                    with gr.Column(elem_id=f"side-{letter}-settings"):
                        self._side(side)
            self._add(
                "mode",
                gr.Radio,
                choices=modes(settings),
                label="Mode",
                info=f"Compare tries two {compared} side by side. Completion continues raw text.",
            )
            self._add(
                "thinking", gr.Checkbox, label="Thinking", info="The model reasons before it answers.", visible=False
            )
        self._add(
            "token_view",
            gr.Checkbox,
            label="Token view",
            info="Colour new replies by each token's probability. Click one for alternatives.",
        )
        if self._several:
            _static(PARTS.judge_menu())
        if locked:
            return
        self._add(
            "schema",
            gr.Textbox,
            label="JSON schema",
            lines=2,
            placeholder='{"type": "object"}',
            info="Replies will be JSON that follows this schema.",
        )

    def _side(self, side: str) -> None:
        def info(name: str) -> str | None:
            return Sampling.model_fields[name].description

        system_id = "b-system-prompt" if side else "system-prompt"
        self._add(
            side + "system",
            gr.Textbox,
            label="System prompt",
            lines=3,
            elem_id=system_id,
            max_lines=8,
            placeholder="Instructions that the model reads before the chat",
        )
        _static(PARTS.presets("system", SIDES.index(side), "System prompt presets"))
        for name, (label, _, _, step) in SLIDERS.items():
            limits = slider_range(name, self._defaults[name])
            self._add(side + name, gr.Slider, label=label, step=step, info=info(name), buttons=[], **limits)
        self._add(side + "seed", gr.Textbox, label="Seed", max_lines=1, placeholder="Random", info=info("seed"))
        self._add(
            side + "stop",
            gr.Textbox,
            label="Stop strings",
            lines=1,
            max_lines=6,
            placeholder="One per line",
            elem_id=f"{side}stop-strings",
            info="The reply ends before any of these. \\n is a line break.",
        )
        _static(PARTS.presets("sampling", SIDES.index(side), "Sampling presets"))
