"""Unruly visitors. Each keeps the replies that it was given, with a way to ask for them again."""

import base64
import contextlib
import json
import random
import re
import socket
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import httpx2

from benchmarks import calling
from benchmarks.clients import Interruption, Messages, OpenAiClient, PageClient, http
from benchmarks.photos import NAMES, photo
from benchmarks.texts import Texts
from benchmarks.workloads import said
from chatspace.chats.records import ChatRecord, Node
from chatspace.engines import Image

WRITERS = {"base": 4, "adapter-0": 2, "adapter-1": 2, "drafted": 1}
"""The text models, and how often each is picked."""
SEER, CALLER = "seer", "caller"
CONTEXT, REPLY_TOKENS, THINKING_SECONDS = 1536, 24, 25
BAD_BODIES: list[Any] = [
    [],
    {"messages": 5},
    {"messages": said("a"), "top_p": 7},
    {"messages": said("a"), "logit_bias": {"99999": 1}},
]


class Seeded(NamedTuple):
    reply: str
    again: Callable[[], str]


class Visitor:
    actions: ClassVar[dict[str, float]]
    """Its methods, and how often it picks each."""

    def __init__(self, number: int, url: str) -> None:
        self.name, self.random, self.texts = f"visitor-{number}", random.Random(number), Texts(number)
        self.url = url
        self.seeded: list[Seeded] = []
        self.done: Counter[str] = Counter()
        self.new()

    def visit(self, until: float) -> None:
        while (now := time.monotonic()) < until:
            time.sleep(min(self.random.expovariate(1 / THINKING_SECONDS), until - now))
            action = self._pick(self.actions)
            getattr(self, action)()
            self.done[action] += 1

    def new(self) -> None:
        self.model = self._pick(WRITERS)

    def _pick(self, weights: dict[str, Any]) -> str:
        return self.random.choices(list(weights), list(weights.values()))[0]

    def _text(self) -> str:
        return self.texts.passage(self.random.randrange(15, 120))

    def _seed(self) -> int:
        return self.random.randrange(10**6)

    def _photo(self) -> Image:
        return photo(self.random.choice(NAMES), self.random, (640, 160))


