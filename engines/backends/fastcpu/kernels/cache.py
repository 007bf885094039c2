"""Keys and values as integers, laid out so that the tile can multiply with them.

The cache comes in pages of 64 positions. For one layer and one key head, a page holds
    header   4 bytes x [4][64 positions]: the key's scale, log2 of the value's, 1 over the value's, and the key's offset
    values  int8 [head / 64][16 fours of positions][64][4]
    keys    4 bytes x [head / 4 or head / 2][64 positions]
Queries and keys get 8 bits, or 16 in a layer where they are so long that 8 would blur the scores.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from .linear import quantize
from .narrow_tile import place_of_step
from .records import BLOCK, Constant, Rows, floats
from .tile import COLUMNS, ZERO
from .vectors import LANES, address_of, highest, inline, larger, load, magnitude, splat, store, sum_of_squares, view

PAGE = COLUMNS
KEY_SCALE, VALUE_BITS, VALUE_INVERSE, KEY_OFFSET = (PAGE * row for row in range(4))
"""Where each row of a page's header starts."""
VALUES_AT = 16 * PAGE


@register_jitable
def keys_at(head: int) -> int:
    return VALUES_AT + PAGE * head


@register_jitable
def page_bytes(head: int, key_size: int) -> int:
    """For one layer and one key head."""
    return keys_at(head) + PAGE * head * key_size


@inline
def block_and_head(blocks: Any, task: int, key_heads: int) -> tuple[int, int]:
    """Tasks go band by band, so that a thread meets the same rows as in the products; within one, by key head."""
    band = blocks[task // key_heads]
    place = task - band.band_first * key_heads
    return band.band_first + place % band.band_size, place // band.band_size


@inline
def place_head(x: Any, gains: int, normed_over: int, epsilon: float, rope: Any, out: int, size: int, zero: int) -> Any:
    """A query or key [head]: RMS-normed (if `normed_over` isn't 0), rotated by RoPE, and rounded. Returns its scale.

    `rope` is [head], the cosines and then the sines. x is overwritten.
    """
    half, gain = len(x) // 2, view(gains, x.shape, np.float32)
    norm = 1 / np.sqrt(sum_of_squares(x) / normed_over + epsilon) if normed_over else 1.0
    for at in range(0, half, LANES):
        a, b = load(x, at) * load(gain, at) * norm, load(x, half + at) * load(gain, half + at) * norm
        cos, sin = load(rope, at), load(rope, half + at)
        store(x, at, a * cos - b * sin)
        store(x, half + at, b * cos + a * sin)
    return quantize(x, np.intp(0), x, out, size, zero)[0]


class WriteKV(NamedTuple):
    """Write keys and values into the cache. A task is one block for one key head."""

    keys: Rows
    values: Rows
    rope: Rows
    gains: Constant
    normed_over: int
    epsilon: float
    key_heads: int
    key_size: int
    offset: int
    """Where this layer lies in a page."""


def write_kv(op: Any, step: Any, task: int, tasks: int, scratch: Any) -> None:
    blocks = view(step.blocks, (step.block_count,), BLOCK)
    own, key_head = block_and_head(blocks, task, op.key_heads)
    block, head, key_size = blocks[own], op.rope[2], op.key_size
    pages = view(block.pages, (block.position + block.tokens,), np.int64)
    rounded = view(scratch.queries, (head * key_size,), np.int8)
    fours = view(scratch.queries, (head * key_size // 4,), np.int32)
    for token in range(block.tokens):
        row, position = block.first + token, (block.position + token) % PAGE
        page = pages[(block.position + token) // PAGE] + op.offset + key_head * page_bytes(head, key_size)
        header = view(page + 4 * position, (4 * PAGE,), np.float32)

        key = view(address_of(floats(op.keys, row)) + 4 * key_head * head, (head,), np.float32)
        rope, zero = floats(op.rope, row), np.intp(0)
        header[KEY_SCALE] = place_head(key, op.gains, op.normed_over, op.epsilon, rope, scratch.queries, key_size, zero)
        keys = view(page + keys_at(head), (len(fours), PAGE), np.int32)
        for four in range(len(fours)):
            keys[place_of_step(four, len(fours), key_size), position] = fours[four]
        key_sum = np.int32(0)
        for at in range(head):
            key_sum += rounded[at]
        view(address_of(header), header.shape, np.int32)[KEY_OFFSET] = -ZERO * key_sum

        value = view(address_of(floats(op.values, row)) + 4 * key_head * head, (head,), np.float32)
        peak = splat(1e-6)
        for at in range(0, head, LANES):
            peak = larger(peak, magnitude(load(value, at)))
        inverse = np.float32(127) / highest(peak)
        for at in range(0, head, LANES):
            store(rounded, at, load(value, at) * inverse)
        values = view(page + VALUES_AT, (head // COLUMNS, PAGE // 4, COLUMNS, 4), np.int8)
        for part in range(head // COLUMNS):
            for at in range(COLUMNS):
                values[part, position >> 2, at, position & 3] = rounded[part * COLUMNS + at]
        header[VALUE_BITS] = -np.log2(inverse)
        header[VALUE_INVERSE] = inverse if inverse > 0 else 0  # a NaN here would reach the next chat to use the page
