"""A fast chat demo for any Hugging Face model. Importing this loads neither Gradio nor torch."""

from engines.contract import Conversation, Engine, Reply, Visitor
from engines.errors import ChatspaceError, ContextOverflow, EngineError, InvalidRequest, LoadError
from engines.loading import load
from engines.sampling import Sampling

__all__ = [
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
    "load",
]
