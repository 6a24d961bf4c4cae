"""What a backend that generates its own kernels needs beside the IR. These names are public: see docs/kit.md."""

from devfw.errors import index_out_of_range
from devfw.fusion import (
    Buffer,
    Expr,
    Kernel,
    Layout,
    Place,
    Policy,
    Quantized,
    Schedule,
    Write,
    load,
    places,
    quantized,
    reindex,
    schedule,
    sum_single_columns,
    unwidened,
    walk,
)
from devfw.hookspecs import Finding, KernelTime
from devfw.ir.decompositions import decomposed
from devfw.kit.arena import Arena
from devfw.kit.faults import IndexCheck, IndexFaults
from devfw.kit.staging import ceil_div, stages
from devfw.kit.variants import Variants
from devfw.sizes import always, apply, bucket, now, reader, varies
from devfw.support.parallel import parallel_map

__all__ = [
    "Arena",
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
    "Quantized",
    "Schedule",
    "Variants",
    "Write",
    "always",
    "apply",
    "bucket",
    "ceil_div",
    "decomposed",
    "index_out_of_range",
    "load",
    "now",
    "parallel_map",
    "places",
    "quantized",
    "reader",
    "reindex",
    "schedule",
    "stages",
    "sum_single_columns",
    "unwidened",
    "varies",
    "walk",
]
