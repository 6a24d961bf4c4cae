"""What the package `onnx` knows of each operator: its attributes, its types, and for some a body in simpler ones."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, TensorProto, defs, helper

from devfw.errors import Unsupported

_OLDEST_OPSET = 7  # Before it, broadcasting had other rules.
_NEWEST_OPSET = 29  # A later one may give an operator another meaning.
_CODES = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_OWN_TYPES = ("Cast", "Constant", "ConstantOfShape", "If", "Loop", "Scan")  # No input shows their result's type.


@functools.lru_cache(maxsize=1024)
def _find(op: str, domain: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op, min(max(opset, 0), 2**30), domain)
    except defs.SchemaError:
        return None


def checked(
    op: str, domain: str, opset: int, inputs: Sequence[object], attributes: Mapping[str, AttributeProto], outputs: int
) -> defs.OpSchema | None:
    """The schema of a node that fits it. ONNX Runtime's own operators have none."""
    schema = _find(op, domain, opset)
    if schema is None:
        return None
    oldest = _find(op, domain, max(opset, _OLDEST_OPSET))
    if not domain and (
        schema.since_version > _NEWEST_OPSET or (oldest and oldest.since_version != schema.since_version)
    ):
        raise Unsupported(f"{op} of opset {opset}")
    if not (len(inputs) <= schema.max_input and schema.min_output <= outputs <= schema.max_output):
        raise ValueError(f"it has {len(inputs)} inputs and {outputs} outputs")
    required, declared = _requirements(op, domain, opset)
    if missing := [name for at, name in required if at >= len(inputs) or inputs[at] is None]:
        raise ValueError(f"it lacks the input {', '.join(missing)}")
    for name, (kind, is_required) in declared.items():
        if attributes[name].type != int(kind) if name in attributes else is_required:
            raise ValueError(f"its attribute {name} is missing, or of the wrong type")
    return schema


@functools.lru_cache(maxsize=1024)
def _requirements(op: str, domain: str, opset: int) -> tuple[list[tuple[int, str]], dict[str, tuple[Any, bool]]]:
    schema = _find(op, domain, opset)
    assert schema is not None
    inputs = [(at, one.name) for at, one in enumerate(schema.inputs) if one.option == one.option.Single]
    return inputs, {name: (one.type, one.required) for name, one in schema.attributes.items()}


def defaults(schema: defs.OpSchema | None) -> dict[str, AttributeProto]:
    declared = {} if schema is None else schema.attributes
    return {name: one.default_value for name, one in declared.items() if one.default_value.type}


def body(
    schema: Any,  # The stubs of OpSchema lack its functions.
    name: str,
    attributes: Mapping[str, AttributeProto],
    types: Sequence[int | None],
    outputs: Sequence[str],
) -> FunctionProto:
    """ONNX's own definition of a node in other operators. `types` has None for an input that is left out."""
    if schema is None or not (schema.has_function or schema.has_context_dependent_function):
        raise Unsupported(name)
    if unknown := sorted(attributes.keys() - schema.attributes.keys()):
        raise Unsupported(f"{name} with the attribute {', '.join(unknown)}")
    if schema.has_function:
        fixed: FunctionProto = schema.function_body
        return fixed
    node = helper.make_node(schema.name, ["" if code is None else f"in{at}" for at, code in enumerate(types)], outputs)
    for key, attribute in attributes.items():
        node.attribute.add().CopyFrom(attribute)
        node.attribute[-1].name = key
    described = [helper.make_tensor_type_proto(code, None) if code else onnx.TypeProto() for code in types]
    try:
        written = schema.get_context_dependent_function(
            node.SerializeToString(), [x.SerializeToString() for x in described]
        )
    except (RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(str(error)) from error
    if not written:
        raise Unsupported(f"this form of {name}")
    made: FunctionProto = FunctionProto.FromString(written)
    return made


def output_types(
    schema: defs.OpSchema | None, name: str, attributes: Mapping[str, AttributeProto], inputs: Sequence[int], count: int
) -> list[int]:
    """0 stands for a type that does not follow from the node alone."""
    named = next((attributes[key].i for key in TYPE_ATTRIBUTES if key in attributes), 0)
    if named or schema is None or name in _OWN_TYPES:
        return [named]
    sources = _sources(schema.name, schema.domain, schema.since_version)[:count]
    return [code or next((inputs[at] for at in places if at < len(inputs)), 0) for code, places in sources]


@functools.cache
def _sources(op: str, domain: str, opset: int) -> list[tuple[int, list[int]]]:
    """For each output, the one type that it can have, and the inputs whose type it shares."""
    schema = defs.get_schema(op, opset, domain)
    return [
        (
            _CODES.get(next(iter(output.types)), 0) if len(output.types) == 1 else 0,
            [at for at, one in enumerate(schema.inputs) if one.type_str == output.type_str],
        )
        for output in schema.outputs
    ]
