"""Constants made ready for the kernels, and kept in the model's store."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from devfw import Store
from devfw.ir import Constant
from devfw.ir.dtypes import Array
from devfw.kit import parallel_map
from devfw_cpu.kernels.step import Packing
from devfw_cpu.memory import Slabs

_BYTES_FOR_THREADS = 8 << 20  # Less is packed sooner than threads start.

Key = tuple[str, Packing | None]


@dataclass
class Weight:
    """An entry of the store. It is empty until it has been packed."""

    array: Array | None = None


def prepare(wanted: Iterable[tuple[Constant, Packing | None]], store: Store, threads: int) -> dict[Key, Weight]:
    """Each constant in its packing. Only those that the store lacks are computed."""
    constants = {(constant.key, packing): constant for constant, packing in wanted}
    weights, slabs = {key: store.get(key, Weight) for key in constants}, Slabs()

    def pack(key: Key) -> None:
        constant, packing = constants[key], key[1]
        # One that is read as it lies stays where it is, which may be in a mapped file.
        weights[key].array = packing.pack(constant, slabs.empty) if packing else np.ascontiguousarray(constant.value)

    missing = [key for key, weight in weights.items() if weight.array is None]
    if threads > 1 and sum(constants[key].nbytes for key in missing) > _BYTES_FOR_THREADS:
        parallel_map(pack, missing)
    else:
        for key in missing:
            pack(key)
    return weights
