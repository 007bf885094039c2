"""A pass's inputs: which chats share a call of attention, and where their tokens and pages lie."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...runtime.backend import Adapter, Feed
from ...runtime.vision import horizons, overlaps
from .pool import PADDING_PAGE, PAGE, Pool
from .vision import picture_positions

GATHERING = 8
"""Collecting a key from its page costs about as much as scoring it against this many queries."""


class Span(NamedTuple):
    feed: Feed
    start: int

    @property
    def size(self) -> int:
        return len(self.feed.tokens)

    @property
    def end(self) -> int:
        return self.start + self.size

    @property
    def pictures(self) -> list[Any]:
        """The features of those that its tokens are part of."""
        return [features for features, _, _ in overlaps(self.feed.pictures, self.start, self.size)]


class Shape(NamedTuple):
    """Of one call of attention. Chats with fewer queries or keys are padded."""

    chats: int
    queries: int
    keys: int

    @staticmethod
    def of(spans: Sequence[Span]) -> "Shape":
        return Shape(len(spans), max(span.size for span in spans), max(span.end for span in spans))

    @property
    def cost(self) -> int:
        return self.chats * (self.queries + GATHERING) * self.keys


class Block(NamedTuple):
    """The chats in one call of attention."""

    shape: Shape
    tokens: int
    """How many of the pass's are theirs."""
    positions: Any  # [chats, queries]. Padding repeats a chat's last.
    pages: Any  # [chats, pages]
    spread: Any = None  # [chats * queries]: each query's token, unless the tokens are already laid out so
    collect: Any = None  # [tokens]: each token's query
    horizons: Any = None  # [chats, queries]: a picture's token sees up to there, in the layers of `bidirectional`
    bidirectional: frozenset[str] = frozenset()
    rows: slice | None = None
    """Where a lone chat's keys lie in the pool, if they follow each other."""


class Inputs(NamedTuple):
    tokens: Any  # [1, tokens], or [chats, queries] for a model with recurrent layers
    positions: Any  # the same, or three of those
    writes: Any  # [tokens]: the pool's row for each one's key and value
    kept: Any  # the columns of `tokens` that get logits
    states: Any  # [chats]: the rows of their recurrent states, or None
    blocks: tuple[Block, ...]
    adapters: tuple[Adapter, ...] = ()
    masks: Any = None  # [adapters, tokens, 1]: which tokens have which, unless all have the same


def group(spans: Sequence[Span], spare_keys: int) -> list[list[Span]]:
    """As few blocks as keep padding from doubling the work. One more block costs as much as `spare_keys` keys."""
    groups: list[list[Span]] = []
    shape, needed = Shape(0, 0, 0), 0
    for cost, span in sorted(((Shape.of([span]).cost, span) for span in spans), key=lambda pair: -pair[0]):
        shape = Shape(shape.chats + 1, max(shape.queries, span.size), max(shape.keys, span.end))
        needed += cost
        if not groups or shape.cost > 2 * needed + spare_keys * GATHERING:
            groups.append([])
            shape, needed = Shape.of([span]), cost
        groups[-1].append(span)
    return groups


