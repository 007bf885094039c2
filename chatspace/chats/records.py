"""A chat as it is stored: in the browser, in exported files and in feedback. docs/chat-format.md describes it.

A chat is a tree of messages. An edit or a retry adds a sibling, so nothing is ever overwritten.
"""

import json
import time
import uuid
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from chatspace.engines import InvalidRequest, Message, text_of

VERSION = 1
FORMAT = "chatspace-chats"
TITLE_LENGTH = 60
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


class Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Attachment(Stored):
    name: str
    text: str
    tokens: int | None = None


class Stats(Stored):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    tokens_per_second: float = 0
    first_token_seconds: float = 0
    dropped_messages: int = 0


class Node(Stored):
    id: str = Field(default_factory=new_id, pattern=ID)
    parent: str | None = None
    role: Literal["user", "assistant"]
    text: str = ""
    created: int = Field(default_factory=now)
    files: Items[Attachment] = []
    ended: Ending | None = None
    """`None` on a reply that is being written, or whose connection was lost."""
    stats: Stats | None = None
    settings: ChatSettings = {}
    model: str | None = None
    revision: str | None = None
    begun: int = 0
    """How many of its characters the model was given to go on from."""
    tokens: Items[Token] | None = None
    rating: Literal["up", "down"] | None = None

    def content(self) -> str:
        """What the model reads."""
        files = [f'<file name="{file.name}">\n{file.text}\n</file>' for file in self.files]
        return "\n\n".join([*files, self.text] if self.text else files)


class ChatRecord(Stored):
    version: Literal[1] = 1
    id: str = Field(default_factory=new_id, pattern=ID)
    title: str = ""
    updated: int = Field(default_factory=now)
    settings: ChatSettings = {}
    nodes: Items[Node] = []
    """Each comes after its parent."""
    head: str | None = None
    """The last message of the branch that is shown."""
    compared: Items[str] = Field(default=[], max_length=2)
    """Two replies that stand side by side until one is kept."""

    @model_validator(mode="before")
    @classmethod
    def _not_newer(cls, fields: Any) -> Any:
        _refuse_newer(fields)
        return fields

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
            words = " ".join((node.text.strip() or "".join(file.name for file in node.files[:1]))[:500].split())
            self.title = words if len(words) <= TITLE_LENGTH else words[: TITLE_LENGTH - 1].rstrip() + "…"
        return node

    def messages(self, end: str | None, system: str | None) -> list[Message]:
        """For the model. A reply that was stopped before its first word is left out."""
        said = [{"role": node.role, "content": text} for node in self.path(end) if (text := node.content())]
        return [*([{"role": "system", "content": system}] if system else []), *said]

    @classmethod
    def from_messages(cls, messages: list[Any]) -> Self:
        chat = cls()
        for number, message in enumerate(messages, 1):
            fields = {str(key).lower(): value for key, value in message.items()} if isinstance(message, Mapping) else {}
            role = str(fields.get("role")).strip().lower()
            try:
                text = text_of(fields.get("content"))
            except ValueError as error:
                raise InvalidRequest(f"Message {number}: {error}.") from None
            if not isinstance(text, str) or fields.get("tool_calls"):
                raise InvalidRequest(f"Message {number} needs a role and text as its content, and no tool calls.")
            if role in ("system", "developer") and not chat.nodes:
                chat.settings["system"] = "\n\n".join(filter(None, [chat.settings.get("system"), text]))
            elif role == "assistant":
                thought = f"<think>{fields['reasoning_content']}</think>" if fields.get("reasoning_content") else ""
                chat.add(Node(parent=chat.head, role="assistant", text=thought + text, ended="stop"))
            elif role == "user":
                chat.add(Node(parent=chat.head, role="user", text=text))
            else:
                raise InvalidRequest(
                    f"Message {number} has the role {role!r}: only user and assistant can stand there."
                )
        return chat


def _refuse_newer(data: Any) -> None:
    if isinstance(data, Mapping) and isinstance(data.get("version"), int) and data["version"] > VERSION:
        raise InvalidRequest(f"This was saved by a newer chatspace (format {data['version']}). Upgrade to open it.")


def export(chats: list[ChatRecord]) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "chats": [chat.model_dump(mode="json") for chat in chats]}


def read_chats(data: Any) -> list[ChatRecord]:
    """From an exported file, a list of OpenAI-style messages, or an object that holds one under "messages"."""
    data = json.loads(json.dumps(data, ensure_ascii=False).encode(errors="replace"))  # without half characters
    if isinstance(data, Mapping) and data.get("format") == FORMAT and isinstance(data.get("chats"), list):
        _refuse_newer(data)
        if not all(isinstance(chat, Mapping) and "nodes" in chat for chat in data["chats"]):
            raise InvalidRequest("A chat in this file is damaged: it has no messages.")
        try:
            return [ChatRecord.model_validate(chat) for chat in data["chats"]]
        except ValidationError as error:
            raise InvalidRequest(f"A chat in this file is damaged: {InvalidRequest.from_validation(error)}.") from None
    messages = data.get("messages") if isinstance(data, Mapping) else data
    if not isinstance(messages, list) or not messages:
        raise InvalidRequest("This is neither a chatspace export nor a list of messages.")
    return [ChatRecord.from_messages(messages)]
