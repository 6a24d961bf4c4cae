"""Tensors of the device behave as torch's do."""

import copy
import gc
import io
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import devfw


def same(got, wanted, **tolerances):
    assert not got.is_cpu
    assert_close(got.cpu(), wanted, **tolerances)


@pytest.mark.parametrize(
    "make",
    [
        lambda **on: torch.zeros(2, 3, **on),
        lambda **on: torch.full((2,), 7, **on),
        lambda **on: torch.arange(1, 2, 0.25, **on),
        lambda **on: torch.eye(3, **on),
        lambda **on: torch.tensor([[True], [False]], **on),
        lambda **on: torch.as_tensor(np.arange(3), **on),
        lambda **on: torch.ones_like(torch.zeros(2, 3).t(), **on),
        lambda **on: torch.zeros(1, **on).new_full((2, 0), 3, dtype=torch.int8),
        lambda **on: torch.empty_strided((2, 2), (4, 2), **on).fill_(1),
        lambda **on: torch.ones(300, 300, **on).triu().sum(0),
        lambda **on: torch.ones(1, 2, 2, 2, **on).to(memory_format=torch.channels_last).half(),
    ],
)
def test_factories(there, make):
    got, wanted = make(device=there.type), make()
    assert (type(got), got.device, got.stride()) == (torch.Tensor, there, wanted.stride())
    same(got, wanted)


def test_the_default_device(there):
    with torch.device(there):
        layer, x = nn.Linear(2, 3), torch.ones(4, 2)
        assert layer(x).device == there
        assert layer(x).cpu().shape == (4, 3)


def test_reading(there):
    x = torch.arange(6.0).view(2, 3) / 7
    moved = x.to(there)
    assert moved.t().tolist() == x.t().tolist()
    assert (moved[1, 2].item(), f"{moved[0, 1]:.2f}", bool(moved.any())) == (x[1, 2].item(), "0.14", True)
    assert repr(moved) == f"{repr(x)[:-1]}, device='{there}')"
    assert torch.equal(moved, moved.clone())
    assert not torch.equal(moved, moved + 1)
    large = torch.arange(1e6).view(1000, 1000)
    same(large.to(there)[5:7, ::300], large[5:7, ::300])


def test_a_copy_shares_nothing_with_its_source(there):
    for size in (3, 100_000):
        source = torch.ones(size)
        moved = source.to(there)
        source.zero_()
        moved.cpu().zero_()
        twin = moved.clone()
        twin += 1
        assert (moved.sum().item(), twin.sum().item()) == (size, 2 * size)


def test_indexing(there):
    def use(x):
        x = x.clone()
        x[x > 9] = -1
        x[[0, 2], 1:3] += 100
        x[torch.tensor([1]), torch.tensor([0])] = torch.tensor(0.5)
        return torch.cat([x[x > 3], x[:, [3, 0]].flatten(), x.nonzero().flatten(), x[None, ..., -1][0]])

    x = torch.arange(12.0).view(3, 4)
    same(use(x.to(there)), use(x))


def test_out_and_resize(there):
    x, out = torch.arange(4.0, device=there), torch.empty(0, device=there)
    assert torch.add(x, 1, out=out) is out
    assert out.resize_(2, 3).flatten()[:4].tolist() == [1, 2, 3, 4]
    values, indices = torch.empty(0, device=there), torch.empty(0, dtype=torch.int64, device=there)
    torch.topk(x, 2, out=(values, indices))
    assert (values.tolist(), indices.tolist()) == ([3, 2], [3, 2])


def test_wrong_arguments_raise_at_once(there):
    x = torch.ones(2, 3, device=there)
    for wrong in (lambda: x @ x, lambda: x + torch.ones(3), lambda: x.long().add_(0.5), lambda: x[0].add_(x)):
        with pytest.raises(RuntimeError):
            wrong()
    assert (x + torch.tensor(2.0, dtype=torch.float64)).tolist() == [[3] * 3] * 2


def tied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model


