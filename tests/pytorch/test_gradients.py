"""The lowerings that training needs, each against torch's own kernel."""

import math

import pytest
import torch
import torch.nn.functional as F

from devfw.lowering.table import TABLE
from tests.pytorch.checks import assert_same
from tests.pytorch.gradient_cases import CASES, gradients
from tests.pytorch.lowered import CheckedLowerings, lowered
from tests.pytorch.op_cases import normal

aten = torch.ops.aten


@pytest.mark.parametrize("name", CASES)
def test_backward_ops(name):
    with CheckedLowerings("backward", "loss", "binary_cross_entropy", "index_put") as checked:
        gradients(*CASES[name])
    assert checked.seen


@pytest.mark.parametrize(("key_heads", "causal", "masked"), [(4, False, False), (2, True, False), (1, False, True)])
def test_attention(key_heads, causal, masked):
    inputs = [normal(2, 4, 5, 8), normal(2, key_heads, 7, 8), normal(2, key_heads, 7, 3)]
    mask = normal(2, 1, 5, 7).index_fill(2, torch.tensor(1), -math.inf) if masked else None
    expected = gradients(
        lambda *operands: F.scaled_dot_product_attention(*operands, is_causal=causal, enable_gqa=True),
        inputs + [mask] * masked,
    )
    name = "aten._scaled_dot_product_fused_attention_overrideable"
    result, *notes, seed, offset, _ = lowered(f"{name}.default", *inputs, mask, 0.0, causal)
    grad = torch.linspace(-1, 2, result.numel()).view(result.shape)
    got = lowered(
        f"{name}_backward.default", grad, *inputs, mask, [True] * 4, result, *notes, 0.0, causal, seed, offset
    )
    assert_same([result, *got[: 3 + masked]], [x.detach() for x in expected])


def _tensors():
    return [normal(3, 2).sigmoid(), normal(5).sigmoid()]


@pytest.mark.parametrize("name", [name for name in TABLE if name.startswith("aten._foreach_")])
def test_ops_on_lists(name):
    _, packet, overload = name.split(".")
    op = getattr(getattr(aten, packet), overload)
    values = {"List[Tensor]": _tensors, "List[number]": lambda: [0.3, 2], "number": lambda: 0.7}
    values["Tensor"] = lambda: torch.tensor([0.3, 2.0] if "addc" in name else 1.5)
    given = {p.name: (p.kwarg_only, values[str(p.type)]()) for p in op._schema.arguments if str(p.type) in values}
    args = [value for by_name, value in given.values() if not by_name]
    with CheckedLowerings("foreach") as checked:
        op(*args, **{key: value for key, (by_name, value) in given.items() if by_name})
    assert checked.seen == {name}


@pytest.mark.parametrize("overflowed", [None, 0.0, 1.0])
@pytest.mark.parametrize("unusual", [False, True])
def test_fused_optimizers(unusual, overflowed):
    shared = {"lr": 0.1, "weight_decay": 0.2, "maximize": unusual}
    if overflowed is not None:
        shared |= {"grad_scale": torch.tensor(4.0), "found_inf": torch.tensor(overflowed)}
    state = [_tensors() for _ in range(4)] + [_tensors() if unusual else [], [torch.tensor(1.0), torch.tensor(9.0)]]
    with CheckedLowerings("fused", tolerance=2e-6) as checked:
        for adam in (aten._fused_adam, aten._fused_adamw):
            adam(*state, beta1=0.9, beta2=0.9999, eps=1e-8, amsgrad=unusual, **shared)
        aten._fused_adagrad(*state[:3], state[-1], lr_decay=0.3, eps=1e-8, **shared)
        for first, momentum in ((False, 0.9), (True, 0.9), (False, 0.0)):
            flags = {"nesterov": unusual and momentum > 0, "is_first_step": first}
            aten._fused_sgd(
                *state[:2], state[2] if momentum else [], momentum=momentum, dampening=0.1, **flags, **shared
            )
    assert len(checked.seen) == 4


@pytest.mark.parametrize("worst", [1.0, -math.inf, math.nan])
@pytest.mark.parametrize(("scale", "successes"), [(8.0, 0), (8.0, 2), (3e38, 2)])
def test_gradient_scaler(worst, scale, successes):
    with CheckedLowerings("_amp_") as checked:
        grads = [normal(3), torch.tensor([2.0, worst])]
        _, overflowed = aten._amp_foreach_non_finite_check_and_unscale(grads, torch.zeros(1), torch.tensor(0.25))
        aten._amp_update_scale(torch.tensor(scale), torch.tensor(successes).int(), overflowed, 2.0, 0.5, 3)
    assert len(checked.seen) == 2
