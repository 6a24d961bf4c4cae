"""Machine code loads wherever the process has room for it, and is freed with its routine."""

import sys

import pytest

from devfw_cpu.codegen import jit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="depends on how Linux maps memory")


def test_code_reaches_its_constants_in_a_fragmented_address_space(python):
    """A process that has run for long has small gaps far apart, and code reaches only 2 GiB."""
    python("""
        import ctypes, mmap
        from devfw_cpu import isa
        from tests.cpu.graphs import assert_close, case, plan_for

        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_size_t

        def reserve(size):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_size_t(0))

        def check(name):
            graph, arrays = case(name)
            assert_close(graph, arrays, plan_for(graph, next(iter(isa.runnable().values()))).run(arrays))

        check("matmul-narrow")
        start = reserve(64 << 30)
        while reserve(mmap.PAGESIZE) > start:  # Linux hands out the highest gap first.
            pass
        for gap in range(start + (4 << 30), start + (64 << 30), 4 << 30):
            assert libc.munmap(ctypes.c_size_t(gap), ctypes.c_size_t(mmap.PAGESIZE)) == 0
        check("softmax")
    """)


def test_a_dropped_routine_is_unmapped(best):
    def executable(address):
        with open("/proc/self/maps") as maps:
            ranges = [line.split()[0].split("-") for line in maps if "x" in line.split()[1]]
        return any(int(low, 16) <= address < int(high, 16) for low, high in ranges)

    routine = jit.Routine(jit.machine_code(f"define void @{jit.ENTRY}() {{ ret void }}", best))
    address = routine.address
    assert executable(address)
    del routine
    assert not executable(address)
