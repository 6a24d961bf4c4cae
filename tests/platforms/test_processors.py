"""Where processors, and what systems tell of them, differ."""

import ctypes
import os
import struct
import types

import numpy as np
import pytest

from devfw.ir import evaluate, ops
from devfw.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8
from devfw_cpu import host, isa
from tests.cpu.graphs import Maker, plan_for


@pytest.mark.parametrize("path", isa.runnable().values(), ids=lambda path: path.name)
@pytest.mark.parametrize("integer", [UINT8, INT32, INT64], ids=str)
@pytest.mark.parametrize("real", [FLOAT32, FLOAT64], ids=str)
def test_a_float_that_no_integer_holds_casts_as_in_the_reference(path, integer, real):
    """x86 gives the lowest integer and Arm the nearest. Either way `devfw check` must find no departure."""
    m = Maker()
    values = np.tile(np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 2.0**63, -2.5], real), 5)
    graph = m.graph(ops.cast(m.given(values), integer))
    np.testing.assert_array_equal(plan_for(graph, path).run(m.arrays)[0], evaluate(graph, m.arrays)[0])


def windows_query(relation, records, length):
    """Three cores, of which one spans two processor groups."""
    answer = b"".join(struct.pack("<II", relation, size).ljust(size, b"\1") for size in (48, 64, 48))
    length._obj.value = len(answer)
    if records is not None:
        records.raw = answer
    return records is not None


def macos_query(name, value, size, *new_value):
    value._obj.value = {b"hw.physicalcpu": 3}[name]


@pytest.mark.parametrize(
    ("system", "functions", "cores"),
    [
        ("win32", {"GetLogicalProcessorInformationEx": windows_query}, 3),
        ("win32", {"GetLogicalProcessorInformationEx": lambda *arguments: 0}, 6),
        ("darwin", {"sysctlbyname": macos_query}, 3),
        ("darwin", {"sysctlbyname": lambda *arguments: -1}, 6),
        ("freebsd14", {}, 6),
    ],
)
def test_cores_are_physical_ones_where_the_system_tells(system, functions, cores, monkeypatch):
    monkeypatch.setattr(host, "sys", types.SimpleNamespace(platform=system))
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    for opener in ("CDLL", "WinDLL"):
        monkeypatch.setattr(ctypes, opener, lambda name: types.SimpleNamespace(**functions), raising=False)
    assert host.usable_cores() == cores
