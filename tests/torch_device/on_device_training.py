"""Autograd and torch's optimizers."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def network():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3))


def stepper(model, device, make=torch.optim.AdamW):
    optimizer = make(model.to(device).parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.9)
    draw = torch.Generator().manual_seed(1)

    def step(labels=None):
        x, drawn = torch.randn(6, 2, 4, 4, generator=draw), torch.randint(3, (6,), generator=draw)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(device)), (drawn if labels is None else labels).to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        return loss

    return step


def sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr, momentum=0.9, foreach=False)


@pytest.mark.parametrize("make", [torch.optim.AdamW, sgd])
def test_training_follows_the_cpu_and_a_new_learning_rate_makes_no_plan(there, plans, make):
    model = network()
    model[0].bias = None  # Its gradient is rounding noise, which Adam would follow.
    ours, theirs = stepper(copy.deepcopy(model), there, make), stepper(model, "cpu", make)
    for turn in range(16):
        assert ours().item() == pytest.approx(theirs().item(), rel=1e-4)
        if turn == 3:
            plans.clear()
    assert plans == []


def test_a_bad_label_does_not_spoil_the_weights(there):
    model = network()
    step = stepper(model, there)
    step().item()
    before = model[-1].weight.cpu()
    with pytest.raises(IndexError, match="nll_loss"):
        step(torch.full((6,), 9)).item()
    assert_close(model[-1].weight.cpu(), before, atol=0.01, rtol=0)  # The decay and the momentum need no gradient.
    assert step().isfinite()


def test_checkpointing_repeats_its_dropout(there):
    x = torch.ones(64, device=there, requires_grad=True)
    y = checkpoint(lambda x: nn.functional.dropout(x * x, 0.5), x, use_reentrant=False)
    y.sum().backward()
    assert 0 < y.count_nonzero() < 64
    assert torch.equal(x.grad, 2 * y)


def test_an_error_in_a_hook_reaches_the_caller(there):
    y = torch.ones(2, device=there, requires_grad=True) * 2
    y.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()


def test_gradients_pass_between_devices(there):
    x = torch.arange(3.0, requires_grad=True)
    (x.to(there).square().cpu() * 2).sum().backward()
    assert x.grad.tolist() == [0, 4, 8]


def test_a_gradient_scaler(there):
    layer, scaler = nn.Linear(4, 1).to(there), torch.amp.GradScaler(there.type, init_scale=8.0)
    optimizer, before = torch.optim.SGD(layer.parameters(), 0.5), layer.bias.cpu()
    for factor in (1e30, 1.0):  # The first step overflows, and is skipped.
        optimizer.zero_grad()
        with torch.autocast(there.type):
            loss = layer(torch.ones(1, 4, device=there)).sum() * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 4
    assert_close(layer.bias.cpu(), before - 0.5)


@pytest.mark.slow
def test_memory_is_flat_over_2000_steps(there, module, device):
    if not device.startswith("vulkan"):
        pytest.skip("it is the one with an allocator")
    step, readings = stepper(network(), there), []
    for turn in range(1, 2001):
        step()
        if turn % 500 == 0:
            gc.collect()
            readings.append((module.memory_allocated(), module.memory_reserved(), len(gc.get_objects())))
    allocated, reserved, objects = zip(*readings, strict=True)
    assert len(set(allocated)) == len(set(reserved)) == 1
    assert objects[-1] < objects[0] + 500


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(there, kind):
    layer, x = kind(3, 4), torch.randn(3, 2, 3)
    moved = copy.deepcopy(layer).to(there)
    got, wanted = moved(x.to(there))[0], layer(x)[0]
    (got.square().sum().cpu() + wanted.square().sum()).backward()
    assert_close(got.cpu(), wanted)
    assert_close(moved.weight_hh_l0.grad.cpu(), layer.weight_hh_l0.grad)


def test_a_loaded_transformers_model_changes_mode(there, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path).to(there)
    assert model.train().training
    assert not model.eval().training
