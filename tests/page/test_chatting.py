import json
import re
import time

import pytest
from playwright.sync_api import expect

from benchmarks.models import SMALL
from benchmarks.servers import chatspace
from chatspace import Engine, Sampling, load
from tests.engines.stand_in_servers import Server
from tests.fakes import puppet, until
from tests.page.test_handlers import pdf
from tests.servers import idle, serving_app
from tests.stand_in_hub import serving

pytestmark = pytest.mark.slow


def test_the_real_model_streams_a_reply_that_can_be_stopped(visit):
    with chatspace("--model", SMALL, "--max-tokens", 4000, "--temperature", 0) as server:
        tab = visit(server.url)
        expect(tab["#welcome .model"]).to_contain_text("fastcpu · int8")
        expect(tab["#welcome a"]).to_have_attribute("href", f"https://huggingface.co/{SMALL}")
        tab.choose("Completion")
        tab.start("1, 2, 3, 4,")
        expect(tab["#live"]).to_contain_text("5, 6")
        seen = len(tab["#live .completion"].inner_text())
        until(lambda: len(tab["#live .completion"].inner_text()) > seen)
        tab["#stop"].click()
        expect(tab["#history .ending"]).to_contain_text("Stopped.")
        tab.choose("Chat")
        tab.press("New chat")
        tab.send("What is the capital of France?")
        expect(tab.replies).to_contain_text("Paris")
        tab.page.close()


def test_an_empty_chat_offers_the_owners_examples(visit):
    with serving_app(title="My <b>demo</b>", description="It is *new* ${7*7}", examples=["say Hello"]) as server:
        tab = visit(server.url)
        expect(tab["#welcome"]).to_contain_text(
            "My <b>demo</b> It is new ${7*7} test/puppet · fake · exact", use_inner_text=True
        )
        tab.press("say Hello")
        expect(tab.replies).to_have_text("Hello")
        expect(tab["#history .facts"]).to_have_text(re.compile(r"6 tokens · \d+ tokens/s · first in [\d.]+ s"))
        expect(tab["#context"]).to_contain_text("34 of 8,192 tokens")
        tab.page.close()


def test_edits_and_retries_make_branches(tab):
    tab.send("one")
    tab.send("two")
    tab.press("Edit", 0)
    tab.answer_dialog("uno")
    expect(tab.replies).to_have_text(["You said: uno"])
    tab.press("Retry")
    expect(tab[".branches span"]).to_have_text(["2/2", "2/2"])
    tab.press("Previous version", 0)
    expect(tab.replies).to_have_text(["You said: one", "You said: two"])
    tab.press("Undo this turn")
    expect(tab.box).to_have_value("two")
    expect(tab.questions).to_have_text(["one"])


def test_a_reply_that_was_cut_off_or_edited_is_continued(tab):
    tab.set("#max-tokens", 7)
    tab.send("hello")
    expect(tab[".ending"]).to_contain_text("length limit")
    tab.press("Continue")
    expect(tab.replies).to_have_text("You said: hell")
    tab.press("Edit")
    tab.answer_dialog("I screamed ")
    expect(tab[".ending"]).to_contain_text("Edited")
    tab.press("Continue")
    expect(tab.replies).to_have_text("I screamed ello")


@pytest.mark.parametrize("text", ["List<int> <question>x</question> ${1+1} **", "    if a:\n\t  b()\n    c  "])
def test_text_is_shown_and_sent_as_written(tab, server, text):
    tab.send(text)
    assert tab.questions.text_content() == text
    tab.send(f"say {text}")
    assert text.rstrip() in tab.replies.last.text_content()
    tab.reload()
    tab.send("again")
    assert server.service.engine.backend.seen.count(f"\n{text}<|im_end|>") == 2


