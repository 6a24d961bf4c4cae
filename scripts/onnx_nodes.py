"""Run ONNX's own node tests through devfw, and write the manual's table. A wrong answer or a crash exits with 1."""

import argparse
import fnmatch
import functools
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import devfw
from devfw.ir import dtypes

PEER = "onnxruntime"
_MARKS = "<!-- The table is written by scripts/onnx_nodes.py. -->", "<!-- End of the table. -->"
# Their expected values come from numpy's generator, so only shapes and types can be compared.
_RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")
# These expect the rounding errors of numpy's float32 transform, 1.9e-7 for an exact 0, with a tolerance of 1e-7.
_DISPUTED = ("test_dft_inverse", "test_dft_inverse_opset19")


@functools.cache
def cases() -> dict[str, Any]:
    """Those whose inputs and outputs are tensors of devfw's types. An "expanded" one only repeats another."""
    codes = {onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in dtypes.ALL}
    with warnings.catch_warnings(action="ignore"):
        every = load_model_tests(kind="node")
    return {
        case.name: case
        for case in every
        if "expanded" not in case.name
        and all(one.type.tensor_type.elem_type in codes for one in (*case.model.graph.input, *case.model.graph.output))
    }


def seeded_slice(count: int, seed: int) -> list[str]:
    return sorted(random.Random(seed).sample(sorted(cases()), count))


def _array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _difference(case: Any, got: Sequence[Any], wanted: Sequence[Any]) -> str:
    """As ONNX's own runner compares."""
    for mine, theirs in zip(got, map(_array, wanted), strict=True):
        if (mine.dtype, mine.shape) != (theirs.dtype, theirs.shape):
            return f"{mine.dtype}{list(mine.shape)} is not {theirs.dtype}{list(theirs.shape)}"
        rtol = max(case.rtol, 2**-6) if mine.dtype == dtypes.BFLOAT16 else case.rtol
        mine, theirs = (x.astype(np.float64) if x.dtype in dtypes.FLOATS else x for x in (mine, theirs))
        if not _RANDOM.match(case.name) and not np.allclose(mine, theirs, rtol, case.atol, equal_nan=True):
            worst = np.argmin(np.isclose(mine, theirs, rtol, case.atol, equal_nan=True))
            return f"element {worst} is {mine.flat[worst]}, not {theirs.flat[worst]}"
    return ""


def _in_float64(case: Any, feed: dict[str, Any]) -> list[Any]:
    wide = {name: x.astype(np.float64) if x.dtype == np.float32 else x for name, x in feed.items()}
    return [y.astype(np.float32) for y in ReferenceEvaluator(case.model).run(None, wide)]


def _opened(path: Path, device: str) -> Callable[[dict[str, Any]], Sequence[Any]]:
    if device != PEER:
        return functools.partial(devfw.onnx.InferenceSession(path, device=device, strict=True).run, None)
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    return functools.partial(onnxruntime.InferenceSession(path).run, None)


def judge(name: str, device: str) -> tuple[str, str]:
    """One of "passed", "refused", "disputed", "wrong" and "crashed", and the reason."""
    case = cases()[name]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(case.model, path := Path(folder, "model.onnx"))
        try:
            run = _opened(path, device)
            for inputs, outputs in case.data_sets:
                feed = {declared.name: _array(x) for declared, x in zip(case.model.graph.input, inputs, strict=True)}
                if difference := _difference(case, got := run(feed), outputs):
                    is_exact = name in _DISPUTED and not _difference(case, got, _in_float64(case, feed))
                    return "disputed" if is_exact else "wrong", difference
        except Exception as error:
            is_refusal = device == PEER or isinstance(error, devfw.Unsupported)
            return "refused" if is_refusal else "crashed", f"{type(error).__name__}: {error}".replace(f"{path}: ", "")
    return "passed", ""


def table(outcomes: dict[str, dict[str, str]]) -> str:
    kinds = ("passed", "refused", "disputed", "wrong", "crashed")
    lines = [f"| Runs on | Tests | {' | '.join(map(str.capitalize, kinds))} |", "|---" * (2 + len(kinds)) + "|"]
    for device, own in outcomes.items():
        counts = Counter(own.values())
        name = f"ONNX Runtime {sys.modules[PEER].__version__}, CPU" if device == PEER else f"`{device}`"
        lines.append(f"| {name} | {len(own):,} | {' | '.join(f'{counts[kind]:,}' for kind in kinds)} |")
    first = next(iter(outcomes))
    refused = Counter(
        cases()[name].model.graph.node[0].op_type for name, x in outcomes[first].items() if x == "refused"
    )
    listing = ", ".join(f"{op} ({count})" for op, count in sorted(refused.items()))
    return "\n".join([*lines, "", f"The tests are those of onnx {onnx.__version__}. Refused on `{first}`: {listing}."])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.onnx_nodes", description=__doc__)
    parser.add_argument("--devices", nargs="+", default=["cpu", "vulkan:0", PEER])
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="names of tests, with wildcards")
    parser.add_argument("--slice", type=int, metavar="COUNT", help="on Vulkan, run only so many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--page", type=Path, help="replace the table in this Markdown file")
    parser.add_argument("--verbose", action="store_true", help="also give the reason for each refusal")
    options = parser.parse_args()
    outcomes: dict[str, dict[str, str]] = {device: {} for device in options.devices}
    for device, own in outcomes.items():
        names = seeded_slice(options.slice, options.seed) if options.slice and "vulkan" in device else cases()
        for name in (name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in options.only)):
            own[name], reason = judge(name, device)
            if own[name] != "passed" and (options.verbose or (own[name] != "refused" and device != PEER)):
                print(f"{device} {name} {own[name]}: {reason}", flush=True)
    print(text := table(outcomes))
    if options.page:
        before, _, rest = options.page.read_text("utf-8").partition(_MARKS[0])
        options.page.write_text(f"{before}{_MARKS[0]}\n{text}\n{_MARKS[1]}{rest.partition(_MARKS[1])[2]}", "utf-8")
    sys.exit(any({"wrong", "crashed"} & {*own.values()} for device, own in outcomes.items() if device != PEER))


if __name__ == "__main__":
    main()
