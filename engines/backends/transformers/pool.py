"""The memory of a paged cache."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from .copies import to_device

PAGE = 64
"""Positions in a page of keys and values."""
PADDING_PAGE = 0


class Saved(NamedTuple):
    length: int
    rows: dict[Hashable, Any]


class Pool:
    """Tensors with equally many rows, which slots hold in pages. A row that was never written may hold anything."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.tensors: dict[Hashable, Any] = {}
        self.pages: defaultdict[int, list[int]] = defaultdict(list)
        self.fewest_pages, self.most_pages = 1, 2**31
        """It doubles as it fills, between these sizes."""
        self.moves = 0
        """How often the tensors have changed their addresses."""
        self._capacity = 1
        self._free: set[int] = set()

    @property
    def row_bytes(self) -> int:
        return sum(int(tensor[0].nbytes) for tensor in self.tensors.values())

    def tensor(self, name: Hashable, like: Any) -> Any:
        """It is made on first use, with rows like those of `like`."""
        if name not in self.tensors:
            self.tensors[name] = self._empty(self._capacity, like)
        return self.tensors[name]

    def _empty(self, pages: int, like: Any) -> Any:
        if self.page_size == 1:
            return like.new_empty(pages, *like.shape[1:])
        # Each head's rows lie together, as attention reads them.
        _, heads, head = like.shape
        return like.new_empty(heads, pages * self.page_size, head).transpose(0, 1)

    def reserve(self, slot: int, length: int) -> None:
        """Pages follow each other where they can, since they are then read without a copy."""
        pages = self.pages[slot]
        lacking = -(-length // self.page_size) - len(pages)
        if lacking > len(self._free):
            needed = self._capacity + lacking - len(self._free)
            self._resize(max(self.fewest_pages, min(2 * needed, self.most_pages), needed))
        for _ in range(lacking):
            follower = pages[-1] + 1 if pages else None
            pages.append(follower if follower in self._free else min(self._free))
            self._free.remove(pages[-1])

    def trim(self, slot: int, length: int) -> None:
        kept = -(-length // self.page_size)
        self._free.update(self.pages[slot][kept:])
        del self.pages[slot][kept:]

    def shrink(self) -> None:
        """Give back what lies beyond the last page in use, if that is most of it."""
        needed = 1 + max((max(pages) for pages in self.pages.values() if pages), default=PADDING_PAGE)
        if 3 * needed < self._capacity:
            self._resize(needed)

    def clear(self) -> None:
        """No slot holds a page. The tensors will be made anew, wherever the model then is."""
        self.tensors.clear()
        self._resize(1)

    def _resize(self, capacity: int) -> None:
        """Tensor by tensor, so that it takes little memory. If that runs out midway, every page is still there."""
        self.moves += 1
        self._capacity = kept = min(capacity, self._capacity)
        self._free = {page for page in self._free if page < kept}
        for name in self.tensors:
            old = self.tensors[name]
            new = self._empty(capacity, old)
            new[: kept * self.page_size] = old[: kept * self.page_size]
            self.tensors[name] = new
        self._free.update(range(kept, capacity))
        self._capacity = capacity

    def _rows(self, slot: int, length: int) -> Any:
        firsts = np.array(self.pages[slot], np.int64) * self.page_size
        return (firsts[:, None] + np.arange(self.page_size)).ravel()[:length]

    def save(self, slot: int, length: int) -> Saved:
        rows = self._rows(slot, length)
        return Saved(length, {name: one[to_device(rows, one.device)] for name, one in self.tensors.items()})

    def restore(self, slot: int, saved: Saved) -> None:
        self.reserve(slot, saved.length)
        rows = self._rows(slot, saved.length)
        for name, values in saved.rows.items():
            self.tensor(name, values).index_copy_(0, to_device(rows, values.device), values)
