"""Attention over a cache of 16-bit integers, on the same tile as the matrix products.

The cache comes in pages of 64 positions. For one layer and one key head, a page holds
    keys    int16 [head / 2][64 positions][2]
    values  int16 [head / 64][32 pairs of positions][64][2]
    scales  float32 [3][64 positions]: the key's scale, log2 of the value's, and 1 over the value's
A query always walks the pages in the same order, so its result doesn't depend on what shares the step.
"""

import math
from typing import Any

import numpy as np

from engines.fastcpu.tile import COLUMNS, multiply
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
# With these, no sum can overflow 32 bits: 32,767 squared for a score, and 64 x 8,191 x 4,095 for a page's values.
KEY_LENGTH, WEIGHT_PEAK, VALUE_PEAK = 32767, 8191, 4095
WEIGHT_BITS = math.log2(WEIGHT_PEAK - 1)
UNSEEN = -(2**30)


def page_bytes(head: int) -> int:
    """For one layer and one key head."""
    return PAGE * (4 * head + 12)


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
    values = view(page + 2 * PAGE * head, (head // COLUMNS, PAGE // 2, COLUMNS, 2), np.int16)
    scales = view(page + 4 * PAGE * head, (3, PAGE), np.float32)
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
            values[part, position >> 1, at, position & 1] = key[part * COLUMNS + at]
    scales[0, position], scales[1, position], scales[2, position] = key_scale, -np.log2(inverse), inverse


@inline
def _scores(sums: Any, row: int, at: int, scales: Any, scale: float, low: int, high: int) -> Any:
    """Base-2 scores, with the values' scales folded in so that the weights can be rounded against one peak."""
    scores = multiply_add(load(sums, row * PAGE + at), load(scales, at) * scale, load(scales, PAGE + at))
    return scores if low <= 0 and high >= PAGE else keep_between(scores, low - at, high - at)


@inline
def _weigh(scores: Any, shift: float, weights: Any, row: int, at: int, scales: Any, mass: Any) -> Any:
    weight = exp2(scores - shift)
    store(weights, row * PAGE + at, weight)
    return multiply_add(weight, load(scales, 2 * PAGE + at), mass)


@kernel
def attend(
    queries: Any, query_scales: Any, group: int, position: int, window: int, pages: Any, offset: int, spare: Any
) -> None:
    """Softmax attention of queries [tokens * group, head] that share a key head, into `spare.mixed`.

    The first token stands at `position`. `pages` lists the slot's page addresses, to which `offset` is added.
    Each query keeps a running sum, relative to the highest power of two that it has met.
    """
    rows, head = queries.shape
    sums, weights, mixed, masses, peaks, shares = spare
    for row in range(rows):
        peaks[row] = UNSEEN
        store(masses, row * LANES, splat(0))
        for at in range(0, head, LANES):
            store(mixed, row * head + at, splat(0))
    last = (position + rows // group - 1) // PAGE
    for number in range(max(0, position - window + 1) // PAGE, last + 1):
        page, ahead = pages[number] + offset, pages[min(number + 1, last)] + offset
        scales = view(page + 4 * PAGE * head, (3 * PAGE,), np.float32)
        multiply(queries, page, sums, ahead, 0)
        row = 0
        for high in range(position + 1 - number * PAGE, position + 1 - number * PAGE + rows // group):
            low = high - window
            for _ in range(group):
                shares[row, 0], shares[row, 1] = 1, 0
                if high > 0 and low < PAGE:
                    scale = query_scales[row]
                    a = _scores(sums, row, 0, scales, scale, low, high)
                    b = _scores(sums, row, 16, scales, scale, low, high)
                    c = _scores(sums, row, 32, scales, scale, low, high)
                    d = _scores(sums, row, 48, scales, scale, low, high)
                    ceiling = np.ceil(highest(larger(larger(a, b), larger(c, d))))
                    shift = ceiling - np.float32(WEIGHT_BITS)
                    mass = _weigh(
                        b, shift, weights, row, 16, scales, _weigh(a, shift, weights, row, 0, scales, splat(0))
                    )
                    mass = _weigh(d, shift, weights, row, 48, scales, _weigh(c, shift, weights, row, 32, scales, mass))
                    peak = max(peaks[row], np.int64(ceiling))
                    old = power_of_two(max(peaks[row] - peak, -60))
                    new = power_of_two(max(np.int64(ceiling) - peak, -60))
                    store(masses, row * LANES, multiply_add(load(masses, row * LANES), old, mass * new))
                    peaks[row], shares[row, 0], shares[row, 1] = peak, old, new
                row += 1
        for part in range(head // COLUMNS):
            values = 2 * PAGE * (head + part * COLUMNS)
            multiply(weights[:rows], page + values, sums, ahead + values, 0)
            for row in range(rows):
                for at in range(0, COLUMNS, LANES):
                    place = row * head + part * COLUMNS + at
                    added = load(sums, row * COLUMNS + at) * shares[row, 1]
                    store(mixed, place, multiply_add(load(mixed, place), shares[row, 0], added))
    for row in range(rows):
        inverse = np.float32(1) / total(load(masses, row * LANES))
        for at in range(0, head, LANES):
            store(mixed, row * head + at, load(mixed, row * head + at) * inverse)
