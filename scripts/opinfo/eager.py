"""Seeded samples of OpInfo entries on a backend as a torch device, forward and backward, judged against torch's CPU."""

import warnings
from typing import Any

import torch
from torch.utils import _pytree as pytree

import devfw
from scripts.opinfo import samples

PASSES = ("forward", "backward")
_STAYS_ON_THE_HOST = {"tensor_split": 1}  # The position of a tensor that torch wants there, whatever the device.


def names_with(dtype: torch.dtype, which: str) -> list[str]:
    known = samples.entries()
    return [
        name
        for name in samples.names_with(dtype)
        if which == "forward"
        or (known[name].supports_autograd and dtype in known[name].supported_backward_dtypes("cpu"))
    ]


def _moved(leaf: Any, device: torch.device) -> Any:
    """A tensor keeps its strides and its place in its storage."""
    if not isinstance(leaf, torch.Tensor):
        return device if isinstance(leaf, str | torch.device) and str(leaf) == "cpu" else leaf
    if leaf.layout != torch.strided:
        return leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad)
    whole = leaf.new_empty(0).set_(leaf.untyped_storage()).to(device, copy=True)
    return whole.as_strided(leaf.shape, leaf.stride(), leaf.storage_offset()).requires_grad_(leaf.requires_grad)


def _results(name: str, sample: Any, device: torch.device, backward: bool, *, exact: bool = False) -> list[Any]:
    leaves, structure = samples.flattened(sample)
    leaves = [x.double() if exact and torch.is_tensor(x) and x.is_floating_point() else x for x in leaves]
    leaves = [x if at == _STAYS_ON_THE_HOST.get(name) else _moved(x, device) for at, x in enumerate(leaves)]
    args, kwargs = pytree.tree_unflatten(leaves, structure)
    torch.manual_seed(samples.OP_SEED)
    returned = samples.entries()[name].op(*args, **kwargs)
    results = pytree.tree_leaves(sample.output_process_fn_grad(returned) if backward else returned)
    if backward:
        outputs, inputs = ([x for x in side if getattr(x, "requires_grad", False)] for side in (results, leaves))
        seeded = torch.Generator().manual_seed(0)
        drawn = [
            torch.randn(x.shape, dtype=torch.promote_types(x.dtype, torch.float64), generator=seeded) for x in outputs
        ]
        weights = [weight.to(x.dtype).to(x.device) for weight, x in zip(drawn, outputs, strict=True)]
        results = list(torch.autograd.grad(outputs, inputs, weights, allow_unused=True))
    return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in results]


def _judge_one(name: str, sample: Any, backend: str, backward: bool) -> tuple[str, str]:
    try:
        with samples.NotingDraws() as noted:
            expected = _results(name, sample, torch.device("cpu"), backward)
    except Exception:
        return "no export", ""
    try:
        try:
            actual, outcome = _results(name, sample, devfw.torch_device(backend, strict=True), backward), ("device", "")
        except devfw.Unsupported as error:
            outcome = "fallback", str(error)
            actual = _results(name, sample, devfw.torch_device(backend, strict=False), backward)
    except Exception as error:
        is_sparse = "sparse" in str(error).lower() and isinstance(error, NotImplementedError)
        verdict = "refused" if is_sparse or isinstance(error, devfw.Unsupported) else "crash"
        return verdict, f"{sample.summary()}: {type(error).__name__}: {error}"
    try:
        samples.compare(name, actual, expected, drew=noted.drew)
    except (AssertionError, TypeError, ValueError) as error:
        if not _is_exact(name, sample, backward, actual, expected):
            return "wrong", f"{sample.summary()}: {error}"
    return outcome


def _is_exact(name: str, sample: Any, backward: bool, actual: list[Any], expected: list[Any]) -> bool:
    """Whether a difference is the CPU's own rounding error: the results are those that it gives in float64."""
    try:
        pairs = zip(_results(name, sample, torch.device("cpu"), backward, exact=True), expected, strict=True)
        samples.compare(name, actual, [x.to(like.dtype) if torch.is_tensor(x) else x for x, like in pairs], drew=False)
    except Exception:
        return False
    return True


def judge(name: str, backend: str, which: str, dtype: torch.dtype, count: int, seed: int) -> tuple[str, str]:
    """The entry's verdict in one of `PASSES`, and the reason for it. It takes torch's free device type for good."""
    backward = which == "backward"
    devfw.torch_device(backend)  # Autograd counts the devices at its first use.
    with warnings.catch_warnings(action="ignore"):
        chosen = samples.chosen(name, dtype, count, seed, requires_grad=backward)
        return samples.worst([_judge_one(name, sample, backend, backward) for sample in chosen])
