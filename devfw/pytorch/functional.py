"""Bringing an exported graph to functional ops that the table has."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from devfw.errors import Unsupported
from devfw.lowering.table import TABLE
from devfw.pytorch import private
from devfw.pytorch.private import pytree
from devfw.pytorch.values import TYPES_BY_NUMBER


def _default(parameter: Any) -> Any:
    """A schema gives a type by its number."""
    is_type = isinstance(parameter.default_value, int) and "ScalarType" in str(parameter.real_type)
    return TYPES_BY_NUMBER[parameter.default_value] if is_type else parameter.default_value


def bound_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of an op's call in the order of its schema, with defaults filled in."""
    return {
        parameter.name: args[position] if position < len(args) else kwargs.get(parameter.name, _default(parameter))
        for position, parameter in enumerate(private.schema(op).arguments)
    }


def named_arguments(node: torch.fx.Node) -> dict[str, Any]:
    return bound_arguments(node.target, node.args, node.kwargs)


def tensors_of(node: torch.fx.Node) -> list[torch.Tensor]:
    return [value for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    if tensor.layout != torch.strided:
        raise Unsupported("sparse tensors are not supported: convert them with .to_dense()")
    return StorageWeakRef(tensor.untyped_storage())


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied weights."""
    if tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def is_check(target: object) -> bool:
    """Whether an op only asserts what export has proved, or something about data, which a graph cannot report."""
    return str(target).startswith(("aten._assert_tensor_metadata.", "aten._assert_async.", "aten.sym_constrain_range"))


def table_name(target: Any) -> str:
    """The name of an op. `aten.add_.Tensor` has that of `aten.add.Tensor`, and a view's copy that of the view."""
    if torch.Tag.view_copy in target.tags and str(target).replace("_copy.", ".") in TABLE:
        return str(target).replace("_copy.", ".")
    return (
        str(target).replace("_.", ".")
        if private.schema(target).is_mutable and target.namespace == "aten"
        else str(target)
    )


def _hides_its_effect(node: torch.fx.Node) -> bool:
    """No schema says that batch norm writes in training, or that a strided view reads its input's whole storage."""
    if node.target is torch.ops.aten.batch_norm.default:
        return bool(named_arguments(node)["training"])
    return "as_strided" in str(node.target)


def inlined_body(node: torch.fx.Node) -> tuple[torch.fx.GraphModule, tuple[Any, ...]] | None:
    """The graph and operands of a `no_grad` block or a disabled `autocast` block, neither of which changes a value."""
    name = getattr(node.target, "__name__", "")
    if name == "wrap_with_set_grad_enabled" or (name == "wrap_with_autocast" and not node.args[2]):
        body, *operands = node.args[1 if name == "wrap_with_set_grad_enabled" else 4 :]
        return getattr(node.graph.owning_module, body.target), tuple(operands)
    return None


def _only_overwrites_first_argument(op: Any) -> bool:
    """Whether an in-place op is its out-of-place twin, with the result put into the first argument."""
    _, packet, overload = table_name(op).split(".")
    twin = getattr(getattr(torch.ops.aten, packet), overload)
    same = [parameter.name for parameter in private.schema(op).arguments] == [
        p.name for p in private.schema(twin).arguments
    ]
    return same and twin is not op and (torch.Tag.inplace_view not in op.tags or packet == "detach")


def _needs_tracing_again(graph: torch.fx.Graph) -> bool:
    """False if the table has every op, and nothing can see the old value of a tensor that is changed in place."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    last_use: dict[StorageWeakRef, int] = defaultdict(int)
    for node in graph.nodes:
        storages = [storage_of(tensor) for tensor in tensors_of(node)]
        if isinstance(node.target, private.HigherOrderOperator):
            block = inlined_body(node)
            if block is None or _needs_tracing_again(block[0].graph):
                return True
        elif isinstance(node.target, private.OpOverload) and not is_check(node.target):
            if table_name(node.target) not in TABLE or _hides_its_effect(node):
                return True
            if (
                private.schema(node.target).is_mutable
                and not (
                    _only_overwrites_first_argument(node.target)
                    # A graph loaded from a .pt2 has forgotten which of its tensors share memory.
                    and storages[:1] == [storage_of(tensor) for tensor in tensors_of(node.args[0])]
                    and last_use[storages[0]] <= order[node]
                )
            ):
                return True
        until = len(order) if node.op == "placeholder" else max((order[user] for user in node.users), default=0)
        for storage in storages:
            last_use[storage] = max(last_use[storage], until)
    return False


@functools.cache
def decompositions() -> dict[Any, Any]:
    """torch's own way to core ATen, except for the ops that the table has whole."""
    table = torch.export.default_decompositions().materialize()
    kept = {name for name in TABLE if name != "aten.batch_norm.default"}  # In training it writes, and does not say so.
    return {op: rule for op, rule in table.items() if str(op) not in kept}


@contextlib.contextmanager
def quiet_torch() -> Iterator[None]:
    """Trace without stack traces, which cost time, and without warnings of torch's own use of deprecated calls."""
    before = getattr(torch.fx.config, "do_not_emit_stack_traces", False)
    torch.fx.config.do_not_emit_stack_traces = True
    try:
        with warnings.catch_warnings():
            for category in (DeprecationWarning, FutureWarning):
                warnings.filterwarnings("ignore", category=category, module=r"torch\.|copyreg")
            yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = before


def functional(exported: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A second trace takes longer than the export did, so a graph that can do without it is left as it is."""
    casts_unseen = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    if not casts_unseen and not _needs_tracing_again(exported.graph):
        return exported
    with quiet_torch(), private.plain_custom_ops():
        return exported.run_decompositions(dict(decompositions()))
