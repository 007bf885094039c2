"""What the browser asks for, and how far that has got."""

import threading
from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from chatspace.chats.records import ID, ChatRecord, Node, Token
from chatspace.engines import Visitor
from chatspace.ui.actions import Action
from chatspace.ui.writing import Writing


class RunId(BaseModel):
    id: str = Field(pattern=ID, min_length=32)
    visitor: str = Field(pattern=ID)

    @property
    def key(self) -> str:
        return f"{self.visitor} {self.id}"


class Asked(RunId):
    """What the browser sends with each action."""

    chat: ChatRecord
    action: Action


class Decision(RunId):
    """The visitor's answer to a call that asks first."""

    approval: str
    allowed: bool


@dataclass
class Progress:
    """How far an action has got."""

    asked: Asked
    visitor: Visitor
    taken: bool = False
    """The chat has changed. An action that is refused changes nothing."""
    changed: list[Node] = field(default_factory=list)
    writing: list[Writing] = field(default_factory=list)
    masks: list[Node] = field(default_factory=list)
    """In the arena, what stands in the chat for the replies that are being written."""
    scores: dict[str, list[Token]] = field(default_factory=dict)
    """By reply: its tokens as another model sees them."""
    status: str | None = None
    error: str | None = None
    lost: list[str] = field(default_factory=list)
    """The digests of the pictures that the browser must upload again, before it asks once more."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Two followers may draw it at once."""
