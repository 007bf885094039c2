"""A call's arguments as JSON, from the near-JSON that models write, and typed by the function's schema."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import regex

from ..schemas import resolve
from .scanner import Reading, Scanner, literal, read_whole

Write = Callable[[str], object]

DEEPEST = 48
GEMMA_QUOTE = '<|"|>'
QUOTES = [literal(quote) for quote in ('"', "'", GEMMA_QUOTE)]
COMMA, COLON, OPEN_BRACE, CLOSE_BRACE, OPEN_BRACKET, CLOSE_BRACKET = map(literal, ",:{}[]")
_STRING_STOPS = {'"': regex.compile(r'["\\]'), "'": regex.compile(r"['\\]"), GEMMA_QUOTE: QUOTES[2]}
_ESCAPE = regex.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_ESCAPES = [_ESCAPE, regex.compile(r'\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])'), literal("\\'"), literal("\\")]
_WORD = regex.compile(r"[\w.+$-]{1,400}+")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


class Malformed(Exception):
    """The text is not what it began as, or is cut off."""


def escaped(text: str) -> str:
    """For the inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def expect(scanner: Scanner, *patterns: regex.Pattern[str]) -> Reading[str]:
    yield from scanner.spaces()
    if not (found := (yield from scanner.accept(patterns))):
        raise Malformed
    return found[0]


def read_string(scanner: Scanner, quote: str, emit: Write) -> Reading[None]:
    """From behind its opening quote. Raw line breaks and unknown escapes stand for themselves."""
    while stop := (yield from scanner.until(_STRING_STOPS[quote], emit)):
        if stop[0] == quote:
            scanner.take(len(quote))
            return
        escape = yield from expect(scanner, *_ESCAPES)
        if escape in ("\\'", "\\"):
            emit(escape[-1])
        else:
            emit(json.loads(f'"{escape}"').encode(errors="replace").decode())
    raise Malformed


def read_key(scanner: Scanner) -> Reading[str]:
    """Quoted or bare."""
    first = yield from expect(scanner, *QUOTES, _WORD)
    if first not in _STRING_STOPS:
        return first
    pieces: list[str] = []
    yield from read_string(scanner, first, pieces.append)
    return "".join(pieces)


def read_items(scanner: Scanner, closer: regex.Pattern[str], read: Callable[[int], Reading[None]]) -> Reading[None]:
    """Items with commas between them, and perhaps after the last. `read` gets each one's number."""
    number = 0
    while True:
        yield from scanner.spaces()
        if (yield from scanner.accept([closer])):
            return
        yield from read(number)
        if (yield from expect(scanner, COMMA, closer)) != ",":
            return
        number += 1


def copy_members(
    scanner: Scanner, write: Write, equals: regex.Pattern[str], closer: regex.Pattern[str], depth: int = 0
) -> Reading[None]:
    """From behind an object's opening brace, or the parenthesis before keyword arguments."""

    def member(number: int) -> Reading[None]:
        key = yield from read_key(scanner)
        yield from expect(scanner, equals)
        write(f'{", " if number else ""}"{escaped(key)}": ')
        yield from copy_value(scanner, write, depth + 1)

    write("{")
    yield from read_items(scanner, closer, member)
    write("}")


def copy_value(scanner: Scanner, write: Write, depth: int = 0) -> Reading[None]:
    """Write as JSON a value in JSON, in Python, or with Gemma's quotes and bare keys."""

    def item(number: int) -> Reading[None]:
        write(", " if number else "")
        yield from copy_value(scanner, write, depth + 1)

    if depth > DEEPEST:
        raise Malformed
    first = yield from expect(scanner, OPEN_BRACE, OPEN_BRACKET, *QUOTES, _WORD)
    if first == "{":
        yield from copy_members(scanner, write, COLON, CLOSE_BRACE, depth)
    elif first == "[":
        write("[")
        yield from read_items(scanner, CLOSE_BRACKET, item)
        write("]")
    elif first in _STRING_STOPS:
        write('"')
        yield from read_string(scanner, first, lambda text: write(escaped(text)))
        write('"')
    else:
        write(_scalar(first))


def _scalar(word: str) -> str:
    word = _CONSTANTS.get(word, word)
    try:
        value = json.loads(word)
    except ValueError:
        raise Malformed from None
    if isinstance(value, float) and not math.isfinite(value):
        raise Malformed
    return word


def as_json(text: str) -> str:
    """The one value that `text` holds. Raises `Malformed`."""
    pieces: list[str] = []

    def read(scanner: Scanner) -> Reading[None]:
        yield from copy_value(scanner, pieces.append)
        yield from scanner.spaces()
        if not scanner.exhausted:
            raise Malformed

    read_whole(text, read)
    return "".join(pieces)


def typed(text: str, types: set[str]) -> str:
    """A value that was written without quotes, as JSON. Only its schema tells a string from a number."""
    try:
        value = as_json(text)
    except Malformed:
        return f'"{escaped(text)}"'
    kind = _type_of(json.loads(value))
    fits = kind in types or (kind == "integer" and "number" in types)
    if "string" in types and (kind == "string" or not fits):
        return f'"{escaped(text)}"'
    return value


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def parameter_types(parameters: Mapping[str, Any], name: str) -> set[str]:
    """The JSON types that a function's parameter may have. Empty if its schema doesn't say."""
    types: set[str] = set()
    for arguments in _alternatives(parameters, parameters):
        properties = arguments.get("properties")
        declared = properties.get(name) if isinstance(properties, Mapping) else None
        for schema in _alternatives(declared or arguments.get("additionalProperties"), parameters):
            types.update(kind for kind in _as_list(schema.get("type")) if isinstance(kind, str))
            types.update(map(_type_of, _as_list(schema.get("enum"))))
            if "const" in schema:
                types.add(_type_of(schema["const"]))
    return types


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """`schema`, and all that it refers to or combines."""
    found: dict[int, Mapping[str, Any]] = {}
    waiting = [schema]
    while waiting:
        if isinstance(one := waiting.pop(), Mapping) and id(one) not in found:
            found[id(one)] = one
            waiting.append(resolve(one.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _as_list(one.get(keyword))
    return list(found.values())
