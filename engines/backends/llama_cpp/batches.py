"""Cutting a step into the batches that llama.cpp runs fastest on a CPU.

When every sequence in a batch brings as many tokens as the others, each attends to its own cache alone. In any other
batch, every token is taken past the caches of all the sequences.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

LONG_RUN = 64
"""From this many tokens of one sequence on, llama.cpp's attention is several times faster. Such a run stays whole."""


class Row(NamedTuple):
    slot: int
    position: int
    token: int
    output: int | None
    """Which row of the step's logits it gives."""
    tile: "TileRow | None" = None


class TileRow(NamedTuple):
    """What stands in place of a token in a picture. llama.cpp takes one tile's rows in a batch of their own."""

    number: int
    embedding: Any
    axes: Any
    """Its place in time, height and width."""
    bidirectional: bool


def even_batches(runs: Sequence[Sequence[Row]]) -> Iterator[Sequence[Row]]:
    """Each run is one slot's rows. They come out in their order."""
    yield from (run for run in runs if len(run) >= LONG_RUN)
    short = [run for run in runs if len(run) < LONG_RUN]
    ends = sorted(set(map(len, short)))
    if sum(map(len, short)) < LONG_RUN:  # so few rows lose less to the other caches than to a second pass
        ends = ends[-1:]
    for start, end in pairwise([0, *ends]):
        yield [row for run in short for row in run[start:end]]


class Gathering:
    """Decoding can't share a prefill's pass over the weights. So for up to `steps` steps, replies that have just begun
    wait for the short prompts that came with them, and people who came together are decoded together."""

    def __init__(self, steps: int, longest_prompt: int) -> None:
        self._steps, self._longest_prompt = steps, longest_prompt
        self._waited = 0

    def holds_back(self, written: Sequence[int], uncached: Sequence[int]) -> bool:
        just_begun = max(written, default=0) == 1
        waits = self._waited < self._steps and just_begun and 0 < max(uncached, default=0) <= self._longest_prompt
        self._waited = self._waited + 1 if waits else 0
        return waits
