"""Comparing devfw with eager PyTorch."""

import torch
from torch.utils import _pytree as pytree

import devfw

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def tensors_of(output):
    return [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor)]


def eager(function, *args, **kwargs):
    with torch.no_grad():
        return function(*args, **kwargs)


def assert_same(actual, expected):
    """Shapes, types, NaNs and integers must be equal, and floats close for their type."""
    for got, wanted in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        tolerance = TOLERANCES.get(getattr(wanted, "dtype", None), 0)
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_runs_like_eager(function, inputs, device, program=None):
    """The whole function must run on the device."""
    with devfw.compile(program or devfw.export(function, inputs), device=device, strict=True) as model:
        assert_same(model(*inputs), eager(function, *inputs))


def relative_error(actual, expected):
    """The largest relative L2 error among the output tensors."""
    pairs = zip(tensors_of(actual), tensors_of(expected), strict=True)
    errors = [(got.double() - wanted.double()).norm() / wanted.double().norm() for got, wanted in pairs]
    return float(torch.stack(errors).max())
