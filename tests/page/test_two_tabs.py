import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from chatspace.ui.routes import STATIC_PATH
from tests.fakes import until
from tests.page.test_keeping import titles

pytestmark = pytest.mark.slow


@pytest.fixture
def tabs(tab, visit):
    tab.set("#max-tokens", 9)
    tab.send("count")
    other = visit(beside=tab)
    titles(other).click()
    expect(other.replies).to_have_text("1 2 3 4 5")
    return tab, other


def test_whatever_two_tabs_do_nothing_is_lost_or_doubled(tab, server):
    script = Path(__file__).with_name("two_tabs.js").read_text().partition("\n")[2]
    assert tab.page.evaluate(script, f"{server.url}/chatspace{STATIC_PATH}/merge.js") is None


def test_each_tab_shows_and_uses_what_the_other_has_done(tabs):
    first, second = tabs
    first.set("#system-prompt", "say mine")
    expect(second["#system-prompt textarea"]).to_have_value("say mine")
    second.send("and?")
    expect(first.replies).to_have_text(["1 2 3 4 5", "mine"])


def test_when_both_continue_each_continuation_is_a_branch(tabs):
    held = []
    for tab, tokens in zip(tabs, (200, 100), strict=True):
        tab.page.route("**/start", lambda route: held.append(route), times=1)
        tab.set("#max-tokens", tokens)
        for one in tabs:
            expect(one["#max-tokens input[type=number]"]).to_have_value(str(tokens))
        tab.press("Continue")
        until(lambda tab=tab: tab.page.wait_for_timeout(20) or len(held) > tabs.index(tab))
    for route in held:
        route.continue_()
    for tab in tabs:
        expect(tab[".branches span"]).to_contain_text("/2")
        tab.settle()
    [chat] = json.loads(tabs[0].download("Export all"))["chats"]
    assert sorted(len(node["parts"][0]["text"]) for node in chat["nodes"]) == [5, 109, 209]


@pytest.mark.parametrize("hears", [True, False], ids=["awake", "deaf"])
def test_a_deleted_chat_does_not_come_back(tab, visit, hears):
    tab.send("doomed")
    other = visit(beside=tab, script=None if hears else "window.BroadcastChannel = class { postMessage() {} }")
    titles(other).click()
    expect(other.replies).to_have_count(1)
    titles(tab).hover()
    tab.press("Delete")
    tab["#dialog .primary"].click()
    expect(tab["#chat-list"]).to_have_text("No chats yet.")
    other.set("#temperature", 1.5)
    expect(other["#notice"]).to_contain_text("deleted in another tab")
    assert json.loads(tab.download("Export all"))["chats"] == []


def test_a_tab_that_was_frozen_catches_up_with_its_reply_and_with_the_other_tab(tabs):
    first, second = tabs
    first.set("#max-tokens", 300)
    first.start("count")
    devtools = first.page.context.new_cdp_session(first.page)
    devtools.send("Page.setWebLifecycleState", {"state": "frozen"})
    second.set("#system-prompt", "Meanwhile")
    second.page.wait_for_timeout(2000)
    devtools.send("Page.setWebLifecycleState", {"state": "active"})
    for tab in tabs:
        expect(tab.replies.last).to_contain_text("101 102")
        expect(tab["#system-prompt textarea"]).to_have_value("Meanwhile")


def test_an_older_backup_leaves_a_newer_name(tab):
    tab.send("old name")
    backup = tab.download("Export all")
    titles(tab).hover()
    tab.press("Rename")
    tab.answer_dialog("new name")
    expect(titles(tab)).to_have_text("new name")
    tab.give_file("#import-file", "backup.json", backup)
    expect(tab["#notice"]).to_contain_text("Imported")
    expect(titles(tab)).to_have_text("new name")
