"""Write a release's samples, with that release's own code. They then never change.

From the repository's root, with the release checked out at OLD:

    PYTHONPATH=$OLD:$OLD/plugins:. python -P -m tests.compatibility.make_samples tests/compatibility/0.1.0

Each program goes into NAME.dfw and NAME.pickle. NAME.npz has the calls that were made in turn, with what the release
gave on `reference`, which is first held to eager PyTorch. The .dfw files without a pickle are converted from the
fixtures of tests/pte, and first held to their answers. `devfw.toml` is written by hand.
"""

import copy
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import nn
from torch.utils import _pytree as pytree

import devfw
import devfw.testing
from tests.compatibility import surface
from tests.compatibility.outputs import Extremes
from tests.pte import samples as fixtures
from tests.runtime.helpers import FourHooks

ROWS = torch.export.Dim("rows", min=1, max=64)
CONVERTED = ["int8_xnnpack", "dynamic4_xnnpack", "kvcache_xnnpack", "weights4_vulkan", "fused_vulkan", "loops_portable"]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Ledger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.register_buffer("total", torch.tensor([1.0, 2.0, 3.0]))

    def add(self, x):
        self.total += self.layer(x)
        return self.total * 2

    def scaled(self, factor):
        return self.layer(self.total) * factor


def forward(*inputs):
    return [("forward", (x,)) for x in inputs]


def programs():
    """Each name, with the module, the calls, the keywords of export, and how far from eager the answers may be."""
    normal, dynamic = torch.randn, {"dynamic_shapes": ({0: ROWS},)}
    mlp = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 4))
    cnn = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2))
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=16, max_position_embeddings=8, **sizes))
    ledger = [("add", (normal(3),)), ("scaled", (normal(1),)), ("add", (normal(3),)), ("scaled", (normal(1),))]
    branch = Function(lambda x: torch.cond(x.sum() > 0, torch.sin, lambda x: x * 3, (x,)))
    halves = forward(normal(2, 64).half()), forward(normal(2, 64).bfloat16())
    return {
        "cnn": (cnn, forward(normal(1, 3, 8, 8)), {}, 1e-5),
        "dynamic_transformer": (encoder, forward(normal(2, 5, 8), normal(1, 5, 8), normal(7, 5, 8)), dynamic, 1e-5),
        "state_and_methods": (Ledger(), ledger, {}, 1e-5),
        "cond": (branch, forward(torch.rand(4), -torch.rand(4)), {}, 1e-5),
        "int8": (mlp, forward(normal(2, 64)), {"weights": "int8"}, 1e-2),
        "int4": (mlp, forward(normal(2, 64)), {"weights": "int4"}, 1e-1),
        "float16": (copy.deepcopy(mlp).half(), halves[0], {}, 1e-2),
        "bfloat16": (copy.deepcopy(mlp).bfloat16(), halves[1], {}, 1e-2),
        "call_in_torch": (
            Function(lambda x: torch.linalg.inv(x + 4 * torch.eye(3)) * 2),
            forward(normal(3, 3)),
            {},
            1e-5,
        ),
        "data_dependent": (
            Function(lambda x: x[x > 0].exp() * x.argmax().item()),
            forward(normal(9), normal(9)),
            {},
            1e-5,
        ),
        "named_tuple": (Function(lambda x: Extremes(x.amin(0), x.amax(0))), forward(normal(3, 2)), {}, 1e-5),
        "hugging_face": (bert, forward(torch.randint(16, (1, 6))), {}, 1e-5),
    }


def plain(tensor):
    """numpy cannot save bfloat16, and float32 holds every value of it."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def write_program(path, module, calls, keywords, tolerance):
    examples = dict(reversed(calls))
    program = devfw.export(module.eval(), examples.get("forward", examples), **keywords)
    program.save(path.with_suffix(".dfw"))
    path.with_suffix(".pickle").write_bytes(pickle.dumps(program))
    arrays = {"methods": [method for method, _ in calls]}
    with devfw.compile(program, device="reference") as model, torch.no_grad():
        for turn, (method, (x,)) in enumerate(calls):
            outputs = pytree.tree_leaves(model.method(method)(x))
            eager = pytree.tree_leaves(getattr(module, method)(x))
            torch.testing.assert_close(outputs, eager, rtol=tolerance, atol=tolerance)
            arrays[f"{turn}.in"] = plain(x)
            arrays |= {f"{turn}.out{position}": plain(output) for position, output in enumerate(outputs)}
    np.savez(path.with_suffix(".npz"), **arrays)


def write_converted(path):
    program, calls = devfw.Program.read(fixtures.pte(path.name)), list(fixtures.calls(path.name))
    program.save(path.with_suffix(".dfw"))
    arrays = {"methods": [method for method, _, _ in calls]}
    with devfw.compile(program, device="reference") as model:
        fixtures.assert_right(path.name, model, program)
        model.reset()
        for turn, (method, inputs, _) in enumerate(calls):
            outputs = pytree.tree_leaves(model.method(method)(*inputs))
            arrays |= {f"{turn}.in{position}": x for position, x in enumerate(inputs)}
            arrays |= {f"{turn}.out{position}": output for position, output in enumerate(outputs)}
    np.savez(path.with_suffix(".npz"), **arrays)


class Doubling(FourHooks):
    """A wrong backend, so that a report has a departure in it."""

    @devfw.hookimpl
    def execute(self, handle, inputs):
        return [2 * output for output in super().execute(handle, inputs)]


def write_values(folder):
    devfw.register_backend("doubling", Doubling())
    x = torch.ones(2)
    # The names of the machine's processor and driver are no part of the format.
    targets = [devfw.Target.from_device(device).replace(name="sample") for device in ("cpu", "vulkan:0")]
    classes = [value for value in map(vars(devfw).get, devfw.__all__) if isinstance(value, type)]
    values = {
        "device": devfw.device("vulkan:1"),
        "targets": targets,
        "report": devfw.compile(torch.tanh, (x,), device="doubling").check(x),
        "result": devfw.testing.Result("conv-plain", "declined", "no conv"),
        "errors": {kind.__name__: kind("the cause") for kind in classes if issubclass(kind, Exception)},
    }
    (folder / "values.pickle").write_bytes(pickle.dumps(values))
    for target in targets:
        (folder / f"target_{target.kind}.json").write_text(target.to_json() + "\n")


def main(folder):
    assert not Path(devfw.__file__).is_relative_to(Path(__file__).parents[2]), "this devfw is not the release's"
    warnings.simplefilter("ignore", devfw.FallbackWarning)
    torch.manual_seed(0)
    (folder / "programs").mkdir(parents=True, exist_ok=True)
    for name, sample in programs().items():
        write_program(folder / "programs" / name, *sample)
    for name in CONVERTED:
        write_converted(folder / "programs" / name)
    write_values(folder)
    (folder / "calls.txt").write_text("\n".join(surface.calls()) + "\n")
    (folder / "names.txt").write_text("\n".join(surface.names()) + "\n")
    (folder / "flags.txt").write_text("\n".join(surface.flags()) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
