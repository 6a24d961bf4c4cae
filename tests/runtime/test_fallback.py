"""What a backend declines runs on the next one, and the user is told."""

import dataclasses

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import devfw
from devfw.ir import opset
from devfw.program import Ref
from tests.runtime.helpers import FourHooks, Picky, layer, layer_of, program, rows

pytestmark = pytest.mark.filterwarnings("error::devfw.FallbackWarning")


def test_one_warning_and_the_reason_in_explain(register):
    plugin = register("mine", Picky("tanh"))
    with pytest.warns(devfw.FallbackWarning, match=r"tanh from aten.tanh.default \(line2\) runs on cpu:0") as caught:
        model = devfw.compile(layer(), device="mine")
        results = [model(rows(count)) for count in (2, 3)]
    assert [warning.filename for warning in caught] == [__file__]
    assert_allclose(results[1], layer_of(rows(3)), atol=1e-5)
    assert plugin.ops()[:2] == [["matmul"], ["neg"]]
    assert "mine:0: no tanh here" in model.explain()


def test_strict_refuses_at_compile_time_and_names_every_op(register):
    plugin = register("mine", Picky("tanh", "neg"))
    with pytest.raises(devfw.Unsupported, match=r"(?s)no tanh here.*no neg here"):
        devfw.compile(layer(), device="mine", strict=True)
    assert plugin.graphs == []


def test_strict_also_judges_a_method_that_takes_a_number(register):
    source = program(
        [("add.Tensor", Ref(0), Ref(1), 1), ("tanh.default", Ref(2))], [Ref(3)], inputs={"x": (3,), "n": ()}
    )
    forward = source.methods["forward"]
    inputs = (forward.inputs[0], dataclasses.replace(forward.inputs[1], scalar=True))
    source = devfw.Program({"forward": dataclasses.replace(forward, inputs=inputs)})
    register("mine", Picky("tanh"))
    with pytest.raises(devfw.Unsupported, match="no tanh here"):
        devfw.compile(source, device="mine", strict=True)
    model, x = devfw.compile(source, device="reference", strict=True), rows()[0]
    assert_allclose([model(x, n) for n in (2, -0.5, np.float32(3))], np.tanh([x + 2, x - 0.5, x + 3]), atol=1e-6)
    with pytest.raises(devfw.InputError, match="'n' must be a Python float"):
        model(x, "2")


def test_independent_branches_share_their_partitions(register):
    plugin = register("mine", Picky("tanh"))
    branch = [("exp.default", 0), ("tanh.default", 1), ("sin.default", 2), ("abs.default", 0), ("tanh.default", 4)]
    calls = [*((op, Ref(operand)) for op, operand in branch), ("mul.Tensor", Ref(3), Ref(5))]
    with pytest.warns(devfw.FallbackWarning):
        model = devfw.compile(program(calls, [Ref(6), Ref(1)]), device="mine")
    x = rows()
    assert_allclose(model(x), [np.sin(np.tanh(np.exp(x))) * np.tanh(abs(x)), np.exp(x)], atol=1e-5)
    assert plugin.ops() == [["exp", "abs"], ["sin", "mul"]]


def test_a_view_between_fallbacks_does_not_go_back_to_the_device(register):
    plugin = register("mine", Picky("scan"))
    calls = [("cumsum.default", Ref(0), 1, None), ("t.default", Ref(1)), ("cumsum.default", Ref(2), 1, None)]
    with pytest.warns(devfw.FallbackWarning):
        model = devfw.compile(program(calls, [Ref(3)]), device="mine")
    assert_allclose(model(rows()), rows().cumsum(1).T.cumsum(1), atol=1e-6)
    assert plugin.graphs == []


class DeclinesInInit(Picky):
    @devfw.hookimpl
    def init(self, graph, target):
        if any(node.op == "neg" for node in graph.nodes):
            raise devfw.Unsupported("too negative")
        return super().init(graph, target)


def test_init_may_decline_a_graph(register):
    plugin = register("mine", DeclinesInInit("tanh"))
    with pytest.warns(devfw.FallbackWarning, match="too negative"):
        model = devfw.compile(layer(), device="mine")
    assert_allclose(model(rows()), layer_of(rows()), atol=1e-5)
    assert plugin.ops() == [["matmul"]]
    register("whole", DeclinesInInit())
    with pytest.raises(devfw.Unsupported, match="too negative"):
        devfw.compile(layer(), device="whole", strict=True)


def test_a_plugin_gets_no_op_newer_than_itself(register, monkeypatch):
    monkeypatch.setitem(opset.SINCE, "tanh", 2)
    old = register("old", FourHooks())
    with pytest.raises(devfw.Unsupported, match="tanh came with op set 2"):
        devfw.compile(layer(), device="old", strict=True)
    new = FourHooks()
    new.OPSET_VERSION = 2
    devfw.compile(layer(), device=register("new", new) and "new", strict=True)
    assert (old.ops(), new.ops()) == ([], [["matmul", "tanh", "neg"]])


def test_the_reference_takes_over_where_the_cpu_is_missing(register, monkeypatch):
    register("mine", Picky("tanh"))
    monkeypatch.setenv("DEVFW_PLUGINS", "reference")
    with pytest.warns(devfw.FallbackWarning, match="runs on reference:0"):
        assert_allclose(devfw.compile(layer(), device="mine")(rows()), layer_of(rows()), atol=1e-6)
    monkeypatch.setenv("DEVFW_PLUGINS", "mine")
    with pytest.raises(devfw.Unsupported, match="no backend here runs"):
        devfw.compile(layer(), device="mine")


class Filtering(torch.nn.Module):
    """Complex values and random numbers, between sizes from data and ordinary ops."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = self.linear(x)
        positive = y[y > 0] * self.calls
        return positive.exp(), torch.fft.fft(y).atan(), x * y.max().item() + torch.poisson(torch.ones(3)), y


def test_calls_that_only_torch_runs_split_the_method(device):
    module = Filtering().eval()
    with pytest.warns(devfw.FallbackWarning, match="runs on torch") as caught:
        model = devfw.compile(module, (torch.randn(4, 3),), device=device)
        for seed in range(3):
            x = torch.from_numpy(rows(4, seed))
            torch.manual_seed(seed)
            result = model(x)
            torch.manual_seed(seed)
            torch.testing.assert_close(result, module(x))
    assert sum(warning.category is devfw.FallbackWarning for warning in caught) == 1
    assert "torch runs" in model.explain()


def test_strict_refuses_a_call_in_torch():
    with pytest.raises(devfw.Unsupported, match="linalg_inv_ex"):
        devfw.compile(program([("linalg_inv_ex.default", Ref(0))], [Ref(1)]), device="reference", strict=True)


def test_an_op_that_nothing_has_is_refused_at_compile_time():
    with pytest.raises(devfw.Unsupported, match="no_such_op"):
        devfw.compile(program([("no_such_op.default", Ref(0))], [Ref(1)]), device="reference")


class NoSums(FourHooks):
    @devfw.hookimpl
    def init(self, graph, target):
        if any(node.op == "reduce" for node in graph.nodes):
            raise devfw.Unsupported("no sums here")
        return super().init(graph, target)


def test_watching_for_overflow_makes_no_plugin_fall_back(register):
    register("mine", NoSums())
    assert_allclose(devfw.compile(layer(), device="mine", precision="fp16")(rows()), layer_of(rows()), atol=1e-2)
