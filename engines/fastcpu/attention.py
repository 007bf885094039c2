"""Attention over a cache of integers, on the same tile as the matrix products.

The cache comes in pages of 64 positions. For one layer and one key head, a page holds
    keys    int16 [head / 2][64 positions][2]
    values  int8 [head / 64][16 fours of positions][64][4]
    scales  float32 [3][64 positions]: the key's scale, log2 of the value's, and 1 over the value's
Keys get 16 bits, since in some models a few of their numbers dwarf the rest.
A query always walks the pages in the same order, so its result doesn't depend on what shares the step.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from engines.fastcpu.tile import COLUMNS, LINE, fetch, multiply
from engines.fastcpu.vectors import (
    LANES,
    exp2,
    highest,
    inline,
    keep_between,
    kernel,
    larger,
    load,
    magnitude,
    multiply_add,
    power_of_two,
    splat,
    store,
    total,
    view,
)

PAGE = COLUMNS
KEY_LENGTH = 32767
"""Queries and keys are scaled to this length, so that no score can overflow 32 bits."""
VALUE_PEAK = 127
WEIGHT_BITS = math.log2(127)
UNSEEN = -(2.0**30)


@register_jitable
def page_bytes(head: int) -> int:
    """For one layer and one key head."""
    return PAGE * (3 * head + 12)


@inline
def _squares(x: Any) -> float:
    squares = splat(0)
    for at in range(0, len(x), LANES):
        squares = multiply_add(load(x, at), load(x, at), squares)
    return total(squares)


@kernel
def place_head(x: Any, gain: Any, turn: Any, normed: int, epsilon: float, out: Any) -> float:
    """A query or key: normed (over `normed` values, if not 0), turned by RoPE, and rounded. Returns its scale.

    x, gain and out are [head]; turn is [head], the cosines and then the sines. x is overwritten.
    """
    half = len(x) // 2
    norm = 1 / np.sqrt(_squares(x) / normed + epsilon) if normed else 1.0
    for at in range(0, half, LANES):
        a, b = load(x, at) * load(gain, at) * norm, load(x, half + at) * load(gain, half + at) * norm
        cos, sin = load(turn, at), load(turn, half + at)
        store(x, at, a * cos - b * sin)
        store(x, half + at, b * cos + a * sin)
    scale = (np.sqrt(_squares(x)) + np.float32(1e-15)) / np.float32(KEY_LENGTH)
    inverse = np.float32(1) / scale
    for at in range(0, len(x), LANES):
        store(out, at, load(x, at) * inverse)
    return scale


@kernel
def remember(page: int, position: int, key: Any, key_scale: float, value: Any) -> None:
    """Write a rounded key [head] and a value [head] into the page at that address. `key` is overwritten."""
    head = len(key)
    keys = view(page, (head // 2, PAGE, 2), np.int16)
    values = view(page + 2 * PAGE * head, (head // COLUMNS, PAGE // 4, COLUMNS, 4), np.int8)
    scales = view(page + 3 * PAGE * head, (3, PAGE), np.float32)
    for pair in range(head // 2):
        keys[pair, position, 0], keys[pair, position, 1] = key[2 * pair], key[2 * pair + 1]
    peak = splat(1e-6)
    for at in range(0, head, LANES):
        peak = larger(peak, magnitude(load(value, at)))
    inverse = np.float32(VALUE_PEAK) / highest(peak)
    for at in range(0, head, LANES):
        store(key, at, load(value, at) * inverse)
    for part in range(head // COLUMNS):
        for at in range(COLUMNS):
            values[part, position >> 2, at, position & 3] = key[part * COLUMNS + at]
    scales[0, position], scales[1, position], scales[2, position] = key_scale, -np.log2(inverse), inverse


@inline
def _score(sums: Any, row: int, scales: Any, scale: float, low: int, high: int, scores: Any) -> float:
    """One query's base-2 scores for a page, of which it sees `low` up to `high`. Returns their ceiling.

    The values' scales are folded in, so that the weights can all be rounded against one peak.
    """
    peak = splat(UNSEEN)
    for at in range(0, PAGE, LANES):
        score = multiply_add(load(sums, row * PAGE + at), load(scales, at) * scale, load(scales, PAGE + at))
        if low > 0 or high < PAGE:
            score = keep_between(score, low - at, high - at)
        store(scores, row * PAGE + at, score)
        peak = larger(score, peak)
    return np.ceil(highest(peak))


@inline
def _weigh(scores: Any, row: int, ceiling: float, scales: Any, weights: Any) -> Any:
    """Round one query's weights, and return their sum (lane by lane) without the values' scales."""
    mass, shift = splat(0), ceiling - np.float32(WEIGHT_BITS)
    for at in range(0, PAGE, LANES):
        weight = exp2(load(scores, row * PAGE + at) - shift)
        store(weights, row * PAGE + at, weight)
        mass = multiply_add(weight, load(scales, 2 * PAGE + at), mass)
    return mass


@kernel
def attend(
    queries: Any,
    query_scales: Any,
    group: int,
    position: int,
    window: int,
    pages: Any,
    offset: int,
    then: int,
    spare: Any,
) -> None:
    """Softmax attention of queries [tokens * group, head] that share a key head.

    The first token stands at `position`. `pages` lists the slot's page addresses, to which `offset` is added.
    `then` is the page that this thread will most likely read next.
    Each query keeps running sums in `mixed` and `masses`, relative to the highest power of two that it has met.
    """
    rows, head = queries.shape
    sums, scores, weights, mixed, masses, peaks = spare
    for row in range(rows):
        peaks[row, 0] = UNSEEN
        store(masses, row * LANES, splat(0))
        for at in range(0, head, LANES):
            store(mixed, row * head + at, splat(0))
    first, last = max(0, position - window + 1) // PAGE, (position + rows // group - 1) // PAGE
    for number in range(first, last + 1):
        page = pages[number] + offset
        ahead = pages[number + 1] + offset if number < last else then
        scales = view(page + 3 * PAGE * head, (3 * PAGE,), np.float32)
        for at in range(3 * PAGE * head, page_bytes(head), LINE):
            fetch(ahead + at)
        multiply(queries, page, sums, ahead, 0)
        for token in range(rows // group):
            high = position + token + 1 - number * PAGE
            for row in range(token * group, (token + 1) * group):
                peaks[row, 1] = _score(sums, row, scales, query_scales[row], high - window, high, scores)
        for row in range(rows):
            before, ceiling = peaks[row, 0], peaks[row, 1]
            peaks[row, 0] = peak = max(before, ceiling)
            # A page that the query can't see changes nothing, to the bit: the old share is 1, and the new is 0.
            old, new = power_of_two(before - peak), power_of_two(ceiling - peak) * np.float32(ceiling > UNSEEN)
            mass = _weigh(scores, row, ceiling, scales, weights)
            store(masses, row * LANES, multiply_add(load(masses, row * LANES), old, mass * new))
            peaks[row, 2], peaks[row, 3] = old, new
        for part in range(head // COLUMNS):
            values = PAGE * (2 * head + part * COLUMNS)
            multiply(weights[:rows], page + values, sums, ahead + values, 0)
            for row in range(rows):
                old, new = peaks[row, 2], peaks[row, 3]
                for at in range(0, COLUMNS, LANES):
                    place = row * head + part * COLUMNS + at
                    store(mixed, place, multiply_add(load(mixed, place), old, load(sums, row * COLUMNS + at) * new))
    for row in range(rows):
        inverse = np.float32(1) / total(load(masses, row * LANES))
        for at in range(0, head, LANES):
            store(mixed, row * head + at, load(mixed, row * head + at) * inverse)
