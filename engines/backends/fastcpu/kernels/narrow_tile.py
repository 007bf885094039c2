"""AVX2's tile for rows and columns that `quantize` has rounded. It gives the plain tile's integers, sooner.

The plain tile widens each two products to 32 bits, which takes a second multiplying instruction. This one sums a block
of eight steps in 16 bits, and widens once. So a 16-bit lane takes a group of sixteen products. `quantize` limits the
length of each group's row and column, and by the Cauchy-Schwarz inequality their sum then fits. The rows' zero point
does overflow, but each sum starts from its opposite, and wraps around to the right value.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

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
)
from .vectors import I8, I16, I32, I64, LANES, repeat, splat, store, view

BLOCK_STEPS = 8
ROW_LENGTH, COLUMN_LENGTH = 206, 155
"""Of a group, before rounding, which adds at most 2 to each. 208 * 157 is below 2**15."""
LONG_STRETCH = 64
"""With many rows, the steps that they all take in turn. Those columns stay in the L1 cache."""
INTS, WORDS = ir.VectorType(I32, 8), ir.VectorType(I16, 16)
REGISTER = 32
"""In bytes. Two of them make a cache line."""


def _step(builder: Any, sums: list[list[Any]], rows: Iterable[Any], line: Any) -> None:
    """sums[row][half] += four bytes of each row, times the cache line of columns at the address `line`."""
    halves = [builder.load(at(builder, line, left, INTS), align=1) for left in (0, REGISTER)]
    for own, row in zip(sums, rows, strict=True):
        for half, columns in enumerate(halves):
            added = builder.add(own[half], multiply_pairs(builder, row, columns))
            # An empty instruction, since LLVM would reorder the sums until they no longer fit the registers.
            own[half] = builder.asm(ir.FunctionType(WORDS, [WORDS]), "", "=x,0", [added], side_effect=True)


def _each_line(builder: Any, blocks: Any, ahead: Any, ahead_step: Any) -> Iterator[tuple[Any, Any]]:
    """Loops over each block's four lines, and meanwhile prefetches. Yields the block, and where the line starts."""
    with cgutils.for_range(builder, builder.mul(blocks, I64(STEP_BYTES // LINE))) as turn:
        for step in range(BLOCK_STEPS):
            prefetch(builder, builder.add(ahead, builder.mul(plus(builder, turn.index, BLOCK_STEPS, step), ahead_step)))
        yield builder.lshr(turn.index, I64(2)), builder.mul(builder.and_(turn.index, I64(3)), I64(LINE))


def _emit_starts(builder: Any, columns: Any, blocks: Any, starts: Any, ahead: Any, ahead_step: Any) -> None:
    """starts[blocks][64][2], int16: minus what a row of zeros sums to."""
    for block, left in _each_line(builder, blocks, ahead, ahead_step):
        first = plus(builder, block, BLOCK_STEPS * STEP_BYTES, builder.add(columns, left))
        sums, zeros = [[WORDS(None)] * 2], ir.VectorType(I8, REGISTER)([ZERO] * REGISTER)
        for step in range(BLOCK_STEPS):
            _step(builder, sums, [builder.bitcast(zeros, INTS)], builder.add(first, I64(step * STEP_BYTES)))
        for half, sum_ in enumerate(sums[0]):
            place = plus(builder, block, STEP_BYTES, builder.add(starts, left))
            builder.store(builder.neg(sum_), at(builder, place, half * REGISTER, WORDS), align=1)


def _emit_rows(builder: Any, rows: int, args: Any) -> None:
    """totals[rows][64] += a[rows][blocks * 8 steps] x columns"""
    a, row_bytes, totals, columns, blocks, starts, ahead, ahead_step = args
    for block, left in _each_line(builder, blocks, ahead, ahead_step):
        start = plus(builder, block, STEP_BYTES, builder.add(starts, left))
        halves = [builder.load(at(builder, start, half * REGISTER, WORDS), align=1) for half in range(2)]
        sums = [list(halves) for _ in range(rows)]
        first = plus(builder, block, BLOCK_STEPS * STEP_BYTES, builder.add(columns, left))
        sources = [plus(builder, row_bytes, row, plus(builder, block, 4 * BLOCK_STEPS, a)) for row in range(rows)]
        for step in range(BLOCK_STEPS):
            fours = (builder.load(at(builder, source, 4 * step, I32), align=1) for source in sources)
            _step(
                builder, sums, (repeat(builder, four, 8) for four in fours), builder.add(first, I64(step * STEP_BYTES))
            )
        for row, half in itertools.product(range(rows), range(2)):
            total = at(builder, builder.add(totals, left), row * STEP_BYTES + half * REGISTER, INTS)
            builder.store(add_pairs(builder, builder.load(total, align=1), sums[row][half]), total, align=1)


@intrinsic
def _room_for_starts(_: Any) -> Any:
    def generate(_: Any, builder: Any, *__: Any) -> Any:
        room = cgutils.alloca_once(builder, WORDS, LONG_STRETCH // BLOCK_STEPS * STEP_BYTES // REGISTER)
        return builder.ptrtoint(room, I64)

    return types.intp(), generate


@intrinsic
def _find_starts(_: Any, args: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        _emit_starts(builder, *cgutils.unpack_tuple(builder, values[0]))

    return types.void(types.UniTuple(types.intp, 5)), generate


@intrinsic
def _add_rows(_: Any, rows: Any, args: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        for count in range(1, ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", values[0], I64(count))):
                _emit_rows(builder, count, cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.intp, types.UniTuple(types.intp, 8)), generate


def multiply_narrow(a: int, rows: int, row_bytes: int, columns: int, sums: int, ahead: int, offsets: int) -> None:
    """As the plain tile's `multiply`, for whole blocks. It takes out the zero point itself, without `offsets`."""
    groups, length, starts = (rows + ROWS - 1) // ROWS, row_bytes // 4, _room_for_starts()
    ahead_step = (LINE + groups) // (groups + 1)
    stretch = STRETCH if rows <= FEW_ROWS else LONG_STRETCH
    totals = view(sums, (rows * COLUMNS,), np.float32)
    for place in range(0, len(totals), LANES):
        store(totals, place, splat(0))
    for step in range(0, length, stretch):
        first, steps, here = 0, min(stretch, length - step), columns + step * STEP_BYTES
        blocks, fetch = steps // BLOCK_STEPS, ahead + step * STEP_BYTES
        _find_starts((here, blocks, starts, fetch, ahead_step))
        for group in range(groups):
            count = (rows - first + groups - group - 1) // (groups - group)
            source, out = a + first * row_bytes + 4 * step, sums + first * STEP_BYTES
            fetch += 4 * steps * ahead_step
            _add_rows(count, (source, row_bytes, out, here, blocks, starts, fetch, ahead_step))
            first += count


def multiply_for(size: int) -> Function:
    """The quickest for a row and columns that `quantize` has both rounded to numbers of `size` bytes."""
    return Function("multiply_narrow" if SUMS_IN_16_BITS and size == 1 else f"multiply{8 * size}")
