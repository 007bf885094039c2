"""What each way in costs: `python -m benchmarks.interfaces [NAME ...]`."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import pexpect
from playwright.sync_api import sync_playwright

import chatspace
from benchmarks.browser import launch_chromium
from benchmarks.clients import Client, PageClient
from benchmarks.corners import run_named, served, texts
from benchmarks.models import DEFAULT
from benchmarks.results import with_range
from benchmarks.texts import Texts
from benchmarks.workloads import crowd, said
from chatspace.chats.importing import chat_from_messages
from chatspace.chats.records import ChatRecord, export

COMMAND = [sys.executable, "-m", "chatspace"]
TOKENS = 256


def solo() -> None:
    """The same seeded reply through each interface in turn, as a share of `Engine.generate`'s speed."""
    engine = chatspace.load(DEFAULT, threads=2, seed=1, max_tokens=TOKENS)
    terminal = pexpect.spawn(
        COMMAND[0], [*COMMAND[1:], "chat", "--seed", "1", "--max-tokens", str(TOKENS)], encoding="utf-8", timeout=120
    )
    speeds, updates = defaultdict(list), []
    with served("--seed", 1) as (server, api):
        page = PageClient(server.url)
        for _ in range(15):
            prompt = texts.story()
            speeds["engine"].append(engine.generate(said(prompt)).tokens_per_second)
            speeds["Python"].append(list(chatspace.Chat(engine).stream(prompt))[-1].tokens_per_second)
            speeds["API"].append(api.chat(said(prompt), TOKENS).speed)
            speeds["page"].append((reply := page.chat(said(prompt), TOKENS)).speed)
            updates.append(len(reply.arrivals) / (reply.ended - reply.arrivals[0]))
            for line in ("/clear", prompt):
                terminal.expect_exact("\x1b[?2004h")
                terminal.send(line + "\r")
            terminal.expect(r"(\d+) tokens/s")
            speeds["terminal"].append(float(terminal.match[1]))
        own = speeds.pop("engine")
        for name, runs in speeds.items():
            print(
                f"{name}: {statistics.median(a / b for a, b in zip(runs, own, strict=True)):.0%} of the engine's speed"
            )
        print(f"the page gets {statistics.median(updates):.1f} updates a second")
    terminal.close()


def eight() -> None:
    with served("--seed", 1) as (server, api):
        page, ratios = PageClient(server.url), []
        for seed in range(5):  # the same prompts and replies, which no cache shares between the two
            clients: list[Client] = [page, api] if seed % 2 else [api, page]
            speeds = {client: crowd(client, Texts(seed)) for client in clients}
            ratios.append(speeds[page] / speeds[api])
    print(f"eight visitors on the page: {with_range(ratios, 2)} of their speed on the API")


def batch() -> None:
    prompts, engine = [texts.story() for _ in range(200)], chatspace.load(DEFAULT, max_tokens=64)
    started = time.perf_counter()
    one_by_one = sum(engine.generate(said(prompt)).completion_tokens for prompt in prompts[:30]) / (
        time.perf_counter() - started
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.txt").write_text("\n".join(prompts))
        started = time.perf_counter()
        subprocess.run(
            [*COMMAND, "batch", "in.txt", "-o", "out.jsonl", "--max-tokens", "64"],
            cwd=folder,
            check=True,
            capture_output=True,
        )
        tokens = sum(map(int, re.findall(r'"completion_tokens": (\d+)', Path(folder, "out.jsonl").read_text())))
        speed = tokens / (time.perf_counter() - started)
    print(f"batch of 200, start-up included: {speed:.0f} tokens/s, {speed / one_by_one:.1f} times one at a time")


def helping() -> None:
    runs = []
    for _ in range(5):
        started = time.perf_counter()
        subprocess.run([*COMMAND, "--help"], check=True, capture_output=True)
        runs.append(time.perf_counter() - started)
    print(f"--help: {statistics.median(runs):.2f} s")


def many_chats() -> None:
    def chat(turns: int) -> ChatRecord:
        passages = [texts.passage(150) for _ in range(min(turns, 3))]
        replies = [f"**{turn}** {passages[turn % 3]}\n\n```python\nprint({turn})\n```" for turn in range(turns)]
        return chat_from_messages(
            [m for reply in replies for m in (*said(texts.story()), {"role": "assistant", "content": reply})]
        )

    data = json.dumps(export([*(chat(3) for _ in range(999)), chat(100)])).encode()
    with served() as (server, _), sync_playwright() as playwright:
        page = launch_chromium(playwright).new_page()
        page.goto(server.url)
        page.wait_for_selector("body.started.ready", state="attached")
        page.set_input_files("#import-file", {"name": "chats.json", "mimeType": "application/json", "buffer": data})
        page.get_by_text("Imported 1000 chats").wait_for()
        timed = """async ([button, selector, count]) => {
            const started = performance.now();
            document.querySelector(button).click();
            while (document.querySelectorAll(selector).length < count) await new Promise(requestAnimationFrame);
            await new Promise(requestAnimationFrame);
            return (performance.now() - started) / 1000;
        }"""
        listed = page.evaluate(timed, ["header [data-do=toggle-chats]", "#chat-list li", 1000])
        opened = page.evaluate(timed, ["#chat-list [data-do=open]", "#history .turn", 200])
        print(f"with 1,000 chats: the list opens in {listed:.2f} s, and a 200-message chat in {opened:.2f} s")

        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable")

        def busy() -> float:
            return float(
                next(
                    m["value"]
                    for m in devtools.send("Performance.getMetrics")["metrics"]
                    if m["name"] == "TaskDuration"
                )
            )

        for name in ("that chat", "a new chat"):
            page.fill("#message textarea", "Write a very long story about a lighthouse.")
            page.click("#send")
            page.wait_for_function("/ tokens/.test(document.querySelector('#live .facts:not(.waiting)')?.textContent)")
            before = busy()
            page.wait_for_timeout(1000)
            print(f"streaming into {name} keeps the browser busy for {busy() - before:.0%} of the time")
            page.click("[data-do=new]")
            page.wait_for_selector("body.empty", state="attached")


if __name__ == "__main__":
    run_named([solo, eight, batch, helping, many_chats])
