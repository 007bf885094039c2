"""The one type of message, and reading it from OpenAI's shape."""

import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, get_args

from .errors import InvalidRequest
from .parsing.parser import parts_of
from .parts import Image, Part, Reasoning, Text, ToolCall, ToolResult
from .pictures import PICTURES_PER_CHAT, PICTURES_PER_MESSAGE, check_picture_bytes, check_picture_count, read_data_url

Role = Literal["system", "user", "assistant", "tool"]
ROLES = get_args(Role)
_HELD_IN_PARTS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id")


class Message(dict[str, Any]):
    """A role and typed parts. It is also the dictionary that OpenAI's API would take, with `content` a string.

    Change neither: make a new message. `extra` holds keys that only a template reads, such as `name`. The dictionary
    doesn't hold the pictures, so `==` and `dict()` overlook them: use `parts` or `with_pictures`.
    """

    def __init__(self, role: Role, *parts: Part, extra: Mapping[str, Any] | None = None) -> None:
        self.role, self.parts, self.extra = role, parts, dict(extra or {})
        self.text = "".join(part.text for part in parts if isinstance(part, Text | ToolResult))
        self.reasoning = "".join(part.text for part in self.of_type(Reasoning))
        self.tool_calls = self.of_type(ToolCall)
        self.images = self.of_type(Image)
        super().__init__(self.extra, role=role, content=self.text)
        if self.reasoning:
            self["reasoning_content"] = self.reasoning
        if self.tool_calls:
            self["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        for result in self.of_type(ToolResult):
            if result.call_id:
                self["tool_call_id"] = result.call_id

    def of_type[P: Part](self, kind: type[P]) -> list[P]:
        return [part for part in self.parts if isinstance(part, kind)]

    def with_parts(self, *parts: Part) -> "Message":
        return Message(self.role, *parts, extra=self.extra)

    def with_pictures(self) -> dict[str, Any]:
        """The dictionary. If the message has pictures, its `content` is a list of OpenAI's content parts."""
        if not self.images:
            return dict(self)
        content: list[dict[str, Any]] = []
        for part in self.parts:
            if isinstance(part, Image):
                content.append({"type": "image_url", "image_url": {"url": part.url}})
            elif isinstance(part, Text) and part.text:
                content.append({"type": "text", "text": part.text})
        return {**self, "content": content}

    @property
    def thinking(self) -> bool:
        """It breaks off inside its reasoning."""
        return bool(self.parts) and isinstance(self.parts[-1], Reasoning)


def with_system(messages: Sequence[Message], system: str | None) -> list[Message]:
    """A chat that has a system prompt of its own keeps it."""
    if system and not (messages and messages[0].role == "system"):
        return [Message("system", Text(system)), *messages]
    return list(messages)


def system_length(messages: Sequence[Message]) -> int:
    """How many messages at the start are the system prompt."""
    return next((place for place, message in enumerate(messages) if message.role != "system"), len(messages))


def read_messages(values: Iterable[Any], owner: Hashable = None, places: Sequence[str] = ()) -> list[Message]:
    """`places` name them in an error, where they didn't come as a list called messages."""
    given = list(values)
    check_picture_count(sum(map(count_pictures, given)), PICTURES_PER_CHAT, "The chat", "messages")
    messages, size = [], 0
    for number, value in enumerate(given):
        messages.append(read_message(value, places[number] if places else f"messages[{number}]", owner))
        size += sum(len(image.url) for image in messages[-1].images)
        check_picture_bytes(size)
    return messages


def count_pictures(value: Any) -> int:
    """In what `read_message` takes, without reading any."""
    if isinstance(value, Message):
        return len(value.images)
    content = value.get("content") if isinstance(value, Mapping) else None
    return sum(map(_is_picture, content)) if isinstance(content, list) else 0


def read_message(value: Any, place: str, owner: Hashable = None) -> Message:
    """From a dictionary in OpenAI's shape. `place` names it in an error. `owner` is as for `read_data_url`."""
    if pictures := count_pictures(value):
        check_picture_count(pictures, PICTURES_PER_MESSAGE, place, f"{place}.content")
        if value.get("role") != "user":
            raise InvalidRequest(
                f"{place} has the role {value.get('role')!r:.40}, and only a user's message can hold a picture.",
                f"{place}.content",
            )
    if isinstance(value, Message):
        return value
    if not isinstance(value, Mapping):
        raise InvalidRequest(f"{place} must have a role and content, but is a {type(value).__name__}.", place)
    role: Any = "system" if value.get("role") == "developer" else value.get("role")
    if role not in ROLES:
        raise InvalidRequest(f"{place} has the role {role!r:.40}; use one of {', '.join(ROLES)}.", f"{place}.role")
    extra = {key: item for key, item in value.items() if key not in _HELD_IN_PARTS and item is not None}
    if role == "assistant":
        return Message(role, *_reply_parts(value, place), extra=extra)
    if pictures:
        return Message(role, *_read_content(value["content"], f"{place}.content", owner), extra=extra)
    text = _read_text(value.get("content"), f"{place}.content")
    if role == "tool":
        return Message(role, ToolResult(text, str(value.get("tool_call_id") or "")), extra=extra)
    return Message(role, Text(text), extra=extra)


def _reply_parts(value: Mapping[str, Any], place: str) -> list[Part]:
    reasoning, content = value.get("reasoning_content"), value.get("content")
    if content is None and (reasoning or value.get("tool_calls")):
        content = ""
    parts = parts_of(_read_text(content, f"{place}.content"))  # clients also send reasoning back between its tags
    if reasoning:
        answer = [part for part in parts if isinstance(part, Text)]
        parts = [Reasoning(_read_text(reasoning, f"{place}.reasoning_content")), *answer]
    return [*parts, *_read_calls(value.get("tool_calls") or [], f"{place}.tool_calls")]


def _is_picture(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image_url"


def _read_content(content: list[Any], field: str, owner: Hashable) -> list[Part]:
    parts: list[Part] = []
    for are_pictures, neighbours in groupby(enumerate(content), lambda numbered: _is_picture(numbered[1])):
        if are_pictures:
            parts += [_read_image(part, f"{field}[{number}]", owner) for number, part in neighbours]
        else:
            parts.append(Text(_read_text([part for _, part in neighbours], field)))
    return parts


def _read_image(part: Mapping[str, Any], field: str, owner: Hashable) -> Image:
    match part:
        case {"image_url": {"url": str(url)} | str(url)}:
            try:
                return read_data_url(url, f"The picture at {field}", owner)
            except InvalidRequest as error:
                error.field = field
                raise
    raise InvalidRequest(f"{field} needs image_url.url, which is a data URL.", field)


def _read_text(content: Any, field: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"{field} must be text.", field)
    for given in content:
        part = given if isinstance(given, Mapping) else {}
        kind = part.get("type")
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise InvalidRequest(
                f"{field}: only text and image_url parts are supported, not {kind or 'this one'!s:.40}.", field
            )
    return "".join(part[part["type"]] for part in content)


def _read_calls(calls: Any, field: str) -> list[ToolCall]:
    found = []
    for call in calls if isinstance(calls, list | tuple) else [None]:
        match call:
            case {"function": {"name": str(name)} as function, **rest} if rest.get("type") in (None, "function"):
                arguments = function.get("arguments") or "{}"
                text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                found.append(ToolCall(name, text, str(rest.get("id") or "")))
            case _:
                raise InvalidRequest(f"{field}: each tool call needs a function with a name.", field)
    return found
