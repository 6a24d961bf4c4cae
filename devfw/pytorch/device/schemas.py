"""What an op's schema says of it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from devfw.pytorch import private

_OPTIONS = ("dtype", "layout", "device", "pin_memory")


def nested(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each leaf, in order."""
    if isinstance(value, list | tuple):  # Some of torch's decompositions give named tuples.
        items = [nested(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if type(value) is dict:
        return {name: nested(function, item) for name, item in value.items()}
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    nested(found.append, value)
    return found


def overloads(name: str, namespace: str = "aten") -> list[Any]:
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


def parameters(op: Any) -> Sequence[Any]:
    return private.schema(op).arguments  # type: ignore[no-any-return]


def is_mutable(op: Any) -> bool:
    return bool(private.schema(op).is_mutable)


def is_view(op: Any) -> bool:
    aliases = any(result.alias_info and not result.alias_info.is_write for result in private.schema(op).returns)
    return aliases or torch.Tag.inplace_view in op.tags


def out_names(op: Any) -> list[str]:
    return [parameter.name for parameter in parameters(op) if parameter.is_out]


def targets(op: Any, named: Mapping[str, Any]) -> list[Any]:
    """The tensors that a call writes to."""
    return [x for x in leaves([named[p.name] for p in parameters(op) if p.is_write]) if x is not None]


def returned(op: Any, named: Mapping[str, Any], fresh: Sequence[Any]) -> Any:
    """What a call that writes gives: for each of its results, the argument that it aliases, or the next of `fresh`."""
    aliased = {frozenset(p.alias_info.before_set): named[p.name] for p in parameters(op) if p.is_write}
    rest = iter(fresh)
    results = [
        aliased[frozenset(result.alias_info.before_set)] if result.alias_info else next(rest)
        for result in private.schema(op).returns
    ]
    return results[0] if len(results) == 1 else tuple(results) or None


def fresh_count(op: Any) -> int:
    return sum(not result.alias_info for result in private.schema(op).returns)


def _signature(op: Any, without: Sequence[str]) -> list[tuple[str, str]]:
    return [(p.name, str(p.real_type)) for p in parameters(op) if p.name not in without]


@functools.cache
def functional_twin(op: Any) -> Any:
    """The op that gives as results, after any of its own, what `op` writes. None if there is none."""
    name, outs = op.overloadpacket.__name__, out_names(op)
    stem = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    twins = [*overloads(stem, op.namespace), *overloads(f"{stem}_functional", op.namespace)]
    # A factory takes its type and its device from `out`.
    for without in ((), _OPTIONS) if outs else ((),):
        for twin in twins:
            if not is_mutable(twin) and _signature(twin, without) == _signature(op, outs):
                return twin
    return None
