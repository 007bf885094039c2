"""Pieces of documents, and how they stand in a prompt."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from chatspace.engines import Engine, Message, Text
from chatspace.tokens import shortened, tokens_in

PASSAGE_BYTES, OVERLAP_BYTES = 900, 120
"""Bytes, since a Chinese character takes three and says about as much as three letters."""
WINDOW_BYTES = 16 * PASSAGE_BYTES
INTRODUCTION = "These passages from documents may help to answer the message that follows them."


@dataclass(frozen=True)
class Passage:
    file: str
    text: str
    page: int | None = None

    @property
    def source(self) -> str:
        return f"{self.file}, page {self.page}" if self.page else self.file


def split(file: str, text: str, page: int | None = None) -> list[Passage]:
    """At the largest boundaries that fit: paragraphs, then lines, sentences and words."""
    from semantic_text_splitter import TextSplitter

    data = text.encode(errors="replace")
    share = len(text) / len(data) if data else 1
    splitter = TextSplitter(int(PASSAGE_BYTES * share), int(OVERLAP_BYTES * share))
    windows = _windows(data.decode(), int(WINDOW_BYTES * share))
    return [Passage(file, piece, page) for window in windows for piece in splitter.chunks(window)]


def _windows(text: str, size: int) -> Iterator[str]:
    """The splitter takes time by the square of a line's length, so it gets a stretch at a time."""
    start = 0
    while len(text) - start > size:
        end = start + size
        breaks = (text.rfind(mark, start + size // 2, end) for mark in ("\n\n", "\n", ". ", "。", " "))
        end = next((at + 1 for at in breaks if at >= 0), end)
        yield text[start:end]
        start = end
    yield text[start:]


def fitting(engine: Engine, passages: Iterable[Passage], room: int) -> list[Passage]:
    """As many as `room` tokens hold. If that is none, the start of the first."""
    kept: list[Passage] = []
    for passage in passages:
        if (tokens := tokens_in(engine, passage.text)) > room:
            start = "" if kept else shortened(engine, passage.text, room)
            return [replace(passage, text=start)] if start else kept
        kept.append(passage)
        room -= tokens
    return kept


def with_passages(question: Message, passages: Sequence[Passage]) -> Message:
    """They stay in the message that they were found for, so later turns start with what the model has cached."""
    if not passages:
        return question
    return question.with_parts(Text("\n\n".join([INTRODUCTION, *map(_quoted, passages), ""])), *question.parts)


def _quoted(passage: Passage) -> str:
    inside = f"source={json.dumps(passage.source, ensure_ascii=False)}>\n{passage.text}"
    return "<passage " + inside.replace("</passage", "< /passage") + "\n</passage>"
