"""Two replies of which the browser learns only the answers, until the visitor has voted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from chatspace.chats.records import ChatRecord, Node, new_id
from chatspace.chats.votes import Choice
from chatspace.engines import Reply, Text
from chatspace.tools.loop import TurnReply

STRIDE = 8
"""Text is shown in steps of this many characters. A cut at the end of a token would mark the slower model."""
SLOWEST = 30
"""Characters a second."""
SECONDS_TO_MEASURE = 0.3
RESULTS = {"a": ("won", "lost"), "b": ("lost", "won"), "tie": ("tie", "tie"), "neither": ("neither", "neither")}


def words_of(reply: Reply) -> str:
    """Its answer, after any words before its calls of tools, so that what is shown only grows."""
    rounds = reply.rounds if isinstance(reply, TurnReply) else ()
    return "\n\n".join(filter(None, [*(one.message.text for one in rounds), reply.answer]))


@dataclass
class _Speed:
    """Of one reply, from its first text to its latest."""

    first_time: float
    first_length: int
    per_second: float = math.inf
    ended: bool = False

    def note(self, reply: Reply, length: int, now: float) -> None:
        if not self.ended and now - self.first_time > SECONDS_TO_MEASURE:
            self.per_second = (length - self.first_length) / (now - self.first_time)
        self.ended = reply.finish_reason is not None


class Lockstep:
    """Both replies grow alike, at the slower model's speed. That speed holds on after the shorter one has ended."""

    def __init__(self) -> None:
        self._length, self._time = 0.0, 0.0
        self._speeds: dict[int, _Speed] = {}

    def texts(self, replies: Sequence[Reply], now: float) -> list[str]:
        texts = list(map(words_of, replies))
        sides = list(zip(replies, map(len, texts), strict=True))
        for side, (reply, length) in enumerate(sides):
            if length:
                self._speeds.setdefault(side, _Speed(now, length)).note(reply, length, now)
        written = min((length for reply, length in sides if not reply.finish_reason), default=math.inf)
        speed = max(min((speed.per_second for speed in self._speeds.values()), default=0), SLOWEST)
        allowed = self._length + speed * max(now - self._time, 1e-9)
        longest = max(map(len, texts)) + STRIDE
        self._length, self._time = max(self._length, min(allowed, written, longest)), now
        return [text[: int(self._length) // STRIDE * STRIDE] for text in texts]


def mask(node: Node) -> Node:
    """Take all that could tell its model off `node`. Returns the reply that the model is to write in its place."""
    hidden = node.model_copy(update={"id": new_id(), "replaces": [node.id]})
    node.settings = {"mode": "Arena", "schema": node.settings.get("schema", "")}
    return hidden


def show(masks: Sequence[Node], texts: Sequence[str]) -> None:
    for node, text in zip(masks, texts, strict=True):
        node.parts = [Text(text)] if text else []


def reveal(chat: ChatRecord, replies: Sequence[Node], choice: Choice | None = None) -> None:
    """They take their masks' places. The chat goes on from the winner."""
    masks = {mask_id for reply in replies for mask_id in reply.replaces} - {node.parent for node in chat.nodes}
    chat.nodes = [node for node in chat.nodes if node.id not in masks]
    known = {node.id for node in chat.nodes}
    for reply, result in zip(replies, RESULTS[choice] if choice else (None, None), strict=True):
        if reply.id not in known:
            chat.nodes.append(reply.model_copy(update={"vote": result}))
    chat.compared = [reply.id for reply in replies]
    chat.head = chat.compared[1 if choice == "b" else 0]
