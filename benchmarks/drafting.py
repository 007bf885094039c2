"""What the draft model gains or costs, case by case: `python -m benchmarks.drafting [MODEL]`."""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import chatspace
from benchmarks.results import with_range
from benchmarks.texts import Texts
from benchmarks.workloads import said

ROUNDS = 5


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


def speed_up(drafted: chatspace.Engine, plain: chatspace.Engine, case: Case, seed: int) -> float:
    """Both write the same text, and take turns to go first."""
    texts, seconds, replies = Texts(seed), {}, {}
    prompts = [said(case.prompt(texts)) for _ in range(case.people)]
    sampling = chatspace.Sampling(max_tokens=case.tokens, temperature=case.temperature, seed=seed)
    for engine in (drafted, plain) if seed % 2 else (plain, drafted):
        started = time.perf_counter()
        replies[engine] = engine.generate_batch(prompts, sampling)
        seconds[engine] = time.perf_counter() - started
    assert replies[drafted] == replies[plain], "the draft model changed a reply"
    return seconds[plain] / seconds[drafted]


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    drafted, plain = chatspace.load(model, threads=2), chatspace.load(model, threads=2, draft_model="none")
    seed = int(time.time())
    speed_up(drafted, plain, Case(Texts.story, 8), seed)
    for number, (name, case) in enumerate(CASES.items(), 1):
        ratios = [speed_up(drafted, plain, case, seed + number * ROUNDS + turn) for turn in range(ROUNDS)]
        print(f"{name}: {with_range(ratios, 2)} times the speed without it", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
