"""How a traced function takes its arguments, so that its model can tell when it would take them otherwise."""

import dataclasses
from inspect import Parameter
from typing import Any

from devfw.program import Declaration, Tree
from devfw.pytorch.examples import Example, alike, signature_of
from devfw.pytorch.private import pytree
from devfw.pytorch.signature import parameters_of, tree_of
from devfw.pytorch.state import State
from devfw.pytorch.trace import Trace


def declaration_of(trace: Trace, state: State) -> Declaration:
    example = trace.example
    parameters = signature_of(example.function).parameters.values()
    named = [each.name for each in parameters if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    starred = parameters_of(trace.exported, trace.inputs).keys[len(named) : len(example.args)]
    defaults = {each.name: tree for each in parameters if (tree := _constant(each.default))}
    return Declaration(
        positional=(*named, *map(str, starred)),
        defaults=Tree("dict", tuple(defaults.values()), tuple(defaults)),
        ignores_order=_ignores_order(example, state),
    )


def _constant(value: Any) -> Tree | None:
    """None unless a file can hold it."""
    leaves, structure = pytree.tree_flatten(value)
    plain = all(
        leaf is None or type(leaf) in (bool, float, str) or (type(leaf) is int and abs(leaf) < 2**63) for leaf in leaves
    )
    return tree_of(structure, iter(leaves)) if plain else None


def _rotated(tree: Any) -> Any:
    """With the first entry of each dict moved to its end."""

    def rotate(value: Any) -> Any:
        if not _is_plain_dict(value):
            return value
        keys, copy = list(value), value.copy()
        for key in keys:
            copy[key] = _rotated(value[key])
        for key in keys[:1]:
            copy[key] = copy.pop(key)
        return copy

    return pytree.tree_map(rotate, tree, is_leaf=_is_plain_dict)


def _is_plain_dict(value: Any) -> bool:
    """Hugging Face's outputs are dicts too, but their class decides their order."""
    return isinstance(value, dict) and not dataclasses.is_dataclass(value)


def _reordered(example: Example) -> Example:
    declared = signature_of(example.function).parameters
    named = {name: _rotated(value) for name, value in example.kwargs.items() if name in declared}
    extras = _rotated({name: value for name, value in example.kwargs.items() if name not in declared})
    return dataclasses.replace(example, args=_rotated(example.args), kwargs=named | extras)


def _ignores_order(example: Example, state: State) -> bool:
    other = _reordered(example)
    if pytree.tree_structure((other.args, other.kwargs)) == pytree.tree_structure((example.args, example.kwargs)):
        return True
    cases = (example.varied(turn) for turn in range(2))
    return all(alike(state.trial(case), state.trial(_reordered(case))) for case in cases)
