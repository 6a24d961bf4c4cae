"""Which kernel each op gets, and telling torch's dispatcher."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devfw.lowering.table import TABLE
from devfw.pytorch import private
from devfw.pytorch.device import composites, host, memory_ops, schemas
from devfw.pytorch.device.recorder import Recorder
from devfw.pytorch.functional import bound_arguments

Kernel = Callable[..., Any]

DEVICE = "PrivateUse1"
# Every view comes down to one of these, whose kernels for the CPU touch no memory.
_VIEWS = ("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")


@functools.cache
def kernel_for(op: Any) -> Kernel:
    if own := memory_ops.KERNELS.get(op) or composites.KERNELS.get(op):
        return own
    if not schemas.is_mutable(op):
        return Recorder(op, str(op)) if _is_recorded(op) else lambda *args, **kwargs: host.decomposed(op, args, kwargs)
    if (twin := schemas.functional_twin(op)) is None:
        return lambda *args, **kwargs: host.run(op, args, kwargs, "devfw has no lowering for it")
    if _is_recorded(twin) and not schemas.out_names(op):
        return Recorder(op, str(twin))
    return functools.partial(_through_twin, op, twin)


def _is_recorded(op: Any) -> bool:
    """torch takes `zeros_like` and its kin apart itself, since they may give a tensor of another device."""
    names = {parameter.name for parameter in schemas.parameters(op)}
    return (
        str(op) in TABLE and not schemas.is_view(op) and "as_strided" not in str(op) and not {"self", "device"} <= names
    )


def _through_twin(op: Any, twin: Any, *args: Any, **kwargs: Any) -> Any:
    named, outs = bound_arguments(op, args, kwargs), schemas.out_names(op)
    targets = schemas.targets(op, named)
    kwargs = {name: value for name, value in kwargs.items() if name not in outs}
    if "device" not in named and any(parameter.name == "device" for parameter in schemas.parameters(twin)):
        kwargs |= {"dtype": targets[0].dtype, "device": targets[0].device}
    elif outs and named.get("dtype", 0) is None and "dtype" in {p.name for p in schemas.parameters(op) if p.kwarg_only}:
        kwargs["dtype"] = targets[0].dtype
    results, fresh = schemas.leaves(kernel_for(twin)(*args, **kwargs)), schemas.fresh_count(op)
    for target, result in zip(targets, results[fresh:], strict=True):
        if result is None:
            continue
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
        (target.resize_(result.shape) if outs else target).copy_(result)
    return schemas.returned(op, named, results[:fresh])


def _own_ops() -> Iterator[Any]:
    """Those that torch might otherwise take apart, each with its forms in place. The others come to the fallback."""
    yield from memory_ops.KERNELS
    yield from composites.KERNELS
    for name in {name.split(".")[1] for name in TABLE if name.startswith("aten.")}:
        stem = name.removesuffix("_functional")
        for op in (op for each in {name, stem, f"{stem}_"} for op in schemas.overloads(each)):
            if schemas.out_names(op) or not private.has_kernel(op) or private.is_composite(op):
                continue
            twin = schemas.functional_twin(op) if schemas.is_mutable(op) else op
            if twin is not None and _is_recorded(twin) and not schemas.is_view(op):
                yield op


def register(named: torch.library.Library, anything: torch.library.Library) -> None:
    anything.fallback(private.unseen_by_dynamo(lambda op, *args, **kwargs: kernel_for(op)(*args, **kwargs)), DEVICE)
    for name in _VIEWS:
        named.impl(name, private.kernel_of_the_cpu(name), DEVICE)
    for op in dict.fromkeys(_own_ops()):
        named.impl(op, private.unseen_by_dynamo(kernel_for(op)), DEVICE)
    for op, kernel in composites.above_autograd():
        named.impl(op, private.unseen_by_dynamo(kernel), f"Autograd{DEVICE}", with_keyset=True)
