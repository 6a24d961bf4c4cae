"""Running in torch the calls that have no lowering."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from devfw.errors import InputError, Unsupported
from devfw.program.limits import check_stays_inside
from devfw.pytorch import private
from devfw.pytorch.private import pytree
from devfw.pytorch.values import snapshot, tensor_from, torch_type


def find_op(name: str) -> Any:
    """The torch overload that a call names."""
    try:
        namespace, packet, overload = name.split(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
        known = private.has_kernel(op)
    except (AttributeError, ValueError):
        known = False
    if not known:
        raise Unsupported(f"neither devfw nor torch has the op {name}: import the library that defines it first")
    check_stays_inside(name)
    return op


def _to_torch(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_to_torch(item) for item in value]
    if isinstance(value, np.dtype):
        return torch_type(value)
    return tensor_from(value) if isinstance(value, np.ndarray) else value


def run_call(op: str, args: Sequence[Any]) -> list[Any]:
    """The flat results of one call, on arrays and numbers. Arguments that the op changes follow its own results."""
    overload = find_op(op.rpartition(":")[2])
    positional, keywords, changed = [], {}, []
    for parameter, value in zip(private.schema(overload).arguments, map(_to_torch, args), strict=False):
        if not parameter.kwarg_only:
            positional.append(value)
        elif value is not None or not parameter.has_default_value():
            keywords[parameter.name] = value
        if parameter.is_write:
            changed.append(value)
    try:
        with torch.no_grad():
            returned = overload(*positional, **keywords)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{overload} failed in torch: {error}") from error
    results = pytree.tree_leaves([returned, changed])
    return [snapshot(result) if isinstance(result, torch.Tensor) else result for result in results]
