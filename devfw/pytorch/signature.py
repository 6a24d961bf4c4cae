"""The inputs and outputs of an exported method: their names, and how they nest."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from devfw.ir.dtypes import BOOL, FLOAT64, INT64
from devfw.program import Tree
from devfw.pytorch import records
from devfw.pytorch.private import pytree

SCALAR_TYPES = {torch.SymInt: INT64, torch.SymFloat: FLOAT64, torch.SymBool: BOOL}
_PLAIN_KINDS: dict[type, Any] = {tuple: "tuple", list: "list", dict: "dict"}


def is_variable(value: object) -> bool:
    """Whether a traced input or output may differ between calls."""
    return isinstance(value, (torch.Tensor, *SCALAR_TYPES))


def _rebuild(spec: pytree.TreeSpec, values: list[Any]) -> Any:
    return pytree.SUPPORTED_NODES[spec.type].unflatten_fn(values, spec.context)


def _keys(spec: pytree.TreeSpec) -> tuple[Any, ...] | None:
    """The keys of a mapping or the fields of a dataclass. Any other container is a sequence."""
    if spec.type is collections.namedtuple or issubclass(spec.type, tuple | list):
        return None
    for names in (spec.context, *(spec.context if isinstance(spec.context, list | tuple) else ())):
        listed = isinstance(names, list | tuple) and len(names) == spec.num_children
        if listed and all(isinstance(name, str | int) for name in names):
            return tuple(names)
    return None


def tree_of(spec: pytree.TreeSpec, leaves: Iterator[Any]) -> Tree:
    """`leaves` gives the traced values in order."""
    if spec.is_leaf():
        value = next(leaves)
        return Tree("leaf") if is_variable(value) else Tree("constant", value=value)
    children = tuple(tree_of(spec.child(index), leaves) for index in range(spec.num_children))
    if spec.type is records.Record:
        return Tree("dict", children, spec.context[1], container=functools.partial(records.instance_of, *spec.context))
    keys = _keys(spec)
    if spec.type in _PLAIN_KINDS and (keys is not None or spec.type is not dict):
        return Tree(_PLAIN_KINDS[spec.type], children, keys or ())
    return Tree("tuple" if keys is None else "dict", children, keys or (), container=functools.partial(_rebuild, spec))


def leaf_names(tree: Tree, name: str = "") -> Iterator[str]:
    """The path to each leaf, such as "past.0.key"."""
    if tree.kind == "leaf":
        yield name
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from leaf_names(child, f"{name}.{key}" if name else str(key))


def _with_absent_fields(tree: Tree, spec: pytree.TreeSpec) -> Tree:
    """torch drops the fields of a registered dataclass that are None, but a call must not fill them unnoticed."""
    children = tuple(_with_absent_fields(child, spec.child(index)) for index, child in enumerate(tree.children))
    is_registered = tree.kind == "dict" and not issubclass(spec.type, Mapping) and dataclasses.is_dataclass(spec.type)
    absent = tuple(spec.context[1]) if is_registered and spec.context[:1] == [list(tree.keys)] else ()
    return dataclasses.replace(tree, children=children + (Tree("constant"),) * len(absent), keys=tree.keys + absent)


def parameters_of(exported: torch.export.ExportedProgram, values: Sequence[Any]) -> Tree:
    spec = exported.call_spec.in_spec
    positional, keywords = _with_absent_fields(tree_of(spec, iter(values)), spec).children
    declared = exported.module_call_graph[0].signature.forward_arg_names or ()
    count = len(positional.children)
    names = declared[:count] if len(declared) >= count else [f"in{index}" for index in range(count)]
    return Tree("dict", positional.children + keywords.children, (*names, *keywords.keys))
