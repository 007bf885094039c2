"""The prompts in a text, JSON Lines or CSV file."""

import contextlib
import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from chatspace.engines import InvalidRequest, Message, check_messages, read_text, text_of

HEADER_WITHIN = 20
"""Rows of titles and notes may stand above a table's header."""


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    """As the file has them, under lower-case names."""
    problem: str | None = None

    def messages(self, system: str | None) -> list[Message]:
        """Raises `InvalidRequest` for a bad row."""
        if self.problem:
            raise InvalidRequest(self.problem)
        prompt, messages = self.fields.get("prompt"), self.fields.get("messages")
        if isinstance(prompt, str) and prompt.strip() and messages is None:
            messages = [{"role": "user", "content": prompt}]
        elif prompt is not None or not isinstance(messages, list) or not messages:
            raise InvalidRequest("The row needs either a prompt that isn't empty or a list of messages.")
        try:
            messages = [{**m, "content": text_of(m.get("content"))} if isinstance(m, dict) else m for m in messages]
        except ValueError as error:
            raise InvalidRequest(f"messages: {error}.") from None
        system = self.fields.get("system") or system
        check_messages(messages)
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        return list(messages)


def read_rows(path: Path) -> list[Row]:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InvalidRequest(f"{path} is a workbook: save its sheet as CSV.")
    text = io.StringIO(read_text(path), newline=None).read()  # every kind of line end becomes \n
    if path.suffix.lower() in (".csv", ".tsv"):
        rows = list(_table_rows(text, path))
    elif path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        rows = list(_json_rows(text, path))
    else:
        rows = [Row(number, {"prompt": line.strip()}) for number, line in _lines(text)]
    if not rows:
        raise InvalidRequest(f"{path} holds no prompts.")
    return rows


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    if text.lstrip().startswith("[") or text.lstrip().partition("\n")[0].strip() == "{":
        raise InvalidRequest(
            f"{path} is not JSON Lines: put each object on one line of its own, with no list around them."
        )
    for number, line in _lines(text):
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield Row(number, {"text": line}, f"This is not valid JSON ({getattr(error, 'msg', 'too deep')}).")
            continue
        if isinstance(fields, dict):
            yield Row(number, {name.strip().lower(): value for name, value in fields.items()})
        else:
            yield Row(number, {"text": line}, "The line must be a JSON object with a prompt or messages.")


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The header is the first row with a cell that says "prompt", and its separator is the one that shows that."""
    for number, line in enumerate(lines[:HEADER_WITHIN]):
        for separator in ",;\t|":
            names = [
                name.strip().lower()
                for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            ]
            if names.count("prompt") > 1:
                raise InvalidRequest(f"{path} has several columns named prompt.")
            if "prompt" in names:
                return number, separator, names
    raise InvalidRequest(f"{path} has no column named prompt: add that header above the prompts.")


def _table_rows(text: str, path: Path) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    lines = list(io.StringIO(text))
    start, separator, names = _find_header(lines, path)
    start += 1
    while start < len(lines):
        rest = (lines[at] for at in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells, used = next(reader), reader.line_num
        except csv.Error:  # only this line is in doubt, so that a stray quote can't swallow the rows below
            cells, used = _loosely_quoted(lines[start].strip("\n"), separator, len(names)), 1
            if not cells:
                yield Row(
                    start + 1, {"text": lines[start].strip()}, "A quotation mark here is not closed or not doubled."
                )
        cells = [cell if f'"{cell[:1]}' in lines[start] and cell[:1].isspace() else cell.strip() for cell in cells]
        if len(names) == 1 and len(cells) > 1:  # with one column, a comma is just a comma
            cells = ["".join(lines[start : start + used]).strip()] if any(cells[1:]) else cells[:1]
        fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        if any(cells[len(names) :]):
            yield Row(
                start + 1, fields, f"There are more cells than columns: put quotes around text with {separator!r}."
            )
        elif any(cells) and [cell.lower() for cell in cells] != names:
            yield Row(start + 1, fields)
        start += used


def _loosely_quoted(line: str, separator: str, columns: int) -> list[str]:
    """A line that an editor wrote: spaces after a closing quote, or quotes that are part of the text."""
    with contextlib.suppress(csv.Error):
        tidy = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', line)
        return next(csv.reader([tidy], delimiter=separator, skipinitialspace=True, strict=True))
    cells = [line] if columns == 1 else line.split(separator)
    return cells if all(cell.count('"') % 2 == 0 for cell in cells) else []
