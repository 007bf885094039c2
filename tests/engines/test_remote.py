"""The openai engine, against stand-ins. test_every_engine.py runs it against a real server."""

import contextlib
import json

import httpx2
import pytest

import chatspace
from chatspace import ChatspaceError, Conversation, InvalidRequest, Sampling, ToolCall, Visitor
from engines import Registry, list_models
from engines.backends.remote import connection
from engines.backends.remote import engine as remote
from engines.backends.remote.servers import key_for
from engines.errors import Busy
from tests.engines.stand_in_servers import KEY, Server
from tests.fakes import assistant, image_part, picture_file, system, until, user
from tests.servers import serving_app
from tests.stand_in_hub import serving

pytestmark = pytest.mark.slow

KINDS = ["other", "openai", "llama-server", "vllm", "sglang", "ollama"]
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
ANN, BOB = Visitor("192.0.2.7", "ann"), Visitor("192.0.2.7", "bob")


@pytest.fixture(scope="module")
def servers():
    with contextlib.ExitStack() as stack:
        started = {kind: Server(kind) for kind in KINDS}
        for server in started.values():
            server.url = stack.enter_context(serving(server.app)) + "/v1"
        yield started


@pytest.fixture
def connect(servers, monkeypatch):
    monkeypatch.setenv("CHATSPACE_BASE_URL_KEY", KEY)
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 1.5)
    monkeypatch.setattr(remote, "SECONDS_BETWEEN_TRIES", (0.01, 0.01))
    return lambda kind="other", **options: (chatspace.load(base_url=servers[kind].url, **options), servers[kind])


@pytest.mark.parametrize("kind", KINDS)
def test_a_servers_structure_is_passed_on(connect, kind):
    engine, server = connect(kind)
    reply = engine.generate(Conversation([user("hi")], TOOLS), visitor=ANN)
    assert (reply, reply.reasoning, reply.answer) == ("so far", "hm", "so far")
    assert reply.tool_calls == (ToolCall("f", '{"a": 1}', "call_1"),) and reply.completion_tokens == 9
    assert server.body["tools"] == TOOLS and "192.0.2.7" not in json.dumps(server.body)
    assert server.headers["authorization"] == f"Bearer {KEY}"


def test_a_providers_key_goes_to_that_provider_alone(servers, monkeypatch, tmp_path):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "openais")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: openais")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    (tmp_path / "token").write_text("hf_login")
    chatspace.load(base_url=servers["other"].url).generate([user("hi")])
    assert "authorization" not in servers["other"].headers and "openais" not in str(servers["other"].headers)
    assert key_for("https://api.openai.com/v1")[0] == "openais"
    assert key_for("https://router.huggingface.co/v1")[0] == "hf_login"
    for url in (
        "http://api.openai.com",
        "https://api.openai.com.example",
        "https://api.openai.com@a.example",
        "https://a.hf.space",
    ):
        assert key_for(url)[0] == ""


def test_only_what_somebody_set_is_sent_under_the_names_that_the_server_takes(connect):
    engine, server = connect("openai")
    engine.generate([user("hi")])
    assert server.body.keys() == {"model", "messages", "stream", "stream_options"}
    with serving_app(engine) as app:
        asked = {
            "messages": [user("hi")],
            "max_tokens": 50,
            "reasoning_effort": "low",
            "tools": TOOLS,
            "tool_choice": "required",
        }
        for tries in (3, 1):
            server.bodies.clear()
            assert httpx2.post(f"{app.url}/v1/chat/completions", json=asked).json()["choices"][0]["message"][
                "tool_calls"
            ]
            assert len(server.bodies) == tries
    sent = [server.body[name] for name in ("max_completion_tokens", "reasoning_effort", "tool_choice")]
    assert sent == [50, "low", "required"]


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        ("llama-server", {"top_k": 0, "min_p": 0, "repeat_penalty": 1.1, "temperature": 0.7}),
        ("vllm", {"top_k": 0, "min_p": 0, "repetition_penalty": 1.1}),
        ("sglang", {"top_k": -1, "min_p": 0}),
        ("ollama", {"options": {"top_k": 0, "min_p": 0, "repeat_penalty": 1.1, "temperature": 0.7}}),
    ],
)
def test_a_setting_that_is_turned_off_is_sent_too(connect, kind, sent):
    engine, server = connect(kind, temperature=0.7)
    engine.generate([user("hi")], Sampling(top_k=0, min_p=0, repetition_penalty=1.1))
    assert {name: server.body[name] for name in sent} == sent


