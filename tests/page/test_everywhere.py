"""Phones, keyboards, frames, sign-in, and what a screen reader gets."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect
from starlette.responses import HTMLResponse

from tests.servers import serving_app
from tests.stand_in_hub import serving

pytestmark = pytest.mark.slow

PHONE = {"viewport": {"width": 375, "height": 667}, "has_touch": True, "is_mobile": True}


def test_enter_sends_but_not_with_shift_or_while_composing(tab):
    tab.page.keyboard.type("one")
    tab.page.keyboard.press("Shift+Enter")
    tab.page.keyboard.type("two")
    tab.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True, "bubbles": True})
    tab.page.keyboard.type("!")
    tab.page.keyboard.press("Enter")
    expect(tab.questions).to_have_count(1)
    assert tab.questions.text_content() == "one\ntwo!"


def test_on_a_phone_a_notice_shows_above_the_open_list_of_chats(visit):
    tab = visit(**PHONE)
    tab.expected_errors = "status of 400"
    tab.panel("chats")
    tab.give_file("#import-file", "chat.md", b"# A chat")
    expect(tab["#notice"]).to_contain_text("pick a JSON export")
    tab.press("Dismiss")  # which fails if anything covers it
    expect(tab["#notice"]).to_be_hidden()


def test_a_phone_has_no_sideways_scroll_and_enter_breaks_the_line(visit):
    tab = visit(**PHONE)
    tab.box.press_sequentially("a\nb")
    expect(tab.box).to_have_value("a\nb")
    tab.send("say " + "w" * 200 + "\n\n```\n" + "x" * 200 + "\n```\n\n" + "|wide" * 30 + "|\n" + "|-" * 30 + "|")
    expect(tab["#history table"]).to_be_visible()
    assert tab.page.evaluate(
        "[document.documentElement, document.querySelector('#chatbot')].map(e => e.scrollWidth)"
    ) == [375, 375]
    for panel in ("chats", "settings"):
        tab.panel(panel)
        expect(tab[f"#{panel} h2"]).to_be_in_viewport()
        tab.press(f"Close the {panel}")
    expect(tab["#send"]).to_be_in_viewport(ratio=1)


def test_the_keyboard_alone_is_enough(tab):
    keys = tab.page.keyboard

    def go_to(label, key="Shift+Tab"):
        for _ in range(40):
            keys.press(key)
            if tab.page.evaluate("document.activeElement.ariaLabel") == label:
                return keys.press("Enter")
        raise AssertionError(f"{label} can't be reached")

    keys.type("count\n")
    expect(tab["#live"]).to_contain_text("1 2")
    keys.press("Escape")
    expect(tab[".ending"]).to_be_visible()
    go_to("Retry")
    expect(tab["#live"]).to_contain_text("1 2")
    keys.press("Escape")
    expect(tab[".branches span"]).to_have_text("2/2")
    go_to("Previous version")
    expect(tab.button("Next version")).to_be_focused()
    go_to("Chats")
    expect(tab["#chat-list li"]).to_have_text("count")
    go_to("Rename", "Tab")
    keys.press("End")
    keys.type("ing\n")
    expect(tab["#chat-title"]).to_have_text("counting")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_finds_nothing_serious(visit, scheme):
    tab = visit(color_scheme=scheme)

    def serious():
        found = Axe().run(tab.page, context="#app").response["violations"]
        return [
            (one["id"], [node["html"][:150] for node in one["nodes"][:3]])
            for one in found
            if one["impact"] in ("serious", "critical")
        ]

    assert serious() == []
    tab.send(
        "say <think>hm</think># Title\n[link](https://example.com)\n```python\n# note\ndef f(): return 'a' + 1\n```"
    )
    tab.press("Retry")
    tab.choose("Token view"), tab.panel("chats")
    tab.send("say tokens")
    expect(tab[".tokens"]).to_be_visible()
    assert serious() == [] and "<div" not in tab["#chatbot"].aria_snapshot()
    tab.press("Edit")
    assert serious() == []


def framing(url):
    """Another site, with a frame that grows to fit its content, as on a Space."""
    page = f"""<link rel=icon href=data:,><iframe src="{url}" style="width:100%;height:300px"></iframe><script>
        onmessage = ({{ data }}) => data.height && (document.querySelector("iframe").style.height = data.height + 20 + "px")</script>"""

    async def site(scope, receive, send):
        if scope["type"] == "http":
            await HTMLResponse(page)(scope, receive, send)

    return serving(site)


REPORT_HEIGHT = "if (top !== self) setInterval(() => top.postMessage({ height: document.querySelector('#app')?.offsetHeight }, '*'), 30)"


def test_it_works_in_a_cross_site_frame_that_grows_with_it(visit, server):
    with framing(server.url) as site:
        roomy = {"width": 1300, "height": 900}  # Chromium stops drawing a cross-site frame that is scrolled away
        tab = visit(site.replace("127.0.0.1", "localhost"), script=REPORT_HEIGHT, wait=False, viewport=roomy)
        tab.frame = tab.page.frames[1]
        tab.ready().send("say " + "line\n" * 80)
        expect(tab.replies).to_contain_text("line")
        expect(tab.page.locator("iframe")).to_have_css("height", "700px")
        tab.panel("chats")
        expect(tab.frame.get_by_role("link", name="open it directly")).to_have_attribute("href", server.url + "/")


def test_a_frame_keeps_its_height_while_the_pages_script_is_on_its_way(visit, server):
    with framing(server.url) as site:
        tab = visit("about:blank", script=REPORT_HEIGHT, wait=False)
        tab.page.route("**/main.js*", lambda route: None)
        tab.page.goto(site.replace("127.0.0.1", "localhost"))
        tab.page.frames[1].locator("#message textarea").wait_for()
        tab.page.wait_for_timeout(500)
        expect(tab.page.locator("iframe")).to_have_css("height", "700px")


@pytest.mark.parametrize(
    ("settings", "fields"),
    [({"auth": "ann:pw"}, {"User name": "ann", "Password": "pw"}), ({"api_key": "k"}, {"API key": "k"})],
)
def test_signing_in_from_a_frame_goes_through_the_direct_address(visit, settings, fields):
    with serving_app(**settings) as server, framing(server.url) as site:
        framed = visit(site.replace("127.0.0.1", "localhost"), wait=False)
        link = framed.page.frames[1].get_by_role("link", name="Open the chat in its own tab")
        tab = visit(link.evaluate("link => link.href"), wait=False)
        tab.expected_errors = "status of 401"
        for suffix in ("-wrong", ""):
            for label, value in fields.items():
                tab.page.get_by_label(label).fill(value + suffix)
            tab.press("Sign in")
            if suffix:
                expect(tab.page.get_by_role("alert")).to_have_text("That isn't right.")
        tab.ready().send("say in")
        expect(tab.replies).to_have_text("in")
        tab.page.context.clear_cookies()  # as after a restart
        tab.box.fill("still there?")
        tab["#send"].click()
        expect(tab["#notice"]).to_contain_text("sign in again")
        expect(tab.box).to_have_value("still there?")
        tab.page.close()
