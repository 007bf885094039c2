"""Aligned buffers, and the pool of cache pages."""

import math
from typing import Any

import numpy as np

from engines.fastcpu.attention import PAGE

SLAB_BYTES = 32 * 2**20
"""Large enough that NumPy asks for huge pages."""


def aligned(shape: tuple[int, ...], dtype: Any) -> Any:
    """Zeros that start on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


class Pages:
    """Each slot's pages. The pool grows with use, and a page that is given back is the next to be used."""

    def __init__(self, slots: int, context: int, page_bytes: int) -> None:
        self.addresses = np.zeros((slots, -(-context // PAGE)), np.int64)
        self._page_bytes = page_bytes
        self._held: list[list[Any]] = [[] for _ in range(slots)]
        self._free: list[Any] = []

    def resize(self, slot: int, length: int) -> None:
        held, count = self._held[slot], -(-length // PAGE)
        while len(held) > count:
            self._free.append(held.pop())
        while len(held) < count:
            if not self._free:
                self._free += list(aligned((-(-SLAB_BYTES // self._page_bytes), self._page_bytes), np.uint8))[::-1]
            self.addresses[slot, len(held)] = self._free[-1].ctypes.data
            held.append(self._free.pop())

    def copy(self, source: int, target: int, length: int) -> None:
        self.resize(target, length)
        for original, page in zip(self._held[source], self._held[target], strict=False):
            page[:] = original
