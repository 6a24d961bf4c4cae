"""Matching a call's arguments to a method's parameters, and saying where its module would match them otherwise."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from devfw.errors import InputError
from devfw.program import Method, Tree
from devfw.support.wording import counted, suggestion


def _by_name(tree: Tree) -> dict[str, Tree]:
    return dict(zip(map(str, tree.keys), tree.children, strict=True))


class Parameters:
    """A call of `flat_count` positional arguments has its inputs as they are."""

    def __init__(self, method: Method) -> None:
        self._name, self._trees, declared = method.name, _by_name(method.parameters), method.declaration
        self._names = tuple(self._trees)
        self._is_declared = declared is not None
        self._positional = declared.positional if declared else self._names
        self._defaults = _by_name(declared.defaults) if declared else {}
        self._heeds_order = declared is not None and not declared.ignores_order
        self._warned: set[str] = set()
        is_flat = all(tree.kind == "leaf" for tree in self._trees.values())
        self.flat_count = len(self._names) if is_flat and self._positional[: len(self._names)] == self._names else None

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Positional arguments fill the parameters that the example gave, or failing that, the module's own."""
        try:
            match = self._match(self._names, args, kwargs)
        except InputError:
            if len(args) > len(self._positional) or self._positional[: len(args)] == self._names[: len(args)]:
                raise
            match = self._match(self._positional, args, kwargs)
        for difference in match.differences:
            if difference not in self._warned:
                warnings.warn(f"{self._name} may not answer as its module does: {difference}", stacklevel=5)
                self._warned.add(difference)
        return match.leaves

    def _match(self, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Match:
        if len(args) > len(names):
            raise InputError(f"{self._takes()}, but got {len(args)}")
        match, given = _Match(self._heeds_order), dict(zip(names, args, strict=False))
        if names[: len(args)] != self._positional[: len(args)]:
            match.differences += self._misplaced(given)
        if twice := given.keys() & kwargs.keys():
            raise InputError(f"{self._name} got the input {twice.pop()!r} twice, by position and by name")
        given.update(kwargs)
        for key in given.keys() - self._trees.keys():
            self._collect_default(key, given[key], match)
        for key, tree in self._trees.items():
            if key in given:
                match.collect(tree, given[key], key)
            elif not self._collect_omitted(key, tree, match):
                raise InputError(f"{self._takes()}, but got {len(given)}: {key!r} is missing")
        if self._heeds_order and len(kwargs) > 1:
            match.compare_order(self._extras(kwargs), self._extras(self._names), "**kwargs")
        return match

    def _takes(self) -> str:
        return f"{self._name} takes {counted(len(self._names), 'input')} ({', '.join(self._names)})"

    def _misplaced(self, names: Iterable[str]) -> list[str]:
        meant = dict(enumerate(map(repr, self._positional)))
        return [
            f"argument {position + 1} goes to {name!r}, and in the module to {meant.get(position, 'no parameter')}. "
            "Give it by name."
            for position, name in enumerate(names)
            if meant.get(position) != repr(name)
        ]

    def _extras(self, names: Iterable[str]) -> list[str]:
        """Those that may reach the module through its `**kwargs`, where it can see their order."""
        return [name for name in names if name not in self._positional and name not in self._defaults]

    def _collect_default(self, key: str, value: Any, match: _Match) -> None:
        """An argument that the example left out was traced with its default."""
        if key not in self._defaults:
            raise InputError(f"{self._name} has no input {key!r}. {suggestion(key, self._names)}")
        match.collect(self._defaults[key], value, key)

    def _collect_omitted(self, key: str, tree: Tree, match: _Match) -> bool:
        default = self._defaults.get(key)
        if tree.kind != "constant":
            if default is not None and _value(default) is not None:
                match.collect(tree, _value(default), key)
                return True
            return False
        if self._is_declared and (default is None or repr(_value(default)) != repr(tree.value)):
            theirs = "another default, or none" if default is None else f"the default {_value(default)!r}"
            match.differences.append(
                f"{key!r} is left out and takes the example's {tree.value!r}, but the module has {theirs}. Give it."
            )
        return True


def _value(tree: Tree) -> Any:
    """What a tree of constants stands for."""
    items = [_value(child) for child in tree.children]
    if tree.kind == "dict":
        return dict(zip(tree.keys, items, strict=True))
    return tree.value if tree.kind == "constant" else items


@dataclass
class _Match:
    """One call's flat inputs, and the ways in which the module would read that call differently."""

    heeds_order: bool
    leaves: list[Any] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)

    def collect(self, tree: Tree, value: Any, path: str) -> None:
        if tree.kind == "leaf":
            self.leaves.append(value)
        elif tree.kind == "constant":
            if value is not tree.value:
                self._compare_constant(tree.value, value, path)
        elif tree.kind == "dict":
            self._collect_fields(tree, value, path)
        elif isinstance(value, list | tuple) and len(value) == len(tree.children):
            for position, child in enumerate(tree.children):
                self.collect(child, value[position], f"{path}[{position}]")
        else:
            raise InputError(f"the input {path!r} must be a {tree.kind} of {counted(len(tree.children), 'item')}")

    def compare_order(self, given: Iterable[Any], traced: Iterable[Any], path: str) -> None:
        given = list(given)
        if given != [key for key in traced if key in given]:
            self.differences.append(f"{path!r} is read in the example's order, {list(traced)}. Give it in that order.")

    def _compare_constant(self, fixed: Any, value: Any, path: str) -> None:
        value = value.item() if isinstance(value, np.generic) else value
        is_plain = isinstance(value, int | float | str)
        if is_plain and repr(value) == repr(fixed):  # repr tells 2 from 2.0 and 0.0 from -0.0, and finds NaN again.
            return
        if not (is_plain and value == fixed):
            raise InputError(f"the input {path!r} was fixed at {fixed!r} by the export. Export again to change it.")
        self.differences.append(f"{path!r} is {value!r}, and is read as the example's {fixed!r}. Give that.")

    def _collect_fields(self, tree: Tree, value: Any, path: str) -> None:
        """Of a dict, a dataclass or a named tuple."""
        is_mapping = isinstance(value, Mapping)
        fields = (
            value if is_mapping else {key: getattr(value, str(key)) for key in tree.keys if hasattr(value, str(key))}
        )
        if set(fields) != set(tree.keys):
            raise InputError(f"the input {path!r} must be a dict with the keys {list(tree.keys)}, not {list(fields)}")
        if self.heeds_order and is_mapping:
            self.compare_order(fields, tree.keys, path)
        for key, child in zip(tree.keys, tree.children, strict=True):
            self.collect(child, fields[key], f"{path}[{key}]")
