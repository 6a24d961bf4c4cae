"""What makes decoding fast: the form of the graph, few levels, and one copy of the weights."""

import math

import numpy as np
import pytest

import devfw
from devfw.ir import Constant, Graph, evaluate, ops, opset
from devfw.ir.dtypes import FLOAT16, FLOAT32, INT64, UINT8
from devfw.language import chunks
from devfw.language.source import Source
from devfw.language.steps import Steps
from devfw.passes import optimize
from devfw.passes.patterns import experts
from devfw.program.quantize import quantize
from devfw.runtime.method import trace
from devfw_vulkan import steps
from devfw_vulkan.choices import Chooser
from devfw_vulkan.context import capabilities
from devfw_vulkan.options import Options
from tests.language.tiny import tiny_model
from tests.vulkan.harness import stages_of


def optimized(inputs, output, values):
    """The nodes after the passes, once they are seen to mean the same."""
    graph = Graph(inputs, [output])
    better = optimize(graph)
    np.testing.assert_allclose(evaluate(better, values)[0], evaluate(graph, values)[0], atol=1e-6)
    return {node.op: node for node in better.nodes}


def normal(x):
    return np.random.default_rng(x.size).standard_normal(x.shape, np.float32)


@pytest.mark.parametrize(("axis", "start", "is_turn"), [(1, 3, True), (2, 2, True), (1, 2, False)])
def test_a_half_turn_needs_no_concat(axis, start, is_turn):
    x = ops.placeholder((2, 6, 4), FLOAT32)
    half = x.shape[axis] // 2
    turned = ops.concat([-ops.narrow(x, axis, start, half), ops.narrow(x, axis, 0, half)], axis)
    assert ("concat" not in optimized([x], turned, [normal(x)])) == is_turn


@pytest.mark.parametrize(
    ("rule", "extras"),
    [
        (lambda keys, at: keys <= at, ("limit",)),
        (lambda keys, at: at > keys, ("limit",)),
        (lambda keys, at: (keys > at - 2) & (keys <= at), ("mask", "limit")),
        (lambda keys, at: keys >= at, ("mask",)),
        (lambda keys, at: keys * 2 <= at, ("mask",)),
        (lambda keys, at: (keys <= at) | (keys > 6), ("mask",)),
    ],
)
def test_a_mask_by_position_becomes_a_limit(rule, extras):
    q, k = ops.placeholder((1, 2, 6, 4), FLOAT32), ops.placeholder((1, 1, 8, 4), FLOAT32)
    at, positions = ops.placeholder((6, 1), INT64), np.array([[-(2**40)], [-1], [0], [3], [8], [2**40]])
    mask = ops.where(rule(ops.constant(np.arange(8)), at), ops.constant(0, FLOAT32), -math.inf)
    nodes = optimized([q, k, at], ops.attention(q, k, k, 0.5, mask=mask), [normal(q), normal(k), positions])
    assert nodes["attention"].attrs["extras"] == extras


@pytest.mark.parametrize("is_negated", [False, True])
def test_a_bias_stays_beside_the_limit(is_negated):
    q, k = ops.placeholder((1, 2, 3, 4), FLOAT32), ops.placeholder((1, 1, 8, 4), FLOAT32)
    at, bias = ops.placeholder((3, 1), INT64), ops.placeholder((2, 1, 8), FLOAT32)
    shown = ops.constant(np.arange(8)) <= at
    mask = ops.where(~shown, -math.inf, bias) if is_negated else ops.where(shown, bias, -math.inf)
    values = [normal(q), normal(k), np.array([[-1], [3], [9]]), normal(bias)]
    nodes = optimized([q, k, at, bias], ops.attention(q, k, k, 0.5, mask=mask, softcap=2), values)
    assert nodes["attention"].attrs["extras"] == ("mask", "limit")


@pytest.fixture(scope="module")
def program():
    return stored(tiny_model(vocab_size=1 << 14).bfloat16())


def stored(module):
    return Source(module).load()[0]


def graph_of(program, length, precision="fp16", *, apart=False, slots=1):
    steps = Steps(program, 64, slots)
    methods = {"step": steps.answering(length, apart=apart or length == 1, greedy=False)}
    ready = devfw.Program(methods, program.weights, steps.first_state(FLOAT16 if precision == "fp16" else FLOAT32))
    with devfw.compile(ready, device="reference", precision=precision) as model:
        return trace(model.method(), (np.arange(length), np.arange(length) % 63))[0].graph


