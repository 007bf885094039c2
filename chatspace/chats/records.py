"""A chat as it is stored: in the browser, in exported files and in feedback. docs/chat-format.md describes it.

A chat is a tree of messages. An edit or a retry adds a sibling, so nothing is ever overwritten.
"""

import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from chatspace.documents.passages import Passage, with_passages
from chatspace.engines import (
    PICTURES_PER_CHAT,
    Image,
    InvalidRequest,
    Message,
    Part,
    Reasoning,
    Text,
    TooLarge,
    ToolCall,
    ToolResult,
    check_picture_count,
    parts_of,
    read_data_url,
    with_system,
)
from chatspace.limits import CHAT_MESSAGES, PDF_PAGES
from chatspace.tools.rounds import Round

VERSION = 2
FORMAT = "chatspace-chats"
TITLE_LENGTH = 60
NAME_LENGTH = 200
ID = r"^[\w-]{1,64}$"

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list from outside. Checking stops at its first bad item, since an error takes more memory than an item."""

Ending = Literal["stop", "length", "stopped", "error", "edited"]
Token = tuple[str, float | None, Items[tuple[str, float]]]
"""Its text, its log-probability where that is known, and the likeliest tokens in its place."""


def new_id() -> str:
    return uuid.uuid4().hex


def now() -> int:
    return int(time.time() * 1000)


def _check_settings(settings: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(settings.get("system", ""), str):
        raise ValueError("the system prompt must be text")
    return settings


ChatSettings = Annotated[dict[str, Any], AfterValidator(_check_settings)]


def _ascending(places: list[int]) -> list[int]:
    if [0, *places] != sorted([0, *places]):
        raise ValueError("the pages are out of order")
    return places


class Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Attachment(Stored):
    name: str
    text: str
    tokens: int | None = None
    blank_pages: Items[int] = []
    """Those of a PDF that have no text, such as scans."""
    page_ends: Annotated[list[int], Field(max_length=PDF_PAGES, fail_fast=True), AfterValidator(_ascending)] = []
    """Where each of a PDF's pages ends in the text."""
    searched: bool = False
    """It is too long for the context, so the model gets only passages of it."""

    @property
    def for_the_model(self) -> str:
        text = "This file is too long to read whole. Only passages of it are given." if self.searched else self.text
        return f'<file name="{self.name}">\n{text}\n</file>'


@dataclass(frozen=True)
class Picture:
    """It only names its content, so that a chat stays small enough to be sent with each action."""

    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    name: Annotated[str, Field(max_length=NAME_LENGTH)] = ""
    type: Literal["image"] = "image"


StoredPart = Text | Picture | Reasoning | ToolCall | ToolResult
FindImages = Callable[[Sequence[Picture]], Mapping[str, Image]]
"""Gives the content of pictures, by digest."""


def stored(parts: Iterable[Part]) -> list[StoredPart]:
    return [Picture(part.digest) if isinstance(part, Image) else part for part in parts]


class Stats(Stored):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    tokens_per_second: float = 0
    first_token_seconds: float = 0
    dropped_messages: int = 0


