"""Dynamic shapes: which sizes a model takes, and that it never runs the wrong branch for one."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import devfw
from tests.pytorch.checks import assert_same, eager
from tests.pytorch.op_cases import normal


def free_axes(program, method="forward"):
    return [[not isinstance(size, int) for size in spec.shape] for spec in program.methods[method].inputs]


def when(condition):
    return lambda x: x + 1 if condition(*x.shape) else x - 1


# The function, which is traced on [3, 60], then the shapes that it must take, and those that it must refuse.
BRANCHES = {
    "product": (when(lambda b, t: b * t > 100), [(1, 500), (2, 51)], [(1, 60), (0, 500), (2, 50)]),
    "one": (when(lambda b, t: b == 1), [(0, 3), (2, 1)], [(1, 3)]),
    "empty": (lambda x: x.sum(0) + (1 if x.shape[0] else 2), [(1, 0)], [(0, 3)]),
    "whole shape": (when(lambda *shape: shape == (1, 1)), [(2, 2)], [(1, 1)]),
    "branch behind one": (when(lambda b, t: b == 1 and t > 100), [(2, 101)], [(1, 101)]),
    "shortcut": (lambda x: x.cumsum(1) if x.shape[1] > 1 else x + 0, [(3, 1), (1, 1), (2, 0)], []),
    "asked by torch first": (
        lambda x: x + (1 if x[:, ::2].t().flip(0).contiguous().shape[0] == 1 else 2),
        [(1, 3)],
        [(3, 2)],
    ),
    "squeeze": (lambda x: x / x.squeeze().shape[0], [(2, 1)], [(1, 5)]),
    "slice": (lambda x: x / x[:2].shape[0], [(2, 1)], [(1, 5)]),
    "rest of a slice": (lambda x: x + x[:, 2:].shape[1], [(1, 2)], [(5, 1)]),
    "largest": (lambda x: x.sum(0) / max(x.shape[0], 1), [(1, 2)], [(0, 2)]),
    "smallest": (lambda x: x * min(x.shape[0], 2) * min(x.shape[1], 64), [(1, 2), (5, 70)], []),
    "strides": (lambda x: x[:, ::2].t().reshape(-1), [(1, 1), (1, 2), (0, 4), (4, 0)], []),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_small_sizes_take_the_right_branch_or_are_refused(name, device):
    function, taken, refused = BRANCHES[name]
    with devfw.compile(function, (torch.zeros(3, 60),), dynamic_shapes="auto", device=device, strict=True) as model:
        for shape in taken:
            assert_same(model(x := normal(*shape)), function(x))
        for shape in refused:
            with pytest.raises(devfw.InputError, match=r"x\.shape|at least"):
                model(normal(*shape))


def test_a_branch_in_code_that_has_no_file_is_the_models_own():
    layer = nn.Identity()
    layer.forward = eval("lambda x: x + 1 if x.numel() > 100 else x - 1")
    model = devfw.compile(nn.Sequential(layer), (normal(3, 60),), dynamic_shapes="auto", device="reference")
    with pytest.raises(devfw.InputError, match="> 100"):
        model(normal(1, 60))


def test_an_exported_program_keeps_its_guards(tmp_path):
    class Branching(nn.Module):
        forward = staticmethod(BRANCHES["product"][0])

    exported = torch.export.export(Branching(), (normal(3, 60),), dynamic_shapes=([Dim.AUTO] * 2,))
    torch.export.save(exported, tmp_path / "model.pt2")
    for model in (devfw.compile(exported, device="reference"), devfw.load(tmp_path / "model.pt2", device="reference")):
        assert_same(model(x := normal(1, 101)), x + 1)
        with pytest.raises(devfw.InputError, match="> 100"):
            model(normal(1, 60))


@pytest.mark.parametrize(("example", "good", "bad"), [(5, 4, (-7, 0, 1)), (2, -7, (4,))])
def test_an_integer_is_guarded_whatever_its_sign(example, good, bad):
    def function(x, n):
        return x * n if n > 3 else x + n

    x = normal(2)
    model = devfw.compile(function, (x, example), dynamic_shapes=(None, Dim.DYNAMIC), device="reference")
    assert_same(model(x, good), function(x, good))
    for n in bad:
        with pytest.raises(devfw.InputError, match=r"n [<>]=? 3"):
            model(x, n)


def test_auto_frees_a_batch_of_one_but_not_a_single_channel(device):
    module = nn.Sequential(nn.Conv2d(1, 2, 3, 2), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    program = devfw.export(module, (normal(1, 1, 12, 12),), dynamic_shapes="auto")
    assert free_axes(program) == [[True, False, True, True]]
    with devfw.compile(program, device=device, strict=True) as model:
        for x in (normal(1, 1, 5, 5), normal(3, 1, 9, 14)):
            assert_same(model(x), eager(module, x))


@pytest.mark.parametrize("shapes", ["auto", ({0: Dim.DYNAMIC},), ({0: Dim("batch")},)])
def test_a_batch_of_one_grows_though_strides_would_tie_it(shapes):
    def function(x):
        return nn.functional.conv2d(x.permute(0, 3, 1, 2), torch.ones(4, 3, 2, 2)).mean((2, 3)) + 1

    model = devfw.compile(function, (normal(1, 5, 5, 3),), dynamic_shapes=shapes, device="reference")
    assert_same(model(x := normal(3, 5, 5, 3)), function(x))


def test_auto_never_shuts_out_its_own_example():
    def function(x):
        return x.cumsum(0) if x.shape[0] > 1 or x.shape[1] > 100 else x + 0

    model = devfw.compile(function, (x := normal(1, 3),), dynamic_shapes="auto", device="reference")
    assert_same(model(x), x)


def test_strided_convolutions_take_any_length():
    module = nn.Sequential(*(nn.Conv1d(2, 2, size, step) for size, step in [(10, 5), (3, 2), (3, 2), (2, 2), (2, 2)]))
    model = devfw.compile(
        lambda x: module(x).mT.flatten(), (normal(1, 2, 999),), dynamic_shapes=({2: Dim.AUTO},), device="reference"
    )
    for x in (normal(1, 2, 400), normal(1, 2, 1237)):
        assert_same(model(x), eager(module, x).mT.flatten())


@pytest.mark.parametrize("shapes", ["auto", ({0: Dim.AUTO},)])
def test_an_axis_that_is_squeezed_away_stays_one(shapes):
    model = devfw.compile(
        lambda x: x.squeeze(0).sum(0), (x := normal(1, 3, 2),), dynamic_shapes=shapes, device="reference"
    )
    assert_same(model(x), x[0].sum(0))


def test_auto_leaves_broadcasts_and_numbers_fixed():
    def function(x, *rest, bias, scale, **more):
        return (x @ weight + bias) * scale + rest[0][0] + more["row"]

    weight, kwargs = normal(3, 4), {"bias": normal(1), "scale": 2, "row": normal(1, 4)}
    program = devfw.export(function, (normal(1, 3), [normal(1, 4)]), kwargs, dynamic_shapes="auto")
    assert free_axes(program) == [[True, False], [True, False], [False], [True, False]]
    args, kwargs = (normal(5, 3), [normal(5, 4)]), kwargs | {"row": normal(5, 4)}
    assert_same(devfw.compile(program, device="reference")(*args, **kwargs), function(*args, **kwargs))


@pytest.mark.parametrize(
    "layer", [nn.GRU(4, 3), nn.TransformerEncoderLayer(4, 2, 8).eval()], ids=["gru", "transformer"]
)
def test_auto_frees_torchs_layers_from_an_example_of_ones(layer):
    model = devfw.compile(layer, (normal(1, 1, 4),), dynamic_shapes="auto", device="reference", strict=True)
    for x in (normal(1, 1, 4), normal(3, 5, 4), normal(1, 2, 4)):
        assert_same(model(x), eager(layer, x))


@pytest.mark.parametrize("shapes", [{"a": {0: Dim("n")}, "b": None}, {"parts": {"a": {0: Dim("n")}, "b": None}}])
def test_keywords_that_no_parameter_names_may_be_dynamic(shapes):
    program = devfw.export(lambda **parts: parts["a"] * parts["b"], (), {"a": normal(2), "b": 3}, dynamic_shapes=shapes)
    assert free_axes(program) == [[True]]


@pytest.mark.parametrize(("shapes", "second"), [("auto", True), ({"first": "auto"}, False)])
def test_auto_for_several_methods(shapes, second):
    module = nn.ModuleDict({"first": nn.Linear(2, 3), "second": nn.ReLU()})
    program = devfw.export(module, {"first": (normal(1, 2),), "second": (normal(4),)}, dynamic_shapes=shapes)
    assert (free_axes(program, "first"), free_axes(program, "second")) == ([[True, False]], [[second]])


def test_shapes_may_be_collected_by_tensor():
    shapes, x = torch.export.ShapesCollection(), normal(1, 2)
    shapes[x] = {0: Dim("n")}
    program = devfw.export(lambda a, **more: a + more["b"], (x,), {"b": normal(2)}, dynamic_shapes=shapes)
    assert free_axes(program) == [[True, False], [False]]


def test_auto_takes_a_tokenizers_output():
    import transformers

    def tokens(*shape):
        ids = torch.randint(20, shape)
        return transformers.BatchEncoding(
            {"input_ids": ids, "token_type_ids": ids % 2, "attention_mask": (ids > 2) * 1}
        )

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 20}
    module = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes)).eval()
    model = devfw.compile(module, (), tokens(1, 4), dynamic_shapes="auto", device="reference", strict=True)
    for given in (tokens(1, 1), tokens(3, 7), tokens(2, 1)):
        assert_same(model(**given), eager(module, **given))


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (torch.neg, "automatic", 'must be "auto"'),
        (lambda x: -x, ({0: "batch"},), "malformed"),
        (lambda x: -x, ({5: Dim("n")}, None), "malformed"),
        (lambda x: -x, {"y": None}, "malformed"),
        (lambda x: -x, ({0: Dim("n", max=2)},), "does not allow"),
        (lambda x: x + torch.ones(3, 1), ({0: Dim("n")},), "does not allow"),
        (lambda x: x @ torch.ones(5, 5), None, "cannot trace.*\n.*same reduction dim"),
        (lambda x: x.t_() + 1, None, "shape of an input in place"),
        (lambda x: x if x.sum() > 0 else -x, None, r"branches on data, at .*test_sizes\.py"),
        (lambda x: x if torch.equal(x, -x) else -x, "auto", "branches on data"),
        (lambda x: x[: len(x[x > 0])], None, "branches on data"),
    ],
)
def test_a_refusal_names_its_cause_and_prints_nothing(function, shapes, message, capfd):
    with pytest.raises(devfw.Unsupported, match=message) as raised:
        devfw.export(function, (normal(3, 1),), dynamic_shapes=shapes)
    assert ("on data" in str(raised.value)) == ("on data" in message)
    assert capfd.readouterr() == ("", "")
