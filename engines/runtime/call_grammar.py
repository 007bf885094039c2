"""The grammar of the rest of a tool call, from behind its name, in the form in which the model began it."""

import json
import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher

from ..errors import InvalidRequest
from ..parsing.calls import ARGUMENT_KEYS, IGNORED_KEYS, Begun
from ..parsing.values import GEMMA_QUOTE, parameter_types
from ..schemas import Functions, Schema, closed, part_of, resolve
from ..system.subprocesses import run_in_subprocess
from .schema_trial import SECONDS, STACK_BYTES

log = logging.getLogger("chatspace")

MOST_PARAMETERS = 64
"""A rule's parameter has one bit for each, which says that it has been written."""
SECONDS_TO_COMPILE = 0.25
"""For one function, since that happens on the model's thread."""
SPACE = r"[ \t\n]{0,16}"
ANYTHING = r"(?s:.*)"
CALL_ID = r'(?:"[0-9A-Za-z_.:-]{0,64}"|0|[1-9][0-9]{0,8})'
OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "lenient": True}
"""Lenient, since a keyword that can't be enforced is no reason to refuse a tool."""


class Syntax(NamedTuple):
    """Regular expressions for what stands around the arguments. In `key`, {key} is a parameter's name."""

    open: str
    key: str
    separator: str
    close: str
    value_end: str = ""
    quote: str | None = None
    """What stands around a string that is written as it is. With `None`, strings are JSON."""


def _escaped(text: str) -> str:
    return "".join(rf"\x{ord(char):02x}" if char.isascii() and not char.isalnum() else char for char in text)


def _syntax(begun: Begun) -> Syntax:
    comma, brace, form = f"{SPACE},", rf"{SPACE}\}}", begun.form
    as_json = Syntax(rf"{SPACE}\{{", rf'{SPACE}"{{key}}": ?', comma, brace)
    if form is None:
        before = rf'{comma}{SPACE}"(?:{"|".join(ARGUMENT_KEYS)})": ?'
        after = rf'(?:{comma}{SPACE}"(?:{"|".join(IGNORED_KEYS)})": ?{CALL_ID}){{0,2}}{brace}'
        return as_json._replace(open=before + as_json.open, close=as_json.close + after)
    if form.arguments == "python":
        return Syntax("", SPACE + "{key}=", comma, rf"{SPACE}\)")
    if form.arguments == "gemma":
        return as_json._replace(key="{key}:", quote=_escaped(GEMMA_QUOTE))
    if form.arguments == "tagged":
        key = f"{SPACE}(?:{'|'.join(form.parameters)})"
        return Syntax("", key, "", SPACE + form.call_end, form.parameter_end, quote="")
    return as_json._replace(close=brace + SPACE + form.call_end) if form.call_end else as_json


def _terminal(pattern: str) -> str:
    return "/" + pattern.replace("/", r"\/") + "/" if pattern else '""'


def _json(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": OPTIONS})


def _value_rule(name: str, key: str, parameters: Schema, syntax: Syntax) -> str:
    schema = parameters["properties"][key]
    if isinstance(schema, Mapping) and isinstance(target := resolve(schema.get("$ref"), parameters), Mapping):
        schema = {**target, **schema}
    types = parameter_types(parameters, key)
    if syntax.quote is None or not isinstance(schema, Mapping) or (types and "string" not in types):
        return f"{name}: {_json(part_of(parameters, key))} {_terminal(syntax.value_end)}"
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices and types == {"string"}:
        words = f"(?:{'|'.join(map(_escaped, choices))})"
    else:
        words = f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"
    written = _terminal(f"{syntax.quote}{words}{syntax.quote}{syntax.value_end}")
    if syntax.quote and types != {"string"}:
        return f"{name}: {name}_string | {_json(part_of(parameters, key))}\n{name}_string[lazy]: {written}"
    return f"{name}[lazy]: {written}"


def grammar_of_call(begun: Begun, parameters: Schema) -> str | None:
    """Each parameter may come once, in any order. Anything may follow the call, since a token can reach past its end."""
    parameters, syntax = closed(parameters), _syntax(begun)
    properties, required = parameters.get("properties", {}), parameters.get("required", [])
    listed = parameters.get("additionalProperties") is False and set(required) <= properties.keys()
    if not listed or len(properties) > MOST_PARAMETERS:
        return _grammar_of_object(parameters, syntax)
    keys = sorted(properties, key=lambda key: key not in required)
    complete = f" %if is_ones([0:{len(set(required))}])" if required else ""
    rules = [f"start: {_terminal(syntax.open)} first::0x0", f"close: {_terminal(syntax.close + ANYTHING)}"]
    for rule, separator in (("first", ""), ("more", syntax.separator)):
        choices = [
            f"{_terminal(separator + syntax.key.replace('{key}', _escaped(key)))} value{bit} "
            f"more::set_bit({bit}) %if bit_clear({bit})"
            for bit, key in enumerate(keys)
        ]
        rules.append(f"{rule}::_ : " + " | ".join([f"close{complete}", *choices]))
    if not keys:
        rules = [f"start: {_terminal(syntax.open + syntax.close + ANYTHING)}"]
    rules += [_value_rule(f"value{bit}", key, parameters, syntax) for bit, key in enumerate(keys)]
    return LLMatcher.grammar_from_lark("\n".join(rules))


def _grammar_of_object(parameters: Schema, syntax: Syntax) -> str | None:
    """For parameters that aren't a closed list of names, which only JSON can be held to."""
    if syntax.quote is not None or not syntax.open:
        return None
    before, after = syntax.open.removesuffix(r"\{"), syntax.close.removeprefix(rf"{SPACE}\}}")
    return LLMatcher.grammar_from_lark(f"start: {_terminal(before)} {_json(parameters)} {_terminal(after + ANYTHING)}")


def holdable(functions: Functions) -> Functions:
    """Those whose grammar compiles, and quickly. They are tried in another process, as every visitor's schema is."""
    names = _holdable_names(json.dumps(functions, default=dict))
    return {name: parameters for name, parameters in functions.items() if name in names}


@lru_cache(64)
def _holdable_names(text: str) -> set[str]:
    try:
        return run_in_subprocess(f"{__name__}:try_each", text, doing="Compiling them", seconds=SECONDS, reuse=True)
    except InvalidRequest as error:
        log.warning("Some tools' calls won't be held to their schemas. %s", error)
        return set()


def try_each(text: str) -> set[str]:
    """Runs in the other process."""
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return {name for name, schema in json.loads(text).items() if thread.submit(_compiles, schema).result()}


def _compiles(parameters: Any) -> bool:
    started = time.thread_time()
    try:
        grammar = grammar_of_call(Begun("", None, ""), parameters)
    except (AttributeError, TypeError, ValueError):  # it is no schema
        return False
    return (
        bool(grammar and not LLMatcher.validate_grammar(grammar)) and time.thread_time() - started < SECONDS_TO_COMPILE
    )
