"""What the reader and the writer agree on. Tests hold both to `schema/program.fbs`."""

import struct
from enum import IntEnum

import numpy as np

from devfw.ir import dtypes

IDENTIFIER = b"DFWP"
VERSION = 2  # The newest that can be read. A file gets the oldest that can hold it.
LANGUAGE_MARK = "language:description"  # The weight that only a language model has.
ALIGNMENT = 64
TRAILER = struct.Struct("<QQI4s")  # The FlatBuffer's length, the file's, the FlatBuffer's CRC-32, the identifier.

SCALAR_TYPES = (
    *(dtypes.BOOL, dtypes.UINT8, dtypes.INT8, dtypes.INT16, dtypes.INT32, dtypes.INT64),
    *(dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32, dtypes.FLOAT64),
    *map(np.dtype, ("complex64", "complex128", "uint16", "uint32", "uint64")),
)
TREE_KINDS = ("leaf", "constant", "tuple", "list", "dict")


class Kind(IntEnum):
    """The schema's ArgumentKind."""

    NOTHING = 0
    BOOLEAN = 1
    INTEGER = 2
    REAL = 3
    TEXT = 4
    TYPE = 5
    VALUE = 6
    WEIGHT = 7
    STATE = 8
    LIST = 9
    BLOCK = 10


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT
