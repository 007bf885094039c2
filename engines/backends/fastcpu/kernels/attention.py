"""Attention over the cache's pages, on the same tile as the matrix products.

A query always walks the pages in the same order, so its result doesn't depend on what shares the step.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .cache import (
    KEY_OFFSET,
    KEY_SCALE,
    PAGE,
    VALUE_BITS,
    VALUE_INVERSE,
    VALUES_AT,
    block_and_head,
    keys_at,
    page_bytes,
    place_head,
)
from .records import BLOCK, Constant, Function, Rows, floats
from .tile import COLUMNS, LINE, ZERO, fetch
from .vectors import (
    LANES,
    address_of,
    call_at,
    exp2,
    highest,
    inline,
    keep_between,
    larger,
    load,
    multiply_add,
    power_of_two,
    smaller,
    soft_cap,
    splat,
    store,
    total,
    view,
)

WEIGHT_BITS = math.log2(127)
UNSEEN = -(2.0**30)


@inline
def _score(sums: Any, row: int, header: Any, scale: float, cap: float, low: int, high: int, scores: Any) -> float:
    """One query's base-2 scores for a page, of which it sees `low` up to `high`. Returns their ceiling.

    The values' scales are folded in, so that the weights can all be rounded against one peak.
    """
    peak = splat(UNSEEN)
    for at in range(0, PAGE, LANES):
        scales = load(header, KEY_SCALE + at) * scale
        if cap:
            score = soft_cap(load(sums, row * PAGE + at) * scales, cap) + load(header, VALUE_BITS + at)
        else:
            score = multiply_add(load(sums, row * PAGE + at), scales, load(header, VALUE_BITS + at))
        if low > 0 or high < PAGE:
            score = keep_between(score, low - at, high - at)
        store(scores, row * PAGE + at, score)
        peak = larger(score, peak)
    return np.ceil(highest(peak))


@inline
def _weigh(scores: Any, row: int, ceiling: float, header: Any, weights: Any) -> Any:
    """Round one query's weights, and return their sum (lane by lane) without the values' scales."""
    mass, shift = splat(0), splat(ceiling) - WEIGHT_BITS
    for at in range(0, PAGE, LANES):
        weight = exp2(load(scores, row * PAGE + at) - shift)
        store(weights, row * PAGE + at, weight)
        mass = multiply_add(weight, load(header, VALUE_INVERSE + at), mass)
    return mass


class Attend(NamedTuple):
    """Softmax attention. A task is one block's queries that share a key head."""

    queries: Rows
    rope: Rows
    gains: Constant
    normed_over: int
    epsilon: float
    scale: float
    cap: float
    """Both are for scores in base 2. A cap of 0 is none."""
    window: int
    bidirectional: int
    """Whether a block's horizon counts in this layer."""
    group: int
    key_heads: int
    key_size: int
    offset: int
    multiply_keys: Function
    multiply_values: Function
    target: Rows


def attend(op: Any, step: Any, task: int, tasks: int, scratch: Any) -> None:
    """Each query keeps running sums in `mixed` and `masses`, relative to the highest power of two that it has met."""
    blocks = view(step.blocks, (step.block_count,), BLOCK)
    own, key_head = block_and_head(blocks, task, op.key_heads)
    block = blocks[own]
    head, group, key_size, window, cap = op.rope[2], op.group, op.key_size, op.window, op.cap
    position, tokens, horizon = block.position, block.tokens, block.horizon * op.bidirectional
    rows, query_bytes, head_bytes = tokens * group, head * key_size, page_bytes(head, key_size)
    sums, scores = view(scratch.sums, (rows, PAGE), np.int32), view(scratch.scores, (rows, PAGE), np.float32)
    weights, mixed = view(scratch.weights, (rows, PAGE), np.uint8), view(scratch.mixed, (rows, head), np.float32)
    masses = view(scratch.masses, (rows, LANES), np.float32)
    shares = view(scratch.shares, (5, (rows + LANES - 1) // LANES * LANES), np.float32)
    query_scales, peaks, ceilings, olds, news = shares[0], shares[1], shares[2], shares[3], shares[4]

    for row in range(rows):
        token, number = block.first + row // group, key_head * group + row % group
        query = view(address_of(floats(op.queries, token)) + 4 * number * head, (head,), np.float32)
        rope, out, zero = floats(op.rope, token), scratch.queries + row * query_bytes, np.intp(ZERO)
        query_scales[row] = op.scale * place_head(
            query, op.gains, op.normed_over, op.epsilon, rope, out, key_size, zero
        )
        peaks[row] = UNSEEN
        store(masses, row * LANES, splat(0))
        for at in range(0, head, LANES):
            store(mixed, row * head + at, splat(0))

    first, last = max(0, position - window + 1) // PAGE, ((horizon if horizon else position + tokens) - 1) // PAGE
    pages, offset = view(block.pages, (last + 1,), np.int64), op.offset + key_head * head_bytes
    next_block, next_head = block_and_head(blocks, (task + 1) % tasks, op.key_heads)
    next_task_page = view(blocks[next_block].pages, (1,), np.int64)[0] + op.offset + next_head * head_bytes
    for number in range(first, last + 1):
        page = pages[number] + offset
        ahead = pages[number + 1] + offset if number < last else next_task_page
        header, keys = view(page, (4 * PAGE,), np.float32), keys_at(head)
        for at in range(0, VALUES_AT, LINE):
            fetch(ahead + at)
        offsets = page + 4 * KEY_OFFSET if ZERO and key_size == 1 else 0
        call_at(
            op.multiply_keys,
            (scratch.queries, rows, query_bytes, query_bytes, page + keys, scratch.sums, ahead + keys, offsets),
        )
        for token in range(tokens):
            after = position + token + 1 - number * PAGE
            low, high = after - window, horizon - number * PAGE if horizon else after
            for row in range(token * group, (token + 1) * group):
                ceilings[row] = _score(sums, row, header, query_scales[row], cap, low, high, scores)
        for at in range(0, rows, LANES):
            before, ceiling = load(peaks, at), load(ceilings, at)
            peak, seen = larger(before, ceiling), smaller(ceiling - UNSEEN, 1)
            store(peaks, at, peak)
            # A page that the query can't see changes nothing, to the bit: the old share is 1, and the new is 0.
            store(olds, at, power_of_two(before - peak))
            store(news, at, power_of_two(ceiling - peak) * seen)
        for row in range(rows):
            mass = _weigh(scores, row, ceilings[row], header, weights)
            store(masses, row * LANES, multiply_add(load(masses, row * LANES), olds[row], mass * news[row]))
        for part in range(head // COLUMNS):
            values = VALUES_AT + PAGE * part * COLUMNS
            call_at(
                op.multiply_values, (scratch.weights, rows, PAGE, PAGE, page + values, scratch.sums, ahead + values, 0)
            )
            for row in range(rows):
                old, new = olds[row], news[row]
                for at in range(0, COLUMNS, LANES):
                    place = row * head + part * COLUMNS + at
                    store(mixed, place, multiply_add(load(mixed, place), old, load(sums, row * COLUMNS + at) * new))

    for row in range(rows):
        inverse = np.float32(1) / total(load(masses, row * LANES))
        target, start = floats(op.target, block.first + row // group), (key_head * group + row % group) * head
        for at in range(0, head, LANES):
            store(target, start + at, load(mixed, row * head + at) * inverse)