def test_a_module_keeps_its_parameters_as_it_moves(there):
    model = tied()
    first, ids = model[0].weight, torch.tensor([1, 3])
    wanted = model(ids)
    assert model.to(there)[2].weight is model[0].weight is first
    same(model(ids.to(there)), wanted)
    assert_close(model.cpu()(ids), wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_copies_and_files_keep_views_together(there, dtype):
    base = torch.arange(6).view(2, 3).to(there, dtype)
    torch.save([base, base.t()[1]], stored := io.BytesIO())
    loaded = torch.load(io.BytesIO(stored.getvalue()))
    for whole, view in (copy.deepcopy([base, base.t()[1]]), loaded):
        view += 10
        assert (whole.device, whole.tolist()) == (there, [[0, 11, 2], [3, 14, 5]])
    assert base.tolist() == pickle.loads(pickle.dumps(base)).tolist() == [[0, 1, 2], [3, 4, 5]]
    on_cpu = torch.load(io.BytesIO(stored.getvalue()), map_location="cpu")[1]
    assert (on_cpu.is_cpu, on_cpu.tolist()) == (True, [1, 4])


def test_state_dicts(there):
    source, ids = tied(), torch.tensor([4, 0])
    torch.save(source.state_dict(), stored := io.BytesIO())
    for location in ("cpu", there):
        model = tied().to(there)
        model.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), map_location=location))
        same(copy.deepcopy(model)(ids.to(there)), source(ids))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(there, dtype):
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    wanted = layer(x).softmax(-1)
    with torch.autocast(there.type, dtype):
        hidden = layer.to(there)(x.to(there))
        got = hidden.softmax(-1)
    got[0, 0].backward()
    assert (hidden.dtype, got.dtype, layer.weight.grad.dtype) == (dtype, torch.float32, torch.float32)
    same(got, wanted, atol=5e-3, rtol=0)


def test_inference_mode(there):
    layer, x = nn.Linear(3, 3), torch.ones(2, 3)
    wanted, outside = layer(x).relu()[0], x.to(there)
    layer.to(there)
    with torch.inference_mode():
        got = layer(outside.view(2, 3)).relu_()[0]
    assert got.is_inference()
    same(got, wanted)


def test_threads(there):
    shared = torch.ones(8, 8, device=there)

    def count(step):
        x = torch.zeros(8, device=there)
        for turn in range(1, 21):
            x += shared[0] * step
            assert turn % 5 or x[0].item() == turn * step
        return x.sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(8))) == [160 * step for step in range(8)]


def test_a_data_loader_may_pin_memory(there):
    (batch,) = torch.utils.data.DataLoader(torch.arange(4), 4, pin_memory=True)
    assert batch.to(there, non_blocking=True).to("cpu", non_blocking=True).tolist() == [0, 1, 2, 3]


def test_random_numbers_follow_the_seed_wherever_values_are_read(there, module):
    def draw(reads):
        torch.manual_seed(5)
        drawn = []
        for _ in range(3):
            drawn.append(torch.randn(100, device=there))
            assert not reads or drawn[-1].isfinite().all()
        return torch.stack(drawn).cpu()

    first = draw(reads=False)
    assert torch.equal(first, draw(reads=True))
    assert len(first.unique()) > 295
    state, after = module.get_rng_state(), torch.rand(3, device=there)
    module.set_rng_state(state)
    assert torch.equal(torch.empty(3, device=there).uniform_(), after)


