import asyncio
import contextlib
import io
import json
import re
from itertools import pairwise
from pathlib import Path

import pypdf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from chatspace import Sampling
from chatspace.chats.importing import chat_from_messages, read_chats
from chatspace.chats.records import ChatRecord, Node, export
from chatspace.service import Service
from chatspace.settings import Settings
from chatspace.ui.actions import Action, apply
from chatspace.ui.attachments import read_attachment
from chatspace.ui.chat_settings import sampling_for
from chatspace.ui.handlers import Asked, Handlers
from chatspace.ui.patches import patch
from chatspace.ui.transcript import Transcript
from engines.contract import Visitor
from engines.errors import InvalidRequest
from engines.parts import Reasoning, Text
from tests.fakes import THINKING, assistant, puppet, system, user

DOS = ["send", "retry", "edit", "continue", "pick", "undo", "branch", "keep"]


def reachable(chat):
    """By the buttons that the page draws, and Undo."""
    seen, waiting = set(), [(chat.head, tuple(chat.compared))]
    while waiting:
        if (place := waiting.pop()) in seen:
            continue
        seen.add(place)
        here = chat.model_copy(update={"head": place[0], "compared": list(place[1])})
        drawn = str(Transcript(here, "v", (), False).history(here.head))
        pressable = re.findall(r'data-do="(branch|undo)"[^>]*? data-node="(\w+)"(?![^>]*disabled)', drawn)
        for do, node in pressable + [("keep", node) for node in here.compared]:
            apply(Action(do=do, node=node), after := here.model_copy(), lambda *_: {})
            waiting.append((after.head, ()))
    return {node.id for head, _ in seen for node in chat.path(head)}


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(DOS), st.integers(0, 99), st.sampled_from(["Chat", "Compare"])), max_size=12))
def test_whatever_a_visitor_does_the_chat_stays_a_tree_and_loses_nothing(steps):
    chat = ChatRecord()
    for number, (do, pick, mode) in enumerate(steps):
        before = {node.id: node.text for node in chat.nodes}
        node = chat.nodes[pick % len(chat.nodes)].id if chat.nodes else None
        with contextlib.suppress(InvalidRequest):
            for reply in apply(Action(do=do, node=node, text=f"t{number}"), chat, lambda _, mode=mode: {"mode": mode}):
                reply.parts, reply.tokens = [Text(reply.text + "r")], [(reply.text + "r", -1, [])]
        now = {old: node for node in chat.nodes for old in (*node.replaces, node.id)}
        assert all(now[node_id].text.startswith(text) for node_id, text in before.items())
        assert reachable(chat) == {node.id for node in chat.nodes}
        roles = [node.role for node in chat.path(chat.head)]
        assert roles == ["user", "assistant"] * (len(roles) // 2)
    assert read_chats(json.loads(json.dumps(export([chat])))) == [chat]


def views(chat, engine=None, stop_first=False, settings=None, **action):
    service = Service(Settings(**settings or {}), engine or puppet())
    handlers, asked = Handlers(service), Asked(id="a" * 32, visitor="v", chat=chat, action=action)

    async def collect():
        if stop_first:
            handlers.runs.cancel(asked.key)
        run = handlers.start(asked, Visitor(), service.memory.hold(""))
        return [view async for view in handlers.views(run) if "nodes" in view or view["done"]]

    return asyncio.run(collect())


def last_node(views):
    return Node.model_validate(views[-1]["nodes"][-1])


def test_an_update_carries_nothing_of_the_history_and_only_the_new_words():
    chat = chat_from_messages([user("an old question"), assistant("an old answer")] * 100)
    chat.title, chat.settings = "A title", {"max_tokens": 200}
    first, *updates, last = views(chat, do="send", text="count")
    assert len(first["history"]) == 201 and len(last["history"]) == 202 and len(updates) > 2
    assert not any("old" in repr(patch(*pair)) for pair in pairwise([first, *updates]))
    assert patch(*updates[-2:])["at"]["nodes"]["at"][1]["at"]["parts"]["at"][0]["at"]["text"].keys() == {"append"}


def test_a_stop_that_overtakes_its_message_still_stops_it():
    reply = last_node(views(ChatRecord(), stop_first=True, do="send", text="count"))
    assert reply.ended == "stopped" and len(reply.text) < 500


def test_a_reply_that_runs_out_while_thinking_says_so_and_goes_on_from_there():
    engine, chat = puppet(template=THINKING), ChatRecord(settings={"max_tokens": 4, "thinking": True})
    assert "still thinking" in str(views(chat, engine, do="send", text="say hmm so</think>4")[-1]["history"])
    chat.settings["max_tokens"] = 99
    assert last_node(views(chat, engine, do="continue", node=chat.head)).parts == [Reasoning("hmm so"), Text("4")]


def test_a_chat_past_a_limit_is_refused_in_words():
    with pytest.raises(InvalidRequest, match="150,000 messages, and the limit is 10,000"):
        ChatRecord.model_validate({"nodes": [{"role": "user"}] * 150_000})
    [view] = views(chat_from_messages([user("x" * 4_000_001)]), do="show")
    assert "too long to show" in view["error"]


def test_a_continued_reply_counts_all_its_tokens_once():
    def written(chat, **action):
        views(chat, **action)
        return chat.node(chat.head).stats

    whole = written(ChatRecord(settings={"max_tokens": 12}), do="send", text="hello")
    written(chat := ChatRecord(settings={"max_tokens": 4}), do="send", text="hello")
    written(chat, do="continue", node=chat.head)
    pieced = written(chat, do="continue", node=chat.head)
    assert (pieced.prompt_tokens, pieced.completion_tokens) == (whole.prompt_tokens, 12)


def test_the_tokens_kept_before_a_picked_one_are_counted():
    views(chat := ChatRecord(settings={"max_tokens": 4, "token_view": True}), do="send", text="hello")
    views(chat, do="pick", node=chat.head, index=2, text="u")
    assert chat.node(chat.head).stats.completion_tokens == len(chat.node(chat.head).tokens) == 7


def test_a_locked_demo_ignores_the_browsers_settings():
    engine, chosen = puppet(system_prompt="The owner's."), {"system": "Mine.", "mode": "Completion", "max_tokens": 1}
    chat = ChatRecord(settings=chosen)
    reply = chat.add(
        Node(
            parent=chat.add(Node(role="user", parts=[Text("hi")])).id,
            role="assistant",
            parts=[Text("You")],
            settings=chosen,
        )
    )
    for action in ({"do": "continue", "node": reply.id}, {"do": "send", "text": "hi"}):
        assert last_node(views(chat, engine, settings={"lock": True}, **action)).text == "You said: hi"
        assert engine.backend.seen.startswith("<|im_start|>system\nThe owner's.")


@pytest.mark.parametrize(
    ("chosen", "words"), [({"seed": "abc"}, "seed"), ({"schema": "{"}, "schema"), ({"top_p": [1]}, "top_p")]
)
def test_a_bad_setting_refuses_the_message(chosen, words):
    [view] = views(ChatRecord(settings=chosen), do="send", text="hi")
    assert "nodes" not in view and words in view["error"]


def stored(version):
    return json.loads(Path(__file__).with_name(f"chats-version-{version}.json").read_text(encoding="utf-8"))


def opened():
    """The example of version 2, with the fields that its older chats leave out."""
    filled = stored(2)
    for chat in filled["chats"]:
        chat["nodes"] = [{"rounds": [], "sources": [], "vote": None, **node} for node in chat["nodes"]]
        for node in chat["nodes"]:
            node["files"] = [{"page_ends": [], "searched": False, **file} for file in node["files"]]
    return filled


def test_a_chat_stored_in_any_format_opens_whole():
    assert export(read_chats(stored(1)))["chats"] == opened()["chats"][:1]
    assert export(read_chats(stored(2))) == opened()


def test_a_comparison_that_the_first_release_exported_is_still_open_and_goes_on():
    exported = json.loads(Path(__file__).with_name("compared-version-1.json").read_bytes())
    [old], [chat] = exported["chats"], read_chats(exported)
    for before, node in zip(old["nodes"], chat.nodes, strict=True):
        thought = f"<think>{node.message.reasoning}</think>" if node.message.reasoning else ""
        same = before.keys() - {"text", "begun", "files"}
        assert node.model_dump(mode="json", include=same) == {name: before[name] for name in same}
        assert thought + node.text == before["text"]
    engine = puppet(template=THINKING)
    assert "Keep B" in str(views(chat, engine, do="show")[-1]["sides"])
    views(chat, engine, do="keep", node=chat.compared[1])
    chat.settings["thinking"] = True
    assert last_node(views(chat, engine, do="send", text="Again")).text == "Bee"
    assert "Ferries run late. é" in engine.backend.seen


@pytest.mark.parametrize(
    ("fields", "parts", "beginning"),
    [
        (
            {"text": "<think>\nhm, so\n</think>\n\nYes", "begun": 10},
            [Reasoning("hm, so"), Text("Yes")],
            [Reasoning("hm")],
        ),
        ({"text": "<|channel|>analysis<|message|>hm "}, [Reasoning("hm ")], []),
        ({"text": "<think>a</think>", "settings": {"mode": "Completion"}}, [Text("<think>a</think>")], []),
        ({"text": " <think>a", "role": "user"}, [Text(" <think>a")], []),
    ],
)
def test_a_text_of_format_1_becomes_parts(fields, parts, beginning):
    [node] = ChatRecord.model_validate({"version": 1, "nodes": [{"role": "assistant", **fields}]}).nodes
    assert (node.parts, node.beginning()) == (parts, beginning)


def test_a_list_of_messages_is_imported():
    [chat] = read_chats([system("S"), {"Role": "User", "Content": [{"type": "text", "text": "Q"}]}, assistant("A")])
    assert chat.messages(chat.head, chat.settings["system"]) == [system("S"), user("Q"), assistant("A")]


def test_a_file_from_a_newer_release_says_so():
    with pytest.raises(InvalidRequest, match="newer chatspace"):
        read_chats({"format": "chatspace-chats", "version": 3, "chats": []})


WORDS = st.sampled_from(
    ["role", "content", "user", "messages", "chats", "nodes", "id", "parent", "head", "version", "text", "type"]
)
JSON = st.recursive(
    st.none() | st.integers(0, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
)


@given(JSON, st.booleans())
def test_any_json_is_imported_whole_or_refused_in_words(data, as_export):
    with contextlib.suppress(InvalidRequest):
        chats = read_chats({"format": "chatspace-chats", "chats": [data]} if as_export else data)
        assert read_chats(export(chats)) == chats


def pdf(text, password=None):
    figure, plain, out = Figure(), io.BytesIO(), io.BytesIO()
    figure.text(0.1, 0.5, text)
    figure.savefig(plain, format="pdf")
    writer = pypdf.PdfWriter(clone_from=plain)
    if password:
        writer.encrypt(password, algorithm="AES-256")
    writer.write(out)
    return out.getvalue()


def slow_pdf():
    """A few kilobytes that take minutes to read."""
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf("Hello")))
    contents = pypdf.generic.ContentStream(None, writer)
    contents.set_data(b"BT 1 0 Td ET " * 100_000)
    writer.pages[0].replace_contents(contents)
    writer.pages[0].compress_content_streams()
    for _ in range(50):
        writer.add_page(writer.pages[0])
    writer.write(out := io.BytesIO())
    return out.getvalue()


