import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatspace.api.tool_calls import OPENERS, split_calls

FUNCTIONS = {"add": {"properties": {"a": {"type": "integer"}, "note": {"type": "string"}}}}
ARGUMENTS = {"a": 1, "note": "2"}
CALL = json.dumps({"name": "add", "arguments": ARGUMENTS})


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (CALL, 1),
        (f"```json\n{CALL}\n```", 1),
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", 2),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", 2),
        (f"[TOOL_CALLS] [{CALL}]", 1),
        (f"[TOOL_CALLS]add[ARGS]{json.dumps(ARGUMENTS)}", 1),
        ("<|python_tag|>" + CALL.replace("arguments", "parameters"), 1),
        (
            "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=note>\n2\n</parameter>\n</function>\n</tool_call>",
            1,
        ),
    ],
)
def test_each_familys_calls_are_read_and_never_streamed_as_words(text, count):
    words, calls = split_calls(text, FUNCTIONS, finished=True)
    assert words == "" and [(call.name, json.loads(call.arguments)) for call in calls] == [("add", ARGUMENTS)] * count
    assert {split_calls(text[:end], FUNCTIONS, finished=False)[0] for end in range(len(text))} == {""}


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ann"}',
        CALL.replace("add", "rm"),
        "<tool_call>" + CALL[:-3],
        "<function=add><parameter=a>1",
        "[" * 9999,
    ],
)
def test_what_is_not_a_whole_call_stays_words(text):
    assert split_calls(text, FUNCTIONS, finished=True) == (text, [])


@given(
    st.lists(
        st.sampled_from([*OPENERS, CALL, "{", "}", '"name"', "add", ">", "[ARGS]", " ", "x", "```", "[", "]", "5"]),
        max_size=8,
    )
)
def test_streamed_words_are_always_the_start_of_the_final_ones(tokens):
    final, _ = split_calls("".join(tokens), FUNCTIONS, finished=True)
    assert all(
        final.startswith(split_calls("".join(tokens[:n]), FUNCTIONS, finished=False)[0]) for n in range(len(tokens) + 1)
    )
