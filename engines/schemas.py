"""JSON schemas: following their references, and building the one that holds a reply to a tool call."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from .errors import InvalidRequest

Schema = Mapping[str, Any]
Functions = Mapping[str, Schema]
"""Each function's name, and the schema of its parameters."""

DEEPEST = 200
"""Levels, where a reference counts as a level and leads on to its target."""
ANSWER = "@answer"
"""No function can have this name."""


def resolve(reference: Any, root: Schema) -> Any:
    """What a `$ref` such as "#/$defs/a" points to, or `None`."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return target


def check_depth(schema: Schema) -> None:
    heights: dict[int, int] = {}

    def height(value: Any, level: int) -> int:
        if not isinstance(value, Mapping | list):
            return 0
        if id(value) not in heights and level < DEEPEST:
            heights[id(value)] = 0  # a recursive schema leads back to here
            inside = value if isinstance(value, list) else [*value.values(), resolve(value.get("$ref"), schema)]
            heights[id(value)] = 1 + max([height(item, level + 1) for item in inside], default=0)
        if level + heights.get(id(value), 1) > DEEPEST:
            raise InvalidRequest(
                f"This JSON schema is nested too deeply: the limit is {DEEPEST} levels, counting through each $ref.",
                "response_format",
            )
        return heights[id(value)]

    height(schema, 0)


def schema_of_call(functions: Functions, answer: Schema | None = None) -> dict[str, Any]:
    """What a reply must look like to be a call of one of `functions`, or else an `answer`."""
    choices: list[Schema] = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{name}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for name in functions
    ]
    definitions = {name: closed(parameters) for name, parameters in functions.items()}
    if answer is not None:
        choices.append({"$ref": f"#/$defs/{ANSWER}"})
        definitions[ANSWER] = dict(answer)
    return {"anyOf": choices, "$defs": {name: _moved(schema, name) for name, schema in definitions.items()}}


def part_of(parameters: Schema, key: str) -> Schema:
    """One parameter's schema, whose references still lead to their targets."""
    schema = parameters["properties"][key]
    if '"$ref"' not in json.dumps(schema, default=dict):
        return schema if isinstance(schema, Mapping) else {}
    return {**_moved(schema, "parameters"), "$defs": {"parameters": _moved(dict(parameters), "parameters")}}


def closed(parameters: Schema) -> dict[str, Any]:
    """A function takes no parameters besides those that it lists."""
    closing = {"additionalProperties": False} if "properties" in parameters else {}
    return {"type": "object", **closing, **parameters}


def _moved(value: Any, name: str) -> Any:
    """A schema's references start from its root, which now lies under $defs."""
    if isinstance(value, list):
        return [_moved(item, name) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _moved(item, name) for key, item in value.items()}
    if isinstance(reference := value.get("$ref"), str) and reference.partition("/")[0] == "#":
        moved["$ref"] = f"#/$defs/{name}{reference[1:]}"
    return moved
