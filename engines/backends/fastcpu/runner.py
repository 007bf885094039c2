"""A packed language model, with each slot's cache."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from ...runtime.backend import Feed, Logits
from ...runtime.vision import horizons
from .adapters import runs_of
from .inputs import Inputs, Reading
from .interpreter import Interpreter, Stretch
from .kernels.cache import PAGE, WriteKV
from .kernels.records import WANTED, Rows, Span
from .kernels.recurrent import Convolve, DeltaRule
from .kernels.team import Team
from .memory import Pages
from .program import PICKS
from .states import States


class Runner:
    """The kernels check no bounds, so everything that indexes memory is checked here."""

    def __init__(self, folder: Path, slots: int, context: int, team: Team) -> None:
        self._interpreter = Interpreter(folder, team)
        self.program = program = self._interpreter.program
        self._inputs = Inputs(folder, self._interpreter, context)
        self.pages = Pages(slots, context, max(program.page_bytes, PAGE))
        self.states = States(program.state_bytes) if program.state_bytes else None
        self.lengths = [0] * slots
        self._context = context
        # Without logits, nothing after the last write to a cache is ever read.
        self._cache_operations = max(
            number
            for number, operation in enumerate(program.operations, 1)
            if isinstance(operation.arguments, WriteKV | Convolve | DeltaRule)
        )

    def memory(self, length: int) -> int:
        pages = -(-length // PAGE) * self.program.page_bytes
        return pages + self.states.slot_bytes if self.states and length else pages

    def rewind(self, slot: int, length: int) -> int:
        length = min(length, self.lengths[slot])
        self.lengths[slot] = length = self.states.rewind(slot, length) if self.states else length
        self.pages.resize(slot, length)
        return length

    def copy(self, source: int, target: int, length: int) -> int:
        self.lengths[target] = length = self.states.copy(source, target, length) if self.states else length
        self.pages.copy(source, target, length)
        return length

    def run(self, feeds: Sequence[Feed]) -> Logits:
        for feed in feeds:
            self._check(feed)
        readings, spans, adapters, ends, rows = [], [], [], {}, 0
        stretches: list[Stretch] = []
        for feed in sorted(feeds, key=lambda feed: id(feed.adapter)):  # so that an adapter's rows share its products
            tokens = feed.tokens
            self.lengths[feed.slot] += len(tokens)
            self.pages.resize(feed.slot, self.lengths[feed.slot])
            if self.states:
                drafts = max(feed.wanted - 1, 0)
                state, tokens = self.states.advance(feed.slot, tokens, drafts)
                spans.append(Span(rows, len(tokens), len(tokens) - drafts, state))
            readings.append(Reading(rows, self.lengths[feed.slot] - len(tokens), tokens, feed.pictures))
            stretches += self._stretches(readings[-1], feed.slot)
            adapters.append((feed.adapter, len(tokens)))
            ends[feed.slot] = rows = rows + len(tokens)
        wanted = [row for feed in feeds for row in range(ends[feed.slot] - feed.wanted, ends[feed.slot])]
        interpreter, program = self._interpreter, self.program
        interpreter.make_room(rows, len(wanted))
        self._inputs.fill(readings)
        interpreter.buffer(Rows(PICKS, 1, 0, 1, WANTED), len(wanted)).view(np.int32)[:, 0] = wanted
        plan = interpreter.plan(stretches, spans, len(wanted), runs_of(adapters))
        interpreter.run(plan, 0, len(program.operations) if wanted else self._cache_operations)
        return interpreter.buffer(program.output, len(wanted))[:, : program.output_width]  # type: ignore[no-any-return,unused-ignore]

    def _check(self, feed: Feed) -> None:
        start, count = self.lengths[feed.slot], len(feed.tokens)
        if start + count > self._context or not 0 <= feed.wanted <= count or not count:
            raise ValueError(f"a feed of {count} tokens doesn't fit at position {start}")
        if min(feed.tokens) < 0 or max(feed.tokens) >= self.program.output_width:
            raise ValueError("a token id lies outside the vocabulary")

    def _stretches(self, reading: Reading, slot: int) -> Iterator[Stretch]:
        first, position, count = reading.first, reading.position, len(reading.tokens)
        pages = self.pages.list_address(slot)
        if not reading.pictures:
            yield Stretch(first, count, position, pages)
            return
        for horizon, run in groupby(horizons(reading.pictures, position, count).tolist()):
            if horizon > self.lengths[slot]:
                raise ValueError("a picture whose tokens see each other must fit in one feed")
            count = len(list(run))
            yield Stretch(first, count, position, pages, horizon)
            first, position = first + count, position + count
