"""Matrix products in 8 or 16 bits, with a scale per row of weights and per token."""

import math
from typing import Any, NamedTuple

import numpy as np

from .lora import lora_up
from .narrow_tile import MAX_COLUMN_NORM, MAX_ROW_NORM, is_narrow
from .records import Constant, Function, Rows, Weights, floats, integers, row_count, share
from .tile import COLUMNS, FEW_ROWS, LINE, SUMS_IN_16_BITS, ZERO, fetch, fetch_to_write
from .vectors import (
    LANES,
    address_of,
    call_at,
    group_sums,
    hadamard,
    highest,
    inline,
    kernel,
    larger,
    load,
    magnitude,
    multiply_add,
    over_sigmoid,
    pair_sums,
    splat,
    store,
    sum_of_squares,
    total,
    view,
)

SET, ADD, GATE, ACTIVATE = range(4)
"""What becomes of a product. With GATE, a tile's first 32 columns are activated, and multiply its last 32."""
FETCH_DISTANCE = 8192
HALF_ROOT = math.sqrt(0.5)
WIDE_LENGTH = 46000
"""In 16 bits, a row is scaled to at most this length, so that no product of two can overflow 32 bits."""


@inline
def _least_scale_without_overflow(x: Any, width: int, is_column: bool) -> float:
    """With it, neither a pair of products nor a group of them can overflow."""
    squares, pairs = splat(0), splat(0)
    for at in range(0, width, 2 * LANES):
        a, b = load(x, at), load(x, at + LANES)
        squares = larger(squares, group_sums(multiply_add(a, a, b * b)))
        if is_column:
            pairs = larger(pairs, larger(magnitude(pair_sums(a)), magnitude(pair_sums(b))))
    longest = np.float32(MAX_COLUMN_NORM if is_column else MAX_ROW_NORM)
    return max(np.sqrt(highest(squares)) / longest, highest(pairs) / np.float32(127))


@kernel
def quantize(x: Any, gains: int, scratch: Any, out: int, size: int, zero: int) -> tuple[float, float]:
    """x times the gains at that address (if not 0), rotated, and rounded to numbers of `size` bytes at `out`.

    Returns the scale, and x's sum of squares. Single bytes carry the zero point `zero`.
    The rotation spreads a few huge values over the whole row. Weights and activations both get it, and it is
    orthogonal, so their product doesn't change.
    """
    width, gain = len(x), view(gains, x.shape, np.float32)
    squares = splat(0)
    for at in range(0, width, 64):
        a, b, c, d = load(x, at), load(x, at + 16), load(x, at + 32), load(x, at + 48)
        squares = squares + (multiply_add(a, a, b * b) + multiply_add(c, c, d * d))
        if gains:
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
    if size == 1:
        scale = highest(peak) / np.float32(127)
        if SUMS_IN_16_BITS:
            scale = max(scale, _least_scale_without_overflow(scratch, width, not zero))
        inverse, narrow = np.float32(1) / scale, view(out, x.shape, np.int8)
        for at in range(0, width, LANES):
            store(narrow, at, multiply_add(load(scratch, at), inverse, zero))
    else:
        length = np.sqrt(sum_of_squares(view(address_of(scratch), x.shape, np.float32)))
        scale = max(highest(peak) / np.float32(32767), length / np.float32(WIDE_LENGTH))
        inverse, wide = np.float32(1) / scale, view(out, x.shape, np.int16)
        for at in range(0, width, LANES):
            store(wide, at, load(scratch, at) * inverse)
    return scale / np.float32(8), total(squares)  # 8 is the length that the 64-wide transform adds


def round_columns(matrix: int, count: int, width: int, scratch: int, out: int, size: int, scales: int) -> None:
    """`quantize` for each of a matrix's rows, which are to be a tile's columns. Arrays come as addresses."""
    for row in range(count):
        x, space = view(matrix + 4 * row * width, (width,), np.float32), view(scratch, (width,), np.float32)
        scale, _ = quantize(x, np.intp(0), space, out + row * width * size, size, np.intp(0))
        view(scales, (count,), np.float32)[row] = scale


class Round(NamedTuple):
    """A product's input: RMS-normed, if `normed_over` isn't 0, and rounded."""

    source: Rows
    picks: Rows
    """The row of `source` that each row comes from, or `NO_ROWS` for its own."""
    per: int
    gains: Constant
    normed_over: int
    epsilon: float
    size: int
    rounded: Rows
    scales: Rows


