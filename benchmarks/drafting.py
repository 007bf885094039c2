"""What the draft model gains or costs, case by case: `python -m benchmarks.drafting [MODEL]`."""

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import chatspace
from benchmarks.results import with_range
from benchmarks.texts import Texts
from benchmarks.workloads import said

ROUNDS = 7


class Case(NamedTuple):
    prompt: Callable[[Texts], str]
    tokens: int
    temperature: float = 0.7
    people: int = 1


CASES = {
    "a story": Case(Texts.story, 64),
    "the first word": Case(Texts.story, 1),
    "a paste": Case(lambda texts: texts.passage(400), 16),
    "a crowd": Case(Texts.story, 32, people=8),
    "temperature 1.5": Case(Texts.story, 64, temperature=1.5),
    "in Finnish": Case(lambda texts: f"Kirjoita suomeksi pitkä tarina vuodesta {texts.story()[-5:]}", 64),
}


def speed_up(engine: Any, case: Case, seed: int) -> float:
    """With it and without take turns to go first, on one copy of the weights, since copies differ in speed."""
    texts, seconds, replies = Texts(seed), {}, {}
    prompts = [said(case.prompt(texts)) for _ in range(case.people)]
    sampling = chatspace.Sampling(max_tokens=case.tokens, temperature=case.temperature, seed=seed)
    scheduler = engine._scheduler
    speculator, draft_model = scheduler._speculator, scheduler._speculator._model
    for drafted in (True, False) if seed % 2 else (False, True):
        speculator._model = draft_model if drafted else None
        scheduler._slots.discard_idle()
        started = time.perf_counter()
        replies[drafted] = engine.generate_batch(prompts, sampling)
        seconds[drafted] = time.perf_counter() - started
        assert not min(reply.cached_tokens for reply in replies[drafted]), "a prompt was cached"
    speculator._model = draft_model
    assert replies[True] == replies[False], "the draft model changed a reply"
    return seconds[False] / seconds[True]


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    engine = chatspace.load(model, threads=2)
    seed = int(time.time())
    speed_up(engine, Case(Texts.story, 8), seed)
    for number, (name, case) in enumerate(CASES.items(), 1):
        ratios = [speed_up(engine, case, seed + number * ROUNDS + turn) for turn in range(ROUNDS)]
        print(f"{name}: {with_range(ratios, 2)} times the speed without it", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
