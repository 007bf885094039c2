import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.parsing.parser import ReplyParser, parse

NOTE = {"type": "string"}
FUNCTIONS = {"add": {"properties": {"a": {"type": "integer"}, "note": NOTE}, "required": ["a"]}}
ARGUMENTS = {"a": 1, "note": "2"}
CALL = json.dumps({"name": "add", "arguments": ARGUMENTS})
HERMES = f"<tool_call>{CALL}</tool_call>"


def calls_in(parsed):
    return [(call.name, json.loads(call.arguments)) for call in parsed.tool_calls]


def in_pieces(pieces, functions=FUNCTIONS, parser=None):
    """What is parsed after each piece, and at the end."""
    parser, stages = parser or ReplyParser(functions), []
    for piece in pieces:
        parser.feed(piece)
        stages.append(parser.parsed)
    parser.finish()
    return [*stages, parser.parsed]


def qwen(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (CALL, 1),
        (f"```json\n{CALL}\n```", 1),
        (f"<tool_call>\n{CALL}\n</tool_call>\n{HERMES}", 2),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", 2),
        (f"[TOOL_CALLS] [{CALL}]", 1),
        (f"[TOOL_CALLS]add[ARGS]{json.dumps(ARGUMENTS)}", 1),
        ("<|python_tag|>" + CALL.replace("arguments", "parameters"), 1),
        (json.dumps({"arguments": ARGUMENTS, "name": "add"}), 1),
        (json.dumps({"type": "function", "function": {"name": "add", "arguments": json.dumps(ARGUMENTS)}}), 1),
        (qwen("add", a=1, note=2), 1),
        ('<|tool_call>call:add{a:1,note:<|"|>2<|"|>}<tool_call|>', 1),
        ("<|tool_call_start|>[add(a=1, note='2'), add(a=1, note=\"2\")]<|tool_call_end|>", 2),
        (
            "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value><arg_key>note</arg_key><arg_value>2</arg_value></tool_call>",
            1,
        ),
        (f"<|tool_call|>[{CALL}]<|/tool_call|>", 1),
        (f"functools[{CALL}]", 1),
        (f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{json.dumps(ARGUMENTS)}", 1),
    ],
)
def test_each_familys_calls_are_read_and_never_streamed_as_words(text, count):
    stages = in_pieces(text)
    assert calls_in(stages[-1]) == calls_in(parse(text, FUNCTIONS)) == [("add", ARGUMENTS)] * count
    assert {stage.answer for stage in stages} == {""}


@pytest.mark.parametrize("text", [HERMES.replace('"2"', '"a long note"'), qwen("add", a=1, note="a long note")])
def test_a_call_grows_as_it_is_written(text):
    calls = [stage.tool_calls[0] for stage in in_pieces(text) if stage.tool_calls]
    assert '{"a": 1, "note": "a lo' in [call.arguments for call in calls] and len({call.id for call in calls}) == 1
    assert all(calls[-1].arguments.startswith(call.arguments) for call in calls)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "3", 3),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/place"}, '{"city": "Oslo"}', {"city": "Oslo"}),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "7", "7"),
        ({"type": ["string", "null"]}, "007", "007"),
        ({"type": ["string", "null"]}, "3", "3"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "number"]}, "3", 3),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"type": "string"}, '"quoted"\n\\n', '"quoted"\n\\n'),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', {'b': None}]", ["a", {"b": None}]),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, "007", "007"),
    ],
)
def test_a_value_without_quotes_takes_its_schemas_type(schema, written, value):
    definitions = {"place": {"type": "object"}, "code": {"type": "string"}}
    functions = {"f": {"properties": {"x": schema}, "$defs": definitions}}
    assert calls_in(in_pieces(qwen("f", x=written), functions)[-1]) == [("f", {"x": value})]


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        (f"Let me see. {HERMES} I will wait.", "", "Let me see.  I will wait."),
        (f"{HERMES}\n\n[1] is a source.", "", "[1] is a source."),
        (f"<think>hm {HERMES}</think>", "hm", ""),
        (f"<think>hm {HERMES}", "hm", ""),
        (f"<think>I could write {HERMES}</think>\n\n{HERMES}", "I could write", ""),
    ],
)
def test_a_whole_call_counts_once_whatever_stands_around_it(text, reasoning, answer):
    parsed = in_pieces(text)[-1]
    assert (parsed.reasoning, parsed.answer.split(), calls_in(parsed)) == (
        reasoning,
        answer.split(),
        [("add", ARGUMENTS)],
    )


def test_a_raw_line_break_and_every_escape_are_read():
    text = '<tool_call>{"name": "add", "arguments": {"note": "one\ntwo \\u00e9 \\ud83e\\udd99 \\d \\" \\ud83e"}}'
    assert calls_in(in_pieces(text)[-1]) == [("add", {"note": 'one\ntwo é 🦙 \\d " ?'})]


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ann"}',
        '{"name": "add"}',
        CALL.replace("add", "rm"),
        "<tool_call>" + CALL[:-3],
        "<function=add><parameter=a>1",
        "[" * 9999,
        '{"name": "add", "arguments": {"a": ' + "[" * 9999,
        "Use <tool_call> to call, or add(1, 2). ",
        "```python\nprint(1)\n```",
        "add(a=1) gives 1.",
        "A stray </think> stays, and so does <|end|>.",
    ],
    ids=lambda text: text[:40],
)
def test_what_is_not_a_whole_call_stays_words(text):
    assert parse(text, FUNCTIONS) == in_pieces(text)[-1] == ("", text, (), False)


PIECES = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<function=add>", "</function>", "<parameter=a>", "</parameter>"),
    *("<think>", "</think>", "<|channel|>analysis<|message|>", "<|end|>", "<|channel|>final<|message|>"),
    *(CALL, "{", "}", '"name"', "add", ">", "[ARGS]", " ", "\n", "x", "```", "[", "]", "5", "\\", '"', ":"),
]


@given(st.lists(st.sampled_from(PIECES), max_size=10), st.booleans())
def test_the_parts_only_grow_and_do_not_depend_on_where_the_text_is_cut(pieces, with_tools):
    text, functions = "".join(pieces), FUNCTIONS if with_tools else {}
    whole = parse(text, functions)
    for stages in (in_pieces(pieces, functions), in_pieces(text, functions)):
        last = stages[-1]
        assert (last.reasoning, last.answer, calls_in(last)) == (whole.reasoning, whole.answer, calls_in(whole))
        assert all(whole.reasoning.startswith(one.reasoning) and whole.answer.startswith(one.answer) for one in stages)