def test_a_pdf_that_takes_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr("chatspace.limits.DOCUMENT_SECONDS", 0.3)
    with pytest.raises(InvalidRequest, match="longer than the limit"):
        read_attachment("a.pdf", slow_pdf(), puppet())


def test_attachments_are_read_with_their_cost():
    assert read_attachment("a.pdf", pdf("Hello there"), puppet()).model_dump() == {
        "name": "a.pdf",
        "text": "Hello there",
        "tokens": 11,
        "blank_pages": [],
        "page_ends": [13],
        "searched": False,
    }
    assert read_attachment("a.csv", "naïve;b\r\n".encode("utf-16"), puppet()).text == "naïve;b\n"


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.txt", lambda: b"x" * 2_000_001, "too long"),
        ("a.png", lambda: b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not a text file"),
        ("a.pdf", lambda: pdf(""), "scan"),
        ("a.pdf", lambda: pdf("Hello", "pw"), "encrypted"),
        ("a.pdf", lambda: pdf("Hello")[:300], "damaged"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(name, data, words):
    with pytest.raises(InvalidRequest, match=words):
        read_attachment(name, data(), puppet())


def test_an_empty_seed_box_means_no_seed_even_where_the_owner_has_set_one():
    owners = Sampling(seed=5)
    assert [sampling_for({"seed": seed}).over(owners).seed for seed in ("", " 7")] == [None, 7]


@pytest.mark.parametrize("action", [{"do": "continue"}, {"do": "pick", "index": 1, "text": "t"}])
def test_side_b_goes_on_with_its_own_settings(action):
    sides = {"system": "say aaaaaaaa", "b_system": "say bbbbbbbb", "max_tokens": 2, "b_max_tokens": 3}
    views(chat := ChatRecord(settings={"mode": "Compare", "token_view": True, **sides}), do="send", text="hi")
    assert last_node(views(chat, node=chat.compared[1], **action)).text.endswith("bbb")


def test_picking_the_end_of_the_turn_ends_the_reply():
    views(chat := ChatRecord(settings={"token_view": True}), do="send", text="say abc")
    reply = last_node(views(chat, do="pick", node=chat.head, index=1, text="<|im_end|>"))
    assert (reply.text, reply.ended) == ("a", "stop")


@pytest.mark.parametrize(
    ("chosen", "text", "words", "offered"),
    [
        ({"max_tokens": 5}, "count", "length limit", True),
        ({}, "count", "context is full", False),
        ({"max_tokens": 3, "schema": '{"const": "abcdefg"}'}, "hi", "length limit", False),
        ({}, "say ", "without an answer", False),
    ],
)
def test_continue_is_offered_only_where_it_works(chosen, text, words, offered):
    engine = puppet(backend={"context": 64})
    drawn = str(views(ChatRecord(settings=chosen), engine, do="send", text=text)[-1]["history"])
    assert words in drawn and ('data-do="continue"' in drawn) == offered


def test_undo_does_not_bring_back_a_turn_that_was_undone():
    views(chat := ChatRecord(), do="send", text="A")
    for text in "BC":
        views(chat, do="send", text=text)
        views(chat, do="undo", node=chat.head)
    assert [node.text for node in chat.path(chat.head)] == ["A", "You said: A"]


def test_a_pick_leaves_the_comparison_open_and_a_kept_side_follows_the_panel():
    sides = {"b_system": "say bbbbbbbbbbbb", "max_tokens": 2, "b_max_tokens": 2}
    views(chat := ChatRecord(settings={"mode": "Compare", "token_view": True, **sides}), do="send", text="hi")
    views(chat, do="pick", node=chat.compared[1], index=1, text="t")
    views(chat, do="keep", node=chat.compared[1])
    chat.settings["max_tokens"] = 5
    assert last_node(views(chat, do="continue", node=chat.head)).text == "btbbbbbbb"
