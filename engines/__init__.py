"""Prompt in, text out: the `Engine` contract and the engines that keep it. These are the names that chatspace uses."""

from .catalog import Listed, list_models
from .contract import FACTS, HEARTBEAT_SECONDS, Conversation, Engine, Job, Prompt, Rendered, Visitor, as_conversation
from .errors import (
    Busy,
    ChatspaceError,
    ContextOverflow,
    EngineError,
    InvalidRequest,
    LoadError,
    NotFound,
    NotReady,
    TooLarge,
)
from .loading import adopt_engine, estimate_model, load, local_source, open_engine
from .messages import Message, count_pictures, read_message, read_messages, with_system
from .options import BASE_URL_KEY, DEFAULT_CONTEXT, DEFAULT_MODEL, EngineOptions, Report, SharedOptions, flag_for
from .parsing.forms import opening_of
from .parsing.parser import Parsed, parts_of
from .parts import Image, Part, Reasoning, Text, ToolCall, ToolResult
from .pictures import (
    PICTURE_BYTES,
    PICTURES_PER_CHAT,
    PICTURES_PER_MESSAGE,
    PictureSource,
    check_picture_count,
    is_picture,
    is_url,
    open_picture,
    read_data_url,
    read_picture,
    read_picture_file,
)
from .prompting.reshaping import alternating, with_tools_for
from .registry import Registry
from .reply import Reply, TokenLogprob
from .sampling import LONGEST_REPLY, Sampling, SamplingDefaults, schema_format
from .sources.disk_cache import cached_folder, digest, digest_of_code, writable_folder
from .sources.names import REPO_NAME, is_path, short_name, split_name
from .system.machine import has_gpu_driver, is_zero_gpu
from .system.subprocesses import limit_cpu_time, run_in_subprocess
from .text_files import PROMPTS, decode, read_bytes, read_text, read_toml, typed_path
from .wrapper import Wrapper

__all__ = [
    "BASE_URL_KEY",
    "DEFAULT_CONTEXT",
    "DEFAULT_MODEL",
    "FACTS",
    "HEARTBEAT_SECONDS",
    "LONGEST_REPLY",
    "PICTURES_PER_CHAT",
    "PICTURES_PER_MESSAGE",
    "PICTURE_BYTES",
    "PROMPTS",
    "REPO_NAME",
    "Busy",
    "ChatspaceError",
    "ContextOverflow",
    "Conversation",
    "Engine",
    "EngineError",
    "EngineOptions",
    "Image",
    "InvalidRequest",
    "Job",
    "Listed",
    "LoadError",
    "Message",
    "NotFound",
    "NotReady",
    "Parsed",
    "Part",
    "PictureSource",
    "Prompt",
    "Reasoning",
    "Registry",
    "Rendered",
    "Reply",
    "Report",
    "Sampling",
    "SamplingDefaults",
    "SharedOptions",
    "Text",
    "TokenLogprob",
    "TooLarge",
    "ToolCall",
    "ToolResult",
    "Visitor",
    "Wrapper",
    "adopt_engine",
    "alternating",
    "as_conversation",
    "cached_folder",
    "check_picture_count",
    "count_pictures",
    "decode",
    "digest",
    "digest_of_code",
    "estimate_model",
    "flag_for",
    "has_gpu_driver",
    "is_path",
    "is_picture",
    "is_url",
    "is_zero_gpu",
    "limit_cpu_time",
    "list_models",
    "load",
    "local_source",
    "open_engine",
    "open_picture",
    "opening_of",
    "parts_of",
    "read_bytes",
    "read_data_url",
    "read_message",
    "read_messages",
    "read_picture",
    "read_picture_file",
    "read_text",
    "read_toml",
    "run_in_subprocess",
    "schema_format",
    "short_name",
    "split_name",
    "typed_path",
    "with_system",
    "with_tools_for",
    "writable_folder",
]
