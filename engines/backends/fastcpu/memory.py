"""Aligned buffers, and the pool of cache pages."""

import ctypes
import math
import mmap
from typing import Any

import numpy as np

from .kernels.cache import PAGE

SLAB_BYTES = 32 * 2**20
"""Large enough that NumPy asks for huge pages."""
READY_BYTES = 64 * 2**20
"""Kept free and already written to. On a virtual machine, a first write can add a tenth to a prompt's time."""


def aligned(shape: tuple[int, ...], dtype: Any) -> Any:
    """Zeros that start on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _give_back(page: Any) -> None:
    """The page is not used again. Its slab is freed with its last page, and until then takes no memory for this one."""
    start = page.ctypes.data + -page.ctypes.data % mmap.PAGESIZE
    size = (page.ctypes.data + page.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0 and hasattr(mmap, "MADV_DONTNEED"):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


class Pages:
    """Each slot's pages. The pool grows with use and shrinks while idle. A page that is freed is the next to be used."""

    def __init__(self, slots: int, context: int, page_bytes: int) -> None:
        self._addresses = np.zeros((slots, -(-context // PAGE)), np.int64)
        self._first_list = self._addresses.ctypes.data
        self._page_bytes = page_bytes
        self._held: list[list[Any]] = [[] for _ in range(slots)]
        self._free: list[Any] = []
        self._untouched: list[Any] = []

    def list_address(self, slot: int) -> int:
        """Where the kernels find the addresses of the slot's pages."""
        return int(self._first_list + slot * self._addresses.strides[0])

    def resize(self, slot: int, length: int) -> None:
        held, count = self._held[slot], -(-length // PAGE)
        while len(held) > count:
            self._free.append(held.pop())
        while len(held) < count:
            held.append(self._free.pop() if self._free else self._new_page())
            self._addresses[slot, len(held) - 1] = held[-1].ctypes.data

    def prepare(self, spare_bytes: int) -> bool:
        """Get one more page ready if there are too few, or give one back if there are too many."""
        if len(self._free) * self._page_bytes > READY_BYTES:
            _give_back(self._free.pop())
        elif (len(self._free) + 1) * self._page_bytes <= min(READY_BYTES, spare_bytes):
            self._free.append(self._new_page())
            self._free[-1].fill(0)
        else:
            return False
        return True

    def release(self) -> None:
        while self._free:
            _give_back(self._free.pop())

    def _new_page(self) -> Any:
        if not self._untouched:
            self._untouched += list(aligned((-(-SLAB_BYTES // self._page_bytes), self._page_bytes), np.uint8))[::-1]
        return self._untouched.pop()

    def copy(self, source: int, target: int, length: int) -> None:
        self.resize(target, length)
        for original, page in zip(self._held[source], self._held[target], strict=False):
            page[:] = original
