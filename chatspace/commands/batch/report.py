"""Results as one HTML page: prompts down, models across, and the prompts on which they differ most first."""

import json
import re
import statistics
from collections import defaultdict
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from chatspace.commands.batch.rows import Row
from chatspace.engines import InvalidRequest, Message

MARK = '<!doctype html>\n<meta name="generator" content="chatspace">'
"""How a report starts."""
COMPARED_WORDS = 600
"""Comparing takes time by the square of the length."""
WORD = re.compile(r"(?:[^\W\u0e00-\u0eff\u3040-\u9fff]+|\S)\s*|\s+")
"""With the space after it. In scripts without spaces, each character."""


class Cell(NamedTuple):
    result: dict[str, Any]
    runs: list[tuple[str, bool]]
    """Its reply, with whether each stretch differs from the first model's."""
    difference: float | None


class Line(NamedTuple):
    number: int
    prompt: list[Message] | str
    cells: list[Cell]
    difference: float | None


def check_replaceable(path: Path) -> None:
    try:
        if path.exists() and not MARK.encode().startswith(path.read_bytes()[: len(MARK)]):
            raise InvalidRequest(f"{path} holds something other than an earlier report: pick another output file.")
    except OSError as error:
        raise InvalidRequest(f"Can't write {path}: {error.strerror}.") from None


def _said(result: dict[str, Any]) -> str:
    calls = [f"{call['function']['name']}({call['function']['arguments']})" for call in result.get("tool_calls", ())]
    return "\n".join(filter(None, [result.get("reply", ""), *calls]))


def compared(result: dict[str, Any], first: dict[str, Any]) -> Cell:
    if result is first or "error" in result or "error" in first:
        return Cell(result, [(_said(result), False)], None)
    theirs, words = WORD.findall(_said(first)), WORD.findall(_said(result))
    before, after = ([word.strip() for word in some[:COMPARED_WORDS]] for some in (theirs, words))
    matcher = SequenceMatcher(None, before, after, autojunk=False)
    runs = [("".join(words[start:end]), kind != "equal") for kind, _, _, start, end in matcher.get_opcodes()]
    return Cell(result, [*runs, ("".join(words[COMPARED_WORDS:]), False)], 1 - matcher.ratio())


def _prompt(row: Row) -> list[Message] | str:
    try:
        return row.messages(None)
    except InvalidRequest:  # a bad row, or a request's whole body
        return json.dumps(row.fields, ensure_ascii=False)


def write_report(path: Path, results: Path, rows: list[Row], sampling: list[str]) -> None:
    """`results` holds each model's answers to all `rows`. `sampling` says how each was sampled."""
    by_model = defaultdict(list)
    for result in map(json.loads, results.read_bytes().splitlines()):
        by_model[result.get("model", "")].append(result)
    lines = []
    for row, *answers in zip(rows, *by_model.values(), strict=True):
        cells = [compared(result, answers[0]) for result in answers]
        known = [cell.difference for cell in cells if cell.difference is not None]
        lines.append(Line(row.line, _prompt(row), cells, statistics.fmean(known) if known else None))
    lines.sort(key=lambda line: 1 if line.difference is None else -line.difference)
    template = jinja2.Environment(autoescape=True).from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    page = MARK + template.render(models=list(zip(by_model, sampling, strict=False)), lines=lines)
    try:
        path.write_bytes(page.encode(errors="replace"))
    except OSError as error:
        raise InvalidRequest(f"Can't write {path}: {error.strerror}.") from None
