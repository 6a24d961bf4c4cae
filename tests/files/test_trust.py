"""Files that could run code."""

import inspect
import zipfile

import numpy as np
import pytest
from typer.testing import CliRunner

import devfw
from devfw.cli import app
from devfw.ir.dtypes import BOOL, FLOAT32
from devfw.program import Block, Call, Method, Program, Ref, Spec, Tree
from tests.pte.samples import assert_right, pte

COMMANDS = [
    command.callback.__name__
    for command in app.registered_commands
    if "data" in inspect.signature(command.callback).parameters
]


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Makes a zip that passes for a .pt2, and fails the test if torch's loader gets it."""
    monkeypatch.setattr("devfw.frontends.files.read_pt2", lambda path: pytest.fail("the loader was called"))

    def make(name):
        with zipfile.ZipFile(tmp_path / name, "w") as file:
            file.writestr("model/archive_format", "pt2")
        return tmp_path / name

    return make


def calling(op, *, in_branch):
    call = Call(op, (Ref(0),), (2,))
    if in_branch:
        call = Call("higher_order.cond", (Ref(1), Block((call,), (Ref(2),)), Block((), (Ref(0),))), (3,))
    x, leaf = Spec("x", FLOAT32, (2,)), Tree("leaf")
    inputs, parameters = (x, Spec("flag", BOOL, ())), Tree("dict", (leaf, leaf), ("x", "flag"))
    return Program({"step": Method("step", inputs, (x,), parameters, leaf, (call,), (Ref(call.results[0]),))})


@pytest.mark.parametrize("name", ["model.pte", "model.dfw", "MODEL.PTE", "model.pt2.Dfw", ".pte"])
def test_a_zip_under_the_name_of_a_safe_format_is_refused(archive, name):
    with pytest.raises(devfw.ProgramError, match=r"zip archive.*name it \.pt2"):
        devfw.load(archive(name))


@pytest.mark.parametrize("name", ["model.pt2", "model.pte", "model.bin", "model"])
@pytest.mark.parametrize("read", [devfw.load, Program.read])
def test_an_untrusted_zip_is_refused_under_any_name(archive, read, name):
    with pytest.raises(devfw.Unsupported, match="run code"):
        read(archive(name), trusted=False)


@pytest.mark.parametrize("in_branch", [False, True])
@pytest.mark.parametrize("op", ["library.custom.default", "aten.linalg_eig.default", "random:aten.relu.default"])
def test_untrusted_calls_may_not_run_in_torch(tmp_path, op, in_branch):
    calling(op, in_branch=in_branch).save(tmp_path / "model.dfw")
    assert list(Program.read(tmp_path / "model.dfw").methods) == ["step"]
    with pytest.raises(devfw.Unsupported, match=f"{op.removeprefix('random:')}, which would run in torch"):
        Program.read(tmp_path / "model.dfw", trusted=False)


def test_untrusted_files_that_run_no_code_load(tmp_path):
    calling("aten.neg.default", in_branch=True).save(tmp_path / "model.dfw")
    model = devfw.load(tmp_path / "model.dfw", device="reference", trusted=False)
    assert model.method("step")(np.ones(2, FLOAT32), np.array(True)).tolist() == [-1, -1]
    program = Program.read(pte("external_xnnpack"), trusted=False)
    assert_right("external_xnnpack", devfw.compile(program, device="reference"), program)


def test_a_word_does_not_pass_for_trust(archive):
    with pytest.raises(devfw.InputError, match="True or False"):
        devfw.load(archive("model.pt2"), trusted="false")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_that_reads_a_model_takes_the_flag(archive, tmp_path, command):
    output = [str(tmp_path / "out.dfw")] if command == "convert" else []
    result = CliRunner().invoke(app, [command, str(archive("model.pt2")), *output, "--untrusted"])
    assert result.exit_code == 1 and "not trusted" in result.output
