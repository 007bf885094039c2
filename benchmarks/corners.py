"""The engine away from the headline workloads: `python -m benchmarks.corners [NAME ...]`."""

import contextlib
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
import psutil

import chatspace
from benchmarks import servers
from benchmarks.clients import OpenAiClient
from benchmarks.models import DEFAULT, SMALL, checkpoint
from benchmarks.texts import Texts
from benchmarks.workloads import crowd, said

texts = Texts(int(time.time()))
ENDLESS = {"logit_bias": {0: -100, 2: -100}}


@contextlib.contextmanager
def served(*flags: object) -> Iterator[tuple[servers.Running, OpenAiClient]]:
    with servers.chatspace("--threads", 2, *flags) as server:
        (client := OpenAiClient(f"{server.url}/v1")).chat(said("Hello."), 8)
        yield server, client


@contextlib.contextmanager
def peak_memory() -> Iterator[list[float]]:
    """In GB, of all the processes that this one has started, together."""
    peak, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            with contextlib.suppress(psutil.Error):
                peak[0] = max(peak[0], sum(child.memory_info().rss for child in psutil.Process().children(True)) / 1e9)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()


def starting() -> None:
    with (
        tempfile.TemporaryDirectory() as cache,
        peak_memory() as peak,
        servers.chatspace(env={"HF_ASSETS_CACHE": cache}) as server,
    ):
        print(f"first start: {server.seconds_to_start:.1f} s after the download, peak memory {peak[0]:.2f} GB")
    script = [sys.executable, "-m", "benchmarks.scripts", checkpoint(DEFAULT), "{port}", 2]
    ours, theirs = [], []
    for _ in range(3):
        with servers.chatspace() as server:
            ours.append(server.seconds_to_start)
        with servers.running(script, ready="/") as server:
            theirs.append(server.seconds_to_start)
    print(f"warm start: {statistics.median(ours):.1f} s; the transformers script: {statistics.median(theirs):.1f} s")
    with served() as (server, _):
        (process := psutil.Process(server.process.pid)).cpu_percent()
        print(f"idle: {process.cpu_percent(10):.1f}% of a core")


def crowds() -> None:
    with served() as (_, client):
        for people in (1, 4, 8, 16, 64):
            with peak_memory() as peak:
                speed = statistics.median(crowd(client, texts, people) for _ in range(3 if people < 64 else 1))
            print(f"crowd of {people}: {speed:.0f} tokens/s, peak memory {peak[0]:.2f} GB")


def waiting() -> None:
    with served() as (_, client), ThreadPoolExecutor(100) as pool:
        running = pool.submit(client.chat, said(texts.story()), 300, **ENDLESS)
        time.sleep(0.3)
        paste = client.chat(said(texts.passage(4000)), 1, user="paster")
        longest = max(later - earlier for earlier, later in pairwise(running.result().arrivals))
        print(
            f"while {paste.prompt_tokens} tokens are pasted ({paste.wait:.1f} s), a reply pauses at most {longest:.2f} s"
        )

        messages = []
        for _turn in range(30):
            messages += said(texts.passage(60) + " Explain.")
            reply = client.chat(messages, 150)
            messages.append({"role": "assistant", "content": reply.text})
        print(f"turn 30, at {reply.prompt_tokens} tokens: first token in {reply.wait:.2f} s")

        flood = [
            pool.submit(client.chat, said(texts.passage(100) + texts.story()), 128, user="flood") for _ in range(100)
        ]
        waits = []
        for _try in range(6):
            time.sleep(1)
            waits.append(client.chat(said(texts.story()), 1, user="person").wait)
        assert not flood[-1].done()
        print(f"beside a flood of 100 requests: first token in at most {max(waits):.2f} s")


