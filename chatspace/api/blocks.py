"""A growing reply as blocks that open, grow and close one after another, as the newer dialects send it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fastapi.sse import format_sse_event

from chatspace.api.choices import encode
from chatspace.api.said import Json
from chatspace.engines import ChatspaceError, Reply


class Source(NamedTuple):
    """The part of a reply that a block is filled from."""

    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""


@dataclass
class Block:
    source: Source
    index: int
    text: str = ""

    @property
    def arguments(self) -> Json | None:
        """Of a call, once they are whole."""
        try:
            arguments = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        return arguments if isinstance(arguments, dict) else None


class BlockWriter(ABC):
    """A dialect gives the events for each step, and the body that they add up to."""

    def __init__(self, parallel_calls: bool) -> None:
        self.blocks: list[Block] = []
        self._most_calls = None if parallel_calls else 1
        self._sent: dict[Source, str] = {}
        self._begun = False

    @abstractmethod
    def body(self, reply: Reply) -> Json: ...

    @abstractmethod
    def begun(self, reply: Reply) -> Iterable[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: Block, reply: Reply) -> Iterable[Json]: ...

    @abstractmethod
    def finished(self, reply: Reply) -> Iterable[Json]: ...

    @abstractmethod
    def failed(self, reply: Reply, error: ChatspaceError) -> Iterable[Json]: ...

    def whole(self, replies: Sequence[Reply]) -> bytes:
        [reply] = replies
        sources = self._sources(reply).items()
        self.blocks = [Block(source, index, text) for index, (source, text) in enumerate(sources)]
        return encode(self.body(reply)).encode()

    def events(self, replies: Sequence[Reply], error: ChatspaceError | None) -> bytes:
        [reply] = replies
        return b"".join(
            format_sse_event(event=event["type"], data_str=encode(event)) for event in self.new_events(reply, error)
        )

    def new_events(self, reply: Reply, error: ChatspaceError | None) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self.begun(reply)
        sources = self._sources(reply)
        if self.blocks and (source := self.blocks[-1].source) in sources:
            sources = {source: sources[source]} | sources  # the open block goes first
        for source, text in sources.items():
            if self._sent.get(source) != text and not self._waits(source, sources, reply):
                yield from self._write(source, text, reply)
        if error:
            yield from self.failed(reply, error)
        elif reply.finish_reason:
            if self.blocks:
                yield from self.closed(self.blocks[-1], reply)
            yield from self.finished(reply)

    def _sources(self, reply: Reply) -> dict[Source, str]:
        words = {Source("reasoning"): reply.reasoning, Source("text"): reply.answer}
        calls = {Source("call", call.id, call.name): call.arguments for call in reply.tool_calls[: self._most_calls]}
        return {source: text for source, text in words.items() if text} | calls

    def _waits(self, source: Source, sources: dict[Source, str], reply: Reply) -> bool:
        """A call's block can't be opened again, and a remote server may write several calls at once."""
        if reply.finish_reason or not self.blocks or (last := self.blocks[-1]).source == source:
            return False
        return last.source.kind == "call" and last.source in sources and last.arguments is None

    def _write(self, source: Source, text: str, reply: Reply) -> Iterator[Json]:
        new, self._sent[source] = text.removeprefix(self._sent.get(source, "")), text
        if not self.blocks or self.blocks[-1].source != source:
            if self.blocks:
                yield from self.closed(self.blocks[-1], reply)
            self.blocks.append(Block(source, len(self.blocks)))
            yield from self.opened(self.blocks[-1])
        if new:
            self.blocks[-1].text += new
            yield from self.grown(self.blocks[-1], new)
