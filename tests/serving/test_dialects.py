"""/v1/responses and /v1/messages, through the official clients, which here check each field's type."""

import asyncio
import base64
import json

import anthropic
import httpx2
import openai
import pytest
from pydantic import BaseModel

from chatspace import Engine, Reply, ToolCall, limits
from engines.parsing.parser import Parsed
from tests.fakes import THINKING, Seer, data_url, picture_file, puppet, until, user
from tests.servers import idle, serving_app

PARAMETERS = {"type": "object", "properties": {"hot": {"type": "boolean"}}, "required": ["hot"]}
FUNCTION = {"type": "function", "name": "weather", "parameters": PARAMETERS, "strict": False}
TOOL = {"name": "weather", "input_schema": PARAMETERS}
CALL = '<tool_call>{"name": "weather", "arguments": {"hot": true}}</tool_call>'
OPTIONS = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}


class Weather(BaseModel):
    hot: bool


class Clients:
    def __init__(self, server, streamed=False):
        self.server, self._streamed = server, streamed
        self.openai = openai.OpenAI(base_url=f"{server.url}/v1", **OPTIONS)
        self.anthropic = anthropic.Anthropic(base_url=server.url, **OPTIONS)

    def respond(self, given, **options):
        if not self._streamed:
            return self.openai.responses.create(model="any", input=given, **options)
        with self.openai.responses.stream(model="any", input=given, **options) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
        assert [e.item.id for e in events if e.type == "response.output_item.done"] == [i.id for i in response.output]
        return response

    def message(self, given, **options):
        messages = [user(given)] if isinstance(given, str) else given
        options = {"model": "any", "max_tokens": 300, "messages": messages, **options}
        if not self._streamed:
            return self.anthropic.messages.create(**options)
        with self.anthropic.messages.stream(**options) as stream:
            return stream.get_final_message()

    @property
    def prompt(self):
        return self.server.service.engine.backend.seen


@pytest.fixture(scope="module")
def server():
    with serving_app(puppet(template=THINKING), api_key="key") as server:
        yield server


@pytest.fixture(params=["whole", "streamed"])
def both(server, request):
    return Clients(server, request.param == "streamed")


@pytest.fixture
def clients(server):
    return Clients(server)


def test_a_response_has_reasoning_words_and_calls_and_can_be_sent_back(both):
    asked = [user(f"say hm</think>Looking. {CALL}")]
    response = both.respond(asked, tools=[FUNCTION], reasoning={"effort": "low"}, instructions="Rules.")
    thought, _, call = response.output
    assert (thought.content[0].text, response.output_text, response.status) == ("hm", "Looking.", "completed")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"hot": True})
    assert response.usage.output_tokens_details.reasoning_tokens == 2
    assert both.prompt.startswith("<|im_start|>system\nRules.")
    earlier = [item.model_dump(exclude_none=True) for item in response.output]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "31 degrees"}
    assert "31 degrees" in both.respond([*asked, *earlier, result], tools=[FUNCTION]).output_text
    assert 'assistant\nLooking.\n{"name": "weather", "arguments": {"hot": true}}<|im_end|>' in both.prompt


def test_a_message_has_thinking_words_and_calls_and_can_be_sent_back(both):
    asked = [user(f"say hm</think>Looking. {CALL}{CALL}")]
    system = [
        {"type": "text", "text": "One.", "cache_control": {"type": "ephemeral"}},
        {"type": "text", "text": "Two."},
    ]
    message = both.message(asked, tools=[TOOL], thinking={"type": "adaptive"}, system=system)
    thought, words, call, second = message.content
    assert (thought.thinking, words.text, message.stop_reason) == ("hm", "Looking.", "tool_use")
    assert (call.name, call.input, second.input) == ("weather", {"hot": True}, {"hot": True}) and call.id != second.id
    assert both.prompt.startswith("<|im_start|>system\nOne.\n\nTwo.")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "no signal", "is_error": True}
    answer = both.message([*asked, {"role": "assistant", "content": message.content}, user([result])], tools=[TOOL])
    assert answer.content[0].text.endswith("Error: no signal") and answer.stop_reason == "end_turn"
    assert 'assistant\nLooking.\n{"name": "weather", "arguments": {"hot": true}}\n{"name"' in both.prompt


