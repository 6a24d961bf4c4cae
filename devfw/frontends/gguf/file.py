"""The metadata and the tensors of a GGUF file, or of all the parts of a split one."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.gguf.blocks import PACKERS
from devfw.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, Array
from devfw.program.packed import Packed
from devfw.support.parallel import parallel_map
from devfw.support.wording import cause

_FLOATS = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)
_LONGEST_LIST = 1 << 22  # Several times the merges of the largest vocabulary.
_BYTES_AT_ONCE = 1 << 18  # Unpacked to a byte a code, these still fit in a core's cache.


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """The package's own takes a damaged count for true and runs on past the file's end, until memory is full."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError("it ends too soon")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY and self._get(orig_offs + 4, np.uint64)[0] > _LONGEST_LIST:
            raise ValueError("a list in its metadata has an impossible length")
        return super()._get_field_parts(orig_offs, int(raw_type))


class Tensor(NamedTuple):
    path: Path
    start: int
    nbytes: int
    kind: str
    shape: tuple[int, ...]  # Slowest axis first.


class File:
    """All that can be checked without reading the tensors is checked at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata, self.tensors = _read(path)
        count = self.metadata.get("split.count", 1)
        if isinstance(count, int) and count > 1:
            self._join_parts(count)
        for name, tensor in self.tensors.items():
            if tensor.kind not in (*_FLOATS, *PACKERS):
                known = ", ".join([*_FLOATS, *PACKERS])
                raise Unsupported(f"{path} has the tensor {name} in the type {tensor.kind}. devfw reads {known}.")

    def _join_parts(self, count: int) -> None:
        if not _PART.search(self.path.name):
            raise ProgramError(
                f"{self.path} is one of {count} parts, so it needs a name like m-00001-of-{count:05}.gguf"
            )
        own, self.tensors = (self.metadata, self.tensors), {}
        for number in range(count):
            path = self.path.with_name(_PART.sub(f"-{number + 1:05}-of-{count:05}", self.path.name))
            if not path.is_file():
                raise ProgramError(f"{path} is missing. It is part {number + 1} of the model's {count}.")
            metadata, tensors = own if path == self.path else _read(path)
            if (metadata.get("split.no"), metadata.get("split.count")) != (number, count):
                raise ProgramError(f"{path} is not part {number + 1} of {count}, as its name says")
            self.metadata = self.metadata if number else metadata
            self.tensors |= tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise ProgramError(f"{self.path} lacks the tensor {name}")
        return self.tensors[name].shape

    def floats(self, name: str) -> Array:
        """A small tensor, such as a norm's, in float32."""
        if isinstance(values := self.read(name), Packed):
            raise Unsupported(f"{self.path} has {name} in {self.tensors[name].kind}, and only matrices may be packed")
        return values.astype(FLOAT32)

    def read(self, name: str) -> Array | Packed:
        """A packed tensor has all its axes but the last as rows. Nothing is mapped, so no pages stay behind."""
        rows = math.prod(self.shape(name)[:-1])
        tensor = self.tensors[name]
        row_bytes = tensor.nbytes // rows

        def data(first: int, count: int) -> Array:
            try:
                read = np.fromfile(tensor.path, UINT8, count * row_bytes, offset=tensor.start + first * row_bytes)
                return read.reshape(count, row_bytes)
            except (OSError, ValueError) as error:
                raise ProgramError(f"cannot read the tensor {name} of {tensor.path}. {cause(error)}") from error

        if tensor.kind in _FLOATS:
            return data(0, rows).view(_FLOATS[tensor.kind]).reshape(tensor.shape)
        block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.kind]][1]
        step = math.ceil(_BYTES_AT_ONCE / row_bytes)

        def pack(first: int) -> Packed:
            blocks = data(first, min(step, rows - first))
            return PACKERS[tensor.kind](blocks.reshape(len(blocks), -1, block_bytes))

        packed = Packed.joined(parallel_map(pack, range(0, rows, step)))
        if not all(part.dtype == UINT8 or np.isfinite(part).all() for part in packed.arrays(name).values()):
            raise ProgramError(f"{tensor.path} is damaged: the tensor {name} has a scale that is not a finite number")
        return packed


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with path.open("rb") as file:
            head = file.read(8)
    except OSError as error:
        raise ProgramError(f"cannot read {path}. {cause(error)}") from error
    if head[:4] != b"GGUF":
        raise ProgramError(f"{path} is no GGUF file: it does not start with GGUF")
    if head[4:7] == bytes(3) and head[7:] != b"\0":
        raise Unsupported(f"{path} is a big-endian GGUF file, and devfw reads little-endian ones")
    try:
        reader = _Reader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except (ArithmeticError, LookupError, OSError, RecursionError, ValueError) as error:
        raise ProgramError(f"{path} is damaged, or of a kind that the package gguf lacks. {cause(error)}") from error
    tensors = {
        x.name: Tensor(path, x.data_offset, x.n_bytes, x.tensor_type.name, tuple(map(int, x.shape[::-1])))
        for x in reader.tensors
    }
    end = reader.data_offset
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
        if tensor.start < end or not tensor.nbytes or not tensor.shape:
            raise ProgramError(f"{path} is damaged: the tensor {name} is empty, or overlaps another")
        end = tensor.start + tensor.nbytes
    return metadata, tensors
