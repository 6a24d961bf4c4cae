"""A CUDA stream, and the graphs that are recorded on it.

These come from the driver. torch's streams are drawn from a pool that the user's threads share, and while torch's
`CUDAGraph` records, no other thread can draw a random number.
"""

import contextlib
import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from devfw_cuda import driver

_NON_BLOCKING = 1
_RELAXED_CAPTURE = 2  # Forbids no call, in this thread or in any other.

# torch keeps a cuBLAS workspace for every stream that it has seen, so streams are used again and never destroyed.
_idle: defaultdict[int, list[tuple[ctypes.c_void_p, ctypes.c_void_p]]] = defaultdict(list)


class Stream:
    """The queue of one model on one GPU. All methods but `entered` and `as_current` need `entered`."""

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self._context, self._handle = _idle[index].pop() if _idle[index] else _open(index)
        self._for_torch = torch.cuda.ExternalStream(self._handle.value, self.device)
        self._lock = threading.Lock()
        torch.cuda.set_device(index)  # For the worker alone. Leaving `as_current` would else open GPU 0 too.
        weakref.finalize(self, _idle[index].append, (self._context, self._handle))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Take the stream. On leaving, all its work is done, so any stream may use or free what it touched."""
        with self._lock:
            driver.call("cuCtxPushCurrent_v2", self._context)
            try:
                yield
            finally:
                try:
                    driver.call("cuStreamSynchronize", self._handle)
                finally:
                    driver.create("cuCtxPopCurrent_v2")

    def as_current(self) -> contextlib.AbstractContextManager[None]:
        """Have torch run kernels and allocate on this stream."""
        scope: contextlib.AbstractContextManager[None] = torch.cuda.stream(self._for_torch)
        return scope

    def staging(self, nbytes: int) -> torch.Tensor:
        return torch.zeros(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copier(self, destination: torch.Tensor, source: torch.Tensor) -> Callable[[], None]:
        """A function that queues a copy between two dense tensors, which the caller keeps alive."""
        addresses = ctypes.c_uint64(destination.data_ptr()), ctypes.c_uint64(source.data_ptr())
        arguments = (*addresses, ctypes.c_size_t(source.nbytes), self._handle)
        return lambda: driver.call("cuMemcpyAsync", *arguments)

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that queues the kernels of `work`. It owns their memory, and must be dropped on the worker."""
        self.release_memory()
        pool, graph = torch.cuda.MemPool(), ctypes.c_void_p()
        try:
            with torch.cuda.use_mem_pool(pool):
                driver.call("cuStreamBeginCapture_v2", self._handle, _RELAXED_CAPTURE)
                try:
                    work()
                finally:
                    driver.call("cuStreamEndCapture", self._handle, ctypes.byref(graph))
            executable = driver.create("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        finally:
            if graph:
                driver.call("cuGraphDestroy", graph)

        def replay(memory: object = pool) -> None:
            driver.call("cuGraphLaunch", executable, self._handle)

        weakref.finalize(replay, driver.call, "cuGraphExecDestroy", executable).atexit = False
        return replay

    def release_memory(self) -> None:
        """torch keeps freed memory for the stream that had it, where neither a graph nor the user can take it."""
        torch.cuda.empty_cache()


def _open(index: int) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
    gpu = ctypes.c_int()
    driver.call("cuDeviceGet", ctypes.byref(gpu), index)
    context = driver.create("cuDevicePrimaryCtxRetain", gpu)
    driver.call("cuCtxSetCurrent", context)
    return context, driver.create("cuStreamCreate", _NON_BLOCKING)
