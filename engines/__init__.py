"""Prompt in, text out: the `Engine` contract and the engines that keep it. These are the names that chatspace uses."""

from .contract import HEARTBEAT_SECONDS, Conversation, Engine, Message, Prompt, Rendered, Visitor, as_conversation
from .errors import Busy, ChatspaceError, ContextOverflow, EngineError, InvalidRequest, LoadError, NotReady
from .loading import load, open_engine
from .options import DEFAULT_CONTEXT, EngineOptions, Report, flag_for
from .parsing.reasoning import opening_of, split_reasoning
from .prompting.messages import alternating, check_messages, text_of, with_tools_as_text
from .reply import Reply, TokenLogprob
from .runtime.text_stream import unfinished_tail
from .sampling import Sampling, SamplingDefaults, schema_format
from .sources.disk_cache import digest, writable_folder
from .sources.names import REPO_NAME, split_name
from .system.machine import is_zero_gpu
from .system.subprocesses import run_in_subprocess
from .text_files import PROMPTS, decode, read_json, read_text, read_toml, typed_path

__all__ = [
    "DEFAULT_CONTEXT",
    "HEARTBEAT_SECONDS",
    "PROMPTS",
    "REPO_NAME",
    "Busy",
    "ChatspaceError",
    "ContextOverflow",
    "Conversation",
    "Engine",
    "EngineError",
    "EngineOptions",
    "InvalidRequest",
    "LoadError",
    "Message",
    "NotReady",
    "Prompt",
    "Rendered",
    "Reply",
    "Report",
    "Sampling",
    "SamplingDefaults",
    "TokenLogprob",
    "Visitor",
    "alternating",
    "as_conversation",
    "check_messages",
    "decode",
    "digest",
    "flag_for",
    "is_zero_gpu",
    "load",
    "open_engine",
    "opening_of",
    "read_json",
    "read_text",
    "read_toml",
    "run_in_subprocess",
    "schema_format",
    "split_name",
    "split_reasoning",
    "text_of",
    "typed_path",
    "unfinished_tail",
    "with_tools_as_text",
    "writable_folder",
]
