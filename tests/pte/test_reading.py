"""What a .pte is lifted to, and what is said of one that cannot be."""

import os
import pickle
import shutil
import struct
from collections import Counter

import numpy as np
import pytest

import devfw
from devfw.frontends.pte.container import Container
from devfw.frontends.pte.method import Plan
from devfw.frontends.pte.xnnpack_nodes import KINDS
from devfw.fusion import quantized
from devfw.ir import Graph, dtypes, evaluate, ops
from devfw.lowering.scope import Scope
from devfw.passes import optimize
from devfw.program import Call, Dim, Ref, limits
from devfw.program.binary import Table
from devfw.runtime.signature import example_shape
from tests.pte.samples import FOLDER, RUNNABLE, assert_right, calls, pte


def load(path, data=None):
    return devfw.load(path, data, device="reference")


def optimized(name):
    program = devfw.Program.read(pte(name))
    method = program.methods["forward"]
    inputs = [ops.placeholder(example_shape(spec), spec.dtype) for spec in method.inputs]
    scope = Scope(program.weights, {Ref(position): x for position, x in enumerate(inputs)})
    scope.lower(method.calls)
    return optimize(Graph(inputs, scope.resolve(method.results)))


def edited(name, folder, *replacements):
    data = pte(name).read_bytes()
    for old, new in replacements:
        assert old in data and len(old) == len(new)
        data = data.replace(old, new)
    (folder / "edited.pte").write_bytes(data)
    return folder / "edited.pte"


def test_the_fixtures_hold_every_kind_of_xnnpack_node():
    found = set()
    for name in RUNNABLE:
        container = Container(pte(name), memoryview(pte(name).read_bytes()), [])
        for plan in container.plans:
            found.update(
                node[0] for graph in Plan(plan, container, {}).delegates for node in getattr(graph, "nodes", ())
            )
    assert found == set(KINDS) == set(range(1, 48))


@pytest.mark.parametrize("name", ["cnn_xnnpack", "dynimage_xnnpack", "static_xnnpack"])
def test_layout_transposes_vanish(name):
    """Only an image that enters or leaves changes its layout. A permute before a sum only names its axes."""
    graph = optimized(name)
    summed = {node.inputs[0].inputs[0] for node in graph.nodes if node.op == "reduce"}
    moves = [node for node in graph.nodes if node.op == "permute" and 1 not in node.shape[1:] and node not in summed]
    assert len(moves) <= sum(node.ndim == 4 for node in (*graph.inputs, *graph.outputs))


@pytest.mark.parametrize("name", [name for name in RUNNABLE if name.startswith(("encoder", "decoder", "attention"))])
def test_attention_and_norms_are_whole_again(name):
    counts = Counter(node.op for node in optimized(name).nodes)
    assert (counts["attention"], counts["softmax"]) == (1, 0)
    assert counts["norm"] == {"encoder": 3, "decoder": 2, "attention": 0}[name.split("_")[0]]


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        *[(name, 8) for name in ("dynamic8_xnnpack", "dynamic8_portable", "pertensor_xnnpack", "channels8_vulkan")],
        *[(name, 4) for name in ("groups_xnnpack", "groups_vulkan", "channels4_vulkan", "weights4_vulkan")],
    ],
)
def test_quantized_weights_reach_backends_packed(name, bits):
    packed = [quantized(node.inputs[1]) for node in optimized(name).nodes if node.op == "matmul"]
    assert {weight and weight.bits for weight in packed} == {bits}


@pytest.mark.parametrize("op", ["mixed_linear", "mixed_mm"])
def test_the_mixed_products_scale_each_stored_row(op):
    random = np.random.default_rng(0)
    x, weight, scales = random.random((2, 4), np.float32), random.integers(-9, 9, (4, 4), np.int8), random.random(4)
    given = ops.placeholder(x.shape, x.dtype)
    scope = Scope({}, {Ref(0): given, Ref(1): ops.constant(weight), Ref(2): ops.constant(scales, dtypes.FLOAT32)})
    scope.lower([Call(f"quantized_decomposed.{op}.default", (Ref(0), Ref(1), Ref(2), None), (3,))])
    floats = weight * scales[:, None]
    (result,) = evaluate(Graph([given], [scope.resolve(Ref(3))]), [x])
    np.testing.assert_allclose(result, x @ (floats.T if op == "mixed_linear" else floats), atol=1e-5)


