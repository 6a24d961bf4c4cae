"""How the runtime goes through stages, branches and loops."""

import _thread
import dataclasses
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops import while_loop

import devfw
import devfw_reference
from devfw.program import Block, Call, Ref, WeightRef, walk
from devfw.runtime.method import trace
from devfw.runtime.steps import Step, go_through
from tests.control.cases import CASES, COUNTS, X, program_of
from tests.pytorch.checks import assert_same, eager
from tests.pytorch.op_cases import T, normal, seeded


def on_reference(source, *args, **settings):
    return devfw.compile(source, *args, **{"device": "reference", "strict": True} | settings)


def graphs_run(model, *args):
    return [execution.graph for execution in trace(model.method(), args)]


def ops_run(model, *args):
    return {node.op for graph in graphs_run(model, *args) for node in graph.nodes}


def with_calls(program, change):
    """`program` with `change(call)` in the place of each of its outermost calls."""
    method = program.methods["forward"]
    method = dataclasses.replace(method, calls=tuple(map(change, method.calls)))
    return dataclasses.replace(program, methods={"forward": method})


def test_cond_runs_only_the_branch_that_is_taken():
    with on_reference(program_of("cond")) as model:
        assert "sin" in ops_run(model, -X.abs())
        assert "sin" not in ops_run(model, X.abs())


def test_cond_on_sizes_stays_one_graph():
    def function(x):
        return torch.cond(x.shape[0] > 3, lambda: x.sin(), lambda: x.cos()) * 2

    with on_reference(function, (X,), dynamic_shapes=({0: torch.export.Dim("rows")},)) as model:
        for x, expected in ((X, X.sin()), (X[:2], X[:2].cos())):
            assert_same(model(x), expected * 2)
            assert len(graphs_run(model, x)) == 1


@pytest.mark.parametrize("name", ["experts", "masks"])
def test_sizes_that_do_not_depend_on_each_other_are_read_together(name):
    with on_reference(program_of(name)) as model:
        assert len(graphs_run(model, X)) == 2


def test_a_new_count_makes_no_new_plan():
    x = torch.arange(200.0)
    with devfw.compile(lambda x: x[x < 0] * 2, (x,), device="cpu", strict=True) as model:
        for count in range(100, 140):
            assert_same(model(x - count), (x[:count] - count) * 2)
        assert model._session.plans_made < 8


def test_tensors_stay_on_the_device_between_stages(vulkan):
    taken = []
    with devfw.compile(program_of("while_loop"), device=vulkan, strict=True) as model:
        model.method()._run([X.numpy(), np.array([3, 0, 0, 0])], watch=lambda _, inputs: taken.append(list(inputs)))
    assert len(taken) == 8
    assert all(sum(isinstance(x, devfw.DeviceTensor) for x in inputs) == 3 for inputs in taken[2:])


class Repeated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)
        self.register_buffer("total", torch.zeros(32))

    def forward(self, x, turns, place):
        def step(turn, y):
            return turn + 1, self.layer(y).tanh() + self.total[place]

        _, y = while_loop(lambda turn, _: turn < turns, step, (turns * 0, self.layer(x)))
        self.total += y
        return y * 2


@pytest.fixture(scope="module")
def repeated():
    module, args = seeded(Repeated()), (normal(32), T(2), T([1]))
    return module, args, devfw.export(module, args)


def test_a_loop_reads_state_and_a_call_that_fails_in_it_leaves_that(repeated, device):
    module, args, program = repeated
    module.total.zero_()
    with devfw.compile(program, device=device, strict=True) as model:
        for _ in range(2):
            assert_same(model(*args), eager(module, *args))
            with pytest.raises(devfw.InputError, match="out of range"):
                model(*args[:2], T([32]))


def test_packed_weights_stay_packed_in_a_loop(repeated):
    _, args, program = repeated
    with on_reference(program, weights="int8") as model:
        assert not [x for graph in graphs_run(model, *args) for x in graph.inputs if x.size >= 32 * 32]
        assert model.check(*args)


def test_torch_runs_its_calls_only_in_the_branch_that_is_taken():
    def function(x):
        return torch.cond(x.sum() > 0, lambda: torch.linalg.inv_ex(x[:3])[0].contiguous() * 2, lambda: x[:3] + 1)

    program = devfw.export(function, (X,))
    with pytest.raises(devfw.Unsupported, match="linalg_inv_ex"):
        on_reference(program)
    with pytest.warns(devfw.FallbackWarning, match="linalg_inv_ex"), on_reference(program, strict=False) as model:
        for x in (X.abs(), -X.abs()):
            assert_same(model(x), function(x))


@pytest.mark.parametrize(
    ("name", "op"), [("cond", "sin"), ("repeat_interleave", "scan"), ("nested", "sin"), ("map", "reduce")]
)
def test_strict_refuses_at_compile_time_what_a_later_stage_would_need(name, op, register):
    class Partial:
        is_available, init = staticmethod(devfw_reference.is_available), staticmethod(devfw_reference.init)
        execute, destroy = staticmethod(devfw_reference.execute), staticmethod(devfw_reference.destroy)

        @devfw.hookimpl
        def supports(self, node):
            return node.op != op or "it is not written"

    register("partial", Partial())
    with pytest.raises(devfw.Unsupported, match=f"{op} from .* it is not written"):
        devfw.compile(program_of(name), device="partial", strict=True)