def test_markup_in_a_reply_changes_nothing_and_fetches_nothing(tab):
    text = "<style>body{display:none}</style><form><input></form> ![a](http://images.example/a.png) <img src=x>"
    tab.send(f"say {text}")
    expect(tab.replies).to_contain_text("<style>body{display:none}</style><form>")
    expect(tab["#history .turn :is(style, form, img)"]).to_have_count(0)


def test_formulas_prices_and_code(tab):
    tab.send("say It costs $5 or $10. \\(x^2\\) $$y^2$$\n\n```cpp\nint a = 1 < 2;\n```")
    expect(tab.replies).to_contain_text("It costs $5 or $10.")
    expect(tab["#history .katex"]).to_have_count(2)
    expect(tab["#history .code .kt"]).to_have_text("int")
    tab["#history [data-do=copy-code]"].click()
    assert tab.page.evaluate("navigator.clipboard.readText()") == "int a = 1 < 2;"


def test_reasoning_streams_into_a_fold_and_has_a_switch(thinking_tab):
    tab = thinking_tab
    tab.send("say 3")  # this template has it off by default
    expect(tab.replies).to_have_text("3")
    tab.press("New chat")
    tab.choose("Thinking")
    tab.set("#max-tokens", 7000)
    tab.start("count")
    expect(tab["#live details[open]"]).to_contain_text("1 2 3")
    tab.page.keyboard.press("Escape")
    expect(tab["#history details"]).to_contain_text("1 2 3")
    tab.send("say hm</think>4")
    expect(tab["#history details > div"].last).to_have_text("hm")
    expect(tab.replies).to_have_text(["", "4"])
    tab.press("Copy")
    assert tab.page.evaluate("navigator.clipboard.readText()") == "4"
    tab.choose("Thinking")
    tab.send("say 5")
    expect(tab.replies.last).to_have_text("5")


def test_channel_markers_are_never_shown(tab):
    tab.send("say <|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>4")
    expect(tab["#history details > div"]).to_have_text("hm")
    expect(tab.replies).to_have_text("4")


def test_stopping_and_sending_at_once_mixes_nothing_and_stops_nobody_else(tab, visit):
    other = visit()
    other.set("#max-tokens", 8000)
    other.start("count")
    for letter in "abcdefghijklmnopqrst":
        tab.box.fill(f"count{letter}")
        tab.page.keyboard.press("Escape")
        tab.page.keyboard.press("Enter")
        expect(tab.box).to_have_value("")
    tab["#stop"].click()
    expect(tab.replies).to_have_count(20)
    assert all(
        re.fullmatch(rf"[\d{letter}]*", text.strip())
        for letter, text in zip("abcdefghijklmnopqrst", tab.replies.all_text_contents(), strict=True)
    )
    assert "Stopped" not in other["#chatbot"].inner_text()


def test_a_closed_tab_stops_the_model(tab, server):
    tab.set("#max-tokens", 8000)
    tab.start("count")
    assert not idle(server)
    tab.page.close()
    assert until(lambda: idle(server), 10)


def test_waiting_shows_the_queue_and_the_reading(visit):
    engine = puppet(backend={"max_running": 1, "chunk_tokens": 8})
    with serving_app(engine) as server:
        tab, blocker = (
            visit(server.url),
            engine.stream([{"role": "user", "content": "count"}], Sampling(max_tokens=8000)),
        )
        next(blocker)
        tab.start("x" * 7000)
        expect(tab["#live"]).to_contain_text("Number 1 in the queue")
        engine.backend.before_step = lambda _: time.sleep(0.01)
        blocker.close()
        expect(tab["#live"]).to_contain_text(re.compile(r"Reading: [\d,]+ of 7,019 tokens"))
        tab["#stop"].click()
        assert until(lambda: tab.page.wait_for_timeout(10) or idle(server))
        tab.send("say fine")
        expect(tab.replies.last).to_have_text("fine")
        tab.page.close()


