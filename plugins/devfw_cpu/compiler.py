"""From a fused kernel to machine code and its parameters. Kernels that differ only in their buffers share both."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

from devfw.ir import Constant, Node, opset
from devfw.ir.dtypes import DType
from devfw.kit import Buffer, Expr, Kernel, Policy, Write
from devfw_cpu.codegen import jit
from devfw_cpu.host import Machine
from devfw_cpu.kernels import attention, conv, maps, matmul, rows, sorting, windows
from devfw_cpu.kernels.panels import format_of
from devfw_cpu.kernels.step import Build, Parameter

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
        if anchor.op not in ("conv", "matmul") or anchor.size < _LARGE_RESULT or anchor.shape[-1] < 8:
            return True
        return all(not place.layout.dims or place.layout.dims[-1][1] == 1 for place, _ in writes)


class CompiledStep(NamedTuple):
    routine: jit.Routine
    parameters: list[Parameter]
    tasks: int
    scratch_bytes: int


class Compiled(NamedTuple):
    """The steps' addresses count slots: the kernel's `buffers_of`, then one for each of `workspaces`."""

    steps: list[CompiledStep]
    workspaces: list[tuple[DType, int]]


@lru_cache(_KEPT_KERNELS)
def _shelf(signature: Hashable) -> list[Compiled]:
    """Where the code for a signature is kept, once there is some."""
    return []


def buffers_of(kernel: Kernel) -> list[Buffer]:
    return list(dict.fromkeys([*kernel.reads(), *(write.place.buffer for write in kernel.writes)]))


def _signature(kernel: Kernel, buffers: list[Buffer], machine: Machine) -> Hashable:
    """Everything that a generator may look at."""
    numbers = {expr: number for number, expr in enumerate(kernel.expressions())}
    expressions = tuple(
        (
            (expr.op, expr.dtype, tuple(numbers[arg] for arg in expr.args), repr(expr.value)),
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
        anchor = (node.op, repr(node.attrs), inputs, form, node.source if node.op == "scatter" else "")
    return machine, kernel.size, anchor, expressions, writes, operands, storage


def compile_kernel(kernel: Kernel, machine: Machine) -> Compiled:
    buffers = buffers_of(kernel)
    shelf = _shelf(_signature(kernel, buffers, machine))
    if not shelf:
        build = Build(kernel, buffers, machine)
        GENERATORS[kernel.op](build)
        steps = [CompiledStep(jit.load(step), step.parameters, step.tasks, step.scratch_bytes) for step in build.steps]
        shelf.append(Compiled(steps, [(buffer.dtype, buffer.size) for buffer in build.buffers[len(buffers) :]]))
    return shelf[0]
