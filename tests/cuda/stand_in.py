"""The cuda plugin on torch's CPU. Only the stream is replaced, and the kernels that torch has for CUDA alone."""

import contextlib
import functools

import torch

import devfw
import devfw_cuda
from devfw_cuda import plan, worker


def _convolution(x, weight, padding, stride, dilation, groups, benchmark, deterministic, allow_tf32):
    return torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)


def _widening(product):
    return lambda *args: product(*(x.to(args[-1]) for x in args[:-1]))


def _widening_addmm(total, a, b, dtype, *, beta=1, alpha=1, out):
    return torch.addmm(total, a.to(dtype), b.to(dtype), out=out)


_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("cudnn_convolution", _convolution, "CPU")
_LIBRARY.impl("addmm.dtype_out", _widening_addmm, "CPU")
for _name in ("mm", "bmm", "addmm"):
    _LIBRARY.impl(f"{_name}.dtype", _widening(getattr(torch, _name)), "CPU")


class HostStream:
    device = torch.device("cpu")
    entered = as_current = staticmethod(contextlib.nullcontext)

    def __init__(self, index):
        pass

    def staging(self, nbytes):
        return torch.zeros(nbytes, dtype=torch.uint8)

    def copier(self, destination, source):
        return lambda: destination.view(-1).view(torch.uint8).copy_(source.view(-1).view(torch.uint8))

    def record(self, work):
        return functools.partial(worker.run, work)

    def release_memory(self):
        pass


class OnHost:
    OPSET_VERSION = devfw_cuda.OPSET_VERSION
    options_model = staticmethod(devfw_cuda.options_model)
    supports = staticmethod(devfw_cuda.supports)
    execute = staticmethod(devfw_cuda.execute)
    destroy = staticmethod(devfw_cuda.destroy)

    @devfw.hookimpl
    def is_available(self):
        return True

    @devfw.hookimpl
    def targets(self):
        return [devfw.Target("any", {"supports_float16": True, "supports_bfloat16": True})]

    @devfw.hookimpl
    def init(self, graph, target, options, store):
        return plan.prepare(graph, target, options, store, HostStream)
