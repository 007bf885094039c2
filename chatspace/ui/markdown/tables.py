"""Tables as models write them: with bars in formulas and code, rows that are too long, and <br>."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table
from markdown_it.rules_core import StateCore

from chatspace.ui.markdown.formulas import CODE_SPAN, formula_at

INNER_BAR = "\ufdd3"
"""Stands for a bar that separates nothing, while blocks are being split."""
MOST_CELLS = 30_000

_RULE = re.compile(r"[\s>]*+[|:-][|:\s-]*+")
_SPAN_START = re.compile(rf"{CODE_SPAN}|\$|\\[(\[]")
_BAR = re.compile(r"(?<!\\)\|")
_BREAK = re.compile(rf"(?P<code>{CODE_SPAN})|<br ?/?>", re.IGNORECASE)


def _separators(row: str) -> list[int]:
    """The places of the bars between cells."""
    first, last = len(row) - len(row.lstrip(" \t>")), len(row.rstrip()) - 1
    return [bar.start() for bar in _BAR.finditer(row) if first < bar.start() < last]


def _fitted(row: str, columns: int) -> str:
    """A cell beyond the last column would be dropped."""
    too_long = len(_separators(row)) >= columns
    characters, at = list(row), 0
    while found := _SPAN_START.search(row, at):
        formula = formula_at(row, found.start(), len(row))
        at = formula[2] if formula else found.end()
        span = row[found.start() : at]
        if formula and span.count("\\|") % 2 == 0:  # a norm, and no escaped bar
            span = span.replace("\\|", "\\" + INNER_BAR)
        characters[found.start() : at] = _BAR.sub(INNER_BAR, span) if too_long else span
    for place in _separators("".join(characters))[columns - 1 :]:
        characters[place] = INNER_BAR
    return "".join(characters)


def _hide_inner_bars(state: StateCore) -> None:
    lines, columns = state.src.split("\n"), 0
    for number, line in enumerate(lines):
        if not line.strip():
            columns = 0
        elif columns:
            lines[number] = _fitted(line, columns)
        elif number and "|" in line and "-" in line and _RULE.fullmatch(line):
            columns = len(_separators(line)) + 1
            lines[number - 1] = head = _fitted(lines[number - 1], columns)
            if head.rstrip().endswith("|"):
                lines[number - 1] += " |" * (columns - len(_separators(head)) - 1)
    state.src = "\n".join(lines)


def _finish_cells(state: StateCore) -> None:
    in_cell = False
    for token in state.tokens:
        token.content, token.info = token.content.replace(INNER_BAR, "|"), token.info.replace(INNER_BAR, "|")
        if in_cell:
            token.content = _BREAK.sub(lambda found: found["code"] or "\n", token.content)
        if token.type == "table_open":
            token.attrSet("tabindex", 0)  # it scrolls
        in_cell = token.type in ("td_open", "th_open")


def _modest_table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A short row is filled up with empty cells, so a wide head over many lines costs far more than its text."""
    columns = state.src.count("|", state.bMarks[start], state.eMarks[start])
    return columns * (end - start) <= MOST_CELLS and table(state, start, end, silent)


def tables(parser: MarkdownIt) -> None:
    parser.core.ruler.before("block", "hide_inner_bars", _hide_inner_bars)
    parser.core.ruler.after("block", "finish_cells", _finish_cells)
    parser.block.ruler.at("table", _modest_table, {"alt": ["paragraph", "reference"]})
