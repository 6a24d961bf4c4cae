"""Reading ONNX files: whole, with external data, damaged and hostile."""

import mmap
import subprocess
import sys

import numpy as np
import onnx
import pytest

import devfw
from tests.onnx.cases import CASES
from tests.onnx.models import build, normal

X, WEIGHT = normal(3, 32), normal(32, 64)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEVFW_DEVICE", "reference")


def saved(model, path="model.onnx"):
    with open(path, "wb") as file:
        file.write(model.SerializeToString())
    return path


def product(weight=WEIGHT, **external):
    model = build("y = MatMul(x, w)", {"x": X}, w=weight)
    if external:
        (tensor,) = model.graph.initializer
        tensor.ClearField("raw_data")
        tensor.data_location = tensor.EXTERNAL
        for key, value in external.items():
            tensor.external_data.add(key=key, value=str(value))
    return model


def test_inputs_go_by_position_or_name_and_several_outputs_are_a_tuple():
    model = devfw.load(saved(build("y = Sub(a, b) z = Identity(a)", {"a": X, "b": X}, "y z")), trusted=False)
    difference, same = model(X, b=2 * X)
    np.testing.assert_array_equal(difference, -X)
    np.testing.assert_array_equal(same, X)
    np.testing.assert_allclose(devfw.load(saved(product(), "no_suffix"))(x=X), X @ WEIGHT, atol=1e-5)


def test_names_of_sizes_bind_nothing_and_a_rank_may_be_open():
    model = build("y = Concat<axis=0>(a, b) z = Neg(c)", {"a": X, "b": X, "c": X}, "y z")
    for value in model.graph.input[:2]:
        value.type.tensor_type.shape.dim[0].dim_param = "length"
    model.graph.input[2].type.tensor_type.ClearField("shape")
    assert [y.shape for y in devfw.load(saved(model))(X, X[:1], X[None])] == [(4, 32), (1, 3, 32)]


def test_inputs_that_do_not_fit_are_an_input_error_and_the_model_goes_on():
    model = devfw.load(saved(product()), strict=True)
    with pytest.raises(devfw.InputError, match="matmul"):
        model(X[:, :5])
    assert model(X).shape == (3, 64)


