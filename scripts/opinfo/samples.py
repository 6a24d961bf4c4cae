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
from torch.utils._python_dispatch import TorchDispatchMode

import devfw
from devfw.pytorch.values import tensor_from

# From the best outcome to the worst. An entry's verdict is the worst among its samples.
VERDICTS = ("no export", "device", "fallback", "refused", "wrong", "crash")
FAULTS = ("wrong", "crash")

OP_SEED = 42  # What OpInfo itself sets before an op that draws random numbers.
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
    drew: bool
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


def chosen(name: str, dtype: torch.dtype, count: int, seed: int, *, requires_grad: bool = False) -> list[Any]:
    torch.manual_seed(seed)
    candidates = list(entries()[name].sample_inputs("cpu", dtype, requires_grad=requires_grad))
    return random.Random(f"{name} {seed}").sample(candidates, min(count, len(candidates)))


def flattened(sample: Any) -> tuple[list[Any], Any]:
    """The leaves of a sample's arguments, and the structure that gives (args, kwargs)."""
    arguments = (sample.input, *sample.args), dict(sample.kwargs)
    return pytree.tree_flatten(arguments, is_leaf=lambda value: isinstance(value, torch.Size))


class NotingDraws(TorchDispatchMode):
    """Finds whether torch's CPU draws random numbers. OpInfo hides that, by putting the generator back afterwards."""

    drew = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*args, **(kwargs or {}))
        self.drew |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


class _Call(torch.nn.Module):
    """An op on a sample whose tensors are inputs, and whose other arguments are fixed."""

    def __init__(self, entry: Any, sample: Any) -> None:
        super().__init__()
        self.op = entry.op
        leaves, self.structure = flattened(sample)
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
        for candidate in chosen(name, dtype, count, seed):
            call = _Call(entry, candidate)
            try:
                torch.manual_seed(OP_SEED)
                with NotingDraws() as noted:
                    expected = call(*call.examples())
                sample = Sample(candidate.summary(), call.examples(), expected, noted.drew)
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


def compare(name: str, actual: list[Any], wanted: list[Any], *, drew: bool) -> None:
    """Random numbers are devfw's own, so only shapes and types count where torch `drew` any."""
    pairs = list(zip(actual, wanted, strict=True))
    if name in _PICKS_AMONG_TIES and wanted[0].dtype != torch.float32:
        pairs = pairs[:1]
    for got, expected in pairs:
        if not isinstance(expected, torch.Tensor):
            torch.testing.assert_close(got, expected, equal_nan=True)
            continue
        got = got if isinstance(got, torch.Tensor) else tensor_from(got)  # A program without inputs gives numpy.
        if drew or name.startswith(_UNINITIALISED):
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
            torch.manual_seed(OP_SEED)
            actual = model(*sample.inputs)
    except devfw.Unsupported as error:
        return "refused", str(error)
    except Exception as error:
        return "crash", f"{sample.description}: {type(error).__name__}: {error}"
    try:
        compare(name, actual, sample.expected, drew=sample.drew)
    except (AssertionError, TypeError, ValueError) as error:
        return "wrong", f"{sample.description}: {error}"
    return outcome


def judge(name: str, samples: list[Sample], device: str) -> tuple[str, str]:
    """The entry's verdict, and the reason for it."""
    with warnings.catch_warnings(action="ignore"):
        return worst([_judge_one(name, sample, device) for sample in samples])


def worst(outcomes: list[tuple[str, str]]) -> tuple[str, str]:
    return max(outcomes, key=lambda outcome: VERDICTS.index(outcome[0]), default=("no export", ""))
