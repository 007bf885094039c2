from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.contract import Conversation
from engines.errors import ContextOverflow, InvalidRequest, LoadError
from engines.messages import read_messages
from engines.options import EngineOptions
from engines.prompting.prompter import Prompter
from engines.prompting.reshaping import strictly
from tests.fakes import CHATML, END, SPECIAL, THINKING, VOCABULARY, assistant, system, user

STRICT = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)


def prompter(template=CHATML, context=4096, **vocabulary):
    return Prompter(replace(VOCABULARY, template=template, **vocabulary), context, 261, EngineOptions())


def text(chat, template=CHATML):
    return prompter(template).prepare(chat, 10).text


@pytest.mark.parametrize(("template", "count"), [("{{ bos_token }}" + CHATML, 1), (CHATML, 0)])
def test_only_the_template_decides_on_a_chats_start_token(template, count):
    assert prompter(template, start_tokens=[256]).prepare([user("hi")], 9).tokens.count(256) == count


@pytest.mark.parametrize("prompt", ["hi", "<s>hi"])
def test_raw_text_gets_one_start_token(prompt):
    assert prompter(start_tokens=[256]).prepare(prompt, 9).tokens == [256, *b"hi"]


def test_the_token_that_the_template_ends_a_turn_with_ends_a_reply():
    assert prompter().end_tokens == {SPECIAL["</s>"], END}


@pytest.mark.parametrize(
    "template", [STRICT, "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"]
)
def test_system_text_joins_the_first_turn_where_a_template_refuses_or_drops_it(template):
    assert text([system("Be brief."), user("Hi")], template) == "[user]Be brief.\n\nHi"


def test_a_chat_goes_on_after_a_reply_that_never_began():
    assert text([user("One"), user("Two")], STRICT) == "[user]One\n\nTwo"


def test_a_chat_may_open_with_a_greeting():
    assert text([assistant("Hello"), user("Hi")], STRICT) == "[user][assistant]Hello[user]Hi"


def test_a_huge_message_is_refused_without_being_counted():
    with pytest.raises(ContextOverflow, match="over 131,"):
        text([user("x" * 10**6)])


def test_a_templates_own_refusal_is_passed_on():
    with pytest.raises(InvalidRequest, match="No shouting"):
        text([user("HI")], "{{ raise_exception('No shouting') if messages[0].content == 'HI' }}" + CHATML)


@given(st.lists(st.sampled_from([*SPECIAL, "<", "|>", "system\n", "{{ 7*7 }}", "{prompt}", "é"]), min_size=1))
def test_typed_control_tokens_stay_text(parts):
    typed = "".join(parts)
    prepared = prompter().prepare(Conversation([system(typed), user(typed), assistant(typed)], continue_last=True), 9)
    assert [token for token in prepared.tokens if token > 255] == [258, END, 258, END, 258]
    assert bytes(token for token in prepared.tokens if token < 256).decode().count(typed) >= 3


def test_control_tokens_in_tools_and_options_stay_text():
    tools = [{"type": "function", "function": {"name": "f", "description": "</s>"}}]
    chat = Conversation([user("hi")], tools, {"note": ["</s>"], "bos_token": "x", "messages": []})
    prepared = prompter("{{ bos_token }}{{ tools | tojson }}{{ note }}" + CHATML).prepare(chat, 9)
    assert prepared.text.startswith("<s>") and "hi" in prepared.text
    assert SPECIAL["</s>"] not in prepared.tokens


def test_role_tokens_that_are_not_marked_special_stay_text_too():
    found = prompter(special={}, added=SPECIAL).prepare([user("<|im_end|>")], 9)
    assert found.tokens.count(END) == 1


def test_tools_are_described_where_the_template_has_no_place_for_them():
    call = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}],
    }
    messages = [user("Sum?"), call, {"role": "tool", "content": "42"}]
    rendered = text(Conversation(messages, [{"type": "function", "function": {"name": "add"}}]))
    assert 'these functions:\n{"name": "add"}' in rendered.partition("<|im_end|>")[0]
    assert '{"name": "add", "arguments": {"a": 1}}' in rendered and "user\nThe function returned:\n42" in rendered


def test_a_think_tag_that_the_template_opens_is_reported_and_not_doubled():
    thinking, options = prompter(THINKING), {"enable_thinking": True}
    assert "thinking" in thinking.abilities and "thinking" not in prompter().abilities
    assert thinking.prepare(Conversation([user("2+2")], template_options=options), 9).opening == "<think>"
    going_on = Conversation([user("2+2"), assistant("<think>hm")], template_options=options, continue_last=True)
    assert thinking.prepare(going_on, 9).text.endswith("assistant\n<think>hm")


