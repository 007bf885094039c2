"""The body of a request. It holds only what somebody set, under the names that the server takes."""

import re
import secrets
import threading
from collections import OrderedDict
from typing import Any

from ...contract import Conversation, Visitor
from ...errors import InvalidRequest
from ...messages import Message, system_length
from ...parts import Text
from ...prompting.reshaping import alternating
from ...sampling import Sampling
from ...sources.disk_cache import digest
from .schema_checks import for_llama_cpp
from .servers import LLAMA_SERVER, OLLAMA, OPENAI, OTHER, ServerKind

Body = dict[str, Any]

REMEMBERED_CHATS = 4096
_CONTROL_TOKEN = re.compile(
    r"<(?=[|｜][^\s<>]{1,40}>|\w{1,20}\|>|/?s>|(?:start|end)_of_(?:turn|image)>|image>|__media__>)|\[(?=/?(?:INST|SYSTEM_PROMPT|IMG|img-\d+)\])"
)
"""The first character of the usual forms. A zero-width space behind it keeps the server from reading one as a token."""


def sampling_fields(sampling: Sampling, kind: ServerKind, *, chat: bool) -> Body:
    fields = sampling.model_dump(mode="json", include=sampling.model_fields_set - {"logprobs", "top_logprobs"})
    fields = {name: value for name, value in fields.items() if value not in (None, [], {})}
    if sampling.json_schema is not None:
        fields.pop("stop", None)  # it would cut the JSON off
        if kind in (LLAMA_SERVER, OLLAMA):
            fields["response_format"] = for_llama_cpp(fields["response_format"])
    if fields.get("top_k") == 0:
        fields["top_k"] = kind.top_k_off
    if sampling.logprobs and (chat or kind is OLLAMA):
        fields |= {"logprobs": True, "top_logprobs": sampling.top_logprobs}
    elif sampling.logprobs:
        fields["logprobs"] = max(sampling.top_logprobs, 1)  # llama-server takes 0 for none at all
    if kind is OTHER and "repetition_penalty" in fields:
        fields["repeat_penalty"] = fields["repetition_penalty"]  # for servers built on llama.cpp
    if not chat:
        fields.setdefault("max_tokens", sampling.max_tokens)  # most servers would stop after 16
    if kind is OPENAI and not chat:
        return fields
    return {kind.names.get(name, name): value for name, value in fields.items()}


def chat_fields(chat: Conversation, kind: ServerKind, first_kept: int = 0) -> Body:
    """Messages before `first_kept` are left out, except for the system prompt."""
    given = chat.finished_messages
    head = system_length(given)
    kept = alternating([*given[:head], *given[max(head, first_kept) :]])
    fields: Body = {"messages": [_shaped(message) for message in kept]}
    if chat.begun:
        if "continue" in kind.lacks or (chat.begun.thinking and kind is not LLAMA_SERVER):
            where = "" if "continue" in kind.lacks else " in the middle of its reasoning"
            raise InvalidRequest(f"The openai engine can't continue a reply{where} on {kind.name}.", "messages")
        fields["messages"].append(dict(chat.begun))
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    if chat.tools:
        fields |= _tool_fields(chat, kind)
    options = dict(chat.template_options)
    if effort := options.pop("reasoning_effort", None):
        fields["reasoning_effort"] = effort
        if options.get("enable_thinking") == (effort != "none"):  # it only says the same again
            del options["enable_thinking"]
    if options:
        fields["chat_template_kwargs"] = options
    return fields


def _shaped(message: Message) -> Body:
    """Some servers refuse earlier reasoning, and some need it beside a call."""
    shaped = {key: value for key, value in message.items() if key != "reasoning_content" or message.tool_calls}
    if not message.images:
        return shaped | {"content": _as_plain_text(message.text)}
    parts = [Text(_as_plain_text(part.text)) if isinstance(part, Text) else part for part in message.parts]
    return message.with_parts(*parts).with_pictures()


def _as_plain_text(text: str) -> str:
    return _CONTROL_TOKEN.sub("\\g<0>\u200b", text)


def _tool_fields(chat: Conversation, kind: ServerKind) -> Body:
    if chat.tool_choice is None or "tool_choice" in kind.lacks:  # then a schema enforces the choice
        return {"tools": list(chat.tools)}
    if chat.tool_choice == "required":
        return {"tools": list(chat.tools), "tool_choice": "required"}
    if kind is LLAMA_SERVER:  # it ignores a choice by name
        tools = [tool for tool in chat.tools if tool.get("function", tool).get("name") == chat.tool_choice]
        return {"tools": tools, "tool_choice": "required"}
    return {"tools": list(chat.tools), "tool_choice": {"type": "function", "function": {"name": chat.tool_choice}}}


class CacheKeys:
    """Keeps the server's prefix cache from telling one visitor what another has sent.

    An anonymous visitor may be several people, so each of their chats gets a salt of its own. llama-server has no
    salts: there, only a chat whose earlier turns came from the same visitor may use the cache.
    """

    def __init__(self) -> None:
        self._secret = secrets.token_hex(16)
        self._salts: OrderedDict[str, str] = OrderedDict()
        self._lock = threading.Lock()

    def fields(self, visitor: Visitor, chat: Conversation | None, kind: ServerKind) -> Body:
        user = digest(self._secret, visitor)
        given = chat.messages if chat else []
        messages = [(one.role, one.text, [image.digest for image in one.images]) for one in given]
        last_reply = max((at for at, (role, *_) in enumerate(messages) if role == "assistant"), default=0)
        earlier, now = digest(user, messages[:last_reply]), digest(user, messages)
        with self._lock:
            known = self._salts.get(earlier) if last_reply else None
            self._salts[now] = salt = known or (secrets.token_hex(16) if visitor.anonymous else user + digest(user))
            self._salts.move_to_end(now)
            if len(self._salts) > REMEMBERED_CHATS:
                self._salts.popitem(last=False)
        if kind is LLAMA_SERVER:
            return {"user": user, "cache_prompt": known is not None}
        if kind is OPENAI:
            return {"user": user, "prompt_cache_key": salt}
        return {"user": user, "cache_salt": salt}
