"""The API, through the official client. Its response classes are generated from OpenAI's spec, and here are strict."""

import json
import socket
import time

import httpx2
import jsonschema
import openai
import pytest
from huggingface_hub import InferenceClient
from prometheus_client.parser import text_string_to_metric_families

from chatspace import Engine, limits
from tests.fakes import THINKING, assistant, puppet, until, user
from tests.servers import idle, serving_app

WEATHER = {
    "type": "object",
    "properties": {"hot": {"$ref": "#/$defs/flag"}},
    "required": ["hot"],
    "$defs": {"flag": {"type": "boolean"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]


@pytest.fixture(scope="module")
def server():
    with serving_app(puppet(template=THINKING)) as server:
        yield server


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def client(server):
    return client_of(server)


def chat(client, text, **options):
    return client.chat.completions.create(model="any", messages=[user(text)], **options)


def streamed(client, text, **options):
    with client.chat.completions.stream(model="any", messages=[user(text)], **options) as stream:
        return stream.until_done().current_completion_snapshot


both_ways = pytest.mark.parametrize("ask", [chat, streamed])


def test_a_stream_ends_with_its_usage(client):
    chat(client, "say 🦙 hello")
    *chunks, last = chat(client, "say 🦙 hello", stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "🦙 hello"
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert (last.choices, last.usage.completion_tokens) == ([], 11)
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1


def test_newer_and_older_spellings_are_accepted(client, server):
    parts = [{"type": "text", "text": "say abc"}, {"type": "text", "text": "END"}]
    messages = [{"role": "developer", "content": "Rules."}, {"role": "user", "content": parts}]
    options = {"model": "any", "messages": messages, "tools": None, "store": False}
    assert client.chat.completions.create(**options, stop="END").choices[0].message.content == "abc"
    choice = client.chat.completions.create(**options, max_completion_tokens=2).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("ab", "length")
    assert server.service.engine.backend.seen.startswith("<|im_start|>system\nRules.")


@both_ways
def test_several_seeded_choices_differ_and_repeat(client, ask):
    def texts():
        return [
            choice.message.content for choice in ask(client, "hi", n=3, seed=1, temperature=9, max_tokens=30).choices
        ]

    assert texts() == texts() and len(set(texts())) == 3


@both_ways
def test_log_probabilities(client, ask):
    entries = ask(client, "say é!", logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "é!"
    assert [(top.token, round(top.logprob)) for top in entries[2].top_logprobs] == [("!", 0), ("Z", -17)]


def test_log_probabilities_are_the_models_own(client):
    [entry] = chat(client, "say a", logprobs=True, logit_bias={"90": 100}, max_tokens=1).choices[0].logprobs.content
    assert (entry.token, round(entry.logprob)) == ("Z", -17)


def test_bias_and_extras_reach_the_sampler(client):
    extras = {"top_k": 1, "min_p": 0.1, "repetition_penalty": 1.1}
    assert (
        chat(client, "hi", logit_bias={"65": 100}, max_tokens=3, extra_body=extras).choices[0].message.content == "AAA"
    )


@both_ways
def test_reasoning_comes_apart_even_when_the_template_opens_it(client, ask):
    thinking = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    message = ask(client, "say hm</think>4", **thinking).choices[0].message
    assert (message.reasoning_content, message.content) == ("hm", "4")
    message = ask(client, "say hm, so", **thinking).choices[0].message
    assert (message.reasoning_content, message.content) == ("hm, so", "")


def test_a_schema_binds_the_answer_and_leaves_the_reasoning_free(client):
    options = {"response_format": {"type": "json_object"}, "reasoning_effort": "low"}
    message = chat(client, 'say hm</think>{"a": 1}', **options).choices[0].message
    assert (message.reasoning_content, message.content) == ("hm", '{"a": 1}')


def test_a_schema_binds_however_the_client_spells_it(server, client):
    hub = InferenceClient(base_url=f"{server.url}/v1", api_key="unused")
    only = {"const": {"hot": True}}
    replies = [
        hub.chat_completion([user("say {}")], **schema(only)),
        chat(client, "say {}", response_format={"type": "json_object", "schema": only, "json_schema": None}),
    ]
    assert [json.loads(reply.choices[0].message.content) for reply in replies] == [{"hot": True}] * 2


def test_a_route_that_we_lack_is_named_with_those_to_use(client):
    with pytest.raises(openai.NotFoundError, match=r"no /v1/embeddings.*/v1/chat/completions"):
        client.embeddings.create(model="any", input="hi")


@both_ways
def test_a_tool_call_is_parsed(client, ask):
    call = '<tool_call>{"name": "weather", "arguments": {"hot": true}}</tool_call>'
    choice = ask(client, f"say Let me see. {call}", tools=TOOLS).choices[0]
    [made] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
    assert (made.function.name, json.loads(made.function.arguments)) == ("weather", {"hot": True})
    assert ask(client, f"say {call}", tools=TOOLS, tool_choice="none").choices[0].message.content == call


@both_ways
def test_a_named_tool_is_enforced_and_its_result_is_taken_back(client, ask, server):
    message = (
        ask(client, "say no", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})
        .choices[0]
        .message
    )
    jsonschema.validate(json.loads(message.tool_calls[0].function.arguments), WEATHER)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "21 degrees"}
    answer = client.chat.completions.create(model="any", messages=[user("hi"), message, result], tools=TOOLS)
    assert "21 degrees" in answer.choices[0].message.content


def test_completions(client):
    done = client.completions.create(model="any", prompt=["def f(", "def g("], echo=True)
    assert [choice.text for choice in done.choices] == ["def f(n): pass", "def g(n): pass"]
    logprobs = client.completions.create(model="any", prompt=list(b"f("), logprobs=1, max_tokens=2).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["n", ")"], [0, 1])
    lax = openai.OpenAI(base_url=client.base_url, api_key="x")  # the spec forgets that a chunk may have no reason yet
    assert (
        "".join(chunk.choices[0].text for chunk in lax.completions.create(model="m", prompt="f(", stream=True))
        == "n): pass"
    )


def test_models(client):
    assert [model.id for model in client.models.list()] == ["test/puppet"] == [client.models.retrieve("test/puppet").id]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def schema(body):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": body}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"n": 9}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_token": 5}, "max_token"),
        ({"maxTokens": 5}, "maxTokens"),
        ({"temprature": 0}, "temprature"),
        ({"guided_json": WEATHER}, "guided_json"),
        ({"repeat_penalty": 1.2}, "repeat_penalty"),
        ({"tools": TOOLS, "tool_choice": "required", **schema(WEATHER)}, "response_format"),
        ({"messages": [user("a"), assistant("{")], "continue_final_message": True, **schema({})}, "response_format"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"stop": "a" * 300}, "stop"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"audio": {"voice": "a"}}, "audio"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"messages": []}, "messages"),
        ({"messages": [{**user("a"), "images": ["AAAA"]}]}, "messages[0].images"),
        ({"logit_bias": dict.fromkeys(range(9000), "x")}, "logit_bias"),
        ({"messages": [user("a")] * 2001}, "messages"),
        ({"messages": [user("a" * 2_000_001)]}, "messages"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]}, "messages[0].content"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": WEATHER}}}, "response_format"),
        ({"response_format": {"type": "text", "schema": WEATHER}}, "response_format"),
        ({"response_format": {"type": "json_object", "value": "{}"}}, "response_format"),
        ({"response_format": {"type": "json_object", "value": WEATHER, "schema": {}}}, "response_format"),
        (schema(nested(60)), "response_format"),
        (schema({"enum": list(range(200_000))}), "response_format"),
        (schema({"type": "string", "pattern": "("}), "response_format"),
        (schema({"$ref": "http://127.0.0.1:1/elsewhere.json"}), "response_format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_a_400_that_names_the_field(client, fields, param, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, "hi", extra_body=fields, stream=stream)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 32000},
        {"max_tokens": -1, "top_k": -1, "seed": -1},
        {"max_completion_tokens": 10**9},
        {"verbosity": "low", "prompt_cache_options": {"mode": "implicit"}, "chat_id": "c", "tool_ids": ["t"]},
        {"ignore_eos": False, "repeat_penalty": 1.0, "stop": "", "user_id": 5},
    ],
)
def test_what_clients_send_by_habit_is_accepted(client, fields):
    choice = chat(client, "say " + "x" * 1100, extra_body={"max_tokens": 2000, **fields}).choices[0]
    assert (len(choice.message.content), choice.finish_reason) == (1100, "stop")


