"""The workloads. Each gives tokens a second, and gets the same prompts on every server."""

import random
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from benchmarks.clients import Client, Messages, Timed
from benchmarks.photos import NAMES, photo
from benchmarks.texts import Texts

FOLLOW_UPS = ("Explain that again for a beginner, at length.", "Give a detailed example of it.")


def said(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def _writing_speed(replies: list[Timed]) -> float:
    replies = [reply for reply in replies if reply.tokens > 1 and reply.arrivals]
    return sum(reply.tokens - 1 for reply in replies) / sum(reply.ended - reply.arrivals[0] for reply in replies)


def solo(client: Client, texts: Texts) -> float:
    """128 tokens of open-ended prose, counted from the first."""
    return _writing_speed([client.chat(said(texts.story()), 128) for _ in range(2)])


def rewrite(client: Client, texts: Texts) -> float:
    """The same, fixing the spelling of a 140-token passage."""
    return _writing_speed([client.chat(said(texts.misspelt(140)), 128) for _ in range(3)])


def paste(client: Client, texts: Texts, tokens: int = 1500) -> float:
    """1,500 prompt tokens over the time to the first reply token."""
    reply = client.chat(said(texts.passage(tokens - 40) + "\n\nSum this up."), 1)
    return reply.prompt_tokens / reply.wait


def crowd(client: Client, texts: Texts, people: int = 8) -> float:
    """8 people at once, 3 turns each, opening with a 200-token passage; 64-token replies, over the whole time."""

    def person(number: int, opening: str) -> int:
        messages, tokens = Messages(), 0
        for text in (f"{opening}\n\nDiscuss this in detail.", *FOLLOW_UPS):
            reply = client.chat(messages := messages + said(text), 64, user=f"person-{number}")
            messages, tokens = [*messages, {"role": "assistant", "content": reply.text}], tokens + reply.tokens
        return tokens

    openings, started = [texts.passage(200) for _ in range(people)], perf_counter()
    with ThreadPoolExecutor(people) as pool:
        return sum(pool.map(person, range(people), openings)) / (perf_counter() - started)


def long_read(client: Client, texts: Texts) -> float:
    """A paste of 7,000 tokens."""
    return paste(client, texts, 7000)


def long_write(client: Client, texts: Texts) -> float:
    """Prose after 7,000 tokens of context."""
    return _writing_speed([client.chat(said(f"{texts.passage(6900)}\n\nIgnore that. {texts.story()}"), 128)])


def picture(client: Client, texts: Texts) -> float:
    """Pictures a minute, from the time between sending a fresh 1024 x 768 JPEG and the first word."""
    rng = random.Random(texts.story())
    image = {"type": "image_url", "image_url": {"url": photo(rng.choice(NAMES), rng).url}}
    reply = client.chat([{"role": "user", "content": [image, {"type": "text", "text": "Describe this picture."}]}], 1)
    print(f"{reply.prompt_tokens} prompt tokens in {reply.wait:.2f} s", file=sys.stderr)
    return 60 / reply.wait


WORKLOADS: dict[str, Callable[[Client, Texts], float]] = {
    workload.__name__: workload for workload in (solo, rewrite, paste, crowd, long_read, long_write, picture)
}
HEADLINE = ("solo", "rewrite", "paste", "crowd")