def test_methods_share_their_weights_and_state():
    assert len(devfw.Program.read(pte("multimethod_xnnpack")).weights) == 4
    assert len(devfw.Program.read(pte("sharing_portable")).state) == 1


def test_constant_methods():
    assert load(pte("multimethod_xnnpack")).method("get_width")() == 4
    model = load(pte("scalars_portable"))
    assert [model.method(f"get_{name}")() for name in ("name", "ids", "ratio")] == ["scalars", (1, 2), 0.5]
    np.testing.assert_array_equal(model.method("get_table")(), [0, 1, 2])


def test_reset_brings_back_the_stored_first_value():
    program = devfw.Program.read(pte("counter_portable"))
    model = devfw.compile(program, device="reference")
    for _ in range(2):
        assert_right("counter_portable", model, program)
        model.reset()


@pytest.mark.parametrize("name", ["dynbatch_portable", "dynbatch_xnnpack", "dynbatch_vulkan"])
def test_a_dynamic_input_is_bounded(name):
    assert devfw.Program.read(pte(name)).methods["forward"].inputs[0].shape[0] == Dim("in0_0", 8, 0, 8)
    model = load(pte(name))
    for shape in ((9, 3, 8, 6), (2, 2, 8, 6)):
        with pytest.raises(devfw.InputError):
            model(np.zeros(shape, np.float32))


def test_a_position_beyond_the_cache_is_an_input_error(device):
    (_, (*tensors, position), _), *_ = calls("cached_portable")
    with devfw.load(pte("cached_portable"), device=device) as model, pytest.raises(devfw.InputError, match="range"):
        model(*tensors, position + 9)


def test_a_missing_accelerator_is_reported_and_the_program_runs():
    assert devfw.Program.read(pte("mlp_xnnpack")).accelerators == ()
    program = devfw.Program.read(pte("device_xnnpack"))
    assert program.accelerators == ("cuda:1",)
    with pytest.warns(devfw.FallbackWarning, match="cuda:1"), devfw.compile(program) as model:
        assert_right("device_xnnpack", model, program)


def test_a_program_pickles():
    program = pickle.loads(pickle.dumps(devfw.Program.read(pte("kvcache_xnnpack"))))
    assert_right("kvcache_xnnpack", devfw.compile(program, device="reference"), program)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("external_portable", "external_xnnpack"),
        ("external_xnnpack", "external_portable"),
        ("external_portable_0.6.0", "external_xnnpack"),
    ],
)
def test_weights_in_a_ptd(name, other, tmp_path):
    path = shutil.copy(pte(name), tmp_path / "model.pte")
    with pytest.raises(devfw.ProgramError, match=r"model\.ptd is missing.*data="):
        load(path)
    right, wrong = FOLDER / f"{name}.ptd", FOLDER / f"{other}.ptd"
    with pytest.raises(devfw.ProgramError, match=f"missing from .*{wrong.name}"):
        load(path, wrong)
    with pytest.raises(devfw.ProgramError, match=r"absent\.ptd: no such file"):
        load(path, tmp_path / "absent.ptd")
    with pytest.raises(devfw.ProgramError, match="holds only weights"):
        load(right)
    for data in (right, str(right), [wrong, right]):
        assert_right(name, load(path, data), devfw.Program.read(path, data))


def test_a_ptd_of_another_model_with_the_same_names_is_refused(tmp_path):
    data = (FOLDER / "external_portable.ptd").read_bytes()
    swapped = data.replace(b"0.weight", b"?.weight").replace(b"2.weight", b"0.weight").replace(b"?.weight", b"2.weight")
    (tmp_path / "other.ptd").write_bytes(swapped)
    with pytest.raises(devfw.ProgramError, match=r"3,072 bytes in the \.ptd file, but 2,048"):
        load(pte("external_portable"), tmp_path / "other.ptd")


