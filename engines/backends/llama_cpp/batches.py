"""Cutting a step into the batches that llama.cpp runs fastest on a CPU.

When every sequence in a batch brings as many tokens as the others, each attends to its own cache alone. In any other
batch, every token is taken past the caches of all the sequences.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

LONG_RUN = 64
"""From this many tokens of one sequence on, llama.cpp's attention is several times faster. Such a run stays whole."""


class Row(NamedTuple):
    slot: int
    position: int
    token: int
    output: int | None
    """Which row of the step's logits it gives."""


def even_batches(runs: Sequence[Sequence[Row]]) -> Iterator[Sequence[Row]]:
    """Each run is one slot's rows. They come out in their order."""
    yield from (run for run in runs if len(run) >= LONG_RUN)
    short = [run for run in runs if len(run) < LONG_RUN]
    ends = sorted(set(map(len, short)))
    if sum(map(len, short)) < LONG_RUN:  # so few rows lose less to the other caches than to a second pass
        ends = ends[-1:]
    for start, end in pairwise([0, *ends]):
        yield [row for run in short for row in run[start:end]]
