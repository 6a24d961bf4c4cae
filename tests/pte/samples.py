"""The .pte files that ExecuTorch's exporter made, and their right answers. scripts/pte_fixtures/make.py makes them."""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "fixtures"
INDEX = {entry["name"]: entry for entry in json.loads((FOLDER / "index.json").read_text())}
BROKEN_BY_EXPORTER = {"counter_vulkan"}
RUNNABLE = sorted(set(INDEX) - BROKEN_BY_EXPORTER)
IN_FLOAT64 = {"types_portable"}


def pte(name):
    return FOLDER / f"{name}.pte"


def calls(name):
    """The method, inputs and right outputs of each call, in the order in which they must run."""
    with np.load(FOLDER / f"{name}.npz") as arrays:
        for call in INDEX[name]["calls"]:
            inputs = [arrays[f"{call['prefix']}in{position}"] for position in range(call["inputs"])]
            outputs = [arrays[f"{call['prefix']}out{position}"] for position in range(call["outputs"])]
            yield call["method"], inputs, outputs


def assert_right(name, model, program):
    for method, inputs, expected in calls(name):
        specs = program.methods[method].inputs
        # An .npz has no bfloat16, so those arrays are stored as float32.
        brain = {spec.name: spec.dtype for spec in specs if spec.dtype.name == "bfloat16"}
        tensors = {spec.name for spec in specs if not spec.scalar}
        named = {f"in{position}": x for position, x in enumerate(inputs)}
        arguments = [x.astype(brain.get(key, x.dtype)) if key in tensors else x.item() for key, x in named.items()]
        results = model.method(method)(*arguments)
        results = results if isinstance(results, tuple) else (results,)
        for position, (result, want) in enumerate(zip(map(np.asarray, results), expected, strict=True)):
            got = result.astype(np.float32) if brain else result
            tolerance = INDEX[name]["tolerance"] if want.dtype.kind == "f" else None
            where = f"{name}, {method}, out{position}"
            if tolerance:
                np.testing.assert_allclose(got, want, **tolerance, err_msg=where, strict=True)
            else:
                np.testing.assert_array_equal(got, want, err_msg=where, strict=True)