def test_each_ending_has_its_name(both):
    cut = both.respond("say abcdef", max_output_tokens=3)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("abc", "incomplete", "max_output_tokens")
    assert both.message("say abcdef", max_tokens=3).stop_reason == "max_tokens"
    stopped = both.message("say abcdef", stop_sequences=["x", "de"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("abc", "stop_sequence", "de")


def test_a_last_message_from_the_assistant_is_gone_on_with(clients):
    assert clients.message([user("say abcdef"), {"role": "assistant", "content": "abc"}]).content[0].text == "def"


def test_structured_output_and_a_demanded_tool_are_enforced(clients):
    wrong = 'say {"hot": 7}'
    response = clients.openai.responses.parse(model="any", input=wrong, text_format=Weather)
    message = clients.anthropic.messages.parse(
        model="any", max_tokens=99, messages=[user(wrong)], output_format=Weather
    )
    assert isinstance(response.output_parsed, Weather) and isinstance(message.parsed_output, Weather)
    [call] = clients.respond("say no", tools=[FUNCTION], tool_choice={"type": "function", "name": "weather"}).output
    [use] = clients.message("say no", tools=[TOOL], tool_choice={"type": "any"}).content
    assert json.loads(call.arguments).keys() == use.input.keys() == {"hot"}
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(clients.message(f"say {CALL}{CALL}", tools=[TOOL], tool_choice=single).content) == 1


def test_tokens_are_counted_as_they_are_billed_and_also_past_the_context(clients):
    asked = {"model": "any", "messages": [user("say hi")], "system": "Rules.", "tools": [TOOL]}
    clients.anthropic.messages.create(**asked, max_tokens=9)
    usage = clients.anthropic.messages.create(**asked, max_tokens=9).usage
    counted = clients.anthropic.messages.count_tokens(**asked).input_tokens
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, counted - 1)
    longer = asked | {"messages": [user("say hi" + "!" * 9000)]}
    assert clients.anthropic.messages.count_tokens(**longer).input_tokens == counted + 9000


def test_pictures_are_seen_also_in_a_tools_result():
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(picture_file("blue")).decode()}
    image = {"type": "image", "source": source}
    with serving_app(Seer()) as server:
        clients = Clients(server)
        parts = [{"type": "input_text", "text": "a "}, {"type": "input_image", "image_url": data_url(picture_file())}]
        assert clients.respond([user(parts)]).output_text == "a <red 40x30>"
        used = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
        assert clients.message([user([image]), used, user([result])]).content[0].text == "<blue 40x30> | <blue 40x30>"
        with pytest.raises(openai.BadRequestError, match=r"input\[0\]\.content\[0\]"):
            clients.respond([user([{"type": "input_image", "image_url": f"{server.url}/a.png"}])], instructions="Hi.")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: this server stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, r"input\[0\].*stores nothing"),
        ({"input": [user([{"type": "input_file", "file_id": "f"}])]}, r"input\[0\]\.content\[0\]: this input_file"),
        ({"input": [user([{"type": "input_image", "image_url": "data:"}])]}, "can't see"),
        ({"input": [user("x")] * (limits.MESSAGES + 1)}, "limit"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\]: this web_search"),
        ({"tools": [{"type": "function", "name": "a b"}]}, r"tools\[0\]\.name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"top_logprobs": 2}, "chat/completions"),
        ({"instuctions": "x"}, "Did you mean instructions"),
    ],
)
def test_what_a_response_cannot_honour_is_refused_by_name(clients, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        clients.respond("hi", extra_body=fields)


def test_a_long_input_is_refused_unless_truncation_is_asked_for(clients):
    chat = [user("x" * 9000), {"role": "assistant", "content": "ok"}, user("say hi")]
    with pytest.raises(openai.BadRequestError, match="too long") as refusal:
        clients.respond(chat)
    assert refusal.value.code == "context_length_exceeded"
    assert clients.respond(chat, truncation="auto").output_text == "hi"


@pytest.mark.parametrize(
    ("path", "fields", "key", "status", "kind", "words"),
    [
        ("", {}, "wrong", 401, "authentication_error", "isn't right"),
        ("", {"messages": [user("x" * limits.BODY_BYTES)]}, "key", 413, "request_too_large", "16 MB"),
        ("", {"messages": []}, "key", 400, "invalid_request_error", "messages"),
        ("", {"messages": [user([{"type": "document"}])]}, "key", 400, "invalid_request_error", "this document"),
        ("", {"tools": [{"type": "bash_20250124"}]}, "key", 400, "invalid_request_error", "tools[0]: this bash"),
        ("", {"mcp_servers": [{"name": "a"}]}, "key", 400, "invalid_request_error", "mcp_servers"),
        ("", {"messages": [user("fail")]}, "key", 500, "api_error", "fail"),
        ("/batches", {}, "key", 404, "not_found_error", "/v1/messages/batches"),
    ],
    ids=range(8),
)
def test_anthropics_errors_have_its_shape_at_the_gate_too(server, path, fields, key, status, kind, words):
    body = {"messages": [user("hi")], **fields}
    answer = httpx2.post(f"{server.url}/v1/messages{path}", json=body, headers={"x-api-key": key})
    assert (answer.status_code, answer.json()["type"], answer.json()["error"]["type"]) == (status, "error", kind)
    assert words in answer.json()["error"]["message"]


def test_a_failure_in_a_stream_is_raised_and_leaving_stops_the_model(server):
    clients = Clients(server, streamed=True)
    with pytest.raises(openai.APIError, match="fail"):
        clients.respond("fail")
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        clients.message("fail")
    with clients.anthropic.messages.stream(model="any", max_tokens=8000, messages=[user("count")]) as stream:
        next(iter(stream.text_stream))
    until(lambda: idle(server), 5)


def test_callers_with_different_ids_share_no_cache(clients):
    def cached(user_id):
        return clients.message("say my secret " * 9, metadata={"user_id": user_id}).usage.cache_read_input_tokens

    assert cached("a") < 20 and cached("b") < 20 and cached("a") > 100


class Interleaving(Engine):
    """As some servers do, it writes two calls at once."""

    supports = Engine.supports | {"tools"}

    async def astream(self, *_, **__):
        for length in range(0, 14, 4):
            calls = tuple(ToolCall("weather", '{"hot": true}'[:length], name) for name in "ab")
            yield Reply(parsed=Parsed(tool_calls=calls))
            await asyncio.sleep(0.01)
        calls = tuple(ToolCall("weather", '{"hot": true}', name) for name in "ab")
        yield Reply(parsed=Parsed(tool_calls=calls), finish_reason="stop")

    def stream(self, *_, **__):
        raise NotImplementedError


def test_calls_that_grow_together_are_streamed_one_after_the_other():
    with serving_app(Interleaving()) as server:
        clients = Clients(server, streamed=True)
        uses = clients.message("hi", tools=[TOOL]).content
        assert [(use.id, use.input) for use in uses] == [("a", {"hot": True}), ("b", {"hot": True})]
        with pytest.raises(anthropic.BadRequestError, match="can't count"):
            clients.anthropic.messages.count_tokens(model="any", messages=[user("hi")])
