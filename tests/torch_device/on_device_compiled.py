"""`torch.compile`, `devfw.Model` and DLPack, on the device's tensors."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import devfw
from devfw.pytorch.device.queue import Queue
from devfw.pytorch.device.recorder import Recorder


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.BatchNorm1d(4), nn.Linear(8, 24)

    def forward(self, x):
        query, keys, values = self.project(self.norm(x)).view(-1, 4, 3, 2, 4).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, keys, values, is_causal=True)
        return attended.square().mean() * torch.tensor(2.0, device=x.device)


def counted(monkeypatch, owner, name):
    calls, plain = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or plain(*args, **kwargs))
    return calls


def test_forward_and_backward_stay_on_the_device_and_are_recorded_whole(there, monkeypatch):
    eager = Block()
    model = copy.deepcopy(eager).to(there)
    compiled = torch.compile(model, backend="devfw", fullgraph=True, dynamic=False)
    reads, ops = counted(monkeypatch, Queue, "read"), counted(monkeypatch, Recorder, "__call__")
    for turn in range(3):
        x = torch.randn(3, 4, 8)
        reads.clear()
        ops.clear()
        loss, wanted = compiled(x.to(there)), eager(x)
        loss.backward()
        assert not reads
        assert turn == 0 or len(ops) < 8  # The seed of the gradient, and its sums.
        wanted.backward()
        assert_close(loss.cpu(), wanted)
        assert_close(model.project.weight.grad.cpu(), eager.project.weight.grad)
        assert_close(model.norm.running_var.cpu(), eager.norm.running_var)


def test_a_repeated_graph_draws_anew_writes_its_inputs_and_gives_views(there):
    @torch.compile(backend="devfw", fullgraph=True)
    def use(total, x):
        total += 1
        return nn.functional.dropout(x, 0.5), x[1:]

    total, x = torch.zeros((), device=there), torch.ones(64, device=there)
    dropped, views = zip(*(use(total, x) for _ in range(3)), strict=True)
    x += 1
    assert len({tuple(each.tolist()) for each in dropped}) == total.item() == 3
    assert [view.sum().item() for view in views] == [126] * 3


def test_a_graph_with_a_fallback_is_never_stale(lenient):
    invert = torch.compile(lambda x: torch.linalg.eigvalsh(x) * 2, backend="devfw")
    with pytest.warns(devfw.FallbackWarning, match="eigh"):
        found = [invert((torch.eye(2) * scale).to(lenient)).tolist() for scale in (1, 2, 3)]
    assert found == [[2, 2], [4, 4], [6, 6]]


def test_options_that_need_weights_are_refused(there):
    with pytest.raises(Exception, match=r"use torch\.autocast"):
        torch.compile(torch.sin, backend="devfw", options={"precision": "fp16"})(torch.ones(1, device=there))


def test_a_model_takes_and_gives_the_tensors_of_the_device(there, monkeypatch):
    layer, x = nn.Linear(128, 128).requires_grad_(False), torch.randn(2, 128)
    model, moved = devfw.compile(layer, (x,), device=there), x.t().to(there)
    reads = counted(monkeypatch, type(model.on_device(x)), "numpy")
    got = model(model(moved.t() * 2)).relu()
    torch.get_device_module(there).synchronize()
    assert not reads
    assert got.device == there
    assert_close(got.cpu(), layer(layer(x * 2)).relu())


def test_a_device_tensor_passes_through_dlpack(there):
    x = torch.arange(4.0)
    result = devfw.compile(nn.Tanh(), (x,), device=there).on_device(x)
    for tensor in (torch.as_tensor(result), torch.from_dlpack(result)):
        assert tensor.device == there
        assert_close(tensor.add_(1).cpu(), x.tanh() + 1)
    assert_close(torch.from_numpy(np.from_dlpack(result)), x.tanh())
