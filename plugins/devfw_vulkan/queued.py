"""The handle of a torch device. It reads and writes tensors where they lie, and returns before the work is done.

One call at a time is under way. That keeps the GPU busy while Python records the next, and lets every call use the
same commands, working memory and room for small inputs.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np

from devfw import Device, DeviceTensor, Store, kit
from devfw.ir.dtypes import Array
from devfw_vulkan.context import refuse_if_forked
from devfw_vulkan.driver.commands import COPY, HOST, SHADER, Commands, either
from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.driver.memory import aligned
from devfw_vulkan.plan import Plan, Tensor
from devfw_vulkan.tensors import Pool, VulkanTensor
from devfw_vulkan.workspace import Workspace

_INBOX_BYTES = 256 << 10  # For the arrays of one call. Any that does not fit is uploaded.


class Line:
    """An entry of the store: the call that is under way, and all that must last until it ends."""

    def __init__(self) -> None:
        self.under_way: tuple[Plan, object] | None = None
        self.spaces: weakref.WeakSet[Workspace] = weakref.WeakSet()

    @staticmethod
    def of(store: Store) -> Line:
        return store.get(Line, Line)

    def finish(self) -> None:
        if self.under_way is not None:
            refuse_if_forked()
            (plan, _held), self.under_way = self.under_way, None
            plan.stream.wait()
            plan.raise_faults()

    def release(self, name: Device, device: LogicalDevice, store: Store) -> None:
        pool = Pool.of(name, device, store)
        pool.release()
        pool.courier.release()
        for space in self.spaces:
            space.release()


class Queued:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._pool, self._line = plan, plan.pool, Line.of(plan.job.store)
        self._line.spaces.update(plan.placement.spaces.values())
        self._batches: list[Commands] = []
        self._measure()

    def _measure(self) -> None:
        self._serials: object = None  # Of the memory that the parameters are for.
        self._addresses: object = None  # Those that the commands are for.
        self._results = [(kit.now(node.shape), node.dtype) for node in self._plan.job.graph.outputs]

    def resize(self) -> None:
        self._plan.resize()
        self._measure()

    def execute(self, inputs: Sequence[Tensor], on_device: bool) -> list[Tensor]:
        refuse_if_forked()
        self._line.finish()
        plan, pool = self._plan, self._pool
        pool.calls += 1
        inbox = plan.placement.take_inbox(_INBOX_BYTES).regions[0]
        memory = pool.with_room(plan.placement.take)
        outputs = [pool.take(*result) for result in self._results]
        held: list[object] = [memory, outputs, inputs]
        addresses, used, room = [], 0, inbox.bytes
        for given in inputs:
            if type(given) is not VulkanTensor or given.owner is not pool.device:
                array: Array = given.numpy() if isinstance(given, DeviceTensor) else given
                if used + array.nbytes < _INBOX_BYTES:
                    room[used : used + array.nbytes] = array.reshape(-1).view(np.uint8)
                    addresses.append(inbox.address + used)
                    used += aligned(array.nbytes)
                    continue
                held.append(given := pool.copy_of(array))
            addresses.append(given.address)
        inbox.allocation.flush()
        addresses += [output.address for output in outputs]
        if self._serials != memory.serials:
            self._serials = self._addresses = None
            plan.recorder.bind(memory)
            self._serials = memory.serials
        if self._addresses != addresses:
            self._addresses = None
            plan.recorder.lend(addresses)
            plan.stream.reset()
            self._batches = plan.recorder.record(plan.stream, plan.stream.commands())
            self._batches[-1].barrier(SHADER, either(SHADER, COPY, HOST))
            self._batches[-1].end()
            self._addresses = addresses
        plan.stream.submit(self._batches)
        self._line.under_way = plan, held
        if on_device:
            return list(outputs)
        self._line.finish()
        return [output.numpy() for output in outputs]

    def close(self) -> None:
        try:
            if self._line.under_way is not None and self._line.under_way[0] is self._plan:
                self._line.finish()
        finally:
            self._plan.close()
