"""The .dfw format."""

import dataclasses
import json
import math
import mmap
import os
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import devfw
from devfw.ir.dtypes import BFLOAT16, FLOAT32, INT64
from devfw.program import Block, Call, Dim, Method, Program, Ref, Spec, StateRef, Tree, WeightRef, dfw
from devfw.program.dfw.layout import ALIGNMENT, SCALAR_TYPES

HERE = Path(__file__).parent
LEAF = Tree("leaf")


def sample():
    """A program that uses every table and field of version 1. version1.dfw is this program, and never changes."""
    rows = Dim("rows", 2, 1, 64)
    step = Method(
        name="step",
        inputs=(Spec("x", FLOAT32, (rows, 3)), Spec("times", INT64, (), scalar=True)),
        outputs=(Spec("y", FLOAT32, (rows, 2), "cuda:1"), Spec("narrow", BFLOAT16, (Dim("rows", 2), 2))),
        parameters=Tree("dict", (LEAF, Tree("list", (LEAF, Tree("constant", value="on")))), ("x", "more")),
        returns=Tree("dict", (LEAF, Tree("tuple", (LEAF, Tree("constant")))), ("y", 7)),
        calls=(
            Call("aten.linear.default", (Ref(0), WeightRef("w.größe"), StateRef("bias")), (2,), "layers.0"),
            Call("operator.gt", (Ref(1), 0), (3,)),
            Call(
                "higher_order.cond",
                (
                    Ref(3),
                    Block((Call("aten.mul.Scalar", (Ref(2), Ref(1)), (4,)),), (Ref(4),)),
                    Block((Call("aten.clamp.default", (Ref(2), -math.inf, 0.5), (5,)),), (Ref(5),)),
                ),
                (6,),
            ),
            Call("aten._to_copy.default", (Ref(6), BFLOAT16, None, None, None, False, None), (7,)),
            Call("aten.sum.dim_IntList", (Ref(6), (0,), False, None), (8,)),
            Call("aten.add.Tensor", (StateRef("total"), Ref(8), 1), (9,)),
        ),
        results=(Ref(6), Ref(7)),
        updates={"total": Ref(9)},
        devices={Ref(2): "cuda:1", WeightRef("w.größe"): "cuda:0", StateRef("total"): "vulkan:3"},
    )
    total = Method("total", (), (Spec("sum", FLOAT32, (2,)),), Tree("dict"), LEAF, (), (StateRef("total"),))
    state = {"bias": np.array([1, -1], FLOAT32), "total": np.zeros(2, FLOAT32)}
    return Program({"step": step, "total": total}, {"w.größe": np.arange(6, dtype=FLOAT32).reshape(2, 3)}, state)


def with_step(**changes):
    program = sample()
    return dataclasses.replace(program, methods={"step": dataclasses.replace(program.methods["step"], **changes)})


def saved_and_read(program, folder):
    program.save(folder / "model.dfw")
    return Program.read(folder / "model.dfw")


def test_the_version_1_sample_opens_and_runs():
    program = Program.read(HERE / "version1.dfw")
    assert program.methods == sample().methods
    model = devfw.compile(program, device="reference")
    results = model.method("step")(np.ones((3, 3), FLOAT32), more=[2, "on"])
    np.testing.assert_array_equal(results["y"], np.array([[8, 22]] * 3, FLOAT32), strict=True)
    assert results[7][0].dtype == BFLOAT16 and results[7][1] is None
    np.testing.assert_array_equal(model.method("total")(), [24, 66])


def test_saving_keeps_the_program_and_gives_the_same_bytes_again(tmp_path):
    program = saved_and_read(sample(), tmp_path)
    assert program.methods == sample().methods
    program.save(tmp_path / "again.dfw")
    assert (tmp_path / "again.dfw").read_bytes() == (tmp_path / "model.dfw").read_bytes()


@pytest.mark.parametrize("dtype", SCALAR_TYPES, ids=str)
def test_tensors_of_every_type_and_layout(dtype, tmp_path):
    table = np.arange(24).reshape(2, 3, 4).astype(dtype)
    weights = {"plain": table, "strided": table.T[::2], "scalar": table[1, 1, 1, ...], "empty": table[:0]}
    program = saved_and_read(dataclasses.replace(sample(), weights=sample().weights | weights), tmp_path)
    for name, array in weights.items():
        assert (program.weights[name].dtype, program.weights[name].tolist()) == (dtype, array.tolist())


def test_numbers_keep_their_kind_and_sign(tmp_path):
    values = (0, 0.0, -0.0, False, True, 1, 1.0, "1", -(2**63), math.nan, math.inf, "", None, ((), (0,)))
    program = saved_and_read(with_step(calls=(Call("custom.op", values, tuple(range(2, 10))),)), tmp_path)
    assert repr(program.methods["step"].calls[0].args) == repr(values)


