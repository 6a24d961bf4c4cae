"""Every path of the kernels against the IR's meaning, on every instruction set."""

import dataclasses

import llvmlite.binding as llvm
import numpy as np
import pytest

import devfw
from devfw import testing
from devfw.ir import ops
from devfw_cpu import isa
from devfw_cpu.codegen import jit
from tests.cpu.graphs import CASES, Maker, assert_close, case, fenced, plan_for

LOWER = list(isa.runnable())[1:]
FOREIGN = [other for other in (isa.AVX512, isa.AVX2, isa.NEON) if other.name not in isa.runnable()]


def check(name, path):
    graph, arrays = case(name)
    alone = plan_for(graph, path).run([fenced(array, at_end=True) for array in arrays])
    assert_close(graph, arrays, alone)
    shared = plan_for(graph, path, threads=4).run([fenced(array, at_end=False) for array in arrays])
    np.testing.assert_array_equal(shared[0], alone[0], "how the work is divided must not change a bit")


@pytest.mark.parametrize("name", CASES)
def test_best_path(name, best):
    check(name, best)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("lower", LOWER)
def test_lower_paths(name, lower):
    check(name, isa.runnable()[lower])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("foreign", FOREIGN, ids=lambda path: path.name)
def test_tile_shapes_of_other_machines(name, foreign, best):
    """LLVM splits or widens any vector, so another machine's geometry can run on this one."""
    check(name, dataclasses.replace(foreign, llvm_cpu=best.llvm_cpu, converts_halves=best.converts_halves))


@pytest.mark.slow
@pytest.mark.parametrize("foreign", FOREIGN, ids=lambda path: path.name)
def test_code_compiles_for_other_machines(foreign, best, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = "aarch64-unknown-linux-gnu" if foreign is isa.NEON else "x86_64-unknown-linux-gnu"
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=foreign.llvm_cpu)
    stand_in = dataclasses.replace(foreign, name="stand-in", llvm_cpu=best.llvm_cpu)
    texts, load = set(), jit.load
    monkeypatch.setattr(jit, "load", lambda code: (code.isa == stand_in and texts.add(code.text()), load(code))[1])
    for name in CASES:
        plan_for(case(name)[0], stand_in)
    assembly = "".join(machine.emit_assembly(llvm.parse_assembly(text)) for text in texts)
    assert {"avx512": "zmm", "avx2": "ymm", "neon": "fmla"}[foreign.name] in assembly


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "options"),
    [*((lower, {}) for lower in LOWER), (next(iter(isa.runnable())), {"fusion": False, "threads": 3})],
)
def test_conformance(path, options):
    target = devfw.Target.from_device("cpu").replace(isa=path)
    assert [result for result in testing.run(target, options=options) if result.outcome != "passed"] == []


def test_attention_never_reads_beyond_the_limit(best):
    for queries in (1, 40):
        m = Maker()
        q, k, v = m.input(1, 2, queries, 16), m.input(1, 2, 200, 16), m.input(1, 2, 200, 16)
        graph = m.graph(ops.attention(q, k, v, 0.25, limit=m.given(np.full((1, queries), 50, np.int32))))
        poisoned = [array.copy() for array in m.arrays]
        poisoned[1][:, :, 50:] = poisoned[2][:, :, 50:] = np.nan
        assert_close(graph, m.arrays, plan_for(graph, best).run(poisoned))


def test_a_long_sum_keeps_its_precision(best):
    m = Maker()
    graph = m.graph(ops.reduce(m.given(np.full(5_000_001, 0.1, np.float32)), "sum", [0]))
    np.testing.assert_allclose(plan_for(graph, best).run(m.arrays)[0], 500_000.1, rtol=1e-6)
