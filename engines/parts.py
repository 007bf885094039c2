"""What a message is made of."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal


@dataclass(frozen=True)
class Text:
    text: str
    type: Literal["text"] = "text"


@dataclass(frozen=True)
class Image:
    url: str = field(repr=False)
    """A data URL. `read_picture` makes the part, and `open_picture` gives its pixels."""
    type: Literal["image"] = "image"

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the data URL, in hexadecimal."""
        return hashlib.sha256(self.url.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class Reasoning:
    text: str
    type: Literal["reasoning"] = "reasoning"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object. While the call is being written, the start of one."""
    id: str = ""
    type: Literal["tool_call"] = "tool_call"


@dataclass(frozen=True)
class ToolResult:
    text: str
    call_id: str = ""
    type: Literal["tool_result"] = "tool_result"


Part = Text | Image | Reasoning | ToolCall | ToolResult
