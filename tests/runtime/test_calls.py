"""Once a call has begun, its arguments are held to the schema, in whatever form the model writes it."""

import json
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from chatspace import Conversation, Sampling
from tests.fakes import END, VOCABULARY, HashBackend, engine_on, puppet, user

PARAMETERS = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "maxLength": 9},
        "unit": {"$ref": "#/$defs/unit"},
        "days": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2, "uniqueItems": False},
        "wet": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    },
    "required": ["unit", "wet"],
    "additionalProperties": False,
    "$defs": {"unit": {"type": "string", "enum": ["°C", "a/b"]}},
}
RIGHT = {"wet": True, "days": [False], "note": "a}<\n)b", "unit": "°C"}
Q = '<|"|>'


def tagged(key_before, key_after, end):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in RIGHT.items()}
    return "".join(f"{key_before}{key}{key_after}{value}{end}" for key, value in values.items())


AS_JSON = json.dumps(RIGHT, ensure_ascii=False)
FORMS = {
    "hermes": ('Well. <tool_call>\n{"name": "weather"', f', "arguments": {AS_JSON}}}\n</tool_call>'),
    "list": ('<tool_call>[{"name":"weather"', f',"parameters":{AS_JSON}, "id": "a"}}]</tool_call>'),
    "mistral": ("[TOOL_CALLS]weather[ARGS]", AS_JSON),
    "apertus": ('<|tools_prefix|>[{"weather": {', AS_JSON[1:] + "}]<|tools_suffix|>"),
    "gemma": ("<|tool_call>call:weather{", f"wet:true,days:[false],note:{Q}a}}<\n)b{Q},unit:{Q}°C{Q}}}<tool_call|>"),
    "lfm": ("<|tool_call_start|>[weather(", 'wet=true, days=[false], note="a}<\\n)b", unit="°C")]<|tool_call_end|>'),
    "qwen": (
        "<tool_call>\n<function=weather>\n<",
        tagged("<parameter=", ">\n", "\n</parameter>\n")[1:] + "</function>",
    ),
    "glm": (
        "<tool_call>weather<arg_key>",
        tagged("<arg_key>", "</arg_key><arg_value>", "</arg_value>").removeprefix("<arg_key>") + "</tool_call>",
    ),
}
pytestmark = pytest.mark.slow


def asking(text, parameters=PARAMETERS):
    return Conversation([user(text)], [{"type": "function", "function": {"name": "weather", "parameters": parameters}}])


class Babbler(HashBackend):
    """It begins as it is told to, and goes on at random, wanting most of all to end."""

    chunk_tokens = 4096

    def logits(self, content):
        written = b"".join(map(self.vocabulary.piece, content)).rpartition(b"assistant\n")[2]
        logits = np.random.default_rng(len(content)).normal(size=self.vocab_size)
        logits[[*b" \t\n", *range(128, self.vocab_size)]] -= 3
        logits[END] = 9
        if len(written) < len(self.start):
            logits[self.start[len(written)]] = 99
        return logits


@pytest.mark.parametrize("form", FORMS)
def test_a_right_call_is_left_as_it_is_in_any_order(form):
    script = "".join(FORMS[form])
    reply = puppet().generate(asking(f"say {script}{script} Done."))
    assert reply == f"{script}{script} Done."
    assert [json.loads(call.arguments) for call in reply.tool_calls] == [RIGHT] * 2


@pytest.mark.parametrize("form", FORMS)
def test_whatever_the_model_would_write_its_call_is_valid(form):
    start = FORMS[form][0] + ("," if FORMS[form][0].endswith('"') else "{" if form == "mistral" else "")
    engine = engine_on(Babbler(start=(start + {"lfm": "w", "apertus": '"'}.get(form, "")).encode()))
    for seed in range(4):
        reply = engine.generate(asking("hi"), Sampling(seed=seed, temperature=1, top_p=1, max_tokens=900))
        [call] = reply.tool_calls
        jsonschema.validate(json.loads(call.arguments), PARAMETERS)


def test_a_token_that_begins_a_call_and_breaks_it_is_drawn_again():
    class Hasty(Babbler):
        vocabulary = replace(VOCABULARY, pieces=[*VOCABULARY.pieces, b"{}"])
        vocab_size = len(vocabulary.pieces)

        def logits(self, content):
            logits = super().logits(content)
            logits[[ord("{"), -1, END]] = 10, 11, 9 if content[-1] != ord("]") else -9
            return logits

    reply = engine_on(Hasty(start=b"[TOOL_CALLS]weather[ARGS]")).generate(asking("hi"), Sampling(temperature=0))
    jsonschema.validate(json.loads(reply.tool_calls[0].arguments), PARAMETERS)


def test_words_and_json_that_call_nothing_stay_free():
    for script in ('{"name": "Ann", "age": 3}', 'I could call "weather"}'):
        reply = puppet().generate(asking(f"say {script}"))
        assert (reply.answer, reply.tool_calls) == (script, ())


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {"type": "string", "pattern": "^(?=a)b"}}},
        {"properties": {"a": {"$ref": "#/nowhere"}}},
        {"properties": 7, "required": "a"},
        {"type": "object"},
        {"properties": {"b": {}}, "additionalProperties": {"type": "string"}},
    ],
)
def test_a_tool_whose_schema_is_open_or_cannot_be_enforced_can_still_be_called(parameters):
    reply = puppet().generate(asking('say {"name": "weather", "arguments": {"a": "x"}}', parameters))
    assert json.loads(reply.tool_calls[0].arguments) == {"a": "x"}


def test_a_tool_without_parameters_gets_none():
    engine = engine_on(Babbler(start=b'{"name": "weather",'))
    assert engine.generate(asking("hi", {"type": "object", "properties": {}})).tool_calls[0].arguments == "{}"
