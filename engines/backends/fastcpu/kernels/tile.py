"""The tile that does all the heavy arithmetic: a few rows times 64 columns, summed in registers.

Columns are stored as [steps][64][4 bytes]. In each step, four bytes of each row (four int8 or two int16) are
multiplied with the same four bytes of every column. Every CPU's version gives the same integers.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, register_jitable

from .vectors import I8, I16, I32, I64, call, pick, repeat

COLUMNS = 64
STEP_BYTES = 4 * COLUMNS
LINE = 64

Dot = Callable[[Any, Any, Any, Any], Any]
"""Takes a builder and three int32 vectors (sums, row, columns), and gives the sums with each lane's products added."""


def _split(builder: Any, vector: Any, element: Any) -> Any:
    return builder.bitcast(vector, ir.VectorType(element, vector.type.count * 32 // element.width))


def _portable_words(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    """LLVM knows this pattern: it becomes `pmaddwd` on x86, and widening multiplies on Arm."""
    lanes = 2 * sums.type.count
    a, b = (builder.sext(_split(builder, vector, I16), ir.VectorType(I32, lanes)) for vector in (row, columns))
    products = builder.mul(a, b)
    even, odd = (pick(builder, products, list(range(first, lanes, 2))) for first in (0, 1))
    return builder.add(sums, builder.add(even, odd))


def _portable_bytes(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    a, b = _split(builder, row, I16), _split(builder, columns, I16)
    eight = a.type([8] * a.type.count)
    for x, y in ((a, b), (builder.shl(a, eight), builder.shl(b, eight))):  # the odd bytes, then the even ones
        sums = _portable_words(builder, sums, *(builder.bitcast(builder.ashr(z, eight), sums.type) for z in (x, y)))
    return sums


def multiply_pairs(builder: Any, row: Any, columns: Any) -> Any:
    """`vpmaddubsw` adds two products in 16 bits, and would saturate but for `Tile.sums_in_16_bits`."""
    unsigned, signed = _split(builder, row, I8), _split(builder, columns, I8)
    return call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), unsigned, signed)


def add_pairs(builder: Any, sums: Any, pairs: Any) -> Any:
    return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, pairs.type([1] * 16)))


