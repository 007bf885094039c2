"""Every piece of our code that people's or models' text reaches, and text that is awkward for them."""

import io
import json
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import docx
import openpyxl
import PIL.Image
import pptx

import chatspace
from benchmarks.models import SMALL
from chatspace.api.messages import MessagesRequest
from chatspace.api.responses import ResponsesRequest
from chatspace.chats.importing import as_export
from chatspace.chats.votes import read_votes
from chatspace.commands.batch.files import read_rows
from chatspace.commands.batch.report import compared
from chatspace.commands.console import harmless
from chatspace.documents.index import Index
from chatspace.documents.passages import Passage, split, with_passages
from chatspace.documents.reading import read_here
from chatspace.tokens import shortened
from chatspace.ui import markdown
from engines.backends.remote.failures import Refusal, explain
from engines.messages import Message
from engines.parsing.parser import ReplyParser, parse
from engines.pictures import read_data_url, read_picture
from engines.runtime.call_constraint import CallConstraint
from engines.runtime.grammar import Grammars
from engines.runtime.text_stream import TextStream

TOKEN_CHARACTERS = 4
FUNCTIONS = {"add": {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "array"}}}}

REPEATED = [
    *(
        "a",
        "a ",
        " ",
        "\n",
        "\r",
        "\t",
        "a\n",
        "a\n\n",
        "🦙",
        "é́",
        "\x1b[",
        "\\",
        '"',
        "'",
        ",",
        '"a\n',
        '""',
        '1,"a\n',
    ),
    *("*", "*a ", "**a*", "_a ", "~~a ", "`", "`a``", "[", "[a](", "[[a]", "](", "![", "<", "<a ", "<http://", "&"),
    *(
        "$",
        "$a ",
        "$$a",
        "a \\[ b\n",
        "a $$ b\n\n",
        "\\(",
        "\\[",
        "a \\\\\n",
        "> ",
        "- ",
        "- a\n",
        "1. a\n",
        "# ",
        "|a",
        "|a|b|\n",
        "```\n",
        "```c\n",
    ),
    *("{", '{"a":', "[1,", "<think>", "</think>", "<thin", "<tool_call>", "add(", "<function=add>", "<parameter=a>"),
    *("<|im_end|>", "<|", "<|channel|>", "[TOOL_CALLS]", '{"name":"add","arguments":{}}'),
]
FRAMES = [
    ("", ""),
    ("\\[", "\\]"),
    ("```c\nint a", "(\n```"),
    ("|a|b|\n|-|-|\n", "|"),
    ("<think>", "</think>a"),
    ('<tool_call>{"name": "add", "arguments": {"a": "', '"}}</tool_call>'),
    ("<tool_call><function=add><parameter=b>", "</parameter></function></tool_call>"),
    ("<|tool_call_start|>[add(b=", ")]"),
    ('id,prompt\n1,"', '"\n'),
    ('[{"role": "user", "content": "', '"}]'),
]
"""What stands before and behind the repeated part."""


@cache
def _engine() -> chatspace.Engine:
    return chatspace.load(SMALL)


def _pieces(text: str, size: int) -> list[str]:
    return [text[at : at + size] for at in range(0, len(text), size)]


def _stream_markdown(text: str) -> None:
    """The page spaces its updates by what they cost, so their number doesn't grow with the text."""
    growing = markdown.Growing()
    for part in range(1, 4):
        growing.render(text[: len(text) * part // 3])


def _stream_reply(text: str) -> None:
    parser = ReplyParser(FUNCTIONS)
    for piece in _pieces(text, TOKEN_CHARACTERS):
        parser.feed(piece)
    parser.finish()


def _find_stops(text: str) -> None:
    stream = TextStream([text[:255] + "\0", "END"])
    for piece in _pieces(text, TOKEN_CHARACTERS):
        stream.add(piece.encode())


def _as_file(suffix: str, read_file: Callable[[Path], Any] = read_rows) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, f"prompts{suffix}")).write_bytes(text.encode())
            return read_file(path)

    return read


def _prompt(text: str) -> Any:
    return _engine().render([{"role": "user", "content": text}])


