import json

import pytest

from chatspace import Conversation, InvalidRequest, Sampling
from engines.runtime import grammar, schema_trial
from engines.sampling import schema_format
from tests.fakes import CHATML, END, THINKING, puppet, user

HARMONY = CHATML + "{# <|channel|>analysis<|message|> <|end|> #}"
OBJECT = {"type": "json_object"}


def generate(schema, script="say {}"):
    return puppet().generate([user(script)], Sampling(response_format=schema_format(schema), max_tokens=20))


def chain(length, link=lambda reference: reference, named=lambda number: f"#/$defs/{number}"):
    links = {str(n): {"$anchor": f"a{n}", **link({"$ref": named(n + 1)})} for n in range(length)}
    return {"$ref": named(0), "$defs": {**links, str(length): {"$anchor": f"a{length}", "type": "object"}}}


@pytest.mark.parametrize(
    "schema",
    [
        chain(2500),
        chain(1500, lambda reference: {"type": "array", "items": reference}),
        chain(5000, named=lambda number: f"#a{number}"),
    ],
    ids=["flat", "items", "anchors"],
)
def test_depth_counts_through_references_and_no_schema_crashes_the_process(schema):
    with pytest.raises(InvalidRequest, match=r"nested too deeply|too deeply nested"):
        generate(schema)
    assert generate(chain(150)) == "{}"


def test_a_recursive_schema_is_not_too_deep():
    tree = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#"}}}}
    assert generate(tree) == "{}"


def test_a_schema_that_takes_too_long_to_compile_is_given_up(monkeypatch):
    monkeypatch.setattr(schema_trial, "SECONDS", 0.2)
    with pytest.raises(InvalidRequest, match="longer than the limit"):
        generate({"type": "object", "patternProperties": {f"^a{n}$": {} for n in range(3000)}})


def test_a_schema_that_takes_too_long_to_follow_is_given_up(monkeypatch):
    monkeypatch.setattr(grammar, "SPARE_SECONDS", 0)
    with pytest.raises(InvalidRequest, match="hold up other replies"):
        generate({"type": "object"})


@pytest.mark.parametrize(
    ("inner", "words"),
    [
        ({"type": "string", "pattern": "^(?=a)b"}, r"pattern at #/properties/a/items: look-around"),
        ({"type": "array", "uniqueItems": True}, r"uniqueItems at #/properties/a/items"),
        ({"type": "string", "format": "colour"}, r"format at #/properties/a/items"),
        ({"$ref": "#/$defs/missing"}, r"\$ref at #/properties/a/items"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(inner, words):
    properties = {"fine": {"type": "string", "pattern": "^a$"}, "a": {"type": "array", "items": inner}}
    with pytest.raises(InvalidRequest, match=words):
        generate({"type": "object", "properties": properties, "x-guidance": {"lenient": True}})


def test_a_stop_string_never_cuts_json_off():
    reply = puppet().generate([user('say {"a": 1, "b": 2}')], Sampling(response_format=OBJECT, stop=[",", "}"]))
    assert (json.loads(reply), reply.finish_reason) == ({"a": 1, "b": 2}, "stop")


def test_a_reply_with_a_schema_cannot_end_inside_its_reasoning():
    chat = Conversation([user("say hm")], template_options={"enable_thinking": True})
    sampling = Sampling(response_format=OBJECT, max_tokens=9, logit_bias={END: 100})
    assert puppet(template=THINKING).generate(chat, sampling).finish_reason == "length"


@pytest.mark.parametrize("reasoning", ["<|channel|>analysis<|message|>hm<|end|><|start|>assistant", ""])
def test_with_channels_a_schema_binds_only_the_answer(reasoning):
    script = f'{reasoning}<|channel|>final<|message|>{{"a": 1}}'
    reply = puppet(template=HARMONY).generate([user(f"say {script}")], Sampling(response_format=OBJECT))
    assert (reply, reply.reasoning, reply.answer) == (script, "hm" if reasoning else "", '{"a": 1}')