def sampling() -> None:
    engine: Any = chatspace.load(DEFAULT, threads=2, drafts=False)
    backend, steps = engine._scheduler.backend, list[tuple[float, float]]()
    step = backend.step

    def timed_step(feeds: Any) -> Any:
        started, logits = time.perf_counter(), step(feeds)
        steps.append((started, time.perf_counter()))
        return logits

    def outside(part: slice) -> str:
        shares = [(start - end) / (end - began) for (began, end), (start, _) in pairwise(steps[part])]
        gaps = [start - end for (_, end), (start, _) in pairwise(steps[part])]
        return f"{statistics.median(gaps) * 1e6:.0f} µs a token outside the model, {statistics.median(shares):.1%} of a step"

    backend.step = timed_step
    settings: list[dict[str, Any]] = [
        {},
        {"temperature": 0},
        {"top_p": 1},
        {"top_k": 40},
        {"min_p": 0.05},
        {"temperature": 2},
    ]
    settings += [
        {"repetition_penalty": 1.1},
        {"frequency_penalty": 0.5},
        {"stop": list("§¶†‡")},
        {"logprobs": True, "top_logprobs": 20},
    ]
    for fields in settings:
        steps.clear()
        engine.generate(said(texts.story()), chatspace.Sampling(max_tokens=200, **ENDLESS, **fields))
        print(f"{fields}: {outside(slice(None))}")
    steps.clear()
    engine.generate(said(texts.story()), chatspace.Sampling(max_tokens=4000, logprobs=True, **ENDLESS))
    print(f"a 4,000-token reply. First 200: {outside(slice(200))}. Last 200: {outside(slice(-200, None))}")


def schemas() -> None:
    text = {"type": "string", "minLength": 200}
    schema = {
        "type": "object",
        "properties": {"title": {"type": "string"}, "story": text},
        "required": ["title", "story"],
    }
    bound = {"response_format": {"type": "json_schema", "json_schema": {"name": "story", "schema": schema}}}
    with served() as (_, client):
        prompts = [said(texts.story()) for _ in range(7)]
        ratios = [client.chat(prompt, 128, **bound).speed / client.chat(prompt, 128).speed for prompt in prompts]
    print(f"with a schema: {statistics.median(ratios):.0%} of the speed without")


def mlx() -> None:
    import mlx_lm

    engine, (model, tokenizer) = chatspace.load(SMALL, "mlx"), mlx_lm.load(str(checkpoint(SMALL)))[:2]
    sampler, ratios = mlx_lm.sample_utils.make_sampler(0.7, 0.95), []
    for _ in range(3):
        prompt = said(texts.story())
        times = [
            time.perf_counter()
            for _ in mlx_lm.stream_generate(model, tokenizer, engine.render(prompt).tokens, 40, sampler=sampler)
        ]
        ours = engine.generate(prompt, chatspace.Sampling(max_tokens=40)).tokens_per_second
        ratios.append(ours * (times[-1] - times[0]) / (len(times) - 1))
    print(f"mlx: {statistics.median(ratios):.2f} of mlx_lm.stream_generate")


def limits() -> None:
    """What the tile alone reaches on two threads: streaming from memory, and multiplying from the cache."""
    from numba import njit

    from engines.backends.fastcpu.compiling import compile_in_background
    from engines.backends.fastcpu.kernels.linear import FETCH_DISTANCE
    from engines.backends.fastcpu.kernels.narrow_tile import multiply_for
    from engines.backends.fastcpu.kernels.tile import SUMS_IN_16_BITS
    from engines.backends.fastcpu.kernels.vectors import address_of, call_at
    from engines.backends.fastcpu.memory import aligned

    multiply = compile_in_background().result()[multiply_for(1)].address

    @njit(nogil=True)
    def run(a: Any, start: int, stride: int, tiles: int, sums: Any) -> None:
        for tile in range(tiles):
            columns = start + tile * stride
            ahead, width = columns + (stride if SUMS_IN_16_BITS else FETCH_DISTANCE), a.shape[1]
            call_at(multiply, (address_of(a), len(a), width, width, columns, address_of(sums), ahead, 0))

    weights = np.random.default_rng(0).integers(-127, 128, (2, 3000, 64 * 960), np.int8)

    def seconds(rows: int, stride: int) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(2) as pool:
            list(
                pool.map(
                    lambda half: run(
                        aligned((rows, 960), np.int8), half.ctypes.data, stride, 3000, aligned((rows, 64), np.int32)
                    ),
                    weights,
                )
            )
        return time.perf_counter() - started

    streaming, multiplying = ([seconds(*case) for _ in range(41)][1:] for case in ((1, 64 * 960), (96, 0)))
    low, middle, high = weights.nbytes / np.quantile(streaming, [0.9, 0.5, 0.1]) / 1e9
    print(f"memory: {middle:.0f} GB/s ({low:.0f} to {high:.0f})")
    print(f"int8: {96 * weights.nbytes / statistics.median(multiplying) / 1e9:.0f} billion multiply-adds a second")


def run_named(measurements: list[Callable[[], None]]) -> None:
    by_name = {measure.__name__: measure for measure in measurements}
    for name in sys.argv[1:] or by_name:
        by_name[name]()


if __name__ == "__main__":
    run_named([limits, starting, crowds, waiting, sampling, schemas, mlx])
