"""What every operation is called with: its own arguments, the step, its task, and its thread's working space.

Each is declared as a named tuple, and reaches a kernel as a record with the same fields.
"""

from functools import cache
from typing import Any, NamedTuple, NewType, get_type_hints

import numpy as np
from numba import types
from numba.extending import intrinsic

from .vectors import I64, emit_view, inline

TOKENS, WANTED, ROUTED = range(3)
"""What a buffer has a row for: each token, each token whose logits are wanted, or each token's each expert."""
ROWS_AT_ONCE = 96
"""A product takes its rows in bands of at most this many."""

Weights = NewType("Weights", int)
"""A place in the file of matrices. A kernel gets its address."""
Constant = NewType("Constant", int)
"""A place in the file of everything smaller. A kernel gets its address."""
Function = NewType("Function", str)
"""The name of a compiled function. A kernel gets its address."""


class Rows(NamedTuple):
    """Columns of a named buffer, in units of four bytes. A kernel gets (address, bytes to the next row, width)."""

    buffer: str
    stride: int
    start: int
    width: int
    per: int = TOKENS


NO_ROWS = Rows("", 0, 0, 0)


class Block(NamedTuple):
    """Neighbouring tokens of one feed, which attend together."""

    first: int
    tokens: int
    position: int
    pages: int
    """The address of its slot's list of pages."""
    horizon: int
    """Inside a picture whose tokens all see each other: where that picture ends. Else 0."""
    band_first: int
    band_size: int
    """The blocks that lie in the same band of rows."""


class Span(NamedTuple):
    """One feed's rows, for a layer with a recurrent state."""

    first: int
    tokens: int
    firm: int
    """The state moves on by this many tokens. The others are drafts, and leave it as it is."""
    state: int


class Step(NamedTuple):
    tokens: int
    wanted: int
    routed: int
    blocks: int
    block_count: int
    spans: int
    runs: int
    run_count: int


class Scratch(NamedTuple):
    """The addresses of one thread's arrays."""

    row: int  # [widest]
    sums: int  # [rows at once, 64], int32
    queries: int  # [queries, 2 * head], int8
    scores: int  # [queries, 64]
    weights: int  # [queries, 64], uint8
    mixed: int  # [queries, head]
    masses: int  # [queries, 16]
    shares: int  # [5, queries]
    window: int  # [rows in a run, ranks], bytes
    biases: int  # [rows at once, 64]


@cache
def field_types(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind)


@cache
def record_type(kind: Any) -> Any:
    formats = {Rows: (np.int64, 3), float: np.float32}
    return np.dtype([(name, formats.get(hint, np.int64)) for name, hint in field_types(kind).items()], align=True)


BLOCK, SPAN, STEP, SCRATCH = map(record_type, (Block, Span, Step, Scratch))


def _row_of(element: Any) -> Any:
    kind = types.Array(element, 1, "C")

    @intrinsic
    def row_of(_: Any, rows: Any, row: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            fields = context.make_array(rows)(context, builder, args[0]).data
            address, stride, width = (builder.load(builder.gep(fields, [I64(at)])) for at in range(3))
            return emit_view(context, builder, kind, builder.add(address, builder.mul(args[1], stride)), [width])

        return kind(rows, types.intp), generate

    return row_of


floats, integers = _row_of(types.float32), _row_of(types.int32)
"""`floats(rows, row)` is one row of a `Rows` argument, as an array."""


@inline
def row_count(step: Any, per: int) -> int:
    return step.tokens if per == TOKENS else step.wanted if per == WANTED else step.routed


@inline
def share(count: int, task: int, tasks: int) -> tuple[int, int]:
    """The first and the end of a task's rows."""
    return count * task // tasks, count * (task + 1) // tasks