def lay_out(
    groups: Sequence[Sequence[Span]], pool: Pool, states: Pool | None, fixed: Shape | None = None
) -> tuple[Inputs, Any]:
    """The inputs, and which rows of their logits are wanted. With `fixed`, nothing else decides their shapes."""
    spans = [span for spans in groups for span in spans]
    blocks = tuple(_block(spans, pool, fixed) for spans in groups)
    total = sum(block.tokens for block in blocks)
    sizes = np.array([span.size for span in spans])
    firsts = np.arange(len(spans)) * fixed.queries if fixed else sizes.cumsum() - sizes
    places = np.concatenate([first + np.arange(size) for first, size in zip(firsts, sizes, strict=True)])
    wanted = np.concatenate(
        [first + np.arange(span.size - span.feed.wanted, span.size) for first, span in zip(firsts, spans, strict=True)]
    )
    lines = blocks[0].shape.chats if states else 1

    def padded(values: Any) -> Any:
        values = np.asarray(values)
        whole = np.zeros((*values.shape[:-1], total), np.int64)
        whole[..., places] = values
        return torch.from_numpy(whole.reshape(*values.shape[:-1], lines, -1))

    tokens = padded([token for span in spans for token in span.feed.tokens])
    in_chat = [(pool.pages[span.feed.slot], at) for span in spans for at in range(span.start, span.end)]
    writes = padded([pages[at // PAGE] * PAGE + at % PAGE for pages, at in in_chat]).flatten()
    in_pictures = picture_positions([span.feed for span in spans], [span.start for span in spans])
    positions = padded([at for _, at in in_chat] if in_pictures is None else in_pictures[:, 0])

    line, column = np.divmod(wanted, tokens.shape[1])
    kept = np.arange(tokens.shape[1]) if fixed else np.unique(column if len(column) else [0])
    rows = None
    if states:
        rows = torch.tensor([states.pages[span.feed.slot][0] for span in spans] + [PADDING_PAGE] * (lines - len(spans)))
    in_use, masks = {span.feed.adapter for span in spans}, None
    adapters = tuple(sorted(filter(None, in_use), key=id))
    if len(in_use) > 1:
        own = [[span.feed.adapter is adapter for span in spans for _ in range(span.size)] for adapter in adapters]
        masks = padded(own).view(len(adapters), -1, 1).bool()
    inputs = Inputs(tokens, positions, writes, torch.from_numpy(kept), rows, blocks, adapters, masks)
    return inputs, line * len(kept) + kept.searchsorted(column)


def _block(spans: Sequence[Span], pool: Pool, fixed: Shape | None) -> Block:
    shape = fixed or Shape.of(spans)
    starts, sizes = np.zeros((shape.chats, 1), np.int64), np.ones((shape.chats, 1), np.int64)
    pages = np.full((shape.chats, -(-shape.keys // PAGE)), PADDING_PAGE, np.int64)
    for chat, span in enumerate(spans):
        own = pool.pages[span.feed.slot]
        starts[chat], sizes[chat], pages[chat, : len(own)] = span.start, span.size, own
    offsets = np.minimum(np.arange(shape.queries), sizes - 1)
    block = Block(shape, shape.chats * shape.queries, torch.from_numpy(starts + offsets), torch.from_numpy(pages))
    if fixed:
        return block
    if sizes.sum() < block.tokens:
        spread = (sizes.cumsum(0) - sizes + offsets).ravel()
        collect = np.flatnonzero(np.arange(shape.queries) < sizes)
        block = block._replace(tokens=len(collect), spread=torch.from_numpy(spread), collect=torch.from_numpy(collect))
    if kinds := frozenset(kind for span in spans for features in span.pictures for kind in features.bidirectional):
        ends = [
            horizons(span.feed.pictures, span.start, span.size)[at] for span, at in zip(spans, offsets, strict=True)
        ]
        block = block._replace(horizons=torch.from_numpy(np.stack(ends)), bidirectional=kinds)
    if shape.chats == 1 and (np.diff(pages[0]) == 1).all():
        first = int(pages[0, 0]) * PAGE
        block = block._replace(rows=slice(first, first + shape.keys))
    return block


def tensors_in(inputs: Any) -> Iterator[Any]:
    for part in inputs:
        if isinstance(part, torch.Tensor):
            yield part
        elif isinstance(part, tuple):
            yield from tensors_in(part)


def map_tensors(inputs: Inputs, change: Callable[[Any], Any]) -> Inputs:
    def changed(record: Any) -> Any:
        return type(record)(*(change(part) if isinstance(part, torch.Tensor) else part for part in record))

    return changed(inputs)._replace(blocks=tuple(map(changed, inputs.blocks)))
