"""How the openai engine takes a server's faults. test_every_engine.py runs it against a real one."""

import asyncio
import json

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

import chatspace
from chatspace import ChatspaceError, Conversation, Sampling, Visitor
from engines.backends import remote
from engines.parsing.reasoning import split_reasoning
from tests.fakes import assistant, system, until, user
from tests.stand_in_hub import serving

KEY = "sk-very-secret"
seen = {}


def event(delta, finish=None):
    return f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta, 'finish_reason': finish}]})}\n\n"


async def upstream(request: Request):
    seen.update(body=await request.json(), key=request.headers["authorization"], closed=False)
    order = seen["body"]["messages"][-1]["content"]
    if len(seen["body"]["messages"]) > 8:
        return JSONResponse({"error": {"message": "This model's maximum context length is 99 tokens."}}, 400)
    if order.isdigit():
        return JSONResponse({"error": {"message": f"trouble with {KEY}"}}, int(order))

    async def events():
        try:
            yield event({"reasoning_content": "hm"}) + event({"content": "so far"})
            if order == "hang":
                await asyncio.sleep(30)
            elif order == "error":
                yield f"data: {json.dumps({'error': {'message': 'on fire'}})}\n\n"
            elif order != "cut":
                yield event({"tool_calls": [{"index": 0, "function": {"name": "f", "arguments": '{"a"'}}]})
                yield event({"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]}, "tool_calls")
        finally:
            seen["closed"] = True

    return StreamingResponse(events(), media_type="text/event-stream")


@pytest.fixture(scope="module")
def url():
    app = FastAPI()
    app.post("/v1/chat/completions")(upstream)
    with serving(app) as url:
        yield f"{url}/v1"


@pytest.fixture
def engine(url, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(remote, "SILENCE_SECONDS", 1.5)
    return chatspace.load("their-model", base_url=url)


def test_settings_tools_and_reasoning_pass_through(engine):
    chat = Conversation([user("hi")], [{"type": "function", "function": {"name": "f"}}])
    reply = engine.generate(chat, Sampling(top_k=5, stop="x"), visitor=Visitor("192.0.2.7", "me"))
    assert split_reasoning(reply)[:2] == ("hm", 'so far<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>')
    body = seen["body"]
    assert (body["model"], body["top_k"], body["stop"], body["tools"]) == ("their-model", 5, ["x"], chat.tools)
    assert "min_p" not in body and "192.0.2.7" not in json.dumps(body) and seen["key"] == f"Bearer {KEY}"


def test_old_turns_are_left_out_when_the_server_finds_a_chat_too_long(engine):
    chat = [system("Stay."), *[user("q"), assistant("a")] * 7, user("last")]
    assert engine.generate(chat).dropped_messages == 8
    assert seen["body"]["messages"] == [chat[0], *chat[9:]]
    with pytest.raises(chatspace.ContextOverflow):
        engine.generate(Conversation(chat, drop_old_turns=False))


def test_stopping_closes_the_upstream_request(url):
    stream = chatspace.load("their-model", base_url=url).stream([user("hang")])
    next(reply for reply in stream if "so far" in reply)
    assert not seen["closed"]
    stream.close()
    assert until(lambda: seen["closed"], 10)


@pytest.mark.parametrize(
    ("order", "words"), [("cut", "cut the reply short"), ("hang", "timed out"), ("error", "on fire")]
)
def test_a_broken_stream_is_an_error_after_the_text_so_far(engine, order, words):
    replies = []
    with pytest.raises(ChatspaceError, match=words):
        replies.extend(engine.stream([user(order)]))
    assert replies[-1].endswith("so far") and not replies[-1].finish_reason


@pytest.mark.parametrize(
    ("status", "words"), [(400, "refused the request"), (401, "key"), (429, "busy"), (500, "failed")]
)
def test_an_error_is_worded_and_never_shows_the_key(engine, status, words):
    with pytest.raises(ChatspaceError, match=words) as caught:
        engine.generate([user(str(status))])
    assert KEY not in str(caught.value)