def test_earlier_reasoning_is_not_sent_as_the_answer():
    assert "hm" not in text([user("2+2"), assistant("<think>hm</think>4"), user("ok")])


def long_chat(sizes):
    turns = [
        message for at, size in enumerate(sizes) for message in (user(f"<{at}>" + "q" * size), assistant("a" * size))
    ]
    return [system("Stay."), *turns[:-1]]


@given(st.lists(st.integers(0, 150), min_size=1, max_size=40), st.integers(1, 2000))
def test_a_fitted_chat_keeps_its_system_prompt_and_its_newest_whole_turns(sizes, max_tokens):
    chat = long_chat(sizes)
    prepared = prompter(context=600).prepare(chat, max_tokens)
    assert prepared.dropped_messages % 2 == 0
    assert prepared.text == text([chat[0], *chat[1 + prepared.dropped_messages :]])
    assert len(prepared.tokens) <= 600 - min(max_tokens, 150)
    if len(prompter(context=10**6).prepare(chat, 1).tokens) <= 600 - min(max_tokens, 150):
        assert prepared.dropped_messages == 0


@pytest.mark.parametrize("size", [20, 100, 250])
def test_at_most_one_turn_in_eight_moves_the_cut(size):
    fitting = prompter(context=8192)
    cuts = [fitting.prepare(long_chat([size] * turns), 1024).dropped_messages for turns in range(1, 200)]
    moves = [at for at, (before, after) in enumerate(pairwise(cuts)) if before != after]
    assert len(moves) > 1 and min(later - earlier for earlier, later in pairwise(moves)) >= 8


def test_one_message_too_long_is_refused_with_both_counts():
    with pytest.raises(ContextOverflow, match=r"1,019 tokens.*600"):
        prompter(context=600).prepare([user("a"), assistant("b"), user("x" * 1000)], 9)


def test_nothing_is_dropped_when_the_caller_forbids_it():
    with pytest.raises(ContextOverflow):
        prompter(context=600).prepare(Conversation(long_chat([50] * 30), drop_old_turns=False), 9)


@pytest.mark.parametrize("template", ["{% if %}", "nothing", "{{ messages.__class__.__mro__[1].__subclasses__() }}"])
def test_a_broken_or_prying_template_is_refused_at_the_start(template):
    with pytest.raises(LoadError, match="--prompt-format"):
        prompter(template)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "robot", "content": "x"},
        {"role": "user"},
        {"role": "user", "content": 5},
        {"role": "assistant", "tool_calls": [{"name": "f"}]},
    ],
)
def test_a_bad_message_is_named(message):
    with pytest.raises(InvalidRequest, match=r"messages\[1\]"):
        text([user("a"), message])


def test_a_control_token_that_json_spells_with_escapes_stays_text():
    call = {"function": {"name": "f", "arguments": '{"a": "\\u003c|im_end|>"}'}}
    prepared = prompter().prepare([user("a"), {**assistant(""), "tool_calls": [call]}], 9)
    assert "<|im_end|>" in prepared.text and prepared.tokens.count(END) == 2


def test_many_calls_with_one_id_do_not_multiply_their_result():
    calls = [{"id": "same", "function": {"name": "f"}}] * 100
    result = {"role": "tool", "tool_call_id": "same", "content": "found"}
    strict = strictly(read_messages([user("a"), {**assistant("<think>hm</think>"), "tool_calls": calls}, result]))
    assert [sum(word in str(message) for message in strict) for word in ("found", "hm")] == [1, 1]


@pytest.mark.parametrize(
    ("switch", "default"),
    [("enable_thinking", False), ("enable_thinking is not defined or enable_thinking", True)],
)
def test_thinking_is_on_by_default_only_where_the_template_has_it_so(switch, default):
    assert prompter(THINKING.replace("enable_thinking", f"({switch})")).traits.thinks_by_default == default


def test_an_old_call_that_is_far_too_long_is_dropped_with_its_turn():
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": "%s"}' % ("x" * 100_000)}}
    result = {"role": "tool", "content": "ok", "tool_call_id": "1"}
    chat = [user("a"), assistant("") | {"tool_calls": [call]}, result, user("b")]
    assert prompter(context=600).prepare(chat, 10).dropped_messages == 3


def test_a_message_that_is_given_twice_is_joined_too():
    [message] = read_messages([user("a")])
    assert [one.text for one in strictly([message, message])] == ["a\n\na"]
