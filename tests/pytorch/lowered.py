"""Checking each lowering against torch's own kernel, on the calls that a piece of torch code makes."""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from devfw.ir import Node, ops
from devfw.ir.interpreter import run
from devfw.ir.node import ancestors
from devfw.lowering.scope import TABLE
from devfw.pytorch.functional import bound_arguments
from devfw.pytorch.values import numpy_type, snapshot, tensor_from


def lowered(name, *args):
    """The flat results of a table entry for torch's arguments."""
    inputs = {}

    def argument(value):
        if isinstance(value, torch.Tensor):
            node = ops.placeholder(value.shape, numpy_type(value.dtype))
            inputs[node] = snapshot(value)
            return node
        if isinstance(value, list | tuple):
            return tuple(map(argument, value))
        return numpy_type(value) if isinstance(value, torch.dtype) else value

    results = pytree.tree_leaves(TABLE[name](*map(argument, args)))
    nodes = [x for x in results if isinstance(x, Node)]
    values = iter(run(ancestors(nodes), inputs, nodes))
    return [tensor_from(next(values)) if isinstance(x, Node) else x for x in results]


class CheckedLowerings(TorchDispatchMode):
    """Compares the calls whose names hold one of `words`. `seen` collects those names."""

    def __init__(self, *words, tolerance=1e-4):
        super().__init__()
        self.words, self.tolerance, self.seen = words, tolerance, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        expected, name = op(*args, **(kwargs or {})), str(op)
        if name in TABLE and any(word in name for word in self.words):
            self.seen.add(name)
            named = bound_arguments(op, args, kwargs or {})
            wanted = pytree.tree_leaves(expected)
            mask = named.get("output_mask") or [True] * len(wanted)
            for got, value, counts in zip(lowered(name, *named.values()), wanted, mask, strict=True):
                if value is not None and counts:
                    close = {"rtol": self.tolerance, "atol": self.tolerance, "equal_nan": True}
                    torch.testing.assert_close(got, value.detach(), **close, msg=lambda text: f"{name}: {text}")
        return expected
