"""Recurrent layers that are long, or of a length that varies."""

import pytest
import torch
from torch import nn

import devfw
from devfw.runtime.method import trace
from tests.pytorch.checks import assert_same, eager
from tests.pytorch.op_cases import normal, seeded

LAYERS = {
    "lstm": nn.LSTM(3, 4, 2, proj_size=2),
    "bidirectional gru": nn.GRU(3, 2, 2, bias=False, batch_first=True, bidirectional=True),
    "rnn": nn.RNN(3, 4, batch_first=True),
}


def sequence(layer, length):
    return normal(2, length, 3) if layer.batch_first else normal(length, 2, 3)


def graphs(model, x):
    """The distinct graphs that a call runs."""
    return {execution.graph for execution in trace(model.method(), [x])}


@pytest.mark.parametrize("name", LAYERS)
def test_any_length_matches_eager(name, device):
    layer = seeded(LAYERS[name])
    shapes = ({int(layer.batch_first): torch.export.Dim("length", min=1)},)
    with devfw.compile(layer, (sequence(layer, 130),), dynamic_shapes=shapes, device=device, strict=True) as model:
        for length in (130, 1, 67):
            x = sequence(layer, length)
            assert_same(model(x), eager(layer, x))


@pytest.mark.parametrize("length", [131, 400])
def test_a_long_sequence_on_the_device_is_never_read_back(length, vulkan, monkeypatch):
    from devfw_vulkan.tensors import VulkanTensor

    layer = seeded(nn.RNN(3, 4, bidirectional=True))
    x = sequence(layer, length)
    with (
        devfw.compile(nn.Tanh(), (x,), device="vulkan:0") as first,
        devfw.compile(layer, (x,), device="vulkan:0") as model,
    ):
        given = first.on_device(x)
        with monkeypatch.context() as patch:
            patch.setattr(VulkanTensor, "numpy", lambda _: pytest.fail("a tensor went to the host"))
            results = model.on_device(given)
        assert_same([torch.from_numpy(result.numpy()) for result in results], list(eager(layer, x.tanh())))


def test_a_first_state_and_halves_pass_through_the_chunks():
    layer = seeded(nn.LSTM(3, 4, bidirectional=True)).bfloat16()
    x, *state = (normal(*shape).bfloat16() for shape in ((129, 2, 3), (2, 2, 4), (2, 2, 4)))
    with devfw.compile(layer, (x, tuple(state)), device="reference", strict=True) as model:
        output, last = eager(layer.float(), x.float(), tuple(part.float() for part in state))
        assert_same(model(x, tuple(state)), [part.bfloat16() for part in (output, *last)])


def test_the_graphs_do_not_grow_with_the_length_and_a_short_one_is_one_graph():
    layer, sizes = seeded(nn.GRU(3, 4)), {}
    for length in (10, 240, 960):
        x = sequence(layer, length)
        with devfw.compile(layer, (x,), device="reference", strict=True) as model:
            sizes[length] = sorted(len(graph.nodes) for graph in graphs(model, x))
    assert len(sizes[10]) == 1
    assert sizes[240] == sizes[960]


class Tagger(nn.Module):
    """`argwhere` has the graph traced a second time."""

    def __init__(self):
        super().__init__()
        self.layer = nn.LSTM(3, 4)

    def forward(self, x):
        return (self.layer(x)[0] > 0).argwhere()


def test_the_length_stays_free_beside_an_op_that_torch_takes_apart():
    module, shapes = seeded(Tagger()), ({0: torch.export.Dim("length")},)
    with devfw.compile(module, (normal(5, 1, 3),), dynamic_shapes=shapes, device="reference", strict=True) as model:
        x = normal(7, 1, 3)
        assert_same(model(x), eager(module, x))
