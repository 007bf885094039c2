"""The memory that visitors' requests hold: bodies, kept runs and answers that nobody has fetched."""

from collections import Counter
from typing import Self

from chatspace import limits
from chatspace.engines import Busy


class MemoryBudget:
    """Used only on the event loop."""

    def __init__(self) -> None:
        self._by_address: Counter[str] = Counter()
        self.total = 0

    def hold(self, address: str) -> "Hold":
        return Hold(self, address)

    def fits(self, address: str, size: int) -> bool:
        # Small requests, such as Stop, still get in beside the large ones.
        room = 2 if size <= limits.SMALL_REQUEST_BYTES else 1
        return (
            self.total + size <= room * limits.HELD_BYTES
            and self._by_address[address] + size <= room * limits.HELD_BYTES_PER_ADDRESS
        )

    def change(self, address: str, size: int) -> None:
        self.total += size
        self._by_address[address] += size
        if not self._by_address[address]:
            del self._by_address[address]


class Hold:
    """One request's share."""

    def __init__(self, budget: MemoryBudget, address: str) -> None:
        self._budget, self.address = budget, address
        self.size = 0

    def grow(self, size: int) -> None:
        self._budget.change(self.address, -self.size)
        fits = not size or self._budget.fits(self.address, self.size + size)
        self.size += size if fits else 0
        self._budget.change(self.address, self.size)
        if not fits:
            raise Busy("The server holds too many large requests. Try again shortly.")

    def take_over(self, more: int) -> "Hold":
        """A hold that outlives the request, with `more` bytes for its answer."""
        self.grow(more)
        kept = Hold(self._budget, self.address)
        kept.size, self.size = self.size, 0
        return kept

    def release(self) -> None:
        self._budget.change(self.address, -self.size)
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
