"""How many plans a model makes, what they share, and what it says of them."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import devfw
from devfw import kit
from devfw.ir import evaluate
from devfw.runtime import session
from tests.language.tiny import greedy, some_tokens, tiny_model
from tests.pte.samples import pte
from tests.runtime.helpers import FourHooks, layer, layer_of, rows

pytestmark = pytest.mark.filterwarnings("error:the model keeps making plans")


class Resizable(FourHooks):
    resizes = 0

    @devfw.hookimpl
    def resize(self, handle):
        self.resizes += 1


@pytest.fixture
def resizable(device):
    if device.startswith("cuda"):
        pytest.skip("it takes fixed sizes only")
    return device


def plans(model):
    return model._session.plans_made


def serve(model, counts):
    for count in counts:
        np.testing.assert_allclose(model(x := rows(count)), layer_of(x), atol=1e-5)


def test_a_saved_program_serves_a_range_with_one_plan(resizable, tmp_path):
    layer().save(tmp_path / "layer.dfw")
    with devfw.load(tmp_path / "layer.dfw", device=resizable, strict=True) as model:
        serve(model, [20, 30])
        before = plans(model)
        serve(model, range(100, 10, -7))
        assert plans(model) == before <= 3


@pytest.mark.parametrize("name", ["dynbatch_portable", "dynbatch_xnnpack", "dynbatch_vulkan"])
def test_a_pte_serves_a_range_with_one_plan(resizable, name):
    x = np.random.default_rng(0).standard_normal((8, 3, 8, 6), np.float32)
    with devfw.load(pte(name), device=resizable, strict=True) as model:
        whole = model(x)
        for count in range(7, 1, -1):
            np.testing.assert_allclose(model(x[:count]), whole[:count], atol=1e-5)
        assert plans(model) <= 4  # A GPU multiplies up to four rows in another way.


def test_a_language_model_reads_prompts_of_any_length_with_few_plans(resizable):
    module = tiny_model(max_position_embeddings=256)
    with devfw.LanguageModel(module, device=resizable, precision="fp32", context=256) as model:
        counts = []
        for length in (20, 50, 90, 120, 150, 180, 230):
            prompt = some_tokens(length)
            assert list(model.tokens(prompt, max_new_tokens=2, stop=())) == greedy(module, prompt, 2)
            counts.append(plans(model._engine.decoder.model))
        assert counts[2] == counts[-1]


@pytest.mark.parametrize("name", ["mine", "device"])
def test_numbers_that_change_are_data(name, device, register):
    def function(x, count, factor):
        return torch.tanh(x * factor) + count

    plugin = register("mine", FourHooks())
    torch._dynamo.reset()
    fast = torch.compile(function, backend="devfw", options={"device": name if name == "mine" else device})
    for count in range(2, 30):  # Past the count of plans that gives a warning.
        torch.testing.assert_close(fast(x := torch.randn(3), count, count / 7), function(x, count, count / 7))
    assert len(plugin.graphs) <= 3


def test_a_backend_without_the_hook_gets_static_graphs_and_one_warning(register):
    plugin = register("mine", FourHooks())
    with devfw.compile(layer(), device="mine") as model:
        with pytest.warns(RuntimeWarning, match="the backend mine takes fixed sizes only") as caught:
            serve(model, range(3, 40))
        assert len(caught) == 1
        assert "38 plans made" in model.explain()
    assert {type(size) for graph in plugin.graphs for node in graph.nodes for size in node.shape} == {int}


def test_a_backend_with_the_hook_gets_one_graph(register):
    plugin = register("mine", Resizable())
    with devfw.compile(layer(), device="mine") as model:
        serve(model, range(3, 40))
        assert len(plugin.graphs) <= 3 and plugin.resizes >= 35
        assert kit.varies(shape := plugin.graphs[-1].outputs[0].shape) and kit.now(shape) == (39, 4)


def test_a_backend_that_reads_a_size_is_right_and_is_named_as_the_cause(register):
    class Careless(Resizable):
        @devfw.hookimpl
        def init(self, graph, target):
            return graph, int(graph.inputs[0].shape[0])

        @devfw.hookimpl
        def execute(self, handle, inputs):
            return [output[: handle[1]] for output in evaluate(handle[0], inputs)]

        @devfw.hookimpl
        def destroy(self, handle):
            pass

    register("mine", Careless())
    with devfw.compile(layer(), device="mine") as model:
        serve(model, range(3, 8))
        assert "the backend mine assumed that in0.shape[0] is 6" in model.explain()


def test_plans_are_bounded_by_their_memory(register, monkeypatch):
    plugin = register("mine", FourHooks())
    with devfw.compile(layer(), device="mine") as model:
        serve(model, range(3, 10))
        assert len(plugin.live) == 8
        monkeypatch.setattr(session, "MAX_PLAN_BYTES", 1)
        serve(model, [10])
        assert len(plugin.live) == 3


def test_planning_one_shape_does_not_stall_another(register):
    is_planning, may_finish = threading.Event(), threading.Event()

    class Slow(Resizable):
        @devfw.hookimpl
        def init(self, graph, target):
            if self.graphs:
                is_planning.set()
                assert may_finish.wait(30)
            return super().init(graph, target)

    register("mine", Slow())
    with devfw.compile(layer(), device="mine") as model, ThreadPoolExecutor() as pool:
        planner = pool.submit(serve, model, [5])
        assert is_planning.wait(30)
        try:
            pool.submit(serve, model, [2]).result(20)
        finally:
            may_finish.set()
        planner.result()


def held_bytes(device):
    if device == "cpu":
        return tracemalloc.get_traced_memory()[0]
    from devfw_vulkan.context import Context

    return Context.of(devfw.Target.from_device(device)).device.allocated_bytes


def test_plans_share_their_working_memory(device):
    if not device.startswith(("cpu", "vulkan")):
        pytest.skip("it keeps no working memory")

    def function(x, y):
        return (x[:, :, None] * y[:, None]).cumsum(1).softmax(-1).sum((1, 2))

    example, size = (torch.randn(2, 8), torch.randn(2, 8)), 2048
    with devfw.compile(function, example, dynamic_shapes="auto", device=device, strict=True) as model:
        tracemalloc.start()
        try:
            held = []
            for batch, length in ((1, size), (2, size // 2), (4, size // 4)):
                model(torch.randn(batch, length), torch.randn(batch, size))
                held.append((plans(model), held_bytes(device)))
        finally:
            tracemalloc.stop()
    assert held[0][1] >= 4 * size * size
    assert held[-1][0] > held[0][0] and held[-1][1] - held[0][1] < 4 * size * size
