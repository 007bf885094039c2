"""Other servers enforce only parts of a schema, each its own, and say nothing of the rest."""

import json
import re
from typing import Any

from ...errors import EngineError
from ...schemas import Schema
from ...system.subprocesses import run_in_subprocess

SECONDS = 2
CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_", r"\s": r" \t\r\n"}


def _spelt_out(pattern: str) -> str:
    def in_class(found: re.Match[str]) -> str:
        return CLASSES.get(found[0], found[0])

    def anywhere(found: re.Match[str]) -> str:
        if found[0].lower() in CLASSES:
            return f"[{'^' if found[0].isupper() else ''}{CLASSES[found[0].lower()]}]"
        return re.sub(r"\\.", in_class, found[0])

    return re.sub(r"\\.|\[(?:\\.|[^\]\\]){0,200}+\]", anywhere, pattern)


def for_llama_cpp(value: Any) -> Any:
    r"""Its grammars don't know \d, \w and \s, and Ollama's runner crashes on them."""
    if isinstance(value, dict):
        return {
            key: _spelt_out(item) if key == "pattern" and isinstance(item, str) else for_llama_cpp(item)
            for key, item in value.items()
        }
    return list(map(for_llama_cpp, value)) if isinstance(value, list) else value


def check_answer(answer: str, schema: Schema) -> None:
    """In another process, since a visitor's pattern can take for ever."""
    job = f"{__name__}:first_fault"
    if fault := run_in_subprocess(job, answer, schema, doing="Checking the reply", seconds=SECONDS, reuse=True):
        raise EngineError(f"The model's server didn't enforce the schema: the reply breaks {fault}.")


def first_fault(answer: str, schema: Schema) -> str:
    """Runs in the other process."""
    import jsonschema
    import referencing

    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())  # fetch nothing
    try:
        error = next(validator.iter_errors(json.loads(answer)), None)
    except Exception:  # a schema that the server took and we can't read says nothing against the reply
        return ""
    return f"{error.validator} at {error.json_path[:200]}" if error else ""