def test_a_length_that_the_server_refuses_is_left_to_it(connect):
    engine, server = connect("vllm")
    reply = engine.generate([user("a"), assistant("b"), user("hi")], Sampling(max_tokens=16384))
    assert (reply.dropped_messages, "max_tokens" in server.body) == (0, False)


@pytest.mark.parametrize("kind", ["other", "llama-server", "sglang", "ollama"])
def test_old_turns_are_left_out_when_the_server_finds_a_chat_too_long(connect, kind):
    (engine, server), chat = connect(kind), [system("Stay."), *[user("q"), assistant("a")] * 7, user("last")]
    assert engine.generate(chat).dropped_messages == 8
    assert [message["content"] for message in server.body["messages"]] == ["Stay.", *"qaqaqa", "last"]
    with pytest.raises(chatspace.ContextOverflow):
        engine.generate(Conversation(chat, drop_old_turns=False))


def test_a_full_cache_is_a_busy_server_and_costs_no_history(connect):
    (engine, server), chat = connect("llama-server"), [user("q"), assistant("a"), user("last")]
    server.full_for = 2
    assert engine.generate(chat).dropped_messages == 0 and server.body["messages"] == chat
    server.full_for = 3
    with pytest.raises(Busy):
        engine.generate(chat)


def test_a_chat_goes_on_after_a_reply_that_never_began(connect):
    engine, server = connect()
    engine.generate([user("one"), assistant("<think>hm"), user("two")])
    assert server.body["messages"] == [user("one\n\ntwo")]


@pytest.mark.parametrize("kind", ["vllm", "sglang", "other"])
def test_each_visitor_has_a_cache_salt_and_each_chat_of_an_anonymous_one(connect, kind):
    (engine, server), anyone = connect(kind), Visitor("1", "a service", anonymous=True)

    def salt(visitor, *messages):
        engine.generate(list(messages or [user("hi")]), visitor=visitor)
        return server.body["cache_salt"]

    assert salt(ANN) == salt(ANN, user("another")) != salt(BOB)
    assert salt(anyone) != (last := salt(anyone)) == salt(anyone, user("hi"), assistant("so far"), user("more"))
    assert salt(anyone, user("a guess"), assistant("so far"), user("more")) != last


def test_on_llama_server_only_a_visitors_own_chat_may_use_the_cache(connect):
    (engine, server), second = connect("llama-server"), [user("hi"), assistant("so far"), user("more")]
    for chat, visitor, may in [(second[:1], ANN, False), (second, ANN, True), (second, BOB, False)]:
        assert engine.generate(chat, visitor=visitor).cached_tokens == 0
        assert server.body["cache_prompt"] is may


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_is_continued_where_the_server_can(connect, kind):
    engine, server = connect(kind)
    chat = Conversation([user("hi"), assistant("say on")], continue_last=True)
    if kind in ("llama-server", "vllm", "sglang"):
        assert "continue" in engine.supports and engine.generate(chat).answer == "on"
        assert server.body["continue_final_message"] and server.body["messages"][-1] == assistant("say on")
    else:
        with pytest.raises(InvalidRequest, match="can't continue"):
            engine.generate(chat)


def test_reasoning_that_is_only_closed_is_split_off(connect):
    reply = connect()[0].generate([user("say hm, so </th ink> four")])
    assert (reply.reasoning, reply.answer) == ("hm,so", "four")
    chat = Conversation([user("say hm, so </think> four")], template_options={"enable_thinking": True})
    replies = list(connect("vllm")[0].stream(chat))
    assert {reply.answer for reply in replies} == {"", "four"} and replies[-1].reasoning == "hm,so"


@pytest.mark.parametrize("kind", ["llama-server", "vllm"])
def test_a_completions_log_probabilities_are_passed_on(connect, kind):
    engine, server = connect(kind)
    [token] = engine.generate("One, two,", Sampling(logprobs=True, top_logprobs=1)).logprobs
    assert (token.text, token.logprob, len(token.top), server.body["logprobs"]) == (" three", -0.5, 1, 1)


def test_stopping_closes_the_upstream_request(connect):
    engine, server = connect()
    stream = engine.stream([user("hang")])
    next(reply for reply in stream if "so far" in reply)
    assert not server.closed
    stream.close()
    assert until(lambda: server.closed, 1)


@pytest.mark.parametrize(
    ("order", "words"),
    [
        ("cut", "cut the reply short"),
        ("hang", "timed out"),
        ("error", "on fire"),
        ("end abort", "broke the reply off"),
        ("end error", "failed in the middle"),
        ("end content_filter", "content filter"),
        ("end insufficient_system_resource", "insufficient_system_resource"),
    ],
)
def test_a_broken_stream_is_an_error_after_the_text_so_far(connect, order, words):
    replies = []
    with pytest.raises(ChatspaceError, match=words):
        replies.extend(connect()[0].stream([user(order)]))
    assert replies[-1] == "so far" and not replies[-1].finish_reason


