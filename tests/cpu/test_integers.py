"""Quantized layers, as each kind of file spells them, on every instruction for bytes that this machine has."""

import dataclasses

import llvmlite.binding as llvm
import numpy as np
import pytest

import devfw
from devfw import testing
from devfw.ir import evaluate, ops
from devfw.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from devfw.lowering.executorch import affine
from devfw.lowering.executorch.xnnpack import round_to_grid
from devfw.lowering.onnx import quantized as onnx
from devfw.passes import optimize
from devfw_cpu import dots, isa
from devfw_cpu.codegen import jit
from tests.cpu.graphs import Maker, fenced, plan_for

PATHS = {f"{path.name}-{dot.name}": (path, dot) for path in isa.runnable().values() for dot in dots.runnable(path)}
BEST = next(iter(PATHS))
STEP = 0.031  # Of every activation.


def xnnpack(x, zero, step=STEP):
    return round_to_grid(x, step, zero, -128, 127)


def pt2e(x, zero, step=STEP):
    return affine.dequantize(affine.quantize(x, None, step, zero, -128, 127, INT8), None, step, zero)


def qdq(x, zero, step=STEP):
    parameters = ops.constant(step, FLOAT32), ops.constant(zero + 128, UINT8)
    return onnx.dequantize(onnx.quantize(x, *parameters), *parameters)


def codes(m, *shape, dtype=INT8):
    return m.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def weight(m, *shape, dtype=INT8, zeros=False, per_channel=True, packed=True):
    """With the output channels first, and of a size that keeps results in range."""
    count = shape[0] if per_channel else 1
    scale = ops.constant(m.random.uniform(0.5, 1, count) / 74 / np.prod(shape[1:]) ** 0.5, FLOAT32)
    zero = ops.constant(m.random.integers(-40, 40, count) * zeros + (128 if dtype == UINT8 else 0), dtype)
    values = ops.constant(codes(m, *shape, dtype=dtype))
    if packed:
        return affine.dequantize(values, affine.channel_block(values, 0) if per_channel else None, scale, zero)
    return onnx.dequantize(values, scale, zero, axis=0)


