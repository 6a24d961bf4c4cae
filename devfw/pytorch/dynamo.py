"""The backend behind `torch.compile(module, backend="devfw")`.

Dynamo finds the graphs and guards them. AOTAutograd makes each one functional, and restores its mutations and aliases
around our call. What is left here is to turn weights, which arrive as arguments, into constants that are never stale.
"""

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from devfw.backends import config
from devfw.errors import ConfigError, Unsupported
from devfw.ir.dtypes import FLOAT64
from devfw.program import Argument, Method, Program, Ref, Spec, Tree, WeightRef
from devfw.program.quantize import checked_weights, quantize
from devfw.program.walk import without_dead_calls
from devfw.pytorch import private
from devfw.pytorch.calls import CallWriter
from devfw.pytorch.device.compiled import RecordedGraph
from devfw.pytorch.device.storage import is_ours, queue_of
from devfw.pytorch.functional import decompositions
from devfw.pytorch.private import pytree
from devfw.pytorch.program import traced_value, warn_of_training
from devfw.pytorch.signature import is_variable
from devfw.pytorch.sizes import InputSizes, Sizes
from devfw.pytorch.values import snapshot, tensor_from
from devfw.pytorch.views import Views
from devfw.pytorch.weights import WatchedWeight, named_by_content
from devfw.runtime import Model, fallbacks
from devfw.runtime.placement import Placement, Request

_CHANGES_OF_A_CONSTANT = 2  # A weight that changes more often is cheaper as an input than as a cause to compile again.

_placements: weakref.WeakValueDictionary[Hashable, Placement] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _Settings:
    request: Request
    weights: str | None
    frozen: bool

    @staticmethod
    def of(options: Mapping[str, Any]) -> "_Settings":
        own = dict(options)
        weights, frozen = checked_weights(own.pop("weights", None)), bool(own.pop("frozen", False))
        device, precision, strict = (own.pop(key, None) for key in ("device", "precision", "strict"))
        return _Settings(Request(device, precision, strict, {**own.pop("options", {}), **own}), weights, frozen)

    def placement(self) -> Placement:
        """The very same one for all graphs that are placed alike, so that they share their weights on the device."""
        new = self.request.place()
        return _placements.setdefault((new.site.target, new.precision, new.strict, repr(new.tables)), new)


def backend(
    graph: torch.fx.GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """`options` holds `frozen`, the keywords that `devfw.compile` has for a Program, and the chosen backend's own."""
    settings = _Settings.of(options or {})
    if (device := next(filter(is_ours, _devices(graph)), None)) is not None:
        return _on_torch_device(graph, examples, device, settings)
    if _needs_gradients(graph):
        reason = "gradients are needed. Call the model under torch.no_grad(), or move it to devfw.torch_device()"
        return _InTorch(graph, reason, settings.request.strict)

    def compile_functional(functional: torch.fx.GraphModule, _examples: Sequence[Any]) -> Callable[..., Any]:
        warn_of_training(functional)
        views = Views(functional)
        return private.takes_one_list(views.around(_CompiledGraph(views.core, private.steady_inputs(), settings)))

    with torch.no_grad():
        return private.through_aot_autograd(graph, examples, compile_functional, decompositions())


def _devices(graph: torch.fx.GraphModule) -> list[torch.device]:
    values = pytree.tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    return [value.device for value in values if isinstance(value, torch.Tensor)]


def _on_torch_device(
    graph: torch.fx.GraphModule, examples: Sequence[Any], device: torch.device, settings: _Settings
) -> Callable[..., Any]:
    request = settings.request
    if settings.weights or request.options or request.precision not in (None, "native"):
        raise ConfigError(
            f"tensors on {device} are computed in their own types, with the options of devfw.torch_device. "
            "For halves, use torch.autocast."
        )

    def compile_graph(functional: torch.fx.GraphModule, _examples: Sequence[Any]) -> Callable[..., Any]:
        return private.takes_one_list(RecordedGraph(functional, queue_of(device), bool(request.strict)))

    return private.with_backward(graph, examples, compile_graph)


def _needs_gradients(graph: torch.fx.GraphModule) -> bool:
    """Whether the graph records history for a backward pass."""
    computed = (node.meta.get("example_value") for node in graph.graph.nodes if node.op != "placeholder")
    values = pytree.tree_leaves(list(computed))
    return any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in values)


class _InTorch:
    """Runs a graph in eager PyTorch and says why, or under `strict` refuses to."""

    def __init__(self, graph: torch.fx.GraphModule, reason: str, strict: bool | None) -> None:
        self._graph, self._reason, self._strict = graph, reason, strict
        self._has_warned = False

    def __call__(self, *args: Any) -> Any:
        if not self._has_warned:
            if config.current().strict if self._strict is None else self._strict:
                raise Unsupported(f"a graph cannot run in devfw, and strict is set: {self._reason}.")
            fallbacks.warn(f"a graph runs in eager PyTorch: {self._reason}.")
            self._has_warned = True
        return self._graph(*args)