def _avx2_bytes(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    return add_pairs(builder, sums, multiply_pairs(builder, row, columns))


def _instruction(name: str, element: Any) -> Dot:
    return lambda builder, sums, row, columns: call(
        builder, name, sums.type, sums, _split(builder, row, element), _split(builder, columns, element)
    )


class Tile(NamedTuple):
    name: str
    lanes: int
    """32-bit lanes in a register."""
    registers: int
    """How many registers hold sums."""
    rows: int
    zero: int
    """What is added to a row's int8 values, where the instruction wants them unsigned."""
    bytes: Dot
    words: Dot = _portable_words
    sums_in_16_bits: bool = False
    """Whether its instruction adds products of bytes in 16 bits. Then each two neighbouring bytes of a column add up to
    at most 128 either way, unless the rows stay below 128, which costs the columns half a bit. See `narrow_tile.py`."""


def tile_for(features: str) -> Tile:
    """The best tile for a CPU, from LLVM's list of its features."""
    has = set(features.split(","))
    for feature, name, bits, registers in (("+avx512vnni", "AVX-512 VNNI", 512, 24), ("+avxvnni", "AVX-VNNI", 256, 12)):
        if feature in has:
            bytes_ = _instruction(f"llvm.x86.avx512.vpdpbusd.{bits}", I8)
            return Tile(
                name, bits // 32, registers, 6, 128, bytes_, _instruction(f"llvm.x86.avx512.vpdpwssd.{bits}", I16)
            )
    if "+avx2" in has:
        return Tile("AVX2", 8, 10, 5, 128, _avx2_bytes, sums_in_16_bits=True)
    if "+dotprod" in has:
        return Tile("Arm dot product", 4, 16, 4, 0, _instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", I8))
    return Tile("portable", 4, 8, 2, 0, _portable_bytes)


TARGET = cpu_target.target_context.codegen().magic_tuple()
"""The triple, CPU and features that Numba compiles for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override them."""
TILE = tile_for(TARGET[2])
ROWS, ZERO, SUMS_IN_16_BITS = TILE.rows, TILE.zero, TILE.sums_in_16_bits
ROWS_IN_ONE_SWEEP = TILE.registers * TILE.lanes // COLUMNS
FEW_ROWS, STRETCH = 2 * ROWS, 16
"""With few rows, memory sets the pace. They all take a stretch of steps in turn, so that the columns stream by once."""
LOCALITY = 0 if TARGET[1].startswith("znver") and TILE.lanes == 16 else 2
"""Where prefetched bytes go. On Zen, "non-temporal" streams faster; on Intel's servers it would skip the L2 cache."""


def prefetch(builder: Any, address: Any, write: bool = False) -> None:
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(int(write)), I32(3 if write else LOCALITY), I32(1))


@intrinsic
def fetch(_: Any, address: Any) -> Any:
    """Start loading a cache line. Any address is safe."""
    return types.void(types.intp), lambda _, builder, __, args: prefetch(builder, args[0])


@intrinsic
def fetch_to_write(_: Any, address: Any) -> Any:
    """Start taking a cache line over from the core that last used it."""
    return types.void(types.intp), lambda _, builder, __, args: prefetch(builder, args[0], write=True)


def at(builder: Any, base: Any, offset: Any, kind: Any) -> Any:
    """A pointer to a `kind`. Here and in `plus`, the offset can be a Python number."""
    start, offset = builder.inttoptr(base, cgutils.voidptr_t), I64(offset) if isinstance(offset, int) else offset
    return builder.bitcast(builder.gep(start, [offset], source_etype=I8), kind.as_pointer())


def plus(builder: Any, index: Any, stride: int, offset: Any) -> Any:
    return builder.add(builder.mul(index, I64(stride)), I64(offset) if isinstance(offset, int) else offset)


def emit_tile(builder: Any, tile: Tile, dot: Dot, rows: int, args: Any) -> None:
    """sums[rows][64] = starts[rows][64] + a[rows][steps] x columns[steps][64]. All of `args` are 64-bit integers."""
    a, stride, columns, steps, sums, ahead, ahead_step, starts, start_bytes = args
    vector = ir.VectorType(I32, tile.lanes)
    vectors = min(COLUMNS // tile.lanes, 1 << (tile.registers // rows).bit_length() - 1)
    width = 4 * tile.lanes

    # With few registers, the 64 columns take several passes.
    with cgutils.for_range(builder, I64(STEP_BYTES // (vectors * width))) as sweep:
        left = builder.mul(sweep.index, I64(vectors * width))
        totals = [[cgutils.alloca_once_value(builder, vector(None)) for _ in range(vectors)] for _ in range(rows)]
        with builder.if_then(builder.icmp_signed("!=", starts, I64(0))):
            for row, v in itertools.product(range(rows), range(vectors)):
                place = plus(builder, start_bytes, row, plus(builder, left, 1, v * width))
                builder.store(builder.load(at(builder, starts, place, vector), align=1), totals[row][v])
        with cgutils.for_range(builder, steps) as step:
            here = plus(builder, step.index, STEP_BYTES, left)
            lines = max(1, vectors * width // LINE)
            turn = builder.add(builder.mul(sweep.index, steps), step.index)
            for line in range(lines):
                offset = builder.mul(plus(builder, turn, lines, line), ahead_step)
                prefetch(builder, builder.add(ahead, offset))
            loaded = [
                builder.load(at(builder, columns, plus(builder, here, 1, v * width), vector), align=1)
                for v in range(vectors)
            ]
            for row in range(rows):
                four = builder.load(
                    at(builder, a, plus(builder, stride, row, plus(builder, step.index, 4, 0)), I32), align=1
                )
                spread = repeat(builder, four, tile.lanes)
                for sum_, column in zip(totals[row], loaded, strict=True):
                    builder.store(dot(builder, builder.load(sum_), spread, column), sum_)
        for row in range(rows):
            for v, sum_ in enumerate(totals[row]):
                place = plus(builder, left, 1, row * STEP_BYTES + v * width)
                builder.store(builder.load(sum_), at(builder, sums, place, vector), align=1)


@register_jitable
def row_groups(rows: int) -> int:
    return (rows + ROWS - 1) // ROWS


@register_jitable
def rows_in_group(rows_left: int, groups_left: int) -> int:
    """So that the groups are about equal."""
    return (rows_left + groups_left - 1) // groups_left


def _multiply_with(dot_name: str) -> Callable[..., None]:
    @intrinsic
    def tile(_: Any, rows: Any, args: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            for count in range(1, ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", values[0], I64(count))):
                    emit_tile(builder, TILE, getattr(TILE, dot_name), count, cgutils.unpack_tuple(builder, values[1]))

        return types.void(types.intp, types.UniTuple(types.intp, 9)), generate

    def multiply(
        a: int, rows: int, row_bytes: int, stride: int, columns: int, sums: int, ahead: int, offsets: int
    ) -> None:
        """sums[rows, 64] = a[rows, row_bytes] x columns, plus the 64 int32 at `offsets` unless that is 0.

        The rows lie `stride` bytes apart. Meanwhile as many bytes as the columns hold are fetched from `ahead`,
        evenly over the whole time.
        """
        groups, length = row_groups(rows), row_bytes // 4
        ahead_step = (LINE + groups - 1) // groups
        stretch = STRETCH if ROWS_IN_ONE_SWEEP < rows <= FEW_ROWS else length
        for step in range(0, length, stretch):
            first, steps, here = 0, min(stretch, length - step), columns + step * STEP_BYTES
            for group in range(groups):
                count = rows_in_group(rows - first, groups - group)
                source, out = a + first * stride + 4 * step, sums + first * STEP_BYTES
                fetch = ahead + step * STEP_BYTES + group * 4 * steps * ahead_step
                starts, start_bytes = (out, STEP_BYTES) if step else (offsets, 0)
                tile(count, (source, stride, here, steps, out, fetch, ahead_step, starts, start_bytes))
                first += count

    return multiply


MULTIPLY = {"multiply8": _multiply_with("bytes"), "multiply16": _multiply_with("words")}
"""Operations call these by address. Rows of int8 carry the tile's `zero`; rows of uint8 don't, and stay below 128."""
