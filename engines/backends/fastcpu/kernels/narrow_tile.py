"""AVX2's tile for rows and columns that `quantize` has rounded. It gives the plain tile's integers, sooner.

The plain tile widens each two products to 32 bits, which takes a second multiplying instruction. This one sums a block
of eight steps in 16 bits, and widens once. So a 16-bit lane takes a group of sixteen products. `quantize` limits the
norm of each group's row and column, and by the Cauchy-Schwarz inequality their sum then fits. The rows' zero point
does overflow, but each sum starts from its opposite, and wraps around to the right value.

The columns' steps are dealt out in twos to the four quarters of a tile, since memory delivers four streams faster
than one.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from .records import Function
from .tile import (
    COLUMNS,
    FEW_ROWS,
    LINE,
    ROWS,
    STEP_BYTES,
    STRETCH,
    SUMS_IN_16_BITS,
    ZERO,
    add_pairs,
    at,
    multiply_pairs,
    plus,
    prefetch,
    row_groups,
    rows_in_group,
)
from .vectors import I16, I32, I64, LANES, repeat, splat, store, view

STREAMS, BLOCK_STEPS = 4, 8
STEPS_PER_STREAM = BLOCK_STEPS // STREAMS
MAX_ROW_NORM, MAX_COLUMN_NORM = 206, 155
"""Of a group, before rounding, which adds at most sqrt(16) / 2 to each. 208 * 157 is below 2**15."""
LONG_STRETCH = 64
"""With many rows, the steps that they all take in turn. Those columns stay in the L1 cache."""
LEAD = 4
"""With few rows, how many steps ahead each stream is fetched."""
INTS, WORDS = ir.VectorType(I32, 8), ir.VectorType(I16, 16)
REGISTER = 32
"""In bytes. Two of them make a cache line."""


class Blocks(NamedTuple):
    """The blocks that all rows take in turn. Each field is a 64-bit integer."""

    columns: Any
    blocks: Any
    stream_steps: Any
    starts: Any  # [blocks][64][2], int16: minus what a row of zeros sums to
    ahead: Any
    ahead_step: Any


def _pinned(builder: Any, value: Any) -> Any:
    """The value, through an empty instruction. Else LLVM reorders sums and addresses until they leave the registers."""
    register = "x" if isinstance(value.type, ir.VectorType) else "r"
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], side_effect=True)


def _each_stream(builder: Any, stretch: Blocks, first: Any) -> Iterator[Any]:
    """The same place in each stream, as addresses."""
    for _ in range(STREAMS):
        first = _pinned(builder, first)
        yield first
        first = plus(builder, stretch.stream_steps, STEP_BYTES, first)


def _each_line(builder: Any, stretch: Blocks) -> Iterator[tuple[Any, Any]]:
    """Loops over each block's four cache lines of columns. Yields the block, and where in a step the line starts."""
    with cgutils.for_range(builder, builder.mul(stretch.blocks, I64(STEP_BYTES // LINE))) as turn:
        first = plus(builder, builder.mul(turn.index, stretch.ahead_step), STEPS_PER_STREAM, stretch.ahead)
        for ahead in _each_stream(builder, stretch, first):
            for step in range(STEPS_PER_STREAM):
                prefetch(builder, plus(builder, stretch.ahead_step, step, ahead))
        yield builder.lshr(turn.index, I64(2)), builder.mul(builder.and_(turn.index, I64(3)), I64(LINE))


def _add_step(builder: Any, sums: list[list[Any]], row_words: Iterable[Any], line: Any, step: int) -> None:
    """sums[row][half] += each row's four bytes, times a cache line of columns."""
    halves = [builder.load(at(builder, line, step * STEP_BYTES + half * REGISTER, INTS), align=1) for half in range(2)]
    for own, four in zip(sums, row_words, strict=True):
        spread = repeat(builder, four, INTS.count)
        for half, columns in enumerate(halves):
            own[half] = _pinned(builder, builder.add(own[half], multiply_pairs(builder, spread, columns)))


def _lines_of(builder: Any, stretch: Blocks, block: Any, left: Any) -> Iterator[Any]:
    first = plus(builder, block, STEPS_PER_STREAM * STEP_BYTES, builder.add(stretch.columns, left))
    return _each_stream(builder, stretch, first)


def _starts_of(builder: Any, stretch: Blocks, block: Any, left: Any) -> list[Any]:
    line = plus(builder, block, STEP_BYTES, builder.add(stretch.starts, left))
    return [at(builder, line, half * REGISTER, WORDS) for half in range(2)]


def _emit_starts(builder: Any, stretch: Blocks) -> None:
    zeros = I32(int.from_bytes(bytes([ZERO] * 4), signed=True))
    for block, left in _each_line(builder, stretch):
        sums = [WORDS(None)] * 2
        for line in _lines_of(builder, stretch, block, left):
            for step in range(STEPS_PER_STREAM):
                _add_step(builder, [sums], [zeros], line, step)
        for sum_, start in zip(sums, _starts_of(builder, stretch, block, left), strict=True):
            builder.store(builder.neg(sum_), start, align=1)


def _emit_rows(builder: Any, stretch: Blocks, count: int, a: Any, stride: Any, totals: Any) -> None:
    """totals[count][64] += a[count][the stretch's steps] x its columns"""
    for block, left in _each_line(builder, stretch):
        start = [builder.load(place, align=1) for place in _starts_of(builder, stretch, block, left)]
        sums = [list(start) for _ in range(count)]
        source = plus(builder, block, 4 * BLOCK_STEPS, a)
        for stream, line in enumerate(_lines_of(builder, stretch, block, left)):
            for step in range(STEPS_PER_STREAM):
                offset = 4 * (stream * STEPS_PER_STREAM + step)
                places = (at(builder, source, plus(builder, stride, row, offset), I32) for row in range(count))
                _add_step(builder, sums, (builder.load(place, align=1) for place in places), line, step)
        for row, half in itertools.product(range(count), range(2)):
            total = at(builder, builder.add(totals, left), row * STEP_BYTES + half * REGISTER, INTS)
            builder.store(add_pairs(builder, builder.load(total, align=1), sums[row][half]), total, align=1)


STRETCH_TYPE = types.UniTuple(types.intp, len(Blocks._fields))


@intrinsic
def _room_for_starts(_: Any) -> Any:
    def generate(_: Any, builder: Any, *__: Any) -> Any:
        room = cgutils.alloca_once(builder, WORDS, LONG_STRETCH // BLOCK_STEPS * STEP_BYTES // REGISTER)
        return builder.ptrtoint(room, I64)

    return types.intp(), generate


@intrinsic
def _find_starts(_: Any, stretch: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        _emit_starts(builder, Blocks(*cgutils.unpack_tuple(builder, args[0])))

    return types.void(STRETCH_TYPE), generate


@intrinsic
def _add_rows(_: Any, stretch: Any, rows: Any, a: Any, stride: Any, totals: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        stretch = Blocks(*cgutils.unpack_tuple(builder, args[0]))
        for count in range(1, ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[1], I64(count))):
                _emit_rows(builder, stretch, count, *args[2:])

    return types.void(STRETCH_TYPE, *[types.intp] * 4), generate


def multiply_narrow(
    a: int, rows: int, row_bytes: int, stride: int, columns: int, sums: int, ahead: int, offsets: int
) -> None:
    """As the plain tile's `multiply`, for rows of a multiple of 64 bytes. It needs no `offsets`.

    `ahead` is where the next call's columns start.
    """
    groups, stream_steps, starts = row_groups(rows), row_bytes // 4 // STREAMS, _room_for_starts()
    ahead_step = (LINE + groups) // (groups + 1)
    length = (STRETCH if rows <= FEW_ROWS else LONG_STRETCH) // STREAMS
    lead = min(LEAD if rows <= FEW_ROWS else length, stream_steps)
    totals = view(sums, (rows * COLUMNS,), np.float32)
    for place in range(0, len(totals), LANES):
        store(totals, place, splat(0))
    for step in range(0, stream_steps, length):
        steps, here = min(length, stream_steps - step), columns + step * STEP_BYTES
        if step + lead < stream_steps:
            fetch = here + lead * STEP_BYTES
        else:
            fetch = ahead + (step + lead - stream_steps) * STEP_BYTES
        first, blocks = 0, steps // STEPS_PER_STREAM
        _find_starts((here, blocks, stream_steps, starts, fetch, ahead_step))
        for group in range(groups):
            count = rows_in_group(rows - first, groups - group)
            fetch += 4 * steps * ahead_step
            stretch = (here, blocks, stream_steps, starts, fetch, ahead_step)
            _add_rows(stretch, count, a + first * stride + 4 * STREAMS * step, stride, sums + first * STEP_BYTES)
            first += count


@register_jitable
def is_narrow(size: int) -> bool:
    """Whether this tile is the one for numbers of `size` bytes."""
    return SUMS_IN_16_BITS and size == 1


@register_jitable
def place_of_step(step: Any, steps: int, size: int) -> Any:
    """Where a step lies among the `steps` of a tile for `multiply_for(size)`."""
    if not is_narrow(size):
        return step
    block, stream = step // BLOCK_STEPS, step % BLOCK_STEPS // STEPS_PER_STREAM
    return stream * (steps // STREAMS) + block * STEPS_PER_STREAM + step % STEPS_PER_STREAM


def multiply_for(size: int) -> Function:
    """The quickest for a row and columns that `quantize` has both rounded to numbers of `size` bytes."""
    return Function("multiply_narrow" if is_narrow(size) else f"multiply{8 * size}")
