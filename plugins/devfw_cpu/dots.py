"""The instructions that multiply bytes. Each lane adds the products of the few numbers in one 32-bit word."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache

from devfw.ir.dtypes import INT8, INT16, UINT8, DType
from devfw_cpu import isa
from devfw_cpu.isa import Isa

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@dataclass(frozen=True)
class Dot:
    """Weights are signed, and the other factor is an `operand`. `features` are LLVM's names for what it needs."""

    name: str
    operand: DType
    features: tuple[str, ...] = ()

    @property
    def depth(self) -> int:
        """How many numbers a word holds."""
        return 4 // self.operand.itemsize

    def shift(self, codes: DType) -> int:
        """What is added to a code to make an operand of it."""
        return 0 if self.operand in (codes, INT16) else 128 if self.operand == UINT8 else -128


AMX = Dot("amx", UINT8, ("amx-tile", "amx-int8", "avx512vnni"))
AVX512_VNNI = Dot("vnni", UINT8, ("avx512vnni",))
AVX_VNNI = Dot("vnni", UINT8, ("avxvnni",))
SDOT = Dot("sdot", INT8, ("dotprod",))
# Before VNNI, x86 adds the products of bytes in 16 bits, which saturates. It multiplies pairs of 16 bits exactly.
PLAIN = Dot("plain", INT16)

NAMES = ("amx", "vnni", "sdot", "plain")  # Best first.
_BY_ISA = {"avx512": (AMX, AVX512_VNNI), "avx2": (AVX_VNNI,), "neon": (SDOT,)}


def runnable(path: Isa) -> list[Dot]:
    """Those that this machine can run on a code path, best first."""
    present = (dot for dot in _BY_ISA.get(path.name, ()) if isa.host_features().issuperset(dot.features))
    return [*(dot for dot in present if dot != AMX or sys.platform == "linux"), PLAIN]


def best(path: Isa, limit: str) -> Dot:
    return next(dot for dot in runnable(path) if NAMES.index(dot.name) >= NAMES.index(limit))


@cache
def may_use_tiles() -> bool:
    """Ask Linux for AMX's registers. Signal stacks must be larger from then on, so this waits until it is needed."""
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))) == 0)
