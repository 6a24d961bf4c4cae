"""What the kernels may use, from a Target and the options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from devfw import ConfigError
from devfw_vulkan.families import FAMILIES, Family, Fragments
from devfw_vulkan.linker import MAX_PUSH_WORDS

# What Vulkan promises of every device. The last resort of every kernel rule fits in these.
GUARANTEED = {
    "max_num_threads": 128,
    "max_block_size_x": 128,
    "max_shared_memory_per_block": 16384,
    "max_push_constants_size": 128,
    "max_workgroup_count": 65535,
    "max_allocation_size": 1 << 30,
}
_LEAST = {**GUARANTEED, "max_workgroup_count": 1, "max_allocation_size": 1 << 16, "compute_units": 1}


@dataclass(frozen=True)
class Capabilities:
    family: Family
    threads: int  # A power of two.
    shared_bytes: int
    push_words: int
    workgroups: int
    allocation_bytes: int
    mappable_bytes: int
    units: int
    matrix: tuple[int, int, int] | None  # The cooperative matrix's M, N and K.
    fragments: Fragments | None  # How it lies in registers, where that is known.
    prefers_matrices: bool  # Otherwise only the tuner chooses them.
    subgroup_size: int
    integer_dots: bool  # Whether a dot product of four bytes is one instruction.
    float_atomics: bool  # Whether scatters may add floats atomically, and so in any order.
    preserves_inf_nan: bool
    software: bool
    splits: bool  # Whether workgroups may share a tile: see shaders/lib/splits.glsl.
    is_unified: bool  # Whether the host and the device have the same memory.
    corrections: tuple[tuple[tuple[int, ...], float], ...] = ()  # Tilings, with their timings over their estimates.

    @staticmethod
    def of(real: Mapping[str, Any], asked: Mapping[str, Any], *, cooperative: bool) -> Capabilities:
        """A Target may lower what the device really has, but never raise it."""
        attrs = {**real, **asked}
        for name, least in _LEAST.items():
            if attrs[name] < least:
                raise ConfigError(
                    f"the target's {name} is {attrs[name]}, and the Vulkan backend needs at least {least}"
                )

        if attrs["family"] not in FAMILIES:
            raise ConfigError(f"the target's family is {attrs['family']!r}, which is none of {', '.join(FAMILIES)}")
        family, is_software = FAMILIES[attrs["family"]], attrs["device_type"] == "software"

        def lower(name: str) -> Any:
            return min(real[name], attrs[name])

        offered = {tuple(shape) for shape in real["cooperative_matrix_shapes"]}
        shapes = [shape for shape in attrs["cooperative_matrix_shapes"] if shape in offered and set(shape) <= {8, 16}]
        threads = min(lower("max_num_threads"), lower("max_block_size_x"), family.threads)
        cooperative = cooperative and 4 * real["cooperative_matrix_subgroup_size"] <= threads
        cooperative = cooperative and family.matrices is not False
        return Capabilities(
            family=family,
            threads=1 << threads.bit_length() - 1,
            shared_bytes=lower("max_shared_memory_per_block"),
            push_words=min(lower("max_push_constants_size") // 4, MAX_PUSH_WORDS),
            workgroups=lower("max_workgroup_count"),
            # Some drivers compute offsets within a buffer in 32 bits.
            allocation_bytes=min(lower("max_allocation_size"), 1 << 32) // 256 * 256,
            mappable_bytes=lower("mappable_memory_size"),
            units=attrs["compute_units"],
            matrix=max(shapes) if shapes and cooperative and lower("supports_float16") else None,
            fragments=FAMILIES[real["family"]].fragments if family.fragments and not is_software else None,
            prefers_matrices=bool(family.matrices),
            subgroup_size=real["cooperative_matrix_subgroup_size"],
            integer_dots=lower("supports_integer_dot_product") and attrs["accelerates_integer_dot_product"],
            float_atomics=lower("supports_float32_atomic_add"),
            preserves_inf_nan=lower("preserves_inf_nan"),
            software=is_software,
            # A software driver gains nothing, and before Metal 3.2 one workgroup need not see what another wrote.
            splits=not is_software and "MoltenVK" not in (real["driver_name"], attrs["driver_name"]),
            is_unified=attrs["device_type"] in ("integrated", "software") and lower("mappable_memory_size") > 0,
        )

    def without_matrices(self) -> Capabilities:
        return replace(self, matrix=None, fragments=None)

    def plainest(self) -> Capabilities:
        """For a second try after the driver has failed to compile a shader."""
        shared_bytes = GUARANTEED["max_shared_memory_per_block"]
        return replace(
            self,
            matrix=None,
            fragments=None,
            integer_dots=False,
            float_atomics=False,
            threads=GUARANTEED["max_num_threads"],
            shared_bytes=shared_bytes,
        )
