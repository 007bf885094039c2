"""How long one heavy request holds up /health and another visitor's reply: `python -m benchmarks.stalls [WORD]`.

Each way in is sent a request at a tenth of the limits and one near them. It exits with 1 past 0.3 seconds.
"""

import contextlib
import json
import multiprocessing
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import httpx2

from benchmarks import servers
from benchmarks.clients import events, http
from benchmarks.models import SMALL
from chatspace.chats.records import new_id

LONGEST_SECONDS = 0.3
Case = tuple[str, str, Any]
"""Its name, path and body."""


def _turns(texts: list[str]) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def _chat(texts: list[str], **fields: Any) -> dict[str, Any]:
    nodes = [
        {"id": str(at), "parent": str(at - 1) if at else None, "role": turn["role"], "text": turn["content"], **fields}
        for at, turn in enumerate(_turns(texts))
    ]
    return {"version": 1, "nodes": nodes, "head": nodes[-1]["id"], "settings": {"max_tokens": 4, "token_view": True}}


def api_cases(size: int) -> Iterator[Case]:
    def chat(name: str, **fields: Any) -> Case:
        return name, "v1/chat/completions", {"messages": _turns(["Hi"]), "max_tokens": 4, **fields}

    def schema(name: str, schema: dict[str, Any]) -> Case:
        return chat(name, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})

    for unit in ("a", " ", "<|im_end|>", "🦙"):
        yield chat(f"a message of {unit!r}", messages=_turns([unit * (20_000 * size // len(unit))]))
    yield chat("a huge message", messages=_turns(["a " * 95_000 * size]))
    yield chat("many messages", messages=_turns(["<think>a</think>b" * 50] * (199 * size)))
    yield chat("many values", metadata=[[]] * 13_000 * size)
    yield chat("too many values", metadata=[[]] * 390_000 * size)
    yield chat("many fields", **{f"field_{number}": 1 for number in range(26_000 * size)})
    yield chat("many parts", messages=[{"role": "user", "content": [{"type": "text", "text": ""}] * 8_900 * size}])
    yield chat("stop strings", stop=["a" * 25 * size + str(number) for number in range(16)])
    yield chat("log-probabilities", n=8, max_tokens=12 * size, logprobs=True, top_logprobs=20, logit_bias={2: -100})
    tools = [{"type": "function", "function": {"name": f"f{number}"}} for number in range(20 * size)]
    yield chat("many tools", tools=tools, tool_choice="required")
    chain = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(250 * size)}
    yield schema("a chain of references", {"$ref": "#/$defs/d0", "$defs": chain})
    yield schema("a wide schema", {"type": "object", "properties": {f"p{n}": {} for n in range(900 * size)}})
    yield schema("a long enum", {"enum": [f"w{number}" for number in range(1200 * size)]})
    yield schema("a hard pattern", {"type": "string", "pattern": f"^(.*a.{{{3 * size}}}){{{3 * size}}}$"})
    yield "token ids", "v1/completions", {"prompt": [5] * 26_000 * size}
    yield (
        "gradio_client's history",
        "gradio_api/call/chat",
        {"data": ["Hi", _turns(["a"] * 1600 * size), *[None] * 5]},
    )
    yield "gradio_client's message", "gradio_api/call/chat", {"data": ["a " * 750_000 * size, *[None] * 6]}


def page_cases(size: int) -> Iterator[Case]:
    def act(name: str, chat: dict[str, Any], **action: Any) -> Case:
        return (
            name,
            "chatspace/start",
            {"id": new_id(), "visitor": "v", "chat": chat, "action": {"do": "show", **action}},
        )

    many = _chat(["a **b**"] * 1000 * size)
    yield act("showing many messages", many)
    yield act("showing too many", _chat(["a"] * 6000 * size))
    for unit in ("[", "*a ", "a \\\\\n", "|a|b|\n|-|-|\n\n", "```c\na" + "\n" * 900 + "(\n```\n"):
        yield act(f"showing {unit[:8]!r}", _chat(["Hi", unit * (9900 * size // len(unit))]))
    yield act("showing tokens", _chat(["a" * 1000 * size] * 2, tokens=[["a", -1, [["b", -2]] * 5]] * 1000 * size))
    yield act("sending in a long chat", _chat(["a b c d " * 120] * (198 * size)), do="send", text="Hi")
    yield "export", "chatspace/markdown", {"chat": many}
    yield "show prompt", "chatspace/prompt", {"chat": _chat(["a b " * 200] * (198 * size)), "node": str(198 * size - 1)}
    yield "rating", "chatspace/rate", {"chat": many, "node": many["head"], "rating": "up"}
    yield "import", "chatspace/import", {"format": "chatspace-chats", "chats": [_chat(["a"] * 100)] * 150 * size}
    yield "an attachment", "chatspace/attach?name=a.txt", b"a\r\n" * 340_000 * size
    yield "an attachment of one word", "chatspace/attach?name=a.txt", b"a" * 26_000 * size
    yield "a PDF", "chatspace/attach?name=a.pdf", b"%PDF-1.4\n" + b"1 0 obj [" * 110_000 * size


def watch(url: str, pipe: Connection) -> None:
    """In a process of its own. Each time it is asked, it tells the longest waits since the time before."""
    longest = {"health": 0.0, "reply": 0.0}

    def note(name: str, since: float) -> float:
        longest[name] = max(longest[name], time.perf_counter() - since)
        return time.perf_counter()

    def poll() -> None:
        with httpx2.Client(base_url=url, timeout=60) as client:
            while True:
                time.sleep(0.02)
                started = time.perf_counter()
                client.get("health")
                note("health", started)

    def read() -> None:
        asked = {
            "prompt": "Once",
            "max_tokens": 1000,
            "stream": True,
            "logit_bias": {0: -100, 2: -100},
            "user": "other",
        }
        while True:
            with http(url).stream("POST", "v1/completions", json=asked) as response:
                last = 0.0
                for _ in events(response):
                    last = note("reply", last) if last else time.perf_counter()

    for job in (poll, read):
        threading.Thread(target=job, daemon=True).start()
    while pipe.recv():
        pipe.send(dict(longest))
        longest.update(health=0, reply=0)


def send(client: httpx2.Client, path: str, body: bytes) -> int:
    response = client.post(path, content=body, headers={"Content-Type": "application/json"})
    if path.startswith("gradio_api") and response.is_success:
        client.get(f"{path}/{response.json()['event_id']}")
    return response.status_code


def main(word: str = "") -> bool:
    worst = 0.0
    with contextlib.ExitStack() as stack:
        feedback = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".jsonl")).name
        server = stack.enter_context(servers.chatspace("--model", SMALL, "--feedback", feedback))
        # Gradio's first event imports matplotlib, where that is installed.
        send(http(server.url), "gradio_api/call/chat", json.dumps({"data": ["Hi", *[None] * 4, 1, None]}).encode())
        ours, theirs = multiprocessing.Pipe()
        watcher = multiprocessing.Process(target=watch, args=(server.url, theirs), daemon=True)
        watcher.start()
        stack.callback(watcher.kill)
        time.sleep(2)
        for cases in (api_cases, page_cases):
            for pair in zip(cases(1), cases(10), strict=True):
                if word not in pair[0][0]:
                    continue
                seconds, bodies = (
                    [],
                    [body if isinstance(body, bytes) else json.dumps(body).encode() for *_, body in pair],
                )
                ours.send(True)
                ours.recv()
                for body in bodies:
                    started, status = time.perf_counter(), send(http(server.url), pair[0][1], body)
                    seconds.append(f"{status} in {time.perf_counter() - started:.2f} s")
                time.sleep(0.2)
                ours.send(True)
                waits = ours.recv()
                worst = max(worst, *waits.values())
                held = f"/health {waits['health']:.2f} s, a reply {waits['reply']:.2f} s"
                print(f"{pair[0][0]}: {', then '.join(seconds)}; held {held}", flush=True)
    print(f"the longest: {worst:.2f} s")
    return worst <= LONGEST_SECONDS


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
