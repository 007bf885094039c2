"""The parser, and drawing a text whole or as it grows."""

import html
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from markdown_it import MarkdownIt

from chatspace.ui.markdown.formulas import DISPLAY, INLINE, formulas
from chatspace.ui.markdown.highlighting import highlighted
from chatspace.ui.markdown.leniency import leniency
from chatspace.ui.markdown.tables import INNER_BAR, tables

LONGEST_MARKDOWN = 100_000
SECONDS_TO_HIGHLIGHT = 1
"""For all the code in one text. What comes later is not coloured."""


def escape(text: str) -> str:
    return html.escape(_without_delimiters(text))


def _without_delimiters(text: str) -> str:
    return text.replace(INLINE, "\ufffd").replace(DISPLAY, "\ufffd").replace(INNER_BAR, "\ufffd")


def unformatted(text: str) -> str:
    return f'<p class="unformatted">{escape(text)}</p>'


def code_block(code: str, label: str = "", *, highlight: bool = True) -> str:
    language = next(iter(label.split()), "")
    body = (highlighted(_without_delimiters(code), language) if highlight else None) or escape(code)
    return (
        f'<div class="code"><div class="code-bar"><span>{escape(label)}</span>'
        '<button type="button" data-do="copy-code">Copy</button></div>'
        f'<pre tabindex="0"><code>{body.removesuffix(chr(10))}</code></pre></div>'
    )


def _render_code(_: Any, tokens: Sequence[Any], index: int, __: Any, env: Any) -> str:
    return code_block(
        tokens[index].content, tokens[index].info.strip(), highlight=time.monotonic() < env["highlight_until"]
    )


def _render_link(renderer: Any, tokens: Sequence[Any], index: int, options: Any, env: Any) -> str:
    tokens[index].attrs.update(target="_blank", rel="noopener noreferrer nofollow")
    return str(renderer.renderToken(tokens, index, options, env))


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


def _render_image(renderer: Any, tokens: Sequence[Any], index: int, options: Any, env: Any) -> str:
    image = tokens[index]
    if not (address := env["images"].get(_source_of(image))):
        return escape(image.content)
    image.attrs.update(src=address, referrerpolicy="no-referrer")
    return str(renderer.image(tokens, index, options, env))


def _source_of(image: Any) -> str:
    source = str(image.attrs["src"])
    return source if ":/" in source or source.startswith("data:") else unquote(source)


def _parser(kind: type[MarkdownIt], *without: str) -> MarkdownIt:
    # Without "reference", a line such as "[1]: https://..." is shown instead of swallowed, and blocks stand alone.
    parser = kind("js-default", {"breaks": True, "maxNesting": 40}).disable([*without, "reference", "entity"])
    parser.use(formulas).use(tables).use(leniency)
    parser.add_render_rule("fence", _render_code)
    parser.add_render_rule("code_block", _render_code)
    parser.add_render_rule("link_open", _render_link)
    return parser


_PARSER, _OWNERS_PARSER = _parser(_Parser, "image"), _parser(MarkdownIt)
_OWNERS_PARSER.add_render_rule("image", _render_image)


def images_in(text: str) -> list[str]:
    """Their URLs and paths."""
    inline = [child for token in _OWNERS_PARSER.parse(text) for child in token.children or ()]
    return [_source_of(token) for token in inline if token.type == "image"]


def render_with_images(text: str, addresses: Mapping[str, str]) -> str:
    """Only for the owner's own text. `addresses` has one for each of `images_in` it that is to be shown."""
    return str(_OWNERS_PARSER.render(_without_delimiters(text), {**_environment(growing=False), "images": addresses}))


def _is_bare_code(text: str) -> bool:
    """Every line is indented, and Markdown would eat that."""
    lines = [line for line in text.split("\n") if line.strip()]
    is_markdown = bool(lines) and re.match(r"\s*([-*+]\s|\d+[.)]\s|```|~~~)", lines[0])
    return bool(lines) and not is_markdown and all(line.startswith(("  ", "\t")) for line in lines)


def _environment(growing: bool) -> dict[str, float]:
    return {"highlight_until": 0 if growing else time.monotonic() + SECONDS_TO_HIGHLIGHT}


def render(text: str, *, growing: bool = False) -> str:
    if len(text) > LONGEST_MARKDOWN:
        return unformatted(text)
    text = _without_delimiters(text)
    return code_block(text) if _is_bare_code(text) else str(_PARSER.render(text, _environment(growing)))


class Growing:
    """Renders a text that only gets longer. Blocks that can no longer change are rendered once."""

    def __init__(self) -> None:
        self._settled_html = ""
        self._settled_text = ""

    def render(self, text: str) -> tuple[str, str]:
        """The HTML of the settled blocks, and of the rest."""
        if not text.startswith(self._settled_text):
            self._settled_html = self._settled_text = ""
        rest = _without_delimiters(text[len(self._settled_text) :])
        bare_code = not self._settled_text and _is_bare_code(rest)
        if bare_code or len(rest) > LONGEST_MARKDOWN or "\r" in rest:  # \r would upset the count of lines
            return self._settled_html, render(rest, growing=True)
        tokens, lines = _PARSER.parse(rest), rest.split("\n")
        # A block settles the ones before it once its first line is whole: "2" could yet become a list's "2.".
        starts = [(at, t.map[0]) for at, t in enumerate(tokens) if t.level == 0 and t.map and t.map[0] < len(lines) - 2]
        at, line = starts[-1] if starts else (0, 0)
        self._settled_html += _PARSER.renderer.render(tokens[:at], _PARSER.options, _environment(growing=False))
        self._settled_text = text[: len(self._settled_text) + sum(map(len, lines[:line])) + line]
        return self._settled_html, _PARSER.renderer.render(tokens[at:], _PARSER.options, _environment(growing=True))
