"""Two ways to take several sequences through a transformers model: in one pass, or one after another."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ...runtime.backend import Feed
from ...runtime.vision import horizons, overlaps
from .vision import picture_positions, placing_pictures, token_types

PACKED = "chatspace_packed"


def has_only_attention(model: Any, windows: bool = True) -> bool:
    kinds = (DynamicLayer, DynamicSlidingWindowLayer) if windows else (DynamicLayer,)
    return all(type(layer) in kinds for layer in DynamicCache(config=model.config).layers)


class Separate:
    """A pass for each sequence, on whatever cache the model makes. This works for every architecture."""

    def __init__(self, model: Any) -> None:
        self.model = model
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
        with placing_pictures(self.model, [feed], [start]):
            output = self.model(input_ids=ids, **options, **token_types(self.model, feed, start))
        self.caches[feed.slot] = getattr(output, self._cache_name)
        return output.logits[0]

    def can_trim(self, slot: int) -> bool:
        cache = self.caches[slot]
        return type(cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in cache.layers)

    def trim(self, slot: int, length: int) -> None:
        self.caches[slot].crop(length - self.caches[slot].get_seq_length())


class Packed:
    """All sequences as one long row, so that the weights are read once. Only attention takes them apart."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.caches: dict[int, dict[int, list[Any]]] = {}  # slot: layer: keys and values, with room to grow
        layers = DynamicCache(config=model.config).layers
        self._windows = {number: getattr(layer, "sliding_window", None) for number, layer in enumerate(layers)}
        self._spans: list[tuple[Feed, int]] = []  # each with its slot's length before this pass
        self._masks: dict[Any, Any] = {}

    @staticmethod
    def suits(model: Any) -> bool:
        return (
            bool(model.is_backend_compatible())
            and has_only_attention(model)
            and not getattr(model.config.get_text_config(), "attention_chunk_size", None)
        )

    def forward(self, feeds: Sequence[Feed], lengths: Mapping[int, int]) -> Any:
        starts = [lengths[feed.slot] for feed in feeds]
        self._spans, self._masks = list(zip(feeds, starts, strict=True)), {}
        tokens: list[int] = []
        wanted: list[int] = []
        for feed in feeds:
            tokens += feed.tokens
            wanted += range(len(tokens) - feed.wanted, len(tokens))
        positions = [position for feed, start in self._spans for position in range(start, start + len(feed.tokens))]
        ids, places = torch.tensor([[tokens], [positions]], device=self.model.device)
        rows = torch.tensor(wanted or [0], device=self.model.device)
        if (in_pictures := picture_positions(feeds, starts)) is not None:
            places = in_pictures.to(self.model.device)
        with placing_pictures(self.model, feeds, starts):
            output = self.model(input_ids=ids, position_ids=places, use_cache=False, logits_to_keep=rows, packed=self)
        return output.logits[0, : len(wanted)]

    def trim(self, slot: int, length: int) -> None:
        for held in self.caches[slot].values():
            if held[0].shape[2] > 2 * with_room(length):  # what lies beyond is never read, but it takes memory
                held[:] = [part[:, :, : with_room(length)].clone() for part in held]

    def attend(self, module: Any, query: Any, key: Any, value: Any, **options: Any) -> Any:
        """query, key and value are [1, heads, tokens, head]."""
        special = options.get("softcap") is not None or options.get("s_aux") is not None
        attention = sys.modules[type(module).__module__].eager_attention_forward if special else sdpa_attention_forward
        window, counts = self._windows.get(module.layer_idx), [len(feed.tokens) for feed, _ in self._spans]
        outputs = []
        for (feed, start), count, q, *new in zip(
            self._spans, counts, *(tensor.split(counts, 2) for tensor in (query, key, value)), strict=True
        ):
            first = max(0, start - window + 1) if window else 0
            k, v = (
                past[:, :, first : start + count] for past in self._remember(feed.slot, module.layer_idx, start, new)
            )
            mask = self._mask(start - first, count, window, q) if count > 1 else None
            if mask is not None and feed.pictures:
                mask = _with_pictures(mask, feed, start, first, window)
            outputs.append(attention(module, q, k, v, mask, **options)[0])
        return torch.cat(outputs, 1), None

    def _remember(self, slot: int, layer: int, start: int, new: list[Any]) -> list[Any]:
        held = self.caches.setdefault(slot, {}).setdefault(layer, [part[:, :, :0] for part in new])
        end = start + new[0].shape[2]
        for number, part in enumerate(new):
            if held[number].shape[2] < end:
                held[number] = torch.nn.functional.pad(held[number][:, :, :start], (0, 0, 0, with_room(end) - start))
            held[number][:, :, start:end] = part
        return held

    def _mask(self, before: int, count: int, window: int | None, like: Any) -> Any:
        if (key := (before, count, window, like.device)) not in self._masks:
            seen = torch.ones(count, before + count, dtype=torch.bool, device=like.device).tril(before)
            seen = seen.triu(before - window + 1) if window else seen
            self._masks[key] = like.new_zeros(1, 1, *seen.shape).masked_fill(~seen, torch.finfo(like.dtype).min)
        return self._masks[key]


def _with_pictures(mask: Any, feed: Feed, start: int, first: int, window: int | None) -> Any:
    """In some models a picture's tokens see each other. The mask's keys start at position `first`."""
    kind, count = "sliding_attention" if window else "full_attention", len(feed.tokens)
    if not any(kind in features.sees_ahead for features, _, _ in overlaps(feed.pictures, start, count)):
        return mask
    keys, ends = torch.arange(first, start + count), torch.from_numpy(horizons(feed.pictures, start, count))
    ahead = (keys > torch.arange(start, start + count)[:, None]) & (keys < ends[:, None])
    return mask.masked_fill(ahead.to(mask.device), 0)


def with_room(length: int) -> int:
    return -(-length // 128) * 128


def _packed_attention(module: Any, query: Any, key: Any, value: Any, *_: Any, packed: Packed, **options: Any) -> Any:
    options.pop("attention_mask", None)
    return packed.attend(module, query, key, value, **options)


transformers.AttentionInterface.register(PACKED, _packed_attention)


def cache_bytes(cache: Any) -> int:
    """The size of all the tensors in a cache of any kind."""
    if isinstance(cache, torch.Tensor):
        return int(cache.nbytes)
    if isinstance(cache, Mapping):
        return cache_bytes(list(cache.values()))
    if isinstance(cache, list | tuple):
        return sum(map(cache_bytes, cache))
    return cache_bytes(vars(cache)) if hasattr(cache, "__dict__") and not callable(cache) else 0
