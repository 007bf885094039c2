import json
import re
import sys

import pytest
from playwright.sync_api import expect

from benchmarks.servers import free_port, running
from chatspace.chats.importing import chat_from_messages
from chatspace.chats.records import Node, export
from engines.parts import Text
from tests.fakes import assistant, system, until, user
from tests.page.test_handlers import opened, stored

pytestmark = pytest.mark.slow

LOST = "Failed to load resource|Failed to fetch|Connection errored|network error|AbortError"


def titles(tab):
    tab.panel("chats")
    return tab["#chat-list [data-do=open]"]


def test_the_list_searches_renames_and_deletes(tab):
    for text in ("apples", "pears"):
        tab.press("New chat")
        tab.send(text)
    tab.send("and quinces")
    expect(titles(tab)).to_have_text(["pears", "apples"])
    tab["#search"].fill("QUINCE")
    expect(titles(tab)).to_have_text(["pears"])
    titles(tab).hover()
    tab.press("Rename")
    tab.answer_dialog("<b>Fruit</b>")
    tab.send("more")
    tab.reload()
    expect(titles(tab)).to_have_text(["<b>Fruit</b>", "apples"])
    titles(tab).first.hover()
    tab.press("Delete", 0)
    tab["#dialog .primary"].click()
    expect(titles(tab)).to_have_text(["apples"])
    expect(tab["#welcome"]).to_be_visible()


def test_browsers_see_nothing_of_each_other_and_tabs_overwrite_nothing(tab, visit):
    tab.send("shared")
    stranger, second = visit(), visit(beside=tab)
    stranger.panel("chats")
    expect(stranger["#chat-list"]).to_have_text("No chats yet.")
    titles(second).click()
    expect(second.questions).to_have_text(["shared"])
    tab.send("from the first tab")
    second.set("#temperature", 1.5)
    until(lambda: json.loads(tab.download("Export all"))["chats"][0]["settings"])
    tab.reload()
    expect(tab.questions).to_have_count(2)
    second.send("from the second tab")
    second.reload()
    expect(second.questions).to_have_text(["shared", "from the first tab", "from the second tab"])


def test_a_reload_keeps_the_part_received_and_the_draft(tab):
    tab.expected_errors = LOST
    tab.set("#max-tokens", 7000)
    tab.start("count")
    expect(tab["#live"]).to_contain_text("30 31")
    tab.box.fill("half a thought")
    tab.reload()
    expect(tab.replies).to_contain_text("30 31")
    expect(tab.box).to_have_value("half a thought")
    expect(tab[".ending"]).to_contain_text("Stopped")


def test_a_killed_server_loses_neither_the_reply_nor_the_typed_message(visit):
    port = free_port()
    command = [sys.executable, "app.py", "--engine", "tests.fakes:PuppetEngine", "--max-tokens", 1200]
    with running([*command, "--port", port], port=port) as server:
        tab = visit(server.url)
        tab.expected_errors = LOST
        tab.start("count")
        expect(tab["#live"]).to_contain_text("10 11")
        server.process.kill()
        expect(tab["#connection"]).to_contain_text("Reconnecting")
    with running([*command, "--port", port], port=port):
        expect(tab["#notice"]).to_contain_text("connection was lost")
        tab.press("Continue")
        expect(tab.replies).to_have_text(re.compile("^1 2 3 .* 10 11 12 .* 180 181 "))
    tab.box.fill("are you there?")
    tab["#send"].click()
    expect(tab["#notice"]).to_contain_text("can't be reached")
    expect(tab.box).to_have_value("are you there?")


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("IDBObjectStore.prototype.put = () => { throw new DOMException('', 'QuotaExceededError') }", "is full"),
        ("indexedDB.open = () => { throw new DOMException('', 'SecurityError') }", "is blocked"),
    ],
)
def test_a_full_or_blocked_store_is_reported_and_chatting_goes_on(visit, script, words):
    tab = visit(script=script)
    tab.send("one")
    expect(tab["#notice"]).to_contain_text(words)
    tab.send("two")
    expect(tab.replies).to_have_text(["You said: one", "You said: two"])
    assert len(json.loads(tab.download("Export all"))["chats"][0]["nodes"]) == 4


def test_chats_move_whole_to_another_browser(tab, visit):
    tab.give_file("#import-file", "chats.json", json.dumps(stored(1)).encode("utf-16"))
    expect(tab.replies).to_have_text("Ferries.")
    assert json.loads(tab.download("Export as JSON")) == stored(2) | {"chats": opened()["chats"][:1]}
    assert tab.download("Export as Markdown").decode().endswith("Sum it up.\n\n## Assistant\n\nFerries.\n")
    tab.give_file("#import-file", "messages.json", [system("S"), user("Question"), assistant("Answer")])
    expect(tab.replies).to_have_text("Answer")
    everything, other = tab.download("Export all"), visit()
    for _ in range(2):
        other.give_file("#import-file", "chats.json", everything)
        expect(other["#notice"]).to_contain_text("Imported 2 chats")
        other.press("Dismiss")
    assert json.loads(other.download("Export all")) == json.loads(everything)


