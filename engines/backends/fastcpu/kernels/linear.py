"""Matrix products in int8, with a scale per row of weights and per token."""

import math
from typing import Any

import numpy as np

from .tile import COLUMNS, FEW_ROWS, LINE, ZERO, fetch, fetch_to_write, multiply
from .vectors import (
    LANES,
    address_of,
    exp2,
    hadamard,
    highest,
    inline,
    kernel,
    larger,
    load,
    magnitude,
    multiply_add,
    smaller,
    splat,
    store,
    total,
)

SET, ADD, GATE = range(3)
"""What becomes of a product. With GATE, a tile's first 32 columns gate its last 32."""
FETCH_DISTANCE = 8192
LOG2_E = math.log2(math.e)
HALF_ROOT = math.sqrt(0.5)


@kernel
def quantize(x: Any, gain: Any, scratch: Any, out: Any, zero: int) -> tuple[float, float]:
    """out[width] = x * gain (if any), rotated and rounded to int8. Returns the scale, and x's sum of squares.

    The rotation spreads a few huge values over the whole row. Weights and activations both get it, and it is
    orthogonal, so their product doesn't change.
    """
    width = len(out)
    squares = splat(0)
    for at in range(0, width, 64):
        a, b, c, d = load(x, at), load(x, at + 16), load(x, at + 32), load(x, at + 48)
        squares = squares + (multiply_add(a, a, b * b) + multiply_add(c, c, d * d))
        if gain is not None:
            a, b, c, d = a * load(gain, at), b * load(gain, at + 16), c * load(gain, at + 32), d * load(gain, at + 48)
        a, b, c, d = hadamard(a), hadamard(b), hadamard(c), hadamard(d)
        a, b, c, d = a + b, a - b, c + d, c - d
        store(scratch, at, a + c)
        store(scratch, at + 16, b + d)
        store(scratch, at + 32, a - c)
        store(scratch, at + 48, b - d)
    distance = 64
    while 2 * distance < width:
        distance *= 2
    while distance >= 64:  # then between blocks of 64. At a width that is no power of two, some sit a round out
        for start in range(0, width - distance, 2 * distance):
            for at in range(start, min(start + distance, width - distance), LANES):
                a, b = load(scratch, at), load(scratch, at + distance)
                store(scratch, at, (a + b) * HALF_ROOT)
                store(scratch, at + distance, (a - b) * HALF_ROOT)
        distance //= 2
    peak = splat(1e-30)
    for at in range(0, width, 32):
        peak = larger(peak, larger(magnitude(load(scratch, at)), magnitude(load(scratch, at + 16))))
    scale = highest(peak) / np.float32(127)
    inverse = np.float32(1) / scale
    for at in range(0, width, LANES):
        store(out, at, multiply_add(load(scratch, at), inverse, zero))
    return scale / np.float32(8), total(squares)  # 8 is the length that the 64-wide transform adds


@inline
def _column(sums: Any, row: int, at: int, columns: Any, scale: float) -> Any:
    return multiply_add(load(sums, row * COLUMNS + at), load(columns, at) * scale, load(columns, COLUMNS + at))


@kernel
def project(a: Any, scales: Any, weights: Any, columns: Any, out: Any, tile: int, how: int, sums: Any) -> None:
    """One tile of 64 columns of a product.

    a [rows, width] and scales [rows] are the activations, weights [tiles, width * 64] the packed matrix, and
    columns [tiles, 3, 64] holds each column's scale, bias and (as int32) what takes out a zero point of 128.
    """
    start, header = address_of(weights[tile]), columns[tile]
    for at in range(0, 2 * header.nbytes, LINE):  # this tile's and the next one's
        fetch(address_of(header) + at)
    ahead, width = start + weights.shape[1], COLUMNS // 2 if how == GATE else COLUMNS
    if len(a) <= FEW_ROWS:
        ahead = start + FETCH_DISTANCE
        for row in range(len(a)):
            for at in range(0, 4 * width, LINE):
                fetch_to_write(address_of(out[row]) + 4 * tile * width + at)
    multiply(a, start, sums, ahead, address_of(header[2]) if ZERO else 0)
    for row in range(len(a)):
        target, scale = out[row], scales[row]
        if how == GATE:
            for at in range(0, 32, LANES):
                gate, up = _column(sums, row, at, header, scale), _column(sums, row, at + 32, header, scale)
                store(target, tile * width + at, gate * up / (exp2(smaller(gate * -LOG2_E, 80)) + 1))
        else:
            for at in range(0, COLUMNS, LANES):
                value, place = _column(sums, row, at, header, scale), tile * COLUMNS + at
                store(target, place, value + load(target, place) if how == ADD else value)
