"""A backend gets the parts of a fused op that it declines, or that is newer than it."""

from pathlib import Path

import numpy as np
import pytest
import torch

import devfw
from devfw.ir import Graph, Node, evaluate, ops, opset
from devfw.ir.decompositions import DECOMPOSITIONS, decomposed
from devfw.runtime.compare import mismatch, tolerance_of
from devfw.testing.cases import CASES
from tests.runtime.helpers import FourHooks, Picky

pytestmark = pytest.mark.filterwarnings("error::devfw.FallbackWarning")
FUSED = ("attention", "norm", "softmax")


class DeclinesInInit(FourHooks):
    @devfw.hookimpl
    def init(self, graph, target):
        if any(node.op in FUSED for node in graph.nodes):
            raise devfw.Unsupported("nothing fused here")
        return super().init(graph, target)


def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize("plugin", [lambda: Picky(*FUSED), DeclinesInInit], ids=["supports", "init"])
def test_a_plugin_without_fused_ops_runs_a_transformer_strictly(register, plugin):
    plugin = register("mine", plugin())
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x, mask = torch.randn(2, 5, 16), torch.nn.Transformer.generate_square_subsequent_mask(5)
    model = devfw.compile(layer, (x, mask), device="mine", strict=True)
    torch.testing.assert_close(model(x, mask), layer(x, mask), rtol=1e-4, atol=1e-5)
    examples = Path(__file__).parents[2] / "examples"
    digits = np.load(examples / "digits.npy")
    assert (devfw.load(examples / "sort.pte", device="mine", strict=True)(digits) == np.sort(digits)).all()
    assert len(plugin.graphs) == 2


def test_only_what_is_declined_is_spelled_out(register):
    plugin, inputs = register("mine", Picky("attention")), tuple(torch.randn(3, 4, 8))
    model = devfw.compile(lambda *qkv: attend(*qkv).softmax(0), inputs, device="mine", strict=True)
    torch.testing.assert_close(model(*inputs), attend(*inputs).softmax(0))
    assert plugin.ops()[0].count("softmax") == 1


def test_an_op_falls_back_whole_where_its_parts_would_too(register):
    register("mine", Picky("attention", "matmul", "reduce"))
    with pytest.warns(devfw.FallbackWarning, match="  attention from") as caught:
        devfw.compile(attend, tuple(torch.randn(3, 4, 8)), device="mine")
    assert "no matmul" not in str(caught[0].message)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(FUSED)])
def test_a_decomposition_means_the_same(name):
    graph, inputs = CASES[name].make()
    plain, tolerance = decomposed(graph, lambda node: True), tolerance_of(node.dtype for node in graph.nodes)
    assert DECOMPOSITIONS.keys().isdisjoint(node.op for node in plain.nodes)
    for got, expected in zip(evaluate(plain, inputs), evaluate(graph, inputs), strict=True):
        assert mismatch(got, expected, tolerance) is None


def test_values_beyond_the_limit_stay_out_of_the_decomposition():
    inputs = [ops.placeholder((1, 1, length, 2), np.float32) for length in (1, 3, 3)]
    graph = Graph(inputs, [ops.attention(*inputs, 1.0, limit=ops.constant([[2]], np.int32))])
    cache = np.array([[[[1, 1], [1, 1], [np.inf, np.nan]]]], np.float32)
    assert evaluate(decomposed(graph, lambda node: True), [cache[:, :, :1], cache, cache])[0].tolist() == [[[[1, 1]]]]


def test_every_node_of_the_conformance_suite_is_listed_in_op_set_1(monkeypatch):
    monkeypatch.setattr(opset, "VERSION", 2)
    nodes = (node for case in CASES.values() for node in case.make()[0].nodes if node.inputs)
    assert {opset.since(node)[0] for node in nodes} == {1}


@pytest.mark.parametrize(
    ("op", "attrs", "dtype", "novelty"),
    [
        ("norm", {"eps": 0.0, "center": True, "groups": 2}, "float32", "norm with groups"),
        ("reduce", {"kind": "mean"}, "float32", "reduce with kind=mean"),
        ("softmax", {"log": False}, "float16", "softmax on float16"),
    ],
)
def test_the_version_covers_attributes_and_types(monkeypatch, op, attrs, dtype, novelty):
    monkeypatch.setattr(opset, "VERSION", 2)
    x = ops.placeholder((2, 4), dtype)
    assert opset.since(Node(op, (x,), attrs, x.shape, x.dtype)) == (2, novelty)


def test_a_plugin_older_than_an_attribute_gets_the_decomposition(register, monkeypatch):
    monkeypatch.setattr(opset, "VERSION", 2)
    monkeypatch.setitem(opset._ATTRIBUTES[1], "attention", ("scale",))
    plugin, inputs = register("old", FourHooks()), tuple(torch.randn(3, 4, 8))
    torch.testing.assert_close(devfw.compile(attend, inputs, device="old", strict=True)(*inputs), attend(*inputs))
    assert "attention" not in plugin.ops()[0]
