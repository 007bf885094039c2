"""Taking sequences through a transformers model one after another."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ...runtime.backend import Feed
from .adapters import LiveAdapters
from .vision import picture_positions, placing_pictures, token_types


def has_only_attention(model: Any, windows: bool = True) -> bool:
    kinds = (DynamicLayer, DynamicSlidingWindowLayer) if windows else (DynamicLayer,)
    return all(type(layer) in kinds for layer in DynamicCache(config=model.config).layers)


class Separate:
    """A pass for each sequence, on whatever cache the model makes. This works for every architecture."""

    def __init__(self, model: Any, adapters: LiveAdapters) -> None:
        self.model, self._adapters = model, adapters
        self.caches: dict[int, Any] = {}
        self.one_by_one = False
        """Some recurrent models can only go on from their cache with a single token."""
        self._takes = inspect.signature(model.forward).parameters
        names = ("cache", "past_key_values", "cache_params", "state")
        self._cache_name = next((name for name in names if name in self._takes), names[0])

    def forward(self, feeds: Sequence[Feed], lengths: Mapping[int, int]) -> Any:
        rows = []
        for feed in feeds:
            start, count = lengths.get(feed.slot, 0), len(feed.tokens)
            size = 1 if self.one_by_one and feed.slot in self.caches else count
            chunks = {at: feed._replace(tokens=feed.tokens[at : at + size]) for at in range(0, count, size)}
            logits = torch.cat([self._pass(chunk, start + at) for at, chunk in chunks.items()])
            rows.append(logits[len(logits) - feed.wanted :])
        return torch.cat(rows)

    def _pass(self, feed: Feed, start: int) -> Any:
        options = {self._cache_name: self.caches.get(feed.slot), "use_cache": True}
        if "logits_to_keep" in self._takes:
            options["logits_to_keep"] = max(feed.wanted, 1)
        if (positions := picture_positions([feed], [start])) is not None:
            options["position_ids"] = positions.to(self.model.device)
        ids = torch.tensor([list(feed.tokens)], device=self.model.device)
        with (
            placing_pictures(self.model, [feed], [start]),
            self._adapters.applying([feed.adapter] if feed.adapter else []),
        ):
            output = self.model(input_ids=ids, **options, **token_types(self.model, feed, start))
        self.caches[feed.slot] = getattr(output, self._cache_name)
        return output.logits[0]

    def can_trim(self, slot: int) -> bool:
        cache = self.caches[slot]
        return type(cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in cache.layers)

    def trim(self, slot: int, length: int) -> None:
        if length:
            self.caches[slot].crop(length - self.caches[slot].get_seq_length())
        else:
            self.caches.pop(slot, None)

    def save(self, slot: int, length: int) -> Any:
        return copy.deepcopy(self.caches[slot])

    def restore(self, slot: int, saved: Any) -> None:
        self.caches[slot] = copy.deepcopy(saved)


def cache_bytes(cache: Any) -> int:
    """The size of all the tensors in a cache of any kind."""
    if isinstance(cache, torch.Tensor):
        return int(cache.nbytes)
    if isinstance(cache, Mapping):
        return cache_bytes(list(cache.values()))
    if isinstance(cache, list | tuple):
        return sum(map(cache_bytes, cache))
    return cache_bytes(vars(cache)) if hasattr(cache, "__dict__") and not callable(cache) else 0
