"""A chat as the HTML that the Chatbot components show."""

import json
import math
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from chatspace import limits
from chatspace.chats.records import ChatRecord, Node, Stats, Token, characters_in
from chatspace.engines import Message, TooLarge
from chatspace.tools.loop import Approval
from chatspace.ui import markdown

Shown = list[dict[str, Any]]
"""A Chatbot's value."""

_SOURCE = (Path(__file__).parent / "parts.html").read_text(encoding="utf-8")
_plain = lambda value: value if isinstance(value, Markup) else Markup(markdown.escape(str(value)))  # noqa: E731
PARTS: Any = jinja2.Environment(autoescape=True, finalize=_plain).from_string(_SOURCE).module

DRAWING_SECONDS = 1.5
"""A chat is drawn from its newest message back. After this long, text is shown plain."""
FOLD_CHARACTERS = 100
"""What a fold counts for besides its text."""
ENDINGS = {
    "length": "Cut off at the length limit.",
    "stopped": "Stopped.",
    "error": "Ended by an error.",
    "edited": "Edited.",
    None: "Cut off before it was finished.",
}
VOTES: dict[str | None, str] = {"won": "Your vote", "tie": "Tie", "neither": "Neither was good"}
EMPTY = "The model ended its turn without an answer."
CONTEXT_FULL = "Cut off: the model's context is full."
OUT_OF_THINKING = "It reached the length limit while still thinking, so there is no answer yet."


def _message(role: str, *parts: str) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": str(part)} for part in parts]}


def _prose(html: str) -> str:
    return f'<div class="prose-text">{html}</div>'


@lru_cache(1024)
def _remembered(visitor: str, text: str) -> str:
    """By visitor, so that how fast a chat is drawn says nothing about other people's."""
    return markdown.render(text)


def summary(stats: Stats | None) -> str:
    if not stats or not stats.completion_tokens:
        return ""
    speed = f" · {stats.tokens_per_second:.{0 if stats.tokens_per_second >= 10 else 1}f} tokens/s"
    count = "1 token" if stats.completion_tokens == 1 else f"{stats.completion_tokens:,} tokens"
    return f"{count}{speed if stats.tokens_per_second else ''} · first in {stats.first_token_seconds:.2f} s"


def _probability(token: Token) -> float | None:
    _, logprob, _ = token
    return None if logprob is None else math.exp(min(logprob, 0))


def _ending(node: Node) -> str:
    if node.ended == "stop" and not (node.text.strip() or node.message.tool_calls):
        return EMPTY
    return OUT_OF_THINKING if node.ended == "length" and node.message.thinking else ENDINGS.get(node.ended, "")


def check_showable(chat: ChatRecord) -> None:
    shown = [*chat.path(chat.head), *map(chat.node, chat.compared[1:])]
    sizes = [len(file.name) for node in shown for file in node.files]
    sizes += [len(text) for node in shown for part in node.parts for text in vars(part).values()]
    sizes += [len(one.message.text) for one, reply in pairwise(shown) if reply.settings.get("mode") == "Completion"]
    sizes += [len(one.text) + len(one.source) + FOLD_CHARACTERS for node in shown for one in node.sources]
    sizes += [len(str(message)) + FOLD_CHARACTERS for node in shown for message in node.calls_and_results]
    if sum(sizes) > limits.SHOWN_CHARACTERS:
        raise TooLarge(
            f"This chat is too long to show: the limit is {limits.SHOWN_CHARACTERS:,} characters. You can still export it."
        )


