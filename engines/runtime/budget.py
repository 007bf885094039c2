"""How much memory the chats' caches may take."""

from typing import NamedTuple

from ..errors import LoadError
from ..options import EngineOptions
from ..system.machine import free_memory
from .backend import Backend

RESTING_AFTER_SECONDS = 10
RESTING_BYTES = 512 * 2**20
RESERVE_BYTES = 512 * 2**20
"""With less free memory than this, idle chats give up their caches."""


class Budget(NamedTuple):
    total: int
    resting: int
    """Beyond this, chats that nobody has used for a while are dropped, so that a rush doesn't become the norm."""


def cache_budget(backend: Backend, options: EngineOptions) -> Budget:
    """One chat of the full context always fits. Memory that is set aside anyway is all used."""
    one_chat = backend.memory(backend.context)
    if options.cache_memory is None and backend.memory_limit is None:
        return Budget(max(free_memory() // 4, one_chat), max(RESTING_BYTES, 2 * one_chat))
    if options.cache_memory and options.cache_memory * 2**20 < one_chat:
        raise LoadError(
            f"One chat of {backend.context:,} tokens takes {-(-one_chat // 2**20):,} MB: "
            "raise --cache-memory or lower --context."
        )
    limits = [(options.cache_memory or 0) * 2**20, backend.memory_limit]
    total = max(one_chat, min(filter(None, limits), default=0))
    return Budget(total, total)
