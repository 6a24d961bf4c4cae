"""Each fault of a backend gives a typed error, leaks no handle, and leaves the process usable."""

import gc
import logging
import weakref

import numpy as np
import pydantic
import pytest
from numpy.testing import assert_allclose

import devfw
from tests.runtime.helpers import FourHooks, Picky, layer, layer_of, rows

pytestmark = pytest.mark.filterwarnings("ignore::devfw.FallbackWarning")


class Faulty(Picky):
    """Runs `layer` as two partitions, and raises `error` at the `turn`-th call of `hook`."""

    def __init__(self, hook, error, turn=1):
        super().__init__("tanh")
        self.hook, self.error, self.turn = hook, error, turn

    def reach(self, hook):
        self.turn -= hook == self.hook
        if hook == self.hook and self.turn == 0:
            raise self.error

    @devfw.hookimpl
    def is_available(self):
        self.reach("is_available")
        return True

    @devfw.hookimpl
    def targets(self):
        self.reach("targets")
        return [devfw.Target("mine:0")]

    @devfw.hookimpl
    def options_model(self):
        self.reach("options_model")
        return pydantic.create_model("Options")

    @devfw.hookimpl
    def supports(self, node):
        self.reach("supports")
        return super().supports(node)

    @devfw.hookimpl
    def init(self, graph, target):
        self.reach("init")
        return super().init(graph, target)

    @devfw.hookimpl
    def execute(self, handle, inputs):
        self.reach("execute")
        return super().execute(handle, inputs)

    @devfw.hookimpl
    def destroy(self, handle):
        super().destroy(handle)
        self.reach("destroy")


def assert_works(model):
    assert_allclose(model(rows()), layer_of(rows()), atol=1e-5)


FAULTS = [
    (RuntimeError("boom"), devfw.BackendError, "mine failed in .*RuntimeError: boom"),
    (MemoryError(), devfw.OutOfMemory, "out of memory"),
    (devfw.OutOfMemory("the device is full"), devfw.OutOfMemory, "the device is full"),
    (devfw.DeviceError("the device is lost"), devfw.DeviceError, "the device is lost"),
    (KeyboardInterrupt(), KeyboardInterrupt, None),
]
each_fault = pytest.mark.parametrize(("error", "raised", "message"), FAULTS, ids=[repr(fault[0]) for fault in FAULTS])


@each_fault
@pytest.mark.parametrize(("hook", "turn"), [("options_model", 1), ("supports", 2), ("init", 1), ("init", 2)])
def test_a_fault_while_compiling(register, hook, turn, error, raised, message):
    plugin = register("mine", Faulty(hook, error, turn))
    with pytest.raises(raised, match=message) as caught:
        devfw.compile(layer(), device="mine")
    assert plugin.live == {}, f"a handle lives on while {caught.value!r} is held"
    assert_works(devfw.compile(layer(), device="mine"))


@each_fault
@pytest.mark.parametrize("turn", [1, 2])
def test_a_fault_in_a_call(register, turn, error, raised, message):
    plugin = register("mine", Faulty("execute", error, turn))
    with devfw.compile(layer(), device="mine") as model:
        with pytest.raises(raised, match=message):
            model(rows())
        assert_works(model)
    assert plugin.live == {}


@pytest.mark.parametrize("hook", ["is_available", "targets"])
def test_a_fault_in_detection_spoils_only_that_backend(register, hook):
    plugin = register("mine", Faulty(hook, RuntimeError("boom")))
    with pytest.raises(devfw.DeviceError, match=r"(?s)mine:0 is not available.*boom.*reference:0"):
        devfw.compile(layer(), device="mine")
    plugin.turn = 1
    assert "mine" not in [device.type for device in devfw.devices()]
    plugin.turn = 1
    assert_works(devfw.compile(layer(), device=["mine", "reference"]))


def test_a_fault_in_destroy_is_logged_and_the_rest_is_freed(register, caplog):
    plugin = register("mine", Faulty("destroy", RuntimeError("boom")))
    with caplog.at_level(logging.WARNING):
        devfw.compile(layer(), device="mine").close()
    assert plugin.live == {}
    assert "failed in destroy: RuntimeError: boom" in caplog.text


def test_a_fault_at_a_new_shape_leaves_the_old_ones(register):
    plugin = register("mine", Faulty("init", RuntimeError("boom"), turn=4))
    model = devfw.compile(layer(), device="mine")
    with pytest.raises(devfw.BackendError):
        model(rows(5))
    assert len(plugin.live) == 2
    assert_works(model)
    assert model(rows(5)).shape == (5, 4)


class Block:
    pass


class Cramped(FourHooks):
    """Has room for five blocks. A plan takes two, and a failed `init` holds one for as long as its frame lives."""

    def __init__(self):
        super().__init__()
        self.blocks, self.held = weakref.WeakSet(), {}

    @devfw.hookimpl
    def init(self, graph, target):
        taken = []
        while len(taken) < 2:
            if len(self.blocks) == 5:
                raise devfw.OutOfMemory("the device is full")
            taken.append(Block())
            self.blocks.add(taken[-1])
        assert len(self.blocks) == 2 * len(self.held) + 2, "a failed attempt still holds memory"
        handle = super().init(graph, target)
        self.held[handle] = taken
        return handle

    @devfw.hookimpl
    def destroy(self, handle):
        super().destroy(handle)
        del self.held[handle]


def test_plans_for_other_shapes_make_room(register):
    register("mine", Cramped())
    model = devfw.compile(layer(), device="mine")
    for count in range(1, 9):
        assert_allclose(model(rows(count)), layer_of(rows(count)), atol=1e-6)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda outputs: None,
        lambda outputs: outputs[0],
        lambda outputs: [],
        lambda outputs: [outputs[0].T],
        lambda outputs: [outputs[0].astype(np.float64)],
        lambda outputs: [1.0],
    ],
)
def test_outputs_that_do_not_fit_the_graph(register, spoil):
    class Careless(FourHooks):
        @devfw.hookimpl
        def execute(self, handle, inputs):
            return spoil(super().execute(handle, inputs))

    register("mine", Careless())
    with pytest.raises(devfw.BackendError, match=r"must return a list of \(float32\[2, 4\]\)"):
        devfw.compile(layer(), device="mine")(rows())


def test_close_and_collection_destroy_each_handle_once(register, caplog):
    plugin = register("mine", FourHooks())
    closed, dropped = devfw.compile(layer(), device="mine"), devfw.compile(layer(), device="mine")
    closed.close()
    closed.close()
    with pytest.raises(devfw.Error, match="closed"):
        closed(rows())
    assert len(plugin.live) == 1
    gc.disable()  # No cycle may keep a device's memory waiting for the collector.
    try:
        del closed, dropped
        assert plugin.live == {}
    finally:
        gc.enable()
    assert caplog.text == ""
