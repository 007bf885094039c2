"""A chat as the HTML that the Chatbot components show."""

import math
import time
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from chatspace.chats.records import ChatRecord, Node, Stats
from chatspace.engines import Reply, split_reasoning
from chatspace.ui import markdown

Shown = list[dict[str, Any]]
"""A Chatbot's value."""

_SOURCE = (Path(__file__).parent / "parts.html").read_text(encoding="utf-8")
_plain = lambda value: value if isinstance(value, Markup) else Markup(markdown.escape(str(value)))  # noqa: E731
PARTS: Any = jinja2.Environment(autoescape=True, finalize=_plain).from_string(_SOURCE).module

DRAWING_SECONDS = 1.5
LONGEST_MARKDOWN = 100_000
"""A chat is drawn from its newest message back. Past either limit, text is shown plain."""
ENDINGS = {
    "length": "Cut off at the length limit.",
    "stopped": "Stopped.",
    "error": "Ended by an error.",
    "edited": "Edited.",
    None: "Cut off before it was finished.",
}


def _message(role: str, *parts: str) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": str(part)} for part in parts]}


def _prose(html: str) -> str:
    return f'<div class="prose-text">{html}</div>'


@lru_cache(1024)
def _remembered(visitor: str, text: str) -> str:
    """By visitor, so that how fast a chat is drawn says nothing about other people's."""
    return markdown.render(text)


def facts(stats: Stats | None) -> str:
    if not stats or not stats.completion_tokens:
        return ""
    speed = f" · {stats.tokens_per_second:.{0 if stats.tokens_per_second >= 10 else 1}f} tokens/s"
    count = f"{stats.completion_tokens:,} token{'s' * (stats.completion_tokens != 1)}"
    return f"{count}{speed * bool(stats.tokens_per_second)} · first in {stats.first_token_seconds:.2f} s"


def waiting_words(reply: Reply) -> str:
    if reply.queue_position:
        return f"Number {reply.queue_position} in the queue"
    if 0 < reply.read_tokens < reply.prompt_tokens:
        return f"Reading: {reply.read_tokens:,} of {reply.prompt_tokens:,} tokens"
    return "Reading"


class Transcript:
    """Draws one chat for one visitor. `can` is what the engine supports, and "rate" when feedback is on."""

    def __init__(self, chat: ChatRecord, visitor: str, can: Collection[str], token_view: bool) -> None:
        self._chat, self._visitor, self._can, self._token_view = chat, visitor, can, token_view
        self._growing: defaultdict[tuple[str, str], markdown.Growing] = defaultdict(markdown.Growing)
        self._deadline = math.inf

    def history(self, end: str | None, dropped: int | None = None) -> Shown:
        """The branch up to `end`. Its first `dropped` messages, by default as for its last reply, are marked unseen."""
        path, children = self._chat.path(end), defaultdict(list)
        for node in self._chat.nodes:
            children[node.parent].append(node.id)
        if dropped is None:
            dropped = next((node.stats.dropped_messages for node in reversed(path) if node.stats), 0)
        said = [at for at, node in enumerate(path) if node.content()]
        first_seen = said[dropped] if 0 < dropped < len(said) else 0
        self._deadline, shown = time.thread_time() + DRAWING_SECONDS, []
        for at, node in reversed(list(enumerate(path))):
            if node.role == "user":
                html = str(PARTS.question(node, children[node.parent]))
            else:
                last, ending = node.id == self._chat.head, ENDINGS.get(node.ended, "")
                answer = split_reasoning(node.text).answer  # what Copy takes, where it isn't all the text
                answer_alone = None if answer == node.text else answer
                footer = PARTS.footer(
                    node, children[node.parent], facts(node.stats), ending, self._can, last, answer_alone
                )
                html = self._body(node, path[at - 1].content() if at else "") + str(footer)
            line = str(PARTS.context_line(first_seen)) if at == first_seen > 0 else ""
            shown.append(
                _message(node.role, f'{line}<div class="turn {node.role}{" unseen" * (at < first_seen)}">{html}</div>')
            )
        return shown[::-1]

    def side(self, node: Node, label: str) -> Shown:
        """One of two finished replies that are being compared."""
        footer = PARTS.keep(node, label, facts(node.stats), ENDINGS.get(node.ended, ""))
        return [_message("assistant", self._body(node, ""), footer)]

    def live(self, node: Node, prompt: str, status: str) -> Shown:
        """A reply that is being written, in parts, so that an update redraws only its end."""
        progress = PARTS.progress(status or facts(node.stats), bool(status))
        if node.settings.get("mode") == "Completion":
            return [_message("assistant", PARTS.completion(prompt, node.text), progress)]
        parts = split_reasoning(node.text, finished=False)
        thought = "".join(self._growing[node.id, "reasoning"].render(parts.reasoning))
        settled, rest = self._growing[node.id, "answer"].render(parts.answer)
        fold = PARTS.reasoning(thought, parts.thinking) if thought else "<span></span>"
        return [_message("assistant", fold, _prose(settled), _prose(rest), progress)]

    def _body(self, node: Node, prompt: str) -> str:
        if self._token_view and node.tokens:
            shown = [
                (index, text, None if logprob is None else math.exp(min(logprob, 0)))
                for index, (text, logprob, _) in enumerate(node.tokens)
            ]
            return str(PARTS.tokens(node, shown))
        if node.settings.get("mode") == "Completion":
            return str(PARTS.completion(prompt, node.text))
        parts = split_reasoning(node.text)
        fold = str(PARTS.reasoning(self._markdown(parts.reasoning), False)) if parts.reasoning else ""
        if node.settings.get("schema") and parts.answer and time.thread_time() < self._deadline:
            return fold + _prose(markdown.code_block(parts.answer, "json"))
        return fold + _prose(self._markdown(parts.answer))

    def _markdown(self, text: str) -> str:
        if len(text) > LONGEST_MARKDOWN or time.thread_time() > self._deadline:
            return f'<p class="unformatted">{markdown.escape(text)}</p>'
        return _remembered(self._visitor, text) if len(text) < 10_000 else markdown.render(text)


def as_markdown(chat: ChatRecord) -> str:
    """The branch that is shown, for export."""
    sections = [f"# {chat.title or 'Chat'}"]
    for message in chat.messages(chat.head, chat.settings.get("system")):
        parts = split_reasoning(message["content"]) if message["role"] == "assistant" else None
        quoted = ["> " + parts.reasoning.replace("\n", "\n> ")] if parts and parts.reasoning else []
        sections += [f"## {message['role'].title()}", *quoted, parts.answer if parts else message["content"]]
    return "\n\n".join(sections) + "\n"
