"""Checking messages, and reshaping them for templates that take only some shapes."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..contract import Message
from ..errors import InvalidRequest
from ..parsing.reasoning import split_reasoning

ROLES = ("system", "user", "assistant", "tool")


def check_messages(messages: Sequence[Any]) -> None:
    for number, message in enumerate(messages):
        place = f"messages[{number}]"
        if not isinstance(message, Mapping):
            raise InvalidRequest(f"{place} must have a role and content, but is a {type(message).__name__}.", place)
        if message.get("role") not in ROLES:
            role = message.get("role")
            raise InvalidRequest(f"{place} has the role {role!r}; use one of {', '.join(ROLES)}.", f"{place}.role")
        content = message.get("content")
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise InvalidRequest(f"{place} needs text as its content.", f"{place}.content")
        calls = message.get("tool_calls") or []
        if not isinstance(calls, list | tuple) or not all(map(_is_call, calls)):
            raise InvalidRequest(f"{place}: each tool call needs a function with a name.", f"{place}.tool_calls")


def _is_call(call: Any) -> bool:
    return isinstance(call, Mapping) and isinstance(call.get("function"), Mapping) and "name" in call["function"]


def text_of(content: Any) -> Any:
    """Content that OpenAI-style clients give as a list of parts, as one string."""
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError(f"only text parts are supported, not {kind or 'this one'}")
    return "".join(part[part["type"]] for part in content)


def for_template(message: Message) -> dict[str, Any]:
    """Templates want reasoning in a field of its own, and a call's arguments as an object."""
    shaped = {key: value for key, value in message.items() if value is not None}
    shaped.setdefault("content", "")
    if shaped["role"] == "assistant":
        parts = split_reasoning(shaped["content"])
        shaped["content"] = parts.answer
        if reasoning := shaped.get("reasoning_content") or parts.reasoning:
            shaped["reasoning_content"] = shaped["thinking"] = reasoning
    if calls := shaped.pop("tool_calls", None):
        shaped["tool_calls"] = [{**call, "function": _with_parsed_arguments(call["function"])} for call in calls]
    return shaped


def _with_parsed_arguments(function: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        return {**function, "arguments": json.loads(function.get("arguments") or "{}")}
    except (TypeError, ValueError, RecursionError):  # already an object, or a call that was cut off
        return function


def without_system_role(messages: Sequence[Message]) -> list[Message]:
    """System text becomes the start of the user's message."""
    return alternating([{**m, "role": "user"} if m["role"] == "system" else m for m in messages])


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Empty replies are left out, and neighbours with the same role are joined."""
    joined: list[Message] = []
    for message in messages:
        if message["role"] == "assistant" and not message["content"] and "tool_calls" not in message:
            continue
        last = joined[-1] if joined else None
        if last and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            joined[-1] = {**message, "content": f"{last['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined


def strictly(messages: Sequence[Message]) -> list[Message]:
    """The chat as the fussiest templates want it: one system message, then turns that start with the user's; one
    call to a turn, with an id of nine characters and no words beside it; and a reasoning field, if only empty."""
    joined = alternating(messages)
    head = int(joined[0]["role"] == "system") if joined else 0
    turns = without_system_role(joined[head:])
    results = {message.get("tool_call_id"): message for message in turns if message["role"] == "tool"}
    strict = joined[:head] + [{"role": "user", "content": ""}] * (not turns or turns[0]["role"] != "user")
    answered = []
    for message in turns:
        for call in message.get("tool_calls", ()):
            short = hashlib.sha256(str(call.get("id")).encode()).hexdigest()[:9]
            strict.append({"reasoning_content": "", **message, "content": "", "tool_calls": [{**call, "id": short}]})
            if call.get("id") and (result := results.get(call["id"])):
                strict.append({**result, "tool_call_id": short})
                answered.append(call["id"])
        if "tool_calls" not in message and message.get("tool_call_id") not in answered:
            strict.append({"reasoning_content": "", **message} if message["role"] == "assistant" else message)
    return strict


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """For a template with no place for tools: they are described in the system prompt, and used in plain text."""
    plain: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": f"The function returned:\n{message['content']}"}
        elif "tool_calls" in message:
            calls = [_as_json(call["function"]) for call in message["tool_calls"]]
            message = {"role": "assistant", "content": "\n".join([message["content"], *calls]).strip()}
        plain.append(message)
    if not tools:
        return plain
    description = "\n".join(
        [
            "You can call these functions:",
            *(_as_json(tool.get("function", tool)) for tool in tools),
            'To call one, answer with nothing but {"name": "<its name>", "arguments": {<its arguments>}}.',
        ]
    )
    if plain[0]["role"] == "system":
        return [{"role": "system", "content": f"{plain[0]['content']}\n\n{description}"}, *plain[1:]]
    return [{"role": "system", "content": description}, *plain]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
