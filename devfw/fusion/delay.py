"""Moving kernels to later levels, where that holds less memory.

A kernel starts at the earliest level that its operands allow. What a backward pass works out from the forward pass
alone, such as the weights of an attention, would then wait in memory for every layer at once.
"""

from collections import defaultdict

from devfw.fusion.kernel import Buffer, Kernel
from devfw.sizes import now

_WORTH_MOVING = 1 << 20  # Bytes.


def delay(level: dict[Kernel, int]) -> None:
    """Put a kernel just before its first reader, unless its operands would then hold more than its results did."""
    readers: dict[Buffer, list[Kernel]] = defaultdict(list)
    for kernel in level:
        # A scatter reads the buffer that it writes.
        for buffer in (*kernel.reads(), *(write.place.buffer for write in kernel.writes if kernel.op == "scatter")):
            readers[buffer].append(kernel)
    for kernel in sorted(level, key=level.__getitem__, reverse=True):
        written = {write.place.buffer for write in kernel.writes}
        gain = sum(now(write.place.layout.size) * write.place.buffer.dtype.itemsize for write in kernel.writes)
        if gain < _WORTH_MOVING or kernel.op == "scatter" or any(buffer.role != "temporary" for buffer in written):
            continue
        reads = kernel.reads()
        latest = min((level[reader] for buffer in written for reader in readers[buffer]), default=0) - 1
        if latest <= level[kernel] or any(buffer.role == "state" for buffer in reads):  # State is overwritten later.
            continue
        kept = (x for x in reads if x.role == "temporary" and all(level[reader] < latest for reader in readers[x]))
        if sum(now(buffer.nbytes) for buffer in kept) <= gain:
            level[kernel] = latest
