"""Complex tensors at the edge of a graph, which takes and gives them as pairs of real numbers on a last axis."""

from typing import Any

from devfw.ir.dtypes import Array
from devfw.lowering.pairs import COMPLEX_TYPES, as_pairs
from devfw.runtime import tensors
from devfw.store import DeviceTensor


class ComplexTensor(DeviceTensor):
    def __init__(self, pairs: DeviceTensor) -> None:
        super().__init__(pairs.device, pairs.shape[:-1], COMPLEX_TYPES[pairs.dtype])
        self.pairs = pairs

    def numpy(self) -> Array:
        array: Array = from_graph(self.pairs.numpy())
        return array


def for_graph(tensor: Any) -> Any:
    return tensor.pairs if isinstance(tensor, ComplexTensor) else as_pairs(tensors.plain(tensors.on_host(tensor)))


def from_graph(pairs: Any) -> Any:
    if isinstance(pairs, DeviceTensor):
        return ComplexTensor(pairs)
    return tensors.plain(pairs).view(COMPLEX_TYPES[pairs.dtype]).reshape(pairs.shape[:-1])