def test_a_converted_file_needs_neither_onnx_nor_torch():
    devfw.Program.read(saved(product())).save("model.dfw")
    script = """
import sys
sys.modules.update(onnx=None, torch=None)
import devfw, numpy
print(devfw.onnx.InferenceSession("model.dfw").run(None, {"x": numpy.ones((2, 32), "f")})[0].shape)
devfw.load("model.onnx")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "(2, 64)" in done.stdout and "Install devfw with its extra `onnx`" in done.stderr


def test_weights_can_be_packed():
    weights = {"table": normal(9, 32), "w": normal(32, 32), "filters": normal(2, 3, 32)}
    feed = {"i": np.array([1, -1, 4])}
    body = "a = Gather(table, i) b = Gemm<transB=1>(a, w) c = Unsqueeze(b, zero) y = Conv(c, filters)"
    path = saved(build(body, feed, zero=[0], **weights))
    packed = devfw.program.quantize.quantize(devfw.Program.read(path), "int8")
    assert {f"{name}:codes" for name in weights} <= packed.weights.keys()
    np.testing.assert_allclose(devfw.compile(packed)(**feed), devfw.load(path)(**feed), rtol=0.05, atol=1)


def test_all_that_is_missing_is_named_at_once():
    body = """a = local.Mystery(x) b = Relu<tilt=1>(a) c = Cast<to=8>(b) y = If<
    then_branch = t () => (float p) { p = com.microsoft.Inverse(c) },
    else_branch = e () => (float q) { q = com.microsoft.Attention<num_heads=1, do_rotary=1>(x, x) }>(x)"""
    with pytest.raises(devfw.Unsupported) as refusal:
        devfw.load(saved(build(body, {"x": X})))
    for part in ("local.Mystery", "Relu with the attribute tilt", "string", "com.microsoft.Inverse", "do_rotary"):
        assert part in str(refusal.value)


def test_external_data_is_mapped(tmp_path):
    weight = normal(32, 40_000)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/data").write_bytes(bytes(64) + weight.tobytes())
    program = devfw.Program.read(saved(product(weight, location="parts/data", offset=64, length=weight.nbytes)))
    base = program.weights["w"]
    while isinstance(base, np.ndarray):
        base = base.base
    assert isinstance(base.obj, mmap.mmap)
    np.testing.assert_array_equal(program.weights["w"], weight)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_the_links_of_the_hub_cache_are_followed_and_no_others(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/1234/onnx"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    (blobs / "b").write_bytes(WEIGHT.tobytes())
    (snapshot / "model.onnx").symlink_to(saved(product(location="data"), blobs / "a"))
    (snapshot / "data").symlink_to("../../../blobs/b")
    np.testing.assert_allclose(devfw.load(snapshot / "model.onnx")(X), X @ WEIGHT, atol=1e-5)
    (blobs / "b").rename(tmp_path / "private")
    for target in (tmp_path / "private", "data"):
        (snapshot / "data").unlink()
        (snapshot / "data").symlink_to(target)
        with pytest.raises(devfw.ProgramError, match=r"outside the model's folder|cannot be read"):
            devfw.load(snapshot / "model.onnx")


@pytest.mark.parametrize(
    ("external", "problem"),
    [
        ({"location": "../private"}, "outside the model's folder"),
        ({"location": "..\\private"}, "outside the model's folder"),
        ({"location": "{root}/private"}, "outside the model's folder"),
        ({"location": "absent"}, "'absent': no such file"),
        ({"location": ""}, "folder"),
        ({"location": "pointer"}, "Git LFS"),
        ({"location": "data", "offset": 4}, "cut short"),
        ({"location": "data", "offset": -4}, "cut short"),
        ({"location": "data", "length": 8}, "too few bytes"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, external, problem):
    (tmp_path / "folder").mkdir()
    for name in ("private", "folder/data"):
        (tmp_path / name).write_bytes(WEIGHT.tobytes())
    (tmp_path / "folder/pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    model = product(**external | {"location": external["location"].format(root=tmp_path)})
    with pytest.raises(devfw.ProgramError, match=problem):
        devfw.load(saved(model, "folder/model.onnx"))


def _doubling(count, last):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    bodies = [f"a = local.f{index + 1}(p) q = local.f{index + 1}(a)" for index in range(count)]
    return " ".join(f"{header} f{index} (p) => (q) {{ {body} }}" for index, body in enumerate([*bodies, last]))


@pytest.mark.parametrize(
    ("body", "functions", "problem"),
    [
        ("y = Neg(nothing)", "", "nothing defines"),
        ("a = Neg(y) y = Neg(a)", "", "cycle"),
        ("y = Neg(x) y = Abs(x)", "", "one name"),
        ("y = Add(x)", "", "lacks the input B"),
        ('y = Concat<axis="last">(x)', "", "wrong type"),
        ("y = local.f0(x)", _doubling(0, "q = local.f0(p)"), "nested more than"),
        ("y = local.f0(x)", _doubling(28, "q = Neg(p)"), "limit of 1,000,000 calls"),
    ],
)
def test_a_senseless_graph_is_refused(body, functions, problem):
    with pytest.raises(devfw.ProgramError, match=problem):
        devfw.load(saved(build(body, {"x": X}, functions=functions)))


def test_a_tensor_cannot_claim_more_than_the_file_holds():
    for size, problem in ((2**20, "does not fit its shape"), (2**40, "over the limit"), (-1, "negative")):
        model = product()
        model.graph.initializer[0].dims[0] = size
        with pytest.raises(devfw.ProgramError, match=problem):
            devfw.load(saved(model))


def test_a_sparse_weight_is_read_unless_it_would_fill_the_memory():
    model, tensor = product(), onnx.numpy_helper.from_array
    del model.graph.initializer[:]
    sparse = model.graph.sparse_initializer.add(values=tensor(np.float32([2]), "w"), indices=tensor(np.array([3])))
    sparse.dims[:] = 32, 1
    np.testing.assert_array_equal(devfw.load(saved(model))(X), 2 * X[:, 3:4])
    sparse.dims[1] = 2**28
    with pytest.raises(devfw.ProgramError, match="times its size"):
        devfw.load(saved(model))


def test_opsets_out_of_range_are_refused():
    for opset in (6, onnx.defs.onnx_opset_version() + 1):
        with pytest.raises(devfw.Unsupported, match=f"of opset {opset}"):
            devfw.load(saved(build("y = Add(x, x)", {"x": X}, opset=opset)))


def test_every_cut_is_noticed(tmp_path):
    model = product(WEIGHT[:, :1])
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(1, len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(devfw.ProgramError, match="cut short"):
            devfw.load("cut.onnx")


@pytest.mark.parametrize("name", ["shape-arithmetic", "while-loop", "functions", "sequences", "LSTM", "qdq-narrow"])
def test_damage_gives_a_result_or_an_error_of_devfw(name, tmp_path):
    make, feeds, _ = CASES[name]
    whole, random = np.frombuffer(make().SerializeToString(), np.uint8), np.random.default_rng(0)
    refused = 0
    for _ in range(60):
        damaged = whole.copy()
        damaged[random.integers(len(whole))] ^= 1 << random.integers(8)
        damaged.tofile(tmp_path / "damaged.onnx")
        try:
            devfw.load("damaged.onnx")(**feeds[0])
        except devfw.Error:
            refused += 1
    assert refused
