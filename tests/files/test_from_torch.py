"""Files that start as torch modules: .dfw through devfw.export, and .pt2."""

import numpy as np
import pytest

import devfw

torch = pytest.importorskip("torch")


class Running(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)
        self.register_buffer("total", torch.ones(3))

    def forward(self, x, *, shifts):
        y = self.linear(x) + shifts["first"]
        self.total.add_(y.sum(0))
        return {"y": y, "more": (self.total * 2, None)}

    def scaled(self, x):
        return self.linear(x) * self.total


def arguments(rows):
    return (torch.randn(rows, 4),), {"shifts": {"first": torch.randn(3)}}


DYNAMIC = {"x": {0: torch.export.Dim("rows", max=9)}, "shifts": {"first": None}}


@pytest.mark.parametrize("suffix", [".dfw", ".pt2"])
def test_a_file_keeps_structure_state_and_dynamic_shapes(suffix, tmp_path):
    module, path = Running().eval().requires_grad_(False), tmp_path / f"model{suffix}"
    if suffix == ".dfw":
        devfw.export(module, *arguments(2), dynamic_shapes=DYNAMIC).save(path)
    else:
        torch.export.save(torch.export.export(module, *arguments(2), dynamic_shapes=DYNAMIC), path)
    model = devfw.load(path.rename(tmp_path / "any name"), device="reference")
    for rows in (2, 9, 3):
        args, kwargs = arguments(rows)
        torch.testing.assert_close(model(*args, **kwargs), module(*args, **kwargs))
    args, kwargs = arguments(10)
    with pytest.raises(devfw.InputError, match="at most 9"):
        model(*args, **kwargs)


def test_methods_share_weights_and_state_in_a_file(tmp_path):
    module, (args, kwargs) = Running().eval().requires_grad_(False), arguments(2)
    devfw.export(module, {"forward": args, "scaled": args}, {"forward": kwargs}).save(tmp_path / "model.dfw")
    program = devfw.Program.read(tmp_path / "model.dfw")
    assert (len(program.weights), len(program.state)) == (2, 1)
    model = devfw.compile(program, device="reference")
    model(*args, **kwargs), module(*args, **kwargs)
    torch.testing.assert_close(model.method("scaled")(*args), module.scaled(*args))


def test_a_call_that_runs_in_torch_is_saved_too(tmp_path):
    class Inverse(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.inv(x) + 1

    x = torch.rand(3, 3) + 4 * torch.eye(3)
    devfw.export(Inverse(), (x,)).save(tmp_path / "model.dfw")
    with pytest.warns(devfw.FallbackWarning):
        model = devfw.load(tmp_path / "model.dfw", device="reference")
    torch.testing.assert_close(model(x), Inverse()(x))


def test_other_zip_files_are_told_from_a_pt2(tmp_path):
    torch.save(Running().state_dict(), tmp_path / "weights.pt")
    np.savez(tmp_path / "arrays.npz", np.ones(3))
    torch.export.save(torch.export.export(Running(), *arguments(2)), tmp_path / "whole.pt2")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "whole.pt2").read_bytes()[:-200])
    for name, message in {"weights.pt": "torch.save", "arrays.npz": "not an exported", "cut.pt2": "cut short"}.items():
        with pytest.raises(devfw.ProgramError, match=message):
            devfw.Program.read(tmp_path / name)
