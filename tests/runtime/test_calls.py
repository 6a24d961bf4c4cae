"""What a call takes and gives."""

import collections
import gc
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import devfw
from devfw.program import Dim, Ref, WeightRef
from devfw.runtime.session import MAX_PLANS
from tests.runtime.helpers import ROWS, WEIGHT, FourHooks, InPlace, layer, layer_of, method, program, rows

WRONG_CALLS = {
    "none": ((), {}, "'x' is missing"),
    "too_many": ((rows(), rows()), {}, r"takes 1 input \(x\), but got 2"),
    "unknown_keyword": ((), {"xx": rows()}, "no input 'xx'. Did you mean 'x'"),
    "twice": ((rows(),), {"x": rows()}, "'x' twice"),
    "type": ((rows().astype(np.float64),), {}, r"'x' must be float32\[rows, 3\], but it is float64\[2, 3\]"),
    "rank": ((rows()[0],), {}, "'x'.*rank 2"),
    "fixed_axis": ((rows().T,), {}, "'x'.*axis 1 of the shape is fixed at 3"),
    "too_small": ((rows(0),), {}, "'x'.*at least 1"),
    "too_large": ((rows(101),), {}, "'x'.*at most 100"),
    "list": ((rows().tolist(),), {}, "'x' must be a numpy array or a torch tensor.*list"),
    "objects": ((np.full((2, 3), None),), {}, "'x'.*object"),
    "sparse": ((torch.ones(2, 3).to_sparse(),), {}, "'x' must be a dense tensor"),
    "meta": ((torch.ones(2, 3, device="meta"),), {}, "'x' must be a dense tensor"),
}


@pytest.mark.parametrize(("args", "kwargs", "message"), WRONG_CALLS.values(), ids=WRONG_CALLS)
def test_a_wrong_input_is_named_and_the_model_still_works(device, args, kwargs, message):
    with devfw.compile(layer(), device=device, strict=True) as model:
        with pytest.raises(devfw.InputError, match=message):
            model(*args, **kwargs)
        assert_allclose(model(x=rows()), layer_of(rows()), atol=1e-5)


def test_sizes_of_one_name_must_agree():
    model = devfw.compile(
        program([("add.Tensor", Ref(0), Ref(1), 1)], [Ref(2)], inputs={"a": (ROWS, 3), "b": (ROWS, 3)}),
        device="reference",
    )
    with pytest.raises(devfw.InputError, match=r"'b'.*must be 4, as rows is in the input 'a'"):
        model(rows(4), rows(1))


