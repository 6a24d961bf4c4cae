"""Running ExecuTorch's exporter on a case, and recording eager PyTorch's answers. It works from release 0.4 on."""

import copy
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from unittest import mock

import numpy as np
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.passes import MemoryPlanningPass
from torch import nn

RELEASE = tuple(map(int, version("executorch").split(".")[:2]))

if RELEASE >= (0, 7):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
else:
    from torch.ao.quantization.quantize_pt2e import convert_pt2e, prepare_pt2e
if RELEASE >= (0, 6):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
else:
    from torch.ao.quantization.quantizer import xnnpack_quantizer


@dataclass
class Case:
    name: str
    model: Callable  # () -> Module, or {method: Module}
    calls: Callable  # () -> [inputs, or (method, inputs)], run in order on one loaded program
    lowering: str  # portable, xnnpack or vulkan
    note: str = ""
    tolerance: float = 1e-4
    dtype: torch.dtype | None = None
    dynamic: tuple | None = None
    quantize: Callable | None = None  # (module, inputs) -> module
    constants: dict | None = None
    initialized: list | None = None  # The buffers whose first value is stored.
    external: bool = False
    device: bytes | None = None
    rewrite: tuple | None = None  # A module of the same shapes to export instead, and a function that edits its graph.
    vulkan: dict = field(default_factory=dict)
    planning: dict = field(default_factory=dict)
    backend_config: dict = field(default_factory=dict)


def one(*shapes):
    return lambda: [tuple(torch.randn(shape) for shape in shapes)]


def ids(vocabulary, length):
    return lambda: [(torch.randint(0, vocabulary, (1, length)),)]


def pt2e(make_quantizer):
    def quantize(model, args):
        export = torch.export.export if RELEASE >= (0, 7) else torch.export.export_for_training
        observed = prepare_pt2e(export(model, args).module(), make_quantizer())
        for sample in [args] + [tuple(torch.randn_like(arg) for arg in args) for _ in range(8)]:
            observed(*sample)
        return convert_pt2e(observed)

    return quantize


def xnnpack_pt2e(**scheme):
    config = xnnpack_quantizer.get_symmetric_quantization_config(**scheme)
    return pt2e(lambda: xnnpack_quantizer.XNNPACKQuantizer().set_global(config))


def torchao(*steps):
    """Quantize in place. Each step is a torchao config and the class of the layers that it applies to."""
    from torchao.quantization import quantize_
    from torchao.utils import unwrap_tensor_subclass

    def quantize(model, args):
        for config, layer in steps:
            quantize_(model, config, lambda module, name, layer=layer: isinstance(module, layer))
        return unwrap_tensor_subclass(model)

    return quantize