def test_large_weights_are_mapped_and_zero_state_takes_no_room(tmp_path):
    weights, state = {"large": np.ones(2**21, FLOAT32)}, {"cache": np.zeros(2**24, FLOAT32)}
    original = sample()
    program = saved_and_read(Program(original.methods, original.weights | weights, original.state | state), tmp_path)
    assert (tmp_path / "model.dfw").stat().st_size < weights["large"].nbytes + 10_000
    owner = large = program.weights["large"]
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner.obj, mmap.mmap) and large.ctypes.data % ALIGNMENT == 0
    if os.name == "posix":
        original.save(tmp_path / "model.dfw")  # What is mapped outlives the file's name.
        assert large.all()


@pytest.mark.skipif(not shutil.which("flatc"), reason="needs flatc")
def test_the_schema_describes_the_file(tmp_path):
    sample().save(tmp_path / "model.dfw")
    schema = HERE.parents[1] / "schema" / "program.fbs"
    flags = ["--json", "--strict-json", "--defaults-json", "--natural-utf8"]
    subprocess.run(["flatc", *flags, "-o", tmp_path, schema, "--", tmp_path / "model.dfw"], check=True)
    root = json.loads((tmp_path / "model.json").read_text("utf-8").replace("-inf", "-Infinity"))
    step = root["methods"][0]
    assert root["version"] == 1
    assert root["weights"] == [{"name": "w.größe", "type": "Float32", "shape": [2, 3], "offset": 0, "zeros": False}]
    assert [tensor["zeros"] for tensor in root["state"]] == [False, True]
    assert step["inputs"][0]["shape"][0] == {"name": "rows", "example": 2, "minimum": 1, "maximum": 64}
    assert (step["inputs"][1]["scalar"], step["outputs"][1]["type"]) == (True, "BFloat16")
    assert (step["outputs"][0]["device_type"], step["outputs"][0]["device_index"]) == ("cuda", 1)
    assert [argument["kind"] for argument in step["calls"][0]["arguments"]] == ["Value", "Weight", "State"]
    assert (step["calls"][0]["label"], step["calls"][0]["results"]) == ("layers.0", [2])
    assert step["calls"][2]["arguments"][2]["calls"][0]["arguments"][2]["real"] == 0.5
    assert step["parameters"]["children"][1]["children"][1]["value"]["text"] == "on"
    assert (step["returns"]["kind"], step["returns"]["keys"][1]["integer"]) == ("Dict", 7)
    assert (step["updates"][0]["state"], step["annotations"][2]["device_type"]) == ("total", "vulkan")


def test_a_newer_version_is_refused_with_both_numbers(tmp_path):
    data = bytearray((HERE / "version1.dfw").read_bytes())
    (root,) = struct.unpack_from("<I", data)
    (field,) = struct.unpack_from("<H", data, root - struct.unpack_from("<i", data, root)[0] + 4)
    struct.pack_into("<I", data, root + field, 77)
    (tmp_path / "model.dfw").write_bytes(data)
    with pytest.raises(devfw.Unsupported, match=f"version 77.*version {dfw.VERSION}"):
        Program.read(tmp_path / "model.dfw")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"results": (Ref(6), Ref(4))}, "value 4 is used before"),
        ({"results": (Ref(6), WeightRef("absent"))}, "no weight 'absent'"),
        ({"results": (Ref(6),)}, "results do not match"),
        ({"updates": {"absent": Ref(9)}}, "no state 'absent'"),
        ({"parameters": Tree("dict", (LEAF, LEAF), ("x", "x"))}, "keys do not match"),
        ({"calls": (Call("aten.relu.default", (Ref(0),), (1,)),)}, "defines a value again"),
        ({"calls": (Call("random:aten.from_file.default", ("secret",), (2,)),)}, "acts outside the model"),
    ],
)
def test_an_inconsistent_program_is_neither_written_nor_read(changes, message, tmp_path, monkeypatch):
    with pytest.raises(devfw.Error, match=message):
        with_step(**changes).save(tmp_path / "model.dfw")
    monkeypatch.setattr("devfw.program.dfw.writer.check", lambda program: None)
    with pytest.raises(devfw.Error, match=message):
        saved_and_read(with_step(**changes), tmp_path)


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(28, "No space left"), devfw.Error), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_a_failed_save_leaves_the_old_file_and_nothing_else(fault, raised, tmp_path, monkeypatch):
    def fail(descriptor):
        raise fault

    (tmp_path / "model.dfw").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        sample().save(tmp_path / "model.dfw")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("model.dfw", b"old")]


@pytest.mark.parametrize(
    ("name", "message"), [("absent/model.dfw", "No such"), ("", "a folder"), ("a.pte", "own format")]
)
def test_a_wrong_place_to_save(name, message, tmp_path):
    with pytest.raises(devfw.Error, match=message):
        sample().save(tmp_path / name)


@pytest.mark.skipif(os.name != "posix", reason="links and modes")
def test_saving_follows_a_link_and_keeps_the_mode(tmp_path):
    (tmp_path / "real.dfw").touch(0o600)
    (tmp_path / "link.dfw").symlink_to("real.dfw")
    sample().save(tmp_path / "link.dfw")
    assert (tmp_path / "link.dfw").is_symlink() and (tmp_path / "real.dfw").stat().st_mode & 0o777 == 0o600
    assert Program.read(tmp_path / "real.dfw").methods == sample().methods
