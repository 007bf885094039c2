"""The rows of a file of prompts."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chatspace.commands.batch.rows import PROMPT_FIELDS, Row
from chatspace.commands.batch.tables import csv_rows, is_table, workbook_rows
from chatspace.engines import InvalidRequest, decode, read_bytes

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
DOCUMENTS = (".rtf", ".doc", ".docx", ".odt", ".pages", ".pdf", ".html", ".htm", ".xml", ".yaml", ".yml", ".numbers")
MARKUP_STARTS = ("{\\rtf", "%PDF-", "<?xml", "<!DOCTYPE")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def read_rows(path: Path) -> list[Row]:
    rows = list(workbook_rows(path) if path.suffix.lower() in WORKBOOKS else _text_rows(path))
    if not rows:
        raise InvalidRequest(f"{path} holds no prompts.")
    return [row._replace(folder=path.parent) for row in rows]


def _text_rows(path: Path) -> Iterator[Row]:
    suffix, data = path.suffix.lower(), read_bytes(path)
    if suffix in DOCUMENTS or data.startswith(tuple(start.encode() for start in MARKUP_STARTS)):
        raise InvalidRequest(f"{path} is a formatted document: save it as plain text, CSV or .xlsx.")
    try:
        text = io.StringIO(decode(data, str(path)), newline=None).read()  # every kind of line end becomes \n
    except InvalidRequest as error:
        raise InvalidRequest(f"{error} Or give the workbook itself, as .xlsx.") from None
    if suffix in (".jsonl", ".ndjson", ".json") or _looks_like_json(text):
        return _json_rows(text, path)
    if suffix in (".csv", ".tsv") or is_table(text):
        return csv_rows(text, path)
    return (Row(number, {"prompt": line.strip()}) for number, line in _lines(text))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _first_value(text: str) -> tuple[Any, str]:
    """And the text behind it. `None` if the text doesn't start with JSON."""
    try:
        value, end = json.JSONDecoder().raw_decode(text := text.lstrip())
    except (ValueError, RecursionError):
        return None, text
    return value, text[end:]


def _looks_like_json(text: str) -> bool:
    value = _first_value(text)[0]
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(name.lower() in PROMPT_FIELDS for name in first)


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    first, rest = _first_value(text)
    if isinstance(first, list) and not rest.strip() and not _is_a_chat(first):
        return _consecutive_rows(text, text.index("[") + 1, path)
    if text.lstrip().partition("\n")[0].strip() in ("{", "[", "[{") or (first is None and text.lstrip()[:1] == "["):
        return _consecutive_rows(text, 0, path)
    return (_line_as_row(number, line) for number, line in _lines(text))


def _consecutive_rows(text: str, at: int, path: Path) -> Iterator[Row]:
    """The items of an array, or values that each take several lines."""
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while text[(at := _BETWEEN_ITEMS.match(text, at).end()) : at + 1] not in ("", "]"):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{path} is not valid JSON: {error}.") from None
        yield _as_row(line, value)


def _line_as_row(number: int, line: str) -> Row:
    try:
        return _as_row(number, json.loads(line))
    except (ValueError, RecursionError) as error:
        return Row(number, {"text": line}, f"This is not valid JSON ({getattr(error, 'msg', 'too deep or too long')}).")


def _is_a_chat(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, dict) and {"role", "content"} <= value.keys() for value in values)


def _as_row(line: int, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(line, {name.strip().lower(): item for name, item in value.items()})
    if isinstance(value, str):
        return Row(line, {"prompt": value})
    if isinstance(value, list) and _is_a_chat(value):
        return Row(line, {"messages": value})
    return Row(line, {"text": json.dumps(value)}, "The row must be a JSON object with a prompt or messages.")
