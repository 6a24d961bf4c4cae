"""A small graph with seeded inputs."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from devfw.ir import Graph, Node, dtypes, ops
from devfw.ir.dtypes import FLOAT32, INT64, Array, DType


def by_name(types: frozenset[DType]) -> dict[str, tuple[DType]]:
    """One variant for each type."""
    return {dtype.name: (dtype,) for dtype in sorted(types, key=lambda dtype: dtype.name)}


class Draw:
    """Makes the leaves of a case. Inputs differ from trial to trial, and weights do not."""

    def __init__(self, name: str, trial: int) -> None:
        seed = zlib.crc32(name.encode())
        self.random = np.random.default_rng([seed, 1, trial])
        self._weights = np.random.default_rng([seed, 0])
        self.inputs: dict[Node, Array] = {}

    def given(self, values: Any, dtype: DType = FLOAT32) -> Node:
        """An input with these values."""
        array = np.array(dtypes.convert(np.asarray(values), dtype), order="C")
        node = ops.placeholder(array.shape, dtype, f"in{len(self.inputs)}")
        self.inputs[node] = array
        return node

    def values(self, shape: Sequence[int], dtype: DType = FLOAT32) -> Array:
        return _sample(self.random, shape, dtype)

    def input(self, shape: Sequence[int], dtype: DType = FLOAT32) -> Node:
        return self.given(self.values(shape, dtype), dtype)

    def indices(self, shape: Sequence[int], size: int, dtype: DType = INT64) -> Node:
        return self.given(self.random.integers(0, size, shape), dtype)

    def weight(self, shape: Sequence[int], dtype: DType = FLOAT32) -> Node:
        return ops.constant(_sample(self._weights, shape, dtype))


def _sample(random: np.random.Generator, shape: Sequence[int], dtype: DType) -> Array:
    if dtype in dtypes.FLOATS:
        return dtypes.convert(np.asarray(random.standard_normal(shape)), dtype)
    low, high = (0, 2) if dtype == dtypes.BOOL else (-100, 101)
    return dtypes.convert(np.asarray(random.integers(low, high, shape)), dtype)


@dataclass(frozen=True)
class Case:
    """`build(draw, *args)` gives the outputs. `exact` allows no rounding error, and `floor` is that of `mismatch`.

    Op set 1 did not ask for what an `optional` case checks, so a backend that gets it wrong has only declined it.
    """

    name: str
    build: Callable[..., Node | Sequence[Node]]
    args: tuple[Any, ...] = ()
    exact: bool = False
    floor: float | None = None
    optional: bool = False

    def make(self, trial: int = 0) -> tuple[Graph, list[Array]]:
        """The graph, which is alike in every trial, and this trial's inputs."""
        draw = Draw(self.name, trial)
        built = self.build(draw, *self.args)
        outputs = [built] if isinstance(built, Node) else built
        return Graph(list(draw.inputs), outputs), list(draw.inputs.values())


def family(
    name: str, build: Callable[..., Node | Sequence[Node]], variants: Mapping[str, tuple[Any, ...]], **settings: Any
) -> Iterator[Case]:
    """A case for each tuple of arguments."""
    return (Case(f"{name}-{variant}", build, args, **settings) for variant, args in variants.items())