AS_THE_FIRST_RELEASE_LEFT_IT = """(chat) => new Promise((resolve) => {
    const request = indexedDB.open("chatspace", 1);
    request.onupgradeneeded = () =>
        request.result.createObjectStore("chats", { keyPath: "id" }).createIndex("listing", ["updated", "title"]);
    request.onsuccess = () => (request.result.transaction("chats", "readwrite").objectStore("chats").put(chat).onsuccess = resolve);
})"""
PRESETS_OF_THE_FIRST_RELEASE = """{"version":1,"system":[["Kind",{"system":"Be kind."}]],"sampling":[["Cool",
{"temperature":0.3,"top_p":0.95,"top_k":0,"min_p":0,"repetition_penalty":1,"max_tokens":1024,"seed":"","stop":""}]]}"""


@pytest.mark.parametrize("first", ["open", "import"])
def test_a_chat_that_the_first_release_left_in_the_browser_opens_whole(visit, server, first):
    tab = visit(f"{server.url}/health", wait=False)
    tab.expected_errors = "status of 404"
    tab.page.evaluate(AS_THE_FIRST_RELEASE_LEFT_IT, stored(1)["chats"][0])
    tab.page.evaluate("(text) => localStorage.setItem('chatspace.presets', text)", PRESETS_OF_THE_FIRST_RELEASE)
    tab.page.goto(server.url)
    tab.ready().panel("chats")
    tab["#search"].fill("late.")
    expect(titles(tab)).to_have_text(["Café 🦙"])
    titles(tab).click() if first == "open" else tab.give_file("#import-file", "backup.json", stored(1))
    expect(tab.replies).to_have_text("Ferries.")
    assert json.loads(tab.download("Export all"))["chats"] == opened()["chats"][:1]
    tab.press("Previous version")
    expect(tab["#history details > div"]).to_have_text("hm")
    tab.panel("settings")
    tab["[data-kind=sampling] select"].first.select_option("Cool")
    expect(tab["#temperature input[type=number]"]).to_have_value("0.3")
    expect(tab["[data-kind=system] select"].first).to_contain_text("Kind")
    tab.send("again")
    assert "Ferries run late." in server.service.engine.backend.seen


def test_a_newer_export_of_a_chat_shows_its_new_turns(tab):
    chat = chat_from_messages([user("one"), assistant("1")])
    tab.give_file("#import-file", "old.json", export([chat]))
    expect(tab.questions).to_have_text(["one"])
    chat.add(Node(parent=chat.head, role="user", parts=[Text("two")]))
    chat.updated += 1
    tab.give_file("#import-file", "new.json", export([chat]))
    expect(tab.questions).to_have_text(["one", "two"])


def test_a_bad_file_changes_nothing(tab):
    tab.expected_errors = "status of 400"
    damaged = export([chat_from_messages([user("fine")]) for _ in range(2)])
    damaged["chats"][1]["head"] = "nowhere"
    for data, words in [
        (b"{oops", "not valid JSON"),
        (damaged, "damaged"),
        ({"a": 1}, "neither"),
        ('["é"]'.encode("cp1252"), "UTF-8"),
    ]:
        tab.give_file("#import-file", "bad.json", data)
        expect(tab["#notice"]).to_contain_text(words)
    tab.panel("chats")
    expect(tab["#chat-list"]).to_have_text("No chats yet.")


def test_a_reply_streams_into_a_long_chat_without_touching_its_history(tab):
    tab.give_file("#import-file", "long.json", [user("Question"), assistant("An **answer**.")] * 100)
    expect(tab.replies).to_have_count(100)
    tab.set("#max-tokens", 7000)
    tab.start("count")
    expect(tab["#live"]).to_contain_text("20 21")
    tab.page.evaluate("""() => {
        window.changes = 0;
        new MutationObserver(() => window.changes++).observe(document.querySelector("#history .message-wrap"), { subtree: true, childList: true });
    }""")
    expect(tab["#live .facts"]).to_be_in_viewport()
    tab["#chatbot"].hover()
    tab.page.mouse.wheel(0, -600)
    expect(tab["#live"]).not_to_be_in_viewport()
    seen = len(tab["#live"].inner_text())
    until(lambda: len(tab["#live"].inner_text()) > seen + 100)
    assert tab.page.evaluate("window.changes") == 0
    expect(tab["#live"]).not_to_be_in_viewport()
