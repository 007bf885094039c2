"""Wear the server out with 32 unruly visitors: `python -m benchmarks.soak [MINUTES]`. Exits with 1 on any fault."""

import contextlib
import random
import re
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2
import psutil

from benchmarks import servers
from benchmarks.clients import Messages, OpenAiClient, PageClient, http
from benchmarks.models import SMALL
from benchmarks.texts import Texts
from benchmarks.workloads import said

VISITORS, REPLY_TOKENS, THINKING_SECONDS = 32, 24, 5
FLAGS = ("--model", SMALL, "--context", 1024, "--cache-memory", 300)
BAD_BODIES: list[Any] = [
    [],
    {"messages": 5},
    {"messages": said("a"), "top_p": 7},
    {"messages": said("a"), "logit_bias": {"99999": 1}},
]
ACTIONS = {"send": 10, "edit": 2, "new": 2, "stop": 2, "disconnect": 2, "overflow": 1, "bad": 1}


class Visitor:
    def __init__(self, number: int, url: str) -> None:
        self.name, self.url, self.random, self.texts = f"visitor-{number}", url, random.Random(number), Texts(number)
        self.client: Any = PageClient(url) if number % 2 else OpenAiClient(f"{url}/v1")
        self.http = http(url)
        self.messages: Messages = []
        self.seeded: list[tuple[Messages, int, str]] = []
        self.done: Counter[str] = Counter()

    def visit(self, until: float) -> None:
        while time.monotonic() < until:
            [action] = self.random.choices(list(ACTIONS), list(ACTIONS.values()))
            getattr(self, action)()
            self.done[action] += 1
            time.sleep(self.random.expovariate(1 / THINKING_SECONDS))

    def send(self) -> None:
        asked, seed = (
            self.messages + said(self.texts.passage(self.random.randrange(15, 120))),
            self.random.randrange(10**6),
        )
        try:
            reply = self.client.chat(asked, REPLY_TOKENS, user=self.name, seed=seed).text
        except httpx2.HTTPStatusError as error:  # the API refuses a chat that has outgrown the context
            assert error.response.status_code == 400 and len(asked) > 8
            return self.new()
        self.seeded.append((asked, seed, reply))
        self.messages = [*asked, {"role": "assistant", "content": reply or "."}]

    def edit(self) -> None:
        self.messages = self.messages[: 2 * self.random.randint(0, len(self.messages) // 2)]
        self.send()

    def new(self) -> None:
        self.messages = []

    def stop(self) -> None:
        if isinstance(self.client, PageClient):
            self.client.chat(
                said(self.texts.story()), 500, user=self.name, leave_after=self.random.randint(1, 3), press_stop=True
            )
        else:
            self.disconnect()

    def disconnect(self) -> None:
        if isinstance(self.client, PageClient):
            self.client.chat(said(self.texts.story()), 500, user=self.name, leave_after=self.random.randint(1, 3))
            return
        body = {"messages": said(self.texts.story()), "max_tokens": 500, "user": self.name}
        with contextlib.suppress(httpx2.TimeoutException):
            self.http.post("v1/chat/completions", json=body, timeout=self.random.uniform(0.05, 1))

    def overflow(self) -> None:
        try:
            self.client.chat(said(self.texts.passage(1500)), 5, user=self.name)
        except (httpx2.HTTPStatusError, RuntimeError) as error:
            assert re.search("400|too long", str(error)), error
        else:
            raise AssertionError("a message longer than the context was accepted")

    def bad(self) -> None:
        assert self.http.post("v1/chat/completions", json=self.random.choice(BAD_BODIES)).status_code == 400


def main(minutes: str = "20") -> None:
    with servers.chatspace(*FLAGS) as server, ThreadPoolExecutor(VISITORS) as pool:
        visitors, until = (
            [Visitor(number, server.url) for number in range(VISITORS)],
            time.monotonic() + 60 * float(minutes),
        )
        visits, memory = [pool.submit(visitor.visit, until) for visitor in visitors], []
        while time.monotonic() < until:
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
            time.sleep(1)
        for visit in visits:
            visit.result()
        time.sleep(5)
        still_open = re.findall(r"(?m)^chatspace_(?:running|queued) (\S+)", httpx2.get(f"{server.url}/metrics").text)
        log = server.log()
    fifths = [statistics.median(memory[len(memory) * n // 5 : len(memory) * (n + 1) // 5]) for n in range(5)]
    print(
        dict(sum((visitor.done for visitor in visitors), Counter[str]())),
        "\nMB in each fifth:",
        *map(round, fifths),
        flush=True,
    )
    assert still_open == ["0.0", "0.0"], f"replies are stuck: {still_open}"
    assert "Traceback" not in log, log[-3000:]
    assert fifths[4] < 1.05 * fifths[2], "memory is still growing"
    with servers.chatspace(*FLAGS) as server:
        page, api, compared = PageClient(server.url), OpenAiClient(f"{server.url}/v1"), 0
        for visitor in visitors:
            for asked, seed, reply in visitor.seeded:
                # The API is quicker to ask, but only the page fits a long chat into the context.
                client: Any = page if isinstance(visitor.client, PageClient) and len(asked) > 8 else api
                alone = client.chat(asked, REPLY_TOKENS, user=visitor.name, seed=seed).text
                assert alone == reply, f"{reply!r} is {alone!r} when served alone"
                compared += 1
    print(f"All {compared} seeded replies equal the same request served alone.")


if __name__ == "__main__":
    main(*sys.argv[1:])