class Node(Stored):
    id: str = Field(default_factory=new_id, pattern=ID)
    parent: str | None = None
    role: Literal["user", "assistant", "tool"]
    parts: Items[Annotated[StoredPart, Field(discriminator="type")]] = []
    created: int = Field(default_factory=now)
    files: Items[Attachment] = []
    rounds: Items[Round] = []
    """A reply's calls of tools and their results, which come before its `parts`."""
    sources: Items[Passage] = []
    """The passages that went with a reply's question."""
    ended: Ending | None = None
    """`None` on a reply that is being written, or whose connection was lost."""
    stats: Stats | None = None
    settings: ChatSettings = {}
    model: str | None = None
    revision: str | None = None
    begun: int = 0
    """How many characters of its reasoning and answer the model was given to go on from."""
    tokens: Items[Token] | None = None
    rating: Literal["up", "down"] | None = None
    comment: str = ""
    vote: Literal["won", "lost", "tie", "neither"] | None = None
    edit_of: str | None = None
    """The question that it is an edit of, to which Undo goes back."""
    replaces: Items[str] = []
    """The replies that it goes on from. Continue writes a new message, so that no two tabs ever write the same one."""

    @property
    def message(self) -> Message:
        """What the model reads, less the pictures."""
        return self._with_files(part for part in self.parts if not isinstance(part, Picture))

    def messages(self, images: Mapping[str, Image]) -> list[Message]:
        """All that the model is given of it."""
        parts = [images[part.digest] if isinstance(part, Picture) else part for part in self.parts]
        return [*self.calls_and_results, self._with_files(parts)] if self._says_something else self.calls_and_results

    @property
    def calls_and_results(self) -> list[Message]:
        return [message for one in self.rounds for message in one.messages]

    @property
    def message_count(self) -> int:
        return len(self.calls_and_results) + (1 if self._says_something else 0)

    def _with_files(self, parts: Iterable[Part]) -> Message:
        if not self.files:
            return Message(self.role, *parts)
        files = "\n\n".join(file.for_the_model for file in self.files)
        return Message(self.role, Text(f"{files}\n\n" if self.text else files), *parts)

    @property
    def pictures(self) -> list[Picture]:
        return [part for part in self.parts if isinstance(part, Picture)]

    @property
    def text(self) -> str:
        """As typed, or the answer."""
        return "".join(part.text for part in self.parts if isinstance(part, Text | ToolResult))

    @property
    def is_blind(self) -> bool:
        """It is from the arena, and its model has not been told."""
        return self.settings.get("mode") == "Arena" and not self.model and self.ended != "edited"

    @property
    def _says_something(self) -> bool:
        return bool(self.files) or any(getattr(part, "text", True) for part in self.parts)

    def version_with(self, **fields: Any) -> "Node":
        """A new reply in its place, which rests on the same passages and results."""
        same = {"parent": self.parent, "settings": self.settings, "rounds": self.rounds, "sources": self.sources}
        return Node.model_validate({"role": "assistant", **same, **fields})

    def beginning(self) -> list[Part]:
        """What the model was given to go on from."""
        parts, left = list[Part](), self.begun
        for part in self.parts:
            if left and isinstance(part, Text | Reasoning):
                parts.append(replace(part, text=part.text[:left]))
                left -= len(part.text[:left])
        return parts


def characters_in(parts: Sequence[StoredPart]) -> int:
    return sum(len(part.text) for part in parts if isinstance(part, Text | Reasoning))


def reply_parts(text: str, settings: Mapping[str, Any]) -> list[StoredPart]:
    """Of a reply that is given as one text. In a completion, markers are only text."""
    return [Text(text)] if text and settings.get("mode") == "Completion" else stored(parts_of(text))


