"""The recurrent layers' state of each slot.

A state can't go back, so it never takes in a draft: the drafts that turn out right are read again with the next step.
To go back further there are snapshots.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .memory import aligned

SNAPSHOT_BYTES = 8 * 2**20
"""A slot keeps as many as fit in this, but from 2 (for a retry, and for an edit of the last message) to 16."""


@dataclass
class _State:
    values: Any
    length: int = 0
    unread: list[int] = field(default_factory=list)
    """The slot's tokens beyond `length`."""
    snapshots: list[tuple[int, Any]] = field(default_factory=list)


class States:
    def __init__(self, size: int) -> None:
        self._size = size
        self._kept = min(max(SNAPSHOT_BYTES // size, 2), 16)
        self._slots: dict[int, _State] = {}
        self.slot_bytes = size * (1 + self._kept)

    def advance(self, slot: int, tokens: Sequence[int], drafts: int) -> tuple[int, list[int]]:
        """The state's address, and all the tokens that it must be given now. The last `drafts` will leave no mark."""
        if slot not in self._slots:
            self._slots[slot] = _State(aligned((self._size,), np.uint8))
        state = self._slots[slot]
        given = [*state.unread, *tokens]
        state.length, state.unread = state.length + len(given) - drafts, given[len(given) - drafts :]
        return state.values.ctypes.data, given

    def snapshot(self, slot: int) -> None:
        state = self._slots[slot]
        state.snapshots = [*state.snapshots, (state.length, state.values.copy())][-self._kept :]

    def rewind(self, slot: int, length: int) -> int:
        state = self._slots.get(slot)
        if state and length >= state.length > 0:
            del state.unread[length - state.length :]
            return length
        return self.copy(slot, slot, length)

    def copy(self, source: int, target: int, length: int) -> int:
        """Says how many tokens the target now stands for."""
        original = self._slots.get(source)
        self._slots.pop(target, None)
        if original is None:
            return 0
        snapshots = [snapshot for snapshot in original.snapshots if snapshot[0] <= length]
        if length >= original.length > 0:
            kept, values, unread = original.length, original.values, original.unread[: length - original.length]
        elif snapshots:
            (kept, values), unread = snapshots[-1], []
        else:
            return 0
        own = original.values if source == target else aligned((self._size,), np.uint8)
        own[:] = values
        self._slots[target] = _State(own, kept, unread, snapshots)
        return kept + len(unread)