def randomize(model):
    """Default initial values hide bugs: norms start as the identity and activations stay tiny."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm):
            layer.weight.data.uniform_(0.5, 1.5)
            if getattr(layer, "bias", None) is not None:
                layer.bias.data.normal_(0, 0.2)
            if hasattr(layer, "running_mean"):
                layer.running_mean.normal_(0, 0.2)
                layer.running_var.uniform_(0.5, 1.5)
        elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            layer.weight.data.mul_(2)
        elif isinstance(layer, nn.PReLU):
            layer.weight.data.uniform_(0.05, 0.5)
    return model.eval().requires_grad_(False)


def partitioners(case):
    if case.lowering == "xnnpack":
        partitioner = XnnpackPartitioner()
        if case.device:
            partitioner.delegation_spec.compile_specs.append(CompileSpec("target_device", case.device))
        return [partitioner]
    if case.lowering == "vulkan":
        return [VulkanPartitioner({"require_dynamic_shapes": case.dynamic is not None, **case.vulkan})]
    return None


def lower(case, models, calls):
    programs = {}
    for method, model in models.items():
        args = next(args for name, args in calls if name == method)
        program = torch.export.export(
            model if case.quantize else copy.deepcopy(model), args, dynamic_shapes=case.dynamic
        )
        if case.external and case.lowering == "xnnpack":
            for node in program.graph.find_nodes(op="placeholder"):
                if node.name in program.graph_signature.inputs_to_parameters:
                    node.meta["custom"] = {"delegate_constant_tag": case.name}
        programs[method] = program
    passes = []
    if RELEASE == (0, 6) and case.lowering == "vulkan":  # That release's partitioner fails on assertions.
        from executorch.backends.vulkan._passes import RemoveAssertsTransform

        passes = [RemoveAssertsTransform()]
    edge = to_edge_transform_and_lower(
        programs,
        transform_passes=passes,
        partitioner=partitioners(case),
        constant_methods=case.constants,
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    config = ExecutorchBackendConfig(memory_planning_pass=MemoryPlanningPass(**case.planning), **case.backend_config)
    if case.initialized:
        from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

        config.passes = [InitializedMutableBufferPass(case.initialized)]
    if case.external:
        config.external_constants = lambda node: case.name
    return edge.to_executorch(config)


def lower_rewritten(case, calls):
    """The exporter's own serializer, on an XNNPACK graph that its partitioner would not make."""
    stand_in, edit = case.rewrite
    serialize = xnnpack_preprocess.serialize_xnnpack_binary

    def serialize_edited(graph, constants):
        edit(graph)
        return serialize(graph, constants)

    with mock.patch.object(xnnpack_preprocess, "serialize_xnnpack_binary", serialize_edited):
        return lower(case, {"forward": stand_in}, calls)


def as_array(value):
    """An .npz cannot hold bfloat16, so it gets the same numbers as float32."""
    tensor = torch.as_tensor(value).detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).contiguous().numpy().copy()


def export_case(case, folder):
    """Write NAME.pte and NAME.npz, and return the case's entry in the index."""
    # Seeded by the model's name, so that its lowerings share weights, inputs and answers.
    torch.manual_seed(zlib.crc32(case.name.split("_")[0].encode()))
    built = case.model()
    models = {name: randomize(m) for name, m in (built if isinstance(built, dict) else {"forward": built}).items()}
    calls = [call if isinstance(call[0], str) else ("forward", call) for call in case.calls()]
    if case.dtype:
        models = {name: model.to(case.dtype) for name, model in models.items()}
        calls = [(name, tuple(arg.to(case.dtype) for arg in args)) for name, args in calls]
    if case.quantize:
        models["forward"] = case.quantize(models["forward"], calls[0][1])
    exported = lower_rewritten(case, calls) if case.rewrite else lower(case, models, calls)
    (folder / f"{case.name}.pte").write_bytes(exported.buffer)
    if case.external:
        exported.write_tensor_data_to_file(str(folder))
        for unnamed in folder.glob("_default_external_constant.ptd"):  # Older releases cannot name the file.
            unnamed.replace(folder / f"{case.name}.ptd")

    arrays, listed = {}, []
    for number, (method, args) in enumerate(calls):
        prefix = f"call{number}_" if number else ""
        with torch.no_grad():
            outputs = torch.utils._pytree.tree_leaves(models[method](*args))
        for kind, tensors in (("in", args), ("out", outputs)):
            arrays |= {f"{prefix}{kind}{position}": as_array(tensor) for position, tensor in enumerate(tensors)}
        listed.append({"method": method, "prefix": prefix, "inputs": len(args), "outputs": len(outputs)})
    np.savez(folder / f"{case.name}.npz", **arrays)
    is_stock = isinstance(built, dict) or type(built).__module__.startswith("torch.")
    summary = "" if is_stock else type(built).__dict__.get("__doc__")
    return {
        "name": case.name,
        "model": "; ".join(filter(None, [summary, case.note])),
        "calls": listed,
        "exporter": f"executorch {version('executorch')}, torch {torch.__version__}",
        "tolerance": {"atol": case.tolerance, "rtol": case.tolerance},
    }
