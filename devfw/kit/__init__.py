"""What a backend that generates its own kernels needs beside the IR. These names are public: see docs/kit.md."""

from devfw.errors import index_out_of_range
from devfw.fusion import (
    Buffer,
    Expr,
    Kernel,
    Layout,
    Place,
    Policy,
    Schedule,
    Write,
    load,
    places,
    plan_memory,
    quantized,
    reindex,
    schedule,
    sum_single_columns,
    unwidened,
    walk,
)
from devfw.hookspecs import Finding, KernelTime
from devfw.ir.decompositions import decomposed
from devfw.kit.faults import IndexCheck, IndexFaults
from devfw.kit.staging import ceil_div, stages
from devfw.support.parallel import parallel_map

__all__ = [
    "Buffer",
    "Expr",
    "Finding",
    "IndexCheck",
    "IndexFaults",
    "Kernel",
    "KernelTime",
    "Layout",
    "Place",
    "Policy",
    "Schedule",
    "Write",
    "ceil_div",
    "decomposed",
    "index_out_of_range",
    "load",
    "parallel_map",
    "places",
    "plan_memory",
    "quantized",
    "reindex",
    "schedule",
    "stages",
    "sum_single_columns",
    "unwidened",
    "walk",
]
