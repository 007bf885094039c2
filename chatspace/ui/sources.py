"""Finding the passages for a reply on the page: in its chat's long attachments, and in the owner's documents."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

from chatspace import limits
from chatspace.chats.records import Attachment, ChatRecord, Node
from chatspace.documents.passages import Passage, fitting, split
from chatspace.engines import Engine, TooLarge, Visitor
from chatspace.service import Service
from chatspace.tokens import context_of, tokens_in

if TYPE_CHECKING:
    from chatspace.documents.index import Index

KEPT_INDEXES = 4
File = tuple[str, str, tuple[int, ...]]
"""An attachment's name, text and page ends, as a key."""


def sources_for(chat: ChatRecord, reply: Node, engine: Engine, service: Service, visitor: Visitor) -> list[Passage]:
    """They take at most half of what the question leaves of the context."""
    path = chat.path(reply.parent)
    files = [] if service.settings.lock else [file for node in path for file in node.files if file.searched]
    if not path or not (files or service.documents):
        return []
    question = path[-1]
    attached = _from_attachments(files, question, visitor) if files else []
    owners = service.documents.passages_for(question.text, engine) if service.documents else []
    return fitting(engine, [*attached, *owners], _room(engine, question))


def _room(engine: Engine, question: Node) -> int:
    context = context_of(engine)
    return (context - tokens_in(engine, question.message.text[: 8 * context])) // 2


def _from_attachments(files: Sequence[Attachment], question: Node, visitor: Visitor) -> list[Passage]:
    """Of a new file in which nothing matches, as for "Sum this up", the model gets the start."""
    limits.check_count(len(files), limits.SEARCHED_FILES, "This chat", "long attachments")
    if sum(len(file.text) for file in files) > limits.SEARCHED_CHARACTERS:
        raise TooLarge(
            f"This chat's attachments are too long to search: the limit is {limits.SEARCHED_CHARACTERS:,} characters. "
            "Start a new chat."
        )
    index = _index(visitor, tuple((file.name, file.text, tuple(file.page_ends)) for file in files))
    found = index.search(question.text, limits.PASSAGES_OF_ATTACHMENTS) if index else []
    new = [file.name for file in question.files if file.searched]
    for name in new:
        if index and all(passage.file != name for passage in found):
            start = [passage for passage in index.passages if passage.file == name]
            found += start[: max(limits.PASSAGES_OF_ATTACHMENTS // len(new), 1)]
    return found


@lru_cache(KEPT_INDEXES)
def _index(visitor: Visitor, files: tuple[File, ...]) -> "Index | None":
    """By visitor, so that how fast it is says nothing about other people's files."""
    from chatspace.documents.index import Index

    passages = [passage for file in files for passage in _passages_of(*file)]
    return Index.of(passages) if passages else None


def _passages_of(name: str, text: str, page_ends: Sequence[int]) -> list[Passage]:
    if not page_ends:
        return split(name, text)
    pages = enumerate(pairwise([0, *page_ends]), 1)
    return [passage for number, (start, end) in pages for passage in split(name, text[start:end], number)]
