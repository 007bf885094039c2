"""Taking all of a step's chats through a transformers model together, on one paged cache."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import cache_utils

from ...runtime.backend import Feed
from .adapters import LiveAdapters
from .attention import PagedAttention
from .copies import to_device
from .graphs import Capture, Graphs, fixed_shape, most_queries
from .layout import Inputs, Shape, Span, group, lay_out, map_tensors
from .pool import PAGE, Pool, Saved
from .recurrent import RecurrentStates
from .vision import placing_pictures

STATELESS_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer, cache_utils.DummyLayer)
RECURRENT_LAYERS = (cache_utils.LinearAttentionLayer, cache_utils.LinearAttentionAndFullAttentionLayer)
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN makes a new plan for each new length."""
KEYS_PER_CALL, KEYS_PER_GRAPH = 1024, 16384
"""One more call of attention in each layer, or one more captured pass, costs about as much as so many keys."""


class Paged:
    """The tokens go through the weights as one long line. Recurrent layers need a line for each chat."""

    def __init__(self, model: Any, example: Any, adapters: LiveAdapters) -> None:
        """`example` is the cache that the model made for one chat."""
        self.model, self._adapters = model, adapters
        self.pool = Pool(PAGE)
        is_hybrid = any(type(layer) in RECURRENT_LAYERS for layer in example.layers)
        self.states = RecurrentStates(model, example) if is_hybrid else None
        self._windows = {number: getattr(layer, "sliding_window", None) for number, layer in enumerate(example.layers)}
        self.graphs: Graphs | None = None
        self._moves = 0

    @staticmethod
    def suits(model: Any, example: Any) -> bool:
        """Whether it is worth a trial. Qwen3.5 takes any attention, but doesn't say so."""
        if type(example) is not cache_utils.DynamicCache:
            return False
        kinds = {type(layer) for layer in example.layers}
        is_hybrid = bool(kinds & set(RECURRENT_LAYERS)) and kinds != {cache_utils.LinearAttentionLayer}
        return (
            (is_hybrid or bool(model.is_backend_compatible()))
            and kinds <= {*STATELESS_LAYERS, *RECURRENT_LAYERS}
            and not getattr(model.config.get_text_config(), "attention_chunk_size", None)
        )

    @property
    def pools(self) -> list[Pool]:
        return [self.pool, self.states.pool] if self.states else [self.pool]

    def use_graphs(self, new_capture: Callable[[], Capture]) -> None:
        self.graphs = Graphs(self.run, self._without_effect, new_capture)

    def forward(self, feeds: Sequence[Feed], lengths: Mapping[int, int]) -> Any:
        """The wanted logits, on the model's device."""
        spans = [Span(feed, lengths[feed.slot]) for feed in feeds]
        self._make_room(spans)
        parts, slots = [], []
        for groups, fixed in self._passes(spans):
            parts.append(self._pass(groups, fixed))
            slots += [span.feed.slot for spans in groups for span in spans for _ in range(span.feed.wanted)]
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
        rank = {feed.slot: number for number, feed in enumerate(feeds)}
        return _select(logits, np.argsort([rank[slot] for slot in slots], kind="stable"))

    def _make_room(self, spans: Sequence[Span]) -> None:
        for span in spans:
            self.pool.reserve(span.feed.slot, span.end)
            if self.states and not span.start:
                self.states.begin(span.feed.slot)
        moves = sum(pool.moves for pool in self.pools)
        if self.graphs is not None and moves != self._moves:
            self.graphs.clear()
        self._moves = moves

    def _passes(self, spans: list[Span]) -> Iterator[tuple[list[list[Span]], Shape | None]]:
        """Each pass's blocks, and its fixed shape if it is to be a graph."""
        if self.graphs is not None and not self.graphs.failed:
            longest = 1 if self.states else most_queries(sum(span.size == span.feed.wanted for span in spans) or 1)
            decoding = [span for span in spans if span.size == span.feed.wanted <= longest and not span.pictures]
            for block in group(decoding, KEYS_PER_GRAPH):
                yield [block], fixed_shape(Shape.of(block))
            taken = {span.feed.slot for span in decoding}
            spans = [span for span in spans if span.feed.slot not in taken]
        if self.states:
            alike = defaultdict(list)
            for span in spans:
                alike[span.size, span.feed.slot if span.pictures else None].append(span)
            for same_size in alike.values():
                for block in group(same_size, KEYS_PER_GRAPH):
                    yield [block], None
        elif spans:
            yield group(spans, KEYS_PER_CALL), None

    def _pass(self, groups: list[list[Span]], fixed: Shape | None) -> Any:
        inputs, wanted = lay_out(groups, self.pool, self.states.pool if self.states else None, fixed)
        device = self.model.device
        if fixed and self.graphs is not None and not self.graphs.failed:
            return self.graphs.run(inputs, to_device(wanted, device))
        spans = [span for spans in groups for span in spans]
        with placing_pictures(self.model, [span.feed for span in spans], [span.start for span in spans]):
            return _select(self.run(map_tensors(inputs, lambda tensor: to_device(tensor, device))), wanted)

    def run(self, inputs: Inputs) -> Any:
        """The plain pass. It never waits for the device, so it can be captured."""
        states = self.states.of(inputs.states) if self.states else contextlib.nullcontext()
        with states as cache, sdpa_kernel(WITHOUT_CUDNN), self._adapters.applying(inputs.adapters, inputs.masks):
            output = self.model(
                input_ids=inputs.tokens,
                position_ids=inputs.positions,
                logits_to_keep=inputs.kept,
                use_cache=cache is not None,
                paged=PagedAttention(inputs, self.pool, self._windows),
                **({} if cache is None else {"cache": cache}),
            )
        return output.logits.flatten(0, 1)

    def _without_effect(self, inputs: Inputs) -> AbstractContextManager[None]:
        """Keys and values need no undoing: the next pass writes the same rows."""
        return self.states.unchanged(inputs.states) if self.states else contextlib.nullcontext()

    def trim(self, slot: int, length: int) -> None:
        for pool in self.pools:
            pool.trim(slot, length)

    def save(self, slot: int, length: int) -> list[Saved]:
        saved = [self.pool.save(slot, length)]
        return [*saved, self.states.pool.save(slot, 1)] if self.states else saved

    def restore(self, slot: int, saved: list[Saved]) -> None:
        for pool, part in zip(self.pools, saved, strict=True):
            pool.restore(slot, part)


def _select(logits: Any, rows: Any) -> Any:
    if np.array_equal(rows, np.arange(len(logits))):
        return logits
    return logits[to_device(rows, logits.device)]