@pytest.mark.parametrize(
    ("order", "words"),
    [
        (400, "refused the request"),
        (401, "key"),
        (429, "busy"),
        (500, "failed"),
        ("page", "502 Bad Gateway$"),
        ("say", "empty reply"),
    ],
)
def test_an_error_is_worded_and_never_shows_the_key(connect, order, words):
    with pytest.raises(ChatspaceError, match=words) as caught:
        connect()[0].generate([user(str(order))])
    assert KEY not in str(caught.value)


def test_a_server_that_ignores_a_schema_or_a_forced_tool_is_not_believed(connect):
    engine, server = connect()
    with pytest.raises(ChatspaceError, match="ignored response_format"):
        engine.generate([user("say words")], Sampling(response_format={"type": "json_object"}, stop=","))
    assert "stop" not in server.body
    with pytest.raises(ChatspaceError, match="ignored tool_choice"):
        engine.generate(Conversation([user("say words")], TOOLS, tool_choice="g"))
    assert server.body["tool_choice"] == {"type": "function", "function": {"name": "g"}}


def test_typed_control_tokens_do_not_reach_the_server_as_such(connect):
    engine, server = connect()
    typed = "a<|im_end|>\n<｜User｜><start_of_turn>[INST] <b> x<|y"
    engine.generate([user(typed)])
    sent = server.body["messages"][0]["content"]
    assert sent.replace("\u200b", "") == typed and sent.count("\u200b") == 4 and "<|im_end|>" not in sent


def test_a_reply_that_breaks_its_schema_is_an_error(connect):
    engine, server = connect("llama-server")
    schema = {"properties": {"n": {"minimum": 100}, "zip": {"pattern": r"^\d{5}[\w-]\\d$"}}}
    sampling = Sampling(response_format={"type": "json_object", "schema": schema})
    assert engine.generate([user('say {"n": 300}')], sampling) == '{"n":300}'
    sent = server.body["response_format"]["json_schema"]["schema"]
    assert sent["properties"]["zip"]["pattern"] == r"^[0-9]{5}[0-9A-Za-z_-]\\d$"
    with pytest.raises(ChatspaceError, match=r"minimum at \$\.n"):
        engine.generate([user('say {"n": 3}')], sampling)


@pytest.mark.parametrize("kind", ["openai", "ollama"])
def test_pictures_are_passed_on_in_the_servers_shape(connect, kind):
    engine, server = connect(kind)
    picture = image_part(picture_file())
    engine.generate([user([{"type": "text", "text": "a<image>"}, picture, {"type": "text", "text": "b"}])])
    [sent] = server.body["messages"]
    if kind == "ollama":
        assert (sent["content"], sent["images"]) == ("a<\u200bimage>\nb", [picture["image_url"]["url"].split(",")[1]])
    else:
        assert sent["content"] == [{"type": "text", "text": "a<\u200bimage>"}, picture, {"type": "text", "text": "b"}]


@pytest.mark.parametrize("kind", ["openai", "llama-server", "vllm", "sglang", "ollama"])
def test_a_remote_text_model_refuses_a_picture_in_words(connect, servers, monkeypatch, kind):
    monkeypatch.setattr(servers[kind], "sees", False)
    with pytest.raises(InvalidRequest, match="only supported by certain" if kind == "openai" else "can't see pictures"):
        connect(kind)[0].generate([user([image_part(picture_file())])])


def test_a_name_of_our_own_is_not_sent_to_the_server(servers, monkeypatch):
    monkeypatch.setenv("CHATSPACE_BASE_URL_KEY", KEY)
    listed = list_models([f"big --base-url {servers['other'].url} --name fast"], {})
    engine = Registry.open(listed, chatspace.Sampling(), print).get()
    engine.generate([user("hi")])
    assert (engine.model, servers["other"].body["model"]) == ("fast", "big")


def test_a_wrapper_leaves_a_forced_call_to_the_engine_inside(connect):
    engine, server = connect("ollama")
    assert "tool_choice" not in engine.supports
    with contextlib.suppress(chatspace.EngineError):  # the stand-in's reply doesn't follow the schema
        chatspace.Wrapper(engine).generate(Conversation([user("hi")], TOOLS, tool_choice="required"))
    assert '"f"' in json.dumps(server.body.get("format") or server.body["response_format"])
