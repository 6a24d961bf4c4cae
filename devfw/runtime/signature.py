"""Converting and checking a method's inputs, and giving its results their structure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from devfw.errors import InputError
from devfw.ir import dtypes
from devfw.program import Dim, Method, Spec, Tree
from devfw.program.loose import ANY_SHAPE, is_loose
from devfw.runtime import tensors
from devfw.runtime.parameters import Parameters
from devfw.store import DeviceTensor

_NUMPY = (np.ndarray, np.generic)


def example_shape(spec: Spec) -> tuple[int, ...]:
    return tuple(size.example if isinstance(size, Dim) else size for size in spec.shape)


class Signature:
    def __init__(self, method: Method) -> None:
        self._method = method
        self._parameters = Parameters(method)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any, Sequence[Any]]:
        """The flat inputs, the first of the caller's torch tensors if there is one, and the inputs as they came."""
        parameters = self._parameters
        leaves = args if len(args) == parameters.flat_count and not kwargs else parameters.flatten(args, kwargs)
        values: list[Any] = []
        first_tensor = None
        for spec, leaf in zip(self._method.inputs, leaves, strict=True):
            if spec.scalar:
                values.append(_number(spec, leaf))
            elif isinstance(leaf, _NUMPY):
                values.append(tensors.plain(leaf))
            elif tensors.is_torch_tensor(leaf):
                values.append(_array_of_tensor(spec, leaf))
                first_tensor = leaf if first_tensor is None else first_tensor
            elif isinstance(leaf, DeviceTensor):
                values.append(leaf.array if isinstance(leaf, tensors.HostTensor) else leaf)
            else:
                raise InputError(
                    f"the input {spec.name!r} must be a numpy array or a torch tensor of {_expected(spec)}, "
                    f"but it is of type {type(leaf).__name__}"
                )
        return values, first_tensor, leaves

    def check(self, values: Sequence[Any]) -> None:
        """Raise `InputError` unless the flat inputs have the types and shapes that the method takes."""
        sizes: dict[str, tuple[int, str]] = {}
        for spec, value in zip(self._method.inputs, values, strict=True):
            if not spec.scalar and (problem := _misfit(spec, value, sizes)):
                got = tensors.describe(value)
                raise InputError(f"the input {spec.name!r} must be {_expected(spec)}, but it is {got}: {problem}")

    def structured(self, results: list[Any]) -> Any:
        returns = self._method.returns
        return results[0] if returns.kind == "leaf" else _build(returns, iter(results))


def _expected(spec: Spec) -> str:
    return f"{spec.dtype}[{', '.join(size.name if isinstance(size, Dim) else str(size) for size in spec.shape)}]"


def _misfit(spec: Spec, value: Any, sizes: dict[str, tuple[int, str]]) -> str | None:
    """What is wrong with `value`, if anything. `sizes` collects each dynamic size, and the input that first gave it."""
    if value.dtype != spec.dtype:
        return f"convert its dtype to {spec.dtype}"
    if spec.shape == ANY_SHAPE:
        return None
    if len(value.shape) != len(spec.shape):
        return f"the shape must have rank {len(spec.shape)}"
    for axis, (wanted, size) in enumerate(zip(spec.shape, value.shape, strict=True)):
        if not isinstance(wanted, Dim):
            if size != wanted:
                return f"axis {axis} of the shape is fixed at {wanted}. To let it vary, export with dynamic_shapes."
        elif is_loose(wanted):
            continue
        elif size < wanted.min:
            return f"axis {axis} of the shape must be at least {wanted.min}"
        elif wanted.max is not None and size > wanted.max:
            return f"axis {axis} of the shape must be at most {wanted.max}"
        elif (first := sizes.setdefault(wanted.name, (size, spec.name)))[0] != size:
            return f"axis {axis} of the shape must be {first[0]}, as {wanted.name} is in the input {first[1]!r}"
    return None


def _array_of_tensor(spec: Spec, tensor: Any) -> Any:
    try:
        return tensors.input_of(tensor)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"the input {spec.name!r} must be a dense tensor of {_expected(spec)}: {error}") from error


def _number(spec: Spec, leaf: Any) -> bool | int | float:
    if (isinstance(leaf, _NUMPY) or tensors.is_torch_tensor(leaf)) and tuple(leaf.shape) in ((), (1,)):
        leaf = leaf.item()
    kind = float if spec.dtype in dtypes.FLOATS else bool if spec.dtype == dtypes.BOOL else int
    if not isinstance(leaf, kind) and not (kind is float and isinstance(leaf, int)):
        raise InputError(f"the input {spec.name!r} must be a Python {kind.__name__}, not a {type(leaf).__name__}")
    return kind(leaf)


def _build(tree: Tree, results: Iterator[Any]) -> Any:
    if tree.kind == "leaf":
        return next(results)
    if tree.kind == "constant":
        return tree.value
    children = [_build(child, results) for child in tree.children]
    if tree.container is not None:
        return tree.container(children)
    if tree.kind == "dict":
        return dict(zip(tree.keys, children, strict=True))
    return tuple(children) if tree.kind == "tuple" else children
