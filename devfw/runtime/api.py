"""The three ways in: `export`, `compile` and `load`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from devfw.errors import InputError
from devfw.program import Path, Program
from devfw.program.quantize import checked_weights, quantize
from devfw.runtime import tensors
from devfw.runtime.model import Model
from devfw.runtime.placement import Request
from devfw.support import progress


def export(
    module: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    weights: str | None = None,
    **settings: Any,
) -> Program:
    """Trace a torch module on example inputs into a portable Program, with a snapshot of its weights.

    `weights`, "int8" or "int4", packs them.
    """
    checked_weights(weights)
    tensors.require_torch("exporting a module needs PyTorch. ")
    from devfw.pytorch.export import export as traced

    with progress.task("Exporting the model"):
        program = traced(module, args, kwargs, dynamic_shapes=dynamic_shapes, **settings)
    return quantize(program, weights)


def compile(
    source: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    device: Any = None,
    precision: str | None = None,
    strict: bool | None = None,
    options: Mapping[str, Any] | None = None,
    weights: str | None = None,
) -> Model:
    """Make a Program ready on a device. A torch module is exported first, on the examples `args` and `kwargs`.

    `device` is a name, a Device, a Target, "auto" or a list of them. `precision` is "native", "fp32" or "fp16".
    With `strict`, whatever the device declines is an error rather than a fallback. `options` holds the chosen backend's
    own options, or tables of them by backend name. The config file supplies what is left out. `weights`, "int8" or
    "int4", packs the weights.
    """
    request = Request(device, precision, strict, options)
    has_examples = args is not None or kwargs is not None
    if isinstance(source, Program):
        if has_examples or dynamic_shapes is not None:
            raise InputError("a Program has its shapes already: give args, kwargs and dynamic_shapes to devfw.export")
        placement = request.place(source)
        return Model(quantize(source, weights), placement)
    if isinstance(source, str | os.PathLike):
        raise InputError(f"devfw.compile takes a module or a Program. For a file, use devfw.load({str(source)!r}).")
    if not has_examples and not hasattr(source, "graph_signature"):
        raise InputError(f"devfw.compile needs example inputs for a {type(source).__name__}: compile(module, (x,))")
    placement = request.place()  # Before the export, so that a wrong device is reported without the wait.
    program = export(source, () if args is None else args, kwargs, dynamic_shapes=dynamic_shapes, weights=weights)
    return Model(program, placement, True)


def load(
    path: Path,
    data: Path | Sequence[Path] | None = None,
    *,
    device: Any = None,
    precision: str | None = None,
    strict: bool | None = None,
    options: Mapping[str, Any] | None = None,
    weights: str | None = None,
    trusted: bool = True,
) -> Model:
    """Read a `.pte`, `.pt2`, `.onnx` or `.dfw` file and `compile` it. `data` names the `.ptd` files of a `.pte`.

    Unless `trusted`, a file that could run code is refused.
    """
    program = Program.read(path, data, trusted=trusted)
    return compile(program, device=device, precision=precision, strict=strict, options=options, weights=weights)
