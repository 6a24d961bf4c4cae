"""Each pass does what it is for, and keeps the graph's meaning."""

from collections import Counter

import numpy as np
import pytest

from devfw import kit
from devfw.ir import Graph, dtypes, evaluate, ops
from devfw.passes import optimize

RANDOM = np.random.default_rng(0)


def weight(*shape, dtype=dtypes.FLOAT32):
    return ops.constant(RANDOM.standard_normal(shape) / 4, dtype)


def optimized(function, shape, precision="native", tolerance=1e-5, dtype=dtypes.FLOAT32):
    x, value = ops.placeholder(shape, dtype), RANDOM.standard_normal(shape).astype(dtype)
    graph = Graph([x], [function(x)])
    better = optimize(graph, precision)
    (got,), (expected,) = evaluate(better, [value]), evaluate(graph, [value])
    assert got.dtype == expected.dtype
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
    return better


def count(graph):
    return Counter(node.op for node in graph.nodes)


def test_equal_nodes_are_merged():
    assert count(optimized(lambda x: ops.pointwise("exp", x + 1.0) * ops.pointwise("exp", x + 1.0), (3,)))["exp"] == 1


@pytest.mark.parametrize(("window", "stride"), [((1, 1), (1, 1)), ((1, 1), (2, 3)), ((2, 3), (2, 3)), ((1, 4), (2, 4))])
def test_a_convolution_whose_windows_never_overlap_is_a_matmul(window, stride):
    graph = optimized(lambda x: ops.conv(x, weight(5, *window, 3), stride, [(0, 0)] * 2, (1, 1)), (2, 7, 10, 3))
    assert (count(graph)["conv"], count(graph)["matmul"]) == (0, 1)


@pytest.mark.parametrize("kind", ["sum", "max"])
@pytest.mark.parametrize(
    ("window", "stride", "padding", "dilation", "pools"),
    [
        ((50, 60), (50, 60), [(0, 15), (3, 20)], (1, 1), 0),
        ((17, 18), (17, 18), [(0, 0), (0, 0)], (1, 1), 0),
        ((30, 9), (30, 9), [(4, 0), (0, 0)], (1, 1), 0),
        ((17, 18), (17, 18), [(0, 16), (0, 0)], (1, 1), 1),
        ((17, 18), (17, 18), [(1, 0), (0, 0)], (1, 1), 1),
        ((17, 18), (17, 9), [(0, 0), (0, 0)], (1, 1), 1),
        ((17, 18), (17, 18), [(0, 0), (0, 0)], (2, 1), 1),
        ((5, 5), (5, 5), [(0, 0), (0, 0)], (1, 1), 1),
    ],
)
def test_a_pool_whose_large_windows_never_overlap_is_a_reduction(kind, window, stride, padding, dilation, pools):
    graph = optimized(lambda x: ops.pool(x, kind, window, stride, padding, dilation), (2, 35, 37, 3), tolerance=1e-4)
    assert count(graph)["pool"] == pools


@pytest.mark.parametrize(("value", "pads"), [(0, 0), (1, 1)])
def test_a_convolution_absorbs_padding_with_zeros_only(value, pads):
    def layer(x):
        padded = ops.permute(ops.pad(x, [(0, 0), (0, 0), (0, 1), (2, 1)], value), (0, 2, 3, 1))
        return ops.conv(padded, weight(5, 3, 3, 3), (2, 2), [(1, 0)] * 2, (1, 1))

    assert count(optimized(layer, (1, 3, 7, 8)))["pad"] == pads


def attention_layer(x):
    q, k, v = (ops.reshape(ops.matmul(x, weight(8, 8)) + weight(8), (1, 5, 2, 4)) for _ in range(3))
    mask = ops.constant([0, 0, 0, np.finfo(np.float32).min, 0], dtypes.FLOAT32)
    return ops.attention(*(ops.permute(part, (0, 2, 1, 3)) for part in (q, k, v)), 0.5, mask=mask)


def test_the_projections_of_one_attention_are_one_matmul():
    assert count(optimized(attention_layer, (1, 5, 8)))["matmul"] == 1


def test_fp16_halves_the_heavy_operands_and_leaves_the_mask():
    graph = optimized(attention_layer, (1, 5, 8), "fp16", tolerance=1e-2)
    operands = {node.op: [x.dtype.name for x in node.inputs] for node in graph.nodes}
    assert operands["matmul"] == ["float16"] * 2
    assert operands["attention"] == ["float16"] * 3 + ["float32"]


def convolved(x):
    return ops.conv(x, weight(4, 3, 3, x.shape[-1]), (1, 1), [(1, 1)] * 2, (1, 1))


def doubled(x, axis):
    return ops.gather(x, ops.constant(np.arange(2 * x.shape[axis]) // 2), axis)


MOVES = {
    "concat": lambda x: ops.concat([ops.concat([x, x], -1), ops.flip(x, 1)], -1),
    "pad": lambda x: ops.pad(x, [(0, 0), (1, 1), (0, 2), (0, 0)], 0.1),
    "upsampling": lambda x: doubled(doubled(x, 1), 2),
}


@pytest.mark.parametrize("move", MOVES)
def test_fp16_moves_halves_between_heavy_ops(move):
    graph = optimized(lambda x: convolved(MOVES[move](convolved(x) * 0.5)), (1, 5, 6, 4), "fp16", tolerance=1e-2)
    written = {write.place.buffer for kernel in kit.schedule(graph, kit.Policy()).kernels for write in kernel.writes}
    assert {buffer.dtype for buffer in written if buffer.role == "temporary"} == {dtypes.FLOAT16}


def test_fp16_leaves_exact_a_part_that_is_also_read_elsewhere():
    def layer(x):
        large = x + 3000.0
        return convolved(ops.concat([large, x], -1)) * 0.0 + (large - 3000.0)

    optimized(layer, (1, 5, 6, 4), "fp16", tolerance=1e-3)


def test_fp16_keeps_the_angles_of_a_rotary_embedding_exact():
    optimized(lambda x: ops.pointwise("cos", ops.matmul(weight(8, 1), x * 4000.0)), (1, 5), "fp16")


def test_fp32_leaves_halves_only_at_the_edges():
    def layer(x):
        return ops.softmax(ops.cast(ops.matmul(x * 2.0, weight(8, 4, dtype=x.dtype)), x.dtype), -1)

    graph = optimized(layer, (3, 8), "fp32", tolerance=1e-2, dtype=dtypes.FLOAT16)
    assert [node for node in graph.nodes if node.dtype == dtypes.FLOAT16] == [*graph.inputs, *graph.outputs]
