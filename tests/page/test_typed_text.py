"""Nothing that a person typed is lost, or sent other than as they meant it."""

import json

import pytest
from playwright.sync_api import expect

from tests.fakes import until
from tests.page.test_handlers import pdf
from tests.page.test_keeping import LOST, titles
from tests.servers import serving_app

pytestmark = pytest.mark.slow


def held(tab, pattern):
    """The requests that wait until the test lets them go."""
    routes = []
    tab.page.route(pattern, lambda route: routes.append(route))
    return routes


def test_undo_goes_back_to_the_branch_before_an_edit_and_can_be_taken_back(tab):
    tab.send("one"), tab.send("two")
    tab.press("Edit", 0)
    tab.answer_dialog("uno")
    expect(tab.replies).to_have_text(["You said: uno"])
    tab.button("Undo this turn").dblclick(delay=80)
    expect(tab.questions).to_have_text(["one", "two"])
    expect(tab.box).to_have_value("uno")
    tab.press("Undo this turn")
    tab.press("Bring back the undone turn")
    expect(tab.questions).to_have_text(["one", "two"])


def test_a_double_click_on_send_does_not_stop_the_reply(tab):
    tab.set("#max-tokens", 200)
    tab.box.fill("count")
    tab["#send"].dblclick(delay=100)
    expect(tab[".ending"]).to_contain_text("length limit")


def test_a_message_waits_for_its_files_and_each_refusal_is_named(tab):
    tab.expected_errors = "status of 400"
    routes = held(tab, "**/attach?*")
    tab.give_file("#attach-file", "locked.pdf", pdf("Hi", "pw"))
    tab.give_file("#attach-file", "noise.txt", b"\0\1\2")
    tab.box.fill("Sum up")
    tab["#send"].click()
    expect(tab["#attachments .chip"]).to_have_text(["locked.pdf Reading…", "noise.txt Reading…"])
    routes[0].continue_()
    tab.page.unroute("**/attach?*")
    expect(tab["#attachments .refused"]).to_contain_text(["locked.pdf is encrypted", "noise.txt is not a text file"])
    expect(tab["#notice"]).to_contain_text("wasn't sent")
    expect(tab.box).to_have_value("Sum up")
    expect(tab.questions).to_have_count(0)


def test_an_example_leaves_what_is_typed(tab):
    tab.box.fill("mine")
    tab["[data-do=example]"].first.click()
    expect(tab.replies).to_have_count(1)
    expect(tab.box).to_have_value("mine")


def test_an_edit_outlasts_escape_and_a_reload(tab):
    tab.send("one")
    tab.press("Edit", 0)
    tab["#dialog textarea"].fill("a long edit")
    tab.page.keyboard.press("Escape")
    tab.reload()
    tab.press("Edit", 0)
    expect(tab["#dialog textarea"]).to_have_value("a long edit")
    tab.press("Start over")
    expect(tab["#dialog textarea"]).to_have_value("one")
    tab.answer_dialog("two")
    expect(tab.box).to_be_focused()


def test_an_empty_chats_system_prompt_outlasts_a_reload_another_chat_and_a_stray_preset(tab):
    tab.send("earlier")
    tab.press("New chat")
    tab.set("#system-prompt", "My own")
    tab["[data-kind=system] select"].first.select_option("Editor")
    tab.press("Close")
    tab.reload()
    expect(tab["#system-prompt textarea"]).to_have_value("My own")
    titles(tab).click()
    expect(tab["#system-prompt textarea"]).to_have_value("")
    tab.press("New chat")
    expect(tab["#system-prompt textarea"]).to_have_value("My own")


def test_menus_name_only_the_preset_in_use_and_a_used_name_is_asked_about(tab):
    menu = tab["[data-kind=sampling] select"].first
    menu.select_option("Precise")
    expect(tab["#temperature input[type=number]"]).to_have_value("0.2")
    for temperature in (1.1, 1.2):
        tab.set("#temperature", temperature)
        expect(menu).to_have_value("")
        tab["[data-kind=sampling] [data-do=save-preset]"].first.click()
        tab.answer_dialog("Mine")
    expect(tab["#dialog"]).to_contain_text("Replace the preset")
    tab.press("Close")
    menu.select_option("Mine")
    expect(tab["#temperature input[type=number]"]).to_have_value("1.1")


def test_a_presets_penalty_is_used_and_side_b_stays_with_its_chat(visit, tmp_path):
    (path := tmp_path / "presets.toml").write_text("[sampling]\nFresh = { presence_penalty = 1.5 }")
    with serving_app(presets=path) as server:
        tab = visit(server.url)
        tab["[data-kind=sampling] select"].first.select_option("Fresh")
        tab.choose("Compare")
        tab.set("#b-system-prompt", "say B")
        tab.send("hi")
        tab.press("Keep A")
        [chat] = json.loads(tab.download("Export all"))["chats"]
        assert chat["nodes"][1]["settings"]["presence_penalty"] == 1.5
        expect(tab["#b-system-prompt"]).to_be_hidden()
        tab.press("New chat")
        tab.choose("Compare")
        expect(tab["#b-system-prompt textarea"]).to_have_value("")
        tab.page.close()


def test_enter_before_the_page_has_started_sends_once_it_has(visit, server):
    tab = visit("about:blank", wait=False)
    routes = held(tab, "**/about")
    tab.page.goto(server.url)
    tab.box.fill("early")
    tab.box.press("Enter")
    until(lambda: tab.page.wait_for_timeout(20) or routes)[0].continue_()
    expect(tab.replies).to_have_text("You said: early")


def test_a_comment_outlasts_a_failure_and_a_rating_can_be_changed_and_withdrawn(visit, hub):
    with serving_app(feedback="you/ratings") as server:
        tab = visit(server.url)
        tab.expected_errors = LOST
        tab.send("hi")
        tab.page.route("**/rate", lambda route: route.abort(), times=1)
        tab.press("Bad reply")
        tab.answer_dialog("Too short")
        expect(tab["#dialog"]).to_contain_text("can't be reached")
        tab.press("Send feedback")
        expect(tab.button("Bad reply")).to_have_attribute("aria-pressed", "true")
        tab.press("Good reply")
        tab.press("Send feedback")
        expect(tab.button("Good reply")).to_have_attribute("aria-pressed", "true")
        tab.press("Good reply")
        tab.press("Withdraw my rating")
        expect(tab.button("Good reply")).to_have_attribute("aria-pressed", "false")
        tab.page.close()
    [uploaded] = [data for name, data in hub.repos["you/ratings"].files.items() if name.endswith(".jsonl")]
    saved = [(line["rating"], line["comment"]) for line in map(json.loads, uploaded.splitlines())]
    assert saved == [("down", "Too short"), ("up", "Too short"), (None, "")]


def test_a_sliders_box_shows_the_value_that_is_used(tab):
    for slider, typed, used in [("#top-k", 2.4, "2"), ("#temperature", 7, "2"), ("#temperature", "", "0.7")]:
        tab.set(slider, typed)
        tab.box.focus()
        expect(tab[f"{slider} input[type=number]"]).to_have_value(used)
    tab.send("hi")
    assert json.loads(tab.download("Export all"))["chats"][0]["settings"] == {"top_k": 2}
