import json
from dataclasses import replace
from pathlib import Path

import pytest

from engines.contract import Conversation
from engines.errors import LoadError
from engines.prompting.formats import format_for, formats
from tests.fakes import SPECIAL, VOCABULARY, Puppet, assistant, engine_on, puppet, system, user

EXPECTED = json.loads(Path(__file__).with_name("expected_prompts.json").read_text())
CHAT = [system("{S}"), user("{U1}"), assistant("{A1}"), user("{U2}")]
each_format = pytest.mark.parametrize("case", EXPECTED, ids=lambda case: case["name"])


def test_every_format_has_its_expected_prompt():
    assert [case["name"] for case in EXPECTED] == list(formats())


@each_format
def test_a_format_renders_two_turns_and_goes_on_alike(case):
    engine, function = puppet(prompt_format=case["name"]), {"name": "f", "parameters": {}}
    tools = [{"type": "function", "function": function}] if "FUNCTIONS" in case["prompt"] else []
    rendered = engine.render(Conversation(CHAT, tools))
    assert rendered.text == case["prompt"].replace("{FUNCTIONS_JSON}", json.dumps([function]))
    assert list(rendered.stops) == case["stops"]
    first = engine.render(Conversation(CHAT[:2], tools)).text
    third = engine.render(Conversation([*CHAT, assistant("{A2}"), user("{U3}")], tools)).text
    assert third == rendered.text + rendered.text.removeprefix(first).replace("{A1}", "{A2}").replace("{U2}", "{U3}")


@each_format
def test_a_models_name_picks_its_format(case):
    assert [format_for([name.upper()]) for name in case["matches"]] == [case["name"]] * len(case["matches"])
    assert case["name"] not in {format_for([name]) for name in case["does_not_match"]}


def test_without_a_template_the_control_tokens_tell_the_format_and_the_log_names_it(caplog):
    engine = engine_on(Puppet(vocabulary=replace(VOCABULARY, template=None)))
    reply = engine.generate([user("say Hi")])
    assert (reply, reply.finish_reason) == ("Hi", "stop") and "Using the chatml format" in caplog.text
    bare = engine_on(Puppet(vocabulary=replace(VOCABULARY, template=None, special={})))
    assert bare.render([user("Hi")]).text == "Hi" and "Using the plain format" in caplog.text


def test_a_formats_stop_string_ends_the_reply_even_as_a_special_token():
    backend = Puppet()
    script = iter([*b" Hi", SPECIAL["<|USER|>"], *b"more"])
    backend.logits = lambda _: [20.0 * (token == wanted) for wanted in [next(script)] for token in range(261)]
    reply = engine_on(backend, prompt_format="stablelm-alpha").generate([user("Hello")])
    assert (reply, reply.finish_reason) == ("Hi", "stop")


def test_a_template_file_can_be_named(tmp_path):
    (path := tmp_path / "mine.jinja").write_text("«{{ messages[-1].content }}»", encoding="utf-16")
    assert puppet(prompt_format=str(path)).render([user("hi")]).text == "«hi»"


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(LoadError, match="vicuna"):
        puppet(prompt_format="vicunna")