def test_old_turns_are_marked_unseen_and_a_huge_message_stays_in_the_box(tab, server):
    tab.set("#system-prompt", "Stay.")
    for number in range(4):
        tab.send(f"say {number}" + "x" * 1300)
    expect(tab[".context-line"]).to_contain_text("no longer sees the 4 messages above")
    expect(tab[".unseen"]).to_have_count(4)
    assert server.service.engine.backend.seen.startswith("<|im_start|>system\nStay.<|im_end|>\n<|im_start|>user\nsay 2")
    tab.box.fill("y" * 9000)
    tab["#send"].click()
    expect(tab["#notice"]).to_contain_text(re.compile(r"9,034 tokens.*8,192"))
    expect(tab.box).to_have_value("y" * 9000)
    expect(tab.questions).to_have_count(4)


def test_a_failure_keeps_the_text_so_far(tab):
    tab.send("fail")
    expect(tab["#notice"]).to_contain_text("out of cheese")
    expect(tab.replies).to_have_text("You said:")


def test_attachments(tab, server):
    tab.expected_errors = "status of 400"
    tab.give_file("#attach-file", "locked.pdf", pdf("Hi", "pw"))
    expect(tab["#attachments"]).to_contain_text("locked.pdf is encrypted")
    tab.press("Remove locked.pdf")
    tab.give_file("#attach-file", "gone.txt", b"unwanted")
    tab.give_file("#attach-file", "<b>.pdf", pdf("Ferries run late"))
    expect(tab["#attachments .chip"]).to_have_text(["gone.txt 8 tokens", "<b>.pdf 16 tokens"])
    tab.press("Remove gone.txt")
    tab.send("Sum up")
    expect(tab["#history .chip"]).to_have_text("<b>.pdf 16 tokens")
    expect(tab["#attachments .chip"]).to_have_count(0)
    assert (
        "Ferries run late" in server.service.engine.backend.seen
        and "unwanted" not in server.service.engine.backend.seen
    )


def test_presets_and_each_chats_own_settings(tab):
    system, temperature = tab["#system-prompt textarea"], tab["#temperature input[type=number]"]
    tab.set("#system-prompt", "say mine")
    tab.press("Save as a preset of your own", 0)
    tab.answer_dialog("My own")
    tab["[data-kind=sampling] select"].first.select_option("Precise")
    expect(temperature).to_have_value("0.2")
    tab.send("first")
    tab.press("New chat")
    tab["[data-kind=system] select"].first.select_option("Default")
    tab.set("#temperature", 1.5)
    tab.send("second")
    expect(tab.replies).to_have_text("You said: second")
    tab.reload()
    tab.panel("settings"), tab.panel("chats")
    expect(temperature).to_have_value("1.5")
    tab["[data-kind=system] select"].first.select_option("My own")
    expect(system).to_have_value("say mine")
    tab.press("first")
    expect(temperature).to_have_value("0.2")


def test_stop_strings_and_a_schema(tab):
    tab.set("#stop-strings", "zzz\n\\nb")
    tab.send("say a\nb")
    expect(tab.replies).to_have_text("a")
    tab.set("#schema", json.dumps({"const": {"ok": True}}))
    tab.send("hello")
    expect(tab["#history .code code"]).to_have_text('{"ok": true}')


def test_controls_that_an_engine_cannot_honour_are_hidden(visit):
    class Plain(Engine):
        supports = frozenset({"temperature"})

        def stream(self, prompt, sampling=None, *, visitor=None):
            yield f"at {sampling.temperature}"

    with serving_app(Plain()) as server:
        tab = visit(server.url)
        tab.set("#temperature", 1.25)
        expect(tab["#settings :is(#top-p, #token-view, #thinking, #schema):visible"]).to_have_count(0)
        tab.send("hi")
        expect(tab.replies).to_have_text("at 1.25")
        expect(tab["[data-do=prompt]"]).to_have_count(0)
        tab.page.close()


