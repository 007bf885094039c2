"""What llama.cpp's real templates write for a reply is read back as the same parts."""

import json
import os
import random
from dataclasses import replace

import pytest

from engines.contract import Conversation
from engines.errors import InvalidRequest, LoadError
from engines.messages import read_messages
from engines.options import EngineOptions
from engines.parsing.forms import opening_of
from engines.prompting.prompter import Prompter
from engines.prompting.reshaping import strictly
from tests.fakes import CHATML, VOCABULARY, Puppet, assistant, engine_on, user
from tests.prompting.test_parsing import calls_in, in_pieces

pytestmark = pytest.mark.slow

TYPES = {"city": "string", "code": "string", "days": "integer", "exact": "boolean", "more": "object"}
PARAMETERS = {"type": "object", "properties": {k: {"type": v, "description": k} for k, v in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "d", "parameters": PARAMETERS}}]
ARGUMENTS = {"city": "São Paulo, <b> 🦙", "code": "007", "days": 3, "exact": False, "more": {"at": [1.5, "x", None]}}
CALL = {"id": "abcdefgh1", "type": "function", "function": {"name": "get_weather", "arguments": json.dumps(ARGUMENTS)}}
THOUGHT = "It may rain.\nBetter ask."


@pytest.fixture(scope="module")
def prompters(llama_models):
    found = {}
    for path in sorted((llama_models / "templates").glob("*.jinja")):
        try:
            vocabulary = replace(VOCABULARY, template=path.read_text(encoding="utf-8"))
            found[path.stem] = Prompter(vocabulary, 10**6, 261, EngineOptions())
        except LoadError:
            continue
    return found


def round_trips(prompter, reply, tools=()):
    """What is read back, under several ways to cut the text. Nothing if the template can't write the reply."""
    options = {"enable_thinking": True, "reasoning_effort": "high"}
    chat = Conversation([user("The question")], tools, options)
    prepared, messages = prompter.prepare(chat, 9), read_messages([user("The question"), reply])
    try:
        whole = prompter.template.render(strictly(messages), tools, options, ask=False)
    except InvalidRequest:
        return "", []
    asked, whole = (text.rpartition("The question")[2] for text in (prepared.text, whole))
    written = whole[len(os.path.commonprefix([asked.removesuffix(prepared.opening), whole])) :]
    if prepared.opening and written.lstrip().startswith(prepared.opening.strip()):
        written = written.lstrip().removeprefix(prepared.opening.strip())
    elif prepared.opening:  # it leaves earlier reasoning out, or its opening marker, which a model would have closed
        close = prepared.start.form.close
        written = written if close in written else close + written
    rng = random.Random(0)
    cuts = [0, *sorted(rng.sample(range(len(written)), len(written) // 4)), len(written)]
    ways = [[written], written, [written[start:end] for start, end in zip(cuts, cuts[1:])]]  # noqa: B905, RUF007
    return written, [in_pieces(way, parser=prompter.parser_for(prepared, chat))[-1] for way in ways]


def test_calls_and_the_reasoning_before_them(prompters):
    read_back, unclaimed, wrong = [], [], {}
    for name, prompter in prompters.items():
        written, results = round_trips(
            prompter, {**assistant(""), "reasoning_content": THOUGHT, "tool_calls": [CALL]}, TOOLS
        )
        if "007" not in written:
            continue
        expected = (THOUGHT if THOUGHT in written else "", [("get_weather", ARGUMENTS)])
        if all((result.reasoning, calls_in(result)) == expected for result in results):
            read_back.append(name)
        elif "tools" in prompter.abilities:
            wrong[name] = results[0]
        else:
            unclaimed.append(name)
    assert (wrong, unclaimed, len(read_back)) == ({}, ["MiniMax-M3"], 59)


def test_reasoning_and_an_answer(prompters):
    read_back, wrong = [], {}
    for name, prompter in prompters.items():
        written, results = round_trips(prompter, {**assistant("The answer."), "reasoning_content": THOUGHT})
        if THOUGHT in written and "ASR" not in name:  # that one puts a transcript's language there
            if all(result.reasoning == THOUGHT and result.answer.startswith("The answer.") for result in results):
                read_back.append(name)
            else:
                wrong[name] = results[0]
    assert (wrong, len(read_back)) == ({}, 34)


def test_an_earlier_call_and_its_result_reach_every_prompt(prompters):
    result = {"role": "tool", "tool_call_id": CALL["id"], "content": "It rains"}
    chat = Conversation([user("Q"), {**assistant(""), "tool_calls": [CALL]}, result], TOOLS)
    texts = {
        name: prompter.prepare(chat, 9).text
        for name, prompter in prompters.items()
        if "tts" not in name and "ASR" not in name
    }
    assert [name for name, text in texts.items() if not ("007" in text and "It rains" in text)] == []
    assert '<|tool_call|>[{"name": "get_weather"' in texts["ibm-granite-granite-3.3-2B-Instruct"]


def test_a_reply_is_continued_in_its_own_models_markers(prompters):
    def ending(name, reply):
        return prompters[name].prepare(Conversation([user("Q"), reply], continue_last=True), 9).text

    thinking, answering = assistant("<think>hm"), assistant("<think>hm</think>So")
    assert ending("Qwen-Qwen3-0.6B", answering).endswith("assistant\n<think>\nhm\n</think>\n\nSo")
    assert ending("openai-gpt-oss-120b", thinking).endswith("assistant<|channel|>analysis<|message|>hm")
    assert ending("openai-gpt-oss-120b", answering).endswith("hm<|end|><|start|>assistant<|channel|>final<|message|>So")
    assert opening_of(ending("Qwen3.5-4B", assistant(""))) == "<think>\n"


RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "«ponder»", "close": "«/ponder»"},
        "tool_calls": {
            "open_pattern": r"«do (?P<name>\w+)»",
            "close": "«/do»",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


@pytest.mark.parametrize(
    ("script", "parts"),
    [
        ('«ponder»hm«/ponder»Wait.«do get_weather»{"days": 3}«/do»', ("hm", "Wait.", [("get_weather", {"days": 3})])),
        ("«do get_weather»{oops«/do» then", ("", "{oops", [])),
    ],
)
def test_a_models_own_response_template_is_used(script, parts):
    backend = Puppet()
    backend.vocabulary = replace(VOCABULARY, template=CHATML, response_template=RESPONSE_TEMPLATE)
    reply = engine_on(backend).generate(Conversation([user(f"say {script}")], TOOLS))
    assert (reply.reasoning, reply.answer[: len(parts[1])], calls_in(reply)) == parts
