"""Chats from a file: an export of any version, another app's, or lists of messages."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from chatspace.chats.other_apps import chat_from_another_app
from chatspace.chats.records import FORMAT, ChatRecord, Ending, Node, export, refuse_newer
from chatspace.engines import InvalidRequest, TooLarge, decode, read_message
from chatspace.limits import CHAT_MESSAGES


def chat_from_messages(messages: Sequence[Any]) -> ChatRecord:
    if len(messages) > CHAT_MESSAGES:
        raise TooLarge(f"This chat has {len(messages):,} messages, and the limit is {CHAT_MESSAGES:,}.")
    chat, systems = ChatRecord(), []
    for number, given in enumerate(messages, 1):
        fields = {str(key).lower(): value for key, value in given.items()} if isinstance(given, Mapping) else {}
        message = read_message({**fields, "role": str(fields.get("role")).strip().lower()}, f"Message {number}")
        if message.role != "system":
            ended: Ending | None = "stop" if message.role == "assistant" else None
            chat.add(Node(parent=chat.head, role=message.role, parts=chat.keep_parts(message), ended=ended))
        elif chat.nodes:
            raise InvalidRequest(f"Message {number} is a system message, which can only stand at the start.")
        else:
            systems.append(message.text)
    if systems:
        chat.settings["system"] = "\n\n".join(filter(None, systems))
    return chat


def read_chats(data: Any) -> list[ChatRecord]:
    """From an exported file, from one chat in another form, or from a list of those."""
    data = json.loads(json.dumps(data, ensure_ascii=False).encode(errors="replace"))  # without half characters
    if isinstance(data, Mapping) and data.get("format") == FORMAT and isinstance(data.get("chats"), list):
        refuse_newer(data)
        if not all(isinstance(chat, Mapping) and "nodes" in chat for chat in data["chats"]):
            raise InvalidRequest("A chat in this file is damaged: it has no messages.")
        try:
            return [ChatRecord.model_validate(chat) for chat in data["chats"]]
        except ValidationError as error:
            raise InvalidRequest(f"A chat in this file is damaged: {InvalidRequest.from_validation(error)}.") from None
    if chat := _one_chat(data):
        return [chat]
    chats = list(map(_one_chat, data)) if isinstance(data, list) else []
    if not chats or not all(chats):
        raise InvalidRequest(
            "This is neither a list of messages nor an export from chatspace, ChatGPT, Open WebUI or llama.cpp."
        )
    return [chat for chat in chats if chat and chat.nodes]


def _one_chat(value: Any) -> ChatRecord | None:
    if chat := chat_from_another_app(value):
        return chat
    match value.get("messages") if isinstance(value, Mapping) else value:
        case [Mapping() as first, *_] as messages if "role" in map(str.lower, first):
            return chat_from_messages(messages)
    return None


def read_file(text: str) -> list[ChatRecord]:
    """JSON, or JSON Lines."""
    try:
        try:
            data = json.loads(text)
        except json.JSONDecodeError:
            data = [json.loads(line) for line in text.split("\n") if line.strip()]
        return read_chats(data)
    except (ValueError, RecursionError):
        raise InvalidRequest("It is not valid JSON: pick a JSON export or a list of messages.") from None


def as_export(file: bytes) -> bytes:
    """An export in the present version. This runs in a process of its own, since a file may hold millions of values."""
    if file.startswith(b"PK\3\4"):
        raise InvalidRequest("It is a zip archive: unpack it, and pick the chats inside, such as conversations.json.")
    return json.dumps(export(read_file(decode(file, "It"))), ensure_ascii=False).encode()
