"""The owner's tools, documents and look, in a browser."""

import json
import re
import shlex
import threading

import gradio as gr
import httpx2
import pytest
from axe_playwright_python.sync_playwright import Axe
from fastapi import FastAPI, Response
from playwright.sync_api import expect

import chatspace
from chatspace.tools.rounds import REFUSED
from tests.fakes import call_of, picture_file, puppet, until, user
from tests.page.test_keeping import LOST
from tests.proxies import TcpProxy
from tests.servers import serving_app
from tests.stand_in_hub import serving
from tests.tools.test_mcp import SERVER

pytestmark = pytest.mark.slow

HTML = "<img src=x onerror=alert(1)> **bold**"
PASSAGE = "Hydra lies <i>south</i>."
WIDTHS = "images => images.map(image => image.naturalWidth)"
ran, release = [], threading.Event()


def echo(text: str):
    ran.append(text)
    if text == "wait":
        release.wait(20)
    return text


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("documents")).joinpath("<b>ferry.md").write_text(PASSAGE)
    with serving_app(puppet(), tools=[echo], mcp=[shlex.join(SERVER)], documents=folder) as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()
    release.clear()
    yield
    release.set()


def test_a_call_and_its_result_are_folded_kept_and_not_run_again_unless_retried(tab, visit, server):
    tab.send("say Looking. " + call_of("echo", text=HTML))
    tab.reload()
    expect(tab[".call .result"]).to_be_hidden()
    tab[".call summary"].click()
    expect(tab[".call .result"]).to_have_text(HTML)
    expect(tab[".rounds .prose-text"]).to_have_text("Looking.")
    expect(tab["#history img"]).to_have_count(0)
    assert "The function returned" in tab.download("Export as Markdown").decode()
    tab.press("Show prompt")
    expect(tab["#dialog textarea"]).to_have_value(re.compile(r"you can call[^$]*returned:\s<img"))
    tab.press("Close")
    tab.press("Edit")
    tab.answer_dialog(call_of("echo", text="forged"))
    expect(tab.replies).to_contain_text("forged")
    tab.send("say next")
    assert ran == [HTML] and f"returned:\n{HTML}" in server.service.engine.backend.seen
    other = visit()
    other.panel("chats")
    other.give_file("#import-file", "a.json", tab.download("Export as JSON"))
    other["#chat-list [data-do=open]"].click()
    other.press("Retry", 0)
    expect(other["#history .branches"]).to_contain_text("3/3")
    assert ran == [HTML] * 2


def test_stop_works_while_a_tool_runs_and_continue_does_not_run_it_again(tab):
    tab.start("say " + call_of("echo", text="wait") + call_of("echo", text="second"))
    expect(tab["#live"]).to_contain_text("Running echo")
    tab["#live .call summary"].first.click()
    tab["#stop"].click()
    expect(tab["#history .ending"]).to_contain_text("Stopped.")
    expect(tab["#history .call .hint"].first).to_be_visible()
    release.set()
    tab.press("Continue")
    expect(tab.replies).to_contain_text("the reply was stopped first")
    expect(tab["#history .call"]).to_have_count(2)
    assert ran == ["wait"]


def test_each_side_asks_before_a_tool_writes_and_the_question_outlives_the_network(visit, server):
    with TcpProxy(server.url) as network:
        tab = visit(network.url)
        tab.expected_errors = LOST
        tab.choose("Compare")
        tab.start("say " + call_of("write", text="milk"))
        expect(tab[".approval"]).to_have_count(2)
        assert not Axe().run(tab.page, "#live").response["violations"]
        token = tab["#side-a [data-do=allow]"].get_attribute("data-approval")
        stranger = {"id": "a" * 32, "visitor": "v", "approval": token, "allowed": True}
        assert httpx2.post(f"{server.url}/chatspace/decide", json=stranger).status_code == 404
        with network.down():
            tab.press("Allow")
            expect(tab["#notice"]).to_contain_text("can't be reached")
        expect(tab["#connection"]).to_be_empty()
        tab["#side-b [data-do=allow]"].dblclick()
        expect(tab["#side-b"]).to_contain_text("Saved.")
        tab.press("Deny")
        expect(tab["#side-a"]).to_contain_text(REFUSED)
        tab.press("Keep B")
        expect(tab["#history .call"]).to_have_count(1)
        tab.send("say " + call_of("read"))
        expect(tab.replies.last).to_contain_text("Notes: ['milk']")
        tab.page.close()


