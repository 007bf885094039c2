"""Other apps' exports, and documents."""

import io
import json

import docx
import openpyxl
import pptx
import pypdf
import pytest

from chatspace.chats.importing import as_export, read_chats
from chatspace.ui.attachments import read_attachment
from engines.errors import InvalidRequest
from tests.fakes import assistant, puppet, user
from tests.page.test_handlers import pdf

# A question, and a reply that was retried. The first reply is the one that is shown.
TREE = [("r2", "q", "assistant", "Two", 3), ("q", "root", "user", "Why?", 1), ("r1", "q", "assistant", "One", 2)]
LLAMA_CHAT = {"id": "c", "name": "Title", "currNode": "r1"}
LLAMA_MESSAGES = [{"id": "root", "type": "root", "role": "system", "content": "", "parent": None}] + [
    {"id": key, "parent": parent, "role": role, "content": text, "timestamp": at, "type": "text", "toolCalls": ""}
    for key, parent, role, text, at in TREE
]
CHATGPT = {
    key: {"parent": parent, "message": {"author": {"role": role}, "create_time": at, "content": {"parts": [text]}}}
    for key, parent, role, text, at in [*TREE, ("root", "top", "system", "", None), ("t", "r1", "tool", "x", 4)]
} | {"top": {"parent": None, "message": None}}
OPEN_WEBUI = {
    key: {"parentId": None if parent == "root" else parent, "role": role, "content": text, "timestamp": at}
    for key, parent, role, text, at in TREE
}


def lines(*values):
    return "\r\n".join(map(json.dumps, values))


def imported(text):
    return read_chats(json.loads(as_export(text.encode())))


@pytest.mark.parametrize(
    "text",
    [
        lines({"conv": LLAMA_CHAT, "messages": LLAMA_MESSAGES}),
        lines([{"conv": LLAMA_CHAT, "messages": LLAMA_MESSAGES}]),
        lines({"type": "session", **LLAMA_CHAT}, *({"type": "message", "message": one} for one in LLAMA_MESSAGES)),
        lines([{"title": "Title", "mapping": CHATGPT, "current_node": "t"}]),
        lines([{"chat": {"title": "Title", "history": {"messages": OPEN_WEBUI, "currentId": "r1"}}}]),
    ],
    ids=["llama.cpp", "llama.cpp, all", "llama.cpp, lines", "ChatGPT", "Open WebUI"],
)
def test_another_apps_export_keeps_its_branches(text):
    [chat] = imported(text)
    question = chat.nodes[0].id
    assert [(node.text, node.parent) for node in chat.nodes] == [("Why?", None), ("One", question), ("Two", question)]
    assert (chat.title, chat.node(chat.head).text) == ("Title", "One") and imported(text) == [chat]


def test_json_lines_hold_chats_or_one_chats_messages():
    turn = [user("Q"), assistant("A")]
    assert [len(chat.nodes) for chat in imported(lines({"messages": turn}, turn[:1]))] == [2, 1]
    assert [len(chat.nodes) for chat in imported(lines(*turn))] == [2]


@pytest.mark.parametrize("mapping", [{"a": 1}, {"a": {"parent": "b"}, "b": {"parent": "a"}}])
def test_a_damaged_export_says_so(mapping):
    with pytest.raises(InvalidRequest, match="damaged"):
        imported(lines([{"mapping": mapping}]))


def saved(document):
    document.save(out := io.BytesIO())
    return out.getvalue()


def word():
    document = docx.Document()
    document.add_paragraph("Ferries_run")
    document.add_table(1, 1).cell(0, 0).text = "42"
    return saved(document)


def workbook():
    book = openpyxl.Workbook()
    book.create_sheet("Second").append(["Ferries_run", 42])
    return saved(book)


def slides():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[0])
    slide.shapes.title.text, slide.notes_slide.notes_text_frame.text = "Ferries_run", "42"
    return saved(deck)


def notebook():
    outputs = [{"data": {"image/png": "A" * 20_000, "text/plain": ["42"]}}]
    return json.dumps({"cells": [{"cell_type": "code", "source": ["Ferries_run"], "outputs": outputs}]}).encode()


def page():
    return f"<style>{'a' * 900}</style><script>{'b' * 900}</script><p>Ferries_run <img src='{'c' * 900}'>42".encode()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make"),
    [("a.docx", word), ("a.XLSX", workbook), ("a.pptx", slides), ("a.ipynb", notebook), ("a.html", page)],
)
def test_a_document_gives_its_text_and_nothing_else(name, make):
    text = read_attachment(name, make(), puppet()).text
    assert "Ferries_run" in text and "42" in text and len(text) < 60
    with pytest.raises(InvalidRequest, match=name):
        read_attachment(name, b"\0\1 not this", puppet())


def test_a_pdfs_scanned_pages_are_named():
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf("Hello")))
    writer.add_blank_page()
    writer.write(out := io.BytesIO())
    assert read_attachment("a.pdf", out.getvalue(), puppet()).blank_pages == [2]
