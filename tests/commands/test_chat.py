import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from chatspace import Chat, EngineError, InvalidRequest
from tests.fakes import assistant, encode, puppet, system, until, user


@pytest.fixture
def engine():
    return puppet()


def test_a_chat_remembers_and_can_be_reset(engine):
    chat = Chat(engine, system="Be kind.")
    assert chat.send("one") == "You said: one"
    chat.send("two", max_tokens=3)
    assert chat.messages == [system("Be kind."), user("one"), assistant("You said: one"), user("two"), assistant("You")]
    assert "You said: one" in engine.backend.seen
    chat.reset()
    assert chat.messages == [system("Be kind.")]


def test_earlier_messages_are_copied(engine):
    earlier = [system("S"), user("a"), assistant("b")]
    chat = Chat(engine, messages=earlier)
    earlier[1]["content"] = chat.messages[1]["content"] = "changed"
    assert chat.messages == [system("S"), user("a"), assistant("b")]


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([{"role": "bot", "content": "x"}], "role 'bot'"),
        ([assistant("x")], "can't come first"),
        ([user("a"), user("b")], r"messages\[1\]"),
        ([user("a"), assistant("b"), system("c")], "from system can't come after"),
        ([user("a")], "give it to send"),
        (["hello"], "is a str"),
    ],
)
def test_bad_earlier_messages_are_explained(engine, messages, words):
    with pytest.raises(InvalidRequest, match=words):
        Chat(engine, messages=messages)


def test_each_streamed_reply_tells_its_facts(engine):
    chat, began = Chat(engine), time.time()
    replies = list(chat.stream("count", max_tokens=20))
    assert "".join(reply.delta for reply in replies) == replies[-1] == "1 2 3 4 5 6 7 8 9 10"
    assert [reply.finished for reply in replies] == [False] * (len(replies) - 1) + [True] and len(replies) > 2
    assert {(reply.prompt, reply.chat_id) for reply in replies} == {("count", chat.id)}
    assert began <= replies[0].created <= replies[-1].created and replies[-1].finish_reason == "length"


def test_a_closed_stream_stops_the_model_and_keeps_what_was_shown(engine):
    chat = Chat(engine)
    stream = chat.stream("count")
    shown = next(reply for reply in stream if reply)
    stream.close()
    assert chat.messages == [user("count"), assistant(shown)] and until(lambda: not engine._scheduler.requests)


def test_the_hooks(engine):
    seen = []
    chat = Chat(
        engine, callback=seen.append, post_process=str.upper, encoder=lambda text: encode(text.replace("cat", "dog"))
    )
    assert chat.send("say cat") == "DOG"
    assert seen == chat.messages == [user("say cat"), assistant("DOG")]


def test_a_failed_call_leaves_the_history_as_it_was(engine):
    chat = Chat(engine, messages=[user("a"), assistant("b")], post_process=lambda text: 1 / 0)
    for call, error in [
        (lambda: list(chat.stream("fail")), EngineError),
        (lambda: chat.send("x" * 9000), InvalidRequest),
        (lambda: chat.send("hi"), ZeroDivisionError),
    ]:
        with pytest.raises(error):
            call()
    assert chat.messages == [user("a"), assistant("b")]


def test_chats_share_an_engine_from_threads(engine):
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda n: Chat(engine).send(f"say {n}"), range(40))) == list(map(str, range(40)))
