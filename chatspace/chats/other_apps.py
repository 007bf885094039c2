"""The exports of llama.cpp, ChatGPT and Open WebUI. Each holds a chat as messages that name their parents."""

import html
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from chatspace.chats.records import Attachment, ChatRecord, Node, now
from chatspace.engines import InvalidRequest, Text, digest, read_message

Json = Mapping[str, Any]
_WEBUI_REASONING = re.compile(
    r'\s*<details type="reasoning"[^>]*>\s*(?:<summary>[^<]*</summary>)?(.*?)</details>\s*', re.DOTALL
)


class Entry(NamedTuple):
    id: str
    parent: str | None
    message: Json | None
    """In OpenAI's shape. `None` for one that its app doesn't show, such as the root."""
    milliseconds: float = 0
    files: Sequence[Attachment] = ()


def _chat(key: Any, title: str | None, entries: list[Entry], current: str | None, system: str = "") -> ChatRecord:
    """Ids come from the app's own, so that importing again doubles nothing."""
    chat, known, children = (
        ChatRecord(id=digest(key), title=title or ""),
        {entry.id for entry in entries},
        defaultdict(list),
    )
    for entry in sorted(entries, key=lambda entry: entry.milliseconds):
        children[entry.parent if entry.parent in known else None].append(entry)
    shown_at: dict[str | None, str | None] = {}  # for each entry, the nearest message at or above it
    waiting = children.pop(None, [])
    for entry in waiting:
        waiting += children.pop(entry.id, [])
        shown_at[entry.id] = parent = shown_at.get(entry.parent)
        if entry.message is None:
            continue
        message = read_message(entry.message, "A message")
        if message.role == "system":
            system = message.text or system
        else:
            parts = [part for part in chat.keep_parts(message) if part != Text("")]
            node = Node(id=digest(entry.id), parent=parent, role=message.role, parts=parts, files=list(entry.files))
            node.created, node.ended = int(entry.milliseconds), "stop" if node.role == "assistant" else None
            shown_at[entry.id] = chat.add(node).id
    if children:
        raise ValueError("its messages are their own parents")
    chat.head = shown_at.get(current) or chat.head
    chat.updated = max((node.created for node in chat.nodes), default=0) or now()
    chat.settings = {"system": system} if system else {}
    return ChatRecord.model_validate(chat.model_dump())


def _from_llama_cpp(conversation: Json, messages: Sequence[Json]) -> ChatRecord:
    def entry(given: Json) -> Entry:
        calls = given.get("toolCalls") or []
        message = {
            "role": given["role"],
            "content": given["content"],
            "reasoning_content": given.get("reasoningContent") or given.get("thinking"),
            "tool_calls": json.loads(calls) if isinstance(calls, str) else calls,
            "tool_call_id": given.get("toolCallId"),
        }
        files = [
            Attachment(name=one["name"], text=one["content"]) for one in given.get("extra") or () if "content" in one
        ]
        shown = given.get("type") != "root"
        return Entry(given["id"], given.get("parent"), message if shown else None, given.get("timestamp") or 0, files)

    return _chat(conversation["id"], conversation.get("name"), list(map(entry, messages)), conversation.get("currNode"))


def _chatgpt_message(given: Json) -> Json | None:
    """Its use of tools is left out, as its own page leaves it out."""
    role, content = given["author"]["role"], given["content"]
    hidden = (given.get("metadata") or {}).get("is_visually_hidden_from_conversation")
    parts = [
        part if isinstance(part, str) else part.get("text") or "[A picture]" for part in content.get("parts") or ()
    ]
    text = "\n\n".join(parts)
    shown = text and not hidden and role in ("user", "assistant") and given.get("recipient") in (None, "all")
    return {"role": role, "content": text} if shown else None


def _from_chatgpt(chat: Json) -> ChatRecord:
    entries = []
    for key, node in chat["mapping"].items():
        given = node.get("message") or {}
        message = _chatgpt_message(given) if given else None
        entries.append(Entry(key, node.get("parent"), message, 1000 * (given.get("create_time") or 0)))
    key = chat.get("conversation_id") or chat.get("id") or list(chat["mapping"])[:1]
    return _chat(key, chat.get("title"), entries, chat.get("current_node"))


def _from_open_webui(chat: Json) -> ChatRecord:
    entries = []
    for key, given in chat["history"]["messages"].items():
        message = {"role": given["role"], "content": given.get("content") or ""}
        if given["role"] == "assistant" and (thought := _WEBUI_REASONING.match(message["content"])):
            reasoning = html.unescape(re.sub(r"(?m)^(>|&gt;) ?", "", thought[1])).strip()
            message |= {"content": message["content"][thought.end() :], "reasoning_content": reasoning}
        entries.append(Entry(key, given.get("parentId"), message, 1000 * (given.get("timestamp") or 0)))
    system = (chat.get("params") or {}).get("system") or ""
    return _chat(
        [entry.id for entry in entries[:1]], chat.get("title"), entries, chat["history"].get("currentId"), system
    )


def chat_from_another_app(value: Any) -> ChatRecord | None:
    """`None` if it is in none of their forms."""
    try:
        match value:
            case {"conv": conversation, "messages": messages}:
                return _from_llama_cpp(conversation, messages)
            case [{"type": "session"} as conversation, *lines]:
                return _from_llama_cpp(conversation, [line["message"] for line in lines if line["type"] == "message"])
            case {"mapping": _}:
                return _from_chatgpt(value)
            case {"chat": {"history": _} as chat} | ({"history": {"messages": _}} as chat):
                return _from_open_webui(chat)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise InvalidRequest("A chat in this file is damaged: its messages lack a field, or form no tree.") from None
    return None
