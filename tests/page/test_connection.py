"""A reply outlives its connection."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.fakes import Puppet, until
from tests.page.test_keeping import LOST
from tests.proxies import TcpProxy
from tests.servers import idle

pytestmark = pytest.mark.slow

WHOLE = Puppet.COUNTING[:1000]
NO_STORAGE = "indexedDB.open = () => { throw new DOMException('', 'SecurityError') }"


@pytest.fixture
def network(server):
    with TcpProxy(server.url) as proxy:
        yield proxy


def counting(visit, network, tokens=1000, **options):
    tab = visit(network.url, **options)
    tab.expected_errors = LOST
    tab.set("#max-tokens", tokens)
    tab.page.evaluate("window.neverReloaded = true")
    tab.start("count")
    expect(tab["#live"]).to_contain_text("4 5")
    return tab


def assert_shown_and_kept(tab, text):
    tab.settle()
    expect(tab.replies).to_have_text(text)
    assert tab.page.evaluate("window.neverReloaded")
    expect(tab["#connection"]).to_be_empty()
    [chat] = json.loads(tab.download("Export all"))["chats"]
    assert [node["parts"][0]["text"] for node in chat["nodes"]] == ["count", text]


def test_after_a_long_stall_what_is_shown_is_what_is_kept(visit, network, server):
    tab = counting(visit, network)
    with network.stalled():
        expect(tab["#connection"]).to_contain_text("Reconnecting")
        until(lambda: idle(server))
    assert_shown_and_kept(tab, WHOLE)
    tab.reload()
    expect(tab.replies).to_have_text(WHOLE)


@pytest.mark.parametrize("script", [None, NO_STORAGE], ids=["stored", "storage blocked"])
def test_the_page_catches_up_after_each_reset_and_keeps_what_is_typed(visit, network, script):
    tab = counting(visit, network, 2000, script=script)
    tab.box.fill("half a thought")
    for _ in range(2):
        with network.down():
            expect(tab["#connection"]).to_contain_text("Reconnecting")
        expect(tab["#connection"]).to_be_empty()
    assert_shown_and_kept(tab, Puppet.COUNTING[:2000])
    expect(tab.box).to_have_value("half a thought")


def test_stop_without_a_network_lets_go_and_frees_the_model_once_it_is_back(visit, network, server):
    tab = counting(visit, network, 7000)
    with network.down():
        tab["#stop"].click()
        tab.settle()
        assert not idle(server)
    until(lambda: tab.page.wait_for_timeout(50) or idle(server), 12)
    [chat] = json.loads(tab.download("Export all"))["chats"]
    assert chat["nodes"][-1]["parts"][0]["text"].startswith("1 2 3 4 5")


def test_a_reply_goes_on_while_another_chat_is_open(visit, network):
    tab = counting(visit, network, 1000)
    tab.press("New chat", 0)
    tab.send("meanwhile")
    expect(tab.replies).to_have_text("You said: meanwhile")
    tab.panel("chats")
    tab["#chat-list [data-do=open]"].filter(has_text=re.compile("^count")).click()
    expect(tab.replies).to_have_text(Puppet.COUNTING[:1000])
