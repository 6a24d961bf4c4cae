"""A method's inputs on the command line: from numpy's files, from pictures, or at random."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from devfw.cli.pictures import Preparation, as_input, open_picture
from devfw.errors import InputError
from devfw.ir import dtypes
from devfw.ir.dtypes import BFLOAT16, FLOATS, Array
from devfw.program import Method, Program, Spec, Tree
from devfw.runtime.signature import example_shape
from devfw.support.wording import cause, counted, printable, suggestion

_NPY, _ZIP = b"\x93NUMPY", b"PK"


def program_and_inputs(
    model: Path, data: Sequence[Path] | None, name: str | None, paths: Sequence[Path], *, trusted: bool
) -> tuple[Program, list[Any]]:
    """The file's `flat_method`, and its inputs from `paths` or else at random."""
    program, method = flat_method(Program.read(model, data, trusted=trusted), name)
    return program, inputs_from_files(method, paths) if paths else random_inputs(method)


def flat_method(program: Program, name: str | None) -> tuple[Program, Method]:
    """A program of just one method, which takes its inputs flat and returns a flat tuple."""
    if name is None:
        name = next(iter(program.methods)) if len(program.methods) == 1 else "forward"
    if name not in program.methods:
        raise InputError(
            f"the model has no method {name!r}. Choose one with --method. {suggestion(name, program.methods)}"
        )
    method = program.methods[name]
    parameters = Tree("dict", (Tree("leaf"),) * len(method.inputs), tuple(range(len(method.inputs))))
    returns = Tree("tuple", tuple(_ends(method.returns)))
    flat = dataclasses.replace(method, parameters=parameters, returns=returns, declaration=None)
    return dataclasses.replace(program, methods={name: flat}), flat


def _ends(tree: Tree) -> Iterator[Tree]:
    if tree.kind == "leaf" or (tree.kind == "constant" and tree.value is not None):
        yield tree
    for child in tree.children:
        yield from _ends(child)


def random_inputs(method: Method) -> list[Any]:
    """The same for every run. Integers are 0 or 1, which suits ids, positions and masks alike."""
    random = np.random.default_rng(0)

    def draw(spec: Spec) -> Any:
        if spec.scalar:
            return np.ones((), spec.dtype).item()
        shape = example_shape(spec)
        values = random.standard_normal(shape, np.float32) if spec.dtype in FLOATS else random.integers(0, 2, shape)
        return np.asarray(values).astype(spec.dtype)

    return [draw(spec) for spec in method.inputs]


def inputs_from_files(method: Method, paths: Sequence[Path], preparation: Preparation | None = None) -> list[Array]:
    """An .npz gives arrays by name, and any other file the first input that is left. Other arrays are passed over."""
    named: dict[str, Array] = {}
    unnamed: list[tuple[Path, Any]] = []
    aliases = _aliases(method)
    others: list[str] = []
    for path in paths:
        content = _load(path, aliases, others)
        if isinstance(content, dict):
            for key, array in content.items():
                if named.setdefault(aliases[key], array) is not array:
                    raise InputError(f"{path}: the input {aliases[key]!r} is given twice")
        else:
            unnamed.append((path, content))
    left = [spec.name for spec in method.inputs if spec.name not in named]
    takes = f"{method.name} takes {counted(len(method.inputs), 'input')} ({', '.join(s.name for s in method.inputs)})"
    if len(unnamed) > len(left):
        raise InputError(f"{takes}, but got {len(named) + len(unnamed)}")
    if missing := left[len(unnamed) :]:
        unused = f" The files' other arrays are named {', '.join(others)}." if others else ""
        raise InputError(f"{takes}, and no array was given for {', '.join(missing)}.{unused}")
    for spec, (path, content) in zip([one for one in method.inputs if one.name in left], unnamed, strict=True):
        if not isinstance(content, np.ndarray):
            content, steps = as_input(content, spec, preparation or Preparation())
            print(printable(f"{spec.name} is the picture {path}: {steps}."))
        named[spec.name] = content
    return [_converted(spec, named[spec.name]) for spec in method.inputs]


def _aliases(method: Method) -> dict[str, str]:
    """The input that each array name stands for. `numpy.savez` calls unnamed arrays arr_0, arr_1..."""
    names = [spec.name for spec in method.inputs]
    aliases = {f"arr_{position}": name for position, name in enumerate(names)}
    aliases |= {f"in{position}": name for position, name in enumerate(names) if not _is_numbered(name)}
    return aliases | {name: name for name in names}


def _is_numbered(name: str) -> bool:
    return name.startswith("in") and name[2:].isdigit()


def _load(path: Path, wanted: dict[str, str], others: list[str]) -> Any:
    """An array, arrays by name, or a picture."""
    try:
        with path.open("rb") as file:
            if file.read(len(_NPY)).startswith((_NPY, _ZIP)):
                file.seek(0)
                content = np.load(file, allow_pickle=False)
                if isinstance(content, np.ndarray):
                    return content
                others += [key for key in content if key not in wanted]
                return {key: np.asarray(content[key]) for key in content if key in wanted}
    except Exception as error:  # numpy, zipfile, zlib and tokenize each have their own for a damaged file.
        reason = getattr(error, "strerror", None) or (error if isinstance(error, ValueError) else cause(error))
        raise InputError(f"cannot read {path} as an .npy or .npz file: {reason}") from error
    if (picture := open_picture(path)) is None:
        raise InputError(
            f"cannot read {path} as an .npy or .npz file: it is neither, and no picture. "
            "Make one with numpy.save or numpy.savez"
        )
    return picture


def _converted(spec: Spec, array: Array) -> Array:
    """numpy saves float64 and int64 unless told otherwise, so another type is accepted if the values survive."""
    if spec.dtype == BFLOAT16 and array.dtype.kind == "V" and array.itemsize == 2 and not array.dtype.names:
        return array.view(BFLOAT16)  # numpy.save forgets the type's name.
    if array.dtype == spec.dtype:
        return array
    if array.dtype.kind in "biuf":
        converted = dtypes.convert(array.astype(array.dtype.newbyteorder("=")), spec.dtype)
        with np.errstate(all="ignore"):
            exact = np.array_equal(converted.astype(np.float64) if spec.dtype in FLOATS else converted, array, True)
        if exact:
            return converted
        if spec.dtype in FLOATS and np.array_equal(np.isfinite(converted), np.isfinite(array)):
            warnings.warn(f"the input {spec.name!r} was rounded from {array.dtype} to {spec.dtype}", stacklevel=1)
            return converted
    raise InputError(f"the input {spec.name!r} must be {spec.dtype}, which cannot hold its {array.dtype} values")