@both_ways
def test_a_forced_call_is_whole_whatever_the_stop_strings(client, ask):
    [call] = ask(client, "say no", tools=TOOLS[:1], tool_choice="required", stop=["}"]).choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)


@pytest.mark.parametrize("script", ['{"name": "weather", "arguments": {"hot": true}}', '{"hot": true}'])
def test_beside_a_schema_the_model_may_still_call_a_tool(client, script):
    message = chat(client, f"say {script}", tools=TOOLS, **schema(WEATHER)).choices[0].message
    assert (message.tool_calls[0].function.arguments if "name" in script else message.content) == '{"hot": true}'


def test_a_tool_call_streams_as_it_is_written(client, server, monkeypatch):
    monkeypatch.setattr(server.service.engine.backend, "before_step", lambda _: time.sleep(0.004))
    script = f'<tool_call>{{"name": "weather", "arguments": {{"hot": "{"a" * 150}"}}}}</tool_call>'
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": {"hot": {}}}}}]
    deltas = [chunk.choices[0].delta for chunk in chat(client, f"say {script}", tools=tools, stream=True)]
    first, *rest = [delta.tool_calls[0] for delta in deltas if delta.tool_calls]
    assert (first.function.name, len(rest) > 1, {call.id for call in rest}) == ("weather", True, {None})
    assert json.loads("".join(call.function.arguments for call in [first, *rest])) == {"hot": "a" * 150}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("begun", [assistant("<think>abc"), {**assistant(""), "reasoning_content": "abc"}])
