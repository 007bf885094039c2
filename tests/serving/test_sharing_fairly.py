"""One visitor's heavy use leaves the server to the others."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from benchmarks.clients import PageClient
from chatspace import limits
from chatspace.chats.feedback import Feedback
from chatspace.engines import Busy, TooLarge
from chatspace.threads import Lane
from tests.fakes import until, user
from tests.servers import serving_app


def test_replies_start_while_many_files_are_being_read(monkeypatch):
    reading, may_end = [], threading.Event()

    def read_slowly(name, *_):
        reading.append(name)
        may_end.wait(30)
        raise TooLarge("Enough.")

    monkeypatch.setattr("chatspace.ui.routes.read_attachment", read_slowly)
    with serving_app(trusted_proxy=["127.0.0.1"]) as server, ThreadPoolExecutor(50) as pool:
        for number in range(50):
            sender = {"X-Forwarded-For": f"192.0.2.{number}"}
            pool.submit(httpx2.post, f"{server.url}/chatspace/attach?name=a.pdf", content=b"x", headers=sender)
        until(lambda: len(reading) == 4)
        try:
            assert PageClient(server.url).chat([user("say page")], 9).text == "page"
            assert httpx2.post(f"{server.url}/v1/chat/completions", json={"messages": [user("hi")]}).is_success
        finally:
            may_end.set()


def test_one_address_cannot_take_all_of_a_lanes_threads():
    async def run():
        lane, may_end = Lane("test", threads=2, per_address=1), threading.Event()
        waiting = asyncio.gather(*(lane.run("greedy", may_end.wait, 30) for _ in range(6)))
        await asyncio.sleep(0)
        await lane.run("other", may_end.set)
        return await asyncio.wait_for(waiting, 5)

    assert asyncio.run(run()) == [True] * 6


def test_ratings_are_limited_in_size_each_and_by_address(tmp_path):
    feedback = Feedback(str(path := tmp_path / "feedback.jsonl"))
    with pytest.raises(TooLarge, match="1 MB"):
        feedback.save("a", messages="x" * limits.RATING_BYTES)
    with pytest.raises(Busy):
        for _ in range(30):
            feedback.save("a", messages="x" * 10**6)
    feedback.save("b", messages="x" * 10**6)
    assert len(path.read_text().splitlines()) == 21
