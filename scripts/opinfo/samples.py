"""Seeded samples of OpInfo entries, exported, and judged on a device against eager PyTorch."""

import contextlib
import functools
import importlib
import random
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

import devfw
from devfw.pytorch.values import tensor_from

# From the best outcome to the worst. An entry's verdict is the worst among its samples.
VERDICTS = ("no export", "device", "fallback", "refused", "wrong", "crash")
FAULTS = ("wrong", "crash")

_OP_SEED = 42  # What OpInfo itself sets before an op that draws random numbers.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCES |= {torch.complex64: 1e-4, torch.complex128: 1e-9}
_UNINITIALISED = ("empty", "new_empty")
# Which of several equal elements these pick is not specified, and only float32 samples are free of ties.
_PICKS_AMONG_TIES = ("topk", "kthvalue", "median", "nanmedian", "mode")


@dataclass
class Sample:
    """`program` is None where `refusal` says why devfw did not take what torch exported."""

    description: str
    inputs: list[torch.Tensor]
    expected: list[Any]
    program: devfw.Program | None = None
    refusal: str = ""


@functools.cache
def entries() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    with contextlib.suppress(
        ImportError
    ):  # Custom ops that torch defines on first use, which may be in another process.
        importlib.import_module("torch.nn.modules.linear_cross_entropy")
    return {entry.full_name: entry for entry in op_db}


def names_with(dtype: torch.dtype) -> list[str]:
    return sorted(name for name, entry in entries().items() if dtype in entry.supported_dtypes("cpu"))


class _Call(torch.nn.Module):
    """An op on a sample whose tensors are inputs, and whose other arguments are fixed."""

    def __init__(self, entry: Any, sample: Any) -> None:
        super().__init__()
        self.op = entry.op
        arguments = (sample.input, *sample.args), dict(sample.kwargs)
        leaves, self.structure = pytree.tree_flatten(arguments, is_leaf=lambda value: isinstance(value, torch.Size))
        self.fixed = {position: leaf for position, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        self.examples = lambda: [leaf.detach().clone() for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        given = iter(tensors)
        leaves = [self.fixed[i] if i in self.fixed else next(given) for i in range(self.structure.num_leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return pytree.tree_leaves(self.op(*args, **kwargs))


def exported_samples(name: str, dtype: torch.dtype, count: int, seed: int) -> list[Sample]:
    """Up to `count` samples. Those that eager PyTorch or torch.export itself cannot take are left out."""
    entry, samples = entries()[name], []
    with warnings.catch_warnings(action="ignore"):
        candidates = list(entry.sample_inputs("cpu", dtype))
        for candidate in random.Random(f"{name} {seed}").sample(candidates, min(count, len(candidates))):
            call = _Call(entry, candidate)
            try:
                torch.manual_seed(_OP_SEED)
                sample = Sample(candidate.summary(), call.examples(), call(*call.examples()))
            except Exception:
                continue
            try:
                sample.program = devfw.export(call, tuple(call.examples()))
            except devfw.Error as error:
                if not _torch_exports(call):
                    continue
                sample.refusal = str(error)
            samples.append(sample)
    return samples


def _torch_exports(call: _Call) -> bool:
    try:
        torch.export.export(call, tuple(call.examples()))
    except Exception:
        return False
    return True


def _compare(name: str, sample: Sample, actual: list[Any]) -> None:
    pairs = list(zip(actual, sample.expected, strict=True))
    if name in _PICKS_AMONG_TIES and sample.inputs[0].dtype != torch.float32:
        pairs = pairs[:1]
    for got, expected in pairs:
        if not isinstance(expected, torch.Tensor):
            torch.testing.assert_close(got, expected, equal_nan=True)
            continue
        got = got if sample.inputs else tensor_from(got)  # With no tensor to take after, a program gives numpy.
        if name.startswith(_UNINITIALISED):
            got, expected = torch.zeros_like(got), torch.zeros_like(expected)
        tolerance = _TOLERANCES.get(expected.dtype, 0)
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _judge_one(name: str, sample: Sample, device: str) -> tuple[str, str]:
    if sample.program is None:
        return "refused", sample.refusal
    try:
        try:
            model, outcome = devfw.compile(sample.program, device=device, strict=True), ("device", "")
        except devfw.Unsupported as error:
            model, outcome = devfw.compile(sample.program, device=device), ("fallback", str(error).splitlines()[1])
        with model:
            torch.manual_seed(_OP_SEED)
            actual = model(*sample.inputs)
    except devfw.Unsupported as error:
        return "refused", str(error)
    except Exception as error:
        return "crash", f"{sample.description}: {type(error).__name__}: {error}"
    try:
        _compare(name, sample, actual)
    except (AssertionError, TypeError, ValueError) as error:
        return "wrong", f"{sample.description}: {error}"
    return outcome


def judge(name: str, samples: list[Sample], device: str) -> tuple[str, str]:
    """The entry's verdict, and the reason for it."""
    with warnings.catch_warnings(action="ignore"):
        outcomes = [_judge_one(name, sample, device) for sample in samples]
    return max(outcomes, key=lambda outcome: VERDICTS.index(outcome[0]), default=("no export", ""))
