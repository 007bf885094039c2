from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.parsing.parser import ReplyParser, parse
from engines.runtime.text_stream import TextStream


def run(pieces, stops=(), **options):
    stream, shown = TextStream(stops, **options), [""]
    for piece in pieces:
        stream.add(piece)
        shown.append(stream.text)
        if stream.stopped:
            break
    stream.finish()
    return [*shown, stream.text]


def test_a_stop_string_across_tokens_is_never_shown():
    assert run([b"ok E", b"N", b"D more"], ["END"]) == ["", "ok ", "ok ", "ok ", "ok "]


def test_held_text_is_released_at_the_end():
    assert run([b"the EN"], ["END"]) == ["", "the ", "the EN"]


def test_a_character_cut_off_by_the_length_limit_is_dropped():
    assert run([b"a", "🦙".encode()[:2]])[-1] == "a"


def test_only_the_first_space_is_stripped():
    assert run([b"", b"  one", b" two"], strip_first_space=True)[-1] == " one two"


@given(st.text("ab🦙é "), st.lists(st.text("ab🦙", min_size=1, max_size=3), max_size=3), st.sets(st.integers(0, 40)))
def test_the_text_only_grows_and_does_not_depend_on_the_tokens(text, stops, cuts):
    data = text.encode()
    shown = run([data[a:b] for a, b in pairwise([0, *sorted(cuts), 10**6])], stops)
    end = next((n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))), None)
    assert shown[-1] == (text if end is None else text[: end - max(len(s) for s in stops if text[:end].endswith(s))])
    assert all(later.startswith(earlier) for earlier, later in pairwise(shown))


HARMONY = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>4"


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>hm</think>4", "hm", "4"),
        ("\n<think>\nhm\n</think>\n\n4", "hm", "4"),
        ("<think>hm, so", "hm, so", ""),
        ("[THINK]hm[/THINK]4", "hm", "4"),
        (HARMONY, "hm", "4"),
        ("Write <think>x</think> tags", "", "Write <think>x</think> tags"),
        ("<thi", "", "<thi"),
    ],
)
def test_reasoning_is_told_from_the_answer(text, reasoning, answer):
    assert parse(text)[:2] == (reasoning, answer)


MARKERS = ["<think>", "</think>", "<|channel|>", "<|message|>", "<|end|>", "analysis", "final", "to=functions.f"]


@given(st.lists(st.sampled_from([*MARKERS, "a", " ", "\n", "<", "/"]), max_size=12))
def test_both_parts_only_grow_as_the_reply_does(tokens):
    parser, parts = ReplyParser(), []
    for token in tokens:
        parser.feed(token)
        parts.append(parser.parsed)
    for earlier, later in pairwise([*parts, parse("".join(tokens))]):
        assert later.reasoning.startswith(earlier.reasoning) and later.answer.startswith(earlier.answer)