def test_an_unrelated_ptd_beside_a_program_is_not_opened(tmp_path):
    (tmp_path / "model.ptd").write_text("something else")
    assert devfw.Program.read(shutil.copy(pte("mlp_portable"), tmp_path / "model.pte")).weights


def test_all_that_is_missing_is_named_at_once(tmp_path):
    changes = (b"XnnpackBackend", b"CoreMLBackend_"), (b"aten::cumsum", b"mine::cumsum"), (b"aten::erf", b"aten::fre")
    with pytest.raises(devfw.Unsupported, match=r"CoreMLBackend.*aten::fre\.out, mine::cumsum\.out"):
        load(edited("partial_xnnpack", tmp_path, *changes))
    with pytest.raises(devfw.Unsupported, match=r"aten\.hnat\.default, aten\.uler\.default"):
        load(edited("mlp_vulkan", tmp_path, (b"aten.relu", b"aten.uler"), (b"aten.tanh", b"aten.hnat")))


def test_a_buffer_that_the_vulkan_exporter_froze_is_refused():
    with pytest.raises(devfw.ProgramError, match="froze a buffer"):
        load(pte("counter_vulkan"))


@pytest.mark.parametrize("name", ["mlp_portable", "mlp_xnnpack", "mlp_vulkan"])
@pytest.mark.parametrize("rows", [3, 2**24, 2**31 - 1, -1])
def test_a_claimed_size_is_checked_against_the_rest(name, rows, tmp_path):
    with pytest.raises(devfw.ProgramError):
        devfw.Program.read(edited(name, tmp_path, (struct.pack("<3i", 2, 2, 16), struct.pack("<3i", 2, rows, 16))))


def test_the_limit_on_calls(monkeypatch):
    monkeypatch.setattr("devfw.frontends.pte.builder.MAX_CALLS", 10)
    with pytest.raises(devfw.ProgramError, match="over the limit"):
        devfw.Program.read(pte("encoder_portable"))


def test_the_limit_on_rank():
    with pytest.raises(devfw.ProgramError, match="17 axes"):
        limits.tensor_bytes([1] * 17, dtypes.BOOL)


def test_tables_that_share_their_children_cannot_make_a_small_file_huge():
    """Each of 40 tables lists the next one twice, which spells a tree of 2**40."""
    data = struct.pack("<I4H", 12, 6, 8, 4, 0)
    for level in range(40):
        data += struct.pack("<iIIII", len(data) - 4, 4, 2 if level < 39 else 0, 8, 4)

    def walk(table):
        for child in table.tables(0):
            walk(child)

    with pytest.raises(devfw.ProgramError, match="without end"):
        walk(Table.root(memoryview(data)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9640\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "web page"),
        (b"\x08\x07\x12\x07pytorch" * 9, r"not a program in a known format\. devfw reads \.pte"),
        (b"\x20\0\0\0ET13" + bytes(64), "ET13.*ET12"),
        (b"PK\x03\x04" + bytes(64), "zip archive that is damaged or cut short"),
    ],
)
def test_what_is_not_a_program_is_said_to_be(content, message, tmp_path):
    (tmp_path / "model.pte").write_bytes(content)
    with pytest.raises(devfw.Error, match=f"model.pte: .*{message}"):
        load(tmp_path / "model.pte")


def test_what_is_not_a_file_is_said_to_be(tmp_path):
    with pytest.raises(devfw.ProgramError, match="no such file"):
        load(tmp_path / "absent.pte")
    with pytest.raises(devfw.ProgramError, match="a folder"):
        load(tmp_path)
    with pytest.raises(devfw.InputError, match="not by a bytes"):
        load(pte("mlp_portable").read_bytes())
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(devfw.ProgramError, match="not a regular file"):
            load(tmp_path / "pipe")
