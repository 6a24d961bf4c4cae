"""A portable program: methods, weights and state.

A method is a list of calls by name ("aten.add.Tensor") with plain arguments. Sizes are values like any other, so one
method serves every input shape: `devfw.lowering` turns it into a static graph once the shapes are known.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from devfw.ir.dtypes import Array, DType

Path: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Ref:
    """A value of a method: its inputs count from 0, and calls number their own results."""

    id: int


@dataclass(frozen=True, slots=True)
class WeightRef:
    name: str


@dataclass(frozen=True, slots=True)
class StateRef:
    """The value that a piece of state has when the method starts."""

    name: str


@dataclass(frozen=True, slots=True)
class Block:
    """A branch of a conditional, or the body of a loop. It shares the method's numbering, and sees earlier values."""

    calls: tuple[Call, ...]
    results: tuple[Argument, ...]


Argument: TypeAlias = (
    "Ref | WeightRef | StateRef | Block | DType | bool | int | float | str | tuple[Argument, ...] | None"
)


@dataclass(frozen=True, slots=True)
class Call:
    """`op` is the name of a functional overload, and `args` follow its schema, keyword-only ones included.

    Devices, layouts and memory formats are None. `results` numbers what the op returns, with lists flattened; it may
    leave out results at the end. `label` tells a person where in the model the call is.
    """

    op: str
    args: tuple[Argument, ...]
    results: tuple[int, ...]
    label: str = ""


@dataclass(frozen=True, slots=True)
class Dim:
    """A size that varies between calls. Sizes with one name must be equal. `example` is prepared at compile time."""

    name: str
    example: int
    min: int = 0
    max: int | None = None


@dataclass(frozen=True, slots=True)
class Spec:
    """One input or output. With `scalar`, it is a Python number."""

    name: str
    dtype: DType
    shape: tuple[int | Dim, ...]
    device: str = "cpu:0"
    scalar: bool = False


@dataclass(frozen=True, slots=True)
class Tree:
    """How flat inputs or outputs nest. Leaves take them in order.

    A "constant" is a `value` fixed at export. `container` makes the module's own class (a named tuple, a Hugging Face
    output) from the children's values. It is not saved.
    """

    kind: Literal["leaf", "constant", "tuple", "list", "dict"]
    children: tuple[Tree, ...] = ()
    keys: tuple[str | int, ...] = ()
    value: bool | int | float | str | None = None
    container: Callable[[list[Any]], Any] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Declaration:
    """How the Python function behind a method takes its arguments.

    `positional` names the parameters that positional arguments fill, whether or not the example gave them. `defaults`
    is a dict of those defaults that are constants. With `ignores_order`, the order within no dict matters.
    """

    positional: tuple[str, ...]
    defaults: Tree
    ignores_order: bool = False


@dataclass(frozen=True)
class Method:
    """`parameters` is a dict by parameter name, in the order in which positional arguments bind.

    `results` has one entry for each of `outputs`, and then the new value of each input whose position is among
    `changed_inputs`. `updates` gives the next value of each piece of state that changes.
    `devices` holds the device annotations of tensors inside the method; a tensor without one is on "cpu:0".
    """

    name: str
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    parameters: Tree = field(repr=False)
    returns: Tree = field(repr=False)
    calls: tuple[Call, ...] = field(repr=False)
    results: tuple[Argument, ...] = field(repr=False)
    updates: Mapping[str, Argument] = field(default_factory=dict, repr=False)
    devices: Mapping[Ref | WeightRef | StateRef, str] = field(default_factory=dict, repr=False)
    # Older pickles lack these two, and find them on the class. So they cannot have a default factory.
    changed_inputs: tuple[int, ...] = field(default=(), repr=False)
    declaration: Declaration | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, eq=False)
class Program:
    """Methods by name, with the weights that they share and the first value of their state. It runs on any device."""

    methods: Mapping[str, Method]
    weights: Mapping[str, Array] = field(default_factory=dict, repr=False)
    state: Mapping[str, Array] = field(default_factory=dict, repr=False)

    @property
    def accelerators(self) -> tuple[str, ...]:
        """The devices other than the CPU that tensors are annotated with, such as "cuda:1"."""
        named: list[str] = []
        for method in self.methods.values():
            named += [spec.device for spec in (*method.inputs, *method.outputs)]
            named += method.devices.values()
        return tuple(dict.fromkeys(name for name in named if name.partition(":")[0] != "cpu"))

    @staticmethod
    def read(path: Path, data: Path | Sequence[Path] | None = None, *, trusted: bool = True) -> Program:
        """Read a `.pte`, `.pt2` or `.dfw` file. `data` names the `.ptd` files that hold a `.pte`'s weights.

        Unless `trusted`, whatever could run code is refused: a `.pt2` under any name, and calls that run in torch.
        """
        from devfw.frontends.files import read_program

        return read_program(path, data, trusted=trusted)

    def save(self, path: Path) -> None:
        """Write a `.dfw` file. A failure leaves what was at `path` as it was."""
        from devfw.program import dfw

        dfw.write(self, path)