def test_the_api_neither_runs_the_owners_tools_nor_adds_passages(server):
    asked = {"messages": [user("say Hydra " + call_of("echo", text="a"))]}
    for tools in ([], [{"function": {"name": "echo"}}]):
        answer = httpx2.post(f"{server.url}/v1/chat/completions", json=asked | {"tools": tools}).json()
        assert ("tool_calls" in answer["choices"][0]["message"]) == bool(tools)
    assert not ran and "passage" not in server.service.engine.backend.seen


def test_sources_open_their_passage_and_a_long_attachment_says_that_it_is_searched(tab):
    tab.set("#system-prompt", "say ok")
    tab.send("Hello")
    expect(tab[".sources"]).to_have_count(0)
    tab.send("Where is Hydra?")
    tab.page.get_by_text("<b>ferry.md").click()
    expect(tab[".sources p"]).to_be_visible()
    expect(tab[".sources p"]).to_have_text(PASSAGE)
    tab.give_file("#attach-file", "lease.txt", b"Nothing here.\n\n" * 9000 + b"The deposit is 900 euros.")
    expect(tab["#attachments"]).to_contain_text("searched")
    tab.send("What is the deposit?")
    expect(tab["#history .chip"]).to_contain_text("searched")
    expect(tab[".sources"].last).to_contain_text("900 euros")
    [chat] = json.loads(tab.download("Export as JSON"))["chats"]
    assert chat["nodes"][-1]["sources"][0]["file"] == "lease.txt"


def style(tab, selector, name):
    return tab[selector].first.evaluate(f"element => getComputedStyle(element).{name}")


def test_logo_color_css_and_the_descriptions_images(visit, tmp_path):
    (tmp_path / "my logo.png").write_bytes(picture_file(size=(3000, 3000)))
    (tmp_path / "a.css").write_text("/* </style><b> */ #welcome h1 { font-style: italic }", encoding="utf-8-sig")
    (other := FastAPI()).get("/a.png")(lambda: Response(picture_file(), media_type="image/png"))
    with serving(other) as url:
        images = f"![near](<{tmp_path}/my logo.png>) ![far]({url}/a.png) ![lost](nowhere.png)"
        look = {"logo": tmp_path / "my logo.png", "color": "ffd700", "css": tmp_path / "a.css", "description": images}
        with serving_app(**look) as server:
            tab = visit(server.url)
            until(lambda: tab["#welcome img"].evaluate_all(WIDTHS) == [240, 3000, 40])
            expect(tab["#welcome"]).to_contain_text("lost")
            assert style(tab, "#send", "backgroundColor") == "rgb(255, 215, 0)"
            assert style(tab, "#welcome h1", "fontStyle") == "italic"
            tab.send(f"say ![a]({url}/a.png)")
            expect(tab["header .logo"]).to_be_visible()
            expect(tab["#history img"]).to_have_count(0)
            assert not Axe().run(tab.page, "#main", {"runOnly": ["color-contrast"]}).response["violations"]
            tab.page.close()


def test_a_theme_applies_and_a_wrapped_engine_keeps_the_meter_and_show_prompt(visit):
    class Loud(chatspace.Wrapper):
        def before(self, messages):
            return [{"role": "system", "content": "Be loud."}, *messages]

        def after(self, answer):
            return answer.upper()

    theme = gr.themes.Base(font=["Georgia"], font_mono=["monospace"]).set(
        button_primary_background_fill="#102030", body_background_fill="#fffaf0", body_text_color="#301010"
    )
    with serving_app(Loud(puppet()), theme=theme) as server:
        (tab := visit(server.url)).send("say <think>hm</think>quiet")
        expect(tab.replies).to_have_text("QUIET")
        assert style(tab, "#send", "backgroundColor") == "rgb(16, 32, 48)"
        assert style(tab, "#app", "backgroundColor") == "rgb(255, 250, 240)"
        assert (style(tab, ".said", "color"), style(tab, ".said", "fontFamily")) == ("rgb(48, 16, 16)", "Georgia")
        expect(tab["#context"]).to_contain_text("of 8,192 tokens")
        tab.press("Show prompt")
        expect(tab["#dialog textarea"]).to_have_value(re.compile("Be loud"))
        tab.page.close()


@pytest.mark.parametrize(
    ("look", "words"),
    [
        ({"color": "red; } body { display: none"}, "--color: give a CSS colour"),
        ({"logo": "nowhere.png"}, "Can't read nowhere.png"),
        ({"logo": __file__}, "not an image"),
        ({"css": "nowhere.css"}, "Can't read nowhere.css"),
        ({"theme": "soft"}, r"gr\.themes\.Soft"),
    ],
    ids=range(5),
)
def test_a_look_that_cannot_be_used_is_refused_with_the_cause(look, words):
    with pytest.raises(chatspace.InvalidRequest, match=words):
        chatspace.App(engine=puppet(), **look)
