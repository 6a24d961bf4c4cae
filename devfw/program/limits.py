"""What a file may ask for. Each limit is far above any real model, and stops a damaged file early."""

import math
from collections.abc import Sequence

from devfw.errors import ProgramError, Unsupported
from devfw.ir.dtypes import DType

MAX_CALLS = 1_000_000  # In one method. A 70B language model has about 10,000.
MAX_RANK = 16  # ExecuTorch's own limit.
MAX_TENSOR_BYTES = 1 << 36
MAX_NESTING = 32  # Of conditionals, of lists, and of the structure of inputs and outputs.

# Calls that devfw cannot lower run in torch, and a program may come from anywhere. These open files, talk to other
# processes or run code.
_OUTSIDE_OPS = (
    *("aten.from_file.", "aten.save.", "prim.", "debugprims.", "profiler."),
    *("c10d", "_c10d", "symm_mem.", "inductor.", "aoti."),
)


def check_stays_inside(op: str) -> None:
    if op.rpartition(":")[2].startswith(_OUTSIDE_OPS):
        raise Unsupported(f"the op {op} acts outside the model, so a program may not call it")


def tensor_bytes(shape: Sequence[int], dtype: DType) -> int:
    """The size of a tensor that a file describes, if there can be such a tensor."""
    if len(shape) > MAX_RANK:
        raise ProgramError(f"a tensor has {len(shape)} axes, and the limit is {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise ProgramError(f"a tensor has the negative size {min(shape)}")
    if math.prod(filter(None, shape)) * dtype.itemsize > MAX_TENSOR_BYTES:
        raise ProgramError(f"a tensor of {dtype}{list(shape)} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB")
    return math.prod(shape) * dtype.itemsize


def check_nesting(depth: int, what: str) -> None:
    if depth > MAX_NESTING:
        raise ProgramError(f"{what} are nested more than {MAX_NESTING} deep")
