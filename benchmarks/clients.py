"""Timing one streamed reply, from an OpenAI-style server or from a Gradio script."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import httpx2

from chatspace.chats.records import ChatRecord, new_id

Messages = list[dict[str, str]]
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
    """Speaks the page's own Gradio event, as the browser does."""

    def __init__(self, url: str) -> None:
        self._http = http(f"{url}/gradio_api")
        events_ = http(url).get("config").json()["dependencies"]
        [self._event] = [
            event
            for event in events_
            if event["backend_fn"] and event["targets"][:1] and event["targets"][0][1] == "submit"
        ]

    def chat(
        self,
        messages: Messages,
        max_tokens: int,
        user: str = "me",
        leave_after: int = 0,
        press_stop: bool = False,
        **options: Any,
    ) -> Timed:
        """With `leave_after`, it drops the connection, or presses Stop, after that many updates."""
        chat = ChatRecord.from_messages(messages[:-1])
        chat.settings |= {**SAMPLING, "max_tokens": max_tokens, **options}
        action, session = {"do": "send", "text": messages[-1]["content"]}, new_id()
        asked = json.dumps({"id": session, "visitor": user, "chat": chat.model_dump(), "action": action})
        data, timed = [asked] + [None] * (len(self._event["inputs"]) - 1), Timed()
        self._http.post("queue/join", json={"data": data, "fn_index": self._event["id"], "session_hash": session})
        with self._http.stream("GET", "queue/data", params={"session_hash": session}) as response:
            for event in events(response):
                if event["msg"] == "process_generating" and '"text"' in json.dumps(event["output"]["data"][0]):
                    timed.arrivals.append(time.perf_counter())
                if event["msg"] == "process_completed":
                    news = event["output"]["data"][0]
                    break
                if leave_after and len(timed.arrivals) == leave_after:
                    if not press_stop:
                        return timed
                    self._http.post(self._http.base_url.join("../chatspace/stop"), json={"id": session})
        if news["error"]:
            raise RuntimeError(news["error"])
        reply, timed.ended = news["nodes"][-1], time.perf_counter()
        timed.text, timed.tokens = reply["text"], reply["stats"]["completion_tokens"]
        return timed
