"""Tensors of a file, and their types."""

import math
from pathlib import Path, PureWindowsPath

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from devfw.errors import ProgramError, Unsupported
from devfw.ir import dtypes
from devfw.ir.dtypes import FLOAT32, INT8, INT32, INT64, UINT8, Array, DType
from devfw.program.binary import open_file, span
from devfw.program.limits import tensor_bytes

# The integers that the IR lacks, each with the type that holds its values here, and their range.
WIDENED: dict[str, tuple[DType, int, int]] = {
    "UINT2": (UINT8, 0, 3),
    "INT2": (INT8, -2, 1),
    "UINT4": (UINT8, 0, 15),
    "INT4": (INT8, -8, 7),
    "UINT16": (INT32, 0, 2**16 - 1),
    "UINT32": (INT64, 0, 2**32 - 1),
    "UINT64": (INT64, 0, 2**63 - 1),
}
_BITS = {"UINT2": 2, "INT2": 2, "UINT4": 4, "INT4": 4, "FLOAT4E2M1": 4}
# Tensors that are not mapped may take this many times the bytes of the files, and so many more for sparse ones.
_MOST_GROWTH, _SPARE_BYTES = 16, 1 << 30


def type_name(code: int) -> str:
    if code not in TensorProto.DataType.values():
        raise ProgramError(f"there is no type of number {code}")
    return str(TensorProto.DataType.Name(code))


def dtype_of(code: int) -> DType:
    """The type itself, for what a model takes, gives or casts to."""
    if type_name(code) == "UNDEFINED" or (dtype := helper.tensor_dtype_to_np_dtype(code)) not in dtypes.ALL:
        raise Unsupported(f"the type {type_name(code).lower()}")
    return np.dtype(dtype)


def stored_dtype(code: int) -> DType:
    """The type of a weight: its own, or a wider one."""
    name = type_name(code)
    return WIDENED[name][0] if name in WIDENED else FLOAT32 if name.startswith(("FLOAT8", "FLOAT4")) else dtype_of(code)


class Tensors:
    """Decodes the tensors of the model at `path`, which has `size` bytes."""

    def __init__(self, path: Path | None, size: int) -> None:
        self._path = path
        self._files: dict[Path, memoryview] = {}
        self._room = _MOST_GROWTH * size + _SPARE_BYTES

    def _take_room(self, count: int) -> None:
        """A function's constant is decoded for each call, and many tensors can name the same external bytes."""
        self._room -= count
        if self._room < 0:
            raise ProgramError(f"its tensors are over the limit of {_MOST_GROWTH} times its size")

    def dense(self, tensor: TensorProto) -> Array:
        dtype, shape = stored_dtype(tensor.data_type), tuple(tensor.dims)
        size = tensor_bytes(shape, dtype)
        try:
            array = self._external(tensor) if tensor.data_location == tensor.EXTERNAL else numpy_helper.to_array(tensor)
            if array.dtype == np.uint64 and array.max(initial=0) > WIDENED["UINT64"][2]:
                raise Unsupported("numbers of the type uint64 from 2**63 on")
            array = array.view(UINT8) != 0 if dtype == dtypes.BOOL else array
            is_mapped = tensor.data_location == tensor.EXTERNAL and array.dtype == dtype and array.flags.aligned
            self._take_room(0 if is_mapped and dtype != dtypes.BOOL else size)
            return np.require(array.reshape(shape), dtype, ["ALIGNED"])
        except (TypeError, ValueError) as error:
            raise ProgramError(f"the data of the tensor {tensor.name!r} does not fit its shape: {error}") from error

    def sparse(self, tensor: SparseTensorProto) -> Array:
        values, places = self.dense(tensor.values), self.dense(tensor.indices)
        self._take_room(tensor_bytes(tensor.dims, values.dtype))
        array = np.zeros(tuple(tensor.dims), values.dtype)
        array.put(places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), array.shape), values)
        return array

    def _external(self, tensor: TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        dtype, bits = helper.tensor_dtype_to_np_dtype(tensor.data_type), _BITS.get(type_name(tensor.data_type))
        size = -(-math.prod(tensor.dims) * (bits or 8 * dtype.itemsize) // 8)
        location = entries.get("location", "")
        try:
            if int(entries.get("length") or size) < size:
                raise ProgramError(f"it has too few bytes for the tensor {tensor.name!r}")
            data = span(self._file(location), int(entries.get("offset") or 0), size, f"the tensor {tensor.name!r}")
        except ProgramError as error:
            raise ProgramError(f"its external data {location!r}: {error}") from error
        if bits is None:
            return np.frombuffer(data, dtype.newbyteorder("<") if dtype.kind in "iuf" and dtype.itemsize > 1 else dtype)
        return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(data)))

    def _file(self, location: str) -> memoryview:
        """A file may name any other, and would hand its bytes to whoever sees the outputs."""
        if self._path is None:
            raise ProgramError("a model that is given as bytes has no folder. Give its path")
        name = PureWindowsPath(location)  # This knows both kinds of slash, and drives.
        try:
            path, model = self._path.parent.joinpath(*name.parts).resolve(), self._path.resolve()
        except (OSError, RuntimeError) as error:  # Links that go round in a circle.
            raise ProgramError(f"it cannot be read: {error}") from error
        # In the Hugging Face cache, the model and its data are both links into one folder of blobs.
        is_cached = path.parent == model.parent and model.parent.name == "blobs"
        is_inside = path.is_relative_to(self._path.parent.resolve()) or is_cached
        if name.anchor or ".." in name.parts or not is_inside:
            raise ProgramError("it lies outside the model's folder, and devfw reads nothing from there")
        if path not in self._files:
            self._files[path] = open_file(path)
            self._room += _MOST_GROWTH * len(self._files[path])
        return self._files[path]
