"""Every name, parameter and flag of 0.1.0 is still there."""

import inspect
import pkgutil
import sys

import numpy as np
import pytest

import devfw
import devfw.cli
from tests.compatibility.samples import FOLDER, PROGRAMS

NAMES = (FOLDER / "names.txt").read_text().splitlines()
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def assert_takes_every_call_of(old, new):
    def bind(parameters):
        by_name = {each.name: each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
        return new.bind(*(each.name for each in parameters if each.kind in POSITIONAL), **by_name).arguments

    bind([each for each in old.parameters.values() if each.default is each.empty])
    bound = bind(old.parameters.values())
    for name, each in old.parameters.items():
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            assert (bound.get(name), new.parameters[name].kind) == (name, each.kind)


@pytest.mark.parametrize("line", NAMES, ids=lambda line: line.partition("(")[0].split()[0])
def test_a_name(line):
    path, bracket, rest = line.partition("(")
    value, *homes = map(pkgutil.resolve_name, path.split(" is "))
    assert all(home is value for home in homes)
    if bracket:
        old, new = inspect.signature(eval(f"lambda {rest[:-1]}: None")), inspect.signature(value)
        if hasattr(value, "devfw_spec"):  # devfw is the one who calls a hook, so it may offer more.
            assert old.parameters.keys() <= new.parameters.keys()
        else:
            assert_takes_every_call_of(old, new)


def test_the_attributes_of_objects():
    program, x = devfw.Program.read(PROGRAMS / "dynamic_transformer.dfw"), np.zeros((2, 5, 8), np.float32)
    model, method = devfw.compile(program, device="reference"), program.methods["forward"]
    node = devfw.ir.ops.placeholder((2,), np.float32)
    for owner, attributes in [
        (program, "methods weights state"),
        (method, "name inputs outputs"),
        (method.inputs[0], "name dtype shape device"),
        (method.inputs[0].shape[0], "name min max"),
        (model.method("forward"), "__call__ on_device check"),
        (model.device, "type index exists"),
        (model.target, "kind device attrs"),
        (model.on_device(x), "device shape dtype numpy"),
        (model.check(x), "ok error notes departures"),
        (devfw.ir.Graph([node], [node]), "inputs outputs nodes state"),
    ]:
        assert set(attributes.split()) <= set(dir(owner))


@pytest.mark.parametrize("line", (FOLDER / "flags.txt").read_text().splitlines())
def test_a_flag(line, monkeypatch, capsys):
    """A command line is parsed whole before its --help is answered."""
    monkeypatch.setattr(sys, "argv", [*line.split(), "--help"])
    with pytest.raises(SystemExit) as ended:
        devfw.cli.main()
    assert ended.value.code == 0, capsys.readouterr().err
