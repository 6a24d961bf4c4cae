"""Ops that devfw lacks: through torch's decomposition if there is one, and else on the host."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from devfw.errors import Unsupported
from devfw.pytorch import private
from devfw.pytorch.device import schemas, transfers
from devfw.pytorch.device.storage import is_ours, queue_of
from devfw.pytorch.functional import bound_arguments
from devfw.runtime import fallbacks

_warned: set[str] = set()
_under_way = threading.local()


def decomposed(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Many of torch's decompositions end in a primitive that calls the op again."""
    rule, active = private.decomposition(op), vars(_under_way).setdefault("ops", set())
    is_complex = any(isinstance(x, torch.Tensor) and x.is_complex() for x in schemas.leaves((args, kwargs)))
    if rule is not None and op not in active and not is_complex:
        active.add(op)
        try:
            if (result := rule(*args, **kwargs)) is not NotImplemented:
                return result
        finally:
            active.discard(op)
    return run(op, args, kwargs, "devfw has no lowering for it" if op.namespace == "aten" else "it is a custom op")


def run(op: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str) -> Any:
    given = schemas.leaves((args, kwargs))
    devices = [leaf if isinstance(leaf, torch.device) else getattr(leaf, "device", None) for leaf in given]
    queue = queue_of(next(device for device in devices if device is not None and is_ours(device)))
    if queue.is_strict:
        raise Unsupported(f"{op} does not run on {queue.device}, and strict is set: {reason}.")
    if (name := op.overloadpacket.__name__.removesuffix("_")) not in _warned:
        _warned.add(name)
        fallbacks.warn(f"{op} runs on the host, and not on {queue.device}: {reason}. strict makes this an error.")
    copies = {id(x): transfers.to_host(x) for x in given if isinstance(x, torch.Tensor) and is_ours(x.device)}

    def there(leaf: Any) -> Any:
        return torch.device("cpu") if isinstance(leaf, torch.device) and is_ours(leaf) else copies.get(id(leaf), leaf)

    result = private.call(op, *schemas.nested(there, (args, kwargs)))
    if any(isinstance(x, torch.Tensor) and x.layout != torch.strided for x in schemas.leaves(result)):
        raise Unsupported(f"{op} gives a sparse tensor, which {queue.device} cannot hold. Call it on the CPU.")
    back = {}
    for target in schemas.targets(op, bound_arguments(op, args, kwargs)):
        copy = copies.get(id(target), target)
        back[id(copy)] = target if copy is target else target.resize_(copy.shape).copy_(copy)

    def here(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return back[id(leaf)] if id(leaf) in back else transfers.to_device(leaf, queue)

    return schemas.nested(here, result)
