"""Sixteen floats as one value that kernels can do arithmetic on.

LLVM maps it to whatever vector registers the CPU has. Every operation is spelt out, with no fast-math, so a
result never depends on how the compiler unrolled a loop.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
LOG2_E = math.log2(math.e)
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)

# Without reference counts: threads would fight over those of the arrays they share.
KERNEL = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
kernel = njit(**KERNEL, no_cpython_wrapper=True)
inline = njit(**KERNEL, no_cpython_wrapper=True, forceinline=True)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


Vector = VectorType()


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call one of LLVM's intrinsics."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def pick(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def repeat(builder: Any, scalar: Any, count: int) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))
    return pick(builder, one, [0] * count)


def lanewise(emit: Callable[..., Any], result: Any = Vector) -> Any:
    """An operation on up to three vectors. A number in place of a vector stands for sixteen of itself."""

    def typed(*kinds: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            vectors = [
                arg if kind == Vector else repeat(builder, context.cast(builder, arg, kind, types.float32), LANES)
                for arg, kind in zip(args, kinds, strict=True)
            ]
            return emit(builder, *vectors)

        return result(*kinds), generate

    arities = [lambda _, a: typed(a), lambda _, a, b: typed(a, b), lambda _, a, b, c: typed(a, b, c)]
    return intrinsic(arities[emit.__code__.co_argcount - 2])


def _define(operation: Any, implementation: Any) -> None:
    @overload(operation, jit_options={"forceinline": True})
    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambda's
        return (lambda a, b: implementation(a, b)) if Vector in (a, b) else None


_define(operator.add, lanewise(lambda builder, a, b: builder.fadd(a, b)))
_define(operator.sub, lanewise(lambda builder, a, b: builder.fsub(a, b)))
_define(operator.mul, lanewise(lambda builder, a, b: builder.fmul(a, b)))
_define(operator.truediv, lanewise(lambda builder, a, b: builder.fdiv(a, b)))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _butterfly(builder: Any, vector: Any, combine: Callable[[Any, Any], Any], distances: tuple[int, ...]) -> Any:
    """Combines each lane with its partner at each of the distances in turn."""
    for distance in distances:
        vector = combine(vector, pick(builder, vector, [lane ^ distance for lane in range(LANES)]))
    return vector


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    return builder.extract_element(_butterfly(builder, vector, combine, (8, 4, 2, 1)), I32(0))


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def _hadamard(builder: Any, vector: Any) -> Any:
    for distance in (1, 2, 4, 8):
        signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        vector = _multiply_add(builder, vector, signs, pick(builder, vector, [i ^ distance for i in range(LANES)]))
    return vector


ROUNDER = 1.5 * 2**23
"""Adding this rounds a float to an integer, which then stands in the low bits."""


def _exp2(builder: Any, x: Any) -> Any:
    def all_(number: float) -> Any:
        return FLOATS([float(np.float32(number))] * LANES)

    x = _larger(builder, all_(-80), x)  # far from denormals, which are slow
    rounded = builder.fadd(x, all_(ROUNDER))
    fraction = builder.fsub(x, builder.fsub(rounded, all_(ROUNDER)))
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, 3, [-0.5, 0.5]).convert(kind=np.polynomial.Polynomial).coef
    value = all_(fit[-1])
    for coefficient in fit[-2::-1]:
        value = _multiply_add(builder, value, fraction, all_(coefficient))
    exponent = builder.shl(builder.bitcast(rounded, INTS), INTS([23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(value, INTS), exponent), FLOATS)


def _power_of_two(builder: Any, x: Any) -> Any:
    whole = builder.fptosi(_larger(builder, x, FLOATS([-60.0] * LANES)), INTS)
    return builder.bitcast(builder.shl(builder.add(whole, INTS([127] * LANES)), INTS([23] * LANES)), FLOATS)


def _keep_between(builder: Any, vector: Any, low: Any, high: Any) -> Any:
    lanes = FLOATS([float(lane) for lane in range(LANES)])
    inside = builder.and_(builder.fcmp_ordered(">=", lanes, low), builder.fcmp_ordered("<", lanes, high))
    return builder.select(inside, vector, FLOATS([-math.inf] * LANES))


splat = lanewise(lambda builder, a: a)
multiply_add = lanewise(_multiply_add)
larger = lanewise(_larger)
smaller = lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
magnitude = lanewise(lambda builder, a: call(builder, "llvm.fabs.v16f32", FLOATS, a))
total = lanewise(lambda builder, a: _fold(builder, a, builder.fadd), types.float32)
highest = lanewise(lambda builder, a: _fold(builder, a, lambda x, y: _larger(builder, x, y)), types.float32)
hadamard = lanewise(_hadamard)
"""The 16-wide Hadamard transform, four times too long."""
pair_sums = lanewise(lambda builder, a: _butterfly(builder, a, builder.fadd, (1,)))
group_sums = lanewise(lambda builder, a: _butterfly(builder, a, builder.fadd, (1, 4, 8)))
"""In each lane, the sum of its group: lanes 0, 1, 4, 5, 8, 9, 12 and 13, or the others."""
exp2 = lanewise(_exp2)
"""2 to the power of x, to 1 part in 10,000, for x up to 127. Below -80 it gives 2**-80."""
power_of_two = lanewise(_power_of_two)
"""Exactly 2 to a whole power of at most 0, but no less than 2**-60."""
keep_between = lanewise(_keep_between)
"""Lanes from `low` up to, but not including, `high`. The others become minus infinity."""


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    data = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(data, ir.VectorType(context.get_data_type(kind.dtype), LANES).as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """`array.flat[index : index + 16]`, from floats or from 32-bit integers."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value = builder.load(_pointer(context, builder, array, *args), align=1)
        return value if array.dtype == types.float32 else builder.sitofp(value, FLOATS)

    return Vector(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """`array.flat[index : index + 16] = vector`. For 8-bit and 16-bit arrays it is rounded, and wraps around."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer, value = _pointer(context, builder, array, args[0], args[1]), args[2]
        if array.dtype != types.float32:
            rounded = builder.bitcast(builder.fadd(value, FLOATS([ROUNDER] * LANES)), INTS)
            value = builder.trunc(rounded, ir.VectorType(context.get_data_type(array.dtype), LANES))
        builder.store(value, pointer, align=1)

    return types.void(array, types.intp, Vector), generate


def emit_view(context: Any, builder: Any, kind: Any, address: Any, sizes: list[Any]) -> Any:
    array = context.make_array(kind)(context, builder)
    strides = [I64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for size in sizes[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    data = builder.inttoptr(address, array.data.type)
    context.populate_array(array, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


@intrinsic
def view(_: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """The memory at `address` as an array. (`numba.carray` needs reference counts.)"""
    kind = types.Array(dtype.dtype, len(shape), "C")

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return emit_view(context, builder, kind, args[0], cgutils.unpack_tuple(builder, args[1]))

    return kind(types.intp, types.UniTuple(types.intp, len(shape)), dtype), generate


@intrinsic
def address_of(_: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, I64)

    return types.intp(array), generate


@intrinsic
def call_at(_: Any, address: Any, args: Any) -> Any:
    """Call a function that was compiled apart, with a tuple of integers and addresses."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [I64] * len(args)).as_pointer())
        builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.intp, types.UniTuple(types.intp, len(args))), generate


@inline
def sum_of_squares(x: Any) -> float:
    squares = splat(0)
    for at in range(0, len(x), LANES):
        squares = multiply_add(load(x, at), load(x, at), squares)
    return total(squares)


@inline
def over_sigmoid(x: Any) -> Any:
    """1 / sigmoid(x), for callers to divide by."""
    return exp2(smaller(x * -LOG2_E, 80)) + 1


@inline
def soft_cap(x: Any, cap: float) -> Any:
    """cap * tanh(x / cap)"""
    return splat(2 * cap) / over_sigmoid(x * (2 / cap)) - cap
