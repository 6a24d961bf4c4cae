"""What Vulkan does not tell about a GPU, for each family of them.

A *unit* is what runs a workgroup: NVIDIA's SM, AMD's CU, Intel's subslice or Xe core. A register is 32 bits of one
invocation. Only NVIDIA's figures have been held to timings. Intel's and AMD's registers have been held to Mesa's
compilers by scripts/gpus, and the rest follows the layout of the hardware.
"""

from typing import NamedTuple

KIB = 1024


class Fragments(NamedTuple):
    """How cooperative matrices lie in registers: see shaders/lib/fragments.glsl."""

    line_lanes: int
    run: int


class Family(NamedTuple):
    registers: int  # An invocation that needs more spills them.
    simd: int  # The subgroup size for cooperative matrices. 0 is the driver's own.
    threads: int  # Of the largest workgroup that is worth having.
    units: int  # Where the driver does not say. 0 is a figure by the device's type.
    unit_registers: int
    unit_shared_bytes: int
    unit_speed: int  # FMAs in a nanosecond.
    matrices: bool | None  # Whether the cooperative matrices on offer are hardware. For None, only a timing tells.
    fragments: Fragments | None = None  # Where they are known.
    outer_products: bool = False  # See shaders/lib/gemm_scalar.glsl.
    packs_halves: bool = False  # Whether the driver rounds to the nearest half, and keeps subnormals, inf and NaN.
    is_measured: bool = False  # Then there is no calibration.

    @property
    def is_lean(self) -> bool:
        """Whether kernels must save registers."""
        return self.registers <= 128

    @property
    def slowness(self) -> float:
        """Of a unit, beside the H100's to which the estimates are fitted."""
        return _NVIDIA.unit_speed / self.unit_speed

    def shared_bytes(self, threads: int) -> int:
        """The most that a workgroup should take, so that a unit holds the 256 invocations which keep it busy."""
        return self.unit_shared_bytes * min(threads, 256) // 256


_NVIDIA = Family(
    registers=255,  # The most that an instruction can name.
    simd=32,  # A warp.
    threads=1024,
    units=0,  # The driver says.
    unit_registers=64 * KIB,
    unit_shared_bytes=228 * KIB,  # An H100's. A workgroup gets 48 KiB at most on any model.
    unit_speed=218,  # An H100's 128 lanes at 1.7 GHz.
    matrices=True,  # The driver offers them only with tensor cores.
    fragments=Fragments(4, 2),  # PTX documents which elements they are, and the order is that of driver 580.
    packs_halves=True,
    is_measured=True,
)
_GEN9 = Family(
    registers=124,  # A hardware thread has 128 of eight lanes, and a few hold its payload. At 16 lanes, half as many.
    simd=8,  # The width that leaves each invocation all of them.
    threads=256,  # At that width a subslice holds 448 invocations, so a larger workgroup forces 16 lanes, and spills.
    units=6,  # An Iris. An HD has 3, and too high a figure only splits work more finely.
    unit_registers=56 * KIB,  # 8 EUs of 7 threads.
    unit_shared_bytes=64 * KIB,
    unit_speed=67,  # 64 lanes at 1.05 GHz.
    matrices=False,  # Mesa 25.0 offers emulated ones, which take 20 times the code.
    outer_products=True,  # Only so do 8 by 8 sums fit in the registers.
)
_XE = _GEN9._replace(
    units=6,  # 96 EUs, in sixteens.
    unit_registers=112 * KIB,  # 16 EUs of 7 threads.
    unit_shared_bytes=128 * KIB,
    unit_speed=166,  # 128 lanes at 1.3 GHz.
)
_ARC = _XE._replace(
    units=32,  # An A770.
    unit_registers=128 * KIB,  # 16 EUs of 8 threads.
    unit_speed=269,  # 128 lanes at 2.1 GHz.
    matrices=True,  # XMX, whose instruction is eight lanes wide. At the driver's own 32, every kernel spills.
)
_XE2 = _ARC._replace(
    simd=16,  # Its registers and its matrix instruction are twice as wide.
    units=0,  # From 7 in a laptop to 20 on a card.
    matrices=None,  # Real in Xe2, but every Intel GPU that is not known comes here.
)
_GCN = Family(
    registers=256,
    simd=64,  # A wavefront.
    threads=1024,
    units=0,  # The driver says.
    unit_registers=64 * KIB,  # 4 SIMDs of 256 registers of 64 lanes.
    unit_shared_bytes=64 * KIB,
    unit_speed=83,  # 64 lanes at 1.3 GHz.
    matrices=False,  # AMD's own drivers offer emulated ones on every GPU.
)
_RDNA = _GCN._replace(
    simd=0,  # It runs 32 or 64 lanes, and nothing spills at the driver's choice.
    unit_speed=140,  # 64 lanes at 2.2 GHz.
)
_RDNA3 = _RDNA._replace(
    unit_registers=96 * KIB,  # On the larger models.
    matrices=True,  # WMMA.
)
_DEFAULT = Family(
    registers=112,  # A little below Intel's, which has the fewest among desktops.
    simd=0,
    threads=256,  # Phones give larger workgroups fewer registers.
    units=0,
    unit_registers=32 * KIB,  # Half of a desktop's, like the next two.
    unit_shared_bytes=32 * KIB,
    unit_speed=64,
    matrices=None,
)
_APPLE = _DEFAULT._replace(
    registers=128,  # The most that a thread can have.
    simd=32,  # A SIMD-group.
    units=8,  # The cores of an M1.
    unit_registers=52 * KIB,
    unit_shared_bytes=64 * KIB,  # Twice what a workgroup may take.
    unit_speed=166,  # 128 lanes at 1.3 GHz.
)
_ADRENO = _DEFAULT._replace(
    simd=64,  # The narrower of its two waves, which leaves an invocation more registers.
    units=3,  # A phone's has 2 to 6.
    unit_speed=150,  # 256 lanes at 0.6 GHz.
)

