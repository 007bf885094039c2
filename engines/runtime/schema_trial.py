"""Trying a visitor's JSON schema in another process, since some take minutes to compile, or crash the compiler."""

import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from ..errors import InvalidRequest
from ..schemas import Schema, check_depth, resolve
from ..system.subprocesses import run_in_subprocess

SECONDS = 2
STACK_BYTES = 2**20
"""Less than any thread of the server has, so that what passes here is safe there."""
HOLDS_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
HOLDS_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")


def grammar_of(schema: Schema) -> str:
    # With free white space, a small model can fill its whole reply with blank lines.
    options: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": False}
    own = {keyword: value for keyword, value in schema.items() if keyword != "x-guidance"}
    return LLMatcher.grammar_from_json_schema(own, overrides=options)


def refusal(reason: str) -> InvalidRequest:
    return InvalidRequest(f"This JSON schema can't be enforced: {reason}", "response_format")


def cause_in(error: str) -> str:
    """A pattern's error shows the pattern first, and the cause last."""
    lines = error.strip().splitlines() or [""]
    causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return (causes or lines)[0][:300]


class _Trial:
    """Requests that bring the same schema share one."""

    def __init__(self, text: str) -> None:
        self._text, self._lock = text, threading.Lock()
        self._problem: str | None = None

    def problem(self) -> str:
        with self._lock:
            if self._problem is None:
                try:
                    self._problem = run_in_subprocess(
                        f"{__name__}:find_problem", self._text, doing="compiling it", seconds=SECONDS, reuse=True
                    )
                except InvalidRequest as error:
                    self._problem = str(error)
            return self._problem


_trial_of = lru_cache(64)(_Trial)


def check_schema(schema: Schema) -> None:
    check_depth(schema)
    try:
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise refusal(f"it is not JSON ({error}).") from None
    if problem := _trial_of(text).problem():
        raise refusal(problem)


def find_problem(text: str) -> str:
    """Runs in the other process. Empty if there is none."""
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_explain, json.loads(text)).result()


def _cause(schema: Schema) -> str:
    try:
        return cause_in(LLMatcher.validate_grammar(grammar_of(schema)))
    except ValueError as error:
        return cause_in(str(error))


def _explain(root: Schema) -> str:
    """The compiler doesn't say where a fault lies, so each subschema is tried alone, and without each keyword."""
    if not (cause := _cause(root)):
        return ""
    for place, schema in _subschemas(root, "#"):
        alone = {keyword: _emptied(keyword, value) for keyword, value in schema.items()}
        if resolve(alone.get("$ref"), root) is not None:
            del alone["$ref"]
        if _cause(alone) == cause:
            blamed = [key for key in alone if _cause({k: v for k, v in alone.items() if k != key}) != cause]
            keywords = [keyword for keyword in blamed if keyword != "type"] or blamed
            return f"{' with '.join(keywords) or 'the schema'} at {place[-200:]}: {cause}."
    return f"{cause}."


def _children(keyword: str, value: Any) -> dict[str, Any]:
    if keyword in HOLDS_SCHEMAS_BY_NAME and isinstance(value, dict):
        return {f"/{name}": child for name, child in value.items()}
    if keyword in HOLDS_SCHEMAS:
        return {f"/{at}": child for at, child in enumerate(value)} if isinstance(value, list) else {"": value}
    return {}


def _subschemas(schema: Any, place: str) -> Iterator[tuple[str, Schema]]:
    if isinstance(schema, dict):
        for keyword, value in schema.items():
            for step, child in _children(keyword, value).items():
                yield from _subschemas(child, f"{place}/{keyword}{step}")
        yield place, schema


def _emptied(keyword: str, value: Any) -> Any:
    if keyword in HOLDS_SCHEMAS_BY_NAME and isinstance(value, dict):
        return {name: {} for name in value}
    if keyword in HOLDS_SCHEMAS and isinstance(value, list):
        return [{} for _ in value]
    return {} if keyword in HOLDS_SCHEMAS and isinstance(value, dict) else value
