"""Finding the function calls in a reply, in the ways that model families write them. Nothing is ever run."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from chatspace.engines import unfinished_tail

OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<|tool_call|>", "<function=")
_BETWEEN = re.compile(
    r"(?:\s|[,;]|</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<\|tool_call\|>|```(?:json)?|</function>)*"
)
_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*|<function=([\w.-]+)>\s*")
_PARAMETER = re.compile(r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_BARE_STARTS = ('{"name"', '[{"name"', '{"function"', '{"type":"function"', '{"arguments"')

Functions = Mapping[str, Mapping[str, Any]]
"""Each function's name, and the schema of its parameters."""


class Call(NamedTuple):
    name: str
    arguments: str


def schema_of_call(functions: Functions) -> dict[str, Any]:
    """What a reply must look like to be a call."""

    def moved(value: Any, name: str) -> Any:
        """A schema's references start from its root, which now lies under $defs."""
        if isinstance(value, dict):
            return {
                key: f"#/$defs/{name}{item[1:]}" if key == "$ref" and str(item).startswith("#") else moved(item, name)
                for key, item in value.items()
            }
        return [moved(item, name) for item in value] if isinstance(value, list) else value

    def closed(parameters: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "type": "object",
            **({"additionalProperties": False} if "properties" in parameters else {}),
            **parameters,
        }

    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{name}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for name in functions
    ]
    return {"anyOf": calls, "$defs": {name: moved(closed(schema), name) for name, schema in functions.items()}}


def split_calls(text: str, functions: Functions, *, finished: bool) -> tuple[str, list[Call]]:
    """The words before the calls, and the calls. What may be a call is held back until the reply has finished;
    if it then isn't one, it is released as words."""
    start = min((at for opener in OPENERS if (at := text.find(opener)) >= 0), default=len(text))
    opening = "".join(text[:200].split()).removeprefix("```json").removeprefix("```")
    if opening.startswith(_BARE_STARTS) or any(bare.startswith(opening) for bare in (*_BARE_STARTS, "json", "``")):
        start = 0
    if not finished:
        held = unfinished_tail(text, OPENERS) if start == len(text) else 0
        return text[: start - held].rstrip(), []
    try:
        calls = _read_calls(text[start:], functions)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        calls = []
    return (text[:start].rstrip(), calls) if calls else (text, [])


def _read_calls(text: str, functions: Functions) -> list[Call]:
    found: list[tuple[Any, Any]] = []
    decoder, at = json.JSONDecoder(), 0
    while (at := _BETWEEN.match(text, at).end()) < len(text):  # type: ignore[union-attr]  # it can match nothing
        if not (named := _NAME_FIRST.match(text, at)):
            value, at = decoder.raw_decode(text, at)
            for call in value if isinstance(value, list) else [value]:
                name = call.get("name") or call["function"]
                found.append((name, call["arguments"] if "arguments" in call else call["parameters"]))
        elif text.startswith("{", named.end()):
            arguments, at = decoder.raw_decode(text, named.end())
            found.append((named[1] or named[2], arguments))
        else:  # Qwen's XML, in which only the schema tells a string from a number
            schemas, arguments, at = functions[named[2]].get("properties", {}), {}, named.end()
            while parameter := _PARAMETER.match(text, at):
                is_text = schemas.get(parameter[1], {}).get("type", "string") == "string"
                value = {"True": "true", "False": "false", "None": "null"}.get(parameter[2], parameter[2])
                arguments[parameter[1]], at = parameter[2] if is_text else json.loads(value), parameter.end()
            if not text[at:].lstrip().startswith("</function>"):
                raise ValueError("the call is cut off")
            found.append((named[2], arguments))
    found = [(name, json.loads(arguments) if isinstance(arguments, str) else arguments) for name, arguments in found]
    if not all(name in functions and isinstance(arguments, dict) for name, arguments in found):
        return []
    return [Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)) for name, arguments in found]
