"""Example arguments, and running the user's own function on them to settle what a trace cannot show."""

from __future__ import annotations

import inspect
import itertools
import keyword
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any

import numpy as np
import torch

from devfw.errors import InputError
from devfw.pytorch import records
from devfw.pytorch.private import pytree
from devfw.pytorch.values import tensor_from

Answer = dict[str, Any] | None  # The leaves of a result by their paths, or None for a call that failed.


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # A function written in C.
        return inspect.signature(lambda *args, **kwargs: None)


def _own_tensor(value: Any) -> Any:
    """Export would take one tensor that is given twice for one input."""
    if isinstance(value, np.ndarray):
        return tensor_from(value)
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _unless_cache(value: Any) -> Any:
    """A Hugging Face cache of keys and values is no container that export can return."""
    return None if any(kind.__name__.endswith("Cache") for kind in type(value).__mro__) else value


def returnable(result: Any) -> Any:
    def convert(leaf: Any) -> Any:
        return pytree.tree_map(_unless_cache, records.packed(_unless_cache(leaf)))

    return pytree.tree_map(convert, result)


@dataclass(frozen=True)
class Example:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Example:
        signature = signature_of(function)
        args = tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,)
        # Keywords in the order of the signature can also be given by position later.
        kwargs = {name: kwargs[name] for name in (*signature.parameters, *kwargs) if name in kwargs}
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"the example arguments do not fit the model: {error}") from error
        return Example(function, *records.packed((args, kwargs)))

    @property
    def signature(self) -> inspect.Signature:
        """The function's, with `**kwargs` spelled out, since export cannot match `dynamic_shapes` to those."""
        declared = signature_of(self.function).parameters.values()
        kept = {each.name: each for each in declared if each.kind is not Parameter.VAR_KEYWORD}
        if not all(name.isidentifier() and not keyword.iskeyword(name) for name in self.kwargs):
            return signature_of(self.function)
        extras = [Parameter(name, Parameter.KEYWORD_ONLY) for name in self.kwargs if name not in kept]
        return inspect.Signature([*kept.values(), *extras])

    @property
    def by_name(self) -> dict[str, Any]:
        return dict(self.signature.bind(*self.args, **self.kwargs).arguments)

    @property
    def leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))  # type: ignore[no-any-return]

    def with_leaves(self, leaves: Iterable[Any]) -> Example:
        args, kwargs = pytree.tree_unflatten(leaves, pytree.tree_structure((self.args, self.kwargs)))
        return replace(self, args=args, kwargs=kwargs)

    def copy(self) -> Example:
        return self.with_leaves(map(_own_tensor, self.leaves))

    def varied(self, turn: int) -> Example:
        """Other values for each `turn` but the first. Examples are often all zeros or ones, which hide differences."""
        return self.with_leaves(map(_varied, self.leaves, itertools.count(turn))) if turn else self

    def answer(self, traced: Callable[..., Any] | None = None) -> Answer:
        """What the function, or a trace of it, gives and leaves in its inputs. Random numbers repeat."""
        copy = self.copy()
        args, kwargs = (copy.args, copy.kwargs) if traced else records.unpacked((copy.args, copy.kwargs))
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            try:
                result = returnable((traced or self.function)(*args, **kwargs))
            except Exception:  # The user's code may raise anything.
                return None
        leaves, _ = pytree.tree_flatten_with_path((result, copy.args, copy.kwargs))
        return {pytree.keystr(path): _own_tensor(leaf) for path, leaf in leaves}


def _varied(value: Any, seed: int) -> Any:
    """Floats keep their sign, and integers move only to 0 or 1, so that roots, masks and indices stay valid."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_floating_point():
        noise = torch.rand(value.shape, generator=torch.Generator().manual_seed(seed)).to(value) / 2 + 0.25
        return torch.where(value == 0, noise, value * noise)
    keeps = (torch.arange(value.numel(), device=value.device).view(value.shape) + seed) % 2 == 0
    return torch.where(keeps, value, (value == 0).to(value.dtype))


def alike(first: Answer, second: Answer) -> bool:
    if first is None or second is None or first.keys() != second.keys():
        return False
    return all(_close(first[path], second[path]) for path in first)


def _close(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return repr(a) == repr(b)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    tolerance = 1e-3 if a.is_floating_point() or a.is_complex() else 0
    return bool(torch.allclose(a, b, tolerance, tolerance, equal_nan=True))
