"""Reshaping a chat for templates and servers that take only some shapes."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ..contract import Conversation, Engine
from ..messages import Message
from ..parts import Image, Part, Reasoning, Text, ToolCall, ToolResult


def arguments_of(call: ToolCall) -> Any:
    """As an object, or as text if the call was cut off."""
    try:
        return json.loads(call.arguments)
    except (ValueError, RecursionError):
        return call.arguments


def for_template(message: Message, as_parts: bool = False) -> dict[str, Any]:
    """Templates have two names for reasoning, and want a call's arguments as an object.

    `as_parts` is for one that wants `content` as a list even without a picture.
    """
    shaped = dict(message)
    if message.images:
        shaped["content"] = [
            {"type": "text", "text": part.text} if isinstance(part, Text) else {"type": "image"}
            for part in message.parts
        ]
    elif as_parts:
        shaped["content"] = [{"type": "text", "text": message.text}]
    if message.reasoning:
        shaped["thinking"] = message.reasoning
    if message.tool_calls:
        shaped["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_of(call)}}
            for call in message.tool_calls
        ]
    return shaped


def without_system_role(messages: Sequence[Message]) -> list[Message]:
    """System text becomes the start of the user's message."""
    return alternating([Message("user", *one.parts) if one.role == "system" else one for one in messages])


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Empty replies are left out, and neighbours with the same role are joined."""
    said = [one for one in messages if one.role != "assistant" or one.text or one.tool_calls]
    joined: list[Message] = []
    for role, neighbours in groupby(said, lambda message: message.role):
        before: list[Part] = []
        run = list(neighbours)
        for number, message in enumerate(run, 1):
            shown = [part for part in message.parts if isinstance(part, Text | Image)]
            if number < len(run) and role != "tool" and not message.tool_calls:
                before += [*shown, Text("\n\n")]
                continue
            parts = [*message.of_type(Reasoning), *_with_texts_joined([*before, *shown]), *message.tool_calls]
            joined.append(message.with_parts(*parts) if before else message)
            before = []
    return joined


def _with_texts_joined(parts: Sequence[Part]) -> list[Part]:
    joined: list[Part] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, Text)):
        if is_text:
            joined.append(Text("".join(part.text for part in run if isinstance(part, Text))))
        else:
            joined += run
    return joined


def with_pictures_as_text(messages: Sequence[Message], marker: str) -> list[Message]:
    """For a template with no place for pictures."""
    return [
        message.with_parts(*(Text(marker) if isinstance(part, Image) else part for part in message.parts))
        for message in messages
    ]


def strictly(messages: Sequence[Message]) -> list[Message]:
    """The chat as the fussiest templates want it: one system message, then turns that start with the user's; one
    call to a turn, with an id of nine characters and no words beside it; and a reasoning field, if only empty."""
    joined = alternating(messages)
    strict = [message for message in joined[:1] if message.role == "system"]
    turns = without_system_role(joined[len(strict) :])
    if not turns or turns[0].role != "user":
        strict.append(Message("user", Text("")))
    results = {message["tool_call_id"]: message for message in turns if "tool_call_id" in message}
    moved: set[int] = set()
    for message in turns:
        if message.role == "assistant":
            message = Message("assistant", *message.parts, extra={"reasoning_content": "", **message.extra})
        reasoning = message.of_type(Reasoning)
        for call in message.tool_calls:
            short = hashlib.sha256(call.id.encode(errors="replace")).hexdigest()[:9]
            strict.append(message.with_parts(*reasoning, replace(call, id=short)))
            reasoning = []
            if result := results.pop(call.id, None):
                strict.append(result.with_parts(ToolResult(result.text, short)))
                moved.add(id(result))
        if not message.tool_calls and id(message) not in moved:
            strict.append(message)
    return strict


def with_calls_as_text(messages: Sequence[Message], form: str = "") -> list[Message]:
    """For a template with no place for calls. `form` is a `write` from prompts/replies.toml."""

    def written(message: Message) -> Message:
        calls = [{"name": call.name, "arguments": arguments_of(call)} for call in message.tool_calls]
        if form:
            text = form.format(json=_as_json(calls), python=f"[{', '.join(map(_as_python, message.tool_calls))}]")
        else:
            text = "\n".join(map(_as_json, calls))
        return message.with_parts(Text(f"{message.text}\n{text}".strip()))

    return [written(message) if message.tool_calls else message for message in messages]


def with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    return [
        Message("user", Text(f"The function returned:\n{message.text}")) if message.role == "tool" else message
        for message in messages
    ]


def with_tools_described(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """For a template with no place for tools: they go into the system prompt.

    Unless it is told that words are the rule, a small model calls a function for every message and every result.
    """
    if not tools:
        return list(messages)
    description = "\n".join(
        [
            "Only when a question needs it, you can call one of these functions:",
            *(_as_json(tool.get("function", tool)) for tool in tools),
            'To call one, answer with nothing but {"name": "<its name>", "arguments": {<its arguments>}}. '
            "Otherwise, answer in plain words.",
        ]
    )
    if messages[0].role == "system":
        return [Message("system", Text(f"{messages[0].text}\n\nYou chat in plain words. {description}")), *messages[1:]]
    return [Message("system", Text(f"You are a helpful assistant who chats in plain words. {description}")), *messages]


def with_tools_for(engine: Engine, chat: Conversation) -> Conversation:
    """A plug-in that knows nothing of tools gets them, their calls and their results as text."""
    if {"tools", "render"} & engine.supports:
        return chat
    messages = with_results_as_text(with_calls_as_text(chat.messages))
    return replace(chat, messages=with_tools_described(messages, chat.tools))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_python(call: ToolCall) -> str:
    arguments = arguments_of(call)
    keywords = arguments.items() if isinstance(arguments, dict) else ()
    return f"{call.name}({', '.join(f'{name}={_as_json(value)}' for name, value in keywords)})"
