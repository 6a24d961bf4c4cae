"""Weight-only quantization, from one Program to another: which weights are packed, and how they are read."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

from devfw.errors import ConfigError, ProgramError
from devfw.ir.dtypes import FLOAT32, HALVES, Array
from devfw.program import walk
from devfw.program.builder import Builder
from devfw.program.data import Argument, Call, Method, Program, Ref, StateRef, WeightRef
from devfw.program.packed import Packed
from devfw.program.rounding import GROUP, rounded
from devfw.support import progress
from devfw.support.wording import suggestion

BITS = {"int8": 8, "int4": 4}

_SHORTEST_ROW = 16  # A shorter row gains little, as it needs a scale too.

# "rows" are summed along their last axis, "columns" along their first, and "filters" along all but their first.
# "experts" are a stack of matrices, of which a product gets those that an index picks.
Role: TypeAlias = Literal["rows", "columns", "filters", "experts"]
# Convolutions reuse each weight many times, so four bits would cost them accuracy and gain no speed. Picked experts are
# unpacked by plain pointwise ops, which take several times as long over four bits.
_INT4_ROLES = ("rows", "columns")
_LOOKUP = "aten.embedding.default"
_READERS: dict[str, tuple[int, Role]] = {
    "aten.linear.default": (1, "rows"),
    _LOOKUP: (0, "rows"),
    "aten.addmm.default": (2, "columns"),
    "aten.matmul.default": (1, "columns"),
    "aten.mm.default": (1, "columns"),
    "aten.bmm.default": (1, "columns"),
    "aten.convolution.default": (1, "filters"),
    "onnx.Conv": (1, "filters"),
    **{f"aten.conv{rank}d.{form}": (1, "filters") for rank in (1, 2, 3) for form in ("default", "padding")},
}
_BATCHED_PRODUCTS = {"aten.bmm.default", "aten.matmul.default"}
_COPIES = {"aten._to_copy.default", "aten.to.dtype", "aten.to.dtype_layout", "aten.to.device", "aten.expand.default"}
_COPIES |= {f"aten.{name}.default" for name in ("alias", "clone", "contiguous", "detach", "type_as")}


class _Use(NamedTuple):
    weight: str
    role: Role
    is_lookup: bool


def checked_weights(weights: str | None) -> str | None:
    if weights is not None and (not isinstance(weights, str) or weights not in BITS):
        raise ConfigError(f"weights cannot be {weights!r}. {suggestion(weights, BITS)}")
    return weights


def quantize(program: Program, weights: str | None) -> Program:
    """`program` with the weights of its products, embeddings and convolutions packed as "int8" or "int4"."""
    if checked_weights(weights) is None:
        return program
    with progress.task(f"Packing the weights as {weights}"):
        return packed_one_by_one(program, weights, program.weights.__getitem__, lambda array: array)


def packed_one_by_one(
    program: Program, weights: str | None, read: Callable[[str], Array | Packed], keep: Callable[[Array], Array]
) -> Program:
    """The same for weights that do not fit in memory together. Those of `program` give only shapes and types.

    `read` gives each weight once, maybe packed already. What `keep` makes of each array goes into the new Program.
    """
    weights = checked_weights(weights)
    plans = _plans(program, BITS[weights]) if weights else {}
    arrays: dict[str, Array] = {}
    recipes: dict[str, _Recipe] = {}

    def add(name: str, original: Array) -> None:
        weight = read(name)
        role: Role = "rows"
        if not isinstance(weight, Packed) and name in plans and weight.shape == original.shape:
            role, bits = plans[name]
            weight = rounded(_as_matrix(weight, role), bits) or weight
        if not isinstance(weight, Packed):
            arrays[name] = keep(weight)
            return
        wanted = _matrix_shape(original.shape, role)
        if weight.shape != wanted:
            raise ProgramError(f"the weight {name} has the shape {list(weight.shape)}, and should have {list(wanted)}")
        weight = weight.mapped(keep)
        arrays.update(weight.arrays(name))
        recipes[name] = _Recipe(original, role, weight)

    for name, original in program.weights.items():
        add(name, original)
    methods = {name: _unpacking(method, recipes) for name, method in program.methods.items()}
    return dataclasses.replace(program, methods=methods, weights=arrays)


def _plans(program: Program, bits: int) -> dict[str, tuple[Role, int]]:
    """The role and the bits of each weight that is worth packing."""
    uses = [list(_uses(method)) for method in program.methods.values()]
    roles: dict[str, Role] = {}
    for use in itertools.chain.from_iterable(uses):
        if use.weight not in roles and _is_worth_packing(program.weights.get(use.weight), use.role):
            roles[use.weight] = use.role
    shapes = {name: _matrix_shape(program.weights[name].shape, role) for name, role in roles.items()}
    sensitive = _vocabulary_scorers(uses, {name: rows for name, (rows, _) in shapes.items()})
    # A router has a row for each expert. It is small, and an error in it picks another expert altogether.
    router_rows = {len(program.weights[name]) for name, role in roles.items() if role == "experts"}
    # The arrays of a packed weight are named after it.
    taken = {name[: colon.start()] for name in program.weights for colon in re.finditer(":", name)}
    return {
        name: (role, bits if role in _INT4_ROLES and name not in sensitive and shapes[name][1] % GROUP == 0 else 8)
        for name, role in roles.items()
        if shapes[name][0] not in router_rows and name not in taken
    }


def _vocabulary_scorers(uses: list[list[_Use]], rows: Mapping[str, int]) -> set[str]:
    """Each method's last product, if it has an output for each row of some embedding table.

    No later layer averages its errors out. In four bits, this one weight more than doubles distilgpt2's perplexity.
    """
    vocabularies = {rows.get(use.weight) for method in uses for use in method if use.is_lookup}
    products = ([use.weight for use in method if not use.is_lookup] for method in uses)
    return {names[-1] for names in products if names and rows.get(names[-1]) in vocabularies}


def _transposes(call: Call) -> bool | None:
    """Whether a call gives its matrix transposed or as it is. None if it does something else."""
    if call.op in _COPIES:
        return False
    if call.op in ("aten.t.default", "aten.numpy_T.default", "aten.mT.default"):
        return True
    if call.op == "aten.transpose.int":
        return call.args[1:] in ((0, 1), (1, 0), (-1, -2), (-2, -1), (0, -1), (-1, 0), (1, -2), (-2, 1))
    if call.op == "aten.permute.default":
        return call.args[1:] in (((1, 0),), ((-1, -2),))
    return None


def _picks_along_first_axis(call: Call) -> bool:
    if call.op == "aten.index.Tensor":
        return isinstance(call.args[1], tuple) and len(call.args[1]) == 1
    return call.op == "aten.index_select.default" and call.args[1] == 0


def _uses(method: Method) -> Iterator[_Use]:
    """The weights that heavy calls read."""
    views: dict[Argument, tuple[str, bool]] = {}  # The values that show a weight, and whether transposed.

    def behind(argument: Argument) -> tuple[str, bool] | None:
        if isinstance(argument, WeightRef):
            return argument.name, False
        return views.get(argument) if isinstance(argument, Ref) else None

    picks: dict[Argument, str] = {}
    for call in walk.every_call(walk.body(method)):
        if call.op in _BATCHED_PRODUCTS:
            yield from (_Use(picks[x], "experts", is_lookup=False) for x in call.args if x in picks)
        position, role = _READERS.get(call.op, (0, None))
        if position >= len(call.args) or (view := behind(call.args[position])) is None:
            continue
        name, is_transposed = view
        if role is not None:
            role = role if not is_transposed else "columns" if role == "rows" else "rows"
            yield _Use(name, role, is_lookup=call.op == _LOOKUP)
        elif call.results and (transposes := _transposes(call)) is not None:
            views[Ref(call.results[0])] = name, is_transposed != transposes
        elif call.results and _picks_along_first_axis(call):
            picks[Ref(call.results[0])] = name


def _is_worth_packing(weight: Array | None, role: Role) -> bool:
    if weight is None or weight.dtype not in {FLOAT32, *HALVES} or weight.size == 0:
        return False
    if weight.ndim < 2 or (role != "filters" and weight.ndim != (3 if role == "experts" else 2)):
        return False
    return _matrix_shape(weight.shape, role)[1] >= _SHORTEST_ROW


def _matrix_shape(shape: tuple[int, ...], role: Role) -> tuple[int, ...]:
    """One row for each output channel."""
    axes = 1 if role == "filters" else len(shape) - 1
    return shape[::-1] if role == "columns" else (math.prod(shape[:axes]), math.prod(shape[axes:]))


def _as_matrix(weight: Array, role: Role) -> Array:
    return weight.T if role == "columns" else weight.reshape(_matrix_shape(weight.shape, role))


class _Recipe(NamedTuple):
    original: Array
    role: Role
    packed: Packed

    def write(self, name: str, builder: Builder) -> Ref:
        """Write the calls that give the weight back, in its own shape and type."""
        builder.label = name
        weight = builder.call("aten.to.dtype", self.packed.write(name, builder), self.original.dtype)
        if self.role == "columns":
            return builder.call("aten.permute.default", weight, (1, 0))
        return builder.call("aten.reshape.default", weight, self.original.shape) if self.original.ndim > 2 else weight


def _unpacking(method: Method, recipes: Mapping[str, _Recipe]) -> Method:
    """`method`, reading each packed weight through its recipe."""
    builder = Builder.beside(method)
    unpacked: dict[str, Ref] = {}

    def replaced(argument: Argument) -> Argument:
        if not isinstance(argument, WeightRef) or argument.name not in recipes:
            return argument
        if argument.name not in unpacked:
            unpacked[argument.name] = recipes[argument.name].write(argument.name, builder)
        return unpacked[argument.name]

    method = walk.substituted_method(method, replaced)
    devices = {replaced(value): device for value, device in method.devices.items()}
    return dataclasses.replace(
        method,
        calls=(*builder.calls, *method.calls),
        devices={value: device for value, device in devices.items() if isinstance(value, Ref | WeightRef | StateRef)},
    )
