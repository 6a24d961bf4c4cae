"""Dataclasses among the inputs and outputs.

torch.export takes only those that are registered with it, which would change how the whole process treats them. So each
one crosses the trace as a `Record`.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from devfw.pytorch import private
from devfw.pytorch.private import pytree


class Record:
    def __init__(self, values: Iterable[Any], context: tuple[type, tuple[str, ...]]) -> None:
        self.values, self.context = list(values), context


pytree.register_pytree_node(
    Record,
    lambda record: (record.values, record.context),
    Record,
    flatten_with_keys_fn=lambda record: (
        [(pytree.GetAttrKey(name), value) for name, value in zip(record.context[1], record.values, strict=True)],
        record.context,
    ),
)


def _is_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _attributes(instance: Any) -> dict[str, Any]:
    """The fields, and whatever else `__post_init__` has set."""
    names = [*(field.name for field in dataclasses.fields(instance)), *getattr(instance, "__dict__", ())]
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def packed(tree: Any) -> Any:
    def pack(leaf: Any) -> Any:
        if not _is_instance(leaf):
            return leaf
        attributes = _attributes(leaf)
        return Record(map(packed, attributes.values()), (type(leaf), tuple(attributes)))

    return pytree.tree_map(pack, tree)


def instance_of(kind: type, names: Iterable[str], values: Iterable[Any]) -> Any:
    """The values have been through `__post_init__` already, so it must not run again."""
    instance: Any = object.__new__(kind)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance


def unpacked(tree: Any) -> Any:
    def unpack(leaf: Any) -> Any:
        return instance_of(*leaf.context, map(unpacked, leaf.values)) if isinstance(leaf, Record) else leaf

    return pytree.tree_map(unpack, tree, is_leaf=lambda value: isinstance(value, Record))


def packed_shapes(example: Any, shapes: Any) -> Any:
    """`dynamic_shapes` with a list for each record. They may have an instance, a dict by field, or torch's own list."""
    if isinstance(example, Record):
        names = example.context[1]
        if isinstance(shapes, list | tuple) and len(shapes) != len(names):
            present = [name for name, value in zip(names, example.values, strict=True) if value is not None]
            shapes = dict(zip(present, shapes, strict=True)) if len(shapes) == len(present) else shapes
        shapes = _attributes(shapes) if _is_instance(shapes) else shapes
        if isinstance(shapes, Mapping) and shapes.keys() <= set(names):
            shapes = [shapes.get(name) for name in names]
        example = example.values
    if shapes is None:
        return private.map_with_shapes(lambda _: None, example)
    if isinstance(example, dict) and isinstance(shapes, dict):
        return {key: packed_shapes(example.get(key), entry) for key, entry in shapes.items()}
    if isinstance(example, list | tuple) and type(shapes) in (list, tuple) and len(example) == len(shapes):
        return type(shapes)(map(packed_shapes, example, shapes))
    return shapes
