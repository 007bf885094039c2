"""Keys and values as integers, laid out so that the tile can multiply with them.

The cache comes in pages of 64 positions. For one layer and one key head, a page holds
    header   4 bytes x [4][64 positions]: the key's scale, log2 of the value's, 1 over the value's, and the key's offset
    values  int8 [head / 64][16 fours of positions][64][4]
    keys    4 bytes x [head / 4 or head / 2][64 positions]
Queries and keys get 8 bits, or 16 in a layer where they are so long that 8 would blur the scores.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from .linear import quantize
from .tile import COLUMNS, ZERO
from .vectors import (
    LANES,
    address_of,
    highest,
    inline,
    kernel,
    larger,
    load,
    magnitude,
    multiply_add,
    splat,
    store,
    total,
    view,
)

PAGE = COLUMNS
KEY_SCALE, VALUE_BITS, VALUE_INVERSE, KEY_OFFSET = (PAGE * row for row in range(4))
"""Where each row of a page's header starts."""
VALUES_AT = 16 * PAGE
WIDE_LENGTH = 32767
"""In 16 bits, queries and keys are scaled to this length, so that no score can overflow 32 bits."""


@register_jitable
def keys_at(head: int) -> int:
    return VALUES_AT + PAGE * head


@register_jitable
def page_bytes(head: int, key_bytes: int) -> int:
    """For one layer and one key head."""
    return keys_at(head) + PAGE * head * key_bytes


@inline
def _squares(x: Any) -> float:
    squares = splat(0)
    for at in range(0, len(x), LANES):
        squares = multiply_add(load(x, at), load(x, at), squares)
    return total(squares)


@kernel
def place_head(x: Any, gain: Any, cos_sin: Any, normed: int, epsilon: float, out: Any, zero: int) -> float:
    """A query or key: normed (over `normed` values, if not 0), rotated by RoPE, and rounded. Returns its scale.

    x and gain are [head]; cos_sin is [head], the cosines and then the sines. x is overwritten.
    out is [head] bytes, which carry the zero point `zero`, or twice as many.
    """
    head, half = len(x), len(x) // 2
    norm = 1 / np.sqrt(_squares(x) / normed + epsilon) if normed else 1.0
    for at in range(0, half, LANES):
        a, b = load(x, at) * load(gain, at) * norm, load(x, half + at) * load(gain, half + at) * norm
        cos, sin = load(cos_sin, at), load(cos_sin, half + at)
        store(x, at, a * cos - b * sin)
        store(x, half + at, b * cos + a * sin)
    if len(out) == head:
        return quantize(x, None, x, out, zero)[0]
    scale = (np.sqrt(_squares(x)) + np.float32(1e-15)) / np.float32(WIDE_LENGTH)
    inverse, wide = np.float32(1) / scale, view(address_of(out), (head,), np.int16)
    for at in range(0, head, LANES):
        store(wide, at, load(x, at) * inverse)
    return scale


@kernel
def remember(page: int, position: int, key: Any, key_scale: float, value: Any) -> None:
    """Write a rounded key's bytes and a value [head] into the page at that address. `key` is overwritten."""
    head, fours = len(value), view(address_of(key), (len(key) // 4,), np.int32)
    header = view(page + 4 * position, (4 * PAGE,), np.float32)
    values = view(page + VALUES_AT, (head // COLUMNS, PAGE // 4, COLUMNS, 4), np.int8)
    keys = view(page + keys_at(head), (len(fours), PAGE), np.int32)
    for four in range(len(fours)):
        keys[four, position] = fours[four]
    view(address_of(header), header.shape, np.int32)[KEY_OFFSET] = -ZERO * key.sum()
    peak = splat(1e-6)
    for at in range(0, head, LANES):
        peak = larger(peak, magnitude(load(value, at)))
    inverse = np.float32(127) / highest(peak)
    for at in range(0, head, LANES):
        store(key, at, load(value, at) * inverse)
    for part in range(head // COLUMNS):
        for at in range(COLUMNS):
            values[part, position >> 2, at, position & 3] = key[part * COLUMNS + at]
    header[KEY_SCALE], header[VALUE_BITS] = key_scale, -np.log2(inverse)
    header[VALUE_INVERSE] = inverse if inverse > 0 else 0  # a NaN here would reach the next chat to use the page
