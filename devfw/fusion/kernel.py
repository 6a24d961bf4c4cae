"""What fusion gives a backend: kernels that read and write buffers through expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from devfw.fusion.layout import Layout
from devfw.ir import Constant, Node, dtypes
from devfw.ir.dtypes import DType
from devfw.sizes import now, optional


@dataclass(eq=False, slots=True)
class Buffer:
    """Flat storage. Only "temporary" buffers are planned into the arena; the backend places the others."""

    role: Literal["input", "output", "state", "constant", "temporary"]
    dtype: DType
    size: int
    constant: Constant | None = None  # Its elements lie in row-major order.

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Place(NamedTuple):
    buffer: Buffer
    layout: Layout


@dataclass(eq=False, slots=True)
class Expr:
    """A scalar for each flat index. `dtype` is always an arithmetic type, never a storage type. `op` is one of:

    - a pointwise op of the IR, on `args`;
    - "narrow": round or wrap `args[0]` to the storage type `value`, and widen it again;
    - "literal": the number `value`;
    - "result": what the kernel's anchor gives at this index;
    - "load": the element at `place`, widened. A gather has an index in `args[0]` and (size, stride) in `value`: the
      index must be checked against the size, and moves the offset by the stride.
    """

    op: str
    dtype: DType
    args: tuple[Expr, ...] = ()
    value: Any = None
    place: Place | None = None
    source: str = ""

    @property
    def plain(self) -> Place | None:
        """The place, if the expression is one load and nothing more."""
        return None if self.args else self.place


def load(buffer: Buffer, layout: Layout | None = None) -> Expr:
    return Expr("load", dtypes.widened(buffer.dtype), place=Place(buffer, layout or Layout.contiguous(buffer.size)))


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression under `roots` once, arguments first."""
    seen: dict[Expr, None] = {}
    for root in roots:
        _visit(root, seen)
    return list(seen)


def _visit(expr: Expr, seen: dict[Expr, None]) -> None:
    if expr not in seen:
        for arg in expr.args:
            _visit(arg, seen)
        seen[expr] = None


def places(roots: Iterable[Expr]) -> list[Place]:
    return [expr.place for expr in walk(roots) if expr.place]


@optional
def reindex(
    roots: list[Expr], first: Layout, replace: Callable[[Expr], Expr | None] = lambda _: None
) -> list[Expr] | None:
    """`roots` as functions of the index that `first` maps to theirs. `replace` may stand in for any load."""
    new: dict[Expr, Expr] = {}
    for expr in walk(roots):
        place = expr.place
        if place and (substitute := replace(expr)):
            new[expr] = substitute
            continue
        if place:
            if (layout := place.layout.after(first)) is None:
                return None
            place = Place(place.buffer, layout)
        new[expr] = Expr(expr.op, expr.dtype, tuple(new[arg] for arg in expr.args), expr.value, place, expr.source)
    return [new[root] for root in roots]


class Write(NamedTuple):
    """Store `value`, narrowed to the buffer's type."""

    place: Place
    value: Expr

    @staticmethod
    def of(place: Place, value: Expr) -> Write:
        redundant = value.op == "narrow" and value.value == place.buffer.dtype
        return Write(place, value.args[0] if redundant else value)

    def as_read(self) -> Expr:
        """What a load would give after this write."""
        dtype = self.place.buffer.dtype
        return self.value if dtype == self.value.dtype else Expr("narrow", self.value.dtype, (self.value,), dtype)


@dataclass(eq=False)
class Kernel:
    """One pass over memory: every write is made for each of `size` indices.

    With an `anchor`, the indices are those of its result, and `operands[i]` gives the elements of `anchor.inputs[i]`
    by their own flat index. A float32 operand may be a load of halves. Without an anchor, the kernel is a plain map.

    A `scatter` works in place: its one write names the place that holds its first input already, and its operands are
    the indices and the updates.
    """

    size: int
    writes: list[Write]
    anchor: Node | None = None
    operands: list[Expr] = field(default_factory=list)

    @property
    def op(self) -> str:
        return "map" if self.anchor is None else self.anchor.op

    @property
    def flops(self) -> int:
        """The multiplications and additions of a product, counted as if done the plain way."""
        if self.anchor is None or self.op not in ("matmul", "conv", "attention"):
            return 0
        first, second = self.anchor.inputs[:2]
        if self.op == "attention":
            return 2 * (first.size + self.size) * second.shape[2]
        return 2 * self.size * (second.size // second.shape[0] if self.op == "conv" else first.shape[-1])

    def traffic(self, buffers: Iterable[Buffer] | None = None) -> int:
        """The bytes that cross memory if each of `buffers` does once, as far as it is used. By default, its own."""
        used = {
            place.buffer: place.layout.size for place in (*(w.place for w in self.writes), *places(self.expressions()))
        }
        if self.op == "scatter":
            used[self.writes[0].place.buffer] = self.size
        counted = used if buffers is None else buffers
        return sum(
            min(now(buffer.size), now(used.get(buffer, buffer.size))) * buffer.dtype.itemsize for buffer in counted
        )

    def expressions(self) -> list[Expr]:
        return walk([*self.operands, *(write.value for write in self.writes)])

    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(expr.place.buffer for expr in self.expressions() if expr.place))

    def sources(self) -> list[str]:
        """The ops of the user's model that this kernel computes, the anchor's first."""
        names = [] if self.anchor is None else [self.anchor.source]
        return [name for name in dict.fromkeys(names + [expr.source for expr in self.expressions()]) if name]


@dataclass(frozen=True)
class Schedule:
    """Kernels by dependency level: those of one level may run at once.

    `inputs` and `outputs` follow the graph's, and are row-major. A piece of state is one buffer, found in both and in
    `state`, which the kernels update in place. Inputs are never written.
    """

    levels: list[list[Kernel]]
    inputs: list[Buffer]
    outputs: list[Buffer]
    state: Mapping[str, Buffer]

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for level in self.levels for kernel in level]


class Policy:
    """What a backend's kernels can take in. Subclass it; the defaults ask the least of a backend."""

    # Bounds compile time and register use, and with them the depth of recursion over an expression.
    max_expression = 64

    def __init__(self, *, fusion: bool = True) -> None:
        self.fusion = fusion

    def stores(self, node: Node) -> bool:
        """Whether this pointwise node ends an expression. It may then join the kernel before, apart from its reader."""
        return not self.fusion

    def reads(self, anchor: Node, position: int, operand: Expr) -> bool:
        """Whether `anchor` can read this input through `operand`. If not, it gets one row-major load."""
        return False

    def writes(self, anchor: Node, writes: list[Write]) -> bool:
        """Whether `anchor` can end in this epilogue. If not, it writes its result alone, in row-major order."""
        return True
