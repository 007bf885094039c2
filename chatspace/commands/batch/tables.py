"""The rows of a CSV file or a workbook, as people and spreadsheets save them."""

import contextlib
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineWorkbook

from chatspace.commands.batch.rows import Row
from chatspace.engines import InvalidRequest, read_bytes

HEADER_WITHIN = 20
"""Rows of titles and notes may stand above a table's header."""
SEPARATORS = ",;\t|"
PROMPT_COLUMNS = ("prompt", "instruction")


class Header(NamedTuple):
    row: int
    names: list[str]
    separator: str = ""

    @property
    def is_wide(self) -> bool:
        return sum(map(bool, self.names)) > 1

    def rows_from(self, line: int, cells: Sequence[str]) -> Iterator[Row]:
        """None for an empty row, or for the header again, as where two files were joined."""
        fields = {name: cell for name, cell in zip(self.names, cells, strict=False) if name}
        if self.separator and any(cells[len(self.names) :]):
            yield Row(
                line, fields, f"There are more cells than columns: put quotes around text with {self.separator!r}."
            )
        elif any(fields.values()) and not (self.is_wide and _names(cells) == self.names):
            yield Row(line, fields)


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _choose_header(candidates: Sequence[Header], path: Path, is_real: Callable[[Header], bool] = bool) -> Header | None:
    """The first row with a cell that says "prompt", unless that is only a title above a wider header."""
    for column in PROMPT_COLUMNS:
        if found := [header for header in candidates if column in header.names]:
            wide = [header for header in found if header.is_wide and is_real(header)]
            header = found[0] if found[0].is_wide or not wide else wide[0]
            if header.names.count(column) > 1:
                raise InvalidRequest(f"{path} has several columns named {column}.")
            return header
    return None


def _no_header(path: Path) -> InvalidRequest:
    return InvalidRequest(f"{path} has no column named prompt: add that header above the prompts.")


def workbook_rows(path: Path) -> Iterator[Row]:
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path)))
        sheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in workbook.sheet_names
        }
    except CalamineError as error:
        raise InvalidRequest(f"{path} is damaged, has a password, or is not a workbook ({error}).") from None
    tables = {}
    for name, sheet in sheets.items():
        rows = [list(map(_cell_text, row)) for row in sheet]
        if header := _choose_header([Header(at, _names(row)) for at, row in enumerate(rows[:HEADER_WITHIN])], path):
            tables[name] = header, rows
    if not tables:
        raise _no_header(path)
    if len(tables) > 1:
        raise InvalidRequest(f"{path} has prompts on several sheets ({', '.join(tables)}): save each on its own.")
    [(header, rows)] = tables.values()
    for line, cells in enumerate(rows[header.row + 1 :], header.row + 2):
        yield from header.rows_from(line, cells)


def _cell_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).replace("\r\n", "\n").strip()


def is_table(text: str) -> bool:
    """As a spreadsheet saves a .txt file: a header of single words, one of them "prompt"."""
    for line in text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]:
        for separator in SEPARATORS:
            names = _names(line.split(separator))
            is_prose = separator != "\t" and " " in line.strip()
            if len(names) > 1 and "prompt" in names and not is_prose:
                return True
    return False


def csv_rows(text: str, path: Path) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    lines = list(io.StringIO(text))
    candidates = [
        Header(at, _names(next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])), separator)
        for at, line in enumerate(lines[:HEADER_WITHIN])
        for separator in SEPARATORS
    ]
    if not (header := _choose_header(candidates, path, lambda wide: _continues(wide, lines))):
        raise _no_header(path)
    start = header.row + 1
    while start < len(lines):
        cells, used = _read_record(lines, start, header)
        record = "".join(lines[start : start + used]).strip()
        if cells is None:
            yield Row(start + 1, {"text": record}, "A quotation mark here is not closed or not doubled.")
        elif _swallows_rows(lines[start : start + used], header):
            problem = f"A quotation mark joins lines {start + 1} to {start + used}, which each look like a row: close or double it."
            yield Row(start + 1, {"text": record}, problem)
        elif len(header.names) == 1 and any(cells[1:]):  # with one column, a comma is just a comma
            yield from header.rows_from(start + 1, [record])
        else:
            yield from header.rows_from(start + 1, cells)
        start += used


def _continues(header: Header, lines: Sequence[str]) -> bool:
    """In a file of one column, a prompt such as "Write a poem, prompt" has no other column below it."""
    below = [line for line in lines[header.row + 1 :][:HEADER_WITHIN] if line.strip()]
    return 2 * sum(header.separator in line for line in below) > len(below)


def _read_record(lines: Sequence[str], start: int, header: Header) -> tuple[list[str] | None, int]:
    """Its cells, and how many lines they take."""
    rest = (lines[at] for at in range(start, len(lines)))
    reader = csv.reader(rest, delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        cells, used = next(reader), reader.line_num
    except csv.Error:  # only this line is in doubt, so that a stray quote can't swallow the rows below
        cells, used = _loosely_quoted(lines[start].strip("\n"), header), 1
        if not cells:
            return None, 1
    return [cell if cell[:1].isspace() and f'"{cell[:1]}' in lines[start] else cell.strip() for cell in cells], used


def _loosely_quoted(line: str, header: Header) -> list[str]:
    """A line that an editor wrote: spaces after a closing quote, or quotes that are part of the text."""
    with contextlib.suppress(csv.Error):
        tidy = re.sub(rf'" ++(?={re.escape(header.separator)}|$)', '"', line)
        return next(csv.reader([tidy], delimiter=header.separator, skipinitialspace=True, strict=True))
    cells = [line] if len(header.names) == 1 else line.split(header.separator)
    return cells if all(cell.count('"') % 2 == 0 for cell in cells) else []


def _swallows_rows(lines: Sequence[str], header: Header) -> bool:
    """Whether each line of one record has all the columns, and a like value, such as an id, beside the prompt."""
    split = [line.strip().split(header.separator) for line in lines if line.strip()]
    if len(split) < 2 or not header.is_wide or any(len(cells) < len(header.names) for cells in split):
        return False
    beside = -1 if header.names[0] in PROMPT_COLUMNS else 0
    inch_mark = re.search(r'\d"', lines[-1]) and all(len(cells) == len(header.names) for cells in split)
    if inch_mark and not any(f"{header.separator} " in line for line in lines):
        return True
    shapes = {re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", cells[beside].strip())) for cells in split}
    identical = len({cells[beside] for cells in split}) == 1
    return identical or (len(shapes) == 1 and ("9" in min(shapes) or (min(shapes) == "a" and len(split) > 2)))
