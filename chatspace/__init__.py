"""A fast chat demo for any Hugging Face model. Importing this loads neither Gradio nor torch."""

from chatspace.chat import Chat
from chatspace.engines import (
    ChatspaceError,
    ContextOverflow,
    Conversation,
    Engine,
    EngineError,
    InvalidRequest,
    LoadError,
    Reply,
    Sampling,
    Visitor,
    as_conversation,
    load,
)

__version__ = "0.1.0"
__all__ = [
    "Chat",
    "ChatspaceError",
    "ContextOverflow",
    "Conversation",
    "Engine",
    "EngineError",
    "InvalidRequest",
    "LoadError",
    "Reply",
    "Sampling",
    "Visitor",
    "as_conversation",
    "load",
]
