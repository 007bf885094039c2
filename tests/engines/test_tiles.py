"""Each CPU's tile, by overriding the CPU that Numba compiles for."""

import itertools
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from llvmlite import binding, ir

from engines.backends.fastcpu.kernels.tile import TARGET, emit_tile, tile_for
from engines.backends.fastcpu.kernels.vectors import call

pytestmark = pytest.mark.slow

AVX2 = "+avx,+avx2,+fma,+sse4.2"
CPUS = {
    "AVX-512 VNNI": ("x86_64", "cascadelake", AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512vnni", "vpdpbusd"),
    "AVX-VNNI": ("x86_64", "alderlake", AVX2 + ",+avxvnni", "vpdpbusd"),
    "AVX2": ("x86_64", "haswell", AVX2, "vpmaddubsw"),
    "portable": ("x86_64", "x86-64", "+sse2", "pmaddwd"),
    "Arm dot product": ("aarch64", "neoverse-n1", "+neon,+dotprod", "sdot"),
}
RUNS_HERE = [
    name for name, (_, _, features, _) in CPUS.items() if set(features.split(",")) <= set(TARGET[2].split(","))
]


def check_rounded_products():
    """Each row meets itself and its opposite as columns, which gives the largest sums that there can be."""
    from engines.backends.fastcpu.compiling import compile_in_background
    from engines.backends.fastcpu.kernels.linear import quantize
    from engines.backends.fastcpu.kernels.narrow_tile import multiply_for, place_of_step
    from engines.backends.fastcpu.kernels.tile import ZERO
    from engines.backends.fastcpu.kernels.vectors import address_of

    @numba.njit
    def rounded(x, zero):
        out = np.empty(x.shape, np.uint8)
        for row in range(len(x)):
            quantize(x[row], np.intp(0), np.empty_like(x[row]), address_of(out[row]), np.intp(1), zero)
        return out

    multiply, rng = compile_in_background([multiply_for(1)]).result()[multiply_for(1)].ctypes, np.random.default_rng(0)
    for rows, width in itertools.product([*range(1, 13), 32], (64, 192, 576, 2048)):
        x = rng.normal(size=(32, width)).astype(np.float32)
        x[::2, 5] = 1000  # rotated, an outlier makes all values equally large
        x[3, 64:] = 0
        a, w = rounded(x[:rows], ZERO), rounded(np.vstack([x, -x]), 0).view(np.int8)
        columns, steps = np.empty((width // 4, 64), np.int32), np.arange(width // 4)
        columns[place_of_step(steps, len(steps), 1)] = w.view(np.int32).T
        sums, offsets = np.full((rows + 1, 64), 7, np.int32), -ZERO * w.sum(1, dtype=np.int32)
        spaced = np.pad(a, [(0, 0), (0, 64)])
        multiply(
            spaced.ctypes.data, rows, width, width + 64, columns.ctypes.data, sums.ctypes.data, 0, offsets.ctypes.data
        )
        expected = (a - np.uint8(ZERO)).view(np.int8).astype(int) @ w.T.astype(int)
        assert np.array_equal(sums[:rows], expected) and (sums[rows] == 7).all()


def check_this_tile(name, model):
    """Runs in a process of its own."""
    import chatspace
    from engines.backends.fastcpu.compiling import compile_in_background
    from engines.backends.fastcpu.kernels import tile
    from engines.backends.fastcpu.packing.rounding import _quantize_rows

    assert name == tile.TILE.name
    compiled = compile_in_background(list(tile.MULTIPLY)).result()
    rng = np.random.default_rng(0)
    for dtype, peak, zero in [(np.int8, 127, tile.ZERO), (np.uint8, 127, 0), (np.int16, 2047, 0)]:
        for rows, width in [(rows, 64) for rows in range(1, 15)] + [(5, 128), (7, 64 * 5), (tile.FEW_ROWS, 68)]:
            a, w = rng.integers(-peak, peak + 1, (rows, width)), rng.integers(-peak, peak + 1, (64, width))
            a[0], w[0], w[1] = peak, peak, -peak  # where an instruction would saturate
            if tile.SUMS_IN_16_BITS and zero:
                w[:, 1::2] = w[:, 1::2].clip(-128 - w[:, ::2], 128 - w[:, ::2])
            a = abs(a) if dtype == np.uint8 else a
            columns = w.astype(dtype).view(np.int32).T.copy()
            sums, totals = np.full((rows + 1, 64), 7, np.int32), -zero * w.sum(1, dtype=np.int32)
            given, multiply = (a + zero).astype(dtype), compiled[f"multiply{8 * np.dtype(dtype).itemsize}"].ctypes
            offsets = totals.ctypes.data if zero else 0
            spaced = np.pad(given, [(0, 0), (0, 8)], constant_values=9)
            shape = rows, given.strides[0], spaced.strides[0]
            multiply(spaced.ctypes.data, *shape, columns.ctypes.data, sums.ctypes.data, 0, offsets)
            assert np.array_equal(sums[:rows], a @ w.T) and (sums[rows] == 7).all()
    rows, rounded = rng.normal(size=(2000, 64)).astype(np.float32), np.empty((2000, 64), np.int8)
    _quantize_rows(rows, np.ones(64, np.float32), np.empty(64, np.float32), rounded, 1, np.empty(2000, np.float32))
    assert (abs(rounded.reshape(-1, 2).sum(1)).max() <= 128) == tile.SUMS_IN_16_BITS
    check_rounded_products()
    engine = chatspace.load(model, "fastcpu")
    assert "Paris" in engine.generate("The capital of France is", chatspace.Sampling(temperature=0, max_tokens=3))


@pytest.mark.parametrize("name", RUNS_HERE)
def test_each_tile_gives_the_exact_integers_and_runs_a_model(name, small_model):
    _, cpu, features, _ = CPUS[name]
    code = f"from {__name__} import *; check_this_tile({name!r}, {str(small_model)!r})"
    env = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    assert subprocess.run([sys.executable, "-c", code], env=env).returncode == 0


@pytest.mark.parametrize("name", CPUS)
def test_each_tile_compiles_to_its_dot_product_instruction(name):
    architecture, cpu, features, instruction = CPUS[name]
    tile, module = tile_for(features), ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 9), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    for dot in (tile.bytes, tile.words):
        emit_tile(builder, tile, dot, tile.rows, function.args)
    builder.ret_void()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(f"{architecture}-unknown-linux-gnu").create_target_machine(cpu, features)
    assert tile.name == name
    assert machine.emit_assembly(binding.parse_assembly(str(module))).count(instruction) >= tile.registers


SYSTEM_CALLS = ".globl write, exit\nwrite: mov x8, #64\nsvc #0\nret\nexit: mov x8, #93\nsvc #0\n"


@pytest.mark.parametrize(("dtype", "peak"), [(np.int8, 127), (np.int16, 2047)])
def test_the_arm_tile_gives_the_exact_integers_under_qemu(dtype, peak, tmp_path):
    """A program without a C library multiplies 1 to 4 rows that it has as constants, and writes out the sums."""
    _, cpu, features, _ = CPUS["Arm dot product"]
    tile, rng, word = tile_for(features), np.random.default_rng(0), ir.IntType(64)
    a, w = rng.integers(-peak, peak + 1, (tile.rows, 320)), rng.integers(-peak, peak + 1, (64, 320))
    a[0], w[0], w[1] = peak, peak, -peak
    module = ir.Module()
    builder = ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "_start").append_basic_block())

    def address_of(array):
        data = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), array.nbytes), module.get_unique_name("data"))
        data.initializer = data.value_type(bytearray(array.tobytes()))
        return builder.ptrtoint(data, word)

    rows, columns = address_of(a.astype(dtype)), address_of(w.astype(dtype).view(np.int32).T)
    row_bytes, dot = a.astype(dtype).strides[0], tile.bytes if dtype == np.int8 else tile.words
    for count in range(1, tile.rows + 1):
        sums = address_of(np.zeros((count, 64), np.int32))
        arguments = [rows, word(row_bytes), columns, word(row_bytes // 4), sums, *[word(0)] * 4]
        emit_tile(builder, tile, dot, count, arguments)
        call(builder, "write", word, word(1), sums, word(count * 256))
    call(builder, "exit", word, word(0))
    builder.unreachable()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(
        cpu, features, codemodel="small"
    )
    (tmp_path / "tile.o").write_bytes(machine.emit_object(binding.parse_assembly(str(module))))
    subprocess.run(["aarch64-linux-gnu-as", "-o", "calls.o"], input=SYSTEM_CALLS.encode(), cwd=tmp_path, check=True)
    subprocess.run(["aarch64-linux-gnu-ld", "-o", "tile", "tile.o", "calls.o"], cwd=tmp_path, check=True)
    written = subprocess.check_output(["qemu-aarch64", "-cpu", cpu, tmp_path / "tile"])
    expected = np.vstack([a[:count] @ w.T for count in range(1, tile.rows + 1)])
    assert np.array_equal(np.frombuffer(written, np.int32).reshape(-1, 64), expected)
