"""Timing one streamed reply, from an OpenAI-style server or from a Gradio script."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import httpx2

from chatspace.chats.importing import chat_from_messages
from chatspace.chats.records import ChatRecord, Node, new_id

Messages = list[dict[str, Any]]
Interruption = Literal["stop", "drop"]
SAMPLING = {"temperature": 0.7, "top_p": 0.95}


@dataclass
class Timed:
    started: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    """When each piece of text came."""
    ended: float = 0.0
    text: str = ""
    prompt_tokens: int = 0
    tokens: int = 0

    @property
    def wait(self) -> float:
        return (self.arrivals or [self.ended])[0] - self.started

    @property
    def speed(self) -> float:
        """Tokens a second, counted from the first."""
        return (self.tokens - 1) / (self.ended - self.arrivals[0]) if self.tokens > 1 else 0.0


class Client(Protocol):
    def chat(self, messages: Messages, max_tokens: int, **options: Any) -> Timed: ...


def events(response: httpx2.Response) -> Iterator[Any]:
    response.raise_for_status()
    for line in response.iter_lines():
        if line.startswith("data: ") and line != "data: [DONE]":
            yield json.loads(line[6:])


def http(url: str) -> httpx2.Client:
    # No connection is reused: some servers close an idle one just as it is taken.
    return httpx2.Client(base_url=url, timeout=900, limits=httpx2.Limits(max_keepalive_connections=0))


class OpenAiClient:
    def __init__(self, url: str, model: str = "model") -> None:
        self._http, self._model = http(url), model

    def chat(self, messages: Messages, max_tokens: int, **options: Any) -> Timed:
        body = {"model": self._model, "messages": messages, "max_tokens": max_tokens, **SAMPLING, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        timed = Timed()
        with self._http.stream("POST", "chat/completions", json=body) as response:
            for event in events(response):
                if "error" in event:
                    raise RuntimeError(event["error"])
                if piece := next((choice["delta"].get("content") for choice in event["choices"]), None):
                    timed.text += piece
                    timed.arrivals.append(time.perf_counter())
                if usage := event.get("usage"):
                    timed.prompt_tokens, timed.tokens = usage["prompt_tokens"], usage["completion_tokens"]
        timed.ended = time.perf_counter()
        return timed


class ScriptClient:
    """For benchmarks/scripts.py. Such a script reports no usage, so tokens are counted here."""

    def __init__(self, url: str, count: Callable[[str], int]) -> None:
        self._http, self._count = http(url), count

    def chat(self, messages: Messages, max_tokens: int, **options: Any) -> Timed:
        timed, data = Timed(), [json.dumps(messages), max_tokens]
        event_id = self._http.post("gradio_api/call/chat", json={"data": data}).json()["event_id"]
        with self._http.stream("GET", f"gradio_api/call/chat/{event_id}") as response:
            for event in events(response):
                if event and event[0] and event[0] != timed.text:
                    timed.text = event[0]
                    timed.arrivals.append(time.perf_counter())
        timed.ended = time.perf_counter()
        timed.tokens = self._count(timed.text)
        timed.prompt_tokens = 30 + sum(self._count(message["content"]) for message in messages)  # 30: the template
        return timed


class PageClient:
    """Asks as the page's script does."""

    def __init__(self, url: str) -> None:
        self._http = http(f"{url}/chatspace")

    def chat(self, messages: Messages, max_tokens: int, user: str = "me", **options: Any) -> Timed:
        chat = chat_from_messages(messages[:-1])
        chat.settings |= {**SAMPLING, "max_tokens": max_tokens, **options}
        return self.act(chat, {"do": "send", "text": messages[-1]["content"]}, user)

    def attach(self, name: str, data: bytes, user: str = "me") -> Any:
        response = self._http.post("attach", params={"name": name}, content=data, headers={"x-chatspace-visitor": user})
        return response.raise_for_status().json()

    def act(
        self, chat: ChatRecord, action: dict[str, Any], user: str = "me", interrupt: Interruption | None = None
    ) -> Timed:
        """Changes `chat`. After its first text, it may press Stop, or drop the connection and come back."""
        owner, timed = {"id": new_id(), "visitor": user}, Timed()
        view: Any = None
        for route, body in [("start", {**owner, "chat": chat.model_dump(), "action": action}), ("follow", owner)]:
            with self._http.stream("POST", route, json=body) as response:
                for change in events(response):
                    view = patched(view, change)
                    if view.get("nodes") and view["nodes"][-1]["parts"]:
                        timed.arrivals.append(time.perf_counter())
                        if interrupt == "drop" and route == "start":
                            break
                        if interrupt == "stop" and len(timed.arrivals) == 1:
                            self._http.post("stop", json=owner)
            if view["done"]:
                break
        timed.ended = time.perf_counter()
        self._http.post("forget", json=owner)
        if view["error"]:
            raise RuntimeError(view["error"])
        changed = [Node.model_validate(node) for node in view["nodes"]]
        gone = {node_id for node in changed for node_id in (node.id, *node.replaces)}
        chat.nodes = [*(node for node in chat.nodes if node.id not in gone), *changed]
        chat.head, chat.compared = view["head"], view["compared"]
        if changed:
            timed.text, stats = changed[-1].text, changed[-1].stats
            timed.tokens = stats.completion_tokens if stats else 0
        return timed


def patched(old: Any, change: dict[str, Any]) -> Any:
    if "set" in change:
        return change["set"]
    if "append" in change:
        return old + change["append"]
    for name, inner in change["at"].items():
        key = int(name) if isinstance(old, list) else name
        old[key] = patched(old[key], inner)
    return old
