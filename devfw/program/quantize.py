"""Weight-only quantization, from one Program to another.

A packed weight is two arrays and a call of `devfw.dequantize.default`, which the fast backends do inside their kernels.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from devfw.errors import ConfigError
from devfw.ir.dtypes import FLOAT16, FLOAT32, HALVES, UINT8, Array
from devfw.program import walk
from devfw.program.builder import Builder
from devfw.program.data import Argument, Call, Method, Program, Ref, StateRef, WeightRef
from devfw.support import progress
from devfw.support.parallel import parallel_map
from devfw.support.wording import suggestion

BITS = {"int8": 8, "int4": 4}
GROUP = 32  # int8 has groups too: with one scale a row, outliers cost distilgpt2 over 1% in perplexity.

_SHORTEST_ROW = 16  # A shorter row gains little, as it needs a scale too.
_BLOCK_ELEMENTS = 1 << 17  # Packed at a time, which keeps the search in a core's cache.
# The steps that a group's largest value may be given. More than 8 clip it, for finer steps among the rest.
_INT4_REACHES = (8.0, 7.0, 7.5, 8.5, 9.0, -7.0)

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
    **{f"aten.conv{rank}d.{form}": (1, "filters") for rank in (1, 2, 3) for form in ("default", "padding")},
}
_BATCHED_PRODUCTS = {"aten.bmm.default", "aten.matmul.default"}
_COPIES = {"aten._to_copy.default", "aten.to.dtype", "aten.to.dtype_layout", "aten.to.device", "aten.expand.default"}
_COPIES |= {f"aten.{name}.default" for name in ("alias", "clone", "contiguous", "detach", "type_as")}


class Packed(NamedTuple):
    """The operands of `devfw.ir.ops.dequantize`."""

    codes: Array
    scales: Array
    bits: int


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
    if (weights := checked_weights(weights)) is None:
        return program
    uses = [list(_uses(method)) for method in program.methods.values()]
    matrices: dict[str, tuple[Array, Role]] = {}
    for use in itertools.chain.from_iterable(uses):
        if use.weight not in matrices and (matrix := _as_matrix(program.weights.get(use.weight), use.role)) is not None:
            matrices[use.weight] = matrix, use.role
    sensitive = _vocabulary_scorers(uses, {name: len(matrix) for name, (matrix, _) in matrices.items()})
    # A router has a row for each expert. It is small, and an error in it picks another expert altogether.
    router_rows = {len(program.weights[name]) for name, (_, role) in matrices.items() if role == "experts"}
    arrays, recipes = dict(program.weights), {}
    with progress.task(f"Packing the weights as {weights}"):
        for name, (matrix, role) in matrices.items():
            if len(matrix) in router_rows or not arrays.keys().isdisjoint(_part_names(name)):
                continue
            takes_int4 = role in _INT4_ROLES and name not in sensitive and matrix.shape[1] % GROUP == 0
            if (packed := _pack(matrix, BITS[weights] if takes_int4 else 8)) is not None:
                recipes[name] = _Recipe(arrays.pop(name), role, packed.bits)
                arrays.update(zip(_part_names(name), packed[:2], strict=True))
    methods = {name: _unpacking(method, recipes) for name, method in program.methods.items()}
    return Program(methods, arrays, program.state)


def _vocabulary_scorers(uses: list[list[_Use]], rows: Mapping[str, int]) -> set[str]:
    """Each method's last product, if it has an output for each row of some embedding table.

    No later layer averages its errors out. In four bits, this one weight more than doubles distilgpt2's perplexity.
    """
    vocabularies = {rows.get(use.weight) for method in uses for use in method if use.is_lookup}
    products = ([use.weight for use in method if not use.is_lookup] for method in uses)
    return {names[-1] for names in products if names and rows.get(names[-1]) in vocabularies}


def _part_names(name: str) -> tuple[str, str]:
    return f"{name}:codes", f"{name}:scales"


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


def _as_matrix(weight: Array | None, role: Role) -> Array | None:
    """One row for each output channel, if the weight is worth packing."""
    if weight is None or weight.dtype not in {FLOAT32, *HALVES} or weight.size == 0:
        return None
    if weight.ndim < 2 or (role != "filters" and weight.ndim != (3 if role == "experts" else 2)):
        return None
    rows = math.prod(weight.shape[:2]) if role == "experts" else len(weight)
    matrix = weight.T if role == "columns" else weight.reshape(rows, -1)
    return matrix if matrix.shape[1] >= _SHORTEST_ROW else None


def _pack(matrix: Array, bits: int) -> Packed | None:
    """None if a value is not finite."""
    step = math.ceil(_BLOCK_ELEMENTS / matrix.shape[1])

    def pack_block(start: int) -> tuple[Array, Array] | None:
        rows = np.ascontiguousarray(matrix[start : start + step], FLOAT32)
        return (_int4_rows if bits == 4 else _int8_rows)(rows) if np.isfinite(rows).all() else None

    results = parallel_map(pack_block, range(0, len(matrix), step))
    blocks = [block for block in results if block is not None]
    if len(blocks) < len(results):
        return None
    codes, scales = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
    return Packed(codes, _narrowed(scales), bits)


def _narrowed(scales: Array) -> Array:
    """Halves, unless the weight is so large or so small that they would lose its scales."""
    fits = np.finfo(FLOAT16).tiny <= np.abs(scales).max() <= np.finfo(FLOAT16).max
    return scales.astype(FLOAT16) if fits else scales


def _ratio(numerator: Array, denominator: Array) -> Array:
    quotient: Array = np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator != 0)
    return quotient


def _int8_rows(rows: Array) -> tuple[Array, Array]:
    """A row that does not divide into groups is one group."""
    groups = rows.reshape(len(rows), 1 if rows.shape[1] % GROUP else rows.shape[1] // GROUP, -1)
    scales = np.abs(groups).max(2, keepdims=True) / 127
    codes = np.rint(_ratio(groups, scales)).clip(-127, 127) + 128
    return codes.astype(UINT8).reshape(rows.shape), scales[..., 0]


def _int4_rows(rows: Array) -> tuple[Array, Array]:
    """Each group tries several roundings, fits a scale to each by least squares, and keeps the one of least error.

    The codes run from -8 to 7, so a scale may be negative, to give the extra step to the side that needs it.
    """
    groups = np.ascontiguousarray(rows.reshape(-1, GROUP).T)  # numpy is quickest along the long axis.
    low, high = groups.min(0), groups.max(0)
    peak = np.where(-low > high, low, high)
    unit = _ratio(groups, -peak)
    best_gain, best_scale = np.zeros_like(peak), np.zeros_like(peak)
    for reach in _INT4_REACHES:
        steps = np.rint(unit * reach).clip(-8, 7)
        agreement = np.einsum("ij,ij->j", steps, unit)
        scale = _ratio(agreement, np.einsum("ij,ij->j", steps, steps))
        gain = scale * agreement  # How far the squared error falls below the group's own sum of squares.
        best_scale, best_gain = np.where(gain > best_gain, scale, best_scale), np.maximum(gain, best_gain)
    codes = (np.rint(_ratio(unit, best_scale)).clip(-8, 7) + 8).astype(UINT8)
    pairs = (codes[0::2] | codes[1::2] << 4).T
    return pairs.reshape(len(rows), -1), (best_scale * -peak).reshape(len(rows), -1)


class _Recipe(NamedTuple):
    original: Array
    role: Role
    bits: int

    def write(self, name: str, builder: Builder) -> Ref:
        """Write the calls that give the weight back, in its own shape and type."""
        builder.label = name
        weight = builder.call("devfw.dequantize.default", *map(WeightRef, _part_names(name)), self.bits)
        weight = builder.call("aten.to.dtype", weight, self.original.dtype)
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
