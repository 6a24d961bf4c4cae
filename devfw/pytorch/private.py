"""Every use of a name that torch keeps private, and may change in any release.

torch's compiler takes seconds to import, so each function brings in the part that it needs.
"""

import contextlib
import logging
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "pytree"]

_BOOKKEEPING = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"}


def schema(op: Any) -> Any:
    return op._schema


def has_kernel(op: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel(op.name()))


def tables_of(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps its buffers, those that are None too, and its children."""
    return [table for table in (module._buffers, module._modules) if isinstance(table, dict)]


def is_bookkeeping(name: object) -> bool:
    """Whether an attribute of a module is torch's own."""
    return name in _BOOKKEEPING


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill their stretch of memory once, in any order of the axes."""
    return bool(torch._prims_common.is_non_overlapping_and_dense_or_false(tensor))


def version(tensor: torch.Tensor) -> int | None:
    """How many writes torch has counted. It counts none for a tensor that was made in inference mode."""
    return None if tensor.is_inference() else int(tensor._version)


def map_with_shapes(function: Callable[..., Any], examples: Any, *dynamic_shapes: Any) -> Any:
    """`function(example, its entry in dynamic_shapes)` for each example, matched as export matches them."""
    from torch.export.dynamic_shapes import _tree_map_with_path

    return _tree_map_with_path(lambda _, *pair: function(*pair), examples, *dynamic_shapes, tree_name="inputs")


def data_errors() -> tuple[type[Exception], ...]:
    """What a trace raises when Python asks for the value of a tensor."""
    from torch._subclasses.fake_tensor import DataDependentOutputException
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode, DataDependentOutputException


@contextlib.contextmanager
def unlogged_failures() -> Iterator[None]:
    """torch logs a whole traceback for an op that fails in a trace, and then raises the error as well."""
    with (
        mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
        mock.patch.object(logging.getLogger("torch.fx.experimental.symbolic_shapes"), "disabled", True),
    ):
        yield


def pooling_of_any_size() -> contextlib.AbstractContextManager[Any]:
    """torch 2.11 branches on the remainder of a size by a pooling's stride, and so guards on that."""
    return mock.patch("torch._meta_registrations.div_rtn", operator.floordiv, create=True)


def saved_guards(exported: Any, arguments: Mapping[str, Any]) -> Iterator[Any]:
    """The value of each guard for these traced arguments. A .pt2, which is trusted as code, has them only as Python."""
    names = {"L": arguments, "math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min}
    for source in exported._guards_code:
        with contextlib.suppress(LookupError, AttributeError, NameError):  # It names an input in another way.
            yield eval(source, names)


def user_error() -> type[Exception]:
    """What export raises for a `dynamic_shapes` that the model contradicts."""
    return torch._dynamo.exc.UserError  # type: ignore[no-any-return]


def sizes_of_one_stay_dynamic() -> contextlib.AbstractContextManager[None]:
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[no-any-return]


@contextlib.contextmanager
def traced_as(ops: Iterable[Any], function: Callable[..., Any]) -> Iterator[None]:
    """Let `function` stand in for the way in which tracing takes these composite ops apart."""
    from torch._decomp import decomposition_table  # What gives a fake tensor its shape, when the op is kept whole.

    keys = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)
    with contextlib.ExitStack() as stack:
        for op in ops:
            stack.callback(op._dispatch_cache.clear)
            own = {key: op.py_kernels[key] for key in keys if key in op.py_kernels}
            stack.callback(op.py_kernels.update, own)
            stack.callback(op.py_kernels.pop, keys[0])  # Where torch has it in C++ alone, there was none.
            op.py_kernels.update(dict.fromkeys([keys[0], *own], function))
            op._dispatch_cache.clear()
            if op in decomposition_table:
                stack.callback(decomposition_table.update, {op: decomposition_table[op]})
                decomposition_table[op] = function
        yield


@contextlib.contextmanager
def plain_custom_ops() -> Iterator[None]:
    """Trace a custom op that writes to its arguments as giving new values for them, and not for their bases."""
    from torch._export import config as export_config
    from torch._inductor import config as inductor_config

    with (
        inductor_config.patch(enable_auto_functionalized_v2=False),
        export_config.patch(enable_auto_functionalized_v2_for_export=False),
    ):
        yield


def through_aot_autograd(
    graph: torch.fx.GraphModule, examples: Sequence[Any], compiler: Callable[..., Any], rules: Mapping[Any, Any]
) -> Callable[..., Any]:
    """Hand `compiler` a functional graph. Like export, take apart only the composite ops that have one of `rules`."""
    from torch._dynamo.backends.common import aot_autograd
    from torch.export import exported_program

    composite, others = exported_program._split_decomp_table_to_cia_and_python_decomp(dict(rules))
    with exported_program._override_composite_implicit_decomp(composite), plain_custom_ops():
        return aot_autograd(fw_compiler=compiler, decompositions=others)(graph, examples)  # type: ignore[no-any-return]


def steady_inputs() -> set[int]:
    """For such a compiler: the positions of the parameters and buffers that its graph does not change."""
    facts = torch._guards.TracingContext.get().fw_metadata
    return {*facts.static_input_indices} - {*facts.mutated_inp_runtime_indices}


class TakesOneList:
    """A compiled graph to which AOTAutograd passes the arguments as one list."""

    _boxed_call = True

    def __init__(self, run: Callable[[list[Any]], Sequence[Any]]) -> None:
        self._run = run

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        return self._run(args)