def convolved(m, x, outputs, window, stride=1, padding=1, dilation=1, groups=1, **form):
    rank, filters = len(window), weight(m, outputs, x.shape[-1] // groups, *window, **form)
    sliding = (stride,) * rank, [(padding, padding)] * rank, (dilation,) * rank
    return ops.conv(x, ops.move_axis(filters, 1, -1), *sliding, groups) + m.weight(outputs)


def conv(grid, shape, *geometry, zero=5, **settings):
    return lambda m: grid(convolved(m, grid(m.input(*shape), zero), *geometry, **settings), -3)


def linear(grid, rows, depth, columns, **form):
    def make(m):
        product = ops.matmul(grid(m.input(rows, depth), -9), ops.permute(weight(m, columns, depth, **form), (1, 0)))
        return grid(ops.maximum(product + m.weight(columns), 0), -128)

    return make


def residual(grid):
    def make(m):
        x = grid(m.input(1, 6, 7, 32), 4)
        return grid(ops.maximum(grid(convolved(m, x, 32, (3, 3)), 7, STEP * 0.77) + x, 0), -128, STEP * 0.91)

    return make


def pooled_and_joined(m):
    pooled = ops.pool(xnnpack(m.input(1, 9, 9, 20), 3), "max", (3, 3), (2, 2), [(1, 1)] * 2, (1, 1))
    joined = ops.concat([pooled, xnnpack(m.input(1, 5, 5, 12), 3)], -1)
    return xnnpack(convolved(m, ops.pad(joined, [(0, 0), (0, 1), (0, 1), (0, 0)]), 16, (1, 1), padding=0), 0)


def per_token(m):
    x = m.input(2, 19, 70)
    block = affine.token_block(x)
    parameters = affine.choose_parameters(x, block, -128, 127, 1e-7, symmetric=False)
    rounded = affine.dequantize(affine.quantize(x, block, *parameters, -128, 127, INT8), block, *parameters)
    return ops.matmul(rounded, ops.permute(weight(m, 40, 70, zeros=True), (1, 0)))


def matmul_integer(m):
    x, _, zero = onnx.dynamic_quantize(m.input(18, 700))
    return onnx.matmul_integer(
        x, ops.constant(codes(m, 700, 33, dtype=UINT8)), zero, ops.constant(codes(m, 33, dtype=UINT8))
    )


def conv_integer(channels, groups):
    def make(m):
        x, _, zero = onnx.dynamic_quantize(m.input(1, channels, 6, 5))
        filters = ops.constant(codes(m, 20, channels // groups, 3, 3))
        return onnx.conv_integer(x, filters, zero, ops.constant(3, INT8), group=groups, pads=(1, 1, 1, 1))

    return make


def extremes(m):
    """Neighbouring products that no sum of 16 bits holds."""
    x, filters = np.full((3, 64), 255, UINT8), np.repeat(np.array([[-128, 127] * 8], INT8), 64, 0)
    return onnx.matmul_integer(m.given(x), ops.constant(filters))


def ties(m):
    """Scales that are powers of two give many ties, and an odd zero point must not move them."""
    x, filters = m.given(codes(m, 9, 4) // 16), ops.constant(codes(m, 4, 16) // 16)
    one, zero = ops.constant(1, FLOAT32), ops.constant(0, INT8)
    return onnx.linear_matmul(x, one, zero, filters, one, zero, ops.constant(2, FLOAT32), ops.constant(3, INT8))


ON_EVERY_PATH = {
    "linear": linear(xnnpack, 53, 203, 75),
    "conv": conv(pt2e, (2, 7, 6, 21), 35, (3, 3), stride=2),
    "depthwise": conv(qdq, (1, 5, 8, 37), 37, (3, 3), groups=37, dtype=UINT8, zeros=True),
    "extremes": extremes,
}
CASES = {
    **ON_EVERY_PATH,
    "linear-one-row": linear(qdq, 1, 2100, 200, per_channel=False, packed=False),
    "linear-few-columns": linear(pt2e, 70, 5, 3, dtype=UINT8, zeros=True),
    "conv-few-channels": conv(qdq, (1, 21, 23, 3), 64, (5, 5), stride=2, padding=2, packed=False),
    "conv-zero-points": conv(qdq, (1, 9, 16), 24, (3,), groups=2, dtype=UINT8, zeros=True, packed=False),
    "conv-grouped-3d": conv(xnnpack, (2, 5, 6, 4, 12), 30, (2, 3, 2), dilation=2, groups=3),
    "conv-multiplier": conv(pt2e, (1, 5, 5, 4), 8, (3, 3), groups=4, zeros=True),
    "depthwise-strided": conv(xnnpack, (1, 7, 9, 16), 16, (3, 3), stride=2, groups=16, zero=-128),
    **{f"residual-{grid.__name__}": residual(grid) for grid in (xnnpack, pt2e, qdq)},
    "pooled-and-joined": pooled_and_joined,
    "per-token": per_token,
    "matmul-integer": matmul_integer,
    "conv-integer": conv_integer(60, 1),
    "conv-integer-few-channels": conv_integer(3, 1),
    "conv-integer-depthwise": conv_integer(20, 20),
    "ties": ties,
}


def built(make):
    maker = Maker()
    return optimize(maker.graph(make(maker))), maker.arrays


def kernels_of(plan):
    return list(dict.fromkeys(placed.compiler.kernel for phase in plan.phases for placed in phase))


def products_of(plan):
    return [kernel.anchor for kernel in kernels_of(plan) if kernel.op in ("conv", "matmul")]


def assert_same_but_for_rare_steps(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype != FLOAT32:
        np.testing.assert_array_equal(found, expected)
        return
    assert len(np.unique(expected)) > 20
    differences = np.abs(found - expected)
    assert differences.max() <= STEP * 1.001
    assert np.mean(differences > 1e-5) <= 0.002


def check(make, path, dot):
    graph, arrays = built(make)
    plan = plan_for(graph, path, dot=dot)
    assert {product.dtype for product in products_of(plan)} == {INT32}
    assert all("integer" in product.attrs for product in products_of(plan))
    (alone,) = plan.run([fenced(array, at_end=True) for array in arrays])
    assert_same_but_for_rare_steps(alone, evaluate(graph, arrays)[0])
    shared = plan_for(graph, path, threads=4, dot=dot, l2_bytes=8192)
    np.testing.assert_array_equal(shared.run([fenced(array, at_end=False) for array in arrays])[0], alone)


@pytest.mark.parametrize("name", CASES)
def test_best_path(name):
    check(CASES[name], *PATHS[BEST])


@pytest.mark.parametrize("path", list(PATHS)[1:])
@pytest.mark.parametrize(
    "name", [name if name in ON_EVERY_PATH else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_lower_paths(name, path):
    check(CASES[name], *PATHS[path])


@pytest.mark.parametrize("name", ["conv", "linear"])
def test_signed_operands_as_neon_takes_them(name, best, monkeypatch):
    """All of that path but its one instruction, which plain arithmetic stands in for."""

    def add_dots(dot, total, operands, weights):
        a, b = (x.splat(total.lanes).view(INT8).change("sext", INT32) for x in (operands, weights))
        return sum(((a * b).shuffle(range(at, a.lanes, 4)) for at in range(4)), total)

    monkeypatch.setattr("devfw_cpu.kernels.integer_gemm.add_dots", add_dots)
    check(CASES[name], isa.GENERIC, dots.Dot("signed stand-in", INT8))


@pytest.mark.parametrize(("dot", "instruction"), [(dots.SDOT, "sdot"), (dots.PLAIN, "smull")], ids=["sdot", "plain"])
def test_code_compiles_for_neon(dot, instruction, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(cpu=isa.NEON.llvm_cpu)
    texts, never_run = set(), jit.Routine.__new__(jit.Routine)
    never_run.address = 0
    monkeypatch.setattr(jit, "load", lambda code: (texts.add(code.text()), never_run)[1])
    for name in ("conv", "depthwise"):
        plan_for(built(CASES[name])[0], dataclasses.replace(isa.NEON, name="stand-in"), dot=dot)
    assert instruction in "".join(machine.emit_assembly(llvm.parse_assembly(text)) for text in texts)


@pytest.mark.parametrize("name", ["residual-xnnpack", "residual-pt2e", "residual-qdq", "pooled-and-joined"])
def test_only_bytes_pass_between_kernels(name, best):
    kernels = kernels_of(plan_for(built(CASES[name])[0], best))
    buffers = [write.place.buffer for kernel in kernels for write in kernel.writes]
    assert {buffer.dtype.itemsize for buffer in buffers if buffer.role == "temporary"} == {1}
    assert len(kernels) == 2 or not name.startswith("residual")


def test_a_shortcut_passes_bytes_to_its_sum(best):
    def make(m):
        x = qdq(m.input(1, 6, 7, 32), 4)
        return qdq(qdq(convolved(m, x, 16, (1, 1), padding=0), 1) + qdq(convolved(m, x, 16, (3, 3)), 2), 3)

    buffers = [write.place.buffer for kernel in kernels_of(plan_for(built(make)[0], best)) for write in kernel.writes]
    assert [buffer.dtype for buffer in buffers if buffer.role == "temporary"] == [UINT8, UINT8]


def columns(matrix):
    return ops.permute(matrix, (1, 0))


def with_offsets(m):
    scales, offsets = m.weight(16, 1) * 0.01, m.weight(16, 1)
    return ops.dequantize(ops.constant(codes(m, 16, 32, dtype=UINT8)), scales, bits=8, offsets=offsets)


LEFT_IN_FLOAT = {
    "float weight": lambda m: (pt2e(m.input(5, 32), 1), m.weight(32, 16)),
    "float input": lambda m: (m.input(5, 32), columns(weight(m, 16, 32))),
    "scales along the depth": lambda m: (pt2e(m.input(5, 32), 1), weight(m, 32, 16)),
    "input scales along the depth": lambda m: (
        ops.cast(m.given(codes(m, 5, 32)), FLOAT32) * m.weight(32),
        columns(weight(m, 16, 32)),
    ),
    "offsets off the grid": lambda m: (pt2e(m.input(5, 32), 1), columns(with_offsets(m))),
    "more than a byte": lambda m: (round_to_grid(m.input(5, 32), 0.01, 0, -128, 128), columns(weight(m, 16, 32))),
    "a fraction as zero point": lambda m: (
        ops.cast(m.given(codes(m, 5, 32)), FLOAT32) - 0.5,
        columns(weight(m, 16, 32)),
    ),
    "a far zero point": lambda m: (ops.cast(m.given(codes(m, 5, 32)), FLOAT32) - 300.0, columns(weight(m, 16, 32))),
    "two activations": lambda m: (pt2e(m.input(5, 32), 1), pt2e(m.input(32, 16), 2)),
}


@pytest.mark.parametrize("name", LEFT_IN_FLOAT)
def test_what_is_not_a_product_of_bytes_stays_in_float(name, best):
    graph, arrays = built(lambda m: ops.matmul(*LEFT_IN_FLOAT[name](m)))
    plan = plan_for(graph, best)
    assert [product.dtype for product in products_of(plan)] == [FLOAT32]
    np.testing.assert_allclose(plan.run(arrays)[0], evaluate(graph, arrays)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(PATHS[BEST][1] != dots.AMX, reason="needs AMX")
def test_a_process_that_is_refused_the_tiles_takes_vnni(best, monkeypatch):
    monkeypatch.setattr(dots, "may_use_tiles", lambda: False)
    monkeypatch.delattr("devfw_cpu.kernels.amx.claim_tiles")
    check(linear(xnnpack, 20, 90, 40), best, dots.AMX)


def test_the_option_keeps_floats(best):
    plan = plan_for(built(CASES["linear"])[0], best, integers=False)
    assert [product.dtype for product in products_of(plan)] == [FLOAT32]


def test_a_lowered_target_takes_the_best_that_fits():
    assert dots.best(isa.GENERIC, "amx") == dots.PLAIN
    assert all(dots.best(path, dot.name) == dot for path, dot in PATHS.values())
    result = testing.check(devfw.Target.from_device("cpu").replace(dot_product="mmx"), testing.names("matmul-*")[0])
    assert "there is no dot_product 'mmx'" in result.detail
