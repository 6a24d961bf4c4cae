"""Folding map kernels into their neighbours, as epilogues and prologues, and sorting the rest into levels."""

from __future__ import annotations

from collections import defaultdict

from devfw.fusion.kernel import Buffer, Expr, Kernel, Place, Policy, Write, reindex, walk
from devfw.fusion.layout import Layout
from devfw.sizes import always, optional


class Merger:
    """Visits the kernels once, in order. `level` then holds those that remain."""

    def __init__(self, kernels: list[Kernel], policy: Policy) -> None:
        self._policy = policy
        self._readers: dict[Buffer, set[Kernel]] = defaultdict(set)
        self._writers: dict[Buffer, list[Kernel]] = defaultdict(list)
        self.level: dict[Kernel, int] = {}
        for kernel in kernels:
            self._link(kernel, kernel)
        for kernel in kernels:
            mergeable = policy.fusion and kernel.anchor is None and kernel.writes[0].place.buffer.role != "state"
            if not (mergeable and self._merged(kernel)):
                self.level[kernel] = self._earliest(kernel)

    def _merged(self, kernel: Kernel) -> bool:
        if self._only_feeds_a_reduction(kernel) and self._prologue(kernel):
            return True
        # A prologue comes before an epilogue that would make one heavy kernel wait for another.
        return self._epilogue(kernel) or self._prologue(kernel) or self._epilogue(kernel, True)

    def _only_feeds_a_reduction(self, kernel: Kernel) -> bool:
        """Such as the squares of a tensor that is stored anyway. As an epilogue, they would be stored beside it."""
        reads, readers = kernel.reads(), self._readers[kernel.writes[0].place.buffer]
        return len(reads) == 1 and len(self._readers[reads[0]]) > 1 and [reader.op for reader in readers] == ["reduce"]

    def _link(self, kernel: Kernel, owner: Kernel) -> None:
        """Record that `owner` does the reads and writes of `kernel`."""
        for buffer in kernel.reads():
            self._readers[buffer].discard(kernel)
            self._readers[buffer].add(owner)
        for write in kernel.writes:
            writers = self._writers[write.place.buffer]
            if owner is not kernel:
                writers.remove(kernel)
            writers.append(owner)

    def _ready(self, buffer: Buffer) -> int:
        return max((self.level.get(writer, -1) + 1 for writer in self._writers[buffer]), default=0)

    def _earliest(self, kernel: Kernel) -> int:
        after = [self._ready(buffer) for buffer in kernel.reads()]
        target = kernel.writes[0].place.buffer
        if kernel.op == "scatter" or target.role == "state":
            after += [self._ready(target), *(self.level.get(reader, -1) + 1 for reader in self._readers[target])]
        return max(after, default=0)

    def _fits(self, roots: list[Expr]) -> bool:
        return len(walk(roots)) <= self._policy.max_expression

    @optional
    def _epilogue(self, kernel: Kernel, may_wait: bool = False) -> bool:
        """Let the kernel that makes the last of `kernel`'s operands finish its work."""
        reads = kernel.reads()
        for buffer in sorted(reads, key=lambda buffer: -self._ready(buffer)):
            if buffer.role != "temporary" or not always(buffer.size, kernel.size) or len(self._writers[buffer]) != 1:
                continue
            (producer,) = self._writers[buffer]
            level = max([self.level[producer], *(self._ready(other) for other in reads if other is not buffer)])
            private = self._readers[buffer] == {kernel}
            if level > self.level[producer] and not (may_wait and private and len(producer.writes) == 1):
                continue
            moved = _moved_write(kernel, producer, buffer)
            if moved is None:
                continue
            writes = [write for write in producer.writes if not (private and write.place.buffer is buffer)] + [moved]
            allowed = producer.anchor is None or self._policy.writes(producer.anchor, writes)
            if allowed and len(writes) <= _MAX_WRITES and self._fits([write.value for write in writes]):
                self._link(kernel, producer)
                self._readers[buffer].discard(producer)
                producer.writes, self.level[producer] = writes, level
                return True
        return False

    @optional
    def _prologue(self, kernel: Kernel) -> bool:
        """Let the one anchor that reads `kernel`'s result compute it as it reads."""
        (write,) = kernel.writes
        buffer, back = write.place.buffer, write.place.layout.inverse()
        private = buffer.role == "temporary" and len(self._readers[buffer]) == len(self._writers[buffer]) == 1
        if not private or back is None:
            return False
        (reader,) = self._readers[buffer]
        if reader.anchor is None or any(op.args and _loads([op], buffer) for op in reader.operands):
            return False
        operands = list(reader.operands)
        skipped = len(reader.anchor.inputs) - len(operands)
        for position, operand in enumerate(operands):
            if operand.plain and operand.plain.buffer is buffer:
                first = back.after(operand.plain.layout)
                inlined = first and reindex([write.as_read()], first)
                if not inlined or not self._policy.reads(reader.anchor, position + skipped, inlined[0]):
                    return False
                operands[position] = inlined[0]
        reader.operands = operands
        self._link(kernel, reader)
        return True


_MAX_WRITES = 4


def _loads(roots: list[Expr], buffer: Buffer) -> list[Expr]:
    return [expr for expr in walk(roots) if expr.place and expr.place.buffer is buffer]


@optional
def _moved_write(kernel: Kernel, producer: Kernel, buffer: Buffer) -> Write | None:
    """`kernel`'s write in `producer`'s indices, if it reads each element of `buffer` exactly once."""
    (write,) = kernel.writes
    read = {expr.plain for expr in _loads([write.value], buffer)}
    place = read.pop()
    made = next(made for made in producer.writes if made.place.buffer is buffer)
    back = place.layout.inverse() if place and not read else None
    first: Layout | None = back and back.after(made.place.layout)
    if first is None:
        return None
    value = made.as_read()
    values = reindex([write.value], first, lambda expr: value if expr.plain == place else None)
    layout = write.place.layout.after(first)
    return Write.of(Place(write.place.buffer, layout), values[0]) if values and layout else None
