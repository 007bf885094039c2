import contextlib

import httpx2
import pytest

from benchmarks.clients import events, patched
from chatspace import limits, runs
from chatspace.chats.records import ChatRecord, new_id
from tests.fakes import until
from tests.servers import idle, serving_app


@pytest.fixture(scope="module")
def server():
    with serving_app() as server:
        yield server


@pytest.fixture
def http(server):
    with httpx2.Client(base_url=f"{server.url}/chatspace") as client:
        yield client


def start(http, text="count", owner=None, max_tokens=7000):
    """Leaves as soon as the run has begun."""
    owner = owner or {"id": new_id(), "visitor": "me"}
    asked = {
        "chat": ChatRecord(settings={"max_tokens": max_tokens}).model_dump(),
        "action": {"do": "send", "text": text},
    }
    with http.stream("POST", "start", json=owner | asked) as response:
        next(events(response))
    return owner


def end_of(http, owner):
    view = None
    with http.stream("POST", "follow", json=owner) as response:
        for change in events(response):
            view = patched(view, change)
    return view["nodes"][-1]


def test_a_run_goes_on_unread_and_a_start_that_is_sent_again_is_the_same_run(http, server):
    owner = start(http, max_tokens=20)
    until(lambda: idle(server))
    first = end_of(http, owner)
    assert first["parts"][0]["text"] == "1 2 3 4 5 6 7 8 9 10"
    assert end_of(http, start(http, owner=owner))["id"] == first["id"]
    http.post("forget", json=owner)
    assert http.post("follow", json=owner).status_code == 404


def test_nobody_else_can_follow_or_stop_a_run(http, server):
    owner = start(http)
    for other in (owner | {"id": new_id()}, owner | {"visitor": "you"}):
        assert http.post("follow", json=other).status_code == 404
        http.post("stop", json=other)
    assert http.post("follow", json=owner | {"id": "1"}).status_code == 400
    assert not server._page.handlers.runs.get(next(reversed(server._page.handlers.runs._runs))).cancelled
    http.post("stop", json=owner)
    until(lambda: idle(server), 8)


def test_a_run_that_nobody_reads_is_stopped_and_then_forgotten(http, server, monkeypatch):
    monkeypatch.setattr(runs, "UNREAD_SECONDS", 0.7)
    monkeypatch.setattr(runs, "KEPT_SECONDS", 1.5)
    owner = start(http)
    until(lambda: not idle(server))
    until(lambda: idle(server), 8)
    assert end_of(http, owner)["parts"][0]["text"].startswith("1 2")
    until(lambda: http.post("follow", json=owner).status_code == 404)


@pytest.mark.parametrize(("limit", "value"), [("KEPT_RUNS", 3), ("HELD_BYTES_PER_ADDRESS", 2**20)])
def test_kept_runs_are_bounded_in_number_and_bytes(monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    kept = []
    with serving_app() as server, httpx2.Client(base_url=f"{server.url}/chatspace") as http:
        with contextlib.suppress(httpx2.HTTPStatusError):
            kept.extend(start(http, "hi") for _ in range(9))
        assert len(kept) == 3
        end_of(http, kept[0])
        http.post("forget", json=kept[0])
        assert end_of(http, start(http, "say room"))["parts"][0]["text"] == "room"