def _is_wrapped_float(value: Any) -> bool:
    """Dynamo passes a Python float that varies as a float64 tensor, which many GPUs could not compute with."""
    return isinstance(value, torch.Tensor) and value.ndim == 0 and value.dtype == torch.float64


def _program(graph: torch.fx.GraphModule, weights: Mapping[int, WatchedWeight], packing: str | None) -> Program:
    """The graph with the arguments at these positions as weights. Its method gives a flat list."""
    traced = [traced_value(node) for node in graph.graph.find_nodes(op="placeholder")]
    inputs = {f"in{position}": value for position, value in enumerate(traced) if position not in weights}
    constants: dict[str, torch.Tensor] = {}
    writer, sizes = CallWriter(len(inputs), constants), Sizes({}, {})
    InputSizes(writer, list(inputs.values()), list(inputs))
    bound: list[Argument] = []
    specs: list[Spec] = []
    for position, value in enumerate(traced):
        name, given = f"in{position}", Ref(len(specs))
        if position in weights:
            bound.append(WeightRef(weights[position].snapshot.name))
        elif _is_wrapped_float(value):
            bound.append(writer.call("aten.scalar_tensor.default", given, FLOAT64))
            specs.append(Spec(name, FLOAT64, (), scalar=True))
        else:
            bound.append(given)
            specs.append(sizes.spec(name, value))
    returned = [traced_value(value) for value in graph.graph.output_node().args[0]]
    results = tuple(itertools.compress(writer.write(graph, bound), map(is_variable, returned)))
    leaves = tuple(Tree("leaf") if is_variable(value) else Tree("constant", value=value) for value in returned)
    method = Method(
        "forward",
        inputs=tuple(specs),
        outputs=tuple(sizes.spec(f"out{index}", value) for index, value in enumerate(filter(is_variable, returned))),
        parameters=Tree("dict", (Tree("leaf"),) * len(specs), tuple(inputs)),
        returns=Tree("list", leaves),
        calls=without_dead_calls(writer.calls, results),
        results=results,
    )
    arrays = {weight.snapshot.name: weight.snapshot.value for weight in weights.values()}
    program = Program({"forward": method}, arrays | {name: snapshot(tensor) for name, tensor in constants.items()})
    return named_by_content(quantize(program, packing), arrays)


@dataclass
class _Instance:
    """A graph compiled with one module's weights. `owners` forget the instance when one of those tensors dies."""

    model: Model
    weights: Mapping[int, WatchedWeight]
    owners: Sequence[object]


class _CompiledGraph:
    """Dynamo reuses one graph for all modules of a kind, so each set of weights has an instance of its own."""

    def __init__(self, graph: torch.fx.GraphModule, weights: Collection[int], settings: _Settings) -> None:
        self._graph, self._settings = graph, settings
        self._weight_positions = sorted(weights)
        self._layouts = [_layout(traced_value(value)) for value in graph.graph.output_node().args[0]]
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._changes: Counter[int] = Counter()
        self._in_torch: _InTorch | None = None
        self._lock = threading.Lock()

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        with self._lock:
            instance = None if self._in_torch else self._current(args)
        if instance is None:
            return self._in_torch(*args)  # type: ignore[misc, no-any-return]
        outputs = instance.model(*(value for position, value in enumerate(args) if position not in instance.weights))
        return [restore(output) for restore, output in zip(self._layouts, outputs, strict=True)]

    def _current(self, args: Sequence[Any]) -> _Instance | None:
        key = tuple(id(args[position]) for position in self._weight_positions)
        if instance := self._instances.get(key):
            changed = [position for position, weight in instance.weights.items() if not weight.matches(args[position])]
            if not changed:
                return instance
            self._changes.update(changed)
            del self._instances[key], instance
        settings = self._settings
        steady = [position for position in self._weight_positions if self._changes[position] <= _CHANGES_OF_A_CONSTANT]
        try:
            weights = {position: WatchedWeight(args[position], settings.frozen) for position in steady}
            program = _program(self._graph, weights, settings.weights)
        except Unsupported as error:
            self._in_torch = _InTorch(self._graph, str(error), settings.request.strict)
            return None
        instances = self._instances
        owners = [
            weakref.ref(args[position], lambda _: instances.pop(key, None)) for position in self._weight_positions
        ]
        instances[key] = instance = _Instance(Model(program, settings.placement()), weights, owners)
        return instance


def _layout(traced: Any) -> Callable[[Any], Any]:
    """What gives an output the device and the strides that it has in eager PyTorch, on which later code may rely."""
    if not isinstance(traced, torch.Tensor):
        return lambda output: output
    device, strides = traced.device, [getattr(getattr(step, "node", None), "hint", step) for step in traced.stride()]
    order = sorted(range(traced.ndim), key=lambda axis: -strides[axis]) if all(strides) else list(range(traced.ndim))
    inverse = [order.index(axis) for axis in range(traced.ndim)]
    is_row_major = order == sorted(order)

    def restore(output: Any) -> torch.Tensor:
        tensor = tensor_from(output) if isinstance(output, np.ndarray) else output
        return (tensor if is_row_major else tensor.permute(order).contiguous().permute(inverse)).to(device)

    return restore
