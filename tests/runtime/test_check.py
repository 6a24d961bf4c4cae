"""`model.check` names the op that is wrong."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import devfw
from devfw.ir import ops
from devfw.runtime import check
from tests.runtime.helpers import FLOAT, FourHooks, InPlace, counter, layer, rows


class WrongTanh(FourHooks):
    def __init__(self, only_when_fused=False):
        super().__init__()
        self.only_when_fused = only_when_fused

    @devfw.hookimpl
    def init(self, graph, target):
        def plant(node, inputs):
            is_fused = node.inputs[0].op == "matmul" and node.inputs[0] not in graph.outputs
            is_wrong = node.op == "tanh" and (is_fused or not self.only_when_fused)
            return ops.rebuild(node, inputs) * (1.01 if is_wrong else 1)

        return super().init(graph.rewrite(plant), target)


@pytest.mark.parametrize("window_bytes", [1, 1 << 20])
@pytest.mark.parametrize("only_when_fused", [False, True])
def test_the_first_wrong_op_is_named(register, monkeypatch, only_when_fused, window_bytes):
    monkeypatch.setattr(check, "_WINDOW_BYTES", window_bytes)
    plugin = register("mine", WrongTanh(only_when_fused))
    model = devfw.compile(layer(), device="mine")
    report = model.check(rows())
    assert not report
    assert [(found.source, found.op) for found in report.departures] == [("aten.tanh.default (line2)", "tanh")]
    assert "first departure from the reference: aten.tanh.default (line2) on mine:0" in str(report)
    assert report.error == pytest.approx(0.01, rel=1e-3)
    assert len(plugin.live) == 1


@pytest.mark.against_reference
@pytest.mark.parametrize("precision", ["native", pytest.param("fp16", marks=pytest.mark.slow)])
def test_a_right_model_passes(device, precision):
    torch.manual_seed(0)
    layers = [
        torch.nn.Conv2d(3, 8, 3),
        torch.nn.GELU(),
        torch.nn.Flatten(2),
        torch.nn.LayerNorm(36),
        torch.nn.Linear(36, 5),
    ]
    x = torch.randn(2, 3, 8, 8)
    with devfw.compile(torch.nn.Sequential(*layers).eval(), (x,), device=device, precision=precision) as model:
        report = model.check(x)
    assert report.ok, report
    assert report.checked > 5


def test_an_overflow_of_float16_is_noted():
    x = torch.full((2,), 300.0)
    report = devfw.compile(lambda x: (x * x).half(), (x,), device="reference").check(x)
    assert report.ok and "overflows float16" in str(report)


def test_checking_leaves_the_state_as_it_was(register):
    register("mine", InPlace())
    model, x = devfw.compile(counter(), device="mine"), np.full(3, 0.25, FLOAT)
    model(x)
    assert model.check(x)
    assert_allclose(model(x), np.tanh(2 * x))
