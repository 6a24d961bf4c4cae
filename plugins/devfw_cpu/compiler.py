"""From a fused kernel to machine code and its parameters. Kernels that differ only in their buffers share both."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

from devfw.ir import Constant, Node, opset
from devfw.ir.dtypes import FLOAT32
from devfw.kit import Buffer, Expr, Kernel, Policy, Variants, Write, now, reader, varies
from devfw_cpu.codegen import jit
from devfw_cpu.host import Machine
from devfw_cpu.integers.grids import BYTES
from devfw_cpu.kernels import attention, conv, maps, matmul, rows, sorting, windows
from devfw_cpu.kernels.codes import format_of
from devfw_cpu.kernels.step import Address, Build, Parameter, Step

_KEPT_KERNELS = 1024
_LARGE_RESULT = 1 << 17  # Elements: too many for the L2 cache.

GENERATORS: dict[str, Callable[[Build], None]] = {
    "map": maps.generate_map,
    "scatter": maps.generate_scatter,
    "reduce": rows.generate_reduce,
    "scan": rows.generate_scan,
    "softmax": rows.generate_softmax,
    "norm": rows.generate_norm,
    "argsort": sorting.generate_argsort,
    "pool": windows.generate_pool,
    "conv": conv.generate_conv,
    "matmul": matmul.generate_matmul,
    "attention": attention.generate_attention,
}


class CpuPolicy(Policy):
    def stores(self, node: Node) -> bool:
        """Bytes are the least that can pass from one kernel to another."""
        return super().stores(node) or (node.op == "cast" and node.dtype in BYTES and node.inputs[0].dtype == FLOAT32)

    def reads(self, anchor: Node, position: int, operand: Expr) -> bool:
        """Any view will do. A prologue is taken where each element is read once."""
        if anchor.op in opset.ROW_OPS or anchor.op == "scatter":
            return True
        # The copy that a refusal asks for usually ends up in the epilogue of the kernel before.
        deep_image = anchor.op == "conv" and anchor.inputs[0].shape[-1] >= conv.FEW_CHANNELS
        if position == 0 and (anchor.op == "matmul" or deep_image):
            return matmul.has_whole_rows(anchor.inputs[0], operand)
        return not operand.args

    def writes(self, anchor: Node, writes: list[Write]) -> bool:
        """A large product's epilogue would scatter single elements, where a map transposes whole blocks."""
        if anchor.op not in ("conv", "matmul") or now(anchor.size) < _LARGE_RESULT or anchor.shape[-1] < 8:
            return True
        return all(not place.layout.dims or place.layout.dims[-1][1] == 1 for place, _ in writes)


class CompiledStep(NamedTuple):
    """`numbers` gives its tasks, its scratch bytes, and each parameter or, for an address, its offset."""

    routine: jit.Routine
    numbers: Callable[[], Sequence[int]]
    fixups: Sequence[tuple[int, Parameter]]  # The parameters that are more than a number.

    @staticmethod
    def of(step: Step) -> "CompiledStep":
        parameters = step.parameters
        numbers = [p if isinstance(p, int) else p.offset if isinstance(p, Address) else 0 for p in parameters]
        fixups = [(position, p) for position, p in enumerate(parameters) if not isinstance(p, int)]
        return CompiledStep(jit.load(step), reader([step.tasks, step.scratch_bytes, *numbers]), fixups)


class Compiled(NamedTuple):
    """The steps' addresses count slots: the kernel's `buffers_of`, then one for each of `workspace_bytes`."""

    steps: list[CompiledStep]
    workspace_bytes: list[int]


@lru_cache(_KEPT_KERNELS)
def _shelf(signature: Hashable) -> Variants[Compiled]:
    """Where the code for a signature is kept. A size that varies belongs to one plan, and so then does the shelf."""
    return Variants()


def buffers_of(kernel: Kernel) -> list[Buffer]:
    return list(dict.fromkeys([*kernel.reads(), *(write.place.buffer for write in kernel.writes)]))


def _exact(value: Hashable) -> Hashable:
    """repr tells 0.0 from -0.0, but not the sizes of one plan from those of another."""
    return value if varies(value) else repr(value)


def _signature(kernel: Kernel, buffers: list[Buffer], machine: Machine) -> Hashable:
    """Everything that a generator may look at."""
    numbers = {expr: number for number, expr in enumerate(kernel.expressions())}
    expressions = tuple(
        (
            (expr.op, expr.dtype, tuple(numbers[arg] for arg in expr.args), _exact(expr.value)),
            expr.place and (buffers.index(expr.place.buffer), expr.place.layout, expr.args and expr.source),
        )
        for expr in numbers
    )
    writes = tuple((buffers.index(place.buffer), place.layout, numbers[value]) for place, value in kernel.writes)
    operands = tuple(numbers[operand] for operand in kernel.operands)
    storage = tuple((buffer.role == "state", buffer.dtype, buffer.size) for buffer in buffers)
    node, anchor = kernel.anchor, None
    if node is not None:
        inputs = tuple((source.shape, source.dtype, isinstance(source, Constant)) for source in node.inputs)
        form = format_of(node.inputs[1], machine.isa) if node.op == "matmul" else None
        anchor = (
            node.op,
            tuple((name, _exact(value)) for name, value in node.attrs.items()),
            inputs,
            form,
            node.source if node.op == "scatter" else "",
        )
    return machine, kernel.size, anchor, expressions, writes, operands, storage


class Compiler:
    """The code of one kernel."""

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel, self.buffers, self._machine = kernel, buffers_of(kernel), machine
        self._shelf = _shelf(_signature(kernel, self.buffers, machine))

    def for_present_sizes(self) -> Compiled:
        return self._shelf.get(self._compile)

    def _compile(self) -> Compiled:
        build = Build(self.kernel, self.buffers, self._machine)
        GENERATORS[self.kernel.op](build)
        workspaces = build.buffers[len(self.buffers) :]
        return Compiled(list(map(CompiledStep.of, build.steps)), [buffer.nbytes for buffer in workspaces])
