"""Attention over the paged cache, which transformers' model code calls in place of its own."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers

from .layout import Block, Inputs
from .pool import PAGE, Pool

PAGED = "chatspace_paged"


class Reach(NamedTuple):
    """The keys that a block attends to, in one kind of layer."""

    rows: Any  # [chats * keys] in the pool, or a slice of it
    mask: Any  # [chats, 1, queries * group, keys]


class PagedAttention:
    """For one pass. Nothing here reads a tensor's values on the host."""

    def __init__(self, inputs: Inputs, pool: Pool, windows: Mapping[int, int | None]) -> None:
        self._inputs, self._pool, self._windows = inputs, pool, windows
        self._written: list[tuple[Any, Any, int]] = []
        self._reaches: dict[Any, Reach] = {}

    def __call__(self, module: Any, query: Any, key: Any, value: Any, **options: Any) -> Any:
        """query, key and value are [lines, heads, columns, head], as the pass's tokens are [lines, columns]."""
        layer = self._write(module.layer_idx, key, value)
        queries, blocks = _by_token(query), self._inputs.blocks
        if len(blocks) == 1:
            output = self._attend(module, queries, 0, layer, options)
        else:
            parts = enumerate(queries.split([block.tokens for block in blocks]))
            output = torch.cat([self._attend(module, part, number, layer, options) for number, part in parts])
        return output.view(len(query), -1, *output.shape[1:]), None

    def _write(self, layer: int, key: Any, value: Any) -> int:
        """Returns the layer whose cache holds them. In Gemma 4, late layers are given an earlier one's."""
        for earlier_key, earlier_value, earlier in self._written:
            if key is earlier_key and value is earlier_value:
                return earlier
        self._written.append((key, value, layer))
        rows = self._inputs.writes.to(key.device)
        for name, new in (("keys", _by_token(key)), ("values", _by_token(value))):
            self._pool.tensor((layer, name), new).index_copy_(0, rows, new)
        return layer

    def _attend(self, module: Any, queries: Any, number: int, layer: int, options: dict[str, Any]) -> Any:
        """queries and the result are [tokens, heads, head]."""
        block, window = self._inputs.blocks[number], self._windows[layer]
        keys, values = self._pool.tensors[layer, "keys"], self._pool.tensors[layer, "values"]
        needs_its_own = options.get("softcap") is not None or options.get("s_aux") is not None
        group = 1 if needs_its_own else queries.shape[1] // keys.shape[1]
        if (kind := (number, window, group, queries.device)) not in self._reaches:
            self._reaches[kind] = _reach(block, window, group, queries)
        rows, mask = self._reaches[kind]

        chats = block.shape.chats
        keys, values = _gathered(keys, rows, chats), _gathered(values, rows, chats)
        if block.spread is not None:
            queries = queries.index_select(0, block.spread.to(queries.device))
        queries = queries.unflatten(0, (chats, -1))
        if needs_its_own:
            eager = sys.modules[type(module).__module__].eager_attention_forward
            output = eager(module, queries.transpose(1, 2), keys, values, mask, **options)[0].flatten(0, 1)
        else:
            output = _grouped_attention(queries, keys, values, mask, options.get("scaling"))
        return output if block.collect is None else output.index_select(0, block.collect.to(output.device))


def _by_token(states: Any) -> Any:
    return states.transpose(1, 2).flatten(0, 1)


def _gathered(cache: Any, rows: Any, chats: int) -> Any:
    """[chats, heads, keys, head]"""
    by_head = cache.transpose(0, 1)
    found = by_head[:, rows] if isinstance(rows, slice) else by_head.index_select(1, rows)
    return found.unflatten(1, (chats, -1)).transpose(0, 1)


def _grouped_attention(queries: Any, keys: Any, values: Any, mask: Any, scale: float | None) -> Any:
    """The heads that share keys count as further queries of one head, so that no key is repeated."""
    chats, count, heads, head = queries.shape
    key_heads = keys.shape[1]
    folded = queries.reshape(chats, count, key_heads, -1, head).transpose(1, 2).flatten(2, 3)
    output = torch.nn.functional.scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
    return output.unflatten(2, (count, -1)).transpose(1, 2).reshape(chats * count, heads, -1)


def _reach(block: Block, window: int | None, group: int, like: Any) -> Reach:
    positions = block.positions.to(like.device)
    slides = window is not None and window + block.shape.queries < block.shape.keys
    if window and slides:
        first = (positions[:, :1] - window + 1).clamp(min=0)
        keys = first + torch.arange(-(-(window + block.shape.queries) // 16) * 16, device=like.device)
    else:
        keys = torch.arange(block.shape.keys, device=like.device).expand(block.shape.chats, -1)

    ends = positions + 1
    if ("sliding_attention" if window else "full_attention") in block.bidirectional:
        ends = torch.maximum(ends, block.horizons.to(like.device))
    hidden = keys[:, None] >= ends[..., None]
    if window:
        hidden |= keys[:, None] <= positions[..., None] - window
    mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    mask = mask[:, :, None].expand(-1, -1, group, -1).flatten(1, 2)[:, None]

    if block.rows and not slides:
        return Reach(block.rows, mask)
    # A hidden key still counts if it isn't a number, so padding reads the chat's own last one, not a stale row.
    keys = torch.minimum(keys, positions[:, -1:])
    return Reach((block.pages.to(like.device).gather(1, keys // PAGE) * PAGE + keys % PAGE).flatten(), mask)


def _paged_attention(module: Any, query: Any, key: Any, value: Any, *_: Any, paged: Any, **options: Any) -> Any:
    options.pop("attention_mask", None)
    return paged(module, query, key, value, **options)


transformers.AttentionInterface.register(PAGED, _paged_attention)