class Transcript:
    """Draws one chat for one visitor. `can` is what the engine supports, "rate" when feedback is on, and "name"
    when there are several models. `scores` are the replies' tokens as the model `judge` sees them."""

    def __init__(
        self,
        chat: ChatRecord,
        visitor: str,
        can: Collection[str],
        token_view: bool,
        context: int | None = None,
        judge: str | None = None,
        scores: Mapping[str, list[Token]] | None = None,
    ) -> None:
        self._context, self._judge, self._scores = context, judge, {} if scores is None else scores
        self._chat, self._visitor, self._can, self._token_view = chat, visitor, can, token_view
        self._growing: defaultdict[tuple[str, str], markdown.Growing] = defaultdict(markdown.Growing)
        self._deadline, self._tokens_left = math.inf, limits.SHOWN_TOKENS

    def history(self, end: str | None, dropped: int | None = None) -> Shown:
        """The branch up to `end`. Its first `dropped` messages, by default as for its last reply, are marked unseen."""
        path, children = self._chat.path(end), defaultdict(list)
        for node in self._chat.nodes:
            children[node.parent].append(node.id)
        if dropped is None:
            dropped = next((node.stats.dropped_messages for node in reversed(path) if node.stats), 0)
        said = [at for at, node in enumerate(path) for _ in range(node.message_count)]
        first_seen = said[dropped] if 0 < dropped < len(said) else 0
        self._deadline, shown = time.monotonic() + DRAWING_SECONDS, []
        self._tokens_left = limits.SHOWN_TOKENS
        for at, node in reversed(list(enumerate(path))):
            if node.role == "user":
                html = str(PARTS.question(node, children[node.parent]))
            elif node.role == "tool":
                html = str(PARTS.tool("Result", node.text))
            else:
                last = node.id == self._chat.head
                full = self._fills_context(node, earlier=bisect_left(said, at - 1))
                go_on = (
                    last
                    and node.ended != "stop"
                    and not (full or node.is_blind)
                    and (not characters_in(node.parts) or self._can_go_on(node))
                )
                ending = CONTEXT_FULL if full else _ending(node)
                can = () if node.is_blind else self._can
                footer = PARTS.footer(node, children[node.parent], summary(node.stats), ending, can, last, go_on)
                html = self._byline(node) + self._reply(node, path[at - 1] if at else None) + str(footer)
            unseen = " unseen" if at < first_seen else ""
            line = str(PARTS.context_line(first_seen)) if at == first_seen > 0 else ""
            role = "user" if node.role == "user" else "assistant"
            shown.append(_message(role, f'{line}<div class="turn {role}{unseen}">{html}</div>'))
        undone = children[end] if end == self._chat.head else []
        return shown[::-1] + [_message("assistant", PARTS.undone(question)) for question in undone[-1:]]

    def _can_go_on(self, reply: Node) -> bool:
        return "continue" in self._can and not (reply.text and reply.settings.get("schema"))

    def _fills_context(self, reply: Node, earlier: int) -> bool:
        """And none of the `earlier` messages before its question is left to make room."""
        if not (reply.ended == "length" and reply.stats and self._context):
            return False
        no_room = reply.settings.get("mode") == "Completion" or earlier <= reply.stats.dropped_messages
        return no_room and reply.stats.prompt_tokens + reply.stats.completion_tokens >= self._context - 1

    def side(self, node: Node, label: str) -> Shown:
        """One of two finished replies that are being compared."""
        footer = PARTS.keep(node, label, summary(node.stats), _ending(node))
        return [_message("assistant", self._byline(node, label) + self._reply(node, None), footer)]

    def _byline(self, node: Node, label: str = "") -> str:
        if node.is_blind:
            return str(PARTS.byline(f"Model {label}" if label else "An unnamed model", None))
        return str(PARTS.byline(node.model, VOTES.get(node.vote))) if node.model and "name" in self._can else ""

    def live_masked(self, mask: Node, approval: Approval | None) -> Shown:
        """`live` for the arena."""
        asking = [PARTS.approval(approval.call, approval)] if approval else []
        settled, rest = self._growing[mask.id, "answer"].render(mask.text)
        byline, progress = self._byline(mask, "AB"[self._chat.compared.index(mask.id)]), PARTS.progress("Writing", True)
        return [_message("assistant", byline, *asking, _prose(settled), _prose(rest), progress)]

    def live(self, node: Node, status: str, approval: Approval | None = None) -> Shown:
        """A reply that is being written, in parts, so that an update redraws only its end."""
        progress, message = PARTS.progress(status or summary(node.stats), bool(status)), node.message
        byline = filter(None, [self._byline(node)])
        if node.settings.get("mode") == "Completion":
            completion = PARTS.completion(self._chat.node(node.parent).message.text, message.text)
            return [_message("assistant", *byline, completion, progress)]
        thought = "".join(self._growing[node.id, "reasoning"].render(message.reasoning))
        settled, rest = self._growing[node.id, "answer"].render(message.text)
        fold = PARTS.reasoning(thought, message.thinking) if thought else "<span></span>"
        earlier = [self._rounds(node, approval)] if node.rounds else []
        return [_message("assistant", *byline, *earlier, fold, _prose(settled), _prose(rest), progress)]

    def _reply(self, node: Node, question: Node | None) -> str:
        return self._rounds(node) + self._body(node, question) + str(PARTS.sources(node.sources))

    def _rounds(self, node: Node, approval: Approval | None = None) -> str:
        drawn = []
        for one in node.rounds:
            message = one.message
            drawn += [self._fold(message), _prose(self._markdown(message.text)) if message.text else ""]
            for call, result in one.calls:
                asks = approval is not None and approval.call is call
                drawn.append(str(PARTS.approval(call, approval) if asks else PARTS.tool_call(call, result)))
        return f'<div class="rounds">{"".join(drawn)}</div>' if drawn else ""

    def _body(self, node: Node, question: Node | None) -> str:
        message = node.message
        if (scored := self._scores.get(node.id)) and len(scored) <= self._tokens_left:
            self._tokens_left -= len(scored)
            return str(
                PARTS.scored([(token[0], _probability(token), json.dumps(token)) for token in scored], self._judge)
            )
        if self._token_view and not self._judge and node.tokens and len(node.tokens) <= self._tokens_left:
            self._tokens_left -= len(node.tokens)
            shown = [(index, token[0], _probability(token)) for index, token in enumerate(node.tokens)]
            text = "".join(text for _, text, _ in shown)
            if len(text) <= 2 * characters_in(node.parts) + 1000:  # it is the message's text, with its markers
                apart = message.reasoning not in text  # as a remote server sends it
                return (self._fold(message) if apart else "") + str(PARTS.tokens(node, shown, self._can_go_on(node)))
        if node.settings.get("mode") == "Completion":
            return str(PARTS.completion(question.message.text if question else "", message.text))
        calls = "".join(str(PARTS.tool(f"Call of {call.name}", call.arguments)) for call in message.tool_calls)
        if node.settings.get("schema") and message.text and time.monotonic() < self._deadline:
            return self._fold(message) + _prose(markdown.code_block(message.text, "json")) + calls
        return self._fold(message) + _prose(self._markdown(message.text)) + calls

    def _fold(self, message: Message) -> str:
        return str(PARTS.reasoning(self._markdown(message.reasoning), False)) if message.reasoning else ""

    def _markdown(self, text: str) -> str:
        if time.monotonic() > self._deadline:
            return markdown.unformatted(text)
        return _remembered(self._visitor, text) if len(text) < 10_000 else markdown.render(text)