class ChatRecord(Stored):
    version: Literal[2] = 2
    id: str = Field(default_factory=new_id, pattern=ID)
    title: str = ""
    renamed: int = 0
    """When the visitor last gave it its title."""
    updated: int = Field(default_factory=now)
    settings: ChatSettings = {}
    nodes: Items[Node] = []
    """Each comes after its parent."""
    head: str | None = None
    """The last message of the branch that is shown."""
    compared: Items[str] = Field(default=[], max_length=2)
    """Two replies that stand side by side until one is kept."""
    pictures: dict[str, str] = {}
    """Data URLs by digest, in a file. The browser keeps them apart, and sends the chat without them."""

    @model_validator(mode="before")
    @classmethod
    def _current_and_modest(cls, fields: Any) -> Any:
        refuse_newer(fields)
        if not isinstance(fields, Mapping) or not isinstance(nodes := fields.get("nodes"), list):
            return fields
        if len(nodes) > CHAT_MESSAGES:
            raise TooLarge(f"This chat has {len(nodes):,} messages, and the limit is {CHAT_MESSAGES:,}.")
        if fields.get("version", 1) != 1:
            return fields
        return {**fields, "version": VERSION, "nodes": list(map(_from_version_1, nodes))}

    @model_validator(mode="after")
    def _is_a_tree(self) -> Self:
        known: set[str | None] = {None}
        for node in self.nodes:
            if node.id in known or node.parent not in known:
                raise ValueError(f"message {node.id} is there twice, or comes before its parent")
            known.add(node.id)
        if not {self.head, *self.compared} <= known:
            raise ValueError("its head is not one of its messages")
        return self

    def node(self, node_id: str | None) -> Node:
        for node in self.nodes:
            if node.id == node_id:
                return node
        raise InvalidRequest("That message is not in this chat. Reload the page.")

    def path(self, end: str | None) -> list[Node]:
        """From the first message to `end`."""
        path = []
        for node in reversed(self.nodes):
            if node.id == end:
                path.append(node)
                end = node.parent
        return path[::-1]

    def newest_below(self, node_id: str) -> str:
        below = {node_id}
        for node in self.nodes:
            if node.parent in below:
                below.add(node_id := node.id)
        return node_id

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        self.head, self.compared = node.id, []
        if not self.title and node.role == "user":
            names = [picture.name or "A picture" for picture in node.pictures] + [file.name for file in node.files]
            words = " ".join((node.text.strip() or "".join(names[:1]))[:500].split())
            self.title = words if len(words) <= TITLE_LENGTH else words[: TITLE_LENGTH - 1].rstrip() + "…"
        return node

    def keep_parts(self, message: Message) -> list[StoredPart]:
        """Its parts for a node. The content of its pictures goes into this chat."""
        self.pictures |= {image.digest: image.url for image in message.images}
        return stored(message.parts)

    def messages(
        self, end: str | None, system: str | None, find: FindImages | None = None, sources: Sequence[Passage] = ()
    ) -> list[Message]:
        """For the model. A reply that was stopped before its first word is left out. `sources` go with the last."""
        path = self.path(end)
        pictures = [picture for node in path for picture in node.pictures]
        check_picture_count(len(pictures), PICTURES_PER_CHAT, "The chat")
        images = (find or self._own_images)(pictures) if pictures else {}
        messages: list[Message] = []
        for node, passages in zip(path, [*(reply.sources for reply in path[1:]), sources], strict=False):
            own = node.messages(images)
            messages += [with_passages(message, passages) for message in own] if node.role == "user" else own
        return with_system(messages, system)

    def _own_images(self, pictures: Sequence[Picture]) -> dict[str, Image]:
        if not all(picture.digest in self.pictures for picture in pictures):
            raise InvalidRequest("One of this chat's pictures is missing from its file.")
        return {one.digest: read_data_url(self.pictures[one.digest], one.name or "A picture") for one in pictures}


def _from_version_1(node: Any) -> Any:
    """There a message was one text, with a reply's reasoning between its markers."""
    if not isinstance(node, Mapping) or "parts" in node:
        return node
    text, begun, settings = node.get("text", ""), node.get("begun", 0), node.get("settings", {})
    if not (isinstance(text, str) and isinstance(begun, int) and isinstance(settings, Mapping)):
        raise ValueError("a message's text, settings or begun is of the wrong type")
    if node.get("role") != "assistant":
        return {**node, "parts": [Text(text)] if text else []}
    return {**node, "parts": reply_parts(text, settings), "begun": characters_in(reply_parts(text[:begun], settings))}


def refuse_newer(data: Any) -> None:
    if isinstance(data, Mapping) and isinstance(data.get("version"), int) and data["version"] > VERSION:
        raise InvalidRequest(f"This was saved by a newer chatspace (format {data['version']}). Upgrade to open it.")


def export(chats: list[ChatRecord]) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "chats": [chat.model_dump(mode="json") for chat in chats]}
