"""Whether cost keeps in step with size, on awkward text: `python -m benchmarks.growth [READER ...]`.

It exits with 1 if ten times the text costs over 15 times the time or memory.
"""

import contextlib
import gc
import random
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.readers import FRAMES, READERS, REPEATED
from chatspace import ChatspaceError

USUAL_CHARACTERS = 2000
MOST_GROWTH = 15
NOISE_SECONDS, NOISE_BYTES = 0.001, 50_000
"""A smaller cost counts as this."""

Reader = Callable[[str], Any]


def seconds(read: Reader, text: str) -> float:
    started = time.perf_counter()
    with contextlib.suppress(ChatspaceError):
        read(text)
    return max(time.perf_counter() - started, NOISE_SECONDS)


def peak_bytes(read: Reader, text: str) -> float:
    tracemalloc.start()
    seconds(read, text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return max(peak, NOISE_BYTES)


def growth(cost: Callable[[Reader, str], float], read: Reader, usual: str, large: str) -> tuple[float, float]:
    """The ratio and the large text's cost. Noise only adds, so a high ratio is measured again."""
    small_cost, large_cost = cost(read, usual), cost(read, large)
    for _ in range(6):
        if large_cost / small_cost > 0.8 * MOST_GROWTH:
            gc.collect()
            small_cost, large_cost = min(small_cost, cost(read, usual)), min(large_cost, cost(read, large))
    return large_cost / small_cost, large_cost


class Row(NamedTuple):
    time_ratio: float
    seconds: float
    memory_ratio: float
    text: str


def measure(name: str) -> bool:
    read, chance, rows = READERS[name], random.Random(1), []
    seconds(read, "```c\nwarm up\n```")
    for unit, (before, behind) in [
        (unit, frame) for unit in REPEATED for frame in (FRAMES[0], *chance.sample(FRAMES[1:], 3))
    ]:
        count, cut = USUAL_CHARACTERS // len(unit), chance.randrange(1, len(unit + behind) + 1)
        usual, large = (before + unit * times + behind for times in (count, 10 * count))
        for texts in ((usual, large), (usual[:-cut], large[:-cut])):
            memory = growth(peak_bytes, read, *texts)[0] if not before else 0
            rows.append(Row(*growth(seconds, read, *texts), memory, before + unit * 2))
    ratio, longest = max(row.time_ratio for row in rows), max(row.seconds for row in rows)
    memory = max(row.memory_ratio for row in rows)
    print(
        f"{name}: at worst {ratio:.1f} times the time, {memory:.1f} times the memory, and {longest:.2f} s", flush=True
    )
    over = [row for row in rows if max(row.time_ratio, row.memory_ratio) > MOST_GROWTH]
    for ratio, longest, memory, text in over:
        print(f"    {text!r}: {ratio:.0f} times the time ({longest:.2f} s), {memory:.0f} times the memory")
    return not over


if __name__ == "__main__":
    gc.freeze()
    sys.exit(not all([measure(name) for name in sys.argv[1:] or READERS]))  # noqa: C419 - measure them all
