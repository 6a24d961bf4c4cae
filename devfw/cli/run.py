"""`devfw run`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import devfw
from devfw.cli.arguments import (
    DataPaths,
    DeviceName,
    InputPaths,
    MethodName,
    ModelPath,
    MoreInputPaths,
    Precision,
    Trusted,
    input_paths,
    refuse_to_overwrite,
)
from devfw.cli.inputs import flat_method, inputs_from_files, random_inputs
from devfw.cli.pictures import NORMALIZATIONS, Preparation, ranking, read_labels
from devfw.ir.dtypes import BFLOAT16, FLOAT32, Array
from devfw.support.atomic import replacing
from devfw.support.wording import printable

_SHOWN_WHOLE = 32
_USUAL_TOP = 5


def run(
    model: ModelPath,
    more_inputs: MoreInputPaths = None,
    device: DeviceName = None,
    precision: Precision = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail rather than fall back to another device.")] = False,
    method: MethodName = None,
    inputs: InputPaths = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="An .npz to write, with out0, out1...")
    ] = None,
    data: DataPaths = None,
    trusted: Trusted = True,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Show the N best classes.")] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="The names of the classes: one a line, or JSON.")
    ] = None,
    normalize: Annotated[
        str, typer.Option(metavar="HOW", help=f"For a picture: {', '.join(NORMALIZATIONS)}, or MEAN/STD.")
    ] = "imagenet",
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="For a picture, where the model leaves its size open.")
    ] = None,
) -> None:
    """Run a model once, and show or save its outputs."""
    paths = input_paths(inputs, more_inputs)
    if output:
        refuse_to_overwrite(output, [model, *paths, *(data or ()), *filter(None, [labels])])
    names = None if labels is None else read_labels(labels)
    program, chosen = flat_method(devfw.Program.read(model, data, trusted=trusted), method)
    values = inputs_from_files(chosen, paths, Preparation(normalize, size)) if paths else random_inputs(chosen)
    with devfw.compile(program, device=device, precision=precision, strict=strict or None) as ready:
        results = {f"out{position}": _saveable(result) for position, result in enumerate(ready(*values))}
        if output:
            _save(output, results)
    if top or labels:
        lines = list(ranking(results.get("out0", np.empty(0)), top or _USUAL_TOP, names))
    else:
        shown = [(spec.name, _saveable(value)) for spec, value in zip(chosen.inputs, values, strict=True)]
        lines = [f"{name}: {_describe(array)}" for name, array in [*shown, *results.items()]]
    print(printable(f"Ran {chosen.name} on {ready.target}."))
    if values and not paths:
        print("No --input was given, so the inputs are random (seed 0).")
    for line in lines:
        print(printable(line))
    if output:
        print(printable(f"Wrote {output}."))


def _saveable(value: Any) -> Array:
    """numpy's files have no bfloat16, and float32 holds every value of it."""
    array = np.asarray(value)
    return array.astype(FLOAT32) if array.dtype == BFLOAT16 else array


def _save(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        np.savez(file, **arrays)


def _describe(array: Array) -> str:
    if array.dtype.kind == "U":
        return repr(array.item())
    heading = f"{array.dtype}{list(array.shape)}"
    if array.size <= _SHOWN_WHOLE or array.dtype.kind == "c":
        values = np.array2string(array, max_line_width=100, precision=4, suppress_small=True, threshold=_SHOWN_WHOLE)
        return f"{heading} =\n{values}" if "\n" in values else f"{heading} = {values}"
    with np.errstate(all="ignore"):
        summary = f"{heading}, from {float(array.min()):.4g} to {float(array.max()):.4g}"
        summary += f", mean {array.mean(dtype=np.float64):.4g}"
    if array.dtype.kind == "f" and math.prod(array.shape[:-1]) == 1:  # Likely the scores of classes.
        top = np.argsort(-array.ravel(), kind="stable")[:_USUAL_TOP]
        summary += "; largest at " + ", ".join(f"{at} ({array.flat[at]:.4g})" for at in top)
    return summary
