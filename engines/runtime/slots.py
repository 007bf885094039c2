"""What each of the back end's slots holds, for whom, and which to reuse or give up."""

import math
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..contract import Visitor
from ..prompting.pictures import Placed
from ..system.machine import free_memory
from .backend import Adapter, Backend
from .budget import RESERVE_BYTES, RESTING_AFTER_SECONDS, Budget
from .request import Request, shared_length


@dataclass
class Slot:
    owner: Visitor
    settled: int
    """The length of the chat it was filled for. What lies beyond is one reply, which a retry may overwrite."""
    message_ends: list[int]
    pictures: Sequence[Placed]
    adapter: Adapter | None
    tokens: "array[int]" = field(default_factory=lambda: array("i"))


def _before_other_pictures(length: int, slot: Slot, request: Request) -> int:
    """Two pictures may have the same tokens. One counts only if it is the same, and all there."""
    for placed in request.prompt.pictures:
        if placed.start < length and (placed.end > length or placed not in slot.pictures):
            return placed.start
    return length


class Slots:
    """Reuse shows in timing, so beyond the public tokens a slot only serves the visitor who filled it.

    An anonymous visitor may be several people. They get whole messages or nothing, so no guess is ever partly right.
    """

    def __init__(self, backend: Backend, budget: Budget) -> None:
        self.budget = budget
        self._backend = backend
        self._memory_checked = 0.0
        self._slots: dict[int, Slot] = {}
        self._free = list(reversed(range(backend.max_slots)))
        self._idle: dict[int, tuple[int, float]] = {}  # slot: its bytes and since when, the least recently used first
        self._idle_bytes = 0

    @property
    def spare_bytes(self) -> int:
        """What the warm slots leave of the budget."""
        return self.budget.total - self._idle_bytes

    def length(self, slot: int) -> int:
        return len(self._slots[slot].tokens)

    def acquire(self, request: Request, running_bytes: int) -> None:
        """Give `request` a slot that holds as much of its start as possible, short of the last token."""
        source, length = self.best_source(request)
        own = source in self._idle and self._slots[source].owner == request.visitor
        if not (own and length >= self._slots[source].settled):
            if not self._free:
                self.discard(next(slot for slot in self._idle if slot != source))
            request.slot = slot = self._free.pop()
            self._slots[slot] = Slot(
                request.visitor, request.prompt.settled, request.message_ends, request.prompt.pictures, request.adapter
            )
            copied = 0
            if length and self.make_room(running_bytes, spare=source):
                copied = self._backend.copy(source, slot, length)
            self.extend(slot, request.tokens[:copied])
            if copied or not own or 2 * length < self.length(source):
                return
            self.discard(slot)  # there is no copy, and taking over the source saves more than it loses
        request.slot = source
        self._idle_bytes -= self._idle.pop(source)[0]
        self._slots[source].settled, self._slots[source].message_ends = request.prompt.settled, request.message_ends
        self._slots[source].pictures = request.prompt.pictures
        self.rewind(source, length)

    def best_source(self, request: Request) -> tuple[int, int]:
        """The slot that holds most of what `request` may reuse, and how many tokens that is."""
        best = (0, False, -1)
        for number, slot in self._slots.items():
            own = slot.owner == request.visitor
            most = min(request.reusable_length, len(slot.tokens) if own else request.public_length)
            preferred = own and number in self._idle
            if slot.adapter is not request.adapter or not most or (most, preferred) <= best[:2]:
                continue
            length = _before_other_pictures(shared_length(slot.tokens, request.tokens), slot, request)
            if own and request.visitor.anonymous:
                length = max([min(length, request.public_length), *(end for end in slot.message_ends if end <= length)])
            if length:
                best = max(best, (min(length, most), preferred, number))
        return best[2], best[0]

    def extend(self, slot: int, tokens: Sequence[int]) -> None:
        self._slots[slot].tokens.extend(tokens)

    def rewind(self, slot: int, length: int) -> None:
        if length < self.length(slot):
            del self._slots[slot].tokens[self._backend.rewind(slot, length) :]

    def release(self, slot: int) -> None:
        """Its request is over or paused. The slot stays warm until its memory or its number is needed."""
        if self.length(slot) > (ends := self._slots[slot].message_ends)[-1]:  # the reply
            self._slots[slot].message_ends = [*ends, self.length(slot)]
        self._idle[slot] = self._backend.memory(self.length(slot)), time.monotonic()
        self._idle_bytes += self._idle[slot][0]

    def discard(self, slot: int) -> None:
        self._idle_bytes -= self._idle.pop(slot, (0, 0))[0]
        del self._slots[slot]
        self._free.append(slot)
        self._backend.rewind(slot, 0)

    @property
    def any_idle(self) -> bool:
        return bool(self._idle)

    def discard_idle(self, size: float = math.inf) -> None:
        """Drop warm slots of about `size` bytes, the least recently used first, and give the memory back."""
        kept = self._idle_bytes - size
        while self._idle and self._idle_bytes > kept:
            self.discard(next(iter(self._idle)))
        self._backend.release_memory()

    def mind_free_memory(self) -> None:
        """The budget was set at the start, and others may have taken memory since. Linux kills rather than refuses."""
        if self._idle and self._backend.memory_limit is None and time.monotonic() > self._memory_checked + 1:
            self._memory_checked = time.monotonic()
            if (lacking := RESERVE_BYTES - free_memory()) > 0:
                self.discard_idle(lacking)

    def make_room(self, running_bytes: int, spare: int | None = None) -> bool:
        """Drop warm slots other than `spare`, and say whether all that is left fits."""
        while (slot := next((slot for slot in self._idle if slot != spare), None)) is not None:
            resting = time.monotonic() - self._idle[slot][1] > RESTING_AFTER_SECONDS
            if self._idle_bytes <= min(self.budget.total - running_bytes, self.budget.resting if resting else math.inf):
                break
            self.discard(slot)
        return self._idle_bytes + running_bytes <= self.budget.total
