"""Making a Program from exported methods."""

import itertools
import warnings
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from devfw.errors import Unsupported
from devfw.ir.dtypes import Array
from devfw.lowering.aten.generator import KEY_WORDS
from devfw.program import Argument, Method, Program, Ref, StateRef, WeightRef, walk
from devfw.pytorch import private
from devfw.pytorch.calls import ROOT, CallWriter, draws_random_numbers
from devfw.pytorch.functional import functional, identity, named_arguments
from devfw.pytorch.signature import is_variable, leaf_names, parameters_of, tree_of
from devfw.pytorch.sizes import InputSizes, Sizes
from devfw.pytorch.trace import LENT, Trace
from devfw.pytorch.values import snapshot


def _stored_tensor(exported: ExportedProgram, target: str) -> torch.Tensor:
    tensor = exported.constants[target] if target in exported.constants else exported.state_dict[target]
    if not isinstance(tensor, torch.Tensor):
        raise Unsupported(f"{target} is a {type(tensor).__name__}, but a program holds only tensors")
    return tensor


def _changed_tensors(exported: ExportedProgram) -> Iterator[torch.Tensor]:
    for output in exported.graph_signature.output_specs:
        if output.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            yield _stored_tensor(exported, output.target)


class _Tensors:
    """The tensors that the methods share, each under one name. One that any method changes is state."""

    def __init__(self, methods: Mapping[str, ExportedProgram]) -> None:
        self._changed = {identity(tensor) for exported in methods.values() for tensor in _changed_tensors(exported)}
        self._references: dict[Hashable, WeightRef | StateRef] = {}
        self.by_name: dict[str, torch.Tensor] = {}

    def reference(self, exported: ExportedProgram, target: str) -> WeightRef | StateRef:
        """A generator becomes a key, which is state: the words that it would draw next."""
        key: Hashable
        if isinstance(generator := exported.constants.get(target), torch.Generator):
            tensor = torch.empty(KEY_WORDS, dtype=torch.int32, device=generator.device)
            tensor.random_(generator=generator.clone_state())
            self._changed.add(key := id(generator))
        else:
            key = identity(tensor := _stored_tensor(exported, target))
        if key not in self._references:
            plain = target.removeprefix(f"{ROOT}.").removeprefix(LENT).replace("/", ".")
            candidates = itertools.chain([plain], (f"{plain}_{count}" for count in itertools.count(1)))
            name = next(candidate for candidate in candidates if candidate not in self.by_name)
            self.by_name[name] = tensor
            self._references[key] = StateRef(name) if key in self._changed else WeightRef(name)
        return self._references[key]


def traced_value(value: Any) -> Any:
    return value.meta.get("val") if isinstance(value, torch.fx.Node) else value


def _method(
    name: str, trace: Trace, exported: ExportedProgram, tensors: _Tensors, minimums: Mapping[str, int]
) -> Method:
    """`exported` is the functional form of `trace`."""
    signature, sizes = exported.graph_signature, Sizes(exported.range_constraints, minimums, trace.pinned)
    bound: list[Argument] = []
    given: list[Any] = []
    by_name: dict[str, Any] = {}
    numbers = itertools.count()
    for spec, node in zip(signature.input_specs, exported.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind == InputKind.USER_INPUT:
            given.append(spec.arg.value if isinstance(spec.arg, ConstantArgument) else traced_value(node))
            bound.append(Ref(next(numbers)) if is_variable(given[-1]) else given[-1])
            by_name[node.name] = bound[-1]
        else:
            bound.append(None if spec.target is None else tensors.reference(exported, spec.target))
    parameters, inputs = parameters_of(exported, given), list(filter(is_variable, given))
    input_names = list(leaf_names(parameters))

    writer = CallWriter(len(inputs), tensors.by_name)
    InputSizes(writer, inputs, input_names).write_checks(trace.branches, trace.guards, trace.harmless)
    written = writer.write(exported.graph_module, bound)
    returned, results, updates, changes = [], [], {}, {}
    for spec, value, result in zip(signature.output_specs, exported.graph.output_node().args[0], written, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            returned.append(spec.arg.value if isinstance(spec.arg, ConstantArgument) else traced_value(value))
            results += [result] if is_variable(returned[-1]) else []
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            target = by_name[spec.target]
            changes[target.id] = _fitted(writer, result, traced_value(value), target, inputs[target.id])
        elif spec.target is not None:
            state, first = tensors.reference(exported, spec.target), _stored_tensor(exported, spec.target)
            updates[state.name] = _fitted(writer, result, traced_value(value), state, first)
    for spec, key in zip(signature.input_specs, bound, strict=True):
        if isinstance(key, StateRef) and isinstance(exported.constants.get(spec.target), torch.Generator):
            updates[key.name] = writer.call("aten.add.Scalar", key, 1)
    results += changes.values()
    returns = tree_of(exported.call_spec.out_spec, iter(returned))
    output_names = [path if path[:1].isalpha() else f"out{index}" for index, path in enumerate(leaf_names(returns))]
    return Method(
        name,
        inputs=tuple(map(sizes.spec, input_names, inputs)),
        outputs=tuple(map(sizes.spec, output_names, filter(is_variable, returned))),
        parameters=parameters,
        returns=returns,
        calls=walk.without_dead_calls(writer.calls, (*results, *updates.values())),
        results=tuple(results),
        updates=updates,
        changed_inputs=tuple(changes),
        declaration=trace.declaration,
    )


def _fitted(
    writer: CallWriter, result: Argument, traced: torch.Tensor, target: Argument, old: torch.Tensor
) -> Argument:
    """torch leaves the cast and the broadcast of a final `copy_` to whoever writes the value back."""
    if traced.dtype == old.dtype and tuple(map(str, traced.shape)) == tuple(map(str, old.shape)):
        return result
    return writer.call("aten.copy.default", target, result, False)


def warn_of_training(traced: torch.fx.GraphModule) -> None:
    found = set()
    graphs = [module.graph for module in traced.modules() if isinstance(module, torch.fx.GraphModule)]
    for node in itertools.chain.from_iterable(graph.nodes for graph in graphs):
        if isinstance(node.target, private.OpOverload):
            named = named_arguments(node)
            if not {"train", "dropout_p"}.isdisjoint(named) and draws_random_numbers(node):
                found.add("dropout")
            if named.get("training") and named.get("running_mean") is not None:
                found.add("batch norm")
    if found:
        warnings.warn(
            f"the model has {' and '.join(sorted(found))} in training mode, and devfw is for inference. "
            "Call .eval() on it first.",
            stacklevel=5,
        )


def program_of(traces: Mapping[str, Trace], minimums: Mapping[str, int]) -> Program:
    for trace in traces.values():
        warn_of_training(trace.exported.graph_module)
    methods = {name: functional(trace.exported) for name, trace in traces.items()}
    tensors = _Tensors(methods)
    written = {name: _method(name, traces[name], exported, tensors, minimums) for name, exported in methods.items()}
    used: list[Argument] = []
    for method in written.values():
        used += walk.leaves(walk.body(method))
        used += map(StateRef, method.updates)

    def copies(kind: type[WeightRef | StateRef]) -> dict[str, Array]:
        names = {reference.name for reference in used if isinstance(reference, kind)}
        return {name: snapshot(tensor) for name, tensor in tensors.by_name.items() if name in names}

    return Program(written, copies(WeightRef), copies(StateRef))