def round_rows(op: Any, step: Any, task: int, tasks: int, scratch: Any) -> None:
    first, end = share(row_count(step, op.per), task, tasks)
    space = view(scratch.row, (op.source[2],), np.float32)
    for row in range(first, end):
        x = floats(op.source, integers(op.picks, row)[0] if op.picks[2] else row)
        scale, squares = quantize(x, op.gains, space, address_of(floats(op.rounded, row)), op.size, np.intp(ZERO))
        if op.normed_over:
            scale /= np.sqrt(squares / op.normed_over + op.epsilon)
        floats(op.scales, row)[0] = scale


class Project(NamedTuple):
    """A task is one tile for one band of rows. With many rows, a thread keeps to its own, which stay in its cache."""

    rounded: Rows
    scales: Rows
    per: int
    bands: Rows
    """With experts, each band's first row, end and expert. Else `NO_ROWS`."""
    size: int
    multiply: Function
    weights: Weights  # [experts, tiles, a row's bytes * 64]
    columns: Constant  # [experts, tiles, 3, 64]: scales, biases and (as int32) what takes out a zero point of 128
    tiles: int
    how: int
    slope: float
    cubic: float
    """The activation is x * sigmoid(slope * x + cubic * x**3), which covers SiLU and GELU."""
    target: Rows
    site: int
    """Its number among the products that can have adapters, or -1."""
    lowered: Rows
    multiply_up: Function


@inline
def _column(sums: Any, row: int, at: int, columns: Any, scale: float, bias: Any) -> Any:
    return multiply_add(load(sums, row * COLUMNS + at), load(columns, at) * scale, load(bias, at))


@inline
def _activate(x: Any, slope: float, cubic: float) -> Any:
    return x / over_sigmoid(x * multiply_add(x * x, cubic, slope))


def project(op: Any, step: Any, task: int, tasks: int, scratch: Any) -> None:
    band, tile, expert = task // op.tiles, task % op.tiles, 0
    if op.bands[2]:
        first, end, expert = integers(op.bands, band)[0], integers(op.bands, band)[1], integers(op.bands, band)[2]
    else:
        first, end = share(row_count(step, op.per), band, tasks // op.tiles)
    if first == end:
        return
    rows, row_bytes, number = end - first, 4 * op.rounded[2], expert * op.tiles + tile
    how, slope, cubic = op.how, op.slope, op.cubic
    weights = op.weights + number * row_bytes * COLUMNS
    header = view(op.columns + number * 12 * COLUMNS, (3 * COLUMNS,), np.float32)
    for at in range(0, 24 * COLUMNS, LINE):  # this tile's and the next one's
        fetch(address_of(header) + at)
    ahead, width = weights + row_bytes * COLUMNS, COLUMNS // 2 if how == GATE else COLUMNS
    if rows <= FEW_ROWS:
        if not is_narrow(op.size):  # the narrow tile chooses its own distance
            ahead = weights + FETCH_DISTANCE
        for row in range(first, end):
            for at in range(0, 4 * width, LINE):
                fetch_to_write(address_of(floats(op.target, row)) + 4 * tile * width + at)
    biases, bias_bytes = address_of(header) + 4 * COLUMNS, 0
    if step.run_count and op.site >= 0:
        lora_up(op, step, tile, first, end, view(biases, (COLUMNS,), np.float32), scratch)
        biases, bias_bytes = scratch.biases, 4 * COLUMNS
    offsets = address_of(header) + 8 * COLUMNS if ZERO else 0
    source = address_of(floats(op.rounded, first))
    call_at(op.multiply, (source, rows, row_bytes, op.rounded[1], weights, scratch.sums, ahead, offsets))
    sums = view(scratch.sums, (rows, COLUMNS), np.int32)
    for row in range(rows):
        target, scale = floats(op.target, first + row), floats(op.scales, first + row)[0]
        bias = view(biases + row * bias_bytes, (COLUMNS,), np.float32)
        if how == GATE:
            for at in range(0, 32, LANES):
                gate, up = _column(sums, row, at, header, scale, bias), _column(sums, row, at + 32, header, scale, bias)
                store(target, tile * width + at, _activate(gate, slope, cubic) * up)
        else:
            for at in range(0, COLUMNS, LANES):
                value, place = _column(sums, row, at, header, scale, bias), tile * COLUMNS + at
                if how == ADD:
                    value = value + load(target, place)
                elif how == ACTIVATE:
                    value = _activate(value, slope, cubic)
                store(target, place, value)