def test_a_reply_that_is_continued_inside_its_reasoning_comes_apart(client, begun, stream):
    options = {"messages": [user("say abc def</think>answer"), begun], "extra_body": {"continue_final_message": True}}
    if stream:
        with client.chat.completions.stream(model="any", **options) as events:
            message = events.until_done().current_completion_snapshot.choices[0].message
    else:
        message = client.chat.completions.create(model="any", **options).choices[0].message
    assert (message.reasoning_content, message.content) == (" def", "answer")


@pytest.mark.parametrize(("victim", "guesser"), [({}, {}), ({"safety_identifier": "a"}, {"safety_identifier": "b"})])
def test_people_behind_one_service_cannot_guess_each_others_text(client, victim, guesser):
    chat(client, "My PIN is 4821", **victim)
    counts = {
        chat(client, f"My PIN is {guess}", **guesser).usage.prompt_tokens_details.cached_tokens
        for guess in (("4", "48", "9") if not guesser else ("4821",))
    }
    assert counts == {len("_user\n")}


def test_a_body_of_countless_values_is_refused_unparsed(server):
    for route in ("v1/chat/completions", "chatspace/start", "gradio_api/queue/join"):
        response = httpx2.post(f"{server.url}/{route}", content=b"[]," * 5_000_000)
        assert (response.status_code, "too many items" in response.text) == (413, True)


def test_a_chat_that_outgrows_the_context_is_refused_not_cut(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="any", messages=[user("x" * 300)] * 30)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("declared", [True, False])
def test_a_huge_body_is_a_413(server, declared):
    body = b" " * (limits.BODY_BYTES + 1)
    assert httpx2.post(f"{server.url}/v1/completions", content=body if declared else iter([body])).status_code == 413


def test_a_failing_model_is_an_error_and_the_server_goes_on(client):
    with pytest.raises(openai.InternalServerError, match="out of cheese"):
        chat(client, "fail")
    pieces = []
    with pytest.raises(openai.APIError, match="out of cheese"):
        pieces.extend(chunk.choices[0].delta.content for chunk in chat(client, "fail", stream=True))
    assert "".join(pieces) == "You said:"
    assert chat(client, "say ok").choices[0].message.content == "ok"


def raw_request(server, **fields):
    body = json.dumps({"messages": [user("count")], "max_tokens": 8000, **fields})
    connection = socket.create_connection(("127.0.0.1", server.settings.port))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_stops_the_model(server, stream):
    with raw_request(server, stream=stream):
        until(lambda: server.service.engine._scheduler.requests)
    assert until(lambda: idle(server), 10)


@pytest.mark.slow
def test_a_client_that_stops_reading_holds_no_slot(server):
    with raw_request(server, stream=True, messages=[user("say " + "x" * 3000)], logprobs=True, top_logprobs=20, n=8):
        until(lambda: server.service.open_replies)
        assert until(lambda: idle(server), 120)


def test_past_the_queue_limit_a_visitor_gets_429_and_others_get_in(server, client, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_REPLIES_PER_VISITOR", 2)
    with chat(client, "count", stream=True), chat(client, "count", stream=True):
        with pytest.raises(openai.RateLimitError) as caught:
            chat(client, "hi")
        assert caught.value.response.headers["retry-after"] == "5"
        assert chat(client, "say ok", user="another").choices[0].message.content == "ok"


def test_the_cache_is_kept_apart_by_credential_and_key(client):
    def cached(client, **options):
        return chat(client, "a secret of mine", **options).usage.prompt_tokens_details.cached_tokens

    assert cached(client) < cached(client)
    assert cached(client, prompt_cache_key="k") == cached(client.with_options(api_key="other")) == len("_user\n")


def test_metrics_count_requests_and_tokens(server, client):
    def read():
        families = text_string_to_metric_families(httpx2.get(f"{server.url}/metrics").text)
        return {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }

    until(lambda: idle(server))
    before = read()
    chat(client, "say abc")
    grown = {key: value - before.get(key, 0) for key, value in read().items()}
    assert grown["chatspace_requests_total", "stop"] == grown["chatspace_first_token_seconds_count",] == 1
    assert grown["chatspace_completion_tokens_total",] == 4


def test_a_plug_in_is_served_and_what_it_lacks_is_refused():
    class Shouter(Engine):
        def stream(self, prompt, sampling=None, *, visitor=None):
            yield prompt.messages[-1]["content"].upper()

    with serving_app(Shouter()) as server:
        assert streamed(client_of(server), "hi").choices[0].message.content == "HI"
        with pytest.raises(openai.BadRequestError, match="response_format"):
            chat(client_of(server), "hi", response_format={"type": "json_object"})
