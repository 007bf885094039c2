"""What only a browser can show of how the page is drawn."""

import threading

import pytest
from playwright.sync_api import expect
from starlette.responses import HTMLResponse

import chatspace
from tests.fakes import puppet
from tests.page.test_everywhere import PHONE
from tests.servers import serving_app
from tests.stand_in_hub import serving

pytestmark = pytest.mark.slow


class Endless(chatspace.Engine):
    """Writes the message back, and then counts."""

    def stream(self, prompt, sampling=None, *, visitor=None):
        text = chatspace.as_conversation(prompt).messages[-1]["content"]
        for number in range(2000):
            yield (text := f"{text} {number}")
            threading.Event().wait(0.03)


class Broken(chatspace.Engine):
    def __init__(self):
        raise chatspace.LoadError("The weights are missing.")

    stream = Endless.stream


def goes_on(tab):
    """Waits for several updates."""
    length = len(tab["#live"].text_content())
    tab.page.wait_for_function("length => document.querySelector('#live').textContent.length > length + 30", arg=length)


def test_what_a_visitor_does_to_a_streaming_reply_holds(visit):
    with serving_app(Endless()) as server:
        tab = visit(server.url)
        tab.start("<think>")
        tab["#live summary"].click(delay=200)
        goes_on(tab)
        expect(tab["#live details"]).not_to_have_attribute("open", "")
        tab["#stop"].click()
        tab.settle()
        tab.start("```\ncopied")
        tab["#live [data-do=copy-code]"].click(delay=200)
        assert tab.page.evaluate("navigator.clipboard.readText()").startswith("copied 0")
        tab["#stop"].click()
        tab.settle()
        tab.start("Selected words")
        tab["#live p"].dblclick(position={"x": 20, "y": 10})
        goes_on(tab)
        assert tab.page.evaluate("getSelection().toString()") == "Selected"
        tab.page.keyboard.press("Escape")
        expect(tab.replies.last).to_contain_text("Selected words")
        assert tab.page.evaluate("getSelection().toString()") == "Selected"
        tab.page.close()


def test_a_formula_that_fails_shows_its_source_and_none_of_our_marks(tab):
    tab.send("say $\\frac{1}{2$, $a^^b$ and\n$$\na\n=\n\n- b\n$$")
    expect(tab["#history .katex-display"]).to_be_visible()
    text = tab.replies.inner_text()
    assert "$\\frac{1}{2$" in text and "a^^b" in text and not {"\ufdd1", "\ufdd2"} & set(text)


def test_on_a_phone_words_are_whole_and_buttons_are_in_reach(visit):
    tab = visit(**PHONE)
    tab.send("say " + "|Characteristic" * 5 + "|\n" + "|-" * 5 + "|\n\nمرحبا بالعالم")
    assert tab["#history th"].first.bounding_box()["height"] < 40
    assert tab["#history table"].evaluate("table => table.scrollWidth > table.clientWidth")
    expect(tab["#history .prose-text p"]).to_have_css("direction", "rtl")
    for number in range(14):
        tab.give_file("#attach-file", f"a file with a long name {number}.txt", b"x")
    expect(tab["#attachments .chip"]).to_have_count(14)
    expect(tab["#send"]).to_be_in_viewport(ratio=1)
    boxes = [button.bounding_box() for button in tab["#main button:visible"].all()]
    assert len(boxes) > 20 and min(min(box["width"], box["height"]) for box in boxes) >= 44


@pytest.mark.parametrize("height", [450, 1030])
def test_the_page_fills_a_fixed_frame(visit, server, height):
    async def site(scope, receive, send):
        page = f'<link rel=icon href=data:,><iframe src="{server.url}" width=900 height={height}></iframe>'
        if scope["type"] == "http":
            await HTMLResponse(page)(scope, receive, send)

    with serving(site) as url:
        tab = visit(url, wait=False, viewport={"width": 1000, "height": 1100})
        expect(tab.page.frames[1].locator("#app")).to_have_css("height", f"{height}px")


def test_a_wide_page_opens_with_its_settings_until_they_are_closed(visit):
    tab = visit(viewport={"width": 1440, "height": 800})
    tops = [
        tab[name].bounding_box()["y"] for name in ("#system-prompt", "#temperature", "#top-p", "#max-tokens", "#mode")
    ]
    assert tops == sorted(tops)
    expect(tab["#max-tokens"]).to_be_in_viewport(ratio=1)
    tab.press("Close the settings")
    tab.reload()
    expect(tab["#settings"]).to_be_hidden()
    with serving_app(puppet(), lock=True) as server:
        expect((locked := visit(server.url))["#settings"]).to_be_hidden()
        locked.page.close()


def test_a_model_that_fails_to_load_is_named_as_the_cause(visit):
    app = chatspace.App(engine=f"{__name__}:Broken")
    app.launch(block=False)
    try:
        tab = visit(app.url, wait=False)
        expect(tab["#notice"]).to_contain_text("The weights are missing.")
        tab.page.close()
    finally:
        app.stop()


def test_blocked_storage_does_not_hide_why_a_reply_failed(visit):
    tab = visit(script="indexedDB.open = () => { throw new DOMException('', 'SecurityError') }")
    tab.send("fail")
    expect(tab["#notice"]).to_contain_text("out of cheese")
    expect(tab["#unsaved"]).to_be_visible()