@pytest.mark.parametrize(
    ("name", "counts", "message"),
    [
        ("item", [4, 0, 0, 0], "condition that held at export"),
        ("item", [-1, 0, 0, 0], "condition that held at export"),
        ("repeat_interleave", [2, -1, 0, 0], "repeats cannot be negative"),
        ("repeat_interleave", [2**50, 0, 0, 0], "impossible"),
        ("bincount", [2, -1, 0, 0], "bin cannot be negative"),
    ],
)
def test_data_that_fits_no_size_is_refused_and_the_model_lives_on(name, counts, message):
    with on_reference(program_of(name)) as model:
        with pytest.raises(devfw.InputError, match=message):
            model(X, T(counts))
        assert_same(model(*COUNTS[0]), CASES[name][0](*COUNTS[0]))


def test_repeats_must_add_up_to_a_given_size(device):
    with devfw.compile(lambda x, n: x.repeat_interleave(n, 0, output_size=7), COUNTS[0], device=device) as model:
        assert_same(model(*COUNTS[0]), X.repeat_interleave(COUNTS[0][1], 0))
        with pytest.raises(devfw.InputError, match="out of range"):
            model(*COUNTS[3])


def test_calls_that_the_first_release_left_to_torch_are_lowered(device):
    x, rows, columns = X.numpy(), np.array([True, False, True, True]), np.array([2])
    mask = Call("aten.gt.Scalar", (Ref(0), 0), (1,))
    calls = [
        ("aten.index.Tensor", (Ref(0), (Ref(1),)), x[x > 0]),
        ("aten.index.Tensor", (Ref(0), (WeightRef("rows"), WeightRef("columns"))), x[rows, columns]),
        ("aten.nonzero.default", (Ref(1),), np.argwhere(x > 0)),
        ("aten._unique2.default", (Ref(0), True, False, False), np.unique(x)),
    ]
    for op, args, expected in calls:
        changes = {"calls": (mask, Call(f"data-dependent:{op}", args, (2,))), "results": (Ref(2),)}
        method = dataclasses.replace(program_of("cond").methods["forward"], **changes)
        program = devfw.Program({"forward": method}, {"rows": rows, "columns": columns})
        with devfw.compile(program, device=device, strict=True) as model:
            np.testing.assert_array_equal(model(x), expected, strict=True)


def test_a_stage_that_another_thread_divides_meanwhile_does_its_work_once():
    class Work(Step):
        run = lines = None

    step, visited = Work(), []

    def visit(current):
        visited.append(current)
        step.instead = [Work()]

    go_through([step], visit)
    assert visited == [step]


@pytest.fixture
def _interruptible():
    """A shell's background job starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_ends_an_endless_loop(device):
    def endless(call):
        if call.op != "higher_order.while_loop":
            return call
        _, first, body = call.args
        return dataclasses.replace(call, args=(True, first, Block(body.calls, (True, *body.results[1:]))))

    turns = []

    def watch(*_):
        turns.append(None)
        if len(turns) == 50:
            _thread.interrupt_main()

    model = devfw.compile(with_calls(program_of("while_loop"), endless), device=device)
    with model, pytest.raises(KeyboardInterrupt):
        model.method()._run([x.numpy() for x in COUNTS[0]], watch=watch)


def damages(call):
    """The call with one argument, or one part of a block, missing or of the wrong kind."""
    yield dataclasses.replace(call, args=call.args[:-1])
    yield dataclasses.replace(call, results=(*call.results, *range(1000, 1009)))
    for position, argument in enumerate(call.args):
        wrong = [None, "text", -3, (), (Ref(0), None), Ref(0), Block((), ())]
        if isinstance(argument, Block):
            wrong += [Block(argument.calls, results) for results in (argument.results[1:], argument.results[::-1])]
            wrong += [Block((Call(walk.PARAMETERS, (), (1000,)), *argument.calls), argument.results)]
        for value in wrong:
            yield dataclasses.replace(call, args=(*call.args[:position], value, *call.args[position + 1 :]))


@pytest.mark.parametrize("name", ["cond", "while_loop", "map", "unique along an axis", "bincount", "tolist"])
def test_a_damaged_call_runs_or_gives_an_error_of_devfw(name):
    program, (_, inputs), refused = program_of(name), CASES[name], 0
    kinds = ("higher_order.", "aten.unique", "aten.bincount", "aten._local_scalar")
    target = next(call for call in program.methods["forward"].calls if call.op.startswith(kinds))
    for damaged in damages(target):
        try:
            changed = with_calls(program, lambda call, damaged=damaged: damaged if call is target else call)
            with on_reference(changed) as model:
                model(*inputs[0])
        except devfw.Error:
            refused += 1
    assert refused > 5
