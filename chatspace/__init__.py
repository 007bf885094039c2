"""A fast chat demo for any Hugging Face model. Importing this loads neither Gradio nor torch."""

from typing import TYPE_CHECKING, Any

from chatspace.chat import Chat
from chatspace.documents.folder import Documents
from chatspace.engines import (
    ChatspaceError,
    ContextOverflow,
    Conversation,
    Engine,
    EngineError,
    InvalidRequest,
    LoadError,
    Message,
    Reply,
    Sampling,
    ToolCall,
    Visitor,
    Wrapper,
    as_conversation,
    load,
    open_picture,
)
from chatspace.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from chatspace.app import App

__version__ = "0.1.0"
__all__ = [
    "App",
    "Chat",
    "ChatspaceError",
    "ContextOverflow",
    "Conversation",
    "Documents",
    "Engine",
    "EngineError",
    "InvalidRequest",
    "LoadError",
    "Message",
    "Reply",
    "Sampling",
    "ToolCall",
    "Toolbox",
    "Visitor",
    "Wrapper",
    "as_conversation",
    "load",
    "open_picture",
]


def __getattr__(name: str) -> Any:
    if name == "App":
        from chatspace.app import App

        return App
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
