"""How the page looks: our styles, then the owner's theme, colour and CSS, each over the one before."""

import logging
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import escape
from pygments.formatters import HtmlFormatter

from chatspace.engines import InvalidRequest, read_text, typed_path
from chatspace.settings import Settings
from chatspace.ui import colors, markdown
from chatspace.ui.owners_images import address_of, origin_of

log = logging.getLogger("chatspace")

STATIC = Path(__file__).parent / "static"
FONTS: Any = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "Consolas", "monospace"]}

Theme = gr.themes.ThemeClass


class Look:
    def __init__(self, settings: Settings, theme: Theme | None = None) -> None:
        if not isinstance(theme, Theme | None):
            raise InvalidRequest('theme must be a Gradio theme, such as gr.themes.Soft() or gr.Theme.from_hub("a/b").')
        self._theme, self._color = theme, settings.color
        self._css = read_text(typed_path(settings.css)) if settings.css else ""
        self.logo = address_of(settings.logo, is_logo=True) if settings.logo else ""
        sources = markdown.images_in(settings.description)
        self.description = markdown.render_with_images(settings.description, _found(sources))
        self.image_origins = sorted(set(filter(None, map(origin_of, [self.logo, *sources]))))
        """The only other sites that the page may fetch images from."""

    def for_gradio(self) -> dict[str, Any]:
        """Styles go in the head, since Gradio rewrites the selectors of what it is given as `css`."""
        files = ["page.css", "transcript.css", "icons.css"]
        if self._theme:
            files.append("themed.css")
        styles = [(STATIC / name).read_text(encoding="utf-8") for name in files]
        for style, scope in (("xcode", ".code"), ("github-dark", ".dark .code")):
            styles += HtmlFormatter(style=style).get_token_style_defs(scope)
        if self._color:
            styles.append(colors.styles(self._color))
        early = (STATIC / "early.js").read_text(encoding="utf-8")  # main.js comes too late for this
        head = f"<script>{early}</script><style>{''.join(styles)}</style>"
        if self._css:
            head += "<style>" + self._css.replace("</", r"<\/") + "</style>"
        if self.logo:
            head += f'<link rel="icon" href="{escape(self.logo)}" />'
        hue: Any = gr.themes.Color(**colors.palette(self._color)) if self._color else "indigo"
        theme = self._theme or gr.themes.Base(primary_hue=hue, neutral_hue="zinc", **FONTS)
        return {"theme": theme, "head": head, "footer_links": []}


def _found(sources: list[str]) -> dict[str, str]:
    addresses = {}
    for source in sources:
        try:
            addresses[source] = address_of(source)
        except InvalidRequest as error:
            log.warning("An image in the description is left out. %s", error)
    return addresses
