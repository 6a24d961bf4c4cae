"""How many kernels a graph becomes, and that those of one level never get in each other's way."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devfw import fusion
from devfw.fusion import Buffer, Policy
from devfw.ir import Graph, dtypes, ops
from devfw.testing.cases import CASES


class ReadsAnything(Policy):
    def reads(self, anchor, position, operand):
        return anchor.op in ("norm", "reduce", "scatter") or operand.plain is not None


def tensor(*shape):
    return ops.placeholder(shape, dtypes.FLOAT32)


def weight(*shape):
    return ops.constant(np.random.default_rng(shape).standard_normal(shape), dtypes.FLOAT32)


def levels(inputs, *outputs, policy=None):
    scheduled = fusion.schedule(Graph(inputs, outputs), policy or ReadsAnything())
    return [[kernel.op for kernel in level] for level in scheduled.levels]


def channels_first_conv(x):
    y = ops.conv(ops.permute(x, (0, 2, 3, 1)), weight(8, 3, 3, 8), (1, 1), [(1, 1)] * 2, (1, 1))
    return ops.permute(y, (0, 3, 1, 2)) * weight(8, 1, 1) + weight(8, 1, 1)


def test_a_residual_block_is_its_convolutions_with_no_layout_copies_between():
    x = tensor(1, 8, 5, 5)
    y = ops.maximum(channels_first_conv(ops.maximum(channels_first_conv(x), 0.0)) + x, 0.0)
    assert levels([x], y) == [["conv"], ["conv"]]
    assert levels([x], y, policy=Policy()) == [["map"], ["conv"], ["conv"]]
    assert len(levels([x], y, policy=Policy(fusion=False))) > 8


def test_squares_are_summed_and_not_stored_beside_what_they_are_squares_of():
    x = tensor(6, 8)
    y = ops.maximum(ops.matmul(x, weight(8, 8)), 0.0)
    graph = Graph([x], [y / ops.reduce(y * y, "sum", [0])])
    kernels = fusion.schedule(graph, ReadsAnything()).kernels
    assert [(kernel.op, len(kernel.writes)) for kernel in kernels] == [("matmul", 1), ("reduce", 1), ("map", 1)]


@pytest.mark.parametrize("between", ["gather", "group", "repeat"])
def test_what_stands_between_two_convolutions_stays_channels_last(between):
    x = tensor(1, 5, 5, 8)
    y = channels_first_conv(ops.permute(x, (0, 3, 1, 2)))
    if between == "gather":
        y = ops.gather(y, ops.constant([1, 0, 1, 2, 3, 4, 3]), 2)
    elif between == "group":
        groups = ops.reshape(y, (2, 100))
        y = ops.reshape(groups - ops.reduce(groups, "sum", [1], keep=True), y.shape)
    else:
        y = ops.reshape(ops.expand(ops.reshape(y, (1, 8, 5, 1, 5)), (1, 8, 5, 2, 5)), (1, 8, 10, 5)) * weight(10, 1)
    kernels = fusion.schedule(Graph([x], [channels_first_conv(y)]), ReadsAnything()).kernels
    assert all(kernel.operands[0].plain.layout.is_contiguous for kernel in kernels if kernel.op == "conv")


def test_an_embedding_is_the_prologue_of_its_norm():
    ids = ops.placeholder((2, 5), dtypes.INT64)
    y = ops.norm(ops.gather(weight(30, 8), ids, 0) + weight(5, 8), 1e-5, center=True) * weight(8)
    assert levels([ids], y) == [["norm"]]


def test_the_parts_of_a_concat_are_written_where_they_belong():
    x = tensor(4, 8)
    joined = ops.concat([ops.matmul(x, weight(8, 4)), ops.matmul(x, weight(8, 12))], 1)
    assert levels([x], ops.softmax(joined, 1)) == [["matmul", "matmul"], ["softmax"]]


def test_a_broadcast_value_is_computed_once():
    x = tensor(4, 8)
    assert levels([x], x * ops.pointwise("exp", ops.reduce(x, "sum", [1], keep=True))) == [["reduce"], ["map"]]


def test_a_long_chain_is_cut_into_bounded_expressions():
    y = x = tensor(8)
    for _ in range(2000):
        y = ops.pointwise("tanh", y) + x
    kernels = fusion.schedule(Graph([x], [y]), Policy()).kernels
    assert max(len(kernel.expressions()) for kernel in kernels) <= Policy.max_expression
    assert len(kernels) < 400


def touched(layout):
    ranges = [np.arange(size) * stride for size, stride in layout.dims]
    return set(np.ravel(sum(np.ix_(*ranges), layout.offset)).tolist())


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("graph", "concat", "pad", "scatter"))])
def test_no_kernel_touches_what_another_of_its_level_writes(name):
    """The validation layer cannot follow device addresses, and a software driver runs kernels in turn."""
    scheduled = fusion.schedule(CASES[name].make()[0], ReadsAnything())
    for level in scheduled.levels:
        for writer, other in itertools.permutations(level, 2):
            for (buffer, layout), _ in writer.writes:
                assert buffer not in other.reads()
                assert not any(b is buffer and touched(layout) & touched(theirs) for (b, theirs), _ in other.writes)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 4), st.integers(0, 1000)), max_size=30))
def test_buffers_that_live_together_never_overlap_or_cross_a_page(lives):
    spans = {Buffer("temporary", dtypes.UINT8, size): (first, first + length) for first, length, size in lives}
    arena = fusion.plan_memory([[b for b, span in spans.items() if level in span] for level in range(13)], 64, 1024)
    for buffer, start in arena.offsets.items():
        assert start % 64 == 0
        assert start % 1024 + buffer.nbytes <= 1024
        assert start + buffer.nbytes <= arena.size
    for a, b in itertools.combinations(spans, 2):
        if spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]:
            assert arena.offsets[a] + a.nbytes <= arena.offsets[b] or arena.offsets[b] + b.nbytes <= arena.offsets[a]


def test_a_chain_needs_two_buffers():
    buffers = [Buffer("temporary", dtypes.UINT8, 256) for _ in range(20)]
    assert fusion.plan_memory(list(itertools.pairwise(buffers)), 64).size == 512