def _search(text: str) -> Any:
    return Index.of([Passage("first", "A ferry."), *split("file", text)]).search(text, 4)


def _dialects(text: str) -> Any:
    """As so many blocks and items, which are calls and their results."""
    pieces = _pieces(text, 40)
    blocks = [{"type": "text", "text": piece} for piece in pieces]
    MessagesRequest.model_validate({"messages": [{"role": "user", "content": blocks}]}).prompts(_engine())
    calls = [{"type": "function_call", "call_id": piece, "name": "add", "arguments": piece} for piece in pieces]
    results = [{"type": "function_call_output", "call_id": piece, "output": piece} for piece in pieces]
    return ResponsesRequest.model_validate({"input": [*calls, *results]}).prompts(_engine())


def _document(suffix: str) -> Callable[[str], Any]:
    return lambda text: read_here("file", suffix, text.encode(), sys.maxsize, sys.maxsize)


def _saved(save: Callable[[io.BytesIO], Any], suffix: str) -> Any:
    save(file := io.BytesIO())
    return read_here("file", suffix, file.getvalue(), sys.maxsize, sys.maxsize)


def _lines(text: str) -> list[str]:
    """Office files can't hold control characters."""
    return _pieces(text.replace("\x1b", " "), 400)


def _word(text: str) -> Any:
    document = docx.Document()
    for line in _lines(text):
        document.add_paragraph(line)
    return _saved(document.save, ".docx")


def _workbook(text: str) -> Any:
    workbook = openpyxl.Workbook()
    for line in _lines(text):
        workbook.active.append([line, 1.5])
    return _saved(workbook.save, ".xlsx")


def _slides(text: str) -> Any:
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text = "\n".join(_lines(text))
    return _saved(deck.save, ".pptx")


def _pixels(text: str) -> Any:
    """With a row of pixels for each 40 characters."""
    data = 100 * text.encode()
    picture = PIL.Image.frombytes("RGBA", (1000, max(1, len(data) // 4000)), data.ljust(4000))
    picture.save(file := io.BytesIO(), "PNG", compress_level=0)
    return read_picture(file.getvalue())


@cache
def _grammars() -> Grammars:
    backend = _engine()._scheduler.backend  # type: ignore[attr-defined]
    return Grammars(backend.vocabulary, frozenset([0]), backend.vocab_size, markers=True)


def _hold_call(text: str) -> None:
    constraint = CallConstraint(_grammars(), FUNCTIONS, lambda: ReplyParser(FUNCTIONS))
    for token in _grammars().vocabulary.encode(text):
        constraint.allowed()
        constraint.add(token)


READERS: dict[str, Callable[[str], Any]] = {
    "markdown": markdown.render,
    "markdown-stream": _stream_markdown,
    "reply": lambda text: parse(text, FUNCTIONS),
    "reply-stream": _stream_reply,
    "stop-strings": _find_stops,
    "prompt": _prompt,
    "tokenizer": lambda text: _engine().count_tokens(text),
    "terminal": harmless,
    "remote-error": lambda text: explain(Refusal(502, text), "key"),
    "import": lambda text: as_export(text.encode()),
    "import-reply": lambda text: as_export(json.dumps([{"role": "assistant", "content": text}]).encode()),
    "csv": _as_file(".csv"),
    "txt": _as_file(".txt"),
    "jsonl": _as_file(".jsonl"),
    "votes": _as_file(".jsonl", lambda path: read_votes(str(path))),
    "report": lambda text: compared({"reply": text}, {"reply": text[1:]}),
    "search": _search,
    "passage": lambda text: with_passages(Message("user"), [Passage("file", text)]),
    "tool-result": lambda text: shortened(_engine(), text, 100),
    "dialects": _dialects,
    "data-url": lambda text: read_data_url(f"data:image/png;base64,{text}", "A picture"),
    "notebook": _document(".ipynb"),
    "word": _word,
    "workbook": _workbook,
    "slides": _slides,
    "pixels": _pixels,
    "call-grammar": _hold_call,
}
"""Each may refuse its text with a `ChatspaceError`."""
