import functools
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import devfw
from tests.control.cases import CASES, program_of
from tests.pytorch.checks import assert_same


@functools.cache
def answers(name):
    function, inputs = CASES[name]
    with torch.no_grad():
        return [function(*args) for args in inputs]


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, device):
    with devfw.compile(program_of(name), device=device, strict=True) as model:
        for args, expected in zip(CASES[name][1], answers(name), strict=True):
            assert_same(model(*args), expected)


def test_saved_programs_run_without_torch(tmp_path, python):
    for number, (name, (_, inputs)) in enumerate(CASES.items()):
        program_of(name).save(tmp_path / f"{number}.dfw")
        calls = pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, (inputs[-1], answers(name)[-1]))
        (tmp_path / f"{number}.pickle").write_bytes(pickle.dumps((calls[0], pytree.tree_leaves(calls[1]))))
    finished = python(f"""
        import pathlib, pickle, sys
        sys.modules["torch"] = None  # Importing it now fails.
        import devfw, numpy

        def leaves(x):
            return [leaf for item in x for leaf in leaves(item)] if isinstance(x, tuple | list) else [x]

        for path in pathlib.Path({str(tmp_path)!r}).glob("*.dfw"):
            inputs, expected = pickle.loads(path.with_suffix(".pickle").read_bytes())
            outputs = leaves(devfw.load(path, device="reference", strict=True)(*inputs))
            for got, wanted in zip(outputs, expected, strict=True):
                numpy.testing.assert_allclose(got, wanted, 2e-5, 2e-5, strict=True)
            print(path.name)
    """)
    assert len(finished.stdout.split()) == len(CASES)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize("name", ["masks", "while_loop"])
def test_a_pt2_runs(name, tmp_path):
    function, inputs = CASES[name]
    torch.export.save(torch.export.export(Module(function), inputs[0]), tmp_path / "model.pt2")
    with devfw.load(tmp_path / "model.pt2", device="reference", strict=True) as model:
        assert_same([model(*args) for args in inputs], answers(name))
