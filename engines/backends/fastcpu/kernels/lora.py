"""LoRA adapters beside a product: y = W x + B (A x), with A and B in integers too.

`LoraDown` finds A x from the same rounded rows that W is multiplied with. `lora_up` then gives B of that to `Project`.
"""

from typing import Any, NamedTuple

import numpy as np

from .records import ROWS_AT_ONCE, Function, Rows, floats, record_type
from .tile import COLUMNS, LINE, ZERO, fetch
from .vectors import (
    LANES,
    address_of,
    call_at,
    highest,
    inline,
    kernel,
    larger,
    load,
    magnitude,
    multiply_add,
    splat,
    store,
    view,
)

MOST_RANKS = 1024
"""Of all the layers in one product."""
MOST_FOLDS = COLUMNS // LANES
ROWS_IN_A_RUN = ROWS_AT_ONCE // MOST_FOLDS
HEADER_BYTES = 8 * COLUMNS
"""Before a tile's weights stand its columns' scales, and (as int32) what takes out the rows' zero point."""
FETCH_DISTANCE = 2048


class Run(NamedTuple):
    """Neighbouring rows with the same adapter."""

    first: int
    end: int
    sites: int
    """The address of that adapter's `Site` for each product."""


class Site(NamedTuple):
    ranks: int
    """A multiple of 16, or 0 if the adapter leaves this product alone."""
    folds: int
    """Few ranks would leave most of a tile empty. So a row is cut into this many, each with columns of its own."""
    down: int  # A's tiles
    up: int  # [tiles] of `Window`


class Window(NamedTuple):
    """The ranks that one tile of outputs reads, which are those of the layers that it has columns of."""

    start: int
    ranks: int
    tile: int


RUN, SITE, WINDOW = map(record_type, (Run, Site, Window))
RUN_BYTES, SITE_BYTES, WINDOW_BYTES = RUN.itemsize, SITE.itemsize, WINDOW.itemsize


class LoraDown(NamedTuple):
    """A task is one run. A row of `lowered` gets its scale, and from its 16th float on the ranks as bytes."""

    rounded: Rows
    scales: Rows
    multiply: Function
    site: int
    lowered: Rows


def lora_down(op: Any, step: Any, task: int, tasks: int, scratch: Any) -> None:
    first, end, sites = view(step.runs + task * RUN_BYTES, (3,), np.int64)
    ranks, folds, down, _ = view(sites + op.site * SITE_BYTES, (4,), np.int64)
    if not ranks:
        return
    rows, row_bytes, width = end - first, op.rounded[1] // folds, COLUMNS // folds
    source, sums = op.rounded[0] + first * op.rounded[1], view(scratch.sums, (rows * folds, COLUMNS), np.int32)
    for start in range(0, ranks, width):
        tile = down + start // width * (HEADER_BYTES + row_bytes * COLUMNS)
        weights, offsets = tile + HEADER_BYTES, tile + HEADER_BYTES // 2 if ZERO else 0
        call_at(
            op.multiply,
            (source, rows * folds, row_bytes, row_bytes, weights, scratch.sums, weights + FETCH_DISTANCE, offsets),
        )
        scales = view(tile, (COLUMNS,), np.float32)
        for row in range(rows):
            for at in range(0, min(width, ranks - start), LANES):
                total = splat(0)
                for fold in range(folds):
                    total = total + load(sums, (row * folds + fold) * COLUMNS + fold * width + at)
                store(floats(op.lowered, first + row), LANES + start + at, total * load(scales, at))
    for row in range(first, end):
        lowered, peak = floats(op.lowered, row), splat(1e-30)
        for at in range(0, ranks, LANES):
            peak = larger(peak, magnitude(load(lowered, LANES + at)))
        scale, narrow = highest(peak) / np.float32(127), view(address_of(lowered) + 4 * LANES, (ranks,), np.int8)
        for at in range(0, ranks, LANES):
            store(narrow, at, multiply_add(load(lowered, LANES + at), np.float32(1) / scale, ZERO))
        lowered[0] = scale * floats(op.scales, row)[0]


@kernel
def lora_up(op: Any, step: Any, tile: int, first: int, end: int, bias: Any, scratch: Any) -> None:
    """For each row of a `Project`'s task, into `scratch.biases`: the tile's bias, plus what its adapter adds."""
    biases, sums = view(scratch.biases, (end - first, COLUMNS), np.float32), view(scratch.sums, (1,), np.int32)
    done = first
    for number in range(step.run_count):
        run_first, run_end, sites = view(step.runs + number * RUN_BYTES, (3,), np.int64)
        low, high = max(run_first, first), min(run_end, end)
        site_ranks, _, _, up = view(sites + op.site * SITE_BYTES, (4,), np.int64)
        if low >= high or not site_ranks:
            continue
        start, ranks, header = view(up + tile * WINDOW_BYTES, (3,), np.int64)
        if not ranks:
            continue
        _plain_biases(biases, done - first, low - first, bias)
        done, words = high, ranks // 4
        window = view(scratch.window, ((high - low) * words,), np.int32)
        for row in range(low, high):
            own = view(address_of(floats(op.lowered, row)) + 4 * LANES + start, (words,), np.int32)
            for word in range(words):
                window[(row - low) * words + word] = own[word]
        following = header + HEADER_BYTES + ranks * COLUMNS
        for at in range(0, HEADER_BYTES, LINE):
            fetch(following + at)
        weights, offsets = header + HEADER_BYTES, header + HEADER_BYTES // 2 if ZERO else 0
        call_at(
            op.multiply_up,
            (scratch.window, high - low, ranks, ranks, weights, scratch.sums, following + HEADER_BYTES, offsets),
        )
        scales = view(header, (COLUMNS,), np.float32)
        for row in range(low, high):
            scale = floats(op.lowered, row)[0]
            for at in range(0, COLUMNS, LANES):
                value = multiply_add(load(sums, (row - low) * COLUMNS + at), load(scales, at) * scale, load(bias, at))
                store(biases, (row - first) * COLUMNS + at, value)
    _plain_biases(biases, done - first, end - first, bias)


@inline
def _plain_biases(biases: Any, first: int, end: int, bias: Any) -> None:
    for row in range(first, end):
        for at in range(0, COLUMNS, LANES):
            store(biases, row * COLUMNS + at, load(bias, at))
