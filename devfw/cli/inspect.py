"""`devfw inspect`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

import devfw
from devfw.cli.arguments import DataPaths, ModelPath, Trusted
from devfw.ir.dtypes import Array
from devfw.program import Dim, Method, Ref, Spec, StateRef, Tree, WeightRef, walk
from devfw.support.wording import counted, printable, size_in_bytes


def inspect(
    model: ModelPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every weight.")] = False,
    data: DataPaths = None,
    trusted: Trusted = True,
) -> None:
    """Show a model's methods, inputs, outputs, operators, weights and device annotations. No device is opened."""
    program = devfw.Program.read(model, data, trusted=trusted)
    devices = {ref: name for method in program.methods.values() for ref, name in method.devices.items()}
    report = {
        "methods": [_method(method) for method in program.methods.values()],
        "weights": _tensors(program.weights, {name: devices.get(WeightRef(name)) for name in program.weights}),
        "state": _tensors(program.state, {name: devices.get(StateRef(name)) for name in program.state}),
        "accelerators": list(program.accelerators),
    }
    print(json.dumps(report, indent=2) if as_json else "\n".join(map(_one_line, _lines(report))))


def _tensors(arrays: Mapping[str, Array], devices: Mapping[str, str | None]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": x.dtype.name, "shape": x.shape, "device": devices[name] or "cpu:0", "bytes": x.nbytes}
        for name, x in arrays.items()
    ]


def _method(method: Method) -> dict[str, Any]:
    calls = list(walk.every_call(walk.body(method)))
    annotated = [
        {"value": result, "op": call.op, "label": call.label, "device": method.devices[Ref(result)]}
        for call in calls
        for result in call.results
        if Ref(result) in method.devices
    ]
    return {
        "name": method.name,
        "inputs": list(map(_port, method.inputs)),
        "outputs": list(map(_port, method.outputs)),
        "constants": list(map(repr, _constants(method.returns))),
        "updates": list(method.updates),
        "operators": dict(Counter(call.op for call in calls).most_common()),
        "annotations": annotated,
    }


def _constants(tree: Tree) -> Iterator[object]:
    if tree.kind == "constant":
        yield tree.value
    for child in tree.children:
        yield from _constants(child)


def _port(spec: Spec) -> dict[str, Any]:
    shape = [{"name": s.name, "min": max(s.min, 0), "max": s.max} if isinstance(s, Dim) else s for s in spec.shape]
    return {"name": spec.name, "dtype": spec.dtype.name, "shape": shape, "device": spec.device, "scalar": spec.scalar}


def _size(size: int | dict[str, Any]) -> str:
    if not isinstance(size, dict):
        return str(size)
    return f"{size['name']}<={size['max']}" if size["max"] is not None else str(size["name"])


def _tensor_line(role: str, tensor: Mapping[str, Any]) -> str:
    shape = " number" if tensor.get("scalar") else f"[{', '.join(map(_size, tensor['shape']))}]"
    return f"  {role:<8}{tensor['name']}: {tensor['dtype']}{shape} on {tensor['device']}"


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    for method in report["methods"]:
        yield f"method {method['name']}"
        yield from (_tensor_line("input", port) for port in method["inputs"])
        yield from (_tensor_line("output", port) for port in method["outputs"])
        if method["constants"]:
            yield f"  returns {', '.join(method['constants'])}"
        if method["updates"]:
            yield f"  updates {', '.join(method['updates'])}"
        for device, count in Counter(entry["device"] for entry in method["annotations"]).items():
            yield f"  {counted(count, 'inner tensor')} on {device}"
        if method["operators"]:
            yield f"  {counted(sum(method['operators'].values()), 'call')}"
            yield from (f"  {count:>6} {op}" for op, count in method["operators"].items())
    for part in ("weights", "state"):
        if tensors := report[part]:
            yield f"{part}: {counted(len(tensors), 'tensor')}, {size_in_bytes(sum(x['bytes'] for x in tensors))}"
            yield from (_tensor_line("", x) for x in tensors if part == "state" or x["device"] != "cpu:0")


def _one_line(text: str) -> str:
    """A name from the file cannot start a line of its own."""
    return printable(text).replace("\n", "\\n")
