"""Constants made ready for the kernels, and kept in the model's store."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from devfw import Store
from devfw.ir import Constant
from devfw.ir.dtypes import Array
from devfw.kit import parallel_map
from devfw_cpu.kernels.step import Packing
from devfw_cpu.memory import Slabs, address_of

_BYTES_FOR_THREADS = 8 << 20  # Less is packed sooner than threads start.

Key = tuple[str, Packing | None]


@dataclass
class Weight:
    """An entry of the store. It is empty until it has been packed."""

    array: Array | None = None


class Weights:
    """Those that one plan uses, each in its packing. Only what the store lacks is computed."""

    def __init__(self, store: Store, threads: int) -> None:
        self._store, self._threads = store, threads
        # Two plans may pack one weight at once, so each holds on to the array that it has seen.
        self._held: dict[Key, tuple[Weight, Array, int]] = {}

    def add(self, wanted: Iterable[tuple[Constant, Packing | None]]) -> None:
        constants = {
            key: constant for constant, packing in wanted if (key := (constant.key, packing)) not in self._held
        }
        entries, slabs = {key: self._store.get(key, Weight) for key in constants}, Slabs()

        def pack(key: Key) -> None:
            constant, packing, entry = constants[key], key[1], entries[key]
            array = entry.array
            if array is None:
                # One that is read as it lies stays where it is, which may be in a mapped file.
                array = packing.pack(constant, slabs.empty) if packing else np.ascontiguousarray(constant.value)
                entry.array = array
            self._held[key] = entry, array, address_of(array)

        missing = sum(constants[key].nbytes for key, entry in entries.items() if entry.array is None)
        if self._threads > 1 and missing > _BYTES_FOR_THREADS:
            parallel_map(pack, constants)
        else:
            for key in constants:
                pack(key)

    def address(self, constant: Constant, packing: Packing | None) -> int:
        return self._held[constant.key, packing][2]
