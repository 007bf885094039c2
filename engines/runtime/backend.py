"""The inner seam: a back end only runs the model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import UnsupportedModel
from ..prompting.pictures import Placed
from ..prompting.vocabulary import Vocabulary
from .drafts import LONGEST_DRAFT, Bigrams, DraftCost
from .rows import Logits, Row
from .vision import Vision

if TYPE_CHECKING:
    from ..sources.lora import Lora


@dataclass(eq=False, frozen=True)
class Adapter:
    """A LoRA in the form that one back end applies it in."""

    layers: Any
    weight_bytes: int


class Feed(NamedTuple):
    """New tokens for the end of one slot."""

    slot: int
    tokens: Sequence[int]
    wanted: int
    """For how many of the last tokens logits are wanted: 0 in the middle of a prompt, above 1 with drafts or to score."""
    pictures: Sequence[Placed] = ()
    """All of the slot's, encoded. Tokens that see each other come in one feed."""
    adapter: Adapter | None = None
    """The same for all that a slot holds."""


class Sibling(NamedTuple):
    """A draft model."""

    backend: "Backend"
    size: float
    """As a share of the model's."""


class Backend(ABC):
    """A model with a cache per slot. It is built on one thread and only ever called on that one.

    Slots are numbered from 0 to `max_slots - 1` and start empty. The scheduler sees to it that token ids are
    below `vocab_size`, that no slot outgrows `context`, and that a step names a slot once.
    """

    vocabulary: Vocabulary
    context: int
    vocab_size: int
    precision: str
    weight_bytes: int | None = None
    """In memory, where that isn't the size of its files."""
    max_slots: int = 256
    max_running: int = 32
    """How many requests may share a step."""
    chunk_tokens: int = 256
    """The most prompt tokens in one step."""
    smallest_chunk: int = 8
    """While others are writing, a chunk shrinks to keep their pauses short, but not below this."""
    draft_cost: DraftCost = DraftCost(0.1)
    bigrams: Bigrams = ()
    """Worth finding where `draft_cost` is low."""
    sibling: Sibling | None = None
    rewinds_freely: bool = True
    """False for a cache that can only go back to a `snapshot`."""
    memory_limit: int | None = None
    """Bytes there are for caches, where they don't come from free main memory (a GPU, a fixed pool)."""
    vision: Vision | None = None
    why_no_pictures: str | None = None
    """For a model with a vision tower that this back end can't use."""

    @property
    def takes_drafts(self) -> bool:
        """Whether it can always drop the drafts of its last step."""
        return self.rewinds_freely

    @abstractmethod
    def step(self, feeds: Sequence[Feed]) -> Logits:
        """Append each feed to its slot. Returns the wanted logits in feed order, as [rows, vocab_size].

        They need only stay valid until the next step. After an exception, each of the slots is rewound to 0.
        Running out of memory is a `MemoryError`.
        """

    def rows(self, feeds: Sequence[Feed], temperatures: Sequence[float | None]) -> Sequence[Row]:
        """`step`, for the sampler. Each row is to be sampled at a temperature, or else all of it is needed."""
        return [Row.of(logits) for logits in self.step(feeds)]

    def adapter(self, lora: "Lora") -> Adapter:
        """It changes nothing that a step reads, so this alone may be called on any thread."""
        raise UnsupportedModel("its engine applies no adapters")

    def longest_draft(self, batch_size: int) -> int:
        """For each of so many replies in a step."""
        return LONGEST_DRAFT

    @abstractmethod
    def rewind(self, slot: int, length: int) -> int:
        """Keep at most the first `length` tokens, and say how many were kept. At 0, free the slot's memory."""

    @abstractmethod
    def memory(self, length: int) -> int:
        """Bytes of cache that a slot of `length` tokens takes."""

    def holds_back_decoding(self, written: Sequence[int], uncached: Sequence[int]) -> bool:
        """Whether the running replies, of so many tokens each, sit out a step that prefills prompts of these sizes."""
        return False

    def release_memory(self) -> None:  # noqa: B027 - most back ends hold on to nothing
        """Memory is short: give back to the system what no slot uses."""

    def copy(self, source: int, target: int, length: int) -> int:
        """Fill an empty slot with up to the first `length` tokens of another, and say how many it got."""
        return 0

    def snapshot(self, slot: int) -> None:  # noqa: B027 - only for caches that can't rewind freely
        """A later turn is likely to rewind to the slot's present length."""

    def prepare(self, spare_bytes: int) -> bool:
        """Nobody is waiting: spend a few milliseconds on what speeds up the next request. True if there is more.

        `spare_bytes` is what the caches leave of their budget.
        """
        return False

    def close(self) -> None:  # noqa: B027 - most back ends leave it to the garbage collector
        """Free the model."""
