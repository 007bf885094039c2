"""Rewinding and copying for back ends on another library's caches, some of which can't drop their tail."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .backend import Backend, Feed, Logits

KEPT = 2
"""Snapshots per slot: one for a retry or the next turn, and one for an edit of the last message."""


class SnapshotBackend(Backend):
    def __init__(self) -> None:
        self.lengths: defaultdict[int, int] = defaultdict(int)
        self._snapshots: dict[int, list[tuple[int, Any]]] = {}

    @abstractmethod
    def _forward(self, feeds: Sequence[Feed]) -> Logits:
        """`step`, while `lengths` are still those before it."""

    @abstractmethod
    def _trim(self, slot: int, length: int) -> None:
        """`length` is always 0 unless the cache `rewinds_freely`."""

    @abstractmethod
    def _save(self, slot: int) -> Any:
        """A copy of the slot's state that later steps won't change."""

    @abstractmethod
    def _restore(self, slot: int, state: Any) -> None:
        """Fill an empty slot from a saved state, which must stay as it is."""

    def _clone(self, source: int, target: int, length: int) -> None:
        """At least its first `length` tokens."""
        self._restore(target, self._save(source))

    def step(self, feeds: Sequence[Feed]) -> Logits:
        logits = self._forward(feeds)
        self._extend(feeds)
        return logits

    def _extend(self, feeds: Sequence[Feed]) -> None:
        for feed in feeds:
            self.lengths[feed.slot] += len(feed.tokens)

    def snapshot(self, slot: int) -> None:
        self._snapshots[slot] = [*self._snapshots.get(slot, []), (self.lengths[slot], self._save(slot))][-KEPT:]

    def rewind(self, slot: int, length: int) -> int:
        if length and length >= self.lengths[slot]:
            return self.lengths[slot]
        if self.rewinds_freely:
            self._trim(slot, length)
            self.lengths[slot] = length
            return length
        self._trim(slot, 0)
        return self._go_back(slot, slot, length)

    def copy(self, source: int, target: int, length: int) -> int:
        if not self.rewinds_freely and length < self.lengths[source]:
            return self._go_back(source, target, length)
        self._clone(source, target, min(length, self.lengths[source]))
        self.lengths[target] = self.lengths[source]
        self._snapshots[target] = list(self._snapshots.get(source, []))
        return self.rewind(target, length)

    def _go_back(self, source: int, target: int, length: int) -> int:
        self._snapshots[target] = usable = [entry for entry in self._snapshots.get(source, []) if entry[0] <= length]
        self.lengths[target] = 0
        if usable:
            self._restore(target, usable[-1][1])
            self.lengths[target] = usable[-1][0]
        return self.lengths[target]

    def _with_snapshots(self, size: int) -> int:
        return size if self.rewinds_freely else size * (1 + KEPT)
