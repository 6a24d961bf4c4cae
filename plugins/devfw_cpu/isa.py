"""The instruction sets that code is generated for."""

import sys
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from devfw.ir.dtypes import DType


@dataclass(frozen=True)
class Isa:
    """One code path. A register tile of the matrix product is `tile_rows` by `tile_vectors` vectors."""

    name: str
    llvm_cpu: str
    vector_bytes: int
    registers: int
    tile_rows: int
    tile_vectors: int
    converts_halves: bool

    @property
    def has_avx(self) -> bool:
        """Whether code may name AVX's instructions."""
        return self.vector_bytes > 16

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)

    @property
    def fetch_cost(self) -> int:
        """About how many float32 multiplications a core makes while one number arrives from beyond its own caches."""
        return self.vector_bytes * 3 // 8

    def cost_of_column(self, rows: int) -> float:
        """Multiplying `rows` by a column of weights while prefetching the next. The two overlap, but not wholly."""
        return max(rows, self.fetch_cost) + min(rows, self.fetch_cost) / 2

    def panel_width(self, dtype: DType) -> int:
        return self.tile_vectors * self.lanes(dtype)


# A tile's sums, one row of the panel and one broadcast operand fill the registers. AVX-512 has room for more rows, but
# each row takes one of x86's 16 general registers for its address.
AVX512 = Isa("avx512", "x86-64-v4", 64, registers=32, tile_rows=8, tile_vectors=2, converts_halves=True)
AVX2 = Isa("avx2", "x86-64-v3", 32, registers=16, tile_rows=6, tile_vectors=2, converts_halves=True)
NEON = Isa("neon", "generic", 16, registers=32, tile_rows=5, tile_vectors=4, converts_halves=True)
GENERIC = Isa("generic", "", 16, registers=16, tile_rows=4, tile_vectors=2, converts_halves=False)

_X86_V3 = {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_X86_V4 = _X86_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


@cache
def architecture() -> str:
    """The first part of the process's LLVM triple, such as "x86_64" or "aarch64"."""
    name: str = llvm.get_process_triple().split("-")[0]
    return "aarch64" if name == "arm64" else name


@cache
def host_features() -> frozenset[str]:
    """LLVM's names for the extensions of this processor."""
    if sys.platform == "darwin" and architecture() == "aarch64":  # LLVM does not look there.
        return frozenset({"dotprod"})
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:
        return frozenset()


@cache
def runnable() -> dict[str, Isa]:
    """The code paths that this machine can run, best first."""
    found = [NEON] if architecture() == "aarch64" else []
    if architecture() == "x86_64":
        found = [isa for isa, needs in ((AVX512, _X86_V4), (AVX2, _X86_V3)) if needs <= host_features()]
    return {isa.name: isa for isa in (*found, GENERIC)}
