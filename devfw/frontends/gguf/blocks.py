"""GGUF's quantized blocks as devfw's packed matrices. Bits only move, so every value stays exactly what it was.

Each function takes uint8 [rows, blocks, bytes].
"""

from collections.abc import Callable

import numpy as np

from devfw.ir.dtypes import FLOAT16, UINT8, Array
from devfw.program.packed import Packed


def _flat(array: Array) -> Array:
    return array.reshape(len(array), -1)


def _half(blocks: Array, start: int) -> Array:
    return _flat(np.ascontiguousarray(blocks[..., start : start + 2]).view(FLOAT16))


def _fields(data: Array, width: int, run: int) -> Array:
    """Of each `run` bytes in turn, the lowest `width` bits of all, then the next bits of all, and so on."""
    words, mask = _flat(np.ascontiguousarray(data)).view(np.uint64), ((1 << width) - 1) * 0x0101010101010101
    return _flat(np.stack([(words >> shift & mask).view(f"V{run}") for shift in range(0, 8, width)], -1).view(UINT8))


def _small_codes(blocks: Array, bits: int) -> Array:
    """A block of 32 ends in its low four bits, and any fifth ones come just before."""
    low = _fields(blocks[..., -16:], 4, 16)
    return low if bits == 4 else low | _flat(np.unpackbits(blocks[..., -20:-16], axis=-1, bitorder="little")) << 4


def _centred(blocks: Array, bits: int) -> Packed:
    return Packed.of(_small_codes(blocks, bits), bits, _half(blocks, 0))


def _from_minimum(blocks: Array, bits: int) -> Packed:
    return Packed.of(_small_codes(blocks, bits), bits, _half(blocks, 0), _half(blocks, 2))


def _q8_0(blocks: Array) -> Packed:
    return Packed(_flat(blocks[..., 2:] ^ 128), _half(blocks, 0), 8)


def _k_with_minimum(blocks: Array, bits: int) -> Packed:
    """Twelve bytes hold a 6-bit scale and minimum for each of eight groups. The last four groups' are split in two."""
    first, second, rest = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    scales = np.concatenate([first & 63, first >> 6 << 4 | rest & 15], -1)
    minima = np.concatenate([second & 63, second >> 6 << 4 | rest >> 4], -1)
    codes = _fields(blocks[..., -128:], 4, 32)
    if bits == 5:
        codes |= _fields(blocks[..., 16:48], 1, 32) << 4
    offsets = Packed(_flat(128 - minima), _half(blocks, 2), 8)
    return Packed.of(codes, bits, Packed(_flat(128 + scales), _half(blocks, 0), 8), offsets)


def _q6_k(blocks: Array) -> Packed:
    codes = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32) << 4
    return Packed.of(codes, 6, Packed(_flat(blocks[..., 192:208] ^ 128), _half(blocks, 208), 8))


PACKERS: dict[str, Callable[[Array], Packed]] = {
    "Q8_0": _q8_0,
    "Q4_0": lambda blocks: _centred(blocks, 4),
    "Q4_1": lambda blocks: _from_minimum(blocks, 4),
    "Q5_0": lambda blocks: _centred(blocks, 5),
    "Q5_1": lambda blocks: _from_minimum(blocks, 5),
    "Q4_K": lambda blocks: _k_with_minimum(blocks, 4),
    "Q5_K": lambda blocks: _k_with_minimum(blocks, 5),
    "Q6_K": _q6_k,
}
