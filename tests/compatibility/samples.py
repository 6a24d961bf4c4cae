"""What release 0.1.0 wrote, and the answers that it gave. `make_samples` says how."""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).with_name("0.1.0")
PROGRAMS = FOLDER / "programs"
_TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2}


def assert_answers_as_before(name, model, program):
    """Make the sample's calls in turn, and give the last result."""
    with np.load(PROGRAMS / f"{name}.npz") as saved:
        for turn, method in enumerate(saved["methods"].tolist()):
            specs, outputs = program.methods[method].inputs, program.methods[method].outputs
            inputs = [saved[key] for key in saved if key.startswith(f"{turn}.in")]
            result = model.method(method)(*(x.astype(spec.dtype) for x, spec in zip(inputs, specs, strict=True)))
            leaves = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
            expected = [saved[key] for key in saved if key.startswith(f"{turn}.out")]
            tolerance = _TOLERANCES.get(name, 1e-4)
            for got, wanted, output in zip(leaves, expected, outputs, strict=True):
                assert got.dtype == output.dtype
                np.testing.assert_allclose(got.astype(wanted.dtype), wanted, tolerance, tolerance, strict=True)
    return result
