"""The page under a prefix, and beside the owner's own components."""

import contextlib

import gradio as gr
import httpx2
import pytest
from playwright.sync_api import expect

import chatspace
from benchmarks.servers import free_port
from tests.fakes import puppet
from tests.proxies import TcpProxy
from tests.servers import serving_app
from tests.serving.test_app import CHAT, mounted

pytestmark = pytest.mark.slow


def assert_works(visit, url):
    tab = visit(url, wait=False)
    tab.expected_errors = r"status of 401|\d/favicon.ico"  # browsers ask the host for one
    tab.page.get_by_label("User name").fill("ann")
    tab.page.get_by_label("Password").fill("pw")
    tab.press("Sign in")
    tab.ready().send("say $x^2$")
    tab.reload()
    expect(tab["#history .katex"]).to_be_visible()
    assert tab.page.url.rstrip("/") == url
    assert httpx2.post(f"{url}/v1/chat/completions", json=CHAT, auth=("ann", "pw")).is_success
    tab.page.close()


def test_mounted_under_a_prefix(visit):
    with mounted(auth="ann:pw") as url:
        assert_works(visit, f"{url}/demo/chat")


@pytest.mark.parametrize("strip", ["/chat", ""], ids=["stripped", "passed on"])
def test_behind_a_proxy_with_a_root_path(visit, strip):
    with serving_app(auth="ann:pw", root_path="/chat") as server, TcpProxy(server.url, strip) as proxy:
        assert_works(visit, f"{proxy.url}/chat")


def test_the_owners_own_tab(visit):
    with contextlib.ExitStack() as stack:
        app = chatspace.App(engine=stack.enter_context(contextlib.closing(puppet())), port=free_port())
        with app.tab("Shout"):
            words, loud = gr.Textbox(label="Words"), gr.Textbox(label="Loud")
            gr.Button("Go").click(str.upper, words, loud)
        app.launch(block=False)
        stack.callback(app.stop)
        tab = visit(app.url)
        tab.send("say one")
        tab.press("Shout")
        expect(tab.box).to_be_hidden()
        tab.page.get_by_label("Words").fill("hey")
        tab.press("Go")
        expect(tab.page.get_by_label("Loud")).to_have_value("HEY")
        tab.press("Chat", 0)
        expect(tab.replies).to_have_text("one")
        expect(tab.box).to_be_visible()
        tab.page.close()
