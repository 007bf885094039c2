"""What drafts cost on this machine, measured from the steps that run anyway."""

import statistics
import time
from collections import defaultdict, deque
from typing import NamedTuple

from .drafts import DraftCost

SAMPLES, GUESS_COUNTS_AS = 63, 8
STALE_SECONDS = 30
"""A cost that was measured too high stops the drafts that would correct it, so it must be forgotten."""


class Median:
    def __init__(self) -> None:
        self._values: deque[float] = deque(maxlen=SAMPLES)
        self._added = 0.0

    def add(self, value: float) -> None:
        self._values.append(value)
        self._added = time.monotonic()

    def given(self, guess: float) -> float:
        if time.monotonic() > self._added + STALE_SECONDS:
            self._values.clear()
        return statistics.median([*self._values, *[guess] * GUESS_COUNTS_AS])


class _Step(NamedTuple):
    replies: int
    drafted: int
    seconds: float


class StepCosts:
    """A step is only compared with the one before it, since the machine's speed and the chats' lengths drift."""

    def __init__(self) -> None:
        self._last: _Step | None = None
        self._plain_seconds = 0.0
        self.prefill_seconds = 0.0
        """For each token of a prompt."""
        self._rows: defaultdict[int, Median] = defaultdict(Median)  # by the number of replies
        self._draft_steps: defaultdict[int, Median] = defaultdict(Median)

    def of_drafts(self, stated: DraftCost, replies: int) -> DraftCost:
        cost = stated.shared_by(replies)
        if not cost.is_guess:
            return cost
        guess = max(cost.each, self._roofline(replies))
        return cost._replace(each=max(self._rows[replies].given(guess), guess / 4))

    def _roofline(self, replies: int) -> float:
        """A row costs what a prompt's token does, to the extent that arithmetic and not memory sets a step's pace."""
        if not self._plain_seconds:
            return 0.0
        share = min(self.prefill_seconds / self._plain_seconds, 1 / replies)
        return share * share * replies

    def of_draft_step(self, guess: float, replies: int) -> float:
        """A step of the draft model, as a share of the model's own."""
        return self._draft_steps[replies].given(guess)

    def add_step(self, cost: DraftCost, replies: int, drafted: int, seconds: float) -> None:
        last, self._last = self._last, _Step(replies, drafted, seconds)
        self._plain_seconds = seconds / (1 + cost.each * drafted + (cost.at_all if drafted else 0))
        if not last or last.replies != replies or last.drafted == drafted:
            return
        if not cost.at_all or (drafted and last.drafted):
            self._rows[replies].add((seconds - last.seconds) / (drafted - last.drafted) / self._plain_seconds)

    def add_draft_step(self, replies: int, seconds: float) -> None:
        if self._last and self._last.replies == replies:
            self._draft_steps[replies].add(seconds / self._plain_seconds)
