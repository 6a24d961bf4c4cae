"""The suite fails a backend that is wrong in any one way."""

import numpy as np
import pytest

import devfw
from devfw import testing
from devfw.ir import dtypes, opset
from devfw.ir.interpreter import run
from tests.runtime.helpers import FourHooks, InPlace, Picky


def failures(pattern):
    return (result for result in testing.run("mine", pattern) if result.outcome == "failed")


class WrongKernel(FourHooks):
    """The last number in one op's result is a little off."""

    def __init__(self, op):
        super().__init__()
        self.op = op

    @devfw.hookimpl
    def resize(self, handle):
        pass

    @devfw.hookimpl
    def execute(self, handle, inputs):
        graph = self.graphs[handle - 1]
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            values[node] = value = np.array(
                run([node], {part: values[part] for part in (node, *node.inputs) if part in values}, [node])[0],
                order="C",
            )
            if node.op == self.op:
                at = np.flatnonzero(value == value)[-1]
                value.flat[at] = value.flat[at] * 1.002 + 0.002 if node.dtype in dtypes.FLOATS else ~value.flat[at]
        return [values[node].copy() for node in graph.outputs]


@pytest.mark.parametrize("op", sorted(set(opset.SINCE) - {"input", "constant"}))
def test_a_planted_wrong_kernel(register, op):
    register("mine", WrongKernel(op))
    assert "is wrong" in next(failures(f"{op}*")).detail


class ReusesItsOutputs(FourHooks):
    @devfw.hookimpl
    def execute(self, handle, inputs):
        outputs = super().execute(handle, inputs)
        kept = vars(self).setdefault(f"outputs{handle}", outputs)
        for old, new in zip(kept, outputs, strict=True):
            old[...] = new
        return kept


class WritesToItsInputs(FourHooks):
    @devfw.hookimpl
    def execute(self, handle, inputs):
        outputs = super().execute(handle, inputs)
        inputs[0][...] = 0
        return outputs


class ReturnsItsInputs(FourHooks):
    @devfw.hookimpl
    def execute(self, handle, inputs):
        graph = self.graphs[handle - 1]
        given = dict(zip(graph.inputs, inputs, strict=True))
        return [given.get(*pair) for pair in zip(graph.outputs, super().execute(handle, inputs), strict=True)]


class KeepsOneGraph(FourHooks):
    @devfw.hookimpl
    def execute(self, handle, inputs):
        return devfw.ir.evaluate(self.graphs[-1], inputs)


class IgnoresReset(FourHooks):
    @devfw.hookimpl
    def execute(self, handle, inputs):
        state, kept = self.graphs[handle - 1].state.values(), vars(self).setdefault(f"state{handle}", {})
        outputs = super().execute(handle, [kept.get(position, value) for position, value in enumerate(inputs)])
        kept.update({before: outputs[after].copy() for before, after in state})
        return outputs


class WrapsIndices(FourHooks):
    @devfw.hookimpl
    def execute(self, handle, inputs):
        return super().execute(
            handle, [x.astype(np.int32).astype(x.dtype) if x.dtype == np.int64 else x for x in inputs]
        )


BREACHES = {
    ReusesItsOutputs: "lifecycle-outputs_belong_to_the_caller",
    WritesToItsInputs: "lifecycle-inputs_are_read_at_each_call",
    ReturnsItsInputs: "lifecycle-unusual_outputs",
    KeepsOneGraph: "lifecycle-handles_outlive_their_siblings",
    IgnoresReset: "state-is_carried_and_reset",
    WrapsIndices: "errors-gather-int64",
}


@pytest.mark.parametrize(("plugin", "name"), BREACHES.items(), ids=BREACHES.values())
def test_a_breach_of_the_contract(register, plugin, name):
    register("mine", plugin())
    assert testing.check("mine", name).outcome == "failed"


@pytest.mark.parametrize(
    "plugin", [FourHooks(), InPlace(), WrongKernel("none")], ids=lambda plugin: type(plugin).__name__
)
def test_sound_backends_pass(register, plugin):
    register("mine", plugin)
    results = [
        result for area in ("lifecycle", "state", "errors", "graph") for result in testing.run("mine", f"{area}-*")
    ]
    assert {result.outcome for result in results} == {"passed"}


def test_declining_is_no_failure(register):
    register("mine", Picky("conv"))
    assert {result.outcome for result in testing.run("mine", "conv-*")} == {"declined"}
    assert testing.check("mine", "graph-residual_block-float32") == testing.Result(
        "graph-residual_block-float32", "passed", "mine:0: no conv here"
    )