class ApiVisitor(Visitor):
    actions: ClassVar = {
        **{"send": 8, "edit": 2, "new": 2, "other_dialect": 2, "forced_call": 1, "picture": 0.3},
        **{"disconnect": 2, "stall": 2, "overflow": 1, "bad": 1},
    }

    def new(self) -> None:
        super().new()
        self.messages: Messages = []

    def send(self, content: Any = None) -> None:
        asked, model, seed = self.messages + said(content or self._text()), self.model, self._seed()

        def ask() -> str:
            return OpenAiClient(f"{self.url}/v1", model).chat(asked, REPLY_TOKENS, user=self.name, seed=seed).text

        try:
            reply = ask()
        except httpx2.HTTPStatusError as error:  # the API refuses a chat that has outgrown the context
            assert error.response.status_code == 400 and len(asked) > 8
            return self.new()
        self.seeded.append(Seeded(reply, ask))
        self.messages = [*asked, {"role": "assistant", "content": reply or "."}]

    def edit(self) -> None:
        self.messages = self.messages[: 2 * self.random.randint(0, len(self.messages) // 2)]
        self.send()

    def picture(self) -> None:
        self.model, self.messages = SEER, []
        self.send([{"type": "image_url", "image_url": self._photo().url}, {"type": "text", "text": "What is this?"}])

    def other_dialect(self) -> None:
        asked = said(self._text())
        if self.random.random() < 0.5:
            body = {"messages": asked, "max_tokens": REPLY_TOKENS}
            self._whole("messages", body, lambda found: found["content"])
        else:
            body = {"input": asked, "max_output_tokens": REPLY_TOKENS}
            self._whole("responses", body, lambda found: [item["content"] for item in found["output"]])

    def forced_call(self) -> None:
        parameters = {"type": "object", "properties": {"size": {"enum": ["short", "long"]}}, "required": ["size"]}
        tools = [{"type": "function", "function": {"name": "rate", "parameters": parameters}}]
        body = {"messages": said(self._text()), "tools": tools, "tool_choice": "required", "max_tokens": 100}
        self._whole(
            "chat/completions",
            body,
            lambda found: [call["function"] for call in found["choices"][0]["message"].get("tool_calls", ())],
        )

    def _whole(self, route: str, body: dict[str, Any], reply_in: Callable[[Any], Any]) -> None:
        body |= {"model": self.model, "seed": self._seed()}

        def ask() -> str:
            return json.dumps(reply_in(http(self.url).post(f"v1/{route}", json=body).raise_for_status().json()))

        self.seeded.append(Seeded(ask(), ask))

    def _story(self) -> dict[str, Any]:
        return {"model": self.model, "messages": said(self.texts.story()), "max_tokens": 100, "user": self.name}

    def disconnect(self) -> None:
        with contextlib.suppress(httpx2.TimeoutException):
            http(self.url).post("v1/chat/completions", json=self._story(), timeout=self.random.uniform(0.05, 1))

    def stall(self) -> None:
        """It sends half of a request, or all of it and reads nothing. Later it hangs up."""
        body, address = json.dumps(self._story() | {"stream": True}), httpx2.URL(self.url)
        headers = f"Host: {address.host}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        sent = body[: len(body) // self.random.choice([1, 2])]
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            connection.connect((address.host, address.port))
            connection.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n{sent}".encode())
            time.sleep(self.random.uniform(1, 20))

    def overflow(self) -> None:
        body = self._story() | {"messages": said(self.texts.passage(2 * CONTEXT))}
        assert http(self.url).post("v1/chat/completions", json=body).status_code == 400

    def bad(self) -> None:
        assert http(self.url).post("v1/chat/completions", json=self.random.choice(BAD_BODIES)).status_code == 400


class PageVisitor(Visitor):
    actions: ClassVar = {
        **{"send": 6, "retry": 2, "new": 4, "compare": 1, "vote": 1, "tool": 2, "picture": 0.3},
        **{"stop": 2, "drop": 2, "overflow": 1},
    }

    def new(self) -> None:
        super().new()
        self.chat = ChatRecord()

    def _act(self, action: dict[str, Any], mode: str = "Chat", interrupt: Interruption | None = None) -> None:
        self.chat.settings = {"mode": mode, "model": self.model, "max_tokens": REPLY_TOKENS, "seed": self._seed()}
        self.chat.settings |= {"b_model": self._pick(WRITERS), "b_max_tokens": REPLY_TOKENS, "b_seed": self._seed()}
        before, page = self.chat.model_copy(deep=True), PageClient(self.url)
        page.act(self.chat, action, self.name, interrupt)
        if mode == "Arena":
            page.act(self.chat, {"do": "vote", "choice": self.random.choice(["a", "b", "tie"])}, self.name)
        if interrupt != "stop":
            for reply in map(self.chat.node, self.chat.compared or [str(self.chat.head)]):
                if mode != "Arena" or reply.model != CALLER:  # its passages were cut to another model's context
                    self._remember(before, action, reply)

    def _remember(self, before: ChatRecord, action: dict[str, Any], reply: Node) -> None:
        def ask() -> str:
            chat = before.model_copy(deep=True, update={"settings": reply.settings | {"mode": "Chat"}})
            return PageClient(self.url).act(chat, action, self.name).text

        self.seeded.append(Seeded(reply.text, ask))

    def _sending(self) -> dict[str, Any]:
        return {"do": "send", "text": self._text()}

    def send(self) -> None:
        self._act(self._sending())

    def retry(self) -> None:
        self._act({"do": "retry", "node": self.chat.head} if self.chat.head else self._sending())

    def compare(self) -> None:
        self.new()
        self._act(self._sending(), "Compare")
        self.new()

    def vote(self) -> None:
        self.new()
        self._act(self._sending(), "Arena")
        self.new()

    def tool(self) -> None:
        self.model, self.chat = CALLER, ChatRecord()
        self._act({"do": "send", "text": f"{self._text()} {calling.ORDER}"})
        assert self.chat.node(self.chat.head).rounds

    def picture(self) -> None:
        self.model, self.chat = SEER, ChatRecord()
        jpeg = base64.b64decode(self._photo().url.partition(",")[2])
        picture = PageClient(self.url).attach("photo.jpg", jpeg, self.name)["picture"]
        self._act({"do": "send", "text": "What is this?", "pictures": [picture]})

    def stop(self) -> None:
        self._act(self._sending(), interrupt="stop")

    def drop(self) -> None:
        self._act(self._sending(), interrupt="drop")

    def overflow(self) -> None:
        try:
            PageClient(self.url).chat(said(self.texts.passage(2 * CONTEXT)), 5, self.name, mode="Chat")
        except RuntimeError as error:
            assert re.search("too long", str(error)), error
        else:
            raise AssertionError("a message longer than the context was accepted")
