"""One graph, made ready by one backend."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from devfw import sizes
from devfw.backends.bound import Backend
from devfw.errors import BackendError, Error
from devfw.ir import Graph
from devfw.runtime import tensors
from devfw.runtime.placement import Site
from devfw.store import DeviceTensor
from devfw.support import debug

_log = logging.getLogger(__name__)


class Handle:
    """Owns what the backend's `init` returned, as `raw`. That is destroyed once: by `destroy`, or with this object."""

    def __init__(self, site: Site, graph: Graph) -> None:
        self.site, self.graph = site, graph
        debug.show(debug.RESULTS, f"graph for {site.target.device}", graph)
        self.raw = site.backend.call("init", graph=graph, target=site.target, options=site.options, store=site.store)
        self._finalizer = weakref.finalize(self, _destroy, site.backend, self.raw, os.getpid())
        self._finalizer.atexit = False  # The session does it then, under its lock.
        self._execute = site.backend.executor()
        self._is_proven = False

    def execute(self, inputs: list[Any], on_device: bool = False) -> Sequence[Any]:
        device = self.site.target.device
        try:
            for position, value in enumerate(inputs):
                if type(value) is not np.ndarray and value.device is not device and value.device != device:
                    inputs[position] = value.numpy()
            outputs: Sequence[Any] = self._execute(self.raw, inputs, on_device)
        except Error:
            raise
        except Exception as error:
            raise self.site.backend.failure("execute", error) from error
        return outputs if self._is_proven else self._checked(outputs)

    def resize(self) -> None:
        self.site.backend.call("resize", handle=self.raw)

    def _checked(self, returned: Any) -> Sequence[Any]:
        """Hold the outputs to the contract. Once a call has met it as it came, later ones are spared the cost."""
        wanted = [f"{node.dtype}{list(sizes.now(node.shape))}" for node in self.graph.outputs]
        is_list = isinstance(returned, list | tuple)
        outputs = [_ownable(output) for output in returned] if is_list else []
        if (got := [tensors.describe(output) for output in outputs]) != wanted:
            gave = f"({', '.join(got)})" if is_list else f"a {type(returned).__name__}"
            name = self.site.backend.name
            raise BackendError(f"execute of the backend {name} must return a list of ({', '.join(wanted)}), not {gave}")
        self._is_proven = all(new is old for new, old in zip(outputs, returned, strict=True))
        return outputs

    def destroy(self) -> None:
        self._finalizer()
        self.raw = None


def _ownable(output: Any) -> Any:
    """numpy gives scalars and read-only or strided views where a plugin's author means arrays."""
    if isinstance(output, DeviceTensor) or not isinstance(output, np.ndarray | np.generic):
        return output
    return tensors.plain(output) if output.flags.writeable else np.array(output, order="C")


def _destroy(backend: Backend, raw: object, owner: int) -> None:
    if os.getpid() != owner:  # A forked child must not free what its parent still uses on the device.
        return
    try:
        backend.call("destroy", handle=raw)
    except Error as error:
        _log.warning("%s", error)