def test_a_slider_shows_no_value_that_a_remote_server_would_not_use(visit):
    upstream = Server("llama-server")
    with serving(upstream.app) as url, serving_app(load(base_url=f"{url}/v1", top_p=0.5)) as server:
        tab = visit(server.url)
        tab.send("say hi")
        tab.panel("settings")
        for name, shown in {"top-p": "0.5", "top-k": "", "min-p": "", "temperature": ""}.items():
            expect(tab[f"#{name} input[type=number]"]).to_have_value(shown)
        assert (
            upstream.body["top_p"] == 0.5 and not {"top_k", "min_p", "temperature", "max_tokens"} & upstream.body.keys()
        )
        tab.set("#top-k", 0)
        tab.send("say hi")
        assert upstream.body["top_k"] == 0
        tab.page.close()


def test_token_view_branches_from_an_alternative(tab):
    tab.choose("Token view")
    tab.send("say abc")
    tab[".tokens span"].nth(1).click()
    tab["#dialog .choices button"].filter(has_text='"Z"').click()
    expect(tab[".tokens span"]).to_have_text(["a", "Z", "c"])
    expect(tab[".branches span"]).to_have_text("2/2")
    assert [span.get_attribute("style") for span in tab[".tokens span"].all()] == [
        "--doubt:0.00",
        "--doubt:1.00",
        "--doubt:0.00",
    ]
    tab.choose("Token view")
    expect(tab.replies).to_have_text("aZc")


def test_compare_streams_two_replies_and_keeps_either(tab):
    tab.choose("Compare")
    tab.set("#b-system-prompt", "say the other")
    tab.set("#max-tokens", 7000)
    tab.start("count")
    expect(tab["#side-a"]).to_contain_text("1 2 3")
    expect(tab["#side-b"]).to_contain_text("the other")
    tab["#stop"].click()
    tab.press("Keep B")
    expect(tab.replies).to_have_text("the other")
    expect(tab["#system-prompt textarea"]).to_have_value("say the other")
    tab.press("Previous version")
    expect(tab.replies).to_contain_text("1 2 3")


def test_the_second_side_starts_as_a_copy_of_the_first_and_says_how_it_ended(tab):
    tab.set("#system-prompt", "Be kind.")
    tab.set("#max-tokens", 5)
    tab.choose("Compare")
    expect(tab["#b-system-prompt textarea"]).to_have_value("Be kind.")
    tab.start("count")
    for side in ("#side-a", "#side-b"):
        expect(tab[side]).to_contain_text("Cut off at the length limit")


def test_completion_and_show_prompt(tab):
    tab.send("hi")
    tab.press("Show prompt")
    expect(tab["#dialog textarea"]).to_have_value("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n")
    tab.press("Close")
    tab.choose("Completion")
    tab.send("def fib(")
    expect(tab["#history .completion"]).to_have_text("def fib(n): pass")
    tab.press("Show prompt")
    expect(tab["#dialog textarea"]).to_have_value("def fib(")


def test_a_locked_demo_with_feedback_saves_only_what_is_rated(visit, tmp_path):
    with serving_app(lock=True, system_prompt="Be kind.", feedback=str(path := tmp_path / "f.jsonl")) as server:
        tab = visit(server.url)
        expect(tab["#system-prompt, #attach, #temperature, #mode"]).to_have_count(0)
        tab.send("say rated")
        tab.send("say private")
        tab.press("Bad reply", 0)
        expect(tab["#dialog"]).to_contain_text("saves the chat up to this reply")
        assert path.read_text() == ""
        tab.answer_dialog("Too short")
        expect(tab.button("Bad reply", 0)).to_have_attribute("aria-pressed", "true")
        tab.page.close()
    saved = json.loads(path.read_text())
    assert [message["content"] for message in saved["messages"]] == ["Be kind.", "say rated", "rated"]
    assert (saved["version"], saved["rating"], saved["comment"], saved["settings"]["temperature"]) == (
        1,
        "down",
        "Too short",
        0.7,
    )