def under_views(node):
    return under_views(node.inputs[0]) if node.op in opset.VIEWS else node


def test_attention_has_a_limit_no_mask_and_heads_unrepeated(program):
    graph = graph_of(program, 1)
    found = [
        (node.attrs["extras"], node.inputs[1].shape, under_views(node.inputs[1]).op)
        for node in graph.nodes
        if node.op == "attention"
    ]
    assert found == [(("limit",), (1, 2, 64, 16), "scatter")] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "softcap"), [("gemma2", 1), ("gpt_oss", 0)])
def test_capped_scores_and_sinks_stop_at_the_limit_too(architecture, softcap):
    graph = graph_of(stored(tiny_model(architecture)), 1)
    found = [
        (node.attrs["extras"][-1], node.attrs["softcap"], node.inputs[1].shape[1], under_views(node.inputs[1]).op)
        for node in graph.nodes
        if node.op == "attention"
    ]
    assert found == [("limit", softcap, 2, "scatter")] * 2


@pytest.mark.parametrize(("weights", "precision"), [(None, "fp16"), ("int4", "fp16"), (None, "fp32")])
def test_vulkan_takes_six_levels_a_layer_and_holds_each_weight_once(program, weights, precision, vulkan):
    program = quantize(program, weights)
    chooser = Chooser(capabilities(devfw.Target.from_device(vulkan), Options()), {})
    decode, prefill = (stages_of(graph_of(program, length, precision), chooser) for length in (1, 32))
    among_others = stages_of(graph_of(program, 1, precision, slots=8), chooser)
    together = stages_of(graph_of(program, 4, precision, apart=True, slots=8), chooser)
    for stages in (decode, among_others, together):
        attending = [level for level, stage in enumerate(stages) if stage[0].kernel.op == "attention"]
        assert attending[1] - attending[0] <= 6
    held = {
        buffer.constant.key: buffer.nbytes
        for stage in (*decode, *prefill, *together)
        for each in stage
        for buffer in each.launch.buffers
        if isinstance(buffer.constant, Constant)
    }
    assert sum(held.values()) <= 1.02 * sum(array.nbytes for array in program.weights.values())


@pytest.mark.parametrize("architecture", ["mixtral", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_only_the_picked_experts_are_unpacked(architecture):
    program = quantize(stored(tiny_model(architecture).bfloat16()), "int8")
    stacks = {array.size for name, array in program.weights.items() if "experts" in name and name.endswith("codes")}
    held = [node for node in graph_of(program, 1).nodes if isinstance(node, Constant) and node.size in stacks]
    assert [node.dtype for node in held] == [UINT8] * 4


@pytest.mark.parametrize("weights", [None, "int8"])
def test_vulkan_reads_the_picked_experts_where_they_lie(weights, vulkan):
    module = tiny_model("mixtral", num_hidden_layers=1).half()
    graph = graph_of(quantize(stored(module), weights), 1)
    chooser = Chooser(capabilities(devfw.Target.from_device(vulkan), Options()), {})
    written = [
        write.place.buffer.size
        for level in steps.schedule(graph, chooser, fuse=True).levels
        for kernel in level
        for write in kernel.writes
    ]
    assert max(written) < module.config.hidden_size * module.config.intermediate_size


@pytest.mark.parametrize("is_column", [False, True])
@pytest.mark.parametrize("choices", [[0, 1, 2, 3], [2], [0, 0, 0, 0, 0, 3]])
def test_rows_that_pick_one_matrix_share_it(is_column, choices):
    random, chosen = np.random.default_rng(0), ops.placeholder((75,), INT64)
    picked = ops.gather(ops.constant(random.standard_normal((4, 6, 5), np.float32) / 4), chosen, 0)
    x = ops.placeholder((75, 5, 1) if is_column else (75, 1, 6), FLOAT32)
    product = ops.matmul(picked, x) if is_column else ops.matmul(x, picked)
    assert optimized([chosen, x], product, [random.choice(choices, 75), normal(x)])["matmul"].shape[:2] == (6, 32)


def test_large_experts_take_fewer_rows_at_once(monkeypatch):
    steps = Steps(stored(tiny_model("mixtral", num_hidden_layers=1)), 64, 1)
    assert chunks.most_rows(steps, 256) == 256
    monkeypatch.setattr(experts, "MOST_PICKED", 4 * 192 * 64 - 1)  # Less than all four experts.
    assert chunks.most_rows(steps, 256) == 1