def test_sizes_that_only_the_ops_relate_give_an_input_error():
    inputs = {"a": (ROWS, 3), "b": (Dim("others", 2), 3)}
    model = devfw.compile(program([("add.Tensor", Ref(0), Ref(1), 1)], [Ref(2)], inputs=inputs), device="reference")
    with pytest.raises(devfw.InputError, match=r"float32\[4, 3\], float32\[5, 3\]"):
        model(rows(4), rows(5))


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big_endian": lambda x: x.astype(">f4"),
    "unaligned": unaligned,
    "subclass": lambda x: x.view(np.recarray),
    "torch_transposed": lambda x: torch.from_numpy(x.T.copy()).T,
    "torch_offset": lambda x: torch.from_numpy(np.concatenate([x, x]))[len(x) :],
    "torch_with_gradient": lambda x: torch.tensor(x, requires_grad=True),
    "torch_parameter": lambda x: torch.nn.Parameter(torch.tensor(x)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_result(device, layout):
    with devfw.compile(layer(), device=device) as model:
        result = model(LAYOUTS[layout](rows()))
    assert type(result) is (torch.Tensor if layout.startswith("torch") else np.ndarray)
    assert_allclose(result, layer_of(rows()), atol=1e-5)


def test_channels_last_images(device):
    module, x = torch.nn.Conv2d(3, 4, 3).eval(), torch.randn(2, 3, 6, 5)
    with devfw.compile(module, (x,), device=device) as model:
        torch.testing.assert_close(model(x.contiguous(memory_format=torch.channels_last)), module(x))


def test_bfloat16_in_torch_and_in_numpy():
    x = torch.tensor([[1.5, -2.25, 300.0]], dtype=torch.bfloat16).expand(2, 3)
    model = devfw.compile(lambda x: x * 2, (x,), device="reference")
    assert torch.equal(model(x), x * 2)
    result = model(x.float().numpy().astype(ml_dtypes.bfloat16))
    assert result.dtype == ml_dtypes.bfloat16
    assert_array_equal(result.astype(np.float32), (x * 2).float())


def test_every_output_is_the_callers_own(device):
    results = [Ref(1), Ref(1), Ref(0), WeightRef("w"), 7]
    with devfw.compile(program([("neg.default", Ref(0))], results), device=device) as model:
        x = rows()
        first = model(x)
        for spoiled in model(x)[1:4]:
            spoiled[...] = 0
        last = model(rows(seed=1))
        first[1][...] = 0
    assert_array_equal(x, rows())
    assert_array_equal(first[0], -x)
    assert_array_equal(first[2], x)
    assert_array_equal(last[3], WEIGHT)
    assert WEIGHT.any() and last[4] == 7


def test_a_method_with_nothing_to_compute_needs_no_backend(register):
    plugin = register("mine", FourHooks())
    model = devfw.compile(program([("sym_size.int", Ref(0), 0)], [Ref(1), WeightRef("w")]), device="mine")
    assert model(rows(5))[0] == 5
    assert plugin.graphs == []


def test_nested_inputs_and_outputs_keep_their_structure():
    Pair = collections.namedtuple("Pair", ["sum", "rest"])

    def function(pair, table, flag):
        return Pair(pair[0] + pair[1], {"list": [table["k"] * 2], "none": None})

    a, b = torch.ones(2), torch.arange(2.0)
    model = devfw.compile(function, ((a, b), {"k": b}, True), device="reference")
    result = model([a, b], table={"k": a}, flag=True)
    assert type(result) is Pair
    torch.testing.assert_close(result, function((a, b), {"k": a}, True))
    with pytest.raises(devfw.InputError, match="'flag' was fixed at True"):
        model((a, b), {"k": b}, False)
    with pytest.raises(devfw.InputError, match="'pair' must be a tuple of 2 items"):
        model(a, {"k": b})
    with pytest.raises(devfw.InputError, match=r"'table' must be a dict with the keys \['k'\]"):
        model((a, b), {"j": b})


def test_the_version_2_sample_changes_its_input_and_knows_its_defaults(device):
    """The file is `lambda x, shift=None, scale=1.0: x.mul_(scale).sum()`, given `scale=2.0`. It never changes."""
    x = np.array([1, 2], np.float32)
    with devfw.load(Path(__file__).with_name("version2.dfw"), device=device, strict=True) as model:
        assert model(x, None, 2.0) == 6
        with pytest.warns(UserWarning, match=r"'scale'.*default 1\.0"):
            assert model(x) == 12
    assert x.tolist() == [4, 8]


def test_methods_by_name():
    methods = {name: method([(f"{name}.default", Ref(0))], [Ref(1)], name=name) for name in ("neg", "abs")}
    negate = devfw.compile(devfw.Program(methods), device="reference").method("neg")
    assert_array_equal(negate(rows()), -rows())  # The method keeps its model alive.
    model = devfw.compile(devfw.Program(methods), device="reference")
    with pytest.raises(devfw.InputError, match=r"no method 'forward'.*neg, abs"):
        model(rows())
    with pytest.raises(devfw.InputError, match="Did you mean 'abs'"):
        model.method("abz")


def test_plans_are_bounded_and_share_their_weights(register):
    plugin = register("mine", InPlace())
    model = devfw.compile(layer(), device="mine")
    for count in range(1, 41):
        assert_allclose(model(rows(count)), layer_of(rows(count)), atol=1e-6)
        model(rows(2))
    assert (len(plugin.graphs), len(plugin.live), plugin.packings) == (40, MAX_PLANS, 1)


def test_tensors_stay_on_the_device_between_models(register):
    plugin = register("mine", InPlace())
    register("other", InPlace())
    negation = program([("neg.default", Ref(0))], [Ref(1)])
    between = devfw.compile(negation, device="mine").on_device(rows())
    assert isinstance(between, devfw.DeviceTensor) and between.device == devfw.device("mine")
    for device in ("mine", "other", "reference"):
        assert_allclose(devfw.compile(layer(), device=device)(between), layer_of(-rows()), atol=1e-6)
    assert plugin.uploads == 1


def test_on_device_works_on_every_backend(device):
    with devfw.compile(program([("exp.default", Ref(0))], [Ref(1)]), device=device) as model:
        twice = model.on_device(model.on_device(rows()))
        model(rows(seed=1))
    assert (twice.device, twice.shape) == (model.device, (2, 3))
    assert_allclose(twice.numpy(), np.exp(np.exp(rows())), rtol=1e-5)


def test_misuse_of_compile_is_explained():
    with pytest.raises(devfw.InputError, match=r"devfw.load"):
        devfw.compile("model.pte")
    with pytest.raises(devfw.InputError, match="example inputs"):
        devfw.compile(torch.nn.ReLU())
    with pytest.raises(devfw.InputError, match=r"devfw.export"):
        devfw.compile(layer(), (rows(),))
    with pytest.raises(devfw.Error, match="Send its Program"):
        pickle.dumps(devfw.compile(layer(), device="reference"))


@pytest.mark.parametrize("enabled", [True, False])
def test_making_a_plan_leaves_the_garbage_collector_as_it_was(enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if enabled else gc.disable)()
    devfw.load(Path(__file__).parents[2] / "examples" / "sort.pte", device="reference").close()
    assert gc.isenabled() == enabled
