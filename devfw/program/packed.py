"""A quantized matrix as a Program holds it: a few arrays, and calls of `devfw.dequantize.default`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from devfw.ir.dtypes import UINT8, Array
from devfw.program.builder import Builder
from devfw.program.data import Argument, Ref, WeightRef


class Packed(NamedTuple):
    """The operands of `devfw.ir.ops.dequantize`, which describes them. Each has a row for each row of the matrix."""

    codes: Array
    scales: Array | Packed
    bits: int
    offsets: Array | Packed | None = None
    high: Array | None = None

    @staticmethod
    def of(codes: Array, bits: int, scales: Array | Packed, offsets: Array | Packed | None = None) -> Packed:
        """From a uint8 matrix with one code in each byte."""
        if bits == 8:
            return Packed(codes, scales, bits, offsets)
        pairs, width = np.ascontiguousarray(codes).view("<u2"), bits - 4
        low = (pairs & 15 | pairs >> 4 & 0xF0).astype(UINT8)
        if not width:
            return Packed(low, scales, bits, offsets)
        tops = (pairs >> 4 & (1 << width) - 1 | pairs >> 12 << width).astype(UINT8)
        words = tops.view("<u4").reshape(len(codes), -1, 4 // width)
        high = functools.reduce(np.bitwise_or, (words[..., at] << 2 * width * at for at in range(4 // width)))
        return Packed(low, scales, bits, offsets, high.view(UINT8))

    @staticmethod
    def joined(blocks: Sequence[Packed]) -> Packed:
        """The rows of each in turn."""
        columns = zip(*(block.arrays("").values() for block in blocks), strict=True)
        return blocks[0].mapped(lambda _: np.concatenate(next(columns)))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (1 if self.bits == 8 else 2)

    def _parts(self) -> Iterator[tuple[str, Array | Packed]]:
        return ((field, part) for field, part in self._asdict().items() if field != "bits" and part is not None)

    def mapped(self, change: Callable[[Array], Array]) -> Packed:
        """With each array changed, in the order of `arrays`."""
        changed = {field: x.mapped(change) if isinstance(x, Packed) else change(x) for field, x in self._parts()}
        return self._replace(**changed)  # type: ignore[arg-type]

    def arrays(self, name: str) -> dict[str, Array]:
        """The weights that stand for the matrix `name`."""
        found: dict[str, Array] = {}
        for field, part in self._parts():
            found |= part.arrays(f"{name}:{field}") if isinstance(part, Packed) else {f"{name}:{field}": part}
        return found

    def write(self, name: str, builder: Builder) -> Ref:
        """Write the calls that give the matrix from its `arrays`, in float32."""
        parts: dict[str, Argument] = {
            field: part.write(f"{name}:{field}", builder) if isinstance(part, Packed) else WeightRef(f"{name}:{field}")
            for field, part in self._parts()
        }
        extras = [parts.get("offsets"), parts.get("high")] if len(parts) > 2 else []
        return builder.call("devfw.dequantize.default", parts["codes"], parts["scales"], self.bits, *extras)