FAMILIES = {
    "nvidia": _NVIDIA,
    "intel-gen9": _GEN9,
    "intel-xe": _XE,
    "intel-arc": _ARC,
    "intel-xe2": _XE2,
    "amd-gcn": _GCN,
    "amd-rdna": _RDNA,
    "amd-rdna3": _RDNA3,
    "apple": _APPLE,
    "adreno": _ADRENO,
    "default": _DEFAULT,
    # It is there for tests, so it keeps lavapipe's matrices, emulated though they are.
    "software": _NVIDIA._replace(simd=0, fragments=Fragments(8, 1), packs_halves=False),
}

_INTEL, _AMD = 0x8086, 0x1002
_VENDORS = {0x10DE: "nvidia", 0x106B: "apple", 0x5143: "adreno", 0x4D4F4351: "adreno"}  # The last is on Windows.
# By the upper byte of the PCI id. Generations 8 and 11 are built like 9, and Meteor and Arrow Lake like Xe.
_INTEL_IDS = {
    "intel-gen9": (0x0A, 0x16, 0x19, 0x1A, 0x22, 0x31, 0x3E, 0x45, 0x4E, 0x59, 0x5A, 0x87, 0x8A, 0x9B),
    "intel-xe": (0x46, 0x49, 0x4C, 0x7D, 0x9A, 0xA7, 0xB6),
    "intel-arc": (0x56,),
}


def identify(vendor_id: int, device_id: int, *, narrowest_subgroup: int, has_mixed_dots: bool) -> str:
    """AMD's ids follow no order. RDNA brought subgroups of 32, and RDNA 3 a dot product of signed with unsigned."""
    if vendor_id == _INTEL:
        return next((name for name, ids in _INTEL_IDS.items() if device_id >> 8 in ids), "intel-xe2")
    if vendor_id == _AMD:
        return "amd-gcn" if narrowest_subgroup != 32 else "amd-rdna3" if has_mixed_dots else "amd-rdna"
    return _VENDORS.get(vendor_id, "default")
