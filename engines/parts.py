"""What a message is made of."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Text:
    text: str
    type: Literal["text"] = "text"


@dataclass(frozen=True)
class Image:
    url: str
    """A data URL."""
    type: Literal["image"] = "image"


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
