"""Bringing an exported graph to functional ops that the table has."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from devfw.frontends.table import TABLE


def named_arguments(node: torch.fx.Node) -> dict[str, Any]:
    """Every argument of an op's call in the order of its schema, with defaults filled in."""
    return {
        parameter.name: node.args[position]
        if position < len(node.args)
        else node.kwargs.get(parameter.name, parameter.default_value)
        for position, parameter in enumerate(node.target._schema.arguments)
    }


def tensors_of(node: torch.fx.Node) -> list[torch.Tensor]:
    return [value for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def is_check(target: object) -> bool:
    """Whether an op only asserts what export has proved, or something about data, which a graph cannot report."""
    return str(target).startswith(("aten._assert_tensor_metadata.", "aten._assert_async.", "aten.sym_constrain_range"))


def out_of_place_name(target: object) -> str:
    """The name of an op, or for one like `aten.add_.Tensor`, the name of `aten.add.Tensor`."""
    return str(target).replace("_.", ".") if target._schema.is_mutable else str(target)  # type: ignore[attr-defined]


def _changes_statistics(node: torch.fx.Node) -> bool:
    """Batch norm's schema does not say that it writes."""
    return node.target is torch.ops.aten.batch_norm.default and named_arguments(node)["training"]


def _needs_tracing_again(graph: torch.fx.Graph) -> bool:
    """False if the table has every op, and nothing can see the old value of a tensor that is changed in place."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    last_use: dict[StorageWeakRef, int] = defaultdict(int)
    for node in graph.nodes:
        storages = [storage_of(tensor) for tensor in tensors_of(node)]
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return True
        if isinstance(node.target, torch._ops.OpOverload) and not is_check(node.target):
            if out_of_place_name(node.target) not in TABLE or _changes_statistics(node):
                return True
            if node.target._schema.is_mutable:
                simple = torch.Tag.pointwise in node.target.tags and not any(node.kwargs.values())
                if not simple or last_use[storages[0]] > order[node]:
                    return True
        until = len(order) if node.op == "placeholder" else max((order[user] for user in node.users), default=0)
        for storage in storages:
            last_use[storage] = max(last_use[storage], until)
    return False


@functools.cache
def decompositions() -> dict[Any, Any]:
    """torch's own way to core ATen, except for the ops that the table has whole."""
    table = torch.export.default_decompositions().materialize()
    kept = {name for name in TABLE if name != "aten.batch_norm.default"}
    return {op: rule for op, rule in table.items() if str(op) not in kept}


@contextlib.contextmanager
def quiet_torch() -> Iterator[None]:
    """Export trips over torch's own deprecations, about which a user can do nothing."""
    with warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning):
            warnings.filterwarnings("ignore", category=category, module=r"torch\.|copyreg")
        yield


def plain_custom_ops() -> Any:
    """A context in which a custom op that writes to its arguments is traced as giving new values for them."""
    return inductor_config.patch(enable_auto_functionalized_v2=False)


def functional(exported: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A second trace takes longer than the export did, so a graph that can do without it is left as it is."""
    if not _needs_tracing_again(exported.graph):
        return exported
    with quiet_torch(), plain_custom_ops():
        return exported.run_decompositions(dict(decompositions()))
