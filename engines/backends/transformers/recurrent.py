"""The states of a hybrid model's convolutions and linear attention, for several chats in one pass."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicCache, LinearAttentionCacheLayerMixin

from .pool import Pool, Saved

KINDS = ("conv_states", "recurrent_states")


class State(NamedTuple):
    layer: int
    kind: str
    number: int


class RecurrentStates:
    """A row for each chat. The model's own cache layers update them, and take zeros for the start of a chat."""

    def __init__(self, model: Any, example: Any) -> None:
        """`example` is the cache that the model made for one chat."""
        self.pool = Pool(page_size=1)
        self._model = model
        self._cache = DynamicCache(config=model.config)
        self._cache.update = lambda keys, values, *_, **__: (keys, values)  # attention keeps those itself
        self._examples: dict[State, Any] = {}
        for index, layer in enumerate(example.layers):
            if isinstance(layer, LinearAttentionCacheLayerMixin):
                ours = self._cache.layers[index]
                for name in ("has_previous_state", "conv_kernel_size", *(f"is_{kind}_initialized" for kind in KINDS)):
                    setattr(ours, name, dict(getattr(layer, name)))
                for kind in KINDS:
                    for number, state in getattr(layer, kind).items():
                        if state is not None:
                            self._examples[State(index, kind, number)] = state

    @property
    def chat_bytes(self) -> int:
        return sum(int(state.nbytes) for state in self._examples.values())

    def begin(self, slot: int) -> None:
        # On ZeroGPU, the model has left the CPU since it made the examples.
        moved = self._model.device if self._model.device.type != "cpu" else None
        zeros: dict[Hashable, Any] = {
            name: torch.zeros_like(state, device=moved if state.is_cpu else None)
            for name, state in self._examples.items()
        }
        self.pool.restore(slot, Saved(1, zeros))

    @contextlib.contextmanager
    def of(self, rows: Any) -> Iterator[Any]:
        """A cache with these chats' states. What the model makes of them is kept."""
        places = [
            (getattr(self._cache.layers[state.layer], state.kind), state.number, self.pool.tensors[state])
            for state in self._examples
        ]
        for held, number, tensor in places:
            held[number] = tensor.index_select(0, rows.to(tensor.device))
        yield self._cache
        for held, number, tensor in places:
            tensor.index_copy_(0, rows.to(tensor.device), held.pop(number))

    @contextlib.contextmanager
    def unchanged(self, rows: Any) -> Iterator[None]:
        before = [(tensor, tensor[rows]) for tensor in self.pool.tensors.values()]
        try:
            yield
        finally:
            for tensor, values in before:
                tensor[rows] = values
