"""A fast chat demo for any Hugging Face model. Importing this loads neither Gradio nor torch."""

from chatspace.chat import Chat
from engines.contract import Conversation, Engine, Visitor, as_conversation
from engines.errors import ChatspaceError, ContextOverflow, EngineError, InvalidRequest, LoadError
from engines.loading import load
from engines.reply import Reply
from engines.sampling import Sampling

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