@pytest.mark.parametrize("is_of_the_cpu", [True, False])
def test_generators(there, is_of_the_cpu):
    generator = torch.Generator("cpu" if is_of_the_cpu else there)
    assert isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    assert generator.device == (torch.device("cpu") if is_of_the_cpu else there)
    first, again, other = (torch.rand(9, generator=generator.manual_seed(n), device=there) for n in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(other, torch.rand(9, generator=generator, device=there))


def test_an_op_that_devfw_lacks_runs_on_the_host_with_one_warning(there):
    @torch.library.custom_op("devfw_tests::halve", mutates_args=["x"], device_types="cpu")
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x.div_(2).sum()

    x = torch.ones(2, 2, device=there)
    with pytest.raises(devfw.Unsupported, match=r"devfw_tests\.halve.*strict"):
        halve(x[0])
    devfw.torch_device(there, strict=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        totals = [halve(x[0]), halve(x[0])]
    assert [warning.category for warning in caught] == [devfw.FallbackWarning]
    assert [total.device for total in totals] == [there] * 2
    assert (x.tolist(), totals[1].item()) == ([[0.25, 0.25], [1, 1]], 0.5)


def test_a_bad_index_names_its_op_and_spoils_no_other_tensor(there, module):
    table, ids = torch.arange(6.0, device=there).view(3, 2), torch.tensor([0, 3], device=there)
    before, rows = table + 1, nn.functional.embedding(ids, table)
    derived, also_bad, after = rows.sum(), table[0].gather(0, ids), table[ids - ids] * 2
    assert (before.sum().item(), after.tolist()) == (21, [[0, 2], [0, 2]])
    for spoiled, op in ((rows, "embedding"), (derived + 1, "embedding"), (also_bad, "gather")):
        with pytest.raises(IndexError, match=f"out of range in aten.{op}") as caught:
            spoiled.cpu()
        assert isinstance(caught.value, devfw.InputError)
    assert rows.fill_(1).sum().item() == 4
    unread = table[ids]
    with pytest.raises(devfw.InputError, match=r"aten\.index"):
        module.synchronize()
    assert unread.shape == (2, 2)


def test_a_write_that_fails_is_reported_once_and_leaves_the_old_value(there):
    x = torch.ones(3, device=there) * 2
    x[torch.tensor([1, 5], device=there)] = 7
    with pytest.raises(IndexError, match="index_put"):
        x.cpu()
    assert x.tolist() == [2, 2, 2]


def test_ctrl_c_while_planning_loses_nothing(there, monkeypatch):
    x = torch.ones(11, device=there).cumsum(0).flip(0)
    with monkeypatch.context() as patch:
        patch.setattr("devfw.runtime.lowered.optimize", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt()))
        with pytest.raises(KeyboardInterrupt):
            x.cpu()
    assert (x + 1)[0].item() == 12


def test_memory_statistics(there, module):
    gc.collect()
    module.empty_cache()
    module.reset_peak_memory_stats()
    before, reserved = module.memory_allocated(), module.memory_reserved()
    x = torch.ones(5 << 20, device=there)
    assert module.memory_allocated() == before + x.nbytes <= module.memory_reserved()
    del x
    module.empty_cache()
    assert module.memory_allocated() == before == module.max_memory_allocated() - (20 << 20)
    assert module.memory_reserved() < reserved + (20 << 20) <= module.max_memory_reserved()
    assert module.device_count() >= 1


def test_a_loop_that_never_reads_settles_on_a_few_plans(there, plans):
    x = torch.zeros(4, device=there)
    for _ in range(6000):
        x = (x + 3).abs() - 2
    assert 1 <= len(plans) <= 3
    assert x.tolist() == [6000] * 4


def test_sizes_and_numbers_that_vary_make_few_plans(there, plans, device):
    weight = torch.randn(6, 6)
    moved = weight.to(there)

    def use(x, weight, step):
        heads = (x @ weight).view(2, -1, 3, 2).transpose(1, 2)
        return (heads[:, :, 1:] * (step / 7)).softmax(-1).sum((1, 2)) + step

    for step in range(20):
        x = torch.randn(2, 5 + step * (device != "reference"), 6)
        same(use(x.to(there), moved, step), use(x, weight, step))
    assert len(plans) <= 4


def test_a_lazy_module(there):
    assert nn.LazyLinear(2).to(there)(torch.ones(3, device=there)).cpu().shape == (2,)


def test_an_encoder_with_padding(there):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        wanted = encoder(x, src_key_padding_mask=padding)
        same(encoder.to(there)(x.to(there), src_key_padding_mask=padding.to(there)), wanted)


def test_storages_and_the_accelerator(there, module):
    storage = torch.arange(3.0).untyped_storage().to(device=there)
    x = torch.empty(0, device=there).set_(storage)
    assert storage.to(device="cpu").tolist() == torch.arange(3.0).untyped_storage().tolist()
    assert (x + 1).tolist() == [1, 2, 3]
    torch.accelerator.synchronize()
    assert torch.accelerator.memory_allocated() == module.memory_allocated() > 0
